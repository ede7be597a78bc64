"""Where the cache's keys go, and what becomes of them as servers come and go."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import gpupool
from support.fleet import Network
from support.paths import MIB
from support.processes import pause, wait_until
from support.proxy import REPLIES, Proxy
from support.python import check_python
from support.wire import message

KEYS = [b"key %d" % number for number in range(600)]
MISSES, HITS = [False] * len(KEYS), [True] * len(KEYS)


@pytest.fixture
def node(launch):
    return lambda size="64MiB", *flags: launch("--backend", "host", "--host-memory", size, *flags)


@pytest.fixture
def open_cache():
    """For daemons, and other addresses."""
    with contextlib.ExitStack() as stack:

        def open_cache(*servers, timeout=60):
            addresses = [getattr(server, "library_address", server) for server in servers]
            ca = getattr(servers[0], "ca", None)
            client = gpupool.connect(addresses, tls_ca=ca, timeout=timeout)
            return stack.enter_context(client).cache("model")

        yield open_cache


def held_by(daemon):
    return list(daemon.api.FindKeys(name_space="model", keys=KEYS).present)


@pytest.mark.transports
def test_keys_spread_by_size_and_clients_agree_on_their_places(node, open_cache):
    small, large, off = node("64MiB"), node("192MiB"), node("64MiB", "--cache-memory", 0)
    assert open_cache(small, large, off).put(KEYS, KEYS) == HITS
    assert held_by(large) == [not held for held in held_by(small)]
    # This is six standard deviations to each side of a quarter.
    assert 86 < sum(held_by(small)) < 214
    assert open_cache(large, small.address, small, large.address).get(KEYS) == KEYS
    assert open_cache(off).put(KEYS, KEYS) == MISSES


def test_a_new_server_takes_only_its_own_share(node, fake, open_cache):
    old, new = [fake("t4,t4", "--device-memory", "64MiB"), node()], node()
    assert open_cache(*old).put(KEYS, KEYS) == HITS
    cache = open_cache(new, *old)
    found = cache.contains(KEYS)
    assert cache.put(KEYS, KEYS) == HITS
    assert any(held_by(new)) and held_by(new) == [not each for each in found]


@pytest.mark.transports
def test_a_dead_server_is_a_miss_and_its_keys_go_elsewhere_until_it_is_back(node, open_cache):
    stays, dies = node(), node()
    cache = open_cache(stays, dies)
    cache.put(KEYS, KEYS)
    own = held_by(stays)
    dies.kill()
    assert cache.contains(KEYS) == own
    assert cache.put(KEYS, KEYS) == HITS == held_by(stays)

    late = open_cache(dies, stays)
    assert late.get(KEYS) == KEYS
    dies.start()
    for each in (cache, late):
        wait_until(lambda each=each: each.contains(KEYS) == own, "the server to join")

    stays.kill()
    dies.kill()
    for each in (cache, cache, open_cache(stays, dies)):
        assert each.put(KEYS, KEYS) == each.delete(KEYS) == MISSES
        assert (each.get(["a"]), each.count_prefix(KEYS)) == ([None], 0)


@pytest.mark.transports
def test_a_hung_server_is_left_out_after_one_timeout(node, open_cache):
    stays, hangs = node(), node()
    cache = open_cache(stays, hangs, timeout=0.5)
    wait_until(lambda: cache.put(KEYS, KEYS) == HITS and any(held_by(hangs)), "both servers")
    pause(hangs.process)
    assert None in cache.get(KEYS)
    # A key that went to it would not be stored.
    wait_until(lambda: cache.put(KEYS, KEYS) == HITS, "its keys to go elsewhere")
    assert held_by(stays) == HITS
    hangs.process.send_signal(signal.SIGCONT)
    before = hangs.api.stats().cache_hits
    wait_until(lambda: cache.get(KEYS) and hangs.api.stats().cache_hits > before, "its return")


@pytest.mark.transports("socket", "grpc")
def test_a_batch_asks_its_servers_at_the_same_time(node, open_cache):
    with Proxy(node()) as first, Proxy(node()) as second:
        cache = open_cache(first.address, second.address)
        cache.put(KEYS, KEYS)
        for proxy in (first, second):
            proxy.stall(REPLIES)
        batch = cache.get_async(KEYS)
        wait_until(lambda: min(first.held_bytes(REPLIES), second.held_bytes(REPLIES)) > 1000)
        for proxy in (first, second):
            proxy.heal()
        assert batch.result() == KEYS


@pytest.mark.transports
def test_a_restart_with_a_vault_is_a_miss_while_it_lasts(node, vault, open_cache):
    daemon = node("64MiB", *vault.flags)
    cache = open_cache(daemon, timeout=3600)
    assert cache._client.servers()[0].has_vault
    cache.put(KEYS, KEYS)
    daemon.kill()
    assert cache.contains(KEYS) == MISSES
    daemon.start()
    wait_until(lambda: cache.get(KEYS) == KEYS, "the values")


@pytest.mark.transports("socket", "grpc")
def test_a_connection_that_broke_between_two_batches_costs_no_miss(node, open_cache):
    with Proxy(node()) as proxy:
        cache = open_cache(proxy.address)
        cache.put(KEYS, KEYS)
        proxy.reset()
        assert cache.get(KEYS) == KEYS


def test_servers_come_and_go_with_a_name(folder):
    code = """
        import pathlib, time
        keys = [str(number) for number in range(100)]
        cache, *alone = (
            gpupool.connect(servers).cache("model")
            for servers in ("dns:pool:7411", "127.0.0.2:7411", "127.0.0.3:7411")
        )
        assert all(cache.put(keys, [b"1"] * 100)) and all(alone[0].contains(keys))
        pathlib.Path(sys.argv[1]).write_text("127.0.0.3 pool\\n")
        while any(cache.contains(keys)) or not all(cache.put(keys[:1], [b"2"])):
            time.sleep(0.05)
        print(alone[1].get(keys[:2]))
    """
    with Network(folder) as network:
        network.name("pool", "127.0.0.2")
        flags = ("--backend", "host", "--host-memory", 64 * MIB, "--listen")
        daemons = [network.launch(*flags, f"127.0.0.{last}:7411") for last in (2, 3)]
        output = check_python(code, daemons[0], network.hosts, prefix=network.prefix)
        assert output == "[b'2', None]\n"


# ---- Servers that are not today's daemon ----


@contextlib.contextmanager
def impostor(daemon, folder, *, limit_bytes, get_replies=None, find=None):
    """A gRPC server that lists the daemon's device with that limit, and can at most get or find."""
    devices = daemon.api.ListDevices()
    devices.devices[0].stats.cache_limit_bytes = limit_bytes
    devices.devices[0].properties.uuid = "CPU-impostor"
    listing = grpc.unary_unary_rpc_method_handler(lambda *_: devices.SerializeToString())
    services = {"DeviceService": {"ListDevices": listing}}
    if get_replies:
        packed = [message("GetValuesResponse")(**each).SerializeToString() for each in get_replies]
        getting = grpc.unary_stream_rpc_method_handler(lambda *_: iter(packed))
        services["CacheService"] = {"GetValues": getting}
    if find:
        services["CacheService"] = {"FindKeys": grpc.unary_unary_rpc_method_handler(find)}
    handlers = [
        grpc.method_handlers_generic_handler(f"gpupool.v1.{name}", methods)
        for name, methods in services.items()
    ]
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, handlers)
        server.add_insecure_port(address := f"unix:{folder}/impostor")
        server.start()
        try:
            yield address
        finally:
            server.stop(None).wait()


