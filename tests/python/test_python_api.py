"""Devices, leases, copies, errors, tenants and placement."""

import array
import pickle
import random
import signal
import threading

import pytest

import gpupool
from support.clients import connect
from support.paths import GIB, MIB
from support.processes import pause, wait_until
from support.trust import Authority, tls_flags, token_of, write_config


def test_devices_span_servers_and_a_dead_one_is_listed(host, fake, folder):
    gpus = fake("h100,t4")
    with gpupool.connect([host.address, gpus.address, f"unix:{folder}/none"]) as client:
        found = [device.properties() for device in client.devices()]
        assert sorted(entry.kind for entry in found) == ["cpu", "cuda", "cuda", "unknown"]
        (t4,) = (entry for entry in found if "T4" in entry.name)
        assert (t4.supports_fp16, t4.supports_bf16, t4.index) == (True, False, 1)
        assert client.device(t4.uuid) == client.devices()[found.index(t4)]

        here, there, dead = client.servers()
        assert here.devices[0].stats.device_total_bytes == GIB and here.local and not here.error
        assert [heap.heap for heap in there.devices[0].heaps][:2] == ["device", "pinned"]
        assert isinstance(dead.error, gpupool.UnavailableError) and dead.devices == ()
        assert [entry.ready for entry in client.health()] == [True, True, False]
        with pytest.raises(gpupool.NotFoundError):
            client.device(4)


@pytest.mark.transports()
def test_statistics_and_lists_show_a_lease(device):
    with device.lease(ttl=30, labels={"job": "naïve"}) as lease:
        buffer = lease.alloc(1000, label="weights", element_type="float", element_size=4)
        stats = device.stats()
        assert (stats.active_bytes, stats.requested_bytes, stats.live_leases) == (1024, 1000, 1)
        assert device.heap_stats("device").active_bytes == 1024
        assert device.extended_stats().AllocationCount == 1
        assert 1000 < device.cal_status().availLocalRAM < 1024
        (listed,) = device.leases()
        assert (listed.id, listed.ttl_ms, listed.labels["job"]) == (lease.id, 30_000, "naïve")
        (block,) = device.allocations(lease.id)
        assert (block.id, block.label, block.heap) == (buffer.allocation_id, "weights", "device")
        assert (block.lease_ids, block.element_type) == ((lease.id,), "float")
        assert buffer.allocation_id in [entry.allocation_id for entry in device.layout()]
    assert buffer.closed and (device.stats().active_bytes, device.leases()) == (0, [])
    assert wait_until(device.trim) == 2 * MIB
    device.reset_peak_stats()
    assert device.stats().peak_active_bytes == 0


def test_a_watch_follows_changes(device, lease):
    watch = device.watch()
    assert next(watch).active_bytes == 0
    kept = []
    # Later than one step of the wait.
    timer = threading.Timer(0.3, lambda: kept.append(lease.alloc(MIB)))
    timer.start()
    assert next(stats for stats in watch if stats.active_bytes).active_bytes == MIB
    timer.join()
    device.client.close()
    with pytest.raises(ValueError, match="closed"):
        next(watch)


@pytest.mark.transports()
def test_bytes_go_in_and_out(lease):
    data = random.Random(1).randbytes(MIB + 1) * 33 + b"end"
    buffer, other = lease.alloc_many([len(data) + 5, len(data) + 7])
    buffer.write(data, offset=5)
    other.copy_from(buffer, offset=2)
    assert other.read() == bytes(7) + data
    buffer[1:3].fill(0xAB)
    assert buffer.read(4) == b"\0\xab\xab\0" and buffer[-3:].read() == b"end"

    numbers = array.array("d", [0, 0])
    buffer.write(array.array("d", [1.5, -2]), 8)
    buffer[8:][:16].read_into(numbers)
    assert list(numbers) == [1.5, -2]


def test_empty_buffers_work(lease):
    eight = lease.alloc(8, mapped=True)
    for empty in lease.alloc(0), lease.alloc(0, mapped=True), eight[8:], eight[5:2]:
        empty.write(b"")
        empty.fill(1)
        assert (len(empty), empty.read(), bytes(memoryview(empty))) == (0, b"", b"")
    assert lease.alloc_many([]) == []


