"""The library waits out the restart of a daemon that has a vault, and does nothing twice."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpupool
from support.clients import connect
from support.fleet import outlive_ttl
from support.map_socket import exchange, memfd
from support.paths import CLI, MIB
from support.processes import environment, library_settings, wait_until
from support.proxy import REPLIES, Proxy
from support.python import package_settings

SIZE = 64 * MIB
KILL_COUNT = 8
HOST = ("--backend", "host", "--host-memory", SIZE)


@pytest.fixture
def kept(vault, launch):
    return launch(*HOST, *vault.flags)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as pool:
        yield pool


@pytest.fixture
def client(kept):
    with connect(kept, timeout=60) as client:
        yield client


@pytest.fixture
def own_memory():
    with memfd(MIB) as descriptor:
        yield descriptor


@contextlib.contextmanager
def gap(daemon, end=None):
    """The daemon is away for the block, and then until another client has waited for it in vain."""
    with connect(daemon, timeout=0.25) as witness:
        wait_until(lambda: not witness.servers()[0].error, "the witness to hear of the vault")
        (end or daemon.kill)()
        yield
        with pytest.raises((gpupool.UnavailableError, gpupool.DeadlineExceededError)):
            witness.device().stats()
    daemon.start()


def allocation_ids(daemon):
    return {each.id for each in daemon.api.allocations()}


# ---- Waiting ----


@pytest.mark.transports
@pytest.mark.parametrize("how", ["kill", "stop"])
def test_every_kind_of_call_waits_out_a_gap(kept, client, pool, own_memory, how):
    device = client.device()
    transport = device.transport()
    lease, other, leaving = (device.lease() for _ in range(3))
    data = random.Random(1).randbytes(9 * MIB)
    source, written, copied, sent = lease.alloc_many([len(data)] * 4)
    filled, freed, published = lease.alloc_many([64] * 3)
    mapped = lease.alloc(64, mapped=True)
    source.write(data)
    draft = lease.open_name("draft", "create")
    watch = device.watch()
    next(watch)
    freed_id, leaving_id = freed.allocation_id, leaving.id

    with gap(kept, getattr(kept, how)):
        memoryview(mapped)[:4] = b"kept"
        calls = {
            "read": source.read,
            "write": lambda: written.write(data),
            "transfer": lambda: client.write_async([(sent, data)]).result(),
            "copy": lambda: copied.copy_from(source),
            "fill": lambda: filled.fill(7),
            "alloc": lambda: lease.alloc(64),
            "map": lambda: other.hold(mapped.allocation_id, mapped=True),
            "wrap": lambda: lease.wrap(own_memory, MIB),
            "free": freed.close,
            "lease": device.lease,
            "release": leaving.close,
            "wait": lambda: other.open_name("draft", "wait"),
            "seal": lambda: draft.seal([published], b"sealed"),
            "stats": device.stats,
            "watch": lambda: next(watch),
            "servers": client.servers,
            "reserve": lambda: client.reserve(2 * MIB),
        }
        futures = {name: pool.submit(call) for name, call in calls.items()}
    results = {name: future.result() for name, future in futures.items()}

    assert device.transport() == transport
    assert results["read"] == written.read() == copied.read() == sent.read() == data
    assert filled.read() == bytes([7]) * 64
    assert bytes(memoryview(results["map"])[:4]) == mapped.read(4) == b"kept"
    assert results["wait"].metadata == b"sealed"
    assert not results["servers"][0].error
    assert freed_id not in allocation_ids(kept) and len(allocation_ids(kept)) == 9
    lease_ids = [each.id for each in kept.api.leases()]
    assert leaving_id not in lease_ids and len(lease_ids) == 4
    watch.close()


@pytest.mark.transports
def test_threads_lose_nothing_while_the_daemon_dies_again_and_again(kept, client, pool):
    is_over, rounds = threading.Event(), [0] * 4

    def work(seed):
        chance = random.Random(seed)
        while not is_over.is_set():
            with client.device().lease() as lease, client.device().lease() as reader:
                data = chance.randbytes(chance.choice([100, 2 * MIB]))
                first = lease.alloc(len(data), mapped=chance.random() < 0.5)
                second = lease.alloc(len(data))
                first.write(data)
                second.copy_from(first)
                name = lease.open_name(f"name-{seed}", "create")
                assert name.writer
                name.seal([second])
                assert reader.open_name(name.name).buffers[0].read() == data
                client.device().delete_name(name.name)
                with memfd(MIB) as descriptor, lease.wrap(descriptor, MIB):
                    assert len(client.device().allocations(lease.id)) == 3
            rounds[seed] += 1

    workers = [pool.submit(work, seed) for seed in range(len(rounds))]
    try:
        for _ in range(KILL_COUNT):
            before = sum(rounds)
            wait_until(lambda n=before: sum(rounds) > n or any(each.done() for each in workers))
            kept.restart()
    finally:
        is_over.set()
    for worker in workers:
        worker.result()
    stats = kept.api.stats()
    assert not kept.api.leases() and not allocation_ids(kept)
    assert (stats.num_oom, stats.num_allocs) == (0, stats.num_frees)


def test_a_copy_between_servers_waits_for_either(kept, launch, pool):
    other = launch(*HOST)
    data = random.Random(2).randbytes(8 * MIB)
    with gpupool.connect([kept.address, other.address], timeout=60) as client:
        here, back = client.device(0).lease().alloc_many([len(data)] * 2)
        there = client.device(1).lease().alloc(len(data))
        here.write(data)
        for target, source in ((there, here), (back, there)):
            with gap(kept):
                copying = pool.submit(target.copy_from, source)
            copying.result()
        assert back.read() == data


def test_a_wait_for_a_name_outlasts_restarts(kept, client, pool):
    writer, reader = client.device().lease(), client.device().lease()
    draft = writer.open_name("slow", "create")
    waiting = pool.submit(reader.open_name, "slow", "create")
    for _ in range(2):
        with gap(kept):
            assert not waiting.done()
    draft.seal([], b"at last")
    assert (waiting.result().writer, waiting.result().metadata) == (False, b"at last")


def test_a_short_lease_survives_a_gap_that_is_longer(kept, client, launch):
    lease, clock = client.device().lease(ttl=1), launch(*HOST)
    with gap(kept):
        outlive_ttl(clock.api)
    outlive_ttl(kept.api)
    assert lease.alloc(1).read() == b"\0"


def test_closing_in_a_gap_releases_on_the_new_daemon(kept, pool):
    client = connect(kept, timeout=60)
    buffer = client.device().lease(ttl=600).alloc(MIB)
    with gap(kept):
        transfer = client.write_async([(buffer, bytes(MIB))])
        assert not transfer.wait(0.05)
        transfer.cancel()
        with pytest.raises(gpupool.Error, match="the transfer was cancelled"):
            transfer.result()
        closing = pool.submit(client.close)
    closing.result()
    assert not kept.api.leases()


# ---- Not waiting ----


def test_a_call_gives_up_at_its_timeout_and_what_it_owes_is_sent_later(kept):
    with connect(kept, timeout=0.3) as client:
        lease, leaving = (client.device().lease(ttl=600) for _ in range(2))
        buffer, watch = lease.alloc(1), client.device().watch()
        next(watch)
        kept.kill()
        for call in (buffer.read, lambda: buffer.write(b"x"), lambda: next(watch), leaving.end):
            with pytest.raises((gpupool.UnavailableError, gpupool.DeadlineExceededError)):
                call()
        kept.start()
        wait_until(lambda: len(kept.api.leases()) == 1, "the release")
        assert buffer.read() == b"\0"


def test_nothing_waits_for_a_daemon_that_is_not_known_to_have_a_vault(kept, launch):
    plain = launch(*HOST)
    with connect(plain, timeout=3600) as told, connect(kept, timeout=3600) as untold:
        buffer = told.device().lease().alloc(1)
        plain.kill()
        kept.kill()
        for call in (buffer.read, untold.device().stats):
            with pytest.raises(gpupool.UnavailableError):
                call()
        plain.start()


def test_health_does_not_wait(kept):
    with connect(kept, timeout=3600) as client:
        client.devices()
        kept.restart()
        assert client.health()[0].ready
        kept.kill()
        assert client.health()[0].error


def test_a_server_that_has_gone_for_good_is_no_longer_waited_for_in_lists(kept, launch):
    other = launch(*HOST)
    with Proxy(kept) as link, gpupool.connect([link.address, other.address], timeout=0.5) as client:
        client.devices()
        link.cut()
        for _ in range(2):
            before = link.refused_count
            assert [bool(each.error) for each in client.servers()] == [True, False]
        assert link.refused_count - before <= 4 < before


def test_a_daemon_that_discards_its_state_is_a_true_loss(kept, client, pool):
    buffer = client.device().lease().alloc(1)
    with gap(kept):
        reading = pool.submit(buffer.read)
        kept.command.append("--discard-state")
    with pytest.raises(gpupool.LeaseLostError, match="the server restarted"):
        reading.result()


def test_a_draining_daemon_is_not_waited_for(kept):
    with connect(kept, timeout=3600) as client:
        lease = client.device().lease()
        assert not kept.api.Drain(duration={"seconds": 3600}).stopping
        with pytest.raises(gpupool.Error) as refusal:
            lease.alloc(1)
        assert refusal.value.status == gpupool.Status.SHUTTING_DOWN


def test_a_lease_that_ends_after_a_long_gap_is_not_said_to_have_expired(kept, link, launch):
    with gpupool.connect(link.address, timeout=60) as client:
        lease, clock = client.device().lease(ttl=1), launch(*HOST)
        link.cut()
        kept.kill()
        outlive_ttl(clock.api)
        kept.start().api.RevokeLease(lease_id=lease.id)
        link.mend()
        with pytest.raises(gpupool.LeaseLostError, match="the server was out of reach"):
            lease.alloc(1)


def test_ctrl_c_ends_a_command_in_a_gap(kept, link):
    vaults = f"{kept.api.ListDevices().instance_id}@{link.address}"
    settings = environment(**library_settings(link), GPUPOOL_VAULTS=vaults, GPUPOOL_TIMEOUT="1h")
    link.cut()
    with subprocess.Popen([CLI, "leases"], env=settings) as command:
        wait_until(lambda: link.refused_count > 10, "the command to wait")
        command.send_signal(signal.SIGINT)
        assert command.wait(timeout=60) == -signal.SIGINT


# ---- Calls that took effect, but whose answer died with the daemon ----


@pytest.fixture
def link(kept):
    with Proxy(kept) as link:
        yield link


@pytest.fixture
def linked(link):
    """A device behind the link, whose connections and session are open."""
    with gpupool.connect(link.address, timeout=60) as client:
        with client.device().lease() as lease:
            lease.alloc(1)
        yield client.device()


@pytest.fixture
def unanswered(kept, link, pool):
    def make(call, has_taken_effect, meanwhile=lambda: None):
        link.stall(REPLIES)
        future = pool.submit(call)
        wait_until(lambda: link.held_bytes(REPLIES) and has_taken_effect(), "the answer")
        kept.kill()
        link.cut()
        link.heal()
        kept.start()
        meanwhile()
        link.mend()
        return future.result()

    return make


@pytest.mark.transports("ring", "grpc")
def test_an_allocation_that_fills_the_device_is_made_once(kept, linked, unanswered):
    lease, sizes = linked.lease(ttl=600), [16 * MIB, 8 * MIB, 32 * MIB, 8 * MIB]
    before = kept.api.stats().num_allocs
    buffers = unanswered(lambda: lease.alloc_many(sizes), lambda: allocation_ids(kept))
    made = {each.id: each.size_bytes for each in kept.api.allocations()}
    assert made == {each.allocation_id: size for each, size in zip(buffers, sizes, strict=True)}
    stats = kept.api.stats()
    assert (stats.num_allocs - before, stats.num_oom) == (len(sizes), 0)


def test_a_reservation_that_fills_the_device_is_made_once(kept, linked, unanswered):
    lease = unanswered(lambda: linked.lease(reserve_bytes=SIZE), lambda: kept.api.leases())
    assert [each.id for each in kept.api.leases()] == [lease.id]


def test_a_hold_that_has_become_the_last_is_kept(kept, linked, unanswered):
    lease, owner = linked.lease(ttl=600), kept.api.lease()
    block = kept.api.allocate(owner, 4)
    kept.api.write(block, b"kept")
    held = unanswered(
        lambda: lease.hold(block.id),
        lambda: kept.api.allocations(lease_id=lease.id),
        meanwhile=lambda: kept.api.free(block),
    )
    assert held.read() == b"kept"
    held.close()
    assert not allocation_ids(kept)


def test_the_writer_of_a_name_stays_its_writer(kept, linked, unanswered):
    lease, first = linked.lease(ttl=600), []
    name = unanswered(
        lambda: lease.open_name("model", "create"),
        lambda: kept.api.ListNames().names,
        meanwhile=lambda: first.extend(kept.api.ListNames().names),
    )
    assert name.writer
    name.seal([lease.alloc(1)])
    assert [each.created_at for each in kept.api.ListNames().names] == [first[0].created_at]


def test_holds_on_a_name_that_has_gone_meanwhile_are_given_back(kept, linked, unanswered):
    with linked.lease() as writer:
        writer.open_name("model", "create").seal([writer.alloc(1)])
    lease = linked.lease(ttl=600)
    with pytest.raises(gpupool.NotFoundError):
        unanswered(
            lambda: lease.open_name("model"),
            lambda: kept.api.allocations(lease_id=lease.id),
            meanwhile=lambda: kept.api.DeleteName(name="model"),
        )
    wait_until(lambda: not allocation_ids(kept), "the hold to be given back")


def test_a_seal_a_delete_and_a_revocation_succeed_once(kept, linked, unanswered):
    lease, victim = linked.lease(ttl=600), kept.api.lease()
    name = lease.open_name("model", "create")
    unanswered(lambda: name.seal([]), lambda: kept.api.ListNames().names[0].sealed)
    linked.trim()  # It opens a session on the new daemon.
    unanswered(lambda: linked.delete_name("model"), lambda: not kept.api.ListNames().names)
    linked.trim()
    unanswered(lambda: linked.revoke(victim), lambda: len(kept.api.leases()) == 1)
    assert lease.alloc(1).read() == b"\0"


@pytest.mark.parametrize("is_wrap", [True, False], ids=["wrap", "map"])
def test_the_map_socket_does_nothing_twice(kept, linked, pool, is_wrap):
    lease, path = linked.lease(ttl=600), kept.folder / "proxy.map"
    real_path = path.readlink()
    path.unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stand_in, memfd(MIB) as own:
        stand_in.bind(str(path))
        stand_in.listen()
        stand_in.settimeout(60)
        future = pool.submit(
            lambda: lease.wrap(own, MIB) if is_wrap else lease.alloc(MIB, mapped=True)
        )
        with stand_in.accept()[0] as connection:
            packet, descriptors, _, _ = socket.recv_fds(connection, 4096, 1)
            onward, _, received = exchange(kept, packet, descriptors)
            kept.kill()
            onward.close()
            for descriptor in filter(None, [*descriptors, received]):
                os.close(descriptor)
            path.unlink()
            path.symlink_to(real_path)
        kept.start()
        buffer = future.result()
    assert allocation_ids(kept) == {buffer.allocation_id}
    buffer.close()
    wait_until(lambda: not kept.api.stats().active_bytes and not allocation_ids(kept), "the free")
    assert kept.api.stats().orphaned_bytes == 0


# ---- gpupool run ----

JOB = """
import gpupool
print(flush=True)
input()
with gpupool.connect() as client:
    lease = client.device().lease()
    print([each.parent_lease_id for each in client.device().leases() if each.id == lease.id][0])
"""


def test_a_job_waits_even_for_its_first_answer(kept):

    with subprocess.Popen(
        [CLI, "run", "--reserve", "2MiB", "--remote", "--", sys.executable, "-c", JOB],
        env=environment(**library_settings(kept) | package_settings(), GPUPOOL_TIMEOUT="1m"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        job.stdout.readline()
        (reservation,) = kept.api.leases()
        with gap(kept):
            print(file=job.stdin, flush=True)
        output, errors = job.communicate(timeout=60)
    assert (job.returncode, output, errors.count("\n")) == (0, f"{reservation.id}\n", 1), errors
    assert not kept.api.leases()


def test_a_bad_list_of_vaults(monkeypatch):
    monkeypatch.setenv("GPUPOOL_VAULTS", "yes")
    with pytest.raises(gpupool.InvalidArgumentError, match='GPUPOOL_VAULTS: "yes" is not ID@'):
        gpupool.connect("unix:/nowhere")
