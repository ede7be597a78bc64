"""The order of a client's calls while a piece is in the driver, and with a daemon that cannot
fence."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import gpupool
from support.clients import connect
from support.patience import again
from support.processes import pause, wait_until
from support.proxy import REQUESTS, Proxy
from support.wire import message

SLOW_CALLS = {
    "cuMemcpyHtoDAsync_v2": lambda block, _: block.write(b"old"),
    "cuMemsetD8Async": lambda block, _: block.fill(1),
    "cuMemcpyDtoDAsync_v2": lambda block, source: block.copy_from(source),
}


class Driver:
    """A fake GPU on which one call of a function can be held."""

    def __init__(self, fake, folder, function):
        self.file = folder / "hold"
        faults = f"{function}:@{self.file}:hold"
        self.daemon = fake("t4", "--metrics=127.0.0.1:0", FAKE_CUDA_FAULTS=faults)

    @contextlib.contextmanager
    def holding(self):
        self.file.touch()
        try:
            yield
        finally:
            self.file.unlink()

    def await_call(self):
        wait_until(self.file.with_suffix(".held").exists, "the call to reach the driver")


@pytest.mark.parametrize("function", SLOW_CALLS)
def test_a_piece_in_the_driver_holds_up_its_own_memory_and_nothing_else(fake, folder, function):
    check_a_piece_in_the_driver(fake, folder, function)


@pytest.mark.transports("grpc")
def test_a_piece_that_came_by_grpc_does_likewise(fake, folder):
    check_a_piece_in_the_driver(fake, folder, "cuMemcpyHtoDAsync_v2")


def check_a_piece_in_the_driver(fake, folder, function):
    driver = Driver(fake, folder, function)
    with connect(driver.daemon, timeout=1) as client:
        lease = client.device().lease(ttl=2)
        block, source, other = again(lease.alloc_many, [3, 3, 3])
        with driver.holding():
            with pytest.raises(gpupool.DeadlineExceededError):
                SLOW_CALLS[function](block, source)
            driver.await_call()
            for later in (block.read, lambda: block.write(b"new")):
                with pytest.raises(gpupool.DeadlineExceededError, match="an earlier call"):
                    later()
            # Three timeouts have passed, which is more than the TTL.
            assert again(other.read) == bytes(3)
            again(lease.alloc, 3).close()
        again(block.write, b"new")
        assert again(block.read) == b"new"


@pytest.mark.transports("socket", "grpc")
def test_a_write_that_the_library_repeats_waits_for_its_first_try(fake, folder):
    driver = Driver(fake, folder, "cuMemcpyHtoDAsync_v2")
    daemon = driver.daemon
    with Proxy(daemon) as link, gpupool.connect(link.address, timeout=60) as client:
        block = client.device().lease(ttl=600).alloc(3)
        block.write(b"1st")
        with ThreadPoolExecutor(1) as thread, driver.holding():
            writing = thread.submit(block.write, b"old")
            driver.await_call()
            broken = link.directions(REQUESTS)
            link.reset()
            wait_until(
                lambda: set(link.directions(REQUESTS)) - set(broken), "the library to connect again"
            )
            assert not writing.done()
        writing.result()
        block.write(b"new")
        assert block.read() == b"new"
        assert 'duration_seconds_count{method="Fence"} 1\n' in daemon.http("/metrics")


def test_opening_a_name_on_a_stopped_server_takes_one_timeout(host):
    with connect(host, timeout=2) as client:
        lease = client.device().lease(ttl=600)
        pause(host.process)
        began = time.monotonic()
        with pytest.raises(gpupool.DeadlineExceededError, match="did not answer within 2s"):
            lease.open_name("n", "create")
        # Two timeouts cannot fit in this, however quick the machine.
        assert time.monotonic() - began < 4
        host.stop()


def test_a_timeout_of_zero_asks_the_server_to_wait_no_longer(host, device, lease):
    draft = device.lease().open_name("n", "create")
    with WithoutSessions(host) as old, gpupool.connect(old.address) as client:
        with pytest.raises(gpupool.DeadlineExceededError):
            client.device().lease().open_name("n", "create", timeout=0)
        asked = [message("OpenNameRequest").FromString(each) for each in old.requests["OpenName"]]
    assert draft.writer and asked
    assert all(0 < each.max_wait.ToNanoseconds() <= 10**6 for each in asked)


def test_a_large_reply_is_acknowledged(launch):
    daemon = launch("--backend=host", "--metrics=127.0.0.1:0")
    with connect(daemon) as client:
        lease = client.device().lease()
        lease.open_name("n", "create").seal([], bytes(1 << 20))
        assert len(lease.open_name("n").metadata) == 1 << 20
        wait_until(lambda: 'seconds_count{method="Fence"} 1\n' in daemon.http("/metrics"))


class WithoutSessions(grpc.GenericRpcHandler):
    """A daemon as it was before it had sessions: it passes all else on, without any header."""

    def __init__(self, daemon):
        self.channel = daemon.api.channel
        self.address = f"unix:{daemon.folder}/old"
        self.requests = {}
        self.swallowed = set()
        self.server = grpc.server(ThreadPoolExecutor(8), [self])
        self.server.add_insecure_port(self.address)

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        self.server.stop(0).wait()

    def service(self, details):
        def forward(requests, context):
            path = "/no/Such" if "SessionService" in details.method else details.method
            requests = list(requests)
            method = path.rpartition("/")[2]
            self.requests.setdefault(method, []).extend(requests)
            if method in self.swallowed:
                wait_until(lambda: not context.is_active(), "the caller to give up")
                return
            try:
                yield from self.channel.stream_stream(path)(iter(requests))
            except grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


def test_without_sessions_a_change_that_could_be_undone_is_refused(host):
    shared = host.api.allocate(host.api.lease(), 1)
    with WithoutSessions(host) as old, gpupool.connect(old.address, timeout=1) as client:
        lease = client.device().lease(ttl=600)
        block, other = lease.alloc_many([3, 3])
        held = lease.hold(shared.id)
        block.write(b"1st")
        old.swallowed = {"Write", "Free"}
        with pytest.raises(gpupool.DeadlineExceededError):
            block.write(b"old")
        held.close()
        old.swallowed = set()

        for change in (
            lambda: block.write(b"new"),
            lambda: block.fill(0),
            lambda: lease.hold(shared.id),
        ):
            with pytest.raises(gpupool.Error, match=r"too old.*upgrade") as refusal:
                again(change)
            assert refusal.value.status == gpupool.Status.UNSUPPORTED
        assert again(block.read) == b"1st"
        again(other.write, b"new")
        block.close()
        wait_until(lambda: len(host.api.allocations(lease_id=lease.id)) == 1)
