"""What cannot outlast a restart, and what a daemon does with a state that it cannot restore."""

import os
import signal
import socket
import struct
import subprocess

import pytest

from support.paths import DAEMON, GIB, MIB
from support.processes import fake_driver, pause, run, wait_until
from support.vault import Vault, await_shortfall, await_whole
from support.wire import lease_lost, refused

HOST = ("--backend=host", "--host-memory=1GiB")
CREATE, WRITE_COMBINED, MANAGED, LEASE_LOST = 3, 3, 4, 2
VERSION_AT, FIRST_REGION, REGION_BYTES = 8, 64 * GIB, 64 * GIB


@pytest.fixture
def gpus(launch, vault, folder):
    """Starts a daemon on some of three fake GPUs, which all its successors share."""

    def start(visible="0", *flags, prefix=(), **settings):
        driver = fake_driver("t4,t4,t4", FAKE_CUDA_STATE=folder / "gpus", **settings)
        budgets = ("--device-memory=1GiB", "--pinned-memory=0")
        driver["CUDA_VISIBLE_DEVICES"] = visible
        return launch(*vault.flags, *budgets, *flags, prefix=prefix, **driver)

    return start


def store(api, data=b"precious", **fields):
    api.write(block := api.allocate(api.lease(**fields), 4 * MIB), data)
    return block


def seal(api, name, *blocks, **fields):
    lease = blocks[0].lease_ids[0]
    api.OpenName(lease_id=lease, name=name, mode=CREATE)
    api.SealName(lease_id=lease, name=name, allocation_ids=[b.id for b in blocks], **fields)


def refuse_to_start(daemon, *flags):
    result = run(*daemon.command, *flags, **daemon.settings)
    assert result.returncode == 2, result.stderr
    assert "The vault is untouched" in result.stderr and "--discard-state" in result.stderr
    return result.stderr


@pytest.mark.parametrize("heap", [MANAGED, WRITE_COMBINED])
def test_a_heap_that_cannot_be_kept_costs_only_those_who_use_it(gpus, heap):
    daemon = gpus()
    api = daemon.api
    safe, beside = store(api), store(api, b"beside")
    doomed = api.allocate(beside.lease_ids[0], MIB, heap=heap)
    child, holder = api.lease(parent_lease_id=beside.lease_ids[0]), api.lease()
    api.Hold(lease_id=holder, allocation_ids=[doomed.id])
    seal(api, "mixed", beside, doomed, keep=True)
    await_shortfall(daemon, "no vault can keep")

    api = daemon.restart().api
    lost = [beside.lease_ids[0], child, holder]
    assert api.RenewLeases(lease_ids=[*lost, safe.lease_ids[0]]).lost_lease_ids == lost
    assert [block.id for block in api.allocations()] == [safe.id] and not api.ListNames().names
    assert {event.lease_id for event in api.ListEvents().events} == set(lost)
    assert "3 leases and 1 names are lost" in daemon.log
    wait_until(lambda: "name_lost tenant=default device=0 name=mixed" in daemon.log)
    assert api.read(safe, 0, 8) == b"precious"
    assert not any(api.read(api.allocate(safe.lease_ids[0], 4 * MIB)))
    assert not api.ListDevices().vault_shortfall


def test_sigterm_drains_only_for_as_long_as_the_vault_lacks_something(gpus):
    daemon = gpus("0", "--drain-timeout=1h")
    safe = store(daemon.api)
    daemon.restart(signal.SIGTERM)
    managed = daemon.api.allocate(safe.lease_ids[0], MIB, heap=MANAGED)
    daemon.process.terminate()
    wait_until(lambda: "draining" in daemon.log)
    daemon.api.free(managed)
    assert daemon.process.wait(timeout=60) == 0
    assert daemon.start().api.read(safe, 0, 8) == b"precious"
    daemon.kill()


def test_gpus_are_found_by_their_uuids_and_a_missing_one_is_lost(gpus):
    first = gpus("0,1")
    gone, stays = (store(first.api, device=device) for device in "01")
    instance_id = first.api.ListDevices().instance_id
    first.kill()

    second = gpus("1,2")
    api = second.api
    assert f"{gone.device} has failed or is missing, so its 1 leases" in second.log
    assert api.ListDevices().instance_id == instance_id
    with lease_lost():
        api.read(gone)
    added = store(api, b"added", device="1")
    second.kill()

    api = gpus("2,0,1").api
    assert (api.read(stays, 0, 8), api.read(added, 0, 5)) == (b"precious", b"added")
    assert len(api.leases(page_size=1)) == 2
    assert api.stats("1").device_free_bytes > api.stats("0").device_free_bytes


