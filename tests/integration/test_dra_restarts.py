"""A claim outlasts any restart, and one that was deleted meanwhile leaks nothing."""

import json
import shutil
import signal
import threading

import grpc
import pytest

from support.cache import StockCache
from support.dra import PREPARE_STEPS, UNPREPARE_STEPS, uid_of
from support.dra_node import publish
from support.fake_api_server import failure
from support.paths import GIB, MIB
from support.processes import pause, wait_until
from support.trust import TrustedApi, as_tenant, sha256


def write_something(dra, claim):
    guest = dra.guest(claim)
    block = guest.allocate(guest.lease(), 4)
    guest.write(block, b"mine")
    return block


def await_sweep(dra):
    wait_until(lambda: dra.counter("sweeps_total"), "the sweep")


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_claim_outlasts_the_driver(dra, how):
    claim = dra.prepared("a", "64Mi")
    block = write_something(dra, claim)
    getattr(dra, how)()
    assert dra.guest(claim).read(block) == b"mine"
    assert dra.registration_socket.exists() == (how == "kill")
    dra.start().await_audit()
    assert dra.guest(claim).read(block) == b"mine" and dra.counter("restored_leases_total") == 1
    dra.unprepare(claim)
    assert dra.is_empty()


def test_a_claim_and_its_memory_outlast_a_daemon_with_a_vault(make_dra, vault):
    dra = make_dra(daemon_flags=vault.flags).start()
    claim = dra.prepared("a", "64Mi")
    block = write_something(dra, claim)
    dra.daemon.restart()
    dra.await_audit()
    assert dra.guest(claim).read(block) == b"mine" and dra.counter("restored_leases_total") == 0
    dra.unprepare(claim)
    assert dra.is_empty()


def test_a_claim_outlasts_a_daemon_without_one_and_a_revocation(dra):
    claim = dra.prepared("a", "64Mi")
    dra.daemon.restart()
    wait_until(lambda: dra.reserved(claim) == 64 * MIB)
    admin = dra.admin()
    admin.RevokeLease(lease_id=admin.leases()[0].id)
    wait_until(lambda: dra.counter("restored_leases_total") == 2)
    assert dra.guest(claim).read(write_something(dra, claim)) == b"mine"


def test_a_claim_outlasts_the_node(make_dra, vault):
    dra = make_dra(daemon_flags=vault.flags).start()
    claim = dra.prepared("a", "64Mi")
    token, before = dra.token_path(claim), dra.variables(claim)
    secret = token.read_text()
    for each in (dra, dra.daemon, vault):
        each.kill()
    shutil.rmtree(dra.cdi_folder)
    # What was never synced may come back empty.
    token.unlink()
    token.touch()
    dra.start().await_more("surveys_total")
    assert not dra.cdi_path(claim).exists()
    vault.start()
    dra.daemon.start()
    wait_until(dra.cdi_path(claim).exists)
    assert (dra.reserved(claim), token.read_text()) == (64 * MIB, secret)
    instance = dra.admin().ListDevices().instance_id
    assert dra.variables(claim) == before | {"GPUPOOL_VAULTS": f"{instance}@{dra.daemon.address}"}
    wait_until(lambda: dra.capacity() == GIB)


def test_a_claim_whose_room_was_taken_is_restored_when_it_is_free(dra):
    claim = dra.prepared("a", "512Mi")
    dra.kill()
    dra.daemon.restart()
    rival = dra.admin().lease(reserve_bytes=768 * MIB)
    dra.start()
    wait_until(lambda: dra.capacity() == 256 * MIB)
    assert dra.counter("unrestored_claims") == 1
    dra.await_audit()
    assert dra.log.count("cannot restore the claim team/a") == 1
    dra.admin().ReleaseLease(lease_id=rival)
    wait_until(lambda: dra.reserved(claim) and not dra.counter("unrestored_claims"))


def test_removed_files_and_sockets_are_made_again(dra):
    claim = dra.prepared("a", "2Mi")
    paths = [
        dra.cdi_path(claim),
        dra.token_path(claim),
        dra.service_socket,
        dra.registration_socket,
    ]
    for path in paths:
        path.unlink()
    wait_until(lambda: all(path.exists() for path in paths))
    dra.unprepare(claim)


