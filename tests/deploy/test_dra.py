"""The real scheduler places pods by what gpupool-dra publishes, under the chart's RBAC."""

import contextlib
import itertools
import json
import os
import tempfile
from pathlib import Path

import installs
import pytest
from cluster import api_server, control_plane
from containers import LIMITS, LOCKED_DOWN, Podman
from kubelet import GROUP, Kubelet
from release import Release

from support.dra import NAME, PREPARE_STEPS, UNPREPARE_STEPS, tenant_flags, uid_of
from support.fake_api_server import capacity_of
from support.paths import BUILD, GIB, MIB, ROOT
from support.processes import fake_driver, wait_until
from support.vault import Vault

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
NUMBERS = itertools.count()

# Prints the value of each line of its input, or the status of its error.
PROGRAM = """
import gpupool, os, sys
GIB = 1 << 30
device = gpupool.connect().device()
lease = device.lease()
def load(size):
    name = lease.open_name("model", "create", mapped=True)
    assert name.writer
    buffer = lease.alloc(size, mapped=True)
    buffer.write(b"weights")
    name.seal([buffer])
    return name
for line in sys.stdin:
    try:
        print(eval(line))
    except gpupool.Error as error:
        print(type(error).__name__)
os._exit(0)
"""
OPEN = "len((model := lease.open_name('model', mapped=True)).buffers[0])"
READ = "model.buffers[0].read(7)"


def install(kubectl):
    """No node has the label that the chart's own pods want."""
    kubectl("apply", "-f", ROOT / "docker/kubernetes/namespace.yaml")
    for name in ("n1", "n2"):
        kubectl.add_node(name)
    Release(kubectl).install()
    return kubectl


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as kubectl:
        yield install(kubectl)


class Cluster:
    def __init__(self, kubectl, launch, folder, stack):
        self.kubectl, self.launch, self.folder, self.stack = kubectl, launch, folder, stack
        self.nodes = {}

    def add_node(self, name, gpus, size):
        own = Path(tempfile.mkdtemp(dir=self.folder))
        vault = Vault(own / "vault").start()
        self.stack.callback(vault.stop)
        settings = fake_driver(gpus, FAKE_CUDA_STATE=own / "gpus")
        flags = (f"--device-memory={size}", f"--socket-group={GROUP}", *vault.flags)
        daemon = self.launch(*flags, *tenant_flags(own), **settings)
        os.chown(daemon.folder, GROUP, GROUP)
        daemon.folder.chmod(0o770)
        node = self.nodes[name] = Kubelet(self.kubectl, name, own / "kubelet", daemon, settings)
        self.stack.callback(node.stop)
        return node.start()

    def await_capacities(self, **wanted):
        def capacities():
            found = {}
            for each in self.kubectl.list("resourceslices"):
                sizes = found.setdefault(each["spec"]["nodeName"], [])
                sizes += map(capacity_of, each["spec"]["devices"])
            return found

        wait_until(lambda: capacities() == wanted, f"capacities of {wanted}")

    def add_namespace(self):
        name = f"team-{next(NUMBERS)}"
        metadata = {"name": name, "labels": RESTRICTED}
        self.kubectl.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        wait_until(lambda: self.kubectl.list("serviceaccounts", name))
        return name

    def add_pod(self, namespace, *sizes, selector=None):
        """With a request for each size, each on a GPU of its own."""
        metadata = {"name": f"pod-{next(NUMBERS)}", "namespace": namespace}
        requests = []
        for number, size in enumerate(sizes):
            exactly = {"deviceClassName": "gpupool"}
            exactly |= {"capacity": {"requests": {"memory": size}}} if size else {}
            exactly |= {"selectors": [{"cel": {"expression": selector}}]} if selector else {}
            requests.append({"name": f"gpu-{number}", "exactly": exactly})
        apart = [{"distinctAttribute": f"{NAME}/uuid"}] if len(sizes) > 1 else []
        locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        user = {"runAsNonRoot": True, "runAsUser": 1000 + next(NUMBERS)}
        container = {"name": "main", "image": "none", "securityContext": locked}
        self.kubectl.create(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceClaimTemplate",
                "metadata": metadata,
                "spec": {"spec": {"devices": {"requests": requests, "constraints": apart}}},
            },
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": metadata,
                "spec": {
                    "resourceClaims": [
                        {"name": "a", "resourceClaimTemplateName": metadata["name"]}
                    ],
                    "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
                    "containers": [container | {"resources": {"claims": [{"name": "a"}]}}],
                },
            },
        )
        return Pod(self, **metadata)