def test_memory_that_the_driver_refuses_is_lost_and_never_served(gpus):
    first = gpus()
    block = store(first.api)
    first.kill()
    second = gpus(FAKE_CUDA_FAULTS="cuMemImportFromShareableHandle:2+:1")
    with lease_lost():
        second.api.read(block)
    wait_until(lambda: "import_failed" in second.log)


def test_a_gpu_that_fails_during_the_restore_is_unavailable(gpus):
    first = gpus()
    block = store(first.api)
    first.kill()
    second = gpus(FAKE_CUDA_FAULTS="cuMemImportFromShareableHandle:2:214")
    assert "1 leases and 0 names are lost" in second.log
    with refused("FAILED_PRECONDITION", "unavailable", "DEVICE_FAILED"):
        second.api.read(block)
    second.kill()
    assert not gpus().api.leases()


def test_a_driver_that_is_short_of_memory_loses_nothing(gpus):
    daemon = gpus()
    block = store(daemon.api)
    daemon.kill()
    result = run(*daemon.command, **daemon.settings, FAKE_CUDA_FAULTS="cuMemMap:3:2")
    assert result.returncode == 1 and "The vault is untouched" in result.stderr
    assert daemon.start().api.read(block, 0, 8) == b"precious"


@pytest.mark.parametrize(
    "words, settings",
    [
        ("cannot export", {"FAKE_CUDA_MODE": "no-export"}),
        ("cannot export and import", {"FAKE_CUDA_FAULTS": "cuMemImportFromShareableHandle:1:801"}),
        ("at least 227", {"prefix": ("prlimit", "--nofile=200")}),
    ],
)
def test_a_gpu_that_cannot_be_kept_serves_as_before_and_says_so(gpus, words, settings):
    daemon = gpus("0", "--metrics=127.0.0.1:0", **settings)
    assert words in daemon.log and words in daemon.api.ListDevices().vault_shortfall
    assert (daemon.sample("vault_configured"), daemon.sample("vault_holds_all")) == (1, 0)
    store(daemon.api)
    instance_id = daemon.api.ListDevices().instance_id
    api = daemon.restart(signal.SIGTERM).api
    assert api.ListDevices().instance_id != instance_id and not api.leases()


@pytest.mark.parametrize(
    "words, prefix, settings",
    [
        ("cannot export", (), {"FAKE_CUDA_MODE": "no-export"}),
        ("--pinned-memory 0", (), {"FAKE_CUDA_FAULTS": "cuMemHostRegister_v2:1:801"}),
        ("at least 270", ("prlimit", "--nofile=200"), {}),
    ],
)
def test_require_keeping_refuses_a_gpu_that_cannot_be_kept(gpus, words, prefix, settings):
    daemon = gpus("0", "--require-keeping", "--pinned-memory=192MiB")
    daemon.api.Drain()
    assert daemon.process.wait(timeout=60) == 0
    result = run(*prefix, *daemon.command, **daemon.settings | settings)
    assert result.returncode == 2 and "--require-keeping: no vault can" in result.stderr
    assert words in result.stderr


def test_too_few_descriptors_for_what_the_vault_holds_is_refused(gpus):
    daemon = gpus()
    block = store(daemon.api)
    daemon.kill()
    result = run("prlimit", "--nofile=200", *daemon.command, **daemon.settings)
    assert result.returncode == 2 and "ulimit -n is 200" in result.stderr
    assert daemon.start().api.read(block, 0, 8) == b"precious"


def test_more_descriptors_than_the_daemon_may_open_are_kept_until_discarded(launch, vault):
    daemon = launch(*HOST, *vault.flags)
    lease = daemon.api.lease()
    for _ in range(200):
        daemon.api.allocate(lease, 1, mappable=True)
    daemon.kill()
    limited = ("prlimit", "--nofile=180")
    result = run(*limited, *daemon.command)
    assert result.returncode == 2, result.stderr
    assert "it has 202 descriptors, and the daemon's ulimit -n is only 180" in result.stderr
    wait_until(lambda: "stay until one does" in vault.log)
    assert len(daemon.start().api.allocations()) == 200

    daemon.kill()
    fresh = launch(*HOST, *vault.flags, "--discard-state", prefix=limited)
    assert not fresh.api.leases() and vault.memfd_count() == 2


