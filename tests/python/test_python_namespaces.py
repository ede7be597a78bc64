"""Listing and clearing the cache's namespaces."""

import pytest

import gpupool
from support.clients import connect
from support.namespaces import present, put_entries
from support.trust import as_tenant, token_of, write_config

HOST = ("--backend=host", "--host-memory=64MiB")


def test_namespaces_are_summed_and_cleared_on_all_servers(fake, launch):
    gpus, host = fake("t4,t4"), launch(*HOST, "--listen=127.0.0.1:0")
    put_entries(gpus.api, "模型", 20, 10)
    put_entries(host.api, "模型", 2, 10)
    put_entries(host.api, "a", 1, 5)
    with gpupool.connect([gpus.address, host.address, host.tcp_address]) as client:
        kept = gpupool.NamespaceInfo("a", "default", entry_count=1, size_bytes=5)
        assert client.caches() == [kept, gpupool.NamespaceInfo("模型", "default", 22, 220)]
        cleared = client.clear_cache("模型")
        assert cleared[0] == gpupool.ClearInfo(gpus.address, None, 20, 200)
        assert sum(each.entry_count for each in cleared) == 22
        assert client.caches() == [kept]


def test_a_list_has_every_page(host, client):
    names = [f"{number:04}" for number in range(1100)]
    for name in names:
        put_entries(host.api, name, 1, 1)
    assert host.api.ListNamespaces().next_page_token
    assert [each.name for each in client.caches()] == names


def test_the_error_names_each_server_that_did_not_confirm(host, folder):
    keys = put_entries(host.api, "model", 2, 1)
    first, last = f"unix:{folder}/first", f"unix:{folder}/last"
    with gpupool.connect([first, host.address, last]) as client:
        with pytest.raises(gpupool.UnavailableError, match=first):
            client.caches()
        with pytest.raises(gpupool.UnavailableError) as caught:
            client.clear_cache("model")
    assert f"2 of 3 servers did not confirm the clear ({first}, {last})" in str(caught.value)
    assert present(host.api, "model", keys) == 0


def test_an_admin_clears_another_tenants_namespace(launch, folder):
    config = write_config(folder / "ini", {"root": {"role": "admin"}, "vision": {}})
    daemon = launch(*HOST, "--config", config)
    put_entries(as_tenant(daemon, "vision"), "model", 2, 7)
    with connect(daemon, token=token_of("vision")) as user:
        assert [each.cache_bytes for each in user.servers()[0].devices[0].tenants] == [14]
        with pytest.raises(gpupool.PermissionDeniedError):
            user.clear_cache("model", "root")
    with connect(daemon, token=token_of("root")) as admin:
        assert admin.caches() == [gpupool.NamespaceInfo("model", "vision", 2, 14)]
        admin.clear_cache("model", tenant="vision")
        assert admin.caches() == []


@pytest.mark.parametrize("name", ["", "n" * 513])
def test_a_bad_namespace_is_refused_without_a_call(folder, name):
    with (
        gpupool.connect(f"unix:{folder}/absent") as client,
        pytest.raises(gpupool.InvalidArgumentError, match="from 1 to 512"),
    ):
        client.clear_cache(name)
