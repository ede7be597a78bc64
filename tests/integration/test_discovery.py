"""Server entries of the form dns:NAME:PORT, in namespaces that have no resolver to ask."""

import os
from pathlib import Path

import pytest

from support.fleet import Network, outlive_ttl
from support.paths import BUILD, CLI, MIB, ROOT
from support.processes import check, fake_driver, pause, wait_until
from support.trust import Authority, token_of, write_config

NAME = "gpus.test"
ENTRY = f"dns:{NAME}:7411"
A, B, C = "127.0.0.2", "127.0.0.3", "127.0.0.10"


def at(host):
    return f"{host}:7411"


@pytest.fixture
def network(folder):
    with Network(folder) as network:
        yield network


def node(network, host, *flags):
    return network.launch(
        "--backend", "host", "--host-memory", "64MiB", "--listen", at(host), *flags
    )


def connect(network, servers=ENTRY, **settings):
    puppet = network.puppet(**settings)
    puppet.do("connect", servers=servers)
    return puppet


def connections(network, host):
    return network.do("ss", "-Htn", "state", "established", "dst", at(host)).count("\n")


def test_nodes_come_and_go(network):
    a, _, _ = (node(network, host) for host in (A, B, C))
    network.name(NAME, C, A)
    puppet = connect(network, GPUPOOL_TTL="1s")
    assert puppet.do("server_count") == [["2"]]
    assert puppet.ordinals() == {at(A): [0], at(C): [1]}
    puppet.do("lease", device=0)

    network.name(NAME, B, C)
    assert puppet.ordinals() == {at(B): [2], at(C): [1]}
    assert puppet.statuses("health") == {at(B): "OK", at(C): "OK"}
    assert puppet.statuses("fit", size=MIB) == {at(B): "OK", at(C): "OK"}
    assert puppet.do("server_count") == [["2"]]
    outlive_ttl(a.api)
    puppet.do("use")

    puppet.do("release")
    assert connections(network, A) > 0
    puppet.do("servers")
    wait_until(lambda: connections(network, A) == 0, "the connections to close")
    network.name(NAME, A)
    assert puppet.ordinals() == {at(A): [0]}


def test_a_node_that_has_left_is_not_waited_for(network):
    node(network, A)
    hung = node(network, B)
    network.name(NAME, A, B)
    puppet = connect(network, GPUPOOL_TIMEOUT="1h")
    assert puppet.statuses() == {at(A): "OK", at(B): "OK"}
    pause(hung.process)
    network.name(NAME, A)
    assert puppet.statuses() == {at(A): "OK"}


def test_a_gpu_keeps_its_ordinal_at_a_new_address(network):
    puppet = connect(network)
    for host in (A, B, C):
        daemon = network.launch("--listen", at(host), **fake_driver("t4,t4"))
        network.name(NAME, host)
        assert puppet.ordinals() == {at(host): [0, 1]}
        puppet.do("lease", device=1)
        assert len(daemon.api.ListLeases(device="1").leases) == 1
        puppet.do("release")
        daemon.stop()


def test_addresses_that_never_answer_leave_nothing_behind(network):
    node(network, A)
    puppet = connect(network)
    files = Path(f"/proc/{puppet.process.pid}/fd")
    counts = []
    for step in range(8):
        dead = [f"127.1.{step}.{last}" for last in range(1, 11)]
        network.name(NAME, A, *dead)
        assert puppet.statuses() == {at(A): "OK"} | {at(host): "UNAVAILABLE" for host in dead}
        counts.append(len(os.listdir(files)))
    assert puppet.do("device_count") == [["1"]]
    assert counts[-1] < counts[0] + 10


def test_one_daemon_at_two_addresses_of_a_name(network):
    node(network, A, "--listen", at(B))
    network.name(NAME, A, B)
    puppet = connect(network)
    assert puppet.ordinals() == {at(A): [0]}
    puppet.fails("NOT_FOUND", "only 1 could hold it", "reserve", size=MIB, count=2)