@pytest.mark.parametrize("step", PREPARE_STEPS)
def test_a_kill_at_any_step_of_a_prepare_is_mended_by_either_call(make_dra, step):
    dra = make_dra()
    for wants_it in (True, False):
        claim = dra.claim("a", "1Gi")
        dra.start_doomed(claim, step)
        with pytest.raises(grpc.RpcError):
            dra.prepare(claim)
        dra.restart()
        if wants_it:
            dra.prepare(claim)
            assert dra.guest(claim).read(write_something(dra, claim)) == b"mine"
        dra.unprepare(claim)
        wait_until(dra.is_empty)
        dra.stop()


@pytest.mark.parametrize("step", UNPREPARE_STEPS)
def test_a_kill_at_any_step_of_an_unprepare_is_mended_by_the_next(make_dra, step):
    dra = make_dra()
    claim = dra.claim("a", "1Gi")
    dra.start_doomed(claim, step).prepare(claim)
    with pytest.raises(grpc.RpcError):
        dra.unprepare(claim)
    dra.restart().unprepare(claim)
    wait_until(dra.is_empty)


@pytest.mark.parametrize("comes_back", [False, True])
def test_an_unprepare_that_the_daemon_never_heard_of_leaks_nothing(make_dra, vault, comes_back):
    dra = make_dra(daemon_flags=vault.flags, GPUPOOL_TIMEOUT="500ms").start()
    claim = dra.prepared("a", "1Gi")
    write_something(dra, claim)
    dra.daemon.kill()
    dra.unprepare(claim)
    dra.kill()
    dra.daemon.start()
    assert dra.reserved(claim) == GIB and not dra.files()
    dra.settings["GPUPOOL_TIMEOUT"] = "60s"
    dra.start()
    if comes_back:
        dra.prepare(claim)
        assert dra.admin().stats().active_bytes == 0
        dra.unprepare(claim)
    wait_until(dra.is_empty)


def test_a_lease_that_has_the_claims_key_and_another_token_gives_way(make_dra):
    dra = make_dra().start()
    claim = dra.claim("a", "1Gi")
    terms = {"tenant": f"team/{uid_of(dra.cluster.namespace('team'))}", "reserve_bytes": GIB}
    dra.admin().lease(key=f"dra/{uid_of(claim)}", token_sha256=bytes.fromhex(sha256("x")), **terms)
    dra.prepare(claim)
    assert dra.guest(claim).read(write_something(dra, claim)) == b"mine"


def test_a_lease_that_cannot_be_adopted_is_not_ended_for_that(dra):
    claim = dra.prepared("a", "64Mi")
    block, state = write_something(dra, claim), dra.token_path(claim).with_suffix(".json")
    dra.kill()
    state.write_text(state.read_text().replace(f": {64 * MIB}", f": {32 * MIB}"))
    dra.start().await_audit()
    assert dra.counter("unrestored_claims") == 1 and dra.guest(claim).read(block) == b"mine"


def test_a_prepare_that_the_daemon_answers_too_late_leaks_nothing(make_dra, folder):
    faults = f"cuMemGetInfo_v2:@{folder}/stall:hold"
    dra = make_dra(gpus="t4", FAKE_CUDA_FAULTS=faults, GPUPOOL_TIMEOUT="1s").start()
    claim = dra.claim("a", "1Gi")
    (folder / "stall").touch()
    wait_until((folder / "stall.held").exists)
    assert dra.try_to_prepare(claim).error and not dra.files()
    (folder / "stall").unlink()
    dra.await_audit()
    wait_until(dra.is_empty)


def test_claims_that_ended_meanwhile_are_freed_and_no_others(dra):
    kept, deleted, replaced, released, moved = (dra.prepared(name, "2Mi") for name in "abcde")
    foreign = {"token_sha256": bytes(32), "reserve_bytes": MIB, "tenant": "a/b"}
    key = f"dra/{dra.cluster.new_uid()}"
    others = {
        dra.admin().lease(key=key, labels={"driver": "another.example"}, **foreign),
        as_tenant(dra.daemon, "other").lease(key=key, labels={"driver": "gpu.gpupool.io"}),
    }
    dra.kill()
    dra.cluster.delete(deleted)
    dra.claim("c", "2Mi")
    del released["status"]["allocation"]
    moved["status"]["allocation"]["devices"]["results"][0]["pool"] = "n2/gpu-0"
    await_sweep(dra.start())
    dra.await_audit()
    assert all(uid_of(kept) in path.name for path in dra.files()) and dra.reserved(kept)
    left = {lease.id for lease in dra.admin().leases()}
    assert len(left) == 3 and others < left and not dra.reserved(replaced)
    assert (dra.counter("freed_claims_total"), dra.counter("claims")) == (4, 1)