def test_a_budget_that_is_too_small_suspends_keep(launch, folder):
    vault = Vault(folder / "vault", "--keep", "3s").start()
    try:
        daemon = launch(*HOST, *vault.flags)
        block = store(daemon.api, reserve_bytes=100 * MIB)
        daemon.kill()
        message = refuse_to_start(daemon, "--host-memory=64MiB")
        assert "take 100MiB of the device heap, whose budget is now only 64MiB" in message
        wait_until(lambda: "stay until one does" in vault.log)

        # Its clock runs as the first vault's would have.
        other = Vault(folder / "other", "--keep", "3s").start()
        launch(*HOST, *other.flags).kill()
        wait_until(lambda: "since no daemon has come for 3s" in other.log)
        assert other.memfd_count() == 0
        other.stop()

        assert daemon.start().api.read(block, 0, 8) == b"precious"
        daemon.kill()
        wait_until(lambda: vault.log.count("descriptors stay for") == 2)
    finally:
        vault.stop()


@pytest.mark.parametrize(
    "offset, data, words",
    [
        (0, b"garbage!", "does not begin as a journal does"),
        (VERSION_AT, struct.pack("=Q", 99), "newer gpupoold: it has version 99"),
        (FIRST_REGION + 30, b"\xff", "a record fails its checksum"),
        (FIRST_REGION + 2 * REGION_BYTES, bytes(8), "lacks some records"),
    ],
)
def test_a_bad_journal_is_refused_until_it_is_mended_or_discarded(
    launch, vault, offset, data, words
):
    daemon = launch(*HOST, *vault.flags)
    block, instance_id = store(daemon.api), daemon.api.ListDevices().instance_id
    daemon.kill()
    descriptors = vault.memfd_count()
    with vault.journals()[0].open("r+b") as journal:
        original = os.pread(journal.fileno(), len(data), offset)
        os.pwrite(journal.fileno(), data, offset)
        assert words in refuse_to_start(daemon)
        assert vault.memfd_count() == descriptors
        os.pwrite(journal.fileno(), original, offset)
    assert daemon.start().api.read(block, 0, 8) == b"precious"

    daemon.kill()
    with vault.journals()[0].open("r+b") as journal:
        os.pwrite(journal.fileno(), data, offset)
    api = launch(*HOST, *vault.flags, "--discard-state").api
    assert api.ListDevices().instance_id != instance_id and not api.leases()
    assert not any(api.read(api.allocate(api.lease(), 4 * MIB)))
    assert vault.memfd_count() == descriptors


def test_two_daemons_never_share_a_vault(launch, vault, folder):
    daemon = launch(*HOST, *vault.flags)
    block = store(daemon.api)
    result = run(DAEMON, *HOST, *vault.flags, "--listen", f"unix:{folder}/second")
    assert result.returncode == 1
    assert f"serves another daemon, process {daemon.process.pid}" in result.stderr
    assert daemon.restart().api.read(block, 0, 8) == b"precious"


def test_a_daemon_that_serves_leaves_another_daemons_state_alone(launch, vault, folder):
    first = launch(*HOST, *vault.flags)
    block = store(first.api)
    first.kill()
    late = launch(*HOST, "--vault", f"unix:{folder}/link")
    await_shortfall(late, "no vault listens")
    (folder / "link").symlink_to(vault.path)
    await_shortfall(late, "holds what another daemon has left")
    late.stop()
    assert first.start().api.read(block, 0, 8) == b"precious"


def test_a_start_that_fails_for_another_reason_loses_nothing(launch, vault):
    daemon = launch(*HOST, *vault.flags)
    block = store(daemon.api)
    daemon.kill()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(*daemon.command, "--metrics", f"127.0.0.1:{taken.getsockname()[1]}")
    assert result.returncode == 1 and "already in use" in result.stderr
    assert daemon.start().api.read(block, 0, 8) == b"precious"


def test_a_stopped_vault_holds_nobody_up_and_catches_up(gpus, vault):
    daemon = gpus()
    pause(vault.process)
    block = daemon.api.allocate(daemon.api.lease(), 100 * MIB)
    daemon.api.write(block, b"end", 100 * MIB - 3)
    await_shortfall(daemon, "does not answer")
    vault.process.send_signal(signal.SIGCONT)
    await_whole(daemon)
    assert daemon.restart().api.read(block, 100 * MIB - 3) == b"end"


