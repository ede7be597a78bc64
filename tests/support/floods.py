"""One tenant, or a crowd with no identity, floods each thing that callers share, and another
tenant's small calls are timed."""

import contextlib
import math
import multiprocessing
import resource
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

from support import http2, map_socket, soak
from support.paths import MIB
from support.processes import Daemon, status_bytes
from support.trust import Authority, TrustedApi, as_tenant, tls_flags, token_of, write_config
from support.wire import METHODS, message, path_of, span

TARGET_SECONDS, FLOOD_SECONDS, BATCH, CALLS_PER_CONNECTION = 0.5, 3, 4096, 1750
# Taking a connection costs the kernel as much as making one, so a tight loop keeps a unix socket's
# queue full, and a newcomer gets in only by trying again.
OTHER_TARGETS = {"connect": 5}
CROWD, DESCRIPTORS, RETRY_SECONDS = 600, 2048, 0.1
Flood = tuple[str, dict[str, Any], int]


def in_flight(address: str, is_ready: Event, method: str, request: bytes, count: int) -> None:
    """Keeps so many calls in flight, in a process of its own."""
    path = path_of(METHODS[method])
    apis = [TrustedApi(address, token_of("greedy")) for _ in range(0, count, CALLS_PER_CONNECTION)]
    stubs, calls = [api.channel.unary_unary(path) for api in apis], deque[Any]()
    for number in range(1 << 60):
        calls.append(stubs[number % len(stubs)].future(request))
        if len(calls) >= count:
            is_ready.set()
            calls.popleft().exception()


def in_crowds(address: str, is_ready: Event, data: bytes, count: int) -> None:
    """Sends the data on so many connections, and replaces the oldest with new ones for ever."""
    links = deque[Any]()
    while True:
        with contextlib.suppress(OSError):
            links += (http2.dial(address, "127.0.0.2") for _ in range(50))
        http2.push(list(links)[-50:], data, patience=0.01)
        while len(links) >= count:
            is_ready.set()
            links.popleft().close()


@contextlib.contextmanager
def flooding(behaviour: Callable[..., None], address: str, *arguments: object) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    is_ready = context.Event()
    client = context.Process(target=behaviour, args=(address, is_ready, *arguments))
    client.start()
    try:
        assert is_ready.wait(120)
        yield
    finally:
        client.kill()
        client.join()


def fill_lease(api: Any, lease: int, count: int) -> list[int]:
    specs = [{"size_bytes": 1}] * BATCH
    for _ in range(0, count, BATCH):
        ids = api.Allocate(lease_id=lease, specs=specs, brief=True).allocation_ids
    return list(ids)


class Bystander:
    def __init__(self, daemon: Daemon, ca: Path):
        def connect(address: str, ca: Path | None) -> None:
            """A unix socket turns a client away while its queue is full, so it may try again."""
            while True:
                newcomer = TrustedApi(address, token_of("modest"), ca)
                with newcomer.channel:
                    code = newcomer.start("RenewLeases", {"lease_ids": [lease]}).code().name
                if code == "OK":
                    return
                assert code == "UNAVAILABLE", code
                self.retries += 1
                time.sleep(RETRY_SECONDS)

        api = as_tenant(daemon, "modest")
        lease = api.lease(3600)
        block = api.allocate(lease, 4, mappable=True)
        self.calls: dict[str, Callable[[], object]] = {
            "connect": lambda: connect(daemon.address, None),
            "TLS": lambda: connect(daemon.tcp_address, ca),
            "write": lambda: api.write(block, b"mine"),
            "renew": lambda: api.RenewLeases(lease_ids=[lease]),
            "map": lambda: map_socket.count_as_mapped(daemon, api, block).close(),
            "miss": lambda: api.free(api.allocate(lease, 64 * MIB, mappable=True)),
            "probe": lambda: daemon.http("/readyz"),
        }
        self.is_served, self.retries = True, 0
        print(f"{'worst ms under':32}", *(f"{name:>7}" for name in self.calls), "retries")

    def time_calls(self, what: str) -> None:
        worst, end = dict.fromkeys(self.calls, 0.0), time.monotonic() + FLOOD_SECONDS
        while time.monotonic() < end:
            for name, call in self.calls.items():
                began = time.monotonic()
                call()
                worst[name] = max(worst[name], time.monotonic() - began)
        figures = [*(took * 1000 for took in worst.values()), self.retries]
        print(f"{what:32}", *(f"{figure:7.0f}" for figure in figures), flush=True)
        self.retries = 0
        for name, took in worst.items():
            self.is_served &= took < OTHER_TARGETS.get(name, TARGET_SECONDS)


