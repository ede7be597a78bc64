"""Lease renewals a second from one client over loopback TCP, beside etcd's."""

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import Int64Value

from bench.harness import peers
from bench.harness.leases import check_renewed, renewer
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage

# As many as the library puts in one call.
LEASES = 4096
TTL_SECONDS = 3600
# For each number of leases in a call, how many calls make a round.
CALLS = {LEASES: 100, 64: 1000, 1: 1000}
PIPELINED = 4 * LEASES


def first_field(number):
    """etcd's requests need one field: the TTL for a grant, and the id for a renewal."""
    return Int64Value(value=number).SerializeToString()


def fields_of(reply):
    return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(reply))}


def etcd_renewer(stage, address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        grant = channel.unary_unary("/etcdserverpb.Lease/LeaseGrant")
        grants = [
            grant.future(first_field(TTL_SECONDS), timeout=120, wait_for_ready=True)
            for _ in range(LEASES)
        ]
        requests = [first_field(fields_of(reply.result())[2]) for reply in grants]
    return stage.caller(address, "/etcdserverpb.Lease/LeaseKeepAlive", requests)


def rate(worker, verb, count, leases_each=1):
    return lambda: count * leases_each * 1e9 / sum(worker.ask(verb, count))


with Results(__file__) as results, Stage() as stage:
    daemon = stage.host_daemon("1GiB")
    ids = [daemon.api.lease(TTL_SECONDS) for _ in range(LEASES)]
    workers = {each: renewer(stage, daemon, ids, each) for each in CALLS}
    measures = {each: rate(workers[each], "call", CALLS[each], each) for each in CALLS}
    with results.optional("Renewals beside etcd"):
        name, address = stage.enter_context(peers.etcd())
        theirs = etcd_renewer(stage, address)
        measures["etcd"] = rate(theirs, "pipeline", PIPELINED)
    got = interleave(measures, rounds=9)

    for each, worker in workers.items():
        check_renewed(worker)
        title = f"Lease renewals, {each:,} in each call"
        if "etcd" not in got:
            results.amount(title, "a second", got[each])
            continue
        assert fields_of(bytes(theirs.ask("last_reply")))[3] == TTL_SECONDS
        target = (">=", 10) if each == LEASES else None
        results.compare(title, "a second", got[each], f"{name}, pipelined", got["etcd"], target)
