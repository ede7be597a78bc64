"""Who may call what, and what a reload does to that."""

import queue
import signal

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from support.paths import MIB
from support.processes import wait_until
from support.trust import (
    TrustedApi,
    as_tenant,
    reload,
    replace,
    sha256,
    token_of,
    write_config,
)
from support.wire import METHODS, path_of, refused, span

HOST = ("--backend", "host", "--host-memory", "1GiB")
ROLES = ["nobody", "observer", "user", "admin"]
TENANTS = {
    "observer": {"role": "observer"},
    "user": {},
    "admin": {"role": "admin"},
    "unmapped": {"map": "no"},
}
LEAST_ROLE = {
    name: role
    for role, names in {
        "nobody": "Check Watch",
        "observer": """ServerReflectionInfo ListDevices GetDeviceProperties GetMemoryStats
            WatchMemoryStats OpenSession Fence""",
        "user": """GetPoolLayout ListEvents AcquireLease RenewLeases ReleaseLease ListLeases
            Allocate Hold Free Write Read Fill Copy ListAllocations OpenName SealName ListNames
            DeleteName CreateMapTicket ReportUsage FindKeys PutValues GetValues DeleteKeys
            ListNamespaces ClearNamespace""",
        "admin": "TrimPool ResetPeakStats RevokeLease Drain",
    }.items()
    for name in names.split()
}


@pytest.fixture
def config(folder):
    return write_config(folder / "ini", TENANTS)


@pytest.fixture
def shared(launch, config):
    return launch(*HOST, "--config", config)


def listed_paths(api):
    def ask(**fields):
        return next(api.ServerReflectionInfo([fields]))

    for service in ask(list_services="").list_services_response.service:
        files = ask(file_containing_symbol=service.name).file_descriptor_response
        for file in map(FileDescriptorProto.FromString, files.file_descriptor_proto):
            for each in file.service:
                if f"{file.package}.{each.name}" == service.name:
                    yield from (f"/{service.name}/{method.name}" for method in each.method)


def answer(api, path):
    """To an empty request, which each handler serves or finds fault with."""
    call = api.channel.stream_stream(path)(iter([b""]), timeout=60)
    try:
        next(call, None)
        return "served"
    except grpc.RpcError as error:
        code = error.code().name
        return "served" if code in ("INVALID_ARGUMENT", "NOT_FOUND") else code
    finally:
        call.cancel()


@pytest.mark.parametrize("role", ROLES)
def test_every_listed_rpc_answers_each_role_as_it_should(shared, role):
    paths = list(listed_paths(as_tenant(shared, "observer")))
    assert {path.split("/")[2] for path in paths} == set(LEAST_ROLE)
    # Without a lease, the admin's Drain would stop the daemon.
    as_tenant(shared, "user").lease()
    api = shared.api if role == "nobody" else as_tenant(shared, role)
    refusal = "UNAUTHENTICATED" if role == "nobody" else "PERMISSION_DENIED"
    allowed = ROLES[: ROLES.index(role) + 1]
    assert {path: answer(api, path) for path in paths} == {
        path: "served" if LEAST_ROLE[path.split("/")[2]] in allowed else refusal for path in paths
    }


def test_map_tickets_need_the_map_permission(shared):
    api = as_tenant(shared, "unmapped")
    with refused("PERMISSION_DENIED", "map = no"):
        api.CreateMapTicket(lease_id=api.lease())


def test_a_call_is_refused_before_its_request_is_sent(shared):
    requests = queue.Queue()
    stub = shared.api.channel.stream_stream(path_of(METHODS["Allocate"]))
    assert stub(iter(requests.get, None), timeout=60).code().name == "UNAUTHENTICATED"
    requests.put(None)


def test_only_the_exact_token_gets_in(shared):
    token = token_of("user")
    TrustedApi(shared.address, f"  {token}", scheme="bearer").ListLeases()
    for wrong in (token[:-1], f"{token}x", token.upper(), sha256(token), "x" * 4000):
        with refused("UNAUTHENTICATED", "the token is no tenant's"):
            TrustedApi(shared.address, wrong).ListDevices()
    with refused("UNAUTHENTICATED", 'not "Bearer TOKEN"'):
        TrustedApi(shared.address, token, scheme="Basic").ListDevices()
    assert TrustedApi(shared.address, "wrong").Check().status == 1


def test_without_tenants_a_token_is_ignored(host):
    TrustedApi(host.address, "any").TrimPool()


