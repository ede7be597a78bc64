"""gpupool-dra tells the scheduler what each device can take."""

import urllib.error

import pytest

from support.cache import StockCache
from support.dra import NAME, REGISTRATION, uid_of
from support.dra_node import publish
from support.fake_api_server import SLICES, failure
from support.paths import GIB, MIB
from support.processes import wait_until


def await_capacity(dra, size):
    wait_until(lambda: dra.capacity() == size, f"a capacity of {size}")


def await_ready(dra):
    wait_until(lambda: dra.counter("slices_current") and dra.counter("published_devices"))
    assert dra.http("/readyz") == "serving\n"


def why_not_ready(dra):
    with pytest.raises(urllib.error.HTTPError, match="503") as caught:
        dra.http("/readyz")
    return caught.value.read().decode()


def test_each_gpu_has_a_slice_and_a_pool_of_its_own(make_dra):
    dra = make_dra(gpus="t4,a100:8GiB").start()
    await_ready(dra)
    slices = dra.cluster.slices()
    assert dra.cluster.capacities() == {
        each: dra.admin().stats(each).reservable_bytes for each in dra.uuids
    }
    for index, (each, uuid, version) in enumerate(
        zip(slices, dra.uuids, ["7.5.0", "8.0.0"], strict=True)
    ):
        (owner,), (device,) = each["metadata"]["ownerReferences"], each["spec"]["devices"]
        assert (owner["kind"], owner["uid"]) == ("Node", uid_of(dra.cluster.node))
        assert (each["spec"]["driver"], each["spec"]["nodeName"]) == (NAME, "n1")
        assert (each["spec"]["pool"]["name"], device["name"]) == (
            f"n1/{uuid.lower()}",
            uuid.lower(),
        )
        assert device["attributes"]["index"] == {"int": index}
        assert device["attributes"]["computeCapability"] == {"version": version}
        assert device["attributes"]["supportsBf16"] == {"bool": index == 1}
        memory = device["capacity"]["memory"]
        steps = {"min": "2Mi", "step": "2Mi"}
        assert memory["requestPolicy"] == {"default": memory["value"], "validRange": steps}


def test_capacity_follows_what_no_claim_accounts_for(dra):
    await_capacity(dra, GIB)
    admin = dra.admin()
    outsider = admin.lease(reserve_bytes=128 * MIB)
    await_capacity(dra, GIB - 128 * MIB)
    admin.ReleaseLease(lease_id=outsider)
    await_capacity(dra, GIB)

    loader, reader = dra.prepared("loader", "512Mi"), dra.prepared("reader", "16Mi")
    publish(dra.guest(loader), "model", 256 * MIB)
    guest = dra.guest(reader)
    guest.OpenName(lease_id=guest.lease(), name="model")
    dra.unprepare(loader)
    await_capacity(dra, GIB - 256 * MIB)
    dra.unprepare(reader)
    await_capacity(dra, GIB)
    assert [each.name for each in admin.ListNames().names] == ["model"]
    assert dra.reserved(dra.prepared("all", "1Gi")) == GIB


def test_a_revoked_claims_memory_is_not_offered_twice(dra):
    await_capacity(dra, GIB)
    claim, admin = dra.prepared("a", "512Mi"), dra.admin()
    dra.await_audit()
    for _ in range(3):
        admin.RevokeLease(lease_id=admin.leases()[0].id)
        wait_until(lambda: dra.reserved(claim))
        dra.await_more("surveys_total")
    dra.await_audit()
    assert dra.counter("slice_writes_total") == 1


def test_a_model_that_outlives_its_claim_is_off_the_slice_before_that_is_unprepared(make_dra):
    dra = make_dra("--interval=5s").start()
    await_capacity(dra, GIB)
    loader, reader = dra.prepared("loader", "512Mi"), dra.prepared("reader", "16Mi")
    publish(dra.guest(loader), "model", 256 * MIB)
    guest = dra.guest(reader)
    guest.OpenName(lease_id=guest.lease(), name="model")
    dra.unprepare(loader)
    assert dra.capacity() == GIB - 256 * MIB