@pytest.mark.transports()
def test_an_error_has_the_c_status_and_message(device, lease):
    with pytest.raises(gpupool.OutOfMemoryError, match="2GiB") as raised:
        lease.alloc(2 * GIB)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.status, str(copy)) == (gpupool.Status.OUT_OF_MEMORY, str(raised.value))
    (event,) = device.events()
    assert (event.kind, event.reason, event.lease_id) == ("refused", "OUT_OF_MEMORY", lease.id)

    with pytest.raises(gpupool.Error) as raised:
        lease.alloc(1, heap="pinned")
    assert raised.value.status is gpupool.Status.NO_SUCH_HEAP
    # The exception's frames do not keep the lease.
    lease.close()
    assert device.leases() == []


def test_bad_arguments_are_refused_and_change_nothing(device, lease):
    buffer = lease.alloc(40 * MIB)
    for attempt, kind, words in [
        (lambda: lease.alloc(-1), ValueError, "not -1"),
        (lambda: lease.alloc(2**64 + 1), ValueError, "from 0 to"),
        (lambda: lease.alloc("1GiB"), TypeError, "integer, not '1GiB'"),
        (lambda: lease.alloc(1e3), TypeError, "integer"),
        (lambda: lease.alloc(1, label="a\0b"), ValueError, "NUL"),
        (lambda: lease.alloc(1, label="\udcff"), ValueError, "UTF-8"),
        (lambda: lease.alloc(1, heap="shared"), ValueError, "one of device, pinned"),
        (lambda: lease.alloc(1, alignment=300), ValueError, "power of two"),
        (lambda: device.lease(ttl=0), ValueError, "1s"),
        (lambda: device.lease(ttl=float("nan")), ValueError, "ttl"),
        (lambda: device.lease(ttl="15s"), TypeError, "seconds"),
        (lambda: device.lease(limit_bytes=0), ValueError, "more than 0"),
        (lambda: device.lease(labels={"rank": 3}), TypeError, "rank must be a str"),
        (lambda: device.client.reserve(1, count=0), ValueError, "count"),
        (lambda: device.client.device("GPU-nothing"), LookupError, "GPU-nothing"),
        (lambda: buffer.write(b"x" * (40 * MIB), 1), gpupool.OutOfRangeError, "do not fit"),
        (lambda: buffer[:4].write(b"12345"), gpupool.OutOfRangeError, "buffer of 4"),
        (lambda: buffer.read(2**60), gpupool.OutOfRangeError, "do not fit"),
        (lambda: buffer.write(memoryview(b"1234")[::2]), ValueError, "contiguous"),
        (lambda: buffer.write("text"), TypeError, "bytes-like"),
        (lambda: buffer.read_into(b"1234"), TypeError, "read-only"),
        (lambda: buffer.fill(256), ValueError, "not 256"),
        (lambda: buffer.copy_from(buffer[:9], 8), ValueError, "overlap"),
        (lambda: buffer[0], TypeError, "slices"),
        (lambda: memoryview(buffer), BufferError, "mapped=True"),
        (lambda: pickle.dumps(buffer), TypeError, "allocation_id"),
        (lambda: gpupool.connect([]), ValueError, "empty"),
    ]:
        with pytest.raises(kind, match=words):
            attempt()
    assert buffer.read(16) == bytes(16) and device.stats().num_allocs == 1


def test_a_call_lets_other_threads_run_and_close_its_client(host, device):
    pause(host.process)
    results = []
    thread = threading.Thread(target=lambda: results.append(device.stats()))
    thread.start()
    # The call pins the client. Were it to hold the GIL, it would time out before this went on.
    wait_until(lambda: device.client._handle.references == 2)
    thread.join(0.1)
    device.client.close()
    host.process.send_signal(signal.SIGCONT)
    thread.join()
    assert len(results) == 1


def test_a_hung_server_ends_even_an_endless_wait(host):
    with connect(host, timeout=1) as client:
        lease = client.device().lease()
        pause(host.process)
        with pytest.raises(TimeoutError):
            lease.open_name("never", "wait")
        host.process.send_signal(signal.SIGCONT)


