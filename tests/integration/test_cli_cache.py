"""gpupool cache, and what the other commands and the metrics make of the cache."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.namespaces import present, put_entries, use_cache
from support.paths import CLI, MIB
from support.processes import check, pause, run, wait_until
from support.trust import as_tenant, token_of, write_config

HOST = ("--backend=host", "--host-memory=64MiB")


def servers(*addresses):
    return [f"--server={address}" for address in addresses]


def listed(*flags, **settings):
    items = json.loads(check(CLI, "cache", "--json", *flags, **settings))["namespaces"]
    return [tuple(item.values()) for item in items]


@pytest.fixture
def tenants(launch, folder):
    sections = {"root": {"role": "admin"}, "vision": {}, "speech": {}, "eye": {"role": "observer"}}
    config = write_config(folder / "ini", sections)
    daemon = launch(*HOST, "--config", config, "--metrics=127.0.0.1:0")
    put_entries(as_tenant(daemon, "vision"), "model", 2)
    put_entries(as_tenant(daemon, "speech"), "model", 3)
    return daemon


@pytest.fixture
def full(start):
    """A daemon of 64 MiB, all of which its cache has."""
    daemon = start(64 * MIB)
    put_entries(daemon.api, "model", 80)
    stats = daemon.api.stats()
    assert stats.cache_reserved_bytes == 64 * MIB and stats.cache_evictions
    return daemon


# ---- Listing and clearing ----


def test_a_namespace_is_summed_over_devices_and_servers(fake, host):
    assert (host.cli("cache").stdout, host.cli("cache").stderr) == ("", "no namespaces\n")
    gpus = fake("t4,t4")
    put_entries(gpus.api, "llama-70b", 40, 1024)
    put_entries(host.api, "llama-70b", 2, 1024)
    put_entries(host.api, "llama-8b", 1, 5)
    both = servers(gpus.address, host.address)
    assert listed(*both) == [
        ("llama-8b", "default", 1, 5, 1),
        ("llama-70b", "default", 42, 42 * 1024, 3),
    ]
    assert check(CLI, "cache", *both).splitlines() == [
        "ENTRIES  SIZE   DEVICES  TENANT   NAMESPACE",
        "1        5B     1        default  llama-8b",
        "42       42KiB  3        default  llama-70b",
    ]
    (one,) = gpus.json("cache", "--device=1")["namespaces"]
    assert one["entry_count"] == gpus.api.stats("1").cache_entries < 40


def test_a_daemon_with_two_addresses_counts_once(launch):
    daemon = launch(*HOST, "--listen=127.0.0.1:0")
    put_entries(daemon.api, "model", 2, 1)
    assert listed(*servers(daemon.address, daemon.tcp_address)) == [("model", "default", 2, 2, 1)]


def test_a_clear_empties_one_namespace_on_every_server(launch):
    first, second = launch(*HOST), launch(*HOST)
    keys = put_entries(first.api, "old", 2)
    put_entries(second.api, "old", 1)
    put_entries(second.api, "new", 1, 1)
    both = servers(first.address, second.address)
    assert check(CLI, "cache", "clear", "old", *both).splitlines() == [
        f"2 entries (2MiB) cleared from {first.address}",
        f"1 entry (1MiB) cleared from {second.address}",
    ]
    assert present(first.api, "old", keys) == present(second.api, "old", keys) == 0
    assert listed(*both) == [("new", "default", 1, 1, 1)]
    (again,) = first.json("cache", "clear", "old")["servers"]
    assert (again["entry_count"], again["size_bytes"]) == (0, 0)


def test_a_clear_fails_unless_every_server_confirms_but_tries_them_all(launch, folder):
    hung, working, absent = launch(*HOST), launch(*HOST), f"unix:{folder}/absent"
    keys = put_entries(working.api, "model", 2)
    pause(hung.process)
    words = ("cache", "clear", "model", "--timeout=2s", "--json")
    result = run(CLI, *words, *servers(absent, hung.address, working.address))
    report = json.loads(result.stdout)
    assert result.returncode == 1 and "not every server confirmed" in result.stderr
    assert [error["server"] for error in report["errors"]] == [absent, hung.address]
    assert absent in result.stderr and hung.address in result.stderr
    assert [item["server"] for item in report["servers"]] == [working.address]
    assert present(working.api, "model", keys) == 0
    assert run(CLI, *words, *servers(absent)).returncode == 3


def test_a_list_shows_the_servers_that_answer_and_fails(host, folder):
    put_entries(host.api, "model", 1)
    result = run(CLI, "cache", *servers(f"unix:{folder}/absent", host.address))
    assert result.returncode == 1 and "model" in result.stdout and "absent" in result.stderr


def test_a_server_from_before_the_cache_has_nothing_to_list_or_clear(host, folder):
    class WithoutCache(grpc.GenericRpcHandler):
        def service(self, details):
            call = host.api.channel.unary_unary(details.method.replace("CacheService", "Future"))

            def forward(request, context):
                try:
                    return call(request, timeout=60)
                except grpc.RpcError as error:
                    context.set_trailing_metadata(error.trailing_metadata())
                    context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(forward)

    put_entries(host.api, "model", 1)
    older, address = grpc.server(ThreadPoolExecutor(2), [WithoutCache()]), f"unix:{folder}/older"
    older.add_insecure_port(address)
    older.start()
    try:
        assert listed(*servers(address)) == []
        assert check(CLI, "cache", "clear", "model", *servers(address)).startswith("0 entries")
    finally:
        older.stop(None)


def test_another_grpc_service_confirms_nothing(folder):
    other, address = grpc.server(ThreadPoolExecutor(1)), f"unix:{folder}/other"
    other.add_insecure_port(address)
    other.start()
    result = run(CLI, "cache", "clear", "model", *servers(address))
    other.stop(None)
    assert result.returncode == 3 and "some other gRPC service" in result.stderr


def test_only_an_admin_lists_and_clears_for_other_tenants(tenants):
    def cache(tenant, *words):
        return tenants.cli("cache", *words, GPUPOOL_TOKEN=token_of(tenant))

    def seen_by(tenant):
        return [row.split()[3] for row in cache(tenant).stdout.splitlines()[1:]]

    assert (seen_by("root"), seen_by("vision")) == (["speech", "vision"], ["vision"])
    assert cache("eye").returncode == cache("eye", "clear", "model").returncode == 1
    assert "only an admin" in cache("vision", "clear", "model", "--tenant=speech").stderr
    assert "no tenant" in cache("root", "clear", "model", "--tenant=nobody").stderr
    assert cache("root", "clear", "model").stdout.startswith("0 entries")
    assert cache("root", "clear", "model", "--tenant=speech").stdout.startswith("3 entries")
    assert seen_by("root") == ["vision"]
    assert cache("vision", "clear", "model").stdout.startswith("2 entries")


@pytest.mark.parametrize("name", ["a\x1b[2J\nb\u202e", '%s"\\ 模型', "-n", "clear", "é" * 256])
def test_a_namespace_stays_text(host, name):
    put_entries(host.api, name, 1, 1)
    assert [item["name"] for item in host.json("cache")["namespaces"]] == [name]
    _, row = host.cli("cache").stdout.splitlines()
    assert row.isprintable() and row.endswith(name) == name.isprintable()
    assert host.cli("cache", "clear", "--", name).stdout.startswith("1 entry")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model"], 'unexpected argument "model"'),
        (["clear"], "needs one NAME"),
        (["clear", ""], "needs one NAME"),
        (["clear", "a", "b"], "needs one NAME"),
        (["clear", "n" * 513], "up to 512 bytes"),
        (["clear", "a", "--device=0"], "does not take --device"),
        (["--tenant=vision"], "only cache clear takes --tenant"),
    ],
)
def test_wrong_usage(folder, words, message):
    result = run(CLI, "cache", *words, *servers(f"unix:{folder}/absent"))
    assert result.returncode == 2 and message in result.stderr


# ---- Counters ----


def test_top_stats_and_the_metrics_count_the_same(launch):
    daemon = launch(*HOST, "--metrics=127.0.0.1:0", "--cache-memory=32MiB")
    assert "cache " not in daemon.cli("top").stdout
    use_cache(daemon.api)
    top = daemon.cli("top").stdout
    assert "  cache 3MiB, entries 3, evictions 0\n" in top
    assert "  cache hits 2, misses 1, lookups 4 (75% found)\n" in top
    assert re.search(r"^cache_bytes +3MiB ", daemon.cli("stats", "--device=0").stdout, re.M)

    put_entries(daemon.api, "other", 40)
    (stats,), metrics = daemon.json("stats")["devices"], daemon.metrics()
    entries = stats["cache_entries"]
    gauges = {"bytes": entries * MIB, "entries": entries}
    gauges |= {"reserved_bytes": 32 * MIB, "limit_bytes": 32 * MIB}
    totals = {"hits": 2, "misses": 1, "lookup_hits": 3, "lookup_misses": 1}
    totals |= {"puts": 43, "failed_puts": 0, "evictions": 43 - entries}
    for suffix, values in ("", gauges), ("_total", totals):
        for name, value in values.items():
            assert stats[f"cache_{name}"] == metrics[f"gpupool_cache_{name}{suffix}", None] == value
    assert f"entries {entries}, evictions {43 - entries}\n" in daemon.cli("top").stdout


def test_each_tenants_share_shows(tenants):
    def output(*words):
        return tenants.cli(*words, GPUPOOL_TOKEN=token_of("root")).stdout

    (device,) = json.loads(output("stats", "--json"))["devices"]
    shares = {each["tenant"]: each["cache_bytes"] for each in device["tenants"]}
    for tenant, size in ("vision", 2), ("speech", 3):
        assert shares[tenant] == size * MIB
        assert re.search(rf" {size}MiB +{tenant}$", output("stats"), re.M)
        assert re.search(rf"tenant {tenant}, .*, cache {size}MiB$", output("top"), re.M)
        sample = rf'^gpupool_tenant_cache_bytes{{.*tenant="{tenant}"}} {size * MIB}$'
        assert re.search(sample, tenants.http("/metrics"), re.M)


# ---- A full cache is no shortage ----


def test_a_full_cache_counts_as_room(full, tmp_path):
    (device,) = full.json("devices")["devices"]
    room = ("available", "largest_block", "reservable", "allowance", "cached")
    assert {device[f"{name}_bytes"] for name in room} == {64 * MIB}
    assert full.json("stats", "--view=extended")["devices"][0]["MemoryFragmentation"] == 0
    assert full.json("fit", "64MiB")["devices"][0]["room_bytes"] == 64 * MIB
    top = full.cli("top").stdout
    assert "active 0B" in top and "cached 64MiB" in top and "blocks 0, refused 0" in top
    assert "The cache fills 64MiB of the free extents" in full.cli("map").stdout
    full.cli("map", "--html", tmp_path / "map.html")
    assert f"cache:{64 * MIB}," in (tmp_path / "map.html").read_text()
    assert full.json("events")["events"] == []


def test_a_full_cache_does_not_hold_a_drain_up(full):
    result = full.cli("drain", "--wait=30s")
    assert (result.returncode, result.stderr) == (0, "")
    assert full.process.wait(timeout=60) == 0


def test_the_doctor_tries_everything_beside_a_full_cache(launch):
    daemon = launch(*HOST)
    put_entries(daemon.api, "model", 80)
    report = daemon.cli("doctor", CUDA_VISIBLE_DEVICES="").stdout
    assert "64MiB of 64MiB available" in report and report.endswith("0 warnings, 0 failed\n")


def test_a_trim_spares_the_cache_and_a_clear_is_no_eviction(full):
    before = full.api.stats()
    assert full.json("trim")["devices"][0]["released_bytes"] == 0
    assert full.json("cache", "clear", "model")["servers"][0]["size_bytes"] == before.cache_bytes
    wait_until(lambda: full.api.stats().cache_reserved_bytes == 0, "the memory to leave the cache")
    assert full.api.stats().cache_evictions == before.cache_evictions
