"""Which transport the library takes, and that it trusts no more on one than on another."""

import contextlib
import queue
import random
import socket
import ssl
import time

import pytest

import gpupool
from support import http2
from support.clients import connect
from support.direct import ALPN, HELLO, MAGIC, hello
from support.nginx import nginx
from support.paths import MIB
from support.patience import again
from support.processes import wait_until
from support.proxy import Proxy, shut, spawn
from support.python import check_python
from support.trust import DAY, Authority, tls_flags, token_of, write_config

HOST = ("--backend=host", "--host-memory=64MiB", "--metrics=127.0.0.1:0")
ANN = token_of("ann")

pytestmark = pytest.mark.transports("ring")


@pytest.fixture
def config(folder):
    return write_config(folder / "config", {"ann": {}})


def transport_to(daemon, address, **options):
    """What the library says, once the daemon's counters have shown it to be true."""
    before = daemon.sample("direct_calls_total")
    with gpupool.connect(address, timeout=60, **options) as client:
        device = client.device()
        block = device.lease().alloc(4)
        block.write(b"mine")
        assert block.read() == b"mine"
        chosen = device.transport()
        assert (daemon.sample("direct_calls_total") >= before + 3) == (chosen != "grpc")
        wait_until(lambda: (daemon.sample("direct_rings") > 0) == (chosen == "shared_memory"))
    wait_until(lambda: daemon.sample('connections{protocol="direct"}') == 0)
    return chosen


def test_each_plain_listener_gives_the_best_that_it_can(launch):
    daemon = launch(*HOST, "--listen=127.0.0.1:0")
    port = daemon.tcp_address.rpartition(":")[2]
    assert transport_to(daemon, daemon.address) == "shared_memory"
    for address in (daemon.tcp_address, f"localhost:{port}", f"dns:localhost:{port}"):
        assert transport_to(daemon, address) == "direct", address
    with Proxy(daemon) as relay:
        assert transport_to(daemon, relay.address) == "direct"


ONE_DESCRIPTOR_LEFT = """
import contextlib, resource
device = gpupool.connect().device()
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
taken = []
with contextlib.suppress(OSError):
    while True:
        taken.append(os.dup(0))
os.close(taken.pop())
print(device.transport(), device.stats().num_allocs)
os.close(taken.pop())
"""


def test_a_process_that_cannot_take_the_rings_descriptor_stays_on_the_socket(host):
    assert check_python(ONE_DESCRIPTOR_LEFT, host) == "direct 0\n"


def test_tls_goes_direct_with_a_token_or_a_certificate(launch, certified, config):
    authority, pair = certified
    own = authority.issue("ann")
    for keys, client_ca, identity in (
        ({}, None, {"token": ANN}),
        ({"certificate_name": "ann"}, authority.cert, {"tls_cert": own.cert, "tls_key": own.key}),
    ):
        write_config(config, {"ann": keys})
        daemon = launch(*HOST, "--config", config, *tls_flags(pair, client_ca))
        for address in (daemon.tcp_address, daemon.tcp_address.replace("127.0.0.1", "localhost")):
            assert transport_to(daemon, address, tls_ca=authority.cert, **identity) == "direct"


def test_the_setting_is_read_as_people_type_it(launch, monkeypatch):
    daemon = launch(*HOST)
    for text in ("grpc", "gRPC", " GRPC\r\n", "auto", "Auto ", ""):
        monkeypatch.setenv("GPUPOOL_TRANSPORT", text)
        wanted = "grpc" if "grpc" in text.lower() else "shared_memory"
        assert transport_to(daemon, daemon.address) == wanted, text
    for text in ("direct", "grpcs", "0", "grpc,auto"):
        monkeypatch.setenv("GPUPOOL_TRANSPORT", text)
        with pytest.raises(gpupool.InvalidArgumentError, match="GPUPOOL_TRANSPORT must be"):
            gpupool.connect(daemon.address)


def test_a_client_and_a_daemon_that_never_spin_miss_no_wake_up(launch, monkeypatch):
    monkeypatch.setenv("GPUPOOL_SPIN", "0")
    with connect(launch(*HOST, GPUPOOL_SPIN=0), timeout=20) as client:
        block = client.device().lease().alloc(3 << 20)
        assert client.device().transport() == "shared_memory"
        for number in range(2000):
            data = bytes([number % 256]) * (block.size_bytes if number % 200 == 0 else 1)
            block.write(data)
            assert block.read(len(data)) == data


def logs_of_nginx(folder):
    return "".join(path.read_text(errors="replace") for path in folder.glob("nginx-*.log"))


def test_nginx_gives_grpc_and_logs_no_token(launch, folder, config, capfd):
    daemon = launch(*HOST, "--config", config)
    with nginx(folder, f"location / {{ grpc_pass {daemon.address}; }}") as address:
        assert transport_to(daemon, address, token=ANN) == "grpc"
    assert "MemoryService/Write" in logs_of_nginx(folder) and ANN not in logs_of_nginx(folder)
    assert capfd.readouterr() == ("", "")


