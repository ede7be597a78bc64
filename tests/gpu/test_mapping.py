"""Mapping, sealing and wrapping through the library, on each backend."""

import signal
import subprocess

import pytest

from support.paths import GIB, MIB
from support.processes import fake_driver, pause, run_scenario, tool, wait_until
from support.wire import out_of_memory, span


class Killed(Exception):
    pass


@pytest.mark.parametrize(
    "name",
    [
        "mapped_memory_is_the_servers_memory",
        "a_name_keeps_sealed_memory_between_leases",
        "wrapped_memory_stays_its_owners",
    ],
)
def test_scenario(start, cuda_settings, name):
    run_scenario(name, start(None), **cuda_settings)


def test_what_cannot_be_mapped_is_not_kept(host):
    run_scenario("what_cannot_be_mapped_is_not_kept", host)


def test_a_forked_child_keeps_its_mapping_counted(host):
    run_scenario("a_forked_child_keeps_its_mapping_counted", host)


def test_a_paused_mapper_keeps_its_memory_until_it_is_killed(start, cuda_settings):
    daemon = start(2 * GIB)
    api = daemon.api

    def lose_the_lease(mapper, _):
        pause(mapper)
        wait_until(lambda: api.stats().orphaned_bytes == 16 * MIB, "the orphan")
        (orphan,) = api.allocations()
        assert (orphan.orphaned, orphan.label, orphan.lease_ids) == (True, "weights", [])
        assert orphan.mappings[0].labels["job"] == "paused"
        assert (api.stats().active_bytes, api.stats().num_frees) == (16 * MIB, 0)

        lease = api.lease()
        with pytest.raises(Exception, match="no allocation"):
            api.Hold(lease_id=lease, allocation_ids=[orphan.id])
        # The mapper's context has used the headroom on a real GPU, so the figure is asked for.
        rest = api.allocate(lease, api.stats().largest_block_bytes)
        assert rest.size_bytes <= 2 * GIB - 16 * MIB
        api.Fill(range=span(rest, 0, 64 * MIB), value=1)
        with out_of_memory():
            api.allocate(lease, 16 * MIB, mappable=True)
        api.ReleaseLease(lease_id=lease)
        mapper.send_signal(signal.SIGCONT)

    def finish(*_):
        assert api.stats().orphaned_bytes == 16 * MIB
        raise Killed

    actions = {"lose_the_lease": lose_the_lease, "finish": finish}
    settings = {"GPUPOOL_TTL": "1s", "GPUPOOL_LABELS": "job=paused", **cuda_settings}
    with pytest.raises(Killed):
        run_scenario("a_mapping_outlives_its_lease", daemon, actions, **settings)
    wait_until(lambda: api.stats().active_bytes == 0, "the orphan's end")
    api.TrimPool()
    stats = api.stats()
    assert (stats.orphaned_bytes, stats.reserved_bytes, stats.num_frees) == (0, 0, 2)


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_mapping_survives_the_daemon(start, cuda_settings, end):
    daemon = start(None)
    actions = {
        "lose_the_lease": lambda *_: (getattr(daemon, end)(), daemon.start()),
        "finish": lambda *_: None,
    }
    run_scenario("a_mapping_outlives_its_lease", daemon, actions, GPUPOOL_TTL="1s", **cuda_settings)


def test_mapping_from_other_namespaces_under_another_path(start, cuda_settings, folder):
    daemon = start(None)
    unshare = [tool("unshare"), "--map-root-user", "--pid", "--net", "--mount", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("namespaces are not allowed here")
    (inside := folder / "inside").mkdir()
    script = f'mount --bind {daemon.folder} {inside} && mount -t tmpfs none {daemon.folder} && "$@"'
    run_scenario(
        "mapped_memory_is_the_servers_memory",
        daemon,
        prefix=[*unshare, "--mount-proc", "sh", "-c", script, "sh"],
        GPUPOOL_SERVERS=f"unix:{inside}/sock",
        **cuda_settings,
    )


def test_mapping_over_loopback(launch):
    daemon = launch("--backend", "host", "--listen", "127.0.0.1:0")
    run_scenario("mapped_memory_is_the_servers_memory", daemon, GPUPOOL_SERVERS=daemon.tcp_address)


@pytest.mark.parametrize(
    ("visible", "name"),
    [("2,1,0", "mapped_memory_is_the_servers_memory"), ("1,2", "a_hidden_gpu_cannot_be_mapped")],
)
def test_the_gpu_is_found_by_its_uuid(fake, visible, name):
    settings = fake_driver("t4,t4,t4", CUDA_VISIBLE_DEVICES=visible)
    run_scenario(name, fake("t4,t4,t4"), **settings)
