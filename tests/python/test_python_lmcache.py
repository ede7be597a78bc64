"""The connector for LMCache, without LMCache. tests/engines has it under the real one."""

import os
import random
import select
import signal
from types import FunctionType, SimpleNamespace

import pytest

import gpupool
from gpupool.lmcache import Connector
from support.guides import lmcache_adapter
from support.paths import MIB
from support.processes import pause
from support.python import check_python
from support.trust import token_of, write_config


@pytest.fixture
def make():
    made = []

    def make(daemon, **settings):
        trust = {"tls_ca": daemon.ca} if daemon.ca else {}
        made.append(Connector(servers=daemon.library_address, **trust, **settings))
        return made[-1]

    yield make
    for connector in made:
        connector.close()


@pytest.fixture
def connector(make, host):
    return make(host)


def is_readable(connector, timeout=0):
    poll = select.poll()
    poll.register(connector.event_fd(), select.POLLIN)
    return bool(poll.poll(timeout * 1000))


def outcome(connector, request):
    """Whether the one request that is under way succeeded, and its answers."""
    assert is_readable(connector, 60)
    ((number, ok, error, answers),) = connector.drain_completions()
    assert (number, bool(error), is_readable(connector)) == (request, not ok, False)
    return ok, answers


def from_lmcache(submit, *given, keys=None, **arguments):
    """Submits from a module of LMCache's name, in a call that has these arguments."""
    names = ", ".join(["submit", "given", "keys", *arguments])
    call = eval(f"lambda {names}: submit(*given)")
    return FunctionType(call.__code__, {"__name__": "lmcache.adapter"})(
        submit, given, keys, **arguments
    )


def test_importing_needs_no_engine(host):
    code = "import gpupool.lmcache; print({'lmcache', 'sglang', 'torch'} & set(sys.modules))"
    assert check_python(code, host) == "set()\n"


def test_values_come_back_under_keys_of_any_length(connector):
    keys = ["short", "m" * 5000 + "@1", "m" * 5000 + "@2"]
    values = [random.Random(size).randbytes(size) for size in (1, 70_000, 3 * MIB)]
    stored = connector.submit_batch_set(keys, list(map(memoryview, values)))
    assert outcome(connector, stored) == (True, [True] * 3)
    found = connector.submit_batch_exists([keys[0], "absent", keys[2]])
    assert outcome(connector, found) == (True, [True, False, True])

    buffers = [bytearray(len(value)) for value in values]
    loaded = connector.submit_batch_get([*keys, "absent"], [*buffers, bytearray(1)])
    assert outcome(connector, loaded) == (True, [True, True, True, False])
    assert buffers == values

    assert outcome(connector, connector.submit_batch_delete(["absent", keys[1]]))[1] == [0, 1]
    assert outcome(connector, connector.submit_batch_exists(keys))[1] == [True, False, True]
    assert outcome(connector, connector.submit_batch_exists([])) == (True, [])


def test_the_guides_settings_and_namespaces(launch):
    daemon = launch("--backend", "host", "--host-memory", "1GiB", "--listen", "127.0.0.1:0")
    settings = lmcache_adapter(daemon.tcp_address)["adapter_params"] | {"timeout": 60}
    writer = Connector(**settings)
    assert outcome(writer, writer.submit_batch_set(["key"], [b"value"]))[0]
    writer.close()
    for namespace, found in ("lmcache", True), ("other", False):
        reader = Connector(**settings, namespace=namespace)
        assert outcome(reader, reader.submit_batch_exists(["key"])) == (True, [found])
        reader.close()


def test_other_types_and_shapes_never_share_a_key(connector):
    def objects(shape, dtype):
        return {
            "objects": [SimpleNamespace(metadata=SimpleNamespace(shapes=[shape], dtypes=[dtype]))]
        }

    def exists(shape, dtype):
        groups = {3: SimpleNamespace(shapes=[shape], dtypes=[dtype])}
        keys = [SimpleNamespace(object_group_id=3)]
        submit = connector.submit_batch_exists
        return outcome(connector, from_lmcache(submit, ["k"], keys=keys, group_layout_descs=groups))

    layouts = [((2, 4), "torch.bfloat16"), ((2, 4), "torch.float16"), ((4, 2), "torch.float16")]
    for number, layout in enumerate(layouts):
        assert exists(*layout) == (True, [False])
        value = bytes([number]) * 16
        stored = from_lmcache(connector.submit_batch_set, ["k"], [value], **objects(*layout))
        assert outcome(connector, stored) == exists(*layout) == (True, [True])
    for number, layout in enumerate(layouts):
        buffer = bytearray(16)
        loaded = from_lmcache(connector.submit_batch_get, ["k"], [buffer], **objects(*layout))
        assert (outcome(connector, loaded), buffer) == ((True, [True]), bytes([number]) * 16)

    deleted = from_lmcache(connector.submit_batch_delete, ["absent", "k"])
    assert outcome(connector, deleted) == (True, [False, True])
    assert [exists(*layout) for layout in layouts] == [(True, [False])] * 3


