"""All that a vault holds of a host daemon, as a file. tests/project/stored has one for each version
of the journal. To make one, run: PYTHONPATH=tests python tests/support/vault_state.py FILE"""

import base64
import contextlib
import errno
import fcntl
import json
import os
import socket
import stat
import sys
import zlib
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from support import soak, syscalls
from support.cache import StockCache, value_of
from support.map_socket import F_ADD_SEALS, F_SEAL_SHRINK, count_as_mapped, memfd, redeem
from support.paths import MIB
from support.trust import as_tenant, sha256, token_of, write_config
from support.vault import DONE, PUT, Vault, Visitor

FLAGS = ("--backend=host", "--host-memory=256MiB")
CREATE = 3
CACHED = {b"short": value_of(b"short", 5), b"\0long": value_of(b"long", 9 * MIB)}
CLAIM = {"tenant": "team/1", "key": "claim", "reserve_bytes": 4 * MIB, "external": True}
CLAIM["token_sha256"] = bytes.fromhex(sha256(token_of("guest")))
REQUEST = {"request_id": "again", "specs": [{"size_bytes": 7}]}


def pieces_of(descriptor):
    """The parts of a sparse file that are there."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            assert error.errno == errno.ENXIO
            return
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        packed = zlib.compress(os.pread(descriptor, end - start, start), 9)
        yield start, base64.b64encode(packed).decode()


def dump(vault):
    """A mapping's connection has no size."""
    with Visitor(vault) as visitor:
        found = visitor.claim()
    items = []
    for key, (number, descriptor) in found.items():
        item = {"key": key, "number": number}
        if not stat.S_ISSOCK((file := os.fstat(descriptor)).st_mode):
            item |= {"size": file.st_size, "pieces": list(pieces_of(descriptor))}
        os.close(descriptor)
        items.append(item)
    return items


def load(vault, items, stack):
    """The mappings last as long as the stack."""
    with Visitor(vault) as visitor:
        assert visitor.claim() == {}
        for item in items:
            if "size" in item:
                descriptor = syscalls.memfd_create("stored", syscalls.MFD_ALLOW_SEALING)
                os.ftruncate(descriptor, item["size"])
                fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK)
                for start, text in item["pieces"]:
                    os.pwrite(descriptor, zlib.decompress(base64.b64decode(text)), start)
            else:
                near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                stack.enter_context(far)
                descriptor = near.detach()
            assert visitor.ask(PUT, item["key"], item["number"], descriptor) == (DONE, 0)
            os.close(descriptor)


def first_bytes(block):
    return b"%d" % block.id


def make_one_of_everything(daemon, stack):
    """Returns the lease that REQUEST was made on."""
    api = daemon.api
    plain = api.lease(3600, labels={"job": "é", "team": "a"}, limit_bytes=100 * MIB)
    parent, ended = (api.lease(3600, reserve_bytes=16 * MIB) for _ in range(2))
    child = api.lease(3600, parent_lease_id=parent)
    api.lease(3600, **CLAIM)
    blocks = [
        api.allocate(plain, 100, label="small", element_type="f16", element_size=2),
        api.allocate(plain, 9 * MIB, alignment=2 * MIB),
        api.allocate(child, 3 * MIB),
        api.allocate(parent, MIB, mappable=True),
        api.allocate(ended, 2 * MIB),
        api.Allocate(lease_id=plain, **REQUEST).allocations[0],
    ]
    with memfd(MIB) as own:
        ticket = api.CreateMapTicket(lease_id=plain, wrap={"size_bytes": MIB}).ticket
        link, reply, _ = redeem(daemon, ticket, [own])
    link.close()
    blocks += [block for block in api.allocations() if block.id == reply.allocation_id]
    for block in blocks:
        api.write(block, first_bytes(block)[: block.size_bytes])
    api.Hold(lease_id=child, allocation_ids=[blocks[0].id])
    stack.enter_context(count_as_mapped(daemon, api, blocks[3]))
    names = {
        "model": (parent, blocks[3], {"keep": True}),
        "old": (ended, blocks[4], {"evictable": True}),
    }
    for name, (lease, block, terms) in names.items():
        api.OpenName(lease_id=lease, name=name, mode=CREATE)
        api.SealName(lease_id=lease, name=name, allocation_ids=[block.id], metadata=b"m", **terms)
    api.OpenName(lease_id=plain, name="draft", mode=CREATE)
    api.ReleaseLease(lease_id=ended)
    assert all(StockCache(api).put(list(CACHED), list(CACHED.values())))
    api.TrimPool()
    return plain


def flags_with_tenants(folder):
    """The tenant `default` is an admin, as it is without a config."""
    return *FLAGS, "--config", write_config(folder / "ini", {"default": {"role": "admin"}})


def describe(api):
    """All that a daemon tells, but for what depends on the moment."""
    listed = api.ListDevices()
    counters = MessageToDict(listed.devices[0].stats)
    for field in (
        "sampledAt",
        "heaps",
        "largestBlockBytes",
        "largestMappableBytes",
        "reservableBytes",
    ):
        del counters[field]
    leases, names, allocations = api.leases(), api.ListNames().names, api.allocations()
    for item in (*leases, *names):
        item.ClearField("expires_in")
    for allocation in allocations:
        allocation.lease_ids.sort()
    lists = {"leases": leases, "names": names, "allocations": allocations}
    return {"instance_id": listed.instance_id, "counters": counters} | {
        name: [MessageToDict(item) for item in items] for name, items in lists.items()
    }


def record(path):
    with soak.scratch() as folder, contextlib.ExitStack() as stack:
        vault = Vault(folder).start()
        stack.callback(vault.stop)
        with soak.serving(*flags_with_tenants(folder), *vault.flags) as daemon:
            daemon.api = as_tenant(daemon, "default")
            lease = make_one_of_everything(daemon, stack)
            told = describe(daemon.api)
        state = {"told": told, "lease_of_request": lease, "items": dump(vault)}
    path.write_text(json.dumps(state, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
