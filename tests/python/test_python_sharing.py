"""Mapping, holding, wrapping and names, and how long each thing lives."""

import concurrent.futures
import contextlib
import fcntl
import pickle
import random
import signal
import threading

import pytest

import gpupool
from support import syscalls
from support.clients import connect
from support.map_socket import F_ADD_SEALS, F_SEAL_SHRINK
from support.paths import MIB
from support.processes import pause, wait_until
from support.python import check_python, start_python


def usage(daemon):
    stats = daemon.api.stats()
    return stats.active_bytes, stats.live_leases


def test_another_client_holds_and_maps_the_same_memory(host, lease):
    first = lease.alloc(100, mapped=True)
    with connect(host) as other:
        holder = other.device().lease()
        second = holder.hold(first.allocation_id, mapped=True)
        memoryview(first[10:])[:2] = b"hi"
        first.close()
        assert memoryview(second)[10:12] == second.read(2, offset=10) == b"hi"
        holder.hold(second.allocation_id).close()
        assert second.mapped and not hasattr(second, "__cuda_array_interface__")
        pooled = lease.alloc(1)
        with pytest.raises(gpupool.NotMappableError):
            holder.hold(pooled.allocation_id, mapped=True)


def test_an_evictable_name_gives_way_once_nobody_holds_it(device):
    with device.lease() as lease, lease.open_name("model", "create") as name:
        name.seal([lease.alloc(768 * MIB)], evictable=True)
        with pytest.raises(gpupool.Error, match="in use"):
            device.delete_name("model", unused=True)
    assert [name.evictable for name in device.names()] == [True]
    assert device.stats().evictable_bytes == 768 * MIB
    with pytest.raises(gpupool.OutOfMemoryError, match='"model"'):
        device.lease(reserve_bytes=2048 * MIB)
    device.lease(reserve_bytes=512 * MIB)
    refusal, eviction = device.events()
    assert refusal.unheld_names == (gpupool.UnheldNameInfo("model", 768 * MIB, "default", True),)
    assert (eviction.kind, eviction.name, device.names()) == ("evicted", "model", [])


def test_a_memfd_can_be_wrapped(device, lease):
    with open(syscalls.memfd_create("own", syscalls.MFD_ALLOW_SEALING), "r+b", buffering=0) as file:
        file.truncate(4096)
        with pytest.raises(gpupool.Error, match="shrink"):
            lease.wrap(file, 4096)
        fcntl.fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK)
        buffer = lease.wrap(file.fileno(), 4096, label="mine")
        buffer.write(b"remote")
        assert file.read(6) == b"remote" and device.stats().wrapped_bytes == 4096


def test_a_sealed_name_outlives_its_writer_and_is_read_only(device):
    with device.lease() as writer, writer.open_name("weights", "create") as name:
        assert name.writer and not device.names()[0].sealed
        buffers = writer.alloc_many([3, 5], mapped=True)
        memoryview(buffers[1])[:] = b"hello"
        with pytest.raises(ValueError, match="whole"):
            name.seal([buffers[0][1:]])
        name.seal(buffers, b"a\0b", keep=True)
        assert not name.writer and memoryview(buffers[0]).readonly
    (listed,) = device.names()
    assert (listed.name, listed.size_bytes, listed.expires_in_ms) == ("weights", 8, None)

    with device.lease() as reader:
        name = reader.open_name("weights", mapped=True)
        device.delete_name("weights")
        view = memoryview(name.buffers[1])
        assert (name.writer, name.metadata, view.readonly, view) == (False, b"a\0b", True, b"hello")
        with pytest.raises(gpupool.SealedError):
            name.buffers[0].fill(1)
        with pytest.raises(gpupool.NotFoundError):
            reader.open_name("weights")


@pytest.mark.parametrize("ending", ["name", "lease"])
def test_a_waiter_takes_over_from_a_writer_that_gives_up(device, lease, ending):
    name = lease.open_name("weights", "create")
    view = memoryview(lease.alloc(1, mapped=True))
    other = device.lease()
    with pytest.raises(gpupool.DeadlineExceededError, match=r"not sealed within 0\.3 s"):
        other.open_name("weights", "create", timeout=0.3)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiter = threads.submit(other.open_name, "weights", "create", timeout=60)
        (name if ending == "name" else lease).close()
        assert waiter.result().writer and view[0] == 0


@pytest.mark.parametrize("closing", ["buffer", "lease", "client", "garbage"])
@pytest.mark.parametrize("export", [memoryview, lambda buffer: buffer.__dlpack__()])
def test_a_view_keeps_its_memory_and_lease_and_nothing_else(host, closing, export):
    client = connect(host)
    lease = client.device().lease()
    buffer, unused = lease.alloc_many([MIB, MIB], mapped=True)
    view = export(buffer[1:])
    if closing == "garbage":
        del client, lease, buffer, unused
    else:
        for resource in {"buffer": [unused, buffer], "lease": [lease], "client": [client]}[closing]:
            resource.close()
        with pytest.raises(ValueError, match="buffer is closed"):
            buffer.read()
    wait_until(lambda: usage(host) == (2 * MIB, 1))
    if export is memoryview:
        view[-1] = 7
    del view
    wait_until(lambda: usage(host) == (0, closing == "buffer"))


