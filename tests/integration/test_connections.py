"""Connections and their buffers are shared out. tests/soak/bounds.py times the same floods."""

import asyncio
import contextlib
import re
import resource
import signal
import socket
import sys
import time

import grpc
import pytest

from support import direct, http2, map_socket, soak
from support.cgroups import V2, in_cgroups
from support.fleet import Network
from support.http2 import PREFACE, crowd
from support.map_socket import count_as_mapped, slow_to_close
from support.paths import CLI, KIB, MIB
from support.processes import pause, status_bytes, tool, wait_until
from support.trust import (
    Authority,
    TrustedApi,
    as_tenant,
    events,
    tls_flags,
    token_of,
    write_config,
)
from support.wire import METHODS, Api, path_of, refused, span

HOST = ("--backend=host", "--host-memory=1GiB", "--metrics=127.0.0.1:0", "--log-format=json")
TCP = ("--listen", "127.0.0.1:0")
# It counts from the accept, and so includes a connection's wait for its turn.
HANDSHAKE_LIMIT_SECONDS = 10
GET_READINESS = """import http.client, sys
link = http.client.HTTPConnection(sys.argv[1])
link.request("GET", "/readyz")
print(link.getresponse().read())"""
SEND_PLAIN_TEXT = """import contextlib, socket, sys
with socket.create_connection((sys.argv[1], 7411)) as peer, contextlib.suppress(OSError):
    peer.send(b"no TLS")
    peer.recv(1)"""


@pytest.fixture
def config(folder):
    return write_config(folder / "config", {"greedy": {}, "modest": {}})


def limit_descriptors(daemon, count):
    """As the soft limit, which can be raised again."""
    _, hard = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (count, hard))


@pytest.fixture
def limited(launch):
    return lambda count, *flags: launch(
        *HOST, *flags, prefix=(tool("prlimit"), f"--nofile={count}")
    )


def counted(daemon, name, protocol="grpc"):
    pattern = rf'^gpupool_{name}{{protocol="{protocol}"}} (\d+)$'
    return int(re.search(pattern, daemon.http("/metrics"), re.M)[1])


def check_that_a_newcomer_is_served(daemon, address):
    api = TrustedApi(address, token_of("modest"))
    with api.channel:
        block = api.allocate(api.lease(), 4, mappable=True)
        api.write(block, b"mine")
        count_as_mapped(daemon, api, block).close()
    assert TrustedApi(address).Check().status == 1
    assert daemon.http("/readyz") == daemon.http("/healthz") == "serving\n"


@pytest.mark.parametrize("greeting", [b"", PREFACE], ids=["silent", "idle"])
@pytest.mark.parametrize("listener", ["address", "tcp_address"])
def test_new_clients_are_served_after_more_connections_than_descriptors(
    limited, listener, greeting
):
    daemon = limited(128, *TCP)
    address = getattr(daemon, listener)
    with crowd(address, 148, greeting):
        wait_until(lambda: soak.descriptor_count(daemon.process.pid) > 32)
    assert Api(address).stub("Check")({}, timeout=10).status == 1
    check_that_a_newcomer_is_served(daemon, address)


def test_with_no_descriptor_left_the_daemon_is_not_ready_until_it_has_some(launch):
    daemon = launch(*HOST, *TCP)
    lease = daemon.api.lease()
    limit_descriptors(daemon, 8)
    waiting = Api(daemon.tcp_address).start("ListDevices", {})
    wait_until(lambda: daemon.api.Check().status == 2, "NOT_SERVING", timeout=10)
    assert wait_until(lambda: events(daemon, "accept_failed"))[0]["reason"] == "Too many open files"
    assert daemon.api.Check(service="liveness").status == 1

    limit_descriptors(daemon, 512)
    assert waiting.result().devices
    wait_until(lambda: daemon.api.Check().status == 1 and events(daemon, "accept_recovered"))
    assert not daemon.api.RenewLeases(lease_ids=[lease]).lost_lease_ids


@pytest.mark.parametrize("greeting", [b"", PREFACE], ids=["silent", "idle"])
@pytest.mark.parametrize("listener", ["address", "tcp_address"])
def test_a_crowd_with_no_identity_keeps_no_tenant_out(limited, config, listener, greeting):
    daemon = limited(512, *TCP, "--config", config)
    address = getattr(daemon, listener)
    earlier = TrustedApi(address, token_of("modest"))
    watch = earlier.WatchMemoryStats()
    next(watch)
    with crowd(address, 600, greeting):
        assert Api(address).stub("Check")({}, timeout=20).status == 1
        assert soak.descriptor_count(daemon.process.pid) <= 256
        check_that_a_newcomer_is_served(daemon, address)
    assert next(watch) and counted(daemon, "connections_shed_total") > 500
    assert events(daemon, "connection_shed")[0]["reason"] == "no_identity"


