"""gpupool-dra prepares and unprepares claims for the kubelet."""

import json
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.dra import NAME, PLUGIN, REGISTRATION, reference_to, uid_of
from support.dra_node import publish
from support.fake_api_server import failure
from support.paths import GIB, MIB
from support.processes import pause, wait_until
from support.wire import refused


def test_it_registers_and_only_its_own_user_can_call_it(dra):
    info = dra.call(REGISTRATION, "GetInfo")
    assert (info.type, info.name, info.endpoint) == ("DRAPlugin", NAME, str(dra.service_socket))
    assert info.supported_versions == ["v1.DRAPlugin"]
    dra.call(REGISTRATION, "NotifyRegistrationStatus", plugin_registered=True)
    assert dra.counter("registered") == 1
    dra.call(REGISTRATION, "NotifyRegistrationStatus", error="too\nold")
    wait_until(lambda: "registration_refused" in dra.log)
    assert dra.counter("registered") == 0 and "\nold" not in dra.log
    for path in (dra.service_socket, dra.registration_socket, dra.claims_folder):
        assert path.stat().st_mode & 0o077 == 0


def test_a_claim_becomes_a_reservation_and_a_cdi_file(make_dra, vault):
    dra = make_dra("--client-timeout=90s", gpus="t4", daemon_flags=vault.flags).start()
    claim = dra.claim("model", "1Gi")
    (result,) = claim["status"]["allocation"]["devices"]["results"]
    (device,) = dra.prepare(claim)
    assert (device.pool_name, device.device_name) == (result["pool"], result["device"])
    assert (device.request_names, device.share_id) == (["gpu"], result["shareID"])
    assert device.cdi_device_ids == [f"{NAME}/claim={uid_of(claim)}", f"nvidia.com/gpu={dra.uuid}"]

    (lease,) = dra.admin().leases()
    assert (lease.reserve_bytes, lease.external, lease.ttl.seconds) == (GIB, True, 24 * 3600)
    assert lease.tenant == f"team/{uid_of(dra.cluster.namespace('team'))}"
    assert lease.labels["claim"] == "model"

    spec = json.loads(dra.cdi_path(claim).read_text())
    assert (spec["cdiVersion"], spec["kind"]) == ("0.7.0", f"{NAME}/claim")
    assert spec["devices"][0]["name"] == uid_of(claim)
    assert dra.variables(claim) == {
        "GPUPOOL_SERVERS": dra.daemon.address,
        "GPUPOOL_TOKEN_FILE": f"/run/gpupool-claims/{uid_of(claim)}.token",
        "GPUPOOL_TIMEOUT": "90000ms",
        "GPUPOOL_VAULTS": f"{dra.admin().ListDevices().instance_id}@{dra.daemon.address}",
        "NVIDIA_GPU_MEMORY_REQUEST": "1024",
        "NVIDIA_GPU_MEMORY_LIMIT": "1024",
    }
    edits = dra.edits(claim)
    assert edits["additionalGids"] == [7411]
    assert edits["mounts"][0]["hostPath"] == str(dra.daemon.folder)
    assert all("ro" in mount["options"] for mount in edits["mounts"])
    token = dra.token_path(claim).read_text()
    assert token not in dra.cdi_path(claim).read_text() + dra.log
    assert stat.S_IMODE(dra.token_path(claim).with_suffix(".json").stat().st_mode) == 0o600

    guest = dra.guest(claim)
    guest.allocate(guest.lease(), GIB)
    dra.unprepare(claim)
    assert dra.is_empty() and dra.admin().stats().active_bytes == 0
    with refused("UNAUTHENTICATED"):
        guest.lease()


@pytest.mark.parametrize(("gpus", "flags"), [(None, []), ("t4", ["--gpu-cdi-kind="])])
def test_no_gpu_is_asked_of_nvidia_where_it_has_none(make_dra, gpus, flags):
    dra = make_dra(*flags, gpus=gpus).start()
    claim = dra.claim("a", "2Mi")
    assert dra.prepare(claim)[0].cdi_device_ids == [f"{NAME}/claim={uid_of(claim)}"]
    assert "GPUPOOL_VAULTS" not in dra.variables(claim)


