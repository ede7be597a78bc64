"""Real clients of a host daemon and a simulated GPU's, while they and the daemons are killed,
paused and cut off from each other, and while relays between them deliver calls late. Every error
that a client sees must have one of those causes."""

import contextlib
import math
import os
import random
import resource
import sched
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from support import soak
from support.paths import MIB
from support.processes import Daemon, check, fake_driver, pause, wait_until
from support.proxy import REPLIES, REQUESTS, Proxy

STEPS_PER_SECOND = 300
LINKS = 2
RELAYS = 2
ROUND_SECONDS = 60
OUTAGE_STATUSES = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "SHUTTING_DOWN", "CANCELLED"}
UNSHARE = ["unshare", *(["--map-root-user"] if os.getuid() else []), "--net"]


@dataclass
class Outage:
    start: float
    may_lose_leases: bool
    end: float = math.inf


@dataclass(eq=False)
class Victim:
    outages: list[Outage] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Server(Victim):
    daemon: Daemon
    port: int


@dataclass(eq=False, kw_only=True)
class Link(Victim):
    """A veth pair to a namespace, which lasts as long as the process in it."""

    name: str
    subnet: str
    process: subprocess.Popen[bytes]

    @property
    def prefix(self) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.process.pid}/ns/net"]


@dataclass(eq=False, kw_only=True)
class Relay(Victim):
    proxies: list[Proxy]  # One for each server.


@dataclass(eq=False, kw_only=True)
class Client(Victim):
    process: subprocess.Popen[bytes]
    output: Path
    way: Link | Relay | None


