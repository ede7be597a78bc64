"""The cache of one server, through the Python package."""

import array
import asyncio
import contextlib
import gc
import random
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpupool
from support.clients import connect
from support.paths import GIB, KIB, MIB
from support.processes import pause, wait_until
from support.proxy import REPLIES, Proxy, shut, spawn
from support.python import check_python
from support.trust import token_of, write_config


@pytest.fixture
def cache(client):
    return client.cache("model")


def data(size, seed=0):
    return random.Random(seed).randbytes(size)


def cut(whole, seed):
    """Views of it, end to end. Some are empty."""
    ends = sorted(random.Random(seed).choices(range(len(whole) + 1), k=5) * 2)
    view = memoryview(whole)
    return [view[start:end] for start, end in zip([0, *ends], [*ends, len(whole)], strict=True)]


@pytest.mark.transports
def test_values_come_back_whole_however_they_are_cut(daemon):
    sizes = [1, 255, 16 * KIB, 64 * KIB + 1, MIB - 1, MIB, 5 * MIB + 3, 7, 6 * MIB]
    keys = [f"key {size}" for size in sizes]
    values = [data(size, size) for size in sizes]
    with connect(daemon) as client:
        cache = client.cache("model")
        assert cache.get(keys) == [None] * len(keys)
        assert cache.put(keys, [cut(value, 1) for value in values]) == [True] * len(keys)
        assert cache.get(["absent", *keys, "absent"]) == [None, *values, None]

        buffers = [bytearray(size) for size in sizes]
        pieces = [tuple(cut(buffer, 2)) for buffer in buffers]
        found = cache.get_into(["absent", *keys], [bytearray(9), *pieces])
        assert (found, buffers) == ([False] + [True] * len(keys), values)


@pytest.mark.transports
def test_lookups_and_deletes(cache):
    assert cache.put(["a", b"b", "é", b"\0" * 512], [b"1", b"2", b"3", b"4"]) == [True] * 4
    assert cache.contains([b"a", "x", "é".encode(), b"\0" * 512]) == [True, False, True, True]
    assert [cache.count_prefix(list(keys)) for keys in ("", "xa", "abxa", "abé")] == [0, 0, 2, 3]
    assert cache.put(["a"], [b"another"]) == [True]
    assert cache.get(["a", "a"]) == [b"1", b"1"]
    assert cache.delete(["a", "x"]) == [True, False]
    assert cache.contains(["a", "b"]) == [False, True]
    assert cache.put([], []) == cache.get([]) == cache.get_async([]).result() == []


def test_namespaces_share_no_key(client, cache):
    cache.put(["a"], [b"1"])
    assert client.cache("other").get(["a"]) == [None]
    assert client.cache(cache.name).get(["a"]) == [b"1"]


@pytest.mark.transports
def test_a_buffer_of_another_size_is_a_miss(cache):
    cache.put(["a"], [b"1234"])
    buffers = [bytearray(3), bytearray(5), bytearray(0), [], array.array("i", [0])]
    assert cache.get_into(["a"] * 5, buffers) == [False, False, False, False, True]
    assert buffers[-1].tobytes() == b"1234"
    assert cache.get_into(["a"], [bytearray(0)]) == [False]


