"""The cache's namespaces, over all of a client's servers."""

import dataclasses
from collections.abc import Iterator

from gpupool import _abi
from gpupool._calls import list_records
from gpupool._records import NamespaceInfo, ServerInfo
from gpupool._resource import Resource


def _working_devices(client: Resource) -> Iterator[int]:
    # A daemon is listed once for each address that the client has for it.
    servers = {}
    for server in list_records(ServerInfo, _abi.gpupool_list_servers, client):
        if server.error:
            raise server.error
        servers[server.instance_id] = server
    for server in servers.values():
        yield from (
            each.device for each in server.devices if not each.properties.unavailable_reason
        )


def sum_namespaces(client: Resource) -> list[NamespaceInfo]:
    sums: dict[tuple[str, str], NamespaceInfo] = {}
    for device in _working_devices(client):
        for share in list_records(NamespaceInfo, _abi.gpupool_list_namespaces, client, device):
            key = share.name, share.tenant
            earlier = sums.get(key, NamespaceInfo(*key, entry_count=0, size_bytes=0))
            sums[key] = dataclasses.replace(
                earlier,
                entry_count=earlier.entry_count + share.entry_count,
                size_bytes=earlier.size_bytes + share.size_bytes,
            )
    return [sums[key] for key in sorted(sums)]
