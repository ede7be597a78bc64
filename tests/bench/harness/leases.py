"""Renewals. The library makes them only in the background, so the bare gRPC client makes them."""

from support.wire import message


def renewer(stage, daemon, lease_ids, per_call):
    requests = [
        message("RenewLeasesRequest")(lease_ids=lease_ids[at : at + per_call]).SerializeToString()
        for at in range(0, len(lease_ids), per_call)
    ]
    return stage.caller(daemon.tcp_address, "/gpupool.v1.LeaseService/RenewLeases", requests)


def check_renewed(worker):
    reply = message("RenewLeasesResponse").FromString(bytes(worker.ask("last_reply")))
    assert reply.instance_id and not reply.lost_lease_ids, reply