def test_an_lmcache_that_hides_its_layouts_caches_nothing(connector, device, caplog):
    stored = from_lmcache(connector.submit_batch_set, ["key"], [b"value"])
    assert outcome(connector, stored) == (False, [False])
    assert "this version of LMCache" in caplog.text
    assert device.stats().cache_entries == 0


def test_a_store_without_room_fails_and_is_no_error(connector, device, caplog):
    with device.lease(reserve_bytes=device.properties().total_memory_bytes):
        assert outcome(connector, connector.submit_batch_set(["k"], [b"v"])) == (False, [False])
    assert caplog.text == ""


def test_a_bad_request_completes_as_a_failure(connector):
    assert outcome(connector, connector.submit_batch_get(["k"], [b"read-only"])) == (False, [False])
    assert outcome(connector, connector.submit_batch_exists(["k"])) == (True, [False])


def test_it_starts_and_misses_with_every_server_down(make, host):
    host.stop()
    connector = make(host)
    assert outcome(connector, connector.submit_batch_exists(["k"])) == (True, [False])
    assert outcome(connector, connector.submit_batch_get(["k"], [bytearray(1)])) == (True, [False])
    assert outcome(connector, connector.submit_batch_set(["k"], [b"v"])) == (False, [False])


def test_nothing_waits_for_a_hung_server(make, host):
    pause(host.process)
    connector = make(host, timeout=3600)
    requests = [connector.submit_batch_set([str(i)], [b"value"]) for i in range(50)]
    assert not is_readable(connector) and connector.drain_completions() == []

    host.process.send_signal(signal.SIGCONT)
    completions = []
    while len(completions) < len(requests):
        assert is_readable(connector, 60)
        completions += connector.drain_completions()
    assert sorted(completions) == [(request, True, "", [True]) for request in requests]


def test_closing_ends_what_is_under_way(make, host):
    connector = make(host, timeout=3600)
    assert outcome(connector, connector.submit_batch_set(["k"], [b"value"]))[0]
    pause(host.process)
    buffer = bytearray(5)
    # More than can run at a time, so that some wait for their turn.
    for _ in range(12):
        connector.submit_batch_get(["k"], [buffer])
    connector.close()
    # A buffer that is still lent cannot grow.
    buffer.append(0)
    assert connector.drain_completions() == []


def test_requests_leave_no_descriptors(connector):
    def count_after(rounds):
        for _ in range(rounds):
            outcome(connector, connector.submit_batch_exists(["k"]))
        return len(os.listdir("/proc/self/fd"))

    before = count_after(5)
    assert count_after(200) < before + 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token": "hush"}, "GPUPOOL_TOKEN_FILE"),
        ({"GPUPOOL_TOKEN": "hush"}, "token_file"),
        ({"password": "hush"}, "no setting 'password'"),
        ({"insecure": "false"}, "true or false"),
        ({"namespace": ""}, "namespace"),
    ],
)
def test_bad_settings_are_refused(make, host, settings, message):
    with pytest.raises(gpupool.InvalidArgumentError, match=message) as refusal:
        make(host, **settings)
    assert "hush" not in str(refusal.value)


def test_a_token_comes_from_a_file_and_a_wrong_one_is_logged_once(
    make, launch, folder, caplog, monkeypatch
):
    config = write_config(folder / "config", {"team": {}})
    daemon = launch("--backend", "host", "--host-memory", "1GiB", "--config", config)
    (folder / "token").write_text(token_of("team"))
    member = make(daemon, token_file=folder / "token")
    assert outcome(member, member.submit_batch_set(["k"], [b"v"])) == (True, [True])

    monkeypatch.setenv("GPUPOOL_TOKEN", "hush")
    stranger = make(daemon)
    for _ in range(3):
        assert outcome(stranger, stranger.submit_batch_exists(["k"])) == (False, [False])
    assert len(caplog.records) == 1 and "token" in caplog.text and "hush" not in caplog.text
