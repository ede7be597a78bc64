"""Asynchronous copies, and frees that ride on the next call."""

from support.paths import GIB
from support.processes import run_scenario, wait_until
from support.wire import out_of_memory


def test_scattered_pieces_cross_servers_in_order(daemon, host):
    servers = f"{daemon.address},{host.address}"
    run_scenario("scattered_pieces_cross_servers_in_order", daemon, GPUPOOL_SERVERS=servers)


def test_transfers_fail_and_are_cancelled_one_by_one(host):
    run_scenario("transfers_fail_and_are_cancelled_one_by_one", host, GPUPOOL_TIMEOUT="60s")


def test_a_free_comes_before_the_next_call_or_soon_by_itself(host):
    actions = {"await_empty": lambda *_: wait_until(lambda: host.api.stats().num_frees == 1300)}
    run_scenario("a_free_comes_before_the_next_call_or_soon_by_itself", host, actions)


def test_frees_that_ride_on_an_allocation_count_even_if_it_is_refused(host):
    api = host.api
    block = api.allocate(lease := api.lease(), GIB)
    for size, count in ((GIB, 1), (2 * GIB, 0)):
        fields = {"lease_id": lease, "specs": [{"size_bytes": size}]}
        if count:
            (block,) = api.Allocate(free_allocation_ids=[block.id], **fields).allocations
        else:
            with out_of_memory():
                api.Allocate(free_allocation_ids=[block.id], **fields)
        assert len(api.allocations()) == count
