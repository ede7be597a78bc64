"""Every byte, in every view, against a model that knows nothing of the pool."""

import collections
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.json_format import MessageToDict

from support.paths import MIB
from support.processes import fake_driver
from support.wire import HEAPS, Api, out_of_memory, span

DEVICE, PINNED, WRITE_COMBINED, MANAGED = HEAPS
BUDGETS = ("--pinned-memory=96MiB", "--write-combined-memory=48MiB", "--managed-memory=128MiB")
METRICS = ("--metrics", "127.0.0.1:0")
CLIKA = (
    "device_free_bytes device_total_bytes active_bytes requested_bytes reserved_bytes cached_bytes "
    "peak_active_bytes peak_reserved_bytes num_allocs num_frees num_oom "
    "wrapped_bytes wrapped_allocs"
)


def rounded(size):
    return -(-size // 256) * 256


class Model:
    def __init__(self, heaps):
        self.blocks = {}
        self.leases = set()
        self.heaps = {heap: collections.Counter() for heap in heaps}
        self.device = collections.Counter()

    def count(self, block, sign):
        heap = self.heaps[block.heap]
        heap["active_bytes"] += sign * rounded(block.size_bytes)
        heap["requested_bytes"] += sign * block.size_bytes
        heap["num_allocs" if sign > 0 else "num_frees"] += 1
        heap["peak_active_bytes"] = max(heap["peak_active_bytes"], heap["active_bytes"])

    def add(self, block):
        self.blocks[block.id] = block
        block.tenant = "default"
        self.count(block, +1)

    def remove(self, block):
        self.count(self.blocks.pop(block.id), -1)

    def expected_heaps(self, api, size, budgets):
        """Each heap's figures. Which extents there are is the pool's choice, so they are asked."""
        figures = {}
        for heap, counted in self.heaps.items():
            pages = list(api.pages("GetPoolLayout", heap=heap, page_size=50))
            extents = [(e.offset, e.size_bytes) for page in pages for e in page.extents]
            blocks = [block for page in pages for block in page.blocks]
            assert {b.allocation_id: (b.size_bytes, b.lease_id) for b in blocks} == {
                b.id: (rounded(b.size_bytes), b.lease_ids[0])
                for b in self.blocks.values()
                if b.heap == heap
            }
            backed = {at for offset, n in extents for at in range(offset, offset + n, 2 * MIB)}
            end = 0
            for block in blocks:
                assert block.offset >= end, "blocks overlap"
                end = block.offset + block.size_bytes
                first = block.offset - block.offset % (2 * MIB)
                assert backed.issuperset(range(first, end, 2 * MIB))
            names = "active_bytes requested_bytes peak_active_bytes num_allocs num_frees num_oom"
            figures[heap] = {name: counted[name] for name in names.split()}
            figures[heap]["reserved_bytes"] = reserved = sum(n for _, n in extents)
            figures[heap]["cached_bytes"] = reserved - counted["active_bytes"]

        managed = figures.get(MANAGED, collections.Counter())
        on_device = size - figures[DEVICE]["active_bytes"] - managed["reserved_bytes"]
        for heap, figure in figures.items():
            in_budget = budgets[heap] - figure["active_bytes"]
            shared = {DEVICE: on_device, MANAGED: on_device + figure["cached_bytes"]}
            figure["available_bytes"] = min(in_budget, shared.get(heap, in_budget))
        return figures


def expected_extended(stats, heaps):
    allocations = stats.pool_hits + stats.pool_misses
    host_heaps = [heaps[heap] for heap in (PINNED, WRITE_COMBINED) if heap in heaps]
    return {
        "TotalMemoryBytes": stats.device_total_bytes,
        "UsedMemoryBytes": stats.active_bytes,
        "PeakMemoryUsageBytes": stats.peak_active_bytes,
        "AvailableMemoryBytes": stats.available_bytes,
        "PooledMemoryBytes": stats.cached_bytes,
        "PinnedMemoryBytes": sum(heap.active_bytes for heap in host_heaps),
        "UnifiedMemoryBytes": heaps[MANAGED].active_bytes if MANAGED in heaps else 0,
        "AllocationCount": stats.num_allocs,
        "DeallocationCount": stats.num_frees,
        "PoolHits": stats.pool_hits,
        "PoolMisses": stats.pool_misses,
        "PoolEfficiency": allocations and stats.pool_hits / allocations,
        "MemoryFragmentation": stats.available_bytes
        and 1 - stats.largest_block_bytes / stats.available_bytes,
        "HostToDeviceTransfers": stats.host_to_device_transfers,
        "DeviceToHostTransfers": stats.device_to_host_transfers,
        "TotalTransferredBytes": stats.total_transferred_bytes,
        "AverageBandwidth": stats.transfer_nanoseconds
        and stats.total_transferred_bytes / 1e6 / (stats.transfer_nanoseconds / 1e9),
    }


def expected_cal(stats, heaps, window):
    def both(heap):
        found = heaps.get(heap)
        return (found.available_bytes, found.largest_block_bytes) if found else (0, 0)

    def mappable(heap):
        return [heaps[heap].largest_mappable_bytes if heap in heaps else 0] * 2

    parts = {
        "VisibleHeap": [min(size, window) for size in both(DEVICE)],
        "InvisibleHeap": [max(size - window, 0) for size in both(DEVICE)],
        "CoherentHeap": both(MANAGED),
        "DirectHeap": mappable(DEVICE),
        "RemoteSharedHeap": (0, 0),
        "CachedRemoteSharedHeap": mappable(PINNED),
    }
    fields = {"availLocalRAM": stats.available_bytes}
    fields["availUncachedRemoteRAM"], fields["largestBlockRemoteHeap"] = both(WRITE_COMBINED)
    fields["availCachedRemoteRAM"], fields["largestBlockCachedRemoteHeap"] = both(PINNED)
    for name, (available, largest) in parts.items():
        fields |= {f"avail{name}": available, f"largestBlock{name}": largest}
    return {name: size // MIB for name, size in fields.items()} | {"struct_size": 72}


def check_every_view(daemon, model, size, is_host):
    api = daemon.api
    reply = api.GetMemoryStats()
    stats, heaps = reply.stats, {heap.heap: heap for heap in reply.stats.heaps}
    budgets = {heap: figures.total_bytes for heap, figures in heaps.items()}
    metrics = daemon.metrics()
    for heap, figures in model.expected_heaps(api, size, budgets).items():
        assert heaps[heap].pool_hits + heaps[heap].pool_misses == figures["num_allocs"]
        for name, value in figures.items():
            assert getattr(heaps[heap], name) == value, (HEAPS[heap], name)
            assert heap != DEVICE or getattr(stats, name) == value
            suffix = "_total" * name.startswith("num_")
            assert metrics[f"gpupool_{name}{suffix}", HEAPS[heap]] == value
    for name, value in {**model.device, "live_leases": len(model.leases)}.items():
        assert getattr(stats, name) == value, name

    assert {b.id: b for b in api.allocations()} == model.blocks
    held = collections.Counter()
    for block in model.blocks.values():
        held[block.lease_ids[0]] += rounded(block.size_bytes)
    assert {i.id: i.active_bytes for i in api.leases()} == {i: held[i] for i in model.leases}

    views = {
        "clika": ({name: getattr(stats, name) for name in CLIKA.split()}, None),
        "extended": (expected_extended(stats, heaps), reply.extended),
        "cal": (expected_cal(stats, heaps, 2**64 if is_host else stats.bar1_free_bytes), reply.cal),
    }
    for view, (expected, on_wire) in views.items():
        (shown,) = daemon.json("stats", "--view", view)["devices"]
        assert set(shown) - {"LastUpdate"} == {"server", "uuid", *expected}
        # The driver's figure may have been sampled anew, and need not show managed memory at once.
        if view == "clika" and not is_host:
            free = expected.pop("device_free_bytes")
            assert shown["device_free_bytes"] == pytest.approx(free, abs=budgets[MANAGED] + 8 * MIB)
        assert {name: shown[name] for name in expected} == pytest.approx(expected, rel=1e-10)
        if on_wire is not None:
            sent = {name: float(MessageToDict(on_wire).get(name, 0)) for name in expected}
            assert sent == pytest.approx(expected, rel=1e-10)


class Workload:
    def __init__(self, daemon, seed):
        self.rng = random.Random(seed)
        self.clients = [Api(daemon.address) for _ in range(3)]
        self.model = Model([heap.heap for heap in daemon.api.stats().heaps])
        self.contents = {}

    @property
    def api(self):
        return self.rng.choice(self.clients)

    def some_lease(self):
        if not self.model.leases or self.rng.random() < 0.1:
            self.model.leases.add(lease := self.api.lease())
            self.contents[lease] = None
            self.model.device["leases_granted"] += 1
        # In the order of their making, since ids are random.
        return self.rng.choice([key for key in self.contents if key in self.model.leases])

    def some_block(self):
        return self.rng.choice(list(self.model.blocks.values()))

    def largest(self, heap):
        return next(h.largest_block_bytes for h in self.api.stats().heaps if h.heap == heap)

    def allocate(self):
        heap, lease = self.rng.choice([DEVICE, *self.model.heaps]), self.some_lease()
        for _ in range(self.rng.randrange(1, 6)):
            size = self.rng.randrange(1, 1 << self.rng.randrange(10, 27))
            if size <= self.largest(heap):
                self.model.add(block := self.api.allocate(lease, size, heap=heap))
                self.contents[block.id] = bytes(min(size, 3 * MIB))

    def free(self):
        self.api.free(block := self.some_block())
        self.model.remove(block)

    def write(self):
        block = self.some_block()
        self.contents[block.id] = data = self.rng.randbytes(len(self.contents[block.id]))
        self.api.write(block, data)
        self.model.device.update(host_to_device_transfers=1, total_transferred_bytes=len(data))

    def read(self):
        data = self.contents[(block := self.some_block()).id]
        assert self.api.read(block, 0, len(data)) == data
        self.model.device.update(device_to_host_transfers=1, total_transferred_bytes=len(data))

    def copy_or_fill(self):
        source, target = self.some_block(), self.some_block()
        size = min(len(self.contents[block.id]) for block in (source, target))
        if source is target:
            self.api.Fill(range=span(target, 0, size), value=7)
        else:
            self.api.Copy(source=span(source, 0, size), target=span(target, 0, size))
        data = b"\7" * size if source is target else self.contents[source.id][:size]
        self.contents[target.id] = data + self.contents[target.id][size:]

    def release(self):
        self.api.ReleaseLease(lease_id=(lease := self.some_lease()))
        self.model.leases.remove(lease)
        for block in [b for b in self.model.blocks.values() if b.lease_ids == [lease]]:
            self.model.remove(block)

    def trim_and_reset(self):
        before = sum(heap.reserved_bytes for heap in self.api.stats().heaps)
        released = self.api.TrimPool().released_bytes
        self.api.ResetPeakStats()
        heaps = self.api.stats().heaps
        assert before - released == sum(heap.peak_reserved_bytes for heap in heaps)
        for counted in self.model.heaps.values():
            counted["peak_active_bytes"] = counted["active_bytes"]

    def check_the_promise(self):
        heap, lease = self.rng.choice([DEVICE, *self.model.heaps]), self.some_lease()
        largest = self.largest(heap)
        with out_of_memory(f"the {HEAPS[heap]} heap"):
            self.api.allocate(lease, largest + 32 * MIB, heap=heap)
        self.model.heaps[heap]["num_oom"] += 1
        if largest:
            self.model.add(block := self.api.allocate(lease, largest, heap=heap))
            self.api.free(block)
            self.model.remove(block)

    def step(self):
        steps = [self.allocate] * 6 + [self.free, self.write, self.read, self.copy_or_fill] * 3
        steps += [self.release, self.trim_and_reset]
        self.rng.choice(steps if self.model.blocks else [self.allocate])()


def check_a_workload(daemon, size, is_host):
    """`size` is what the device and managed heaps have between them."""
    workload = Workload(daemon, seed=1)
    assert len(workload.model.heaps) == (1 if is_host else 4)
    for _ in range(100):
        workload.step()
        check_every_view(daemon, workload.model, size, is_host)


@pytest.mark.large
def test_a_random_workload_agrees_with_the_model_in_every_view(start, backend):
    check_a_workload(start(400 * MIB, *BUDGETS, *METRICS), math.inf, backend == "host")


@pytest.mark.large
def test_it_agrees_on_a_gpu_that_is_smaller_than_its_budgets(launch):
    """The driver's free memory must be exact, so this takes the fake without its quirks."""
    machine = fake_driver("t4:512MiB") | {"FAKE_CUDA_MODE": ""}
    daemon = launch("--headroom=80MiB", *BUDGETS, *METRICS, **machine)
    check_a_workload(daemon, 400 * MIB, is_host=False)


@pytest.mark.parametrize("seed", [2, 3])
def test_the_largest_block_fits_and_32_mib_more_does_not(start, seed):
    workload = Workload(start(400 * MIB, *BUDGETS), seed)
    for _ in range(200):
        workload.step()
        workload.check_the_promise()


def test_snapshots_under_load_are_consistent(start):
    daemon = start(400 * MIB, *BUDGETS, "--idle-trim=0")
    heaps = [heap.heap for heap in daemon.api.stats().heaps]
    done = threading.Event()

    def churn(seed):
        api, rng = Api(daemon.address), random.Random(seed)
        while not done.is_set():
            lease = api.lease()
            for _ in range(3):
                block = api.allocate(lease, rng.randrange(1, 2 * MIB), heap=rng.choice(heaps))
                api.Fill(range=span(block), value=1)
            api.free(block)
            api.ReleaseLease(lease_id=lease)

    with ThreadPoolExecutor(4) as threads:
        workers = [threads.submit(churn, seed) for seed in range(4)]
        try:
            while (stats := daemon.api.stats()).leases_granted < 300:
                assert not any(worker.done() for worker in workers)
                for s in (stats, *stats.heaps):
                    assert s.requested_bytes <= s.active_bytes <= s.reserved_bytes
                    assert s.cached_bytes == s.reserved_bytes - s.active_bytes
                    assert s.largest_block_bytes <= s.available_bytes
        finally:
            done.set()
            for worker in workers:
                worker.result()
