"""How long `gpupool fit` takes over 200 daemons, with none and with 10 of them stopped."""

import json
import os
import statistics
import sys
import tempfile
import time

from support.fleet import fleet
from support.paths import CLI
from support.processes import pause, run

DAEMONS, STOPPED, RUNS = 200, 10, 5
TIMEOUT_SECONDS = 2


def measure(daemons, stopped):
    """The whole command's times: it starts, connects to every daemon, prints and exits."""
    servers = ",".join(daemon.tcp_address for daemon in daemons)
    times = []
    for _ in range(RUNS):
        began = time.monotonic()
        result = run(
            *(CLI, "fit", "32MiB", "--json", "--timeout", f"{TIMEOUT_SECONDS}s"),
            GPUPOOL_SERVERS=servers,
        )
        times.append(time.monotonic() - began)
        answer = json.loads(result.stdout)
        assert len(answer["devices"]) == len(daemons) - len(stopped), result.stderr
        assert {error["server"] for error in answer["errors"]} == {d.tcp_address for d in stopped}
    median = statistics.median(times)
    print(f"{len(stopped):2} stopped: median {median:.2f} s, worst {max(times):.2f} s")
    return max(times)


def main():
    print(
        f"{DAEMONS} daemons on loopback, {os.cpu_count()} cores, a timeout of {TIMEOUT_SECONDS} s"
    )
    with (
        tempfile.TemporaryDirectory(prefix="gp-", dir="/tmp") as folder,
        fleet(folder, DAEMONS, "--host-memory", "64MiB") as daemons,
    ):
        measure(daemons, [])
        stopped = daemons[:: DAEMONS // STOPPED]
        for daemon in stopped:
            pause(daemon.process)
        worst = measure(daemons, stopped)
    target = TIMEOUT_SECONDS + 1
    print(f"the worst is {worst / target:.2f} of the target, which is one timeout plus a second")
    return int(worst > target)


if __name__ == "__main__":
    sys.exit(main())
