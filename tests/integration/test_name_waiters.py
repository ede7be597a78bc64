"""Calls of OpenName that wait: how soon they are answered, and whom they may keep waiting."""

import pytest

from support.paths import GIB
from support.processes import wait_until
from support.trust import as_tenant, write_config
from support.wire import METHODS, message, path_of, refused

WAIT, CREATE = 2, 3


@pytest.mark.parametrize("nanos", [1, 1_000_000])
def test_a_wait_of_a_millisecond_or_less_does_not_last_until_a_tick(host, nanos):
    api = host.api
    writer, rival = api.lease(), api.lease()
    assert api.OpenName(lease_id=writer, name="model", mode=CREATE).writer
    request = {"lease_id": rival, "name": "model", "mode": CREATE}
    fifty_ticks = api.start("OpenName", request | {"max_wait": {"seconds": 5}})
    for _ in range(100):
        with refused("NOT_FOUND", "is writing it"):
            api.OpenName(max_wait={"nanos": nanos}, **request)
    assert fifty_ticks.cancel(), "it ended first"


def await_arrival_of_earlier_calls(api, lease):
    with refused("NOT_FOUND"):
        api.OpenName(lease_id=lease, name="absent", mode=WAIT, max_wait={"nanos": 10**7})


def test_a_crowd_of_waiters_keeps_no_other_tenant_waiting(launch, folder):
    config = write_config(folder / "gpupoold.ini", {"crowd": {}, "other": {}})
    daemon = launch("--config", config, "--backend", "host", "--host-memory", GIB)
    crowd, sealer, other = (as_tenant(daemon, name) for name in ("crowd", "crowd", "other"))
    writer, reader = sealer.lease(), crowd.lease()
    sealer.OpenName(lease_id=writer, name="big", mode=CREATE)
    specs = [{"size_bytes": 1, "label": "x" * 200}] * 4096
    ids = sealer.Allocate(lease_id=writer, specs=specs, brief=True).allocation_ids
    # The replies stay packed, which spares this process the work.
    open_name = crowd.channel.unary_unary(path_of(METHODS["OpenName"]))
    request = message("OpenNameRequest")(lease_id=reader, name="big", mode=WAIT).SerializeToString()
    waiters = [open_name.future(request) for _ in range(1000)]
    await_arrival_of_earlier_calls(crowd, reader)

    small_writer, small_reader = other.lease(), other.lease()
    other.OpenName(lease_id=small_writer, name="small", mode=CREATE)
    waiter = other.start("OpenName", {"lease_id": small_reader, "name": "small", "mode": WAIT})
    await_arrival_of_earlier_calls(other, small_reader)

    seal = sealer.start("SealName", {"lease_id": writer, "name": "big", "allocation_ids": ids})
    wait_until(lambda: any(call.done() for call in waiters), "the first of the crowd's answers")
    other.SealName(lease_id=small_writer, name="small", metadata=b"ours")
    assert waiter.result().metadata == b"ours"
    assert other.RenewLeases(lease_ids=[small_reader]).lost_lease_ids == []
    assert other.OpenName(lease_id=small_reader, name="small").metadata == b"ours"
    assert not seal.done(), "the crowd was served first"
    for call in waiters:
        call.cancel()
    seal.result()


def test_a_name_without_linger_reaches_all_who_waited_for_it(host):
    api = host.api
    writer = api.lease()
    api.OpenName(lease_id=writer, name="brief", mode=CREATE)
    block = api.allocate(writer, 1)
    readers = [api.lease() for _ in range(200)]
    calls = [api.start("OpenName", {"lease_id": x, "name": "brief", "mode": WAIT}) for x in readers]
    await_arrival_of_earlier_calls(api, writer)
    api.SealName(lease_id=writer, name="brief", allocation_ids=[block.id], linger={})
    assert api.ListNames().names[0].holder_count == 1 + len(readers)
    assert {call.result().allocations[0].id for call in calls} == {block.id}