def test_children_draw_on_a_reservation_under_its_limit(device):
    parent = device.lease(reserve_bytes=64 * MIB, limit_bytes=32 * MIB)
    child = device.lease(parent=parent)
    by_id = device.lease(parent=parent.id, ttl=1)
    buffer = child.alloc(24 * MIB)
    with pytest.raises(gpupool.QuotaExceededError):
        by_id.alloc(24 * MIB)
    listed = {lease.id: lease for lease in device.leases()}
    assert (listed[parent.id].reserve_bytes, listed[child.id].parent_lease_id) == (
        64 * MIB,
        parent.id,
    )

    parent.close()
    assert child.closed and buffer.closed and device.leases() == []
    with pytest.raises(gpupool.LeaseLostError):
        wait_until(by_id.check)


def test_placement_takes_the_tightest_devices_that_qualify(fake):
    with gpupool.connect(fake("h100,t4,a100").address) as client:

        def indexes(size, **conditions):
            return [fit.device.properties.index for fit in client.fits(size, **conditions)]

        assert indexes(GIB)[0] == 1 and len(indexes(GIB, local=True, same_host=True)) == 3
        assert sorted(indexes(GIB, needs_bf16=True)) == [0, 2]
        assert indexes(GIB, needs_fp8=True) == indexes(GIB, compute_capability=(8, 9)) == [0]
        assert indexes(GIB, name="a100") == [2] and indexes(20 * GIB, count=3) == []

        leases = client.reserve(20 * GIB, count=2, external=True, labels={"job": "a"})
        assert sorted(lease.device.ordinal for lease in leases) == [0, 2]
        for lease in leases:
            (found,) = lease.device.leases()
            assert (found.id, found.reserve_bytes) == (lease.id, 20 * GIB)
            assert found.external and found.labels["job"] == "a"
        with pytest.raises(gpupool.OutOfMemoryError):
            client.reserve(70 * GIB)


def test_tokens_certificates_tenants_and_revoking(launch, folder):
    authority = Authority(folder / "authority")
    tenants = {"boss": {"role": "admin"}, "team": {"quota": "8MiB", "certificate_name": "team"}}
    config = write_config(folder / "config", tenants)
    flags = tls_flags(authority.issue("server", "DNS:pool.example"), authority.cert)
    daemon = launch("--backend", "host", "--config", config, *flags)
    own = authority.issue("team")
    (folder / "token").write_text(token_of("boss") + "\r\n")

    def device_of(address=daemon.address, **settings):
        return gpupool.connect(address, **settings).device()

    with pytest.raises(gpupool.UnauthenticatedError):
        device_of(token="wrong").stats()
    tls = {"tls_ca": authority.cert, "tls_cert": own.cert, "tls_key": own.key}
    team = device_of(daemon.tcp_address, tls_server_name="pool.example", **tls)
    lease = team.lease()
    buffer = lease.alloc(MIB)
    with pytest.raises(gpupool.QuotaExceededError):
        lease.alloc(8 * MIB)
    with pytest.raises(gpupool.PermissionDeniedError):
        device_of(token=token_of("team")).revoke(lease.id)

    boss = device_of(token_file=folder / "token")
    with boss.lease(tenant="team") as given:
        assert {found.id for found in team.leases()} == {lease.id, given.id}
    (usage,) = team.client.servers()[0].devices[0].tenants
    assert (usage.tenant, usage.used_bytes, usage.quota_bytes) == ("team", MIB, 8 * MIB)
    assert boss.revoke(lease.id).held_bytes == MIB
    with pytest.raises(gpupool.LeaseLostError):
        buffer.read()


def test_a_drain_lasts_until_it_is_ended_or_forced(host):
    with gpupool.connect(host.address) as client:
        device = client.device()
        host.api.lease()
        assert device.drain(600) == gpupool.DrainInfo(stopping=False, lease_count=1, name_count=0)
        assert not client.health()[0].ready
        assert not device.drain().stopping and client.health()[0].ready
        with pytest.raises(gpupool.InvalidArgumentError, match="duration"):
            device.drain(1e9, force=True)
        assert device.drain(force=True) == gpupool.DrainInfo(True, 1, 0)
    assert host.process.wait(timeout=60) == 0


def test_a_server_says_whether_its_vault_holds_all(launch, host, vault, folder):
    whole = launch("--backend=host", *vault.flags)
    short = launch("--backend=host", f"--vault=unix:{folder}/absent")
    with gpupool.connect(
        [host.address, whole.address, short.address, f"unix:{folder}/none"]
    ) as client:
        found = [(each.has_vault, bool(each.vault_shortfall)) for each in client.servers()]
    assert found == [(False, False), (True, False), (True, True), (False, False)]