def test_a_pickle_buffer_is_a_view_like_any_other(host, lease):
    buffer = lease.alloc(5, mapped=True)
    buffer.write(b"hello")
    wrapped = pickle.PickleBuffer(buffer)
    assert pickle.loads(pickle.dumps(wrapped, protocol=5)) == b"hello"
    buffer.close()
    raw = wrapped.raw()
    wrapped.release()
    assert raw == b"hello" and usage(host) == (2 * MIB, 1)
    raw.release()
    wait_until(lambda: usage(host) == (0, 1))


def test_a_child_lease_keeps_its_parent(host, device):
    child = device.lease(parent=device.lease(reserve_bytes=8 * MIB))
    view = memoryview(child.alloc(1, mapped=True))
    del child
    assert usage(host) == (2 * MIB, 2)
    view.release()
    wait_until(lambda: usage(host) == (0, 0))


def test_a_view_outlives_the_daemon(host, client, lease):
    view = memoryview(lease.alloc(MIB, mapped=True))
    view[:2] = b"ok"
    host.kill()
    client.close()
    assert view[:2] == b"ok"


def test_threads_may_close_what_others_use(host):
    def work(lease, seed):
        rng, views = random.Random(seed), []
        with contextlib.suppress(ValueError):
            while True:
                buffer = lease.alloc(rng.randrange(1, 5000), mapped=True)
                buffer.fill(seed)
                views = [*views[-3:], memoryview(buffer)]
                if len(views) == 4:
                    busy.set()
        return all(set(view) == {seed} for view in views)

    for closes_client in [False, True] * 4:
        client, busy = connect(host), threading.Event()
        lease = client.device().lease()
        with concurrent.futures.ThreadPoolExecutor() as threads:
            results = threads.map(work, [lease] * 3, [1, 2, 3])
            was_busy = busy.wait(60)
            (client if closes_client else lease).close()
            assert all(results) and was_busy
    wait_until(lambda: usage(host) == (0, 0))


@pytest.mark.parametrize(
    "wait", ['lease.open_name("never", "wait")', "list(device.watch())", "lease.alloc(1)"]
)
def test_ctrl_c_ends_a_wait_and_leaks_nothing(host, wait):
    program = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        device = gpupool.connect().device()
        lease = device.lease()
        try:
            print("waiting")
            while True:
                {wait}
        except KeyboardInterrupt:
            pass
        print(device.stats().active_bytes)
    """
    with start_python(program, host) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            wait_until(lambda: is_asleep(process))
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=8) == ("0\n", "")
        finally:
            process.kill()


def is_asleep(process):
    with open(f"/proc/{process.pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] == "S"


def test_ctrl_c_during_a_list_is_not_lost(host):
    program = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = gpupool.connect()
        input("connected\\n")
        try:
            print("listing")
            client.servers()
        except KeyboardInterrupt:
            print("interrupted")
    """
    with start_python(program, host) as process:
        process.stdout.readline()
        pause(host.process)
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        wait_until(lambda: is_asleep(process))
        process.send_signal(signal.SIGINT)
        host.process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=60) == ("interrupted\n", "")


def test_a_forked_child_keeps_its_mappings_and_frees_nothing(host):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with gpupool.connect() as client, client.device().lease() as lease:
            buffer = lease.alloc(5, mapped=True)
            view = memoryview(buffer)
            if os.fork() == 0:
                view[:] = b"child"
                try:
                    lease.alloc(1)
                except gpupool.ForkedError:
                    sys.exit(7)
            print(os.waitstatus_to_exitcode(os.wait()[1]), buffer.read())
    """
    assert check_python(program, host) == "7 b'child'\n"


def test_a_lease_that_is_ended_keeps_its_views(host):
    with connect(host) as client, client.device().lease() as lease:
        buffer = lease.alloc(5, mapped=True)
        view = memoryview(buffer)
        lease.alloc(MIB)
        lease.end()
        lease.end()
        view[:] = b"after"
        assert host.api.stats().live_leases == 0
        assert host.api.stats().active_bytes == host.api.stats().orphaned_bytes == 2 * MIB
        with pytest.raises(gpupool.LeaseLostError, match="ended by this process"):
            buffer.read()
        view.release()
    wait_until(lambda: host.api.stats().active_bytes == 0)


def test_exit_releases_leases_after_the_last_handler_but_unmaps_no_view(host):
    program = """
        import atexit, ctypes, threading
        device = gpupool.connect().device()
        leaked, busy = device.lease(ttl=3600), device.lease(ttl=3600, labels={"job": "busy"})
        buffer = leaked.alloc(100)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))
        atexit.register(lambda: print(buffer.read(2)))

        def hash_for_ever(view):
            import hashlib
            while True:
                hashlib.sha256(view)
                started.set()

        started, view = threading.Event(), memoryview(busy.alloc(8 << 20, mapped=True))
        threading.Thread(target=hash_for_ever, args=[view], daemon=True).start()
        started.wait()
    """
    assert check_python(program, host) == "b'\\x00\\x00'\n"
    assert [lease["labels"]["job"] for lease in host.json("leases")["leases"]] == ["busy"]