def test_the_token_reaches_the_claims_bytes_and_its_namespaces_names(dra):
    large, small = dra.prepared("large", "256Mi"), dra.prepared("small", "16Mi")
    stranger = dra.guest(dra.prepared("large", "16Mi", namespace="others"))
    publish(dra.guest(large), "model", 200 * MIB)
    guest = dra.guest(small)
    assert guest.OpenName(lease_id=guest.lease(), name="model").allocations
    guest.allocate(guest.lease(), 16 * MIB)
    with refused("RESOURCE_EXHAUSTED", reason="QUOTA_EXCEEDED"):
        guest.allocate(guest.lease(), MIB)
    with refused("NOT_FOUND"):
        stranger.OpenName(lease_id=stranger.lease(), name="model")


def test_results_on_one_gpu_are_one_lease_and_one_token_serves_all(make_dra):
    dra = make_dra(gpus="t4,t4,t4").start()
    first, second, _ = dra.uuids
    result = dra.cluster.result
    claim = dra.cluster.add_claim(
        "wide",
        result(first, "100Mi", request="a"),
        result("nic-0", "1", driver="another.example"),
        result(first, "20Mi", request="b/fallback"),
        result(second, "64Mi", request="c"),
    )
    devices = dra.prepare(claim)
    assert [each.request_names for each in devices] == [["a"], ["b"], ["c"]]
    assert [each.cdi_device_ids[1].split("=")[1] for each in devices] == [first, first, second]
    uid = uid_of(claim)
    assert dra.reservations() == {(uid, first): 120 * MIB, (uid, second): 64 * MIB}
    assert dra.variables(claim)["NVIDIA_GPU_MEMORY_LIMIT"] == "120"
    seen = dra.guest(claim).ListDevices().devices
    assert [each.properties.uuid for each in seen] == [first, second]


def test_both_calls_can_be_repeated(dra):
    claim = dra.claim("a", "64Mi")
    devices, guest = dra.prepare(claim), dra.guest(claim)
    block, token = guest.allocate(guest.lease(), MIB), dra.token_path(claim).stat()
    assert dra.prepare(claim) == devices
    assert dra.token_path(claim).stat().st_ino == token.st_ino
    assert guest.read(block) == bytes(MIB) and len(dra.reservations()) == 1

    dra.cluster.intercept = lambda *_: failure(500, "InternalError")
    assert "500" in dra.try_to_prepare(claim).error
    assert guest.read(block) == bytes(MIB)
    for _ in range(2):
        dra.unprepare(claim)
        assert dra.is_empty()


def test_a_claim_that_was_allocated_anew_gets_its_new_size_and_a_new_token(dra):
    claim = dra.prepared("a", "64Mi")
    old = dra.guest(claim)
    dra.prepared("a", "32Mi", uid=uid_of(claim))
    assert dra.reserved(claim) == 32 * MIB
    with refused("UNAUTHENTICATED"):
        old.lease()


@pytest.mark.parametrize(
    ("size", "reserved"), [("4194304", 4), ("4096Ki", 4), ("10M", 10), ("1e8", 96), ("1Gi", 1024)]
)
def test_every_form_of_a_quantity_is_read(dra, size, reserved):
    assert dra.reserved(dra.prepared("a", size)) == reserved * MIB


def test_a_claim_that_cannot_be_had_is_refused_with_the_cause_and_leaves_nothing(dra):
    sizes = ["0", "-1", "100m", "1.5Gi", "", "8Ei", "1e99", "1GB", "9" * 30, "1Gi\n"]
    cases = [({"consumedCapacity": {"memory": size}}, "not an amount") for size in sizes]
    for changes, words in [
        *cases,
        ({"consumedCapacity": None}, "DRAConsumableCapacity"),
        ({"adminAccess": True}, "adminAccess"),
        ({"pool": "n2/gpu-0"}, "not on this node"),
        ({"pool": "n1/gpu-0", "device": "gpu-0"}, "no device gpu-0"),
        ({"device": "../x"}, "lacks"),
        ({"driver": "another.example"}, "has not been given"),
    ]:
        claim = dra.cluster.add_claim("a", dra.cluster.result(dra.uuid, "2Mi", **changes))
        answer = dra.try_to_prepare(claim)
        assert words in answer.error and "\n" not in answer.error and not answer.devices, changes
        assert dra.is_empty()

    many = dra.cluster.add_claim("a", *[dra.cluster.result(dra.uuid, "2Mi")] * 33)
    assert "more than 32" in dra.try_to_prepare(many).error
    replacement = dra.claim("a", "2Mi")
    assert "replaced" in dra.try_to_prepare(many).error
    dra.cluster.delete(replacement)
    assert "NotFound" in dra.try_to_prepare(replacement).error
    assert dra.is_empty()


