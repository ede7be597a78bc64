"""One tenant reaches every limit and stalls its streams. The daemon's memory and descriptors must
stay within the bound of docs/guarantees.md, and another tenant must be served meanwhile. Then it
floods each queue in turn, and the other tenant's small calls are timed."""

import asyncio
import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import random
import re
import resource
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import grpc

from support import direct, floods, map_socket, soak
from support.paths import GIB, KIB, MIB, ROOT
from support.processes import Daemon, status_bytes, wait_until
from support.trust import TrustedApi, as_tenant, token_of, write_config
from support.wire import error_info, message, refused, span

BATCH, CALLS_PER_CONNECTION, OPEN_WAIT, OPEN_CREATE = 4096, 2000, 2, 3
LIMIT_FILES = (
    "common/limits.h",
    "server/core/dedup_table.h",
    "server/node/session_table.h",
    "server/trust/access.c",
)
GREEDY = (("authorization", f"Bearer {token_of('greedy')}"),)
TEXT = "x" * 256
LABELS = {f"{number:256}": TEXT for number in range(16)}

BASE_BYTES, BASE_DESCRIPTORS = 128 * MIB, 64
SILENT_CONNECTIONS = 256
# The most host memory that one of each takes. A name or a mapping keeps its lease's labels.
COSTS = {
    "LEASES": 10 * KIB,
    "ALLOCATIONS": KIB,
    "HOLDS": 128,
    "NAMES": 10 * KIB,
    "TENANT_METADATA_BYTES": 1,
    "DEDICATED": KIB,
    "MAPPINGS": 10 * KIB,
    "TICKETS": KIB,
    "REQUESTS": 256,
    "REQUEST_ANSWER_BYTES": 2,
    "KEPT_REQUEST_BYTES": 4,
    "SESSION_BYTES": 1,
    "CALLS": 32 * KIB,
    "STREAMS": 4 * MIB,
    "DIRECT_CONNECTIONS": 1536 * KIB,
    "RINGS": MIB,
    "large message bytes": 2,
    "connections": 64 * KIB,
}


def limit(name: str) -> int:
    text = "".join((ROOT / path).read_text() for path in LIMIT_FILES)
    found = re.search(rf"\bMAX_{name} (?:= )?\(?(\d*)(?: \* )?(MIB)?", text)
    assert found and any(found.groups()), name
    return int(found[1] or 1) * (MIB if found[2] else 1)


def pipelined(api: Any, method: str, requests: Iterable[dict[str, Any]]) -> Iterator[Any]:
    stub, calls = api.stub(method), deque[Any]()
    for request in requests:
        calls.append(stub.future(request, timeout=120))
        if len(calls) == 32:
            yield calls.popleft().result()
    yield from (call.result() for call in calls)


def padded(request: bytes, size: int) -> bytes:
    """With a field that the daemon does not know, as a newer client's might have."""
    room = size - len(request) - 6
    length = bytes((room >> shift & 0x7F) | (0x80 if shift < 21 else 0) for shift in (0, 7, 14, 21))
    return request + b"\xfa\x07" + length + bytes(room)


