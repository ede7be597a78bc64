"""Leases follow their daemon to a new address of a dns: entry."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.fleet import Network, Puppet, outlive_ttl
from support.paths import CLI, MIB
from support.processes import check, pause
from support.trust import Authority, token_of, write_config

NAME = "gpus.test"
ENTRY = f"dns:{NAME}:7411"
A, B, C = "127.0.0.2", "127.0.0.3", "127.0.0.4"
HOST = ("--backend", "host", "--host-memory", "64MiB")


def at(host):
    return f"{host}:7411"


@pytest.fixture
def network(folder, vault):
    with Network(folder) as network:
        yield network


@pytest.fixture
def pod(network, vault):
    """Starts the daemon that has the vault."""
    return lambda host, *flags: network.launch(*HOST, *vault.flags, "--listen", at(host), *flags)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def stranger(network, host):
    return network.launch(*HOST, "--listen", at(host))


@pytest.fixture
def holder(network):
    """Starts a client with a lease and some bytes on the first device. It closes before the daemons
    stop, since it would wait for them."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            settings = {"GPUPOOL_TIMEOUT": "30s", "RESOLV_MULTI": "on"} | settings
            puppet = stack.enter_context(Puppet(network.prefix, **settings))
            puppet.do("connect", servers=ENTRY)
            puppet.do("lease", device=0)
            puppet.do("store")
            return puppet

        yield start


@pytest.mark.transports("socket", "grpc")
def test_a_call_that_waits_goes_on_at_the_new_address(network, pod, holder, pool):
    daemon, other = pod(A), stranger(network, C)
    network.name(NAME, A, C)
    puppet = holder()
    assert puppet.ordinals() == {at(A): [0], at(C): [1]}
    for host, verb in ((B, "load"), (A, "use"), (B, "lease")):
        daemon.kill()
        network.name(NAME, C)
        waiting = pool.submit(puppet.do, verb)
        daemon = pod(host)
        assert not waiting.done()
        network.name(NAME, host, C)
        waiting.result()
        assert puppet.ordinals() == {at(host): [0], at(C): [1]}
    puppet.do("load")
    assert puppet.do("device_count") == [["2"]]
    assert (len(daemon.api.leases()), len(other.api.leases())) == (2, 0)
    puppet.do("release")
    assert not daemon.api.leases()


@pytest.mark.parametrize("listed", [(B,), (A, B)], ids=["alone", "beside the old"])
def test_a_list_may_be_the_first_to_find_it(network, pod, holder, listed):
    daemon = pod(A)
    network.name(NAME, A)
    puppet = holder(GPUPOOL_TTL="1h")
    daemon.kill()
    pod(B)
    network.name(NAME, *listed)
    assert puppet.ordinals()[at(B)] == [0]
    assert puppet.ordinals() == {at(host): [] for host in listed} | {at(B): [0]}
    assert puppet.do("device_count") == [["1"]]
    puppet.do("load")


def test_an_idle_client_keeps_a_short_lease(network, pod, holder):
    daemon = pod(A)
    network.name(NAME, A)
    puppet = holder(GPUPOOL_TTL="1s")
    daemon.kill()
    network.name(NAME, B)
    outlive_ttl(pod(B).api)
    puppet.do("load")


def test_a_client_that_closes_releases_at_the_new_address(network, pod, holder):
    daemon = pod(A)
    network.name(NAME, A)
    puppet = holder(GPUPOOL_TTL="1h")
    daemon.kill()
    network.name(NAME, B)
    daemon = pod(B)
    puppet.do("connect", servers=ENTRY)
    assert not daemon.api.leases()


@pytest.mark.transports("socket", "grpc")
def test_connections_that_die_in_silence(network, pod, holder):
    far = network.FAR_ADDRESS
    daemon = pod(far, "--insecure")
    network.name(NAME, far)
    puppet = holder(GPUPOOL_TTL="1h")
    network.do("ip", "address", "del", far, "dev", "lo")
    daemon.kill()
    pod(B)
    network.name(NAME, B)
    puppet.do("use")
    puppet.do("load")


@pytest.mark.parametrize("is_hung", [False, True], ids=["answering", "hung"])
def test_another_daemon_has_got_the_old_address(network, pod, holder, is_hung):
    daemon = pod(A)
    network.name(NAME, A)
    puppet = holder(GPUPOOL_TTL="1h")
    daemon.kill()
    other = stranger(network, A)
    pod(B)
    network.name(NAME, *([B] if is_hung else [A, B]))
    if is_hung:
        pause(other.process)
    puppet.do("load")
    assert puppet.ordinals() == {at(B): [0]} | ({} if is_hung else {at(A): [1]})