class Pod:
    def __init__(self, cluster, name, namespace):
        self.cluster, self.kubectl, self.name, self.namespace = (
            cluster,
            cluster.kubectl,
            name,
            namespace,
        )
        self.process = None
        cluster.stack.callback(self.delete)

    def get(self):
        return self.kubectl.get("pod", self.name, self.namespace)

    def placed(self):
        self.node_name = wait_until(lambda: self.get()["spec"].get("nodeName"), "a node")
        self.node = self.cluster.nodes[self.node_name]
        (status,) = self.get()["status"]["resourceClaimStatuses"]
        self.claim = self.kubectl.get("resourceclaim", status["resourceClaimName"], self.namespace)
        return self

    def kept_waiting(self):
        wait_until(lambda: "cannot allocate all claims" in json.dumps(self.get()["status"]))
        assert "nodeName" not in self.get()["spec"]
        return self

    def prepared(self):
        self.devices = self.placed().node.prepare(self.claim)
        return self

    def started(self):
        self.process = self.prepared().node.run_container(self.get(), self.devices, PROGRAM)
        self.cluster.stack.enter_context(self.process)
        return self

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def delete(self):
        at_once = ("--force", "--grace-period=0", "--ignore-not-found")
        self.kubectl("delete", "pod", self.name, f"--namespace={self.namespace}", *at_once)

    def end(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.node.unprepare(self.claim)
        self.delete()


@pytest.fixture
def cluster(kubectl, launch, folder):
    with contextlib.ExitStack() as stack:
        yield Cluster(kubectl, launch, folder, stack)
    kubectl("delete", "resourceslices", "--all")


def test_pods_are_placed_kept_waiting_and_then_placed_by_bytes(cluster):
    small, large = cluster.add_node("n1", "t4", "12GiB"), cluster.add_node("n2", "h100", "40GiB")
    cluster.await_capacities(n1=[12 * GIB], n2=[40 * GIB])
    team = cluster.add_namespace()
    first = cluster.add_pod(team, "30Gi").prepared()
    second = cluster.add_pod(team, "11Gi").prepared()
    third = cluster.add_pod(team, "10G").prepared()
    assert [each.node_name for each in (first, second, third)] == ["n2", "n1", "n2"]
    assert sorted(large.reservations().values()) == [9538 * MIB, 30 * GIB]
    waiting = cluster.add_pod(team, "10Gi").kept_waiting()
    second.end()
    assert waiting.prepared().node is small

    # The scheduler knows of a client without a claim only through the capacity.
    outsider = small.admin().lease(reserve_bytes=2 * GIB)
    cluster.await_capacities(n1=[10 * GIB], n2=[40 * GIB])
    waiting = cluster.add_pod(team, "2Gi").kept_waiting()
    small.admin().ReleaseLease(lease_id=outsider)
    assert waiting.prepared().node is small
    assert sum(small.reservations().values()) == 12 * GIB

    first.end()
    large.admin().Drain(duration={"seconds": 600})
    cluster.await_capacities(n1=[12 * GIB])
    waiting = cluster.add_pod(team, "1Gi").kept_waiting()
    large.admin().Drain()
    assert waiting.prepared().node is large
    assert (small.counter("api_failures_total"), large.counter("api_failures_total")) == (0, 0)


def test_a_claim_can_select_gpus_take_two_or_take_all_of_one(cluster):
    node = cluster.add_node("n1", "t4,a100", "8GiB")
    cluster.await_capacities(n1=[8 * GIB] * 2)
    t4, a100 = (node.admin().stats(index).uuid for index in "01")
    team = cluster.add_namespace()
    recent = f'device.attributes["{NAME}"].computeCapability.isGreaterThan(semver("7.5.0"))'
    for sizes, selector, wanted in [
        (["1Gi"], recent, {a100: GIB}),
        ([None], f'!device.attributes["{NAME}"].supportsBf16', {t4: 8 * GIB}),
        (["5Gi", "5Gi"], None, {t4: 5 * GIB, a100: 5 * GIB}),
    ]:
        pod = cluster.add_pod(team, *sizes, selector=selector).prepared()
        assert {uuid: size for (_, uuid), size in node.reservations().items()} == wanted
        pod.end()


def test_the_api_server_takes_the_smallest_capacities_and_a_restart_rewrites_nothing(cluster):
    node = cluster.add_node("n1", "t4", "1GiB")
    for left in (4 * MIB, 2 * MIB):
        node.admin().lease(reserve_bytes=node.admin().stats().reservable_bytes - left)
        cluster.await_capacities(n1=[left])
    node.restart().await_audit()
    assert node.http("/readyz") == "serving\n" and node.counter("slice_writes_total") == 0
    cluster.kubectl("delete", "resourceslices", "--all")
    cluster.await_capacities(n1=[2 * MIB])
    assert cluster.add_pod(cluster.add_namespace(), "1").prepared().node is node


def test_pods_share_a_name_within_their_namespace_across_crashes(cluster):
    node = cluster.add_node("n1", "h100", "16GiB")
    team, others = cluster.add_namespace(), cluster.add_namespace()
    loader = cluster.add_pod(team, "10Gi").started()
    reader = cluster.add_pod(team, "1Gi").started()
    stranger = cluster.add_pod(others, "1Gi").started()
    assert loader.ask("len((kept := load(2 * GIB)).buffers)") == "1"
    assert (reader.ask(OPEN), reader.ask(READ)) == (str(2 * GIB), "b'weights'")
    assert reader.ask("os.getuid() >= 1000, os.getgroups()") == f"(True, [{GROUP}])"
    assert reader.ask("lease.alloc(2 * GIB)") == "QuotaExceededError"
    assert stranger.ask(OPEN) == "NotFoundError"
    assert stranger.ask("device.names(), device.allocations()") == "([], [])"
    block = reader.ask("model.buffers[0].allocation_id")
    assert stranger.ask(f"lease.hold({block})") == "NotFoundError"
    without_token = "os.environ.pop('GPUPOOL_TOKEN_FILE') and gpupool.connect().device().lease()"
    assert stranger.ask(without_token) == "UnauthenticatedError"

    def measured():
        return {
            each.key for each in node.admin().leases() if each.used_bytes + each.uncertain_bytes
        }

    wait_until(lambda: f"dra/{uid_of(reader.claim)}" in measured(), "a report of its context")

    loader.end()
    cluster.await_capacities(n1=[14 * GIB])
    node.daemon.restart()
    node.restart()
    assert reader.ask(READ) == "b'weights'"
    late = cluster.add_pod(team, "1Gi").started()
    assert (late.ask(OPEN), late.ask(READ)) == (str(2 * GIB), "b'weights'")
    for pod in (reader, late, stranger):
        pod.end()
    cluster.await_capacities(n1=[16 * GIB])

    assert len(node.admin().ListNames().names) == 1
    cluster.kubectl("delete", "namespace", team)
    node.restart()
    wait_until(lambda: node.admin().stats().active_bytes == 0, "the name to go")


def test_a_container_runtime_applies_the_cdi_file(cluster, folder):
    node = cluster.add_node("n1", "t4", "1GiB")
    (device,) = cluster.add_pod(cluster.add_namespace(), "64Mi").prepared().devices
    (root := folder / "image").mkdir()
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    # Debian's podman is too old for this version of CDI.
    program = installs.from_conda_forge("podman=5", "podman")
    podman = Podman(folder, program)
    script = "echo hello | /build/bin/gpupool put - --name text; /build/bin/gpupool get text -"
    output = podman(
        *("--storage-driver=vfs", f"--cdi-spec-dir={node.cdi_folder}", "run", "--rm", *LIMITS),
        *("--network=none", "--log-driver=k8s-file", "--user=1000:1000", *LOCKED_DOWN),
        *("--volume=/usr:/usr:ro", f"--volume={BUILD}:/build:ro"),
        *(f"--device={device.cdi_device_ids[0]}", "--rootfs", root, "/bin/sh", "-ec", script),
        PATH=f"{program.parent}:{os.environ['PATH']}",
    )
    assert output.endswith("hello\n")


@pytest.mark.parametrize("victim", ["driver", "daemon", "both"])
def test_a_claim_comes_through_a_kill_between_each_two_steps(cluster, victim):
    node = cluster.add_node("n1", "t4", "4GiB")

    def kill():
        if victim != "daemon":
            node.kill()
        if victim != "driver":
            node.daemon.restart()
        if victim != "daemon":
            node.start()

    cluster.await_capacities(n1=[4 * GIB])
    team = cluster.add_namespace()
    kill()
    pod = cluster.add_pod(team, "4Gi").placed()
    kill()
    pod.prepared()
    kill()
    pod.started()
    assert pod.ask("(mine := lease.alloc(GIB)).write(b'mine')") == "None"
    kill()
    assert pod.ask("mine.read(4)") == "b'mine'"
    waiting = cluster.add_pod(team, "4Gi").kept_waiting()
    kill()
    node.unprepare(pod.claim)
    kill()
    pod.end()
    kill()
    waiting.prepared()
    assert list(node.reservations().values()) == [4 * GIB]

    node.kill()
    waiting.delete()
    wait_until(lambda: not cluster.kubectl.list("resourceclaims", team), "the claim to go")
    node.start()
    wait_until(lambda: not node.reservations() and not node.files(), "the claim to be freed")
    cluster.await_capacities(n1=[4 * GIB])


def test_a_claim_comes_through_a_kill_at_each_step_within_a_call(cluster):
    node = cluster.add_node("n1", "t4", "4GiB")
    pod = cluster.add_pod(cluster.add_namespace(), "4Gi").placed()
    for step in PREPARE_STEPS | UNPREPARE_STEPS:
        node.kill()
        node.start_doomed(pod.claim, step)
        with pytest.raises(AssertionError, match="Unavailable"):
            node.prepare(pod.claim)
            node.unprepare(pod.claim)
        node.daemon.restart()
        node.restart().prepare(pod.claim)
        guest = node.guest(pod.claim)
        assert guest.allocate(guest.lease(), MIB) and len(node.reservations()) == 1
        node.unprepare(pod.claim)
        assert not node.reservations() and not node.files()


def test_without_the_feature_gate_it_says_so_and_publishes_nothing(launch, folder, tmp_path):
    with api_server(tmp_path, flags=()) as kubectl, contextlib.ExitStack() as stack:
        node = Cluster(install(kubectl), launch, folder, stack).add_node("n1", "t4", "1GiB")
        wait_until(lambda: "turn on the feature gate DRAConsumableCapacity" in node.log)
        assert not kubectl.list("resourceslices") and node.counter("slice_writes_total") == 0


def test_it_trusts_no_api_server_that_its_ca_has_not_signed(cluster, certified):
    node = cluster.add_node("n1", "t4", "1GiB")
    node.command.append(f"--api-ca={certified[0].cert}")
    node.restart()
    wait_until(lambda: "certificate" in node.log)
    assert node.counter("slices_current") == 0