@pytest.mark.transports
@pytest.mark.parametrize(("count", "key_bytes"), [(40_000, 4), (36_000, 512)])
def test_a_batch_may_be_far_beyond_the_limits_of_a_request(client, count, key_bytes):
    cache = client.cache("n" * 512)
    keys = [number.to_bytes(key_bytes) for number in range(count)]
    assert all(cache.put(keys[::2], [key[-4:] for key in keys[::2]]))
    assert cache.contains(keys) == [True, False] * (count // 2)
    assert cache.get(keys) == [None if key[-1] % 2 else key[-4:] for key in keys]
    assert cache.delete(keys) == [True, False] * (count // 2)


@pytest.mark.transports
def test_a_value_for_which_there_is_no_room_is_not_stored(launch):
    with connect(launch("--backend", "host", "--host-memory", "8MiB")) as client:
        stored = client.cache("model").put(["a", "b", "c"], [b"1", bytes(9 * MIB), b"3"])
        assert stored == [True, False, True]


@contextlib.contextmanager
def choked(daemon):
    """A relay that stops reading a connection's replies after 1 MiB, so the daemon has to wait.
    It gives its address, an event for that stop, and one that ends it."""
    has_stopped, may_go_on = threading.Event(), threading.Event()
    host, port = daemon.tcp_address.split(":")

    def pump(source, target, limit):
        while chunk := source.recv(MIB):
            target.sendall(chunk)
            limit -= len(chunk)
            if limit < 0:
                has_stopped.set()
                may_go_on.wait()
        shut(target)

    def accept():
        while True:
            near = stack.enter_context(listener.accept()[0])
            far = stack.enter_context(socket.create_connection((host, port)))
            spawn(pump, near, far, GIB)
            spawn(pump, far, near, MIB)

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(shut, listener)
        stack.callback(may_go_on.set)
        spawn(accept)
        yield f"127.0.0.1:{listener.getsockname()[1]}", has_stopped, may_go_on


@pytest.mark.transports("socket", "grpc")
def test_a_value_that_is_evicted_on_its_way_is_a_miss(launch):
    daemon = launch("--backend", "host", "--host-memory", "128MiB", "--listen", "127.0.0.1:0")
    with choked(daemon) as (address, has_stopped, may_go_on), connect(daemon) as other:
        other.cache("model").put(["first", "large"], [b"1", bytes(96 * MIB)])
        with gpupool.connect(address, timeout=60) as client:
            batch = client.cache("model").get_async(["first", "absent", "large"])
            assert has_stopped.wait(60)
            other.device().lease(reserve_bytes=128 * MIB).close()
            may_go_on.set()
            assert batch.result() == [b"1", None, None]


@pytest.mark.parametrize(
    ("keys", "values", "kind", "words"),
    [
        (["a", ""], [b"1", b"2"], gpupool.InvalidArgumentError, "item 1: a key must have 1 to"),
        (["a", "k" * 513], [b"1", b"2"], gpupool.InvalidArgumentError, "item 1: .* not 513"),
        (["a", "b"], [b"1", [b"", b""]], gpupool.InvalidArgumentError, "item 1: a value must"),
        (["a", "b"], [b"1", [bytes(MIB)] * 1024 + [b"1"]], ValueError, f"item 1: .*{GIB + 1}"),
        (["a", "b"], [b"1", memoryview(b"1234")[::2]], ValueError, "item 1: .* contiguous"),
        (["a", 7], [b"1", b"2"], TypeError, "item 1: a key must be bytes or a str"),
        (["a", "b"], [b"1", "text"], TypeError, "item 1: .*bytes-like"),
        (["a", "b"], [b"1"], ValueError, "2 keys, but 1 values"),
        ("a", [b"1"], TypeError, "the keys must be in a list"),
        (["a"], b"1", TypeError, "the values must be in a list"),
    ],
)
def test_a_bad_item_fails_the_batch_before_anything_is_sent(cache, keys, values, kind, words):
    for put in (cache.put, cache.put_async):
        with pytest.raises(kind, match=words):
            put(keys, values)
    assert cache.contains(["a"]) == [False]


def test_bad_namespaces_and_buffers(client, cache):
    for name, words in (("", "1 to 512"), ("n" * 513, "not 513")):
        with pytest.raises(gpupool.InvalidArgumentError, match=words):
            client.cache(name)
    for bad in (b"\xff", b"\x80", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"):
        with pytest.raises(gpupool.InvalidArgumentError, match="UTF-8"):
            client.cache(bad.decode(errors="surrogateescape"))
    assert client.cache("\x80\u0800\U0010ffff").put(["a"], [b"1"]) == [True]
    with pytest.raises(TypeError, match="item 0: cannot read into read-only memory"):
        cache.get_into(["a"], [b"1"])
    client.close()
    with pytest.raises(ValueError, match="the client is closed"):
        cache.get(["a"])


@pytest.mark.transports("socket", "grpc")
def test_a_refused_credential_raises(launch, folder):
    config = write_config(folder / "config", {"ann": {}, "eye": {"role": "observer"}})
    daemon = launch("--backend", "host", "--config", config, "--listen", "127.0.0.1:0")
    for token, kind in (
        ("wrong", gpupool.UnauthenticatedError),
        (token_of("eye"), gpupool.PermissionDeniedError),
    ):
        with gpupool.connect(daemon.tcp_address, token=token) as client:
            with pytest.raises(kind):
                client.cache("model").put(["a"], [bytes(3 * MIB)])
            with pytest.raises(kind):
                client.cache("model").get_async(["a"]).result()
    with gpupool.connect(daemon.tcp_address, token=token_of("ann")) as client:
        assert client.cache("model").put(["a"], [b"1"]) == [True]


@pytest.mark.transports("tls")
def test_a_certificate_that_is_not_trusted_raises(host):
    with gpupool.connect(host.library_address, tls_ca=host.ca, tls_server_name="other") as client:
        with pytest.raises(gpupool.Error) as caught:
            client.cache("model").contains(["a"])
        assert caught.value.status == gpupool.Status.TLS_FAILED


@pytest.mark.transports
def test_threads_share_a_cache(cache):
    def work(seed):
        keys = [f"{seed} {number}" for number in range(8)]
        values = [data(100 * KIB + number, seed) for number in range(8)]
        return all(cache.put(keys, values)) and cache.get_async(keys).result() == values

    with ThreadPoolExecutor(40) as pool:
        assert all(pool.map(work, range(80)))


# ---- In the background ----


@pytest.mark.transports
def test_batches_start_while_the_server_hangs_and_can_be_awaited(host):
    async def gather(*batches):
        return await asyncio.gather(*batches)

    with connect(host, timeout=60) as client:
        cache, buffer = client.cache("model"), bytearray(1)
        pause(host.process)
        put = cache.put_async(["a"], [b"1"])
        assert not put.done() and not select.select([put], [], [], 0)[0]
        host.process.send_signal(signal.SIGCONT)
        assert select.select([put], [], [], 60)[0] and put.done()
        assert put.result() == put.result() == [True]

        get = cache.get_async(["a", "b"])
        batches = get, cache.get_into_async(["a"], [buffer]), cache.contains_async(["b"])
        assert asyncio.run(gather(*batches)) == [[b"1", None], [True], [False]]
        assert get.result() == [b"1", None]
        buffer += b" may grow again"
        assert buffer.startswith(b"1") and cache.delete_async(["a"]).result() == [True]


@pytest.fixture
def proxy(host):
    with Proxy(host) as proxy:
        yield proxy


@pytest.fixture
def far(proxy):
    """A cache behind the proxy, which has one value."""
    with gpupool.connect(proxy.address, timeout=600) as client:
        cache = client.cache("model")
        assert cache.put(["a"], [data(4 * MIB)]) == [True]
        yield cache
        proxy.heal()


@pytest.mark.transports("socket")
def test_a_lookup_waits_behind_no_put_or_get(host, proxy, far):
    proxy.stall(REPLIES)
    batches = [far.put_async([str(n)], [b"1"]) for n in range(20)]
    batches += [far.get_async(["a"]) for _ in range(20)]
    wait_until(lambda: len(proxy.direct_requests()) >= 16, "the batches to take their connections")
    proxy.reroute()
    assert far.contains_async(["a"]).result() == far.contains(["a"]) == [True]
    assert not any(batch.done() for batch in batches)
    proxy.heal()
    assert all(batch.result()[0] for batch in batches)


@pytest.mark.transports("socket", "grpc")
def test_a_cancelled_batch_leaves_its_buffer_and_its_server_alone(proxy, far):
    buffer = bytearray(4 * MIB)
    proxy.stall(REPLIES)
    batch = far.get_into_async(["a"], [buffer])
    wait_until(lambda: proxy.held_bytes(REPLIES), "the reply")
    batch.cancel()
    with pytest.raises(gpupool.Error, match="cancelled") as caught:
        batch.result()
    assert caught.value.status == gpupool.Status.CANCELLED
    proxy.heal()
    assert far.get(["a"]) == [data(4 * MIB)]
    assert buffer == bytes(4 * MIB)


def test_a_cancelled_batch_does_not_wait_for_its_turn(host):
    with connect(host, timeout=600) as client:
        cache = client.cache("model")
        pause(host.process)
        *ahead, last = (cache.put_async([str(number)], [b"1"]) for number in range(12))
        last.cancel()
        has_ended = last.done()
        host.process.send_signal(signal.SIGCONT)
        assert has_ended
        with pytest.raises(gpupool.Error, match="cancelled"):
            last.result()
        assert all(batch.result() == [True] for batch in ahead)
        assert cache.contains(["11"]) == [False]


def test_a_batch_that_becomes_garbage_ends_first(cache):
    value, buffer = data(16 * MIB), bytearray(16 * MIB)
    cache.put_async(["a"], [bytearray(value)])
    cache.get_into_async(["a"], [buffer])
    gc.collect()
    assert buffer == value


def test_ctrl_c_in_a_finalizer_frees_no_buffer_that_the_library_has(host):
    code = """
        import gc
        def interrupt(_):
            raise KeyboardInterrupt
        gpupool._background._Running.finish = interrupt
        sys.unraisablehook = lambda _: None
        buffer = bytearray(1)
        gpupool.connect().cache("model").get_into_async(["a"], [buffer])
        gc.collect()
        try:
            buffer.append(0)
        except BufferError:
            print("lent", flush=True)
        os._exit(0)
    """
    assert check_python(code, host) == "lent\n"


def test_a_batch_outlives_its_client(client, cache):
    batch = cache.put_async(["a"], [bytes(16 * MIB)])
    client.close()
    assert batch.result() == [True]


def test_a_forked_child_fails_at_once_and_a_program_may_exit_with_batches_under_way(host):
    code = """
        cache = gpupool.connect().cache("model")
        cache.put(["a"], [bytes(32 << 20)])
        batches = [cache.get_async(["a"]) for _ in range(4)]
        if os.fork() == 0:
            for call in (lambda: cache.contains(["a"]), batches[0].result):
                try:
                    call()
                except gpupool.ForkedError:
                    print("forked")
            del batches
            os._exit(0)
        print(os.wait()[1], len(batches[0].result()[0]))
        batches.append(cache.put_async(["b"], [bytes(32 << 20)]))
    """
    output = check_python(code, host, PYTHONWARNINGS="ignore")
    assert output.splitlines() == ["forked", "forked", f"0 {32 * MIB}"]