def test_another_instance_never_gets_the_leases(network, pod, holder):
    daemon = pod(A)
    network.name(NAME, A)
    puppet = holder(GPUPOOL_TIMEOUT="1s")
    daemon.kill()
    stranger(network, B)
    network.name(NAME, B)
    assert at(A) in puppet.fails("UNAVAILABLE", "", "load")
    assert puppet.ordinals() == {at(B): [1]}
    stranger(network, A)
    puppet.fails("LEASE_LOST", "the server restarted", "load")


def test_the_new_address_needs_a_certificate_for_the_name(network, pod, holder, folder):
    ca = Authority(folder / "ca")

    def pod_for(host, alternative):
        pair = ca.issue("gpupoold", alternative)
        network.name(NAME, host)
        return pod(host, "--tls-cert", pair.cert, "--tls-key", pair.key)

    daemon = pod_for(A, f"DNS:{NAME}")
    puppet = holder(GPUPOOL_TLS_CA=ca.cert, GPUPOOL_TIMEOUT="1s")
    daemon.kill()
    daemon = pod_for(B, f"IP:{B}")
    puppet.fails("UNAVAILABLE", at(A), "load")
    daemon.kill()
    pod_for(C, f"DNS:{NAME}")
    puppet.do("load")


def test_a_token_does_not_follow_beyond_this_host_in_clear_text(network, pod, holder, folder):
    far = network.FAR_ADDRESS
    flags = ("--config", write_config(folder / "config", {"red": {"role": "user"}}), "--insecure")
    daemon = pod(A, *flags)
    network.name(NAME, A)
    puppet = holder(GPUPOOL_TOKEN=token_of("red"), GPUPOOL_TIMEOUT="1s")
    daemon.kill()
    daemon = pod(far, *flags)
    network.name(NAME, far)
    puppet.fails("UNAVAILABLE", at(A), "load")
    assert not network.do("ss", "-Htan", "dst", at(far))
    daemon.kill()
    pod(B, *flags)
    network.name(NAME, B)
    puppet.do("load")


def test_a_daemon_that_comes_back_and_refuses_the_token_says_so(network, pod, holder, folder):
    daemon = pod(A, "--config", write_config(folder / "old", {"red": {"role": "user"}}))
    network.name(NAME, A)
    puppet = holder(GPUPOOL_TOKEN=token_of("red"), GPUPOOL_TIMEOUT="1h")
    daemon.kill()
    pod(A, "--config", write_config(folder / "new", {"blue": {"role": "user"}}))
    puppet.fails("UNAUTHENTICATED", "", "load")


def test_a_job_that_starts_between_two_addresses_draws_on_its_reservation(network, pod, pool):
    daemon = pod(A)
    network.name(NAME, A)
    run = [CLI, "run", "--reserve", str(2 * MIB), "--remote", "--"]
    job = Puppet(
        [*network.prefix, "sh", "-c", 'exec "$@" 2>/dev/null', "-", *run],
        GPUPOOL_SERVERS=ENTRY,
        GPUPOOL_TIMEOUT="1m",
    )
    with job:
        job.do("connect")
        (reservation,) = daemon.api.leases()
        daemon.kill()
        network.name(NAME)
        waiting = pool.submit(job.do, "lease")
        daemon = pod(B)
        assert not waiting.done()
        network.name(NAME, B)
        waiting.result()
        assert {each.parent_lease_id for each in daemon.api.leases()} == {0, reservation.id}
    assert not daemon.api.leases()


@pytest.mark.parametrize("servers", [ENTRY, at(B)])
def test_a_jobs_doctor_uses_its_reservation_at_the_new_address(network, pod, servers):
    daemon = pod(A)
    reservation = daemon.api.lease(reserve_bytes=64 * MIB)
    job = {
        "GPUPOOL_SERVERS": servers,
        "GPUPOOL_LEASES": f"{reservation}@{at(A)}",
        "GPUPOOL_VAULTS": f"{daemon.api.ListDevices().instance_id}@{at(A)}",
    }
    daemon.kill()
    pod(B)
    network.name(NAME, B)
    assert "new memory is zero" in check(*network.prefix, CLI, "doctor", **job)
