"""HOST:PORT goes to the system's resolver, which here is an NSS module of the tests' own."""

from pathlib import Path

import pytest

from support.fleet import Network
from support.paths import BUILD, CLI, MIB
from support.processes import run
from support.trust import Authority

SERVER = "gpubox.local:7411"
MODULE = {"LD_LIBRARY_PATH": BUILD / "fake_nss"}


@pytest.fixture
def network(folder):
    with Network(folder) as network:
        (folder / "nsswitch.conf").write_text("hosts: files fake\n")
        yield network


def node(network, host, *flags):
    return network.launch(
        "--backend", "host", "--host-memory", "64MiB", "--listen", f"{host}:7411", *flags
    )


def connect(network, servers, **settings):
    puppet = network.puppet(**MODULE, **settings)
    puppet.do("connect", servers=servers)
    return puppet


@pytest.mark.parametrize("host", ["127.0.0.2", "[::1]"])
def test_a_name_that_only_nss_knows_leads_to_whichever_address_answers(network, host):
    node(network, host)
    puppet = connect(network, SERVER)
    puppet.do("reserve", size=MIB)
    puppet.do("use")


def test_ipv4_works_where_ipv6_is_off(network):
    network.do("sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
    node(network, "127.0.0.2")
    statuses = connect(network, f"{SERVER},127.0.0.2").statuses("health")
    assert statuses == {SERVER: "OK", "127.0.0.2:7411": "OK"}


def test_the_certificate_is_checked_against_the_name(network, folder):
    ca = Authority(folder / "ca")
    pair = ca.issue("gpupoold", "DNS:gpubox.local")
    node(network, "127.0.0.2", "--tls-cert", pair.cert, "--tls-key", pair.key)
    network.name("other.test", "127.0.0.2")
    puppet = connect(network, f"{SERVER},other.test", GPUPOOL_TLS_CA=ca.cert)
    assert puppet.statuses() == {SERVER: "OK", "other.test:7411": "TLS_FAILED"}
    (row,) = connect(network, SERVER).do("servers")
    assert "the server speaks TLS" in row[2]


def test_an_unknown_name_says_so_and_is_asked_for_again(network):
    node(network, "127.0.0.3")
    puppet = connect(network, "new.test")
    puppet.fails("UNAVAILABLE", "new.test:7411: cannot look the name up", "lease", device=0)
    network.name("new.test", "127.0.0.3")
    puppet.do("lease", device=0)


def test_a_server_that_moves_is_followed(network):
    first = node(network, "127.0.0.3")
    node(network, "127.0.0.4")
    network.name("moving.test", "127.0.0.3")
    puppet = connect(network, "moving.test")
    assert puppet.statuses("health") == {"moving.test:7411": "OK"}
    first.stop()
    network.name("moving.test", "127.0.0.4")
    assert puppet.statuses("health") == {"moving.test:7411": "OK"}


def test_a_hung_resolver_holds_up_no_other_server_and_gathers_no_threads(network):
    node(network, "127.0.0.2")
    puppet = connect(network, f"hung-1.local,{SERVER},hung-2.local", GPUPOOL_TIMEOUT="1s")
    late = dict.fromkeys(["hung-1.local:7411", "hung-2.local:7411"], "DEADLINE_EXCEEDED")
    for _ in range(2):
        assert puppet.statuses() == late | {SERVER: "OK"}
    names = [path.read_text() for path in Path(f"/proc/{puppet.process.pid}/task").glob("*/comm")]
    assert names.count("gpupool-lookup\n") == 2


def test_a_hung_resolver_does_not_keep_a_program_from_ending(network):
    command = (CLI, "devices", "--server", "hung.local", "--timeout", "200ms")
    result = run(*network.prefix, *command, timeout=60, **MODULE)
    assert result.returncode == 3 and "not looked up within 200ms" in result.stderr