def test_a_crowd_pushes_out_its_own_hosts_connections(limited, config):
    daemon = limited(512, *TCP, "--config", config)
    probe = Api(daemon.tcp_address).Watch()
    next(probe)
    with crowd(daemon.tcp_address, 200, source="127.0.0.2"):
        wait_until(lambda: counted(daemon, "connections_shed_total") > 100)
    assert not probe.done()


def test_a_herd_of_real_clients_is_not_taken_for_a_crowd(limited, folder, config):
    ca = Authority(folder / "ca")
    daemon = limited(8192, "--config", config, *tls_flags(ca.server()))
    credentials = grpc.ssl_channel_credentials(ca.cert.read_bytes())
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    token = [("authorization", f"Bearer {token_of('modest')}")]

    async def call_once():
        async with grpc.aio.secure_channel(daemon.tcp_address, credentials, options) as channel:
            return await channel.unary_unary(path_of(METHODS["ListDevices"]))(b"", metadata=token)

    async def call():
        """A busy machine cannot make all the handshakes in time. No other failure is excused."""
        for _ in range(10):
            started = time.monotonic()
            try:
                return await call_once()
            except grpc.aio.AioRpcError as error:
                is_late = time.monotonic() - started >= HANDSHAKE_LIMIT_SECONDS
                if error.code() != grpc.StatusCode.UNAVAILABLE or not is_late:
                    raise
        return await call_once()

    async def call_together():
        return await asyncio.gather(*(call() for _ in range(600)))

    assert all(asyncio.run(call_together()))
    assert counted(daemon, "connections_shed_total") == 0


def test_a_tenant_with_all_the_connections_gives_way_to_another(limited, config):
    daemon = limited(512, "--config", config)
    with contextlib.ExitStack() as stack:

        def connect_until_refused(tenant):
            with refused("RESOURCE_EXHAUSTED", "which is its share", "LIMIT_EXCEEDED"):
                for count in range(256):  # noqa: B007
                    api = as_tenant(daemon, tenant)
                    stack.callback(api.channel.close)
                    api.stats()
            return count

        alone = connect_until_refused("greedy")
        check_that_a_newcomer_is_served(daemon, daemon.address)
        assert alone > 32 and abs(connect_until_refused("modest") - alone / 2) <= 2
        assert soak.descriptor_count(daemon.process.pid) <= 256
    assert counted(daemon, "connections_refused_total") == 2
    assert events(daemon, "connection_shed")[0]["reason"] == "over_share"


@pytest.mark.parametrize("greeting", [b"", b"GET /metrics HT"], ids=["silent", "slow"])
def test_a_crowd_on_the_http_port_keeps_no_probe_and_no_client_out(limited, greeting):
    daemon = limited(256)
    with crowd(daemon.http_address, 300, greeting):
        with http2.dial(daemon.http_address) as probe:
            probe.settimeout(5)
            probe.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
            assert b" 200 " in probe.recv(100)
        assert soak.descriptor_count(daemon.process.pid) <= 128
        check_that_a_newcomer_is_served(daemon, daemon.address)
    assert counted(daemon, "connections_shed_total", "http") > 200


def test_silent_connections_end_though_nothing_else_wakes_their_threads(limited):
    daemon = limited(256)
    before = soak.descriptor_count(daemon.process.pid)
    with (
        http2.dial(daemon.http_address) as probe,
        map_socket.connect(daemon) as link,
        http2.dial(daemon.address) as half_a_hello,
    ):
        half_a_hello.sendall(direct.MAGIC)
        half_a_hello.settimeout(60)
        assert (probe.recv(1), link.recv(1), half_a_hello.recv(1)) == (b"", b"", b"")
        wait_until(lambda: soak.descriptor_count(daemon.process.pid) <= before, "the closes")


@pytest.mark.parametrize("stays", [True, False])
def test_a_descriptor_that_is_slow_to_close_holds_up_no_tenant(launch, config, stays):
    daemon = launch(*HOST, "--config", config)
    with slow_to_close() as slow, http2.dial(daemon.address) as link:
        pause(daemon.process)
        socket.send_fds(link, [PREFACE], [slow.fileno()])
        slow.close()
        if not stays:
            link.close()
        daemon.process.send_signal(signal.SIGCONT)
        for _ in range(8):
            assert as_tenant(daemon, "modest").stub("ListDevices")({}, timeout=10)


@contextlib.contextmanager
def growing_by_less_than(daemon, size):
    before = status_bytes(daemon.process.pid, "VmRSS")
    yield
    # A sanitizer keeps freed memory, and pads the rest.
    assert status_bytes(daemon.process.pid, "VmHWM") - before < size or soak.IS_SANITIZED


@pytest.mark.parametrize("token", [None, token_of("greedy")])
def test_a_message_over_the_limit_is_not_taken_in(launch, config, token):
    daemon = launch(*HOST, "--config", config)
    api = TrustedApi(daemon.address, token)
    with growing_by_less_than(daemon, 16 * MIB):
        with refused("RESOURCE_EXHAUSTED", "the limit is 8388608", "LIMIT_EXCEEDED"):
            api.stub("Check")(bytes(300 * MIB), timeout=60)
        assert api.Check().status == 1


