"""The map socket, when a credential ends, a peer misbehaves or its file goes."""

import contextlib
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys

import pytest

from support import map_socket
from support.map_socket import Refused, count_as_mapped, redeem, slow_to_close, ticket_for
from support.paths import MIB
from support.processes import Daemon, pause, wait_until
from support.trust import Authority, TrustedApi, reload, sha256, tls_flags, write_config
from support.wire import message

BOTH = {"token_sha256": [sha256("old"), sha256("new")]}
ONLY_NEW = {"token_sha256": sha256("new")}


@pytest.fixture
def memfd():
    with map_socket.memfd(MIB) as descriptor:
        yield descriptor


@pytest.fixture
def block(host):
    return host.api.allocate(host.api.lease(), 1, mappable=True)


def request_with(ticket):
    return message("MapRequest")(version=1, ticket=ticket).SerializeToString()


def ticket_to_wrap(api, lease):
    return api.CreateMapTicket(lease_id=lease, wrap={"size_bytes": MIB}).ticket


@pytest.mark.parametrize(
    "changed",
    [
        {"blue": ONLY_NEW},
        {"blue": ONLY_NEW, "red": {"token_sha256": sha256("old")}},
        {"blue": BOTH | {"map": "no"}},
        {"blue": BOTH | {"role": "observer"}},
    ],
    ids=["withdrawn", "moved", "map off", "role lowered"],
)
def test_a_ticket_ends_for_good_with_its_credential(launch, folder, memfd, changed):
    config = write_config(folder / "config", {"blue": BOTH})
    daemon = launch("--backend", "host", "--config", config)
    old = TrustedApi(daemon.address, "old")
    block = old.allocate(old.lease(), 1, mappable=True)
    to_map, to_wrap = ticket_for(old, block), ticket_to_wrap(old, block.lease_ids[0])
    for tenants in (changed, {"blue": BOTH}):
        write_config(config, tenants)
        reload(daemon)
        for ticket, descriptors in ((to_map, []), (to_wrap, [memfd])):
            with pytest.raises(Refused, match=r"PERMISSION_DENIED.*no longer"):
                redeem(daemon, ticket, descriptors)
    count_as_mapped(daemon, old, block).close()


def test_a_ticket_ends_with_its_certificate_and_the_tenants_others_stay(launch, folder):
    authority = Authority(folder / "ca")
    config = write_config(folder / "config", {"blue": ONLY_NEW | {"certificate_name": "worker"}})
    flags = tls_flags(authority.server(), authority.cert)
    daemon = launch("--backend", "host", "--config", config, *flags)
    worker = TrustedApi(daemon.tcp_address, ca=authority.cert, pair=authority.issue("worker"))
    block = worker.allocate(worker.lease(), 1, mappable=True)
    ended, kept = ticket_for(worker, block), ticket_for(TrustedApi(daemon.address, "new"), block)
    write_config(config, {"blue": ONLY_NEW})
    reload(daemon)
    with pytest.raises(Refused, match="no longer has the token or certificate"):
        redeem(daemon, ended)
    link, _, descriptor = redeem(daemon, kept)
    link.close()
    os.close(descriptor)


def test_a_credential_that_ends_while_the_driver_works_gets_no_memory(fake, folder):
    config, gate = write_config(folder / "config", {"blue": BOTH}), folder / "gate"
    faults = f"cuMemExportToShareableHandle:@{gate}:hold"
    daemon = fake("t4", "--config", config, FAKE_CUDA_FAULTS=faults)
    old = TrustedApi(daemon.address, "old")
    ticket = ticket_for(old, old.allocate(old.lease(), 1, mappable=True))
    gate.touch()
    with map_socket.connect(daemon) as link:
        link.send(request_with(ticket))
        wait_until((folder / "gate.held").exists)
        write_config(config, {"blue": ONLY_NEW})
        reload(daemon)
        gate.unlink()
        answer, descriptors, _, _ = socket.recv_fds(link, 4096, 1)
    assert b"no longer" in answer and not descriptors
    assert TrustedApi(daemon.address, "new").allocations()[0].mapping_count == 0


@pytest.mark.parametrize("how", [socket.SHUT_RD, socket.SHUT_RDWR, None])
def test_a_wrap_or_a_mapping_whose_answer_cannot_be_delivered_is_undone(host, block, memfd, how):
    api, lease = host.api, block.lease_ids[0]
    requests = [(ticket_for(api, block), []), (ticket_to_wrap(api, lease), [memfd])]
    with contextlib.ExitStack() as stack:
        pause(host.process)
        for ticket, descriptors in requests:
            link = stack.enter_context(map_socket.connect(host))
            socket.send_fds(link, [request_with(ticket)], descriptors)
            link.close() if how is None else link.shutdown(how)
        host.process.send_signal(signal.SIGCONT)
        # Its job comes after theirs.
        with count_as_mapped(host, api, block):
            assert [(each.id, each.mapping_count) for each in api.allocations()] == [(block.id, 1)]
            assert api.stats().wrapped_allocs == 0


CROWD = """
import socket, sys
links = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(600)]
for link in links:
    link.connect(sys.argv[1])
assert links[300].recv(1) == b""
"""


def test_a_crowd_of_silent_connections_pushes_out_only_its_own(host, block):
    with map_socket.connect(host) as link:
        subprocess.run([sys.executable, "-c", CROWD, host.folder / "sock.map"], check=True)
        link.send(request_with(ticket_for(host.api, block)))
        assert message("MapResponse").FromString(link.recv(4096)).allocation_id == block.id


@pytest.mark.parametrize("copies", [1, 3])
def test_a_descriptor_that_is_slow_to_close_holds_up_nobody(host, block, copies):
    with slow_to_close() as slow, map_socket.connect(host) as link:
        pause(host.process)
        socket.send_fds(link, [b"wrong"], [slow.fileno()] * copies)
        slow.close()
        host.process.send_signal(signal.SIGCONT)
        assert link.recv(4096)
        count_as_mapped(host, host.api, block).close()
        host.api.free(block)


def leave_a_dead_socket(path):
    path.unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.bind(str(path))


def test_the_file_is_made_again_with_its_mode_and_group(folder):
    group = 1 if os.geteuid() == 0 else os.getgroups()[-1] if os.getgroups() else os.getgid()
    daemon = Daemon(folder, ["--backend=host", f"--socket-group={group}"], {})
    daemon.command[2] = daemon.address = f"unix:{folder}/run/sock"
    path = folder / "run/sock.map"
    try:
        api = daemon.start().api
        block = api.allocate(api.lease(), 1, mappable=True)
        faults = (os.unlink, leave_a_dead_socket, lambda _: shutil.rmtree(path.parent))
        with count_as_mapped(daemon, api, block):
            for number, fault in enumerate(faults, 1):
                pause(daemon.process)
                fault(path)
                daemon.process.send_signal(signal.SIGCONT)
                wait_until(lambda: daemon.log.count("made again") == number, timeout=20)  # noqa: B023
                for made, mode in ((path, 0o660), (path.parent, 0o750)):
                    assert (stat.S_IMODE(made.stat().st_mode), made.stat().st_gid) == (mode, group)
                with count_as_mapped(daemon, api, block):
                    wait_until(lambda: api.allocations()[0].mapping_count == 2)
    finally:
        daemon.stop()
    assert not path.exists()