def test_a_daemon_that_waits_for_its_vault_says_so_and_can_be_stopped(launch, vault):
    daemon = launch(*HOST, *vault.flags)
    block = store(daemon.api)
    daemon.kill()
    pause(vault.process)
    with subprocess.Popen(daemon.command, stderr=subprocess.PIPE, text=True) as waiting:
        assert any("waiting for the vault" in line for line in waiting.stderr)
        waiting.terminate()
        assert "leaving the vault as it is" in waiting.stderr.read()
    assert waiting.returncode == 0
    vault.process.send_signal(signal.SIGCONT)
    assert daemon.start().api.read(block, 0, 8) == b"precious"


def test_what_a_stopped_vault_never_got_is_lost(gpus, vault):
    daemon = gpus()
    before = store(daemon.api)
    pause(vault.process)
    after = daemon.api.allocate(daemon.api.lease(), 100 * MIB)
    daemon.kill()
    vault.process.send_signal(signal.SIGCONT)
    api = daemon.start().api
    assert api.read(before, 0, 8) == b"precious"
    with lease_lost():
        api.read(after)


@pytest.mark.parametrize("drain_timeout", ["0s", "1h"])
def test_sigterm_fills_a_vault_that_has_only_just_come(launch, vault, drain_timeout):
    daemon = launch(*HOST, *vault.flags, "--drain-timeout", drain_timeout)
    block = store(daemon.api)
    for _ in range(100):
        daemon.api.allocate(block.lease_ids[0], 1, mappable=True)
    for _ in range(5):
        pause(daemon.process)
        vault.kill()
        vault.start()
        daemon.process.terminate()
        daemon.process.send_signal(signal.SIGCONT)
        assert daemon.process.wait(timeout=60) == 0
        daemon.kill()
        assert daemon.start().api.read(block, 0, 8) == b"precious"
    daemon.kill()


def test_a_vault_with_too_few_descriptors_is_a_shortfall(launch, folder):
    vault = Vault(folder / "small", prefix=("prlimit", "--nofile=90")).start()
    try:
        daemon = launch(*HOST, *vault.flags)
        api, lease = daemon.api, daemon.api.lease()
        blocks = [api.allocate(lease, 1, mappable=True) for _ in range(80)]
        await_shortfall(daemon, "the vault is full")
        api.Free(lease_id=lease, allocation_ids=[block.id for block in blocks[:20]])
        await_whole(daemon)
        assert len(daemon.restart().api.allocations()) == 60
    finally:
        vault.stop()


def test_a_drain_empties_the_vault(launch, vault):
    daemon = launch(*HOST, *vault.flags)
    api = daemon.api
    cached, kept = store(api), store(api)
    seal(api, "cached", cached, evictable=True)
    seal(api, "kept", kept)
    for block in (cached, kept):
        api.ReleaseLease(lease_id=block.lease_ids[0])

    left = api.Drain(duration={"seconds": 600})
    assert (left.stopping, left.lease_count, left.name_count) == (False, 0, 1)
    with refused("UNAVAILABLE", "shutting down", "SHUTTING_DOWN"):
        api.lease(reserve_bytes=MIB)
    assert not api.Drain().stopping
    api.ReleaseLease(lease_id=api.lease(reserve_bytes=MIB))
    api.DeleteName(name="kept")
    assert api.Drain().stopping
    assert daemon.process.wait(timeout=60) == 0 and vault.memfd_count() == 0
    assert not daemon.start().api.ListNames().names


def test_what_a_drain_has_discarded_stays_away_after_a_crash(launch, vault):
    daemon = launch(*HOST, *vault.flags)
    store(daemon.api)
    assert daemon.api.Drain(force=True).stopping
    daemon.kill()
    assert vault.memfd_count() == 0
    assert not daemon.start().api.leases()


def test_systemd_is_told_whether_the_vault_holds_all(launch, vault, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(60)
        daemon = launch(*HOST, *vault.flags, NOTIFY_SOCKET=folder / "notify")
        assert systemd.recv(500) == b"STATUS=All state is in the vault"
        assert systemd.recv(500) == b"READY=1"
        vault.stop()
        assert systemd.recv(500).startswith(b"STATUS=A restart would lose state")
        daemon.stop()