def test_a_tenants_waiting_messages_have_a_share_of_the_buffers(fake, folder, config):
    gate = folder / "gate"
    small = in_cgroups(folder, "0::/a", [("/", "", V2)], {"a/memory.max": 256 * MIB})
    faults = f"cuMemcpyHtoDAsync_v2:@{gate}:hold"
    daemon = fake("t4", "--config", config, prefix=small, FAKE_CUDA_FAULTS=faults)
    greedy, modest = as_tenant(daemon, "greedy"), as_tenant(daemon, "modest")
    lease = greedy.lease()
    piece = {"ranges": [span(greedy.allocate(lease, MIB))], "data": bytes(MIB)}
    gate.touch()
    writes = [greedy.start("Write", iter([piece] * 8)) for _ in range(24)]
    try:
        wait_until(lambda: "this tenant's messages, which is its share" in daemon.log, timeout=10)
        assert not as_tenant(daemon, "greedy").RenewLeases(lease_ids=[lease]).lost_lease_ids
        with refused("NOT_FOUND"):
            modest.Check(service="x" * 7 * MIB)
    finally:
        gate.unlink()
    assert {write.code().name for write in writes} == {"OK", "RESOURCE_EXHAUSTED"}
    greedy.start("Write", iter([piece] * 64)).result()


def test_a_stranger_may_send_only_small_messages(launch, config):
    daemon = launch(*HOST, "--config", config)
    with refused("RESOURCE_EXHAUSTED", "without an identity may send 16384", "LIMIT_EXCEEDED"):
        daemon.api.Check(service="x" * 16 * KIB)
    with refused("NOT_FOUND"):
        as_tenant(daemon, "modest").Check(service="x" * MIB)


@pytest.mark.parametrize("flood", http2.floods())
def test_strangers_together_cost_under_64_mib(launch, config, flood):
    daemon = launch(*HOST, "--config", config)
    with growing_by_less_than(daemon, 64 * MIB), crowd(daemon.address, 300) as links:
        http2.push(links, PREFACE + http2.floods()[flood]())
        check_that_a_newcomer_is_served(daemon, daemon.address)


def test_strangers_over_tls_cost_under_64_mib(launch, folder, config):
    ca = Authority(folder / "ca")
    daemon = launch(*HOST, "--config", config, *tls_flags(ca.server()))
    with growing_by_less_than(daemon, 64 * MIB), contextlib.ExitStack() as stack:
        links = [
            stack.enter_context(http2.dial_tls(daemon.tcp_address, ca.cert)) for _ in range(270)
        ]
        http2.push(links, PREFACE + http2.floods()["small messages"]())
        assert TrustedApi(daemon.tcp_address, token_of("modest"), ca.cert).lease()


def test_a_forged_stream_header_borrows_no_certificate(launch, folder):
    ca = Authority(folder / "ca")
    config = write_config(folder / "config", {"ann": {"certificate_name": "ann"}})
    daemon = launch(*HOST, "--config", config, *tls_flags(ca.server(), ca.cert))
    ann = TrustedApi(daemon.tcp_address, ca=ca.cert, pair=ca.issue("ann"))
    assert ann.lease()
    for key in (*range(64), 1 << 63):
        with refused("UNAUTHENTICATED"):
            daemon.api.stub("ListDevices")({}, metadata=[("gpupool-stream", f"{key:016x}{1:08x}")])


def test_a_wildcard_serves_both_families_on_every_port(folder):
    with Network(folder) as network:
        if "::1" not in network.do("ip", "address"):
            pytest.skip("this machine has no IPv6")
        flags = ("--listen=0.0.0.0:7411", "--metrics=0.0.0.0:7412", "--insecure")
        network.launch("--backend=host", *flags)
        for host in ("127.0.0.1", "[::1]"):
            assert "serving" in network.do(CLI, "health", "--server", f"{host}:7411")
            assert "serving" in network.do(sys.executable, "-c", GET_READINESS, f"{host}:7412")


def test_a_peer_on_an_interface_with_a_dot_is_logged_by_its_address(folder):
    """A VLAN's interface has such a name, and it ends a link-local address."""
    with Network(folder) as network:
        if "::1" not in network.do("ip", "address"):
            pytest.skip("this machine has no IPv6")
        for change in (("lo", "down"), ("lo", "name", "lo.1"), ("lo.1", "up")):
            network.do("ip", "link", "set", *change)
        network.do("ip", "address", "add", "fe80::1/64", "dev", "lo.1", "nodad")
        flags = ("--listen=0.0.0.0:7411", "--insecure", "--log-format=json")
        daemon = network.launch(
            "--backend=host", *flags, *tls_flags(Authority(folder / "ca").server())
        )
        network.do(sys.executable, "-c", SEND_PLAIN_TEXT, "fe80::1%lo.1")
        wait_until(lambda: events(daemon, "connection_refused"))
        assert events(daemon, "connection_refused")[0]["peer"].startswith("[fe80::1%lo.1]:")
