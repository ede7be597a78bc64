"""What `gpupool run`, or a scheduler with a lease's token, reserved for this process."""

import collections
import os
from collections.abc import Iterator

import gpupool

Reservation = tuple[gpupool.DeviceProperties, int]

# A daemon that takes longer to answer is looked for among all of the job's servers.
_GLANCE_SECONDS = 1


def _ids_by_address(variable: str) -> dict[str, set[int]]:
    ids = collections.defaultdict(set)
    for entry in filter(str.strip, os.environ.get(variable, "").split(",")):
        number, _, address = (part.strip() for part in entry.partition("@"))
        if not (number.isascii() and number.isdigit() and address):
            raise gpupool.InvalidArgumentError(f"{variable}: {entry!r} is not ID@ADDRESS")
        ids[address].add(int(number))
    return ids


def _may_have_moved(address: str, instance_ids: set[int]) -> bool:
    if not instance_ids or not os.environ.get("GPUPOOL_SERVERS"):
        return False
    with gpupool.connect(address, timeout=_GLANCE_SECONDS) as client:
        return not any(found.instance_id in instance_ids for found in _answering(client.servers()))


def _answering(servers: list[gpupool.ServerInfo]) -> list[gpupool.ServerInfo]:
    return [found for found in servers if not found.error]


def _reservations_at(address: str, ids: set[int], instance_ids: set[int]) -> Iterator[Reservation]:
    missing = set(ids)
    is_search = _may_have_moved(address, instance_ids)
    with gpupool.connect(None if is_search else address) as client:
        servers = client.servers()
        daemons = [
            found
            for found in _answering(servers)
            if not is_search or found.instance_id in instance_ids
        ]
        for found in servers:
            if found.error and not daemons:
                raise found.error
        for info in (info for found in daemons for info in found.devices):
            for lease in gpupool.Device(client, info.device).leases():
                if lease.id in missing:
                    missing.remove(lease.id)
                    yield info.properties, lease.reserve_bytes
    if missing:
        raise gpupool.LeaseLostError(f"GPUPOOL_LEASES: lease {min(missing)} on {address} has ended")


def _reservations_of_token() -> Iterator[Reservation]:
    has_token = os.environ.get("GPUPOOL_TOKEN") or os.environ.get("GPUPOOL_TOKEN_FILE")
    if not has_token or not os.environ.get("GPUPOOL_SERVERS", "").strip().startswith("unix:"):
        return
    with gpupool.connect() as client:
        server = client.servers()[0]
        if server.error:
            raise server.error
        for info in server.devices if server.is_guest else ():
            for lease in gpupool.Device(client, info.device).leases():
                if lease.has_token:
                    yield info.properties, lease.reserve_bytes


def reservations() -> Iterator[Reservation]:
    """The device and the reserved bytes of each lease in GPUPOOL_LEASES, wherever its daemon is.
    Without any, those of the leases whose guest this process is."""
    instances = _ids_by_address("GPUPOOL_VAULTS")
    parents = _ids_by_address("GPUPOOL_LEASES")
    if not parents:
        yield from _reservations_of_token()
    for address, ids in parents.items():
        yield from _reservations_at(address, ids, instances.get(address, set()))