def test_a_name_without_addresses_is_that_entrys_error(network):
    other = node(network, A)
    puppet = connect(network)
    for verb in ("lease", "reserve"):
        puppet.fails("UNAVAILABLE", f"{ENTRY}: cannot look the name up", verb, size=MIB)
    network.name(NAME, A)
    puppet.do("lease")

    network.name(NAME)
    puppet.do("connect", servers=f" DNS:///{NAME.upper()} , {other.address}")
    assert puppet.do("server_count") == [["2"]]
    for verb in ("servers", "health", "fit"):
        assert puppet.statuses(verb) == {ENTRY: "UNAVAILABLE", other.address: "OK"}


def test_a_look_up_that_hangs_holds_up_no_server(network, folder):
    node(network, A)
    other = node(network, B)
    network.name(NAME, A)
    puppet = connect(network, f"{ENTRY},{other.address}", GPUPOOL_TIMEOUT="2s")
    assert puppet.statuses() == {at(A): "OK", other.address: "OK"}

    os.mkfifo(folder / "stuck")
    network.do("mount", "--bind", folder / "stuck", "/etc/hosts")
    for _ in range(2):
        assert puppet.statuses() == {at(A): "OK", ENTRY: "DEADLINE_EXCEEDED", other.address: "OK"}
    puppet.do("reserve", size=MIB, count=2)
    puppet.do("connect", servers=other.address)  # It lets go of the first client meanwhile.


def test_certificates_are_checked_against_the_name(network, folder):
    ca = Authority(folder / "ca")
    for host, alternative in ((A, f"DNS:{NAME}"), (B, f"IP:{B}")):
        pair = ca.issue("gpupoold", alternative)
        node(network, host, "--tls-cert", pair.cert, "--tls-key", pair.key)
    network.name(NAME, A, B)
    good, bad = connect(network, GPUPOOL_TLS_CA=ca.cert).do("servers")
    assert (good[1], bad[1]) == ("OK", "TLS_FAILED")
    assert f"not for the host name {NAME}" in bad[2]
    network.name(NAME, A)
    trace = ROOT / "tests/project/stored/0.1/work.trace"
    network.do("env", f"GPUPOOL_TLS_CA={ca.cert}", CLI, "replay", trace, "--server", ENTRY)


def test_tls_faults_are_named_on_a_system_without_cas(network, folder):
    pair = Authority(folder / "ca").server()
    node(network, A, "--tls-cert", pair.cert, "--tls-key", pair.key)
    network.do("mount", "-t", "tmpfs", "empty", "/etc/ssl")
    connect(network, at(A)).fails("TLS_FAILED", "the server speaks TLS", "lease")


def test_a_token_stays_on_this_host_unless_it_is_allowed_out(network, folder):
    far = network.FAR_ADDRESS
    config = write_config(folder / "config", {"red": {"role": "user"}})
    for host in (A, far):
        node(network, host, "--config", config, "--insecure")
    network.name(NAME, A, far)
    puppet = connect(network, GPUPOOL_TOKEN=token_of("red"))
    assert puppet.statuses() == {at(far): "INVALID_ARGUMENT", at(A): "OK"}
    assert connections(network, far) == 0
    puppet.fails("INVALID_ARGUMENT", "in clear text", "connect", servers=at(far))

    puppet.do("connect", servers=ENTRY, insecure=1)
    assert [row[1:4:2] for row in puppet.do("servers")] == [["OK", "0"], ["OK", "1"]]
    assert puppet.statuses("fit", size=MIB, local=1) == {at(A): "OK"}
    puppet = connect(network, at(far), GPUPOOL_TOKEN=token_of("red"), GPUPOOL_INSECURE=" True ")
    puppet.fails("NOT_FOUND", "none of the servers is on this host", "reserve", size=MIB, local=1)
    puppet.do("lease")


def test_the_cli_shows_each_node(network):
    node(network, A)
    node(network, B)
    network.name(NAME, A, B)
    table = network.do(CLI, "devices", "--server", ENTRY)
    assert at(A) in table and at(B) in table


@pytest.mark.parametrize("entry", ["dns:", "dns:a:b", "dns:/run/sock", "dns://resolver/name"])
def test_a_bad_entry(entry):
    output = check(BUILD / "tests/scenarios", "puppet", stdin_text="connect", GPUPOOL_SERVERS=entry)
    assert f'INVALID_ARGUMENT\tGPUPOOL_SERVERS: "{entry}" is not an address; write dns:' in output
