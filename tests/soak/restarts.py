"""Real clients of a host daemon and a simulated GPU's, while those daemons are killed again and
again, and now and then their vaults. No client may see an error or a wrong byte. Their leases last
an hour, so whatever a restart leaks is still there at the end."""

import contextlib
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from support import soak
from support.paths import MIB
from support.processes import Daemon, environment, fake_driver, wait_until
from support.vault import Vault, await_whole

STEPS_PER_SECOND = 600
LONGEST_LIFE_SECONDS = 0.3
LONGEST_START_SECONDS = 0.05
# Of every so many kills, one is preceded by the vault's, and by one of a daemon as it starts.
KILLS_FOR_EACH_OF_THOSE = 8
CONTEXT_BYTES = 128 * MIB  # At most, on the fake T4.
WAYS = ("ring", "ring", "socket", "grpc")


@dataclass
class Server:
    daemon: Daemon
    vault: Vault
    address: str
    instance_id: int
    # With no client.
    daemon_descriptors: int
    vault_descriptors: int
    free_bytes: int


def start_server(stack: contextlib.ExitStack, *flags: str, **settings: object) -> Server:
    vault = Vault(stack.enter_context(soak.scratch())).start()
    stack.callback(vault.stop)
    listen = ("--listen", "127.0.0.1:0")
    daemon = stack.enter_context(
        soak.serving(*flags, *vault.flags, "--idle-trim=2s", *listen, **settings)
    )
    daemon.command[-1] = daemon.tcp_address
    return Server(
        daemon,
        vault,
        daemon.tcp_address,
        daemon.api.ListDevices().instance_id,
        soak.descriptor_count(daemon.process.pid),
        len(vault.descriptors()),
        daemon.api.stats().device_free_bytes,
    )


class Run:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.random = folder, random.Random(seed)
        self.servers: list[Server] = []
        self.clients: dict[Path, subprocess.Popen[bytes]] = {}
        self.faults: Counter[str] = Counter()
        self.steps: Counter[str] = Counter()

    def set_up(self, stack: contextlib.ExitStack, client_count: int) -> None:
        # Small enough that allocations are refused now and then.
        size = max(6 * client_count, 32) * MIB
        # A client that maps needs room for a context, which the daemon must leave it.
        gpu_bytes = size + (client_count + 2) * CONTEXT_BYTES
        gpu = fake_driver(f"t4:{gpu_bytes}", FAKE_CUDA_STATE=self.folder / "gpu")
        self.servers = [
            start_server(stack, "--backend=host", f"--host-memory={size}"),
            start_server(
                stack, "--headroom=0", f"--device-memory={size}", f"--pinned-memory={size}", **gpu
            ),
        ]
        for number in range(client_count):
            way = WAYS[number % len(WAYS)]
            addresses = [s.address if way == "socket" else s.daemon.address for s in self.servers]
            output = self.folder / f"client-{number}"
            self.clients[output] = soak.start_client(
                "worker",
                output,
                GPUPOOL_SERVERS=",".join(addresses),
                GPUPOOL_TRANSPORT="grpc" if way == "grpc" else "auto",
                GPUPOOL_TTL="1h",
                GPUPOOL_TIMEOUT="60s",
                SOAK_KEPT=1,
                SOAK_SEED=self.random.getrandbits(63),
                SOAK_PACE_MS=1000 * client_count // STEPS_PER_SECOND,
                **gpu,
            )
            stack.callback(self.clients[output].kill)
        wait_until(lambda: all(path.stat().st_size for path in self.clients), "the clients", 300)

    def kill_vault(self, server: Server) -> None:
        server.vault.kill()
        time.sleep(self.random.uniform(0, LONGEST_LIFE_SECONDS))
        server.vault.start()
        wait_until(lambda: "a daemon has come" in server.vault.log, "the daemon to find the vault")
        await_whole(server.daemon)
        self.faults["vault kills"] += 1

    def kill_while_starting(self, daemon: Daemon) -> None:
        settings = environment(**daemon.settings)
        with subprocess.Popen(daemon.command, env=settings, stderr=subprocess.DEVNULL) as process:
            time.sleep(self.random.uniform(0, LONGEST_START_SECONDS))
            process.kill()
        self.faults["further kills of a daemon that was starting"] += 1

    def kill_daemon(self, server: Server, number: int) -> None:
        daemon, turn = server.daemon, number % KILLS_FOR_EACH_OF_THOSE
        if turn == 0:
            self.kill_vault(server)
        assert daemon.process.poll() is None and "fake_cuda:" not in daemon.log, daemon.log
        daemon.kill()
        self.faults["daemon kills"] += 1
        if turn == 1:
            self.kill_while_starting(daemon)
        daemon.start()
        if turn == 2:
            daemon.restart(signal.SIGTERM)
            self.faults["further restarts by SIGTERM"] += 1
        assert " lost" not in daemon.log, daemon.log
        listed = daemon.api.ListDevices()
        assert listed.instance_id == server.instance_id
        soak.check_sums(listed.devices[0].stats)

    def go(self, kills: int) -> None:
        for number in range(kills):
            time.sleep(self.random.uniform(0, LONGEST_LIFE_SECONDS))
            self.kill_daemon(self.random.choice(self.servers), number)
            for path, client in self.clients.items():
                assert client.poll() is None, path.read_text()[-4000:]
        for path, client in self.clients.items():
            client.communicate(timeout=180)
            lines = path.read_text().splitlines()
            others = [line for line in lines if not line.startswith("step ")]
            assert (client.returncode, others) == (0, []), (path.name, others[:10])
            self.steps.update(line.removeprefix("step ") for line in lines)
        for server in self.servers:
            audit(server)


def audit(server: Server) -> None:
    soak.audit(server.daemon, server.daemon_descriptors)
    wait_until(
        lambda: len(server.vault.descriptors()) == server.vault_descriptors,
        "the vault to hold no more than at the start",
    )
    wait_until(
        lambda: server.daemon.api.stats().device_free_bytes == server.free_bytes,
        "the driver to have all its memory back",
    )
    # So that the daemon ends as one without a vault does, and is checked for leaks.
    server.vault.stop()


def main() -> int:
    parser = soak.parser(__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    print(f"restarts: seed {options.seed}, {options.clients} clients")
    with soak.scratch() as folder, contextlib.ExitStack() as stack:
        run = Run(folder, options.seed)
        run.set_up(stack, options.clients)
        run.go(options.kills)
    print(f"faults: {soak.listed(run.faults)}")
    print(f"{run.steps.total():,} checked steps: {soak.listed(run.steps)}")
    assert run.steps["cache-hit"], "no get found a value"
    print("no error, crash, wrong byte or leak")
    return 0


if __name__ == "__main__":
    sys.exit(main())