def time_crowds(daemon: Daemon, bystander: Bystander, ca: Path, count: int) -> None:
    def time_crowd(what: str, address: str, data: bytes) -> None:
        with flooding(in_crowds, address, data, count):
            bystander.time_calls(what)

    before = status_bytes(daemon.process.pid, "VmRSS")
    time_crowd("strangers: silence", daemon.address, b"")
    time_crowd("strangers: silence on TCP", daemon.tcp_address, b"")
    time_crowd("strangers: handshakes", daemon.tcp_address, http2.client_hello(ca))
    time_crowd("strangers: half a GET", daemon.http_address, b"GET /metrics HT")
    time_crowd("strangers: scrapes", daemon.http_address, b"GET /metrics HTTP/1.1\r\n\r\n" * 100)
    for who, token in (("strangers", None), ("a tenant", token_of("greedy"))):
        for name, flood in http2.floods(token).items():
            time_crowd(f"{who}: {name}", daemon.address, http2.PREFACE + flood())
        cost = status_bytes(daemon.process.pid, "VmHWM") - before
        print(f"{who} cost the daemon {cost / MIB:.0f} MiB")


def time_floods(daemon: Daemon, bystander: Bystander, scale: float) -> None:
    def scaled(count: int) -> int:
        return math.ceil(count * scale)

    api = as_tenant(daemon, "greedy")
    lease = api.lease()
    ids = fill_lease(api, lease, scaled(1_000_000))
    block = api.allocate(lease, 16 * MIB)
    refused_batch = [{"size_bytes": 1}] * (BATCH - 1) + [{"size_bytes": 1 << 50}]
    floods: list[Flood] = [
        ("Fill", {"range": span(block), "value": 1}, scaled(7000)),
        ("ListAllocations", {"page_size": BATCH}, scaled(7000)),
        ("GetPoolLayout", {"page_size": BATCH}, scaled(7000)),
        ("GetMemoryStats", {}, scaled(7000)),
        ("RenewLeases", {"lease_ids": [lease] * BATCH}, scaled(7000)),
        ("Hold", {"lease_id": lease, "allocation_ids": ids}, scaled(1000)),
        ("Allocate", {"lease_id": lease, "specs": refused_batch}, scaled(1000)),
    ]
    for method, fields, count in floods:
        request = message(f"{method}Request")(**fields).SerializeToString()
        with flooding(in_flight, daemon.address, method, request, count):
            bystander.time_calls(f"{count} {method}")

    release = api.start("ReleaseLease", {"lease_id": lease})
    bystander.time_calls(f"the end of {scaled(1_000_000)} blocks")
    release.result()


def time_all(scale: float) -> bool:
    """Whether every call met the target."""
    with soak.scratch() as folder:
        config = write_config(folder / "config", {"greedy": {}, "modest": {}})
        flags = ("--backend=host", "--host-memory=8GiB", "--metrics=127.0.0.1:0")
        ca = Authority(folder / "ca")
        with soak.serving(*flags, *tls_flags(ca.server()), "--config", config) as daemon:
            resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
            bystander = Bystander(daemon, ca.cert)
            time_crowds(daemon, bystander, ca.cert, math.ceil(CROWD * scale))
            time_floods(daemon, bystander, scale)
    print(f"the target is {TARGET_SECONDS} s, and {OTHER_TARGETS['connect']} s to connect")
    return bystander.is_served
