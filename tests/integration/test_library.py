"""libgpupool and the clika_rt table, through the C programs of tests/programs and examples."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from support.paths import BUILD, GIB, ROOT
from support.processes import environment, pause, run, run_scenario, wait_until
from support.proxy import Proxy


@pytest.mark.parametrize(
    "name",
    [
        "copies_of_any_size_through_interior_pointers",
        "bad_input_is_refused_and_counts_nothing",
        "batches_are_all_or_none",
        "more_blocks_than_a_process_may_have_mappings",
        "structs_may_be_older_or_newer",
        "threads_share_a_client",
        "table_strings_and_bad_handles",
        "blocks_are_tracked_by_any_address_inside",
        "any_thread_may_count",
        "exit_handlers_still_have_their_memory",
    ],
)
def test_scenario(daemon, name):
    run_scenario(name, daemon)
    assert daemon.api.leases() == []


@pytest.mark.transports("socket", "tls", "grpc")
@pytest.mark.parametrize(
    "name",
    [
        "copies_of_any_size_through_interior_pointers",
        "bad_input_is_refused_and_counts_nothing",
        "batches_are_all_or_none",
        "exit_handlers_still_have_their_memory",
    ],
)
def test_scenario_on_the_other_transports(host, name):
    run_scenario(name, host)
    assert host.api.leases() == []


def test_heaps_and_views(fake):
    run_scenario("heaps_and_views_through_the_library", fake("t4"))


def test_a_slow_watcher(host):
    run_scenario("a_slow_watcher_gets_the_latest", host)


def test_past_the_4_gib_mark(start):
    run_scenario("past_the_4_gib_mark", start(6 * GIB))


def test_the_table_agrees_with_the_wire(daemon):
    def compare(_, printed):
        (device,) = daemon.api.ListDevices().devices
        assert len(printed) == 18 + 13
        for name, value in (line.split("=", 1) for line in printed):
            wire = getattr(device.stats if hasattr(device.stats, name) else device.properties, name)
            assert value == str(int(wire) if isinstance(wire, bool) else wire), name

    run_scenario("the_table_reports", daemon, {"compare": compare})
    assert daemon.api.stats().num_frees == 1, "the table releases its leases at exit"


@pytest.mark.large
def test_a_gibibyte_travels_through_two_daemons(start):
    first, second = start(None), start(None, "--listen", "127.0.0.1:0")
    servers = f"{first.address}, {second.tcp_address}"
    result = run(BUILD / "examples/two_servers", GPUPOOL_SERVERS=servers)
    assert result.returncode == 0, result.stderr
    assert "1 GiB came back unchanged" in result.stdout
    for daemon, address in ((first, first.address), (second, second.tcp_address)):
        assert f" at {address}\n" in result.stdout
        stats = daemon.api.stats()
        assert (stats.peak_active_bytes, stats.active_bytes) == (GIB, 0)


def outlast(api, seconds):
    witness = api.lease(seconds)
    wait_until(lambda: witness not in [lease.id for lease in api.leases()])


def test_leases_are_labelled_and_renewed(host):
    def check(process, _):
        outlast(host.api, 4)
        leases = host.api.leases()
        assert len(leases) == 201
        assert dict(next(lease for lease in leases if lease.ttl.seconds == 2).labels) == {
            "job": "mine",
            "team": "a=b",
            "host": "renamed",
            "pid": str(process.pid),
            "program": "scenarios",
        }

    run_scenario(
        "leases_are_renewed_in_the_background",
        host,
        {"outlast_two_ttls": check},
        GPUPOOL_LABELS=" job = theirs, team=a=b,",
    )
    assert host.api.leases() == []


def test_a_killed_clients_memory_comes_back(daemon):
    settings = environment(GPUPOOL_SERVERS=daemon.address, GPUPOOL_TTL="2s")
    with subprocess.Popen([BUILD / "examples/hold", "512"], env=settings) as client:
        try:
            wait_until(lambda: daemon.api.stats().active_bytes == GIB // 2)
        finally:
            client.kill()
    wait_until(lambda: daemon.api.stats().num_frees == 1)
    assert daemon.api.stats().largest_block_bytes == GIB


def test_a_paused_client_learns_that_its_lease_expired(host):
    def pause_client(process, _):
        pause(process)
        wait_until(lambda: host.api.leases() == [])
        process.send_signal(signal.SIGCONT)

    actions = {"pause_me_until_my_lease_ends": pause_client}
    run_scenario("a_paused_client_learns_that_its_lease_expired", host, actions, GPUPOOL_TTL="2s")


@pytest.mark.transports("ring", "socket")
def test_a_stopped_server(daemon):
    run_scenario(
        "a_stopped_server_gives_errors_and_leaks_nothing",
        daemon,
        {"expect_one_lease": lambda *_: wait_until(lambda: len(daemon.api.leases()) == 1)},
        GPUPOOL_TIMEOUT="1s",
        GPUPOOL_TTL="4s",
    )


def test_a_restarted_server(daemon):
    run_scenario("a_restart_loses_leases_and_new_ones_work_at_once", daemon, GPUPOOL_TTL="3s")


def test_a_late_server_keeps_its_ordinal(fake, host):
    late = fake("t4,t4")
    late.stop()
    servers = f"{late.address},{host.address}"
    run_scenario("a_late_server_keeps_its_ordinal", late, GPUPOOL_SERVERS=servers)


def test_the_table_outlives_a_lost_lease(daemon):
    def release_all(*_):
        for lease in daemon.api.leases():
            daemon.api.ReleaseLease(lease_id=lease.id)

    run_scenario("the_table_outlives_a_lost_lease", daemon, {"release_all_leases": release_all})


def test_connecting_may_take_longer_than_a_sixth_of_a_ttl(host):
    with Proxy(host, connect_seconds=0.5) as link:
        actions = {"outlast_the_ttl": lambda *_: outlast(host.api, 6)}
        settings = {"GPUPOOL_SERVERS": link.address, "GPUPOOL_TTL": "5s"}
        run_scenario("a_slow_link_keeps_its_leases", host, actions, **settings)


def test_an_outage_does_not_fill_the_device(host):
    with Proxy(host) as link:
        actions = {"cut": link.cut, "mend": link.mend}
        settings = {"GPUPOOL_SERVERS": link.address}
        run_scenario("failed_calls_are_tidied_one_by_one", host, actions, **settings)
    # The library repeats a call only where it cannot be sure that it never left.
    assert host.api.stats().num_allocs < 20


def test_a_replaced_device_is_appended(fake):
    daemon = fake("t4")

    def replace_gpu(*_):
        daemon.kill()
        daemon.settings["FAKE_CUDA_DEVICES"] = "a100"
        daemon.start()

    run_scenario("a_replaced_device_is_appended", daemon, {"replace_gpu": replace_gpu})


def test_the_librarys_threads_take_no_signals(launch):
    def look(process, _):
        threads = [
            t for t in Path(f"/proc/{process.pid}/task").iterdir() if t.name != str(process.pid)
        ]
        masks = [re.search(r"SigBlk:\s*(\w+)", (t / "status").read_text())[1] for t in threads]
        assert masks and all(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)

    daemon = launch("--backend=host", "--listen=127.0.0.1:0")
    for address in (daemon.address, daemon.tcp_address):
        actions = {"look_at_threads": look}
        run_scenario(
            "the_librarys_threads_take_no_signals", daemon, actions, GPUPOOL_SERVERS=address
        )


def test_a_forked_child(host):
    # In the child, what the parent's other threads held looks like a leak.
    run_scenario(
        "a_forked_child_fails_at_once_and_frees_nothing", host, ASAN_OPTIONS="detect_leaks=0"
    )


def test_every_scenario_is_run():
    sources = "".join(path.read_text() for path in (ROOT / "tests/programs").glob("*.c"))
    tests = "".join(path.read_text() for path in (ROOT / "tests").glob("*/test_*.py"))
    names = re.findall(r"^SCENARIO\((\w+)\)", sources, re.M)
    assert names and [name for name in names if f'"{name}"' not in tests] == []