def test_names_from_the_kubelet_reach_neither_a_path_nor_a_url(dra):
    claim = dra.claim("a", "2Mi")
    (bystander := dra.claims_folder.parent / "x.json").touch()
    for change in [
        *({"uid": uid} for uid in ("", "../x", uid_of(claim).upper(), "x" * 5000)),
        *({"name": name} for name in ("", "..", "a/../../secrets", "a?watch=1", "a" * 254)),
        *({"namespace": name} for name in ("", "a.b", "-a", "a" * 64)),
    ]:
        bad = {"metadata": claim["metadata"] | change}
        assert "the claim's" in dra.try_to_prepare(bad).error
        dra.unprepare(bad)
    assert bystander.exists() and dra.cluster.count("GET", "/namespaces/") == 0


def test_each_claim_of_a_call_has_its_own_answer(dra):
    claims = [dra.claim("a", "512Mi"), dra.claim("b", "1Gi"), dra.claim("c", "512Mi")]
    references = list(map(reference_to, claims))
    answers = dra.call(PLUGIN, "NodePrepareResources", claims=references).claims
    assert [bool(answers[uid_of(each)].error) for each in claims] == [False, True, False]
    assert (dra.counter("prepares_total"), dra.counter("prepare_failures_total")) == (3, 1)
    assert len(dra.call(PLUGIN, "NodeUnprepareResources", claims=references).claims) == 3
    assert dra.is_empty() and not dra.call(PLUGIN, "NodePrepareResources").claims
    with refused("INVALID_ARGUMENT", "at most 1024"):
        dra.call(PLUGIN, "NodePrepareResources", claims=references * 400)


def test_a_prepare_that_loses_a_race_leaves_nothing_and_succeeds_later(make_dra):
    dra = make_dra(gpus="t4:2GiB,t4:2GiB").start()
    claim = dra.cluster.add_claim("a", *(dra.cluster.result(each, "512Mi") for each in dra.uuids))
    admin = dra.admin()
    rival = admin.lease(device="1", reserve_bytes=admin.stats("1").reservable_bytes)
    assert "512MiB" in dra.try_to_prepare(claim).error
    assert dra.is_empty()
    admin.ReleaseLease(lease_id=rival)
    assert len(dra.prepare(claim)) == 2


def test_a_prepare_that_cannot_write_its_cdi_file_leaves_nothing(dra):
    dra.cdi_folder.rmdir()
    dra.cdi_folder.touch()
    assert str(dra.cdi_folder) in dra.try_to_prepare(dra.claim("a", "2Mi")).error
    assert not dra.reservations() and not list(dra.claims_folder.iterdir())


def test_it_still_registers_while_the_api_server_and_the_daemon_hang(dra):
    claim, abandoned = dra.claim("a", "2Mi"), dra.claim("b", "2Mi")
    released = threading.Event()
    dra.cluster.intercept = lambda *_: released.wait(60) and None
    pause(dra.daemon.process)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(dra.prepare, claim)
        wait_until(lambda: dra.cluster.count("GET", "/namespaces/team"))
        with pytest.raises(grpc.RpcError):
            dra.try_to_prepare(abandoned, timeout=0.2)
        assert dra.call(REGISTRATION, "GetInfo").name == NAME
        assert dra.http("/healthz") == "serving\n" and not waiting.done()
        released.set()
        dra.daemon.process.send_signal(signal.SIGCONT)
        waiting.result()
    dra.unprepare(claim)
    assert dra.is_empty()