def test_claims_and_the_cache_change_no_slice(make_dra):
    dra = make_dra(daemon_flags=["--cache-memory=256MiB"]).start()
    await_capacity(dra, GIB)
    for number in range(8):
        claim = dra.prepared(f"claim-{number}", "64Mi")
        guest = dra.guest(claim)
        guest.allocate(guest.lease(), 3 * MIB)
        assert StockCache(guest).put([b"%d" % number], [bytes(MIB)]) == [True]
        if number % 2:
            dra.unprepare(claim)
    dra.await_audit()
    assert dra.counter("slice_writes_total") == 1
    asked = dra.cluster.count("GET", "/resourceclaims/")
    dra.await_audit()
    assert dra.cluster.count("GET", "/resourceclaims/") == asked


def test_restarts_change_no_slice(make_dra, vault):
    dra = make_dra("--interval=200ms", daemon_flags=vault.flags).start()
    dra.prepared("a", "64Mi")
    await_ready(dra)
    dra.daemon.restart()
    dra.await_more("surveys_total", 2)
    await_ready(dra.restart())
    assert [each["spec"]["pool"]["generation"] for each in dra.cluster.slices()] == [1]
    assert (dra.cluster.count("PATCH", ""), dra.cluster.count("DELETE", "")) == (2, 0)


def test_a_device_that_is_full_draining_or_away_takes_no_new_pods(dra):
    admin = dra.admin()
    await_capacity(dra, GIB)
    filler = admin.lease(reserve_bytes=GIB)
    await_capacity(dra, None)
    admin.ReleaseLease(lease_id=filler)
    await_capacity(dra, GIB)

    claim = dra.prepared("a", "64Mi")
    admin.Drain(duration={"seconds": 600})
    await_capacity(dra, None)
    dra.restart().await_audit()
    assert dra.reserved(claim) == 64 * MIB and dra.capacity() is None
    admin.Drain()
    await_capacity(dra, GIB)

    dra.daemon.kill()
    await_capacity(dra, None)
    assert "daemon" in why_not_ready(dra) and dra.log.count("cannot use the daemon") <= 2
    dra.daemon.start()
    await_capacity(dra, GIB)


def test_a_failed_gpu_takes_no_new_pods_and_the_other_does(make_dra):
    dra = make_dra(gpus="t4,t4", FAKE_CUDA_FAULTS="cuDevicePrimaryCtxRetain:1:999").start()
    await_ready(dra)
    assert list(dra.cluster.capacities()) == dra.uuids[1:]


def test_deleted_slices_come_back_and_stale_ones_go(dra):
    await_capacity(dra, GIB)
    (own,) = dra.cluster.slices()
    with dra.cluster.lock:
        for name, changes in {"old": {}, "far": {"nodeName": "n2"}, "nic": {"driver": "x"}}.items():
            dra.cluster.add(f"{SLICES}/{name}")["spec"] = own["spec"] | changes | {"devices": []}
        dra.cluster.delete(own)
        node = dra.cluster.add("/api/v1/nodes/n1")
    await_capacity(dra, GIB)
    far, nic, new = dra.cluster.slices()
    assert (far["metadata"]["name"], nic["metadata"]["name"]) == ("far", "nic")
    assert new["metadata"]["ownerReferences"][0]["uid"] == uid_of(node)


def test_a_kubelet_that_has_restarted_gets_the_slices_at_once(make_dra):
    """The regular check would come later than the test gives up."""
    dra = make_dra("--interval=3s").start()
    await_capacity(dra, GIB)
    dra.cluster.delete(*dra.cluster.slices())
    dra.call(REGISTRATION, "NotifyRegistrationStatus", plugin_registered=True)
    await_capacity(dra, GIB)


def test_without_the_feature_gate_nothing_is_published(make_dra, cluster):
    cluster.has_gate = False
    dra = make_dra().start()
    wait_until(lambda: cluster.count("PATCH", "") > 1)
    assert cluster.count("PATCH", "") == cluster.count("PATCH", "dryRun=All")
    assert dra.log.count("DRAConsumableCapacity") == 1
    assert "DRAConsumableCapacity" in why_not_ready(dra)
    cluster.has_gate = True
    await_ready(dra)

    cluster.has_gate = False
    dra.admin().lease(reserve_bytes=64 * MIB)
    wait_until(lambda: dra.counter("feature_gate_missing") and not cluster.slices())


def test_it_publishes_once_the_api_server_takes_its_new_token(make_dra, cluster):
    cluster.intercept = lambda *_: failure(403, "Forbidden")
    dra = make_dra().start()
    wait_until(lambda: "403: it is Forbidden" in dra.log)
    assert "not published" in why_not_ready(dra) and dra.counter("api_failures_total") > 0
    cluster.set_token("second")
    cluster.intercept = lambda *_: None
    await_ready(dra)