def test_a_server_without_the_cache_takes_no_keys(node, folder, open_cache):
    daemon = node()
    with impostor(daemon, folder, limit_bytes=0) as old:
        assert open_cache(daemon, old).put(KEYS, KEYS) == HITS
        assert open_cache(old).contains(KEYS) == MISSES


@pytest.mark.parametrize(
    ("replies", "found"),
    [
        ([{"sizes": [2, 2], "data": b"a"}, {"data": b"bcd", "broken": [0]}], [False, True]),
        ([{"sizes": [2]}, {"data": b"ab"}], [False, False]),
        ([{"sizes": [2, 3]}, {"data": b"abcde"}], [False, False]),
        ([{"sizes": [2, 2]}, {"data": b"abc"}], [False, False]),
        ([{"sizes": [2, 2]}, {"data": b"abcde"}], [False, False]),
        ([{"sizes": [2, 2]}, {"data": b"abcd"}, {"broken": [2]}], [False, False]),
    ],
)
def test_a_reply_that_cannot_be_right_is_a_miss(node, folder, open_cache, replies, found):
    memory = memoryview(bytearray(b"." * 6))
    with impostor(node(), folder, limit_bytes=MIB, get_replies=replies) as address:
        assert open_cache(address).get_into(["a", "b"], [memory[:2], memory[2:4]]) == found
    assert memory[4:] == b".." and (not found[1] or memory[2:4] == b"cd")


def test_a_long_lookup_waits_for_room_in_the_queue_and_a_short_one_never(node, folder, open_cache):
    info = message("google.rpc.ErrorInfo")(domain="gpupool", reason="LIMIT_EXCEEDED")
    detail = {
        "type_url": "type.googleapis.com/google.rpc.ErrorInfo",
        "value": info.SerializeToString(),
    }
    full = message("google.rpc.Status")(details=[detail]).SerializeToString()
    has_room = iter([False, False, False, True])

    def find(_, context):
        if not next(has_room):
            context.set_trailing_metadata([("grpc-status-details-bin", full)])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        return message("FindKeysResponse")(present=HITS).SerializeToString()

    with impostor(node(), folder, limit_bytes=MIB, find=find) as address:
        cache = open_cache(address)
        assert cache.contains(["a"]) == [False]
        assert cache.contains(KEYS) == HITS