@pytest.mark.parametrize(
    "answer",
    [
        failure(403, "Forbidden"),
        failure(404, "NotFound", details={}),
        (404, b"404 page not found"),
        (200, b"<html>"),
        (200, {}),
        None,
    ],
)
def test_only_the_api_servers_own_word_frees_anything(dra, answer):
    claim = dra.prepared("a", "64Mi")
    publish(dra.guest(claim), "model", MIB)
    dra.kill()
    dra.cluster.delete(claim, dra.cluster.namespace("team"))
    dra.cluster.intercept = lambda *_: answer
    if answer is None:
        dra.command.append(f"--api-server=https://127.0.0.1:{dra.cluster.server.server_port}")
        dra.command.append(f"--api-ca={dra.folder}/none.crt")
    dra.start()
    wait_until(lambda: "cannot look for deleted claims" in dra.log)
    dra.await_audit()
    assert dra.reserved(claim) and len(dra.files()) == 3 and dra.admin().ListNames().names


def test_an_old_answer_does_not_free_a_claim_that_was_prepared_since(dra):
    claim = dra.prepared("a", "64Mi")
    dra.kill()
    asked, prepared = threading.Event(), threading.Event()

    def answer_late(_, path):
        if "/resourceclaims/" not in path or asked.is_set():
            return None
        asked.set()
        prepared.wait(60)
        return 200, {"metadata": claim["metadata"]}

    dra.cluster.intercept = answer_late
    dra.start()
    assert asked.wait(60)
    dra.prepare(claim)
    prepared.set()
    await_sweep(dra)
    assert dra.reserved(claim) == 64 * MIB


def test_a_deleted_namespace_loses_its_names_and_its_cache(make_dra):
    dra = make_dra(daemon_flags=["--cache-memory=256MiB"]).start()
    admin = dra.admin()
    admin.lease(
        tenant="slurm/alice", token_sha256=bytes.fromhex(sha256("x")), reserve_bytes=8 * MIB
    )
    claims = [dra.prepared("a", "8Mi", namespace=each) for each in ("kept", "deleted", "reborn")]
    for guest in (TrustedApi(dra.daemon.address, "x"), *map(dra.guest, claims)):
        publish(guest, "model", MIB)
        assert StockCache(guest).put([b"key"], [b"value"]) == [True]
    for claim in claims:
        dra.unprepare(claim)
    dra.kill()
    dra.cluster.delete(dra.cluster.namespace("deleted"))
    dra.cluster.add_namespace("reborn")
    await_sweep(dra.start())
    for listed in (admin.ListNames().names, admin.ListNamespaces().namespaces):
        assert sorted(each.tenant.split("/")[0] for each in listed) == ["kept", "slurm"]
    assert dra.counter("cleared_tenants_total") == 2


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda text: text.replace(": 1,", ": 2,")]
)
def test_a_state_that_cannot_be_read_frees_nothing_until_the_unprepare(dra, damage):
    claim, other = dra.prepared("a", "64Mi"), dra.prepared("b", "64Mi")
    state = dra.token_path(claim).with_suffix(".json")
    token = json.loads(state.read_text())["token"]
    dra.kill()
    state.write_text(damage(state.read_text()))
    dra.start().await_audit()
    assert str(state) in dra.log and token not in dra.log and dra.counter("claims") == 1
    assert dra.reserved(claim) and dra.reserved(other)
    dra.unprepare(claim)
    dra.unprepare(other)
    wait_until(dra.is_empty)


def test_it_stops_while_the_daemon_hangs(dra):
    claim = dra.prepared("a", "2Mi")
    pause(dra.daemon.process)
    dra.stop()
    dra.daemon.process.send_signal(signal.SIGCONT)
    assert dra.reserved(claim)
