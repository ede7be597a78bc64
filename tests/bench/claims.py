"""What the Kubernetes driver takes to prepare a claim, on a node that has 500 already."""

import os
import statistics
import time
from pathlib import Path

from bench.harness.results import Results
from bench.harness.workers import Stage
from support.dra import Driver, tenant_flags
from support.fake_api_server import FakeApiServer
from support.processes import fake_driver, status_bytes, wait_until
from support.trust import TrustedApi, token_of

CLAIMS, NAMESPACES, SIZE = 500, 100, "64Mi"
ROUNDS, CALLS = int(os.environ.get("GPUPOOL_BENCH_ROUNDS", 9)), 100
# A round then spans an audit and the reports of usage, which a call may have to wait for.
PAUSE_SECONDS, IDLE_SECONDS = 0.05, 10


def milliseconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - began) * 1000


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def restart(driver):
    driver.restart()
    wait_until(lambda: driver.counter("restored_leases_total") == CLAIMS)


with Results(__file__) as results, Stage() as stage:
    stage.build("gpupool-dra")
    gpu = fake_driver("h100", FAKE_CUDA_STATE=stage.folder / "gpu")
    daemon = stage.daemon(*tenant_flags(stage.folder), *stage.vault().flags, **gpu)
    uuid = TrustedApi(daemon.address, token_of("dra")).stats().uuid
    cluster = stage.enter_context(FakeApiServer(stage.folder))
    driver = Driver(stage.folder, daemon, cluster.flags, **gpu)
    stage.callback(driver.stop)
    driver.start()

    def new_claim(number):
        namespace = f"team-{number % NAMESPACES}"
        return cluster.add_claim(f"c{number}", cluster.result(uuid, SIZE), namespace=namespace)

    for number in range(CLAIMS):
        driver.prepare(new_claim(number))
    prepares, unprepares = [[] for _ in range(ROUNDS)], [[] for _ in range(ROUNDS)]
    for prepare, unprepare in zip(prepares, unprepares, strict=True):
        for number in range(CLAIMS, CLAIMS + CALLS):
            claim = new_claim(number)
            prepare.append(milliseconds(driver.prepare, claim))
            unprepare.append(milliseconds(driver.unprepare, claim))
            time.sleep(PAUSE_SECONDS)
    assert len(driver.reservations()) == CLAIMS and driver.counter("usage_reports_total") > CLAIMS

    limit = ("<=", 100)
    results.amount("Preparing a claim", "ms", list(map(statistics.median, prepares)), limit)
    results.amount(f"The slowest of {CALLS}", "ms", list(map(max, prepares)), limit)
    results.amount("Unpreparing a claim", "ms", list(map(statistics.median, unprepares)))
    before = cpu_seconds(driver.process)
    time.sleep(IDLE_SECONDS)
    idle = (cpu_seconds(driver.process) - before) / IDLE_SECONDS
    results.amount("The driver's CPU time at rest", "ms a second", [idle * 1000])
    memory = status_bytes(driver.process.pid, "VmHWM")
    results.amount("The driver's peak memory", "MiB", [memory / 2**20])
    restarts = [milliseconds(restart, driver) for _ in range(ROUNDS)]
    results.amount(f"From killing the driver until it has adopted all {CLAIMS}", "ms", restarts)