def test_a_web_server_logs_no_token(folder):
    with nginx(folder, "return 404;", options="") as address, http2.dial(address) as link:
        link.sendall(hello(ANN))
        assert b"400" in link.recv(4096)
    assert "gpupool/1" in logs_of_nginx(folder) and ANN not in logs_of_nginx(folder)


def pass_on(source, target):
    try:
        while data := source.recv(65536):
            target.sendall(data)
    finally:
        shut(target)


@contextlib.contextmanager
def diverted(target, serve_direct):
    """Gives a loopback address that passes gRPC on to the target, and gives each connection that
    asks for the direct protocol, in its hello or in TLS's, to a function."""

    def serve(client):
        with client:
            if ALPN.encode() in client.recv(4096, socket.MSG_PEEK):
                serve_direct(client)
                return
            with http2.dial(target) as server:
                replies = spawn(pass_on, server, client)
                pass_on(client, server)
                replies.join()

    def accept():
        while True:
            spawn(serve, listener.accept()[0])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        acceptor = spawn(accept)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            shut(listener)
            acceptor.join()


ANSWERS_TO_A_HELLO = {
    # It is shorter than a hello, and the server then waits.
    "http2": http2.frame(http2.SETTINGS, 0, 0),
    "a_later_version": HELLO.pack(MAGIC.replace(b"1", b"2"), 0, 0, 2**64 - 1),
    "other_calls": HELLO.pack(MAGIC, 0, 0, 1 << 40),
}
# After a dial that has only failed or timed out, the library tries again within this time.
RETRY_SECONDS = 0.25


@pytest.mark.parametrize("answer", ANSWERS_TO_A_HELLO)
def test_a_daemon_of_another_version_is_asked_once_and_gives_grpc(host, answer, capfd):
    heard = []

    def serve(link):
        heard.append(link.recv(4096))
        link.sendall(ANSWERS_TO_A_HELLO[answer])
        heard.extend(iter(lambda: link.recv(4096), b""))

    with diverted(host.address, serve) as address, gpupool.connect(address, timeout=60) as client:
        block = client.device().lease().alloc(4)
        time.sleep(RETRY_SECONDS)
        block.write(b"mine")
        assert (block.read(), client.device().transport()) == (b"mine", "grpc")
    assert heard == [hello()] and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("size", [MIB, 7 * MIB], ids=["all_buffered", "socket_full"])
def test_a_write_that_only_the_daemon_sees_move_does_not_time_out(host, size):
    """As in a tunnel, the buffers on the way hold more than the link carries within the timeout."""

    def serve(client):
        with http2.dial(host.address) as server:
            replies = spawn(pass_on, server, client)
            for _ in range(30):
                server.sendall(data := client.recv(4096))
                time.sleep(0.05 * (len(data) == 4096))
            pass_on(client, server)
            replies.join()

    with diverted(host.address, serve) as address, gpupool.connect(address, timeout=1) as client:
        device, data = again(client.device), random.Random(size).randbytes(size)
        block = again(again(device.lease, ttl=600).alloc, size)
        wait_until(lambda: device.transport() == "direct")
        block.write(data)
        assert again(block.read) == data


def test_only_a_server_with_the_right_certificate_hears_the_token(
    launch, folder, config, certified
):
    """gRPC checks the true daemon's certificate, so only the direct protocol meets the others."""
    authority, good = certified
    true = authority.issue("gpupoold", "DNS:localhost", "DNS:a1.pool.example", "IP:127.0.0.1")
    daemon = launch(*HOST, "--config", config, *tls_flags(true))

    def hears_the_token(pair, host, name=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pair.cert, pair.key)
        context.set_alpn_protocols([ALPN])
        heard = queue.Queue()

        def serve(client):
            try:
                with context.wrap_socket(client, server_side=True) as link:
                    heard.put(link.recv(4096))
            except OSError:
                heard.put(b"")

        trust = {"token": ANN, "tls_ca": authority.cert, "tls_server_name": name, "timeout": 60}
        with (
            diverted(daemon.tcp_address, serve) as address,
            gpupool.connect(address.replace("127.0.0.1", host), **trust) as client,
        ):
            assert client.device().transport() == "grpc"
        return ANN.encode() in heard.get(timeout=60)

    named = authority.issue("gpupoold", "DNS:a1.pool.example")
    assert hears_the_token(good, "127.0.0.1") and hears_the_token(good, "localhost")
    assert hears_the_token(named, "127.0.0.1", "a1.pool.example")
    for case, impostor in {
        "another CA": (Authority(folder / "other").server(), "localhost"),
        "expired": (authority.server(start=-2 * DAY, end=-DAY), "localhost"),
        "a client's": (authority.server(use="clientAuth"), "localhost"),
        "another name": (named, "localhost"),
        "no such address": (named, "127.0.0.1"),
        "only the subject": (authority.issue("localhost", "IP:127.0.0.2"), "localhost"),
        "not the name asked for": (good, "localhost", "a1.pool.example"),
        "part of a label": (
            authority.issue("x", "DNS:a*.pool.example"),
            "localhost",
            "a1.pool.example",
        ),
    }.items():
        assert not hears_the_token(*impostor), case