def test_neither_strangers_nor_a_tenant_use_up_anothers_streams(shared):
    user = as_tenant(shared, "user")
    watches = [shared.api.Watch() for _ in range(256)] + [user.Watch() for _ in range(1024)]
    for watch in watches:
        next(watch)
    with refused("RESOURCE_EXHAUSTED", "256 streams", "LIMIT_EXCEEDED"):
        next(shared.api.Watch())
    with refused("RESOURCE_EXHAUSTED", "the limit for tenant user", "LIMIT_EXCEEDED"):
        next(user.WatchMemoryStats())
    next(as_tenant(shared, "observer").WatchMemoryStats())
    assert shared.api.Check().status == 1 and user.lease()
    watches.pop().cancel()
    wait_until(lambda: answer(user, path_of(METHODS["Watch"])) == "served")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (None, "UNAUTHENTICATED"),
        ({"token_sha256": sha256("another")}, "UNAUTHENTICATED"),
        ({"role": "observer"}, "PERMISSION_DENIED"),
    ],
)
def test_a_lock_out_ends_open_streams_and_nobody_elses(shared, config, change, code):
    user, admin = as_tenant(shared, "user"), as_tenant(shared, "admin")
    block = user.allocate(user.lease(), 256 * MIB)
    own = admin.allocate(admin.lease(), MIB)
    admin.write(own, b"kept")
    streams = [user.Read(ranges=[span(block)]), user.WatchMemoryStats()]
    spared = admin.WatchMemoryStats()
    for stream in (*streams, spared):
        next(stream)
    pieces = queue.Queue()
    writing = user.start("Write", iter(pieces.get, None))
    pieces.put({"ranges": [span(block, 0, 5)], "data": b"early"})
    wait_until(lambda: user.read(block, 0, 5) == b"early")

    others = {name: keys for name, keys in TENANTS.items() if name != "user"}
    write_config(config, others | ({"user": change} if change else {}))
    assert writing.code().name == code
    pieces.put(None)
    for stream in streams:
        with pytest.raises(grpc.RpcError) as caught:
            list(stream)
        assert caught.value.code().name == code
    with refused(code):
        user.ListLeases()
    admin.allocate(own.lease_ids[0], MIB)
    assert next(spared) and admin.read(own, 0, 4) == b"kept"

    write_config(config, TENANTS)
    reload(shared)
    assert user.read(block, 0, 5) == b"early"


def test_a_token_that_moves_to_another_tenant_ends_its_streams(shared, config):
    watch = as_tenant(shared, "user").WatchMemoryStats()
    next(watch)
    write_config(config, {"heir": {"token_sha256": sha256(token_of("user"))}})
    assert "no longer tenant user" in watch.details()


def test_a_second_token_and_a_higher_role_disturb_nothing(shared, config):
    old = as_tenant(shared, "user")
    lease, watch = old.lease(), old.WatchMemoryStats()
    next(watch)
    hashes = [sha256(token_of("user")), sha256("new").upper()]
    write_config(config, {"user": {"token_sha256": hashes, "role": "admin"}})
    reload(shared)
    TrustedApi(shared.address, "new").allocate(lease, MIB)
    old.TrimPool()
    assert next(watch)


def test_the_first_tenant_closes_an_open_server(launch, config):
    daemon = launch(*HOST, "--config", write_config(config, {}))
    watch = daemon.api.WatchMemoryStats()
    next(watch)
    write_config(config, TENANTS)
    assert watch.code().name == "UNAUTHENTICATED"
    assert as_tenant(daemon, "user").lease()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no tenant is left"),
        ("[server]\ninsecure = yes\n", "no tenant is left"),
        ("[tenant user]\nrole = boss\n", "ini:2: role"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_keeps_the_old_settings(shared, config, text, words):
    config.unlink() if text is None else replace(config, text)
    wait_until(lambda: words in shared.log)
    with refused("UNAUTHENTICATED"):
        shared.api.ListDevices()
    assert as_tenant(shared, "user").lease()
    shared.process.send_signal(signal.SIGHUP)
    wait_until(lambda: shared.log.count(words) == 2)
    write_config(config, {"new": {}})
    wait_until(lambda: "reloaded" in shared.log)
    assert as_tenant(shared, "new").lease() and shared.log.count("cannot reload") == 2


def test_changes_that_need_a_restart_are_named(shared, config):
    changes = {"idle_trim": "1s", "headroom": "2GiB", "drain_timeout": "1ms", "host_memory": "9GB"}
    write_config(config, TENANTS | {"new": {}}, **changes)
    reload(shared)
    assert "these changes need a restart: headroom, idle_trim\n" in shared.log
    assert as_tenant(shared, "new").lease()


def test_removed_tenants_count_against_the_limit(shared, config):
    write_config(config, {f"t{index}": {} for index in range(256 - len(TENANTS))})
    reload(shared)
    write_config(config, TENANTS | {"extra": {}})
    wait_until(lambda: "there would be 257 tenants" in shared.log)
    assert as_tenant(shared, "t251").lease()
