"""The files of every release still open whole. Each folder of stored/ is one release's, or one
version's of the vault's or the Kubernetes driver's formats."""

import contextlib
import json
import os
import re
import shutil
import socket
import threading

from support import vault_state
from support.cache import StockCache
from support.dra import tenant_flags
from support.dra_node import Node
from support.fake_api_server import FakeApiServer
from support.paths import DAEMON, MIB, ROOT
from support.processes import CLI, check, fake_driver, wait_until
from support.trust import as_tenant
from support.vault import Visitor

STORED = ROOT / "tests/project/stored"


def test_a_config_of_0_1(folder):
    check(CLI, "init", folder / "pool", "--host", "localhost")
    config = shutil.copy(STORED / "0.1/gpupoold.ini", folder / "pool")
    report = check(DAEMON, "--config", config, "--check-config")
    for words in ("pool/first.sock", "127.0.0.1:7411 with TLS", "role admin", "quota 40GiB"):
        assert words in report


def test_a_trace_of_0_1(host):
    host.json("replay", STORED / "0.1/work.trace")
    stats = host.api.stats()
    assert (stats.num_allocs, stats.peak_active_bytes) == (3, 3.5 * MIB)


def test_a_claim_of_version_1(launch, folder):
    (stored,) = (STORED / "dra-1").iterdir()
    state = json.loads(stored.read_text())
    daemon = launch(*tenant_flags(folder), **fake_driver("t4,t4"))
    with FakeApiServer(folder) as cluster, contextlib.ExitStack() as stack:
        dra = Node(folder, daemon, cluster)
        stack.callback(dra.stop)
        cluster.add_namespace("team", uid=state["namespace_uid"])
        claim = dra.claim("model", "64Mi", uid=stored.stem)
        dra.claims_folder.mkdir(parents=True)
        # The fake's UUIDs are not those of the machine that stored it.
        text = stored.read_text()
        for share, uuid in zip(state["shares"], dra.uuids, strict=True):
            text = text.replace(share["device"], uuid)
        (dra.claims_folder / stored.name).write_text(text)
        wait_until(dra.start().cdi_path(claim).exists)
        assert dra.token_path(claim).read_text() == state["token"]
        assert [(each.tenant, each.reserve_bytes) for each in dra.guest(claim).leases()] == [
            (f"team/{state['namespace_uid']}", size) for size in (64 * MIB, 1024 * MIB)
        ]


def includes(now, then):
    """A later release may tell more."""
    if isinstance(then, dict):
        return all(includes(now.get(key), value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == then


def test_a_journal_of_version_1(launch, vault, folder):
    state = json.loads((STORED / "vault-1/state.json").read_text())
    with contextlib.ExitStack() as stack:
        vault_state.load(vault, state["items"], stack)
        daemon = launch(*vault_state.flags_with_tenants(folder), *vault.flags)
        api = as_tenant(daemon, "default")
        assert includes(vault_state.describe(api), state["told"])

    (claim,) = as_tenant(daemon, "guest").leases()
    assert api.lease(**vault_state.CLAIM) == claim.id

    assert StockCache(api).get(list(vault_state.CACHED)) == list(vault_state.CACHED.values())
    again = api.Allocate(lease_id=state["lease_of_request"], **vault_state.REQUEST).allocations[0]
    blocks = api.allocations()
    assert again.id in [block.id for block in blocks] and len(blocks) == 7
    held = api.Hold(lease_id=api.lease(), allocation_ids=[block.id for block in blocks])
    for block in held.allocations:
        wanted = vault_state.first_bytes(block).ljust(block.size_bytes, b"\0")
        assert api.read(block) == wanted[: block.size_bytes]


def connections_of_version_1():
    """For each, its packets: who sends it, its digits, and whether it has a descriptor."""
    for part in (STORED / "vault-1/conversation.txt").read_text().split("\n\n"):
        lines = re.findall(r"^([<>]) ([0-9a-f. ]+)(\+?)", part, re.M)
        yield [(way, digits.replace(" ", ""), bool(plus)) for way, digits, plus in lines]


def test_the_vault_serves_a_daemon_of_version_1(vault):
    for packets in connections_of_version_1():
        with Visitor(vault) as visitor:
            for way, digits, has_descriptor in packets:
                if way == ">":
                    socket.send_fds(visitor.link, [bytes.fromhex(digits)], [0] * has_descriptor)
                    continue
                data, descriptors, _, _ = socket.recv_fds(visitor.link, 4096, 1)
                assert re.fullmatch(digits, data.hex()) and len(descriptors) == has_descriptor


def test_the_daemon_says_only_what_a_vault_of_version_1_knows(launch, folder):
    packets = [packet for each in connections_of_version_1() for packet in each]
    known = {digits[:16] for way, digits, _ in packets if way == ">"}
    welcome, done = (bytes.fromhex(packets[i][1].replace(".", "1")) for i in (1, 3))
    heard = []

    def serve(listener):
        with listener.accept()[0] as link:
            while (packet := socket.recv_fds(link, 4096, 1))[0]:
                link.send(done if heard else welcome)
                heard.append(packet[0].hex())
                for descriptor in packet[1]:
                    os.close(descriptor)

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / "old"))
        listener.listen()
        (server := threading.Thread(target=serve, args=[listener], daemon=True)).start()
        daemon = launch(*vault_state.FLAGS, "--vault", f"unix:{folder}/old")
        daemon.api.ReleaseLease(lease_id=daemon.api.lease(reserve_bytes=MIB))
        daemon.api.TrimPool()
        assert not daemon.api.ListDevices().vault_shortfall and daemon.api.Drain().stopping
        server.join()
    assert {len(digits) for digits in heard} == {len(packets[0][1])}
    assert (
        len({digits[:16] for digits in heard}) == 4 and {digits[:16] for digits in heard} <= known
    )
    assert daemon.process.wait(timeout=60) == 0