def stream_until_stopped(
    address: str, is_ready: Event, target: dict[str, int], count: int, large_count: int
) -> None:
    """Readers that never read and writers that never end, in a process of their own."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    api = TrustedApi(address)
    api.channel = grpc.insecure_channel(address, options)
    small, large = (
        message("WriteRequest")(
            ranges=[target | {"size_bytes": size}], data=bytes(size)
        ).SerializeToString()
        for size in (MIB, limit("MESSAGE_BYTES") - KIB)
    )
    calls = [
        api.stub("Read")({"ranges": [target] * 100}, metadata=GREEDY) for _ in range(count // 2)
    ]
    for number in range(count - count // 2):
        requests = itertools.repeat(large if number < large_count else small)
        calls.append(api.stub("Write").future(requests, metadata=GREEDY))
    for each in calls[: count // 2]:
        each.initial_metadata()
    is_ready.set()
    time.sleep(600)


def call_without_requests(address: str, is_ready: Event, count: int) -> None:
    async def call() -> None:
        options, calls = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)], []
        for start in range(0, count, CALLS_PER_CONNECTION):
            channel = grpc.aio.insecure_channel(address, options)
            stub = channel.stream_unary("/gpupool.v1.DeviceService/GetMemoryStats")
            calls += [
                stub(metadata=GREEDY) for _ in range(min(CALLS_PER_CONNECTION, count - start))
            ]
            await calls[-1].wait_for_connection()
        is_ready.set()
        await asyncio.sleep(600)

    asyncio.run(call())


class Load:
    def __init__(self, daemon: Daemon, stack: contextlib.ExitStack, scale: float, seed: int):
        self.daemon, self.stack, self.scale = daemon, stack, scale
        self.random = random.Random(seed)
        self.pid: int = daemon.process.pid
        self.api, self.other = as_tenant(daemon, "greedy"), as_tenant(daemon, "modest")
        self.lease, self.other_lease = self.api.lease(86400), self.other.lease(86400)
        self.block = self.api.allocate(self.lease, 8 * MIB)
        self.api.Fill(range=span(self.block), value=1)
        self.counts = dict.fromkeys(COSTS, 0)
        self.counts |= {"LEASES": 1, "ALLOCATIONS": 1, "connections": 3}
        self.silent_count = 0
        self.ids: list[int] = []
        self.notes: list[str] = []
        self.serve_other()
        self.last_bytes = self.idle_bytes = status_bytes(self.pid, "VmHWM")

    def wanted(self, name: str) -> int:
        return max(math.ceil(limit(name) * self.scale), 2) - self.counts[name]

    def expect_limit(self, name: str, one_more: Callable[[], object]) -> None:
        if self.counts[name] == limit(name):
            with refused("RESOURCE_EXHAUSTED", "limit", "LIMIT_EXCEEDED"):
                one_more()
            self.notes.append(f"{name} refused")

    def serve_other(self) -> None:
        """On a new connection, which needs a descriptor."""
        api, data = as_tenant(self.daemon, "modest"), self.random.randbytes(2 * MIB)
        lease = api.lease()
        block = api.allocate(lease, len(data))
        api.write(block, data)
        assert api.read(block) == data
        assert not api.RenewLeases(lease_ids=[lease, self.other_lease]).lost_lease_ids
        api.ReleaseLease(lease_id=lease)
        api.channel.close()

    def measure(self, step: str) -> None:
        began = time.monotonic()
        self.serve_other()
        served_ms = (time.monotonic() - began) * 1000
        counts = self.counts
        used, descriptors = status_bytes(self.pid, "VmHWM"), soak.descriptor_count(self.pid)
        bound = BASE_BYTES + sum(COSTS[name] * count for name, count in counts.items())
        held = sum(counts[name] for name in ("DEDICATED", "MAPPINGS", "DIRECT_CONNECTIONS"))
        held += 3 * counts["connections"]
        most = BASE_DESCRIPTORS + held + min(self.silent_count, SILENT_CONNECTIONS)
        print(
            f"{step:12} {(used - self.last_bytes) / MIB:+8.1f} {used / MIB:8.0f} {bound / MIB:8.0f}"
            f" {descriptors:7} {most:7} {served_ms:7.0f}  {', '.join(self.notes)}",
            flush=True,
        )
        self.last_bytes, self.notes = used, []
        # A sanitizer keeps freed memory, and pads the rest.
        assert used <= bound or soak.IS_SANITIZED, counts
        assert descriptors <= most, counts

    def labelled_leases(self, count: int, **fields: object) -> list[int]:
        requests = ({"ttl": {"seconds": 86400}, "labels": LABELS, **fields} for _ in range(count))
        return [reply.lease.id for reply in pipelined(self.api, "AcquireLease", requests)]

    def send_all(self, method: str, requests: Iterable[dict[str, Any]]) -> None:
        deque(pipelined(self.api, method, requests), maxlen=0)

    # ---- Steps ----

    def names(self) -> None:
        count, metadata = self.wanted("NAMES"), bytes(limit("METADATA_BYTES"))
        heavy = math.ceil(self.wanted("TENANT_METADATA_BYTES") / len(metadata))
        for start in range(0, count, BATCH):
            leases = self.labelled_leases(min(BATCH, count - start))
            names = [{"lease_id": id, "name": f"{start + i:512}"} for i, id in enumerate(leases)]
            self.send_all("OpenName", (name | {"mode": OPEN_CREATE} for name in names))
            for name in names[:heavy] if start == 0 else []:
                self.api.SealName(**name, keep=True, metadata=metadata)
                self.counts["TENANT_METADATA_BYTES"] += len(metadata)
            rest = names[heavy if start == 0 else 0 :]
            one_more = functools.partial(self.api.SealName, **rest[0], metadata=b"x")
            if start == 0:
                self.expect_limit("TENANT_METADATA_BYTES", one_more)
            self.send_all("SealName", (name | {"keep": True} for name in rest))
            self.send_all("ReleaseLease", ({"lease_id": lease} for lease in leases))
        self.counts["NAMES"] += count
        self.expect_limit(
            "NAMES", lambda: self.api.OpenName(lease_id=self.lease, name="more", mode=OPEN_CREATE)
        )

    def mappable(self) -> Any:
        spec = {"mappable": True, "label": TEXT, "element_type": TEXT}
        block = self.api.allocate(self.lease, 1, **spec)
        self.counts["DEDICATED"] += 1
        self.counts["ALLOCATIONS"] += 1
        return block

    def mappings(self) -> None:
        """A tenant's share is under a quarter of the descriptors. These leave half for memfds."""
        block = self.mappable()
        count = min(self.wanted("MAPPINGS"), resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 10)
        for lease in self.labelled_leases(count):
            (held,) = self.api.Hold(lease_id=lease, allocation_ids=[block.id]).allocations
            self.stack.enter_context(map_socket.count_as_mapped(self.daemon, self.api, held))
            self.api.ReleaseLease(lease_id=lease)
        self.counts["MAPPINGS"] += count
        self.notes.append(f"{count} mappings")
        if count == limit("MAPPINGS"):
            self.notes.append("MAPPINGS refused")
            with contextlib.suppress(map_socket.Refused):
                map_socket.count_as_mapped(self.daemon, self.api, block)
                raise AssertionError("a mapping past the limit")

    def dedicated(self) -> None:
        try:
            for _ in range(self.wanted("DEDICATED")):
                self.mappable()
        except grpc.RpcError as error:
            assert error_info(error).reason == "LIMIT_EXCEEDED" and "descriptors" in error.details()
            self.notes.append(f"refused for descriptors at {self.counts['DEDICATED']}")
        self.expect_limit("DEDICATED", self.mappable)

    def allocations(self) -> None:
        spec = {"size_bytes": 1, "label": TEXT, "element_type": TEXT}
        count = self.wanted("ALLOCATIONS")
        for start in range(0, count, BATCH):
            specs = [spec] * min(BATCH, count - start)
            reply = self.api.Allocate(lease_id=self.lease, specs=specs, request_id=f"{start:64}")
            self.ids = self.ids or [block.id for block in reply.allocations]
            remembered = self.counts["REQUEST_ANSWER_BYTES"] + reply.ByteSize()
            self.counts["REQUEST_ANSWER_BYTES"] = min(remembered, limit("REQUEST_ANSWER_BYTES"))
        self.counts["ALLOCATIONS"] += count
        self.expect_limit("ALLOCATIONS", lambda: self.api.allocate(self.lease, 1))

    def holds(self) -> None:
        """An allocation's first holder counts too, once there is a second."""
        most = self.counts["HOLDS"] = min(len(self.ids), self.wanted("HOLDS") // 2)
        while count := most if self.scale == 1 else min(most, self.wanted("HOLDS")):
            (lease,) = self.labelled_leases(1)
            self.counts["LEASES"] += 1
            try:
                self.api.Hold(lease_id=lease, allocation_ids=self.ids[:count])
                self.counts["HOLDS"] += count
            except grpc.RpcError as error:
                assert error_info(error).reason == "LIMIT_EXCEEDED" and self.scale == 1
                most, self.notes = most // 2, ["HOLDS refused"]
            assert self.counts["HOLDS"] <= limit("HOLDS")

    def leases(self) -> None:
        self.counts["LEASES"] += len(self.labelled_leases(self.wanted("LEASES")))
        self.expect_limit("LEASES", self.api.lease)

    def requests(self) -> None:
        """A refusal is remembered like any answer."""
        stub, count = self.api.stub("Allocate"), self.wanted("REQUESTS")
        request = {"lease_id": 1, "specs": [{"size_bytes": 1}]}
        for start in range(0, count, 64):
            ids = (f"r{number:63}" for number in range(start, start + 64))
            calls = [stub.future(request | {"request_id": id}, timeout=120) for id in ids]
            assert all(call.code() == grpc.StatusCode.NOT_FOUND for call in calls)
        self.counts["REQUESTS"] += count

    def sessions(self) -> None:
        """Twice as many as the daemon keeps."""
        wanted = self.wanted("SESSION_BYTES")
        self.send_all("OpenSession", [{}] * (2 * wanted // 512))
        self.counts["SESSION_BYTES"] += min(2 * wanted, limit("SESSION_BYTES"))

    def tickets(self) -> None:
        spec = {"size_bytes": 4096, "label": TEXT, "element_type": TEXT}
        request, count = {"lease_id": self.lease, "wrap": spec}, self.wanted("TICKETS")
        self.send_all("CreateMapTicket", [request] * count)
        self.counts["TICKETS"] += count
        self.expect_limit("TICKETS", lambda: self.api.CreateMapTicket(**request))

    def oversized(self) -> None:
        most = limit("MESSAGE_BYTES")
        too_many_items = b"\x1a\x00" * (most // 2)
        self.counts["large message bytes"] += most
        for request in (padded(b"", most + 1), padded(b"", 8 * most), too_many_items):
            for _ in range(math.ceil(8 * self.scale)):
                code = self.api.start("Allocate", request).code().name
                assert code == ("RESOURCE_EXHAUSTED" if len(request) > most else "INVALID_ARGUMENT")

    def connections(self) -> None:
        """They say nothing at all."""
        path = self.daemon.address.removeprefix("unix:")
        count = math.ceil(2 * SILENT_CONNECTIONS * self.scale)
        for _ in range(count):
            self.stack.enter_context(socket.socket(socket.AF_UNIX)).connect(path)
            self.stack.enter_context(map_socket.connect(self.daemon))
        self.counts["connections"] += count
        self.silent_count += count

    def direct_connections(self) -> None:
        """Each fills its buffers, and its ring if it has one, and stalls in the largest request."""
        size, rings = limit("CACHE_REQUEST_BYTES"), self.wanted("RINGS")
        for number in range(self.wanted("DIRECT_CONNECTIONS")):
            connection = self.stack.enter_context(
                direct.Connection(self.daemon, token_of("greedy"), wants_ring=number < rings)
            )
            if not connection.calls:
                self.notes.append(f"sent to gRPC for lack of descriptors at {number}")
                break
            connection.write(self.block, connection.read(self.block, 0, 512 * KIB))
            connection.send(
                direct.frame(direct.CALL, bytes(size - 1), direct.CODES["FindKeys"], size=size)
            )
            self.counts["DIRECT_CONNECTIONS"] += 1
            self.counts["RINGS"] += bool(connection.ring)

    def waits(self) -> None:
        """For a name that never comes, each with the largest request. They count as streams."""
        wait = message("OpenNameRequest")(lease_id=self.lease, name="never", mode=OPEN_WAIT)
        request = padded(wait.SerializeToString(), limit("MESSAGE_BYTES"))
        count = math.ceil(16 * self.scale)
        for _ in range(count):
            self.stack.callback(self.api.stub("OpenName").future(request).cancel)
        # The daemon reads the requests side by side, so it has them once it has this one.
        self.api.start("ListNames", padded(b"", limit("MESSAGE_BYTES"))).result()
        self.counts["STREAMS"] += count
        self.counts["large message bytes"] += count * len(request)

    def calls(self) -> None:
        """Calls that never send their request. They end after the measurement."""
        count = self.wanted("CALLS")
        self.start_client(call_without_requests, count)
        self.counts["CALLS"] += count
        self.counts["connections"] += math.ceil(count / CALLS_PER_CONNECTION)
        if count == limit("CALLS"):
            self.await_refusal("calls are in progress")

    def end_calls(self) -> None:
        self.client.kill()
        wait_until(lambda: not self.api.start("GetMemoryStats", {}).exception(), "room for calls")

    def await_refusal(self, words: str) -> None:
        wait_until(lambda: words in str(self.api.start("Write", iter([])).exception()), words)
        self.notes.append(f"refused: {words}")

    def start_client(self, behaviour: Callable[..., None], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        is_ready = context.Event()
        self.client = context.Process(
            target=behaviour, args=(self.daemon.address, is_ready, *arguments)
        )
        self.client.start()
        self.stack.callback(self.client.join)
        self.stack.callback(self.client.kill)
        assert is_ready.wait(120)

    def streams(self) -> None:
        self.end_calls()
        self.waits()
        count = self.wanted("STREAMS")
        large_count = math.ceil(count / 32)
        before = self.other.stats().total_transferred_bytes
        self.start_client(stream_until_stopped, span(self.block), count, large_count)
        if self.scale == 1:
            self.await_refusal("streams are open")
        wait_until(lambda: self.other.stats().total_transferred_bytes > before + 2 * count * MIB)
        assert self.client.pid
        os.kill(self.client.pid, signal.SIGSTOP)
        self.counts["STREAMS"] += count
        self.counts["large message bytes"] += large_count * limit("MESSAGE_BYTES")
        self.counts["connections"] += 1


def main() -> int:
    parser = soak.parser(__doc__)
    parser.add_argument("--untimed", action="store_true", help="leave out the timed floods")
    parser.add_argument("--scale", type=float, default=1, help="the part of each limit to reach")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print(f"bounds: {options.scale:g} of each limit, with ulimit -n {most_files}")
    is_fair = options.untimed or floods.time_all(options.scale)
    print("step         MiB more  peak MiB   bound     fds   bound  ms to serve another tenant")
    with soak.scratch() as folder:
        config: Path = write_config(folder / "config", {"greedy": {"map": "yes"}, "modest": {}})
        flags = ("--backend=host", "--host-memory=64GiB", "--config", config)
        with soak.serving(*flags) as daemon, contextlib.ExitStack() as stack:
            load = Load(daemon, stack, options.scale, options.seed)
            load.measure("idle")
            for step in (
                *(load.names, load.mappings, load.dedicated, load.allocations, load.holds),
                *(load.leases, load.requests, load.sessions, load.tickets, load.oversized),
                *(load.connections, load.direct_connections, load.calls, load.streams),
            ):
                step()
                load.measure(step.__name__)
    limited = [name for name in COSTS if name.isupper()]
    whole = sum(COSTS[name] * limit(name) for name in limited)
    print(f"at every limit, one tenant is bounded by {whole / GIB:.1f} GiB")
    if soak.IS_SANITIZED:
        print("memory was not checked, since this build has a sanitizer")
    return int(not is_fair)


if __name__ == "__main__":
    sys.exit(main())