def make_link(number: int, stack: contextlib.ExitStack) -> Link:
    process = stack.enter_context(
        subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    )
    link = Link(name=f"link{number}", subnet=f"10.0.{number}", process=process)
    wait_until(
        lambda: os.readlink(f"/proc/{process.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    )
    check(*f"ip link add name {link.name} type veth peer name far netns {process.pid}".split())
    for prefix, name, host in (([], link.name, 1), (link.prefix, "far", 2)):
        check(*prefix, "ip", "address", "add", f"{link.subnet}.{host}/24", "dev", name)
        check(*prefix, "ip", "link", "set", name, "up")
    return link


class Run:
    def __init__(self, folder: Path, seed: int, ttl: int, client_count: int) -> None:
        self.folder, self.ttl, self.client_count = folder, ttl, client_count
        self.timeout = max(ttl, 4)
        self.random = random.Random(seed)
        self.timers = sched.scheduler()
        self.servers: list[Server] = []
        self.links: list[Link] = []
        self.relays: list[Relay] = []
        self.clients: list[Client] = []
        self.machine = Victim()
        self.started = 0
        self.looked_at = math.inf
        self.steps: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()

    def set_up(self, stack: contextlib.ExitStack, is_isolated: bool) -> None:
        if is_isolated:
            check("ip", "link", "set", "lo", "up")
            self.links = [make_link(number, stack) for number in range(LINKS)]
        # Small enough that allocations are refused now and then.
        size = max(4 * self.client_count, 16) * MIB
        host = ("--backend=host", f"--host-memory={size}")
        heaps = [f"--{heap}-memory={size}" for heap in ("pinned", "write-combined", "managed")]
        kinds: list[tuple[tuple[str, ...], dict[str, object]]] = [
            (host, {}),
            (("--headroom=0", *heaps), fake_driver(f"t4:{size + 32 * MIB}")),
        ]
        for port, (flags, settings) in enumerate(kinds, 7411):
            listeners = [f"--listen={link.subnet}.1:{port}" for link in self.links]
            daemon = stack.enter_context(
                soak.serving(*flags, *listeners, "--insecure", "--idle-trim=2s", **settings)
            )
            self.servers.append(Server(daemon=daemon, port=port))
        for number in range(RELAYS):
            proxies = [Proxy(server.daemon, name=f"relay{number}") for server in self.servers]
            self.relays.append(Relay(proxies=list(map(stack.enter_context, proxies))))
        stack.callback(self.kill_all)

    def kill_all(self) -> None:
        for client in self.clients:
            client.process.kill()
            client.process.communicate()

    # ---- Clients ----

    def addresses_by(self, way: Link | Relay | None) -> list[str]:
        if isinstance(way, Link):
            return [f"{way.subnet}.1:{server.port}" for server in self.servers]
        if isinstance(way, Relay):
            return [proxy.address for proxy in way.proxies]
        return [server.daemon.address for server in self.servers]

    def add_client(self) -> None:
        self.started += 1
        ways = [None, None, *self.links, *self.relays]
        way = ways[self.started % len(ways)]
        link = way if isinstance(way, Link) else None
        output = self.folder / f"client-{self.started}"
        process = soak.start_client(
            "worker",
            output,
            link.prefix if link else (),
            GPUPOOL_SERVERS=",".join(self.addresses_by(way)),
            GPUPOOL_TTL=f"{self.ttl}s",
            GPUPOOL_TIMEOUT=f"{self.timeout}s",
            SOAK_SEED=self.random.getrandbits(63),
            SOAK_PACE_MS=1000 * self.client_count // STEPS_PER_SECOND,
            **fake_driver("t4"),
            **({"SOAK_REMOTE": 1} if link else {}),
        )
        self.clients.append(Client(process=process, output=output, way=way))

    def has_cause(self, client: Client, status: str, device: int, start: float, end: float) -> bool:
        """A loss spans its lease's life, and another error its step."""
        victims = [client, client.way or client, self.servers[device], self.machine]
        # TCP and gRPC back off, so a connection comes back some time after its link.
        near = [
            outage
            for victim in victims
            for outage in victim.outages
            if outage.start <= end and start <= outage.end + 2 * self.ttl
        ]
        if status == "LEASE_LOST":
            return any(outage.may_lose_leases for outage in near)
        return status in OUTAGE_STATUSES and bool(near)

    def judge(self, client: Client, status: int) -> None:
        client.process.communicate(timeout=180)
        self.clients.remove(client)
        text = client.output.read_text()
        assert client.process.returncode == status, (client.process.returncode, text[-4000:])
        for line in text.split("\n")[:-1]:
            match line.split(" ", 5):
                case ["step", name]:
                    self.steps[name] += 1
                case ["error", name, device, start, end, _]:
                    times = int(start) / 1e9, int(end) / 1e9
                    assert self.has_cause(client, name, int(device), *times), f"no cause: {line}"
                    self.errors[name] += 1
                case _:
                    raise AssertionError(text[text.index(line) :][:4000])
        client.output.unlink()

    def end_client(self, client: Client, kills: bool) -> None:
        if kills:
            client.process.kill()
        self.judge(client, -signal.SIGKILL if kills else 0)

    # ---- Faults. Each tells whether it found a victim. ----

    def is_free(self, victim: Victim) -> bool:
        """Two brief outages in a row would make a long one."""
        last = victim.outages[-1] if victim.outages else Outage(0, False, -math.inf)
        return last.end + self.ttl / 2 < time.monotonic()

    def interrupt(
        self, victim: Victim, is_long: bool, begin: Callable[[], object], end: Callable[[], object]
    ) -> bool:
        # A daemon does not count its own pause against a lease, however long.
        outage = Outage(time.monotonic(), is_long and not isinstance(victim, Server))
        seconds = self.ttl * self.random.uniform(*((1.1, 1.5) if is_long else (0.01, 0.1)))
        victim.outages.append(outage)
        begin()

        def finish() -> None:
            end()
            outage.end = time.monotonic()

        self.timers.enter(seconds, 0, finish)
        return True

    def suspend(self, victim: Victim, process: subprocess.Popen[bytes], is_long: bool) -> bool:
        return self.interrupt(
            victim, is_long, lambda: pause(process), lambda: process.send_signal(signal.SIGCONT)
        )

    def replace_client(self, kills: bool) -> bool:
        # One that is asked to end must be able to, without holding the timers up.
        able = [c for c in self.clients if kills or (self.is_free(c) and not c.way)]
        if not able or not (kills or all(map(self.is_free, self.servers))):
            return False
        self.end_client(self.random.choice(able), kills)
        self.add_client()
        return True

    def pause_client(self, is_long: bool) -> bool:
        if not (free := list(filter(self.is_free, self.clients))):
            return False
        client = self.random.choice(free)
        return self.suspend(client, client.process, is_long)

    def partition(self, is_long: bool) -> bool:
        if not (free := list(filter(self.is_free, self.links))):
            return False
        link = self.random.choice(free)
        command = ("ip", "link", "set", link.name)
        return self.interrupt(
            link, is_long, lambda: check(*command, "down"), lambda: check(*command, "up")
        )

    def deliver_late(self, resets: bool) -> bool:
        """What a relay holds back arrives after its client has given up and gone on."""
        if not (free := list(filter(self.is_free, self.relays))):
            return False
        relay = self.random.choice(free)
        outage = Outage(time.monotonic(), may_lose_leases=not resets)
        relay.outages.append(outage)
        direction = self.random.choice([REQUESTS, REQUESTS, REPLIES])
        for proxy in relay.proxies:
            if resets:
                proxy.stall(direction)
                self.timers.enter(0.1 * self.ttl, 0, proxy.reset)
            else:
                # Only some, so that leases are often renewed and their memory is still checked.
                proxy.stall_some(direction, self.random)

        def heal() -> None:
            for proxy in relay.proxies:
                proxy.heal()
            outage.end = time.monotonic()

        self.timers.enter(0.3 * self.ttl if resets else 1.3 * self.timeout, 0, heal)
        return True

    def disturb_daemon(self, how: str) -> bool:
        if not (free := list(filter(self.is_free, self.servers))):
            return False
        server = self.random.choice(free)
        if how == "pause":
            return self.suspend(server, server.daemon.process, is_long=True)
        # A daemon cannot listen on the address of a link that is down.
        if any(link.outages and link.outages[-1].end == math.inf for link in self.links):
            return False
        outage = Outage(time.monotonic(), may_lose_leases=True)
        assert "fake_cuda:" not in server.daemon.log
        getattr(server.daemon, how)()
        server.daemon.start()
        outage.end = time.monotonic()
        server.outages.append(outage)
        return True

    def attempt(self, name: str, fault: Callable[[], bool]) -> None:
        if fault():
            self.faults[name] += 1
        else:
            self.timers.enter(0.1, 1, self.attempt, (name, fault))

    def plan_round(self, start: float, seconds: float) -> None:
        """Each kind of fault comes at least once, however short the round."""
        deck: list[tuple[str, int, Callable[[], bool]]] = [
            ("client kills", 20, lambda: self.replace_client(kills=True)),
            ("client exits", 5, lambda: self.replace_client(kills=False)),
            ("brief client pauses", 20, lambda: self.pause_client(is_long=False)),
            ("long client pauses", 10, lambda: self.pause_client(is_long=True)),
            ("relay resets", 6, lambda: self.deliver_late(resets=True)),
            ("relay stalls", 2, lambda: self.deliver_late(resets=False)),
            ("daemon pauses", 1, lambda: self.disturb_daemon("pause")),
            (
                "daemon restarts",
                1,
                lambda: self.disturb_daemon(self.random.choice(["kill", "stop"])),
            ),
        ]
        if self.links:
            deck.append(("brief partitions", 3, lambda: self.partition(is_long=False)))
            deck.append(("long partitions", 1, lambda: self.partition(is_long=True)))
        for name, count, fault in deck:
            for _ in range(math.ceil(count * seconds / ROUND_SECONDS)):
                at = start + self.random.uniform(0, seconds)
                self.timers.enterabs(at, 1, self.attempt, (name, fault))

    # ---- Checks ----

    def look(self) -> None:
        now = time.monotonic()
        if now - self.looked_at > self.ttl / 3:
            # The machine starved this process, and so perhaps the others.
            self.machine.outages.append(Outage(self.looked_at, True, now))
            self.faults["stalls of the harness"] += 1
        self.looked_at = now
        for client in self.clients:
            assert client.process.poll() is None, (
                client.process,
                client.output.read_text()[-4000:],
            )
        for server in self.servers:
            assert server.daemon.process.poll() is None, "a daemon has died"
            if self.is_free(server):
                soak.check_sums(server.daemon.api.stats())
        if not self.timers.empty():
            self.timers.enter(0.1, 2, self.look)

    def go(self, seconds: float) -> None:
        idle = [soak.descriptor_count(s.daemon.process.pid) for s in self.servers]
        for _ in range(self.client_count):
            self.add_client()
        wait_until(lambda: all(c.output.stat().st_size for c in self.clients), "the clients", 300)
        start, rounds = time.monotonic(), math.ceil(seconds / ROUND_SECONDS)
        for number in range(rounds):
            self.plan_round(start + number * seconds / rounds, seconds / rounds)
        self.timers.enterabs(start + seconds, 2, lambda: None)
        self.look()
        self.timers.run()
        for number, client in enumerate(self.clients.copy()):
            self.end_client(client, kills=number % 4 < 2)
        for server, descriptors in zip(self.servers, idle, strict=True):
            soak.audit(server.daemon, descriptors)


def why_no_namespaces() -> str:
    try:
        command = [*UNSHARE, "ip", "link", "add", "name", "near", "type", "veth"]
        trial = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError as error:
        return str(error)
    return f"{trial.stderr.strip()} (status {trial.returncode})" if trial.returncode else ""


def main() -> int:
    parser = soak.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--ttl", type=int, default=5, help="in seconds")
    options = parser.parse_args()
    is_isolated = os.environ.get("SOAK_NAMESPACE_OF") == str(os.getpid())
    if not is_isolated:
        if not (reason := why_no_namespaces()):
            os.environ["SOAK_NAMESPACE_OF"] = str(os.getpid())
            os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, *sys.argv])
        print(f"partitions are skipped: {reason}")

    began = time.monotonic()
    print(f"processes: seed {options.seed}, {options.clients} clients, {options.seconds:g} s")
    with soak.scratch() as folder, contextlib.ExitStack() as stack:
        run = Run(folder, options.seed, options.ttl, options.clients)
        run.set_up(stack, is_isolated)
        run.go(options.seconds)
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cores = sum(each.ru_utime + each.ru_stime for each in usage) / (time.monotonic() - began)
    print(f"faults: {soak.listed(run.faults)}")
    print(f"{run.steps.total():,} checked steps: {soak.listed(run.steps)}")
    print(f"errors, each with its cause: {soak.listed(run.errors)}")
    assert run.steps["cache-hit"], "no get found a value"
    print(f"no crash, hang, wrong byte, leak or drift, on {cores:.2f} of a core")
    return 0


if __name__ == "__main__":
    sys.exit(main())
