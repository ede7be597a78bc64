"""A free is never lost, and never undoes a later hold."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpupool
from support.clients import connect
from support.processes import wait_until
from support.trust import as_tenant, reload, token_of, write_config


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
def test_threads_hold_and_free_one_allocation_on_one_lease(host, device, lease, by_name, mapped):
    owner = device.lease()
    name = owner.open_name("n", "create")
    name.seal([block := owner.alloc(1, mappable=True)])

    def churn(_):
        for _ in range(100):
            if by_name:
                (held,) = lease.open_name("n", mapped=mapped).buffers
            else:
                held = lease.hold(block.allocation_id, mapped=mapped)
            with held:
                assert held.read() == b"\0"

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert host.api.allocations(lease_id=lease.id) == []


@pytest.mark.transports("ring", "grpc")
def test_a_refused_free_is_repeated_and_a_new_hold_comes_after_it(launch, folder):
    config = write_config(folder / "config", {"ann": {}})
    daemon = launch("--backend=host", "--config", config)
    api = as_tenant(daemon, "ann")
    ids = [api.allocate(api.lease(), 1).id for _ in range(2)]
    with connect(daemon, token=token_of("ann"), timeout=60) as client:
        lease = client.device().lease(ttl=600)
        held = [lease.hold(id_) for id_ in ids]
        write_config(config, {"ann": {"role": "observer"}})
        reload(daemon)
        for block in held:
            with contextlib.suppress(gpupool.Error):
                block.close()
        write_config(config, {"ann": {}})
        reload(daemon)
        with lease.hold(ids[0]) as again:
            wait_until(lambda: [a.id for a in api.allocations(lease_id=lease.id)] == ids[:1])
            assert again.read() == b"\0"
