"""A real API server judges the manifests, and podman runs the pods that it has stored."""

import json
import re
import shutil
import sys
from pathlib import Path

import installs
import pytest
from cluster import Node, api_server
from containers import resolving_to_loopback, seconds, unprivileged
from release import RUNTIME_CLASS, STRICT

from support.paths import CLI, ROOT
from support.processes import check, run, wait_until

NAME = "gpupool.gpupool.svc.cluster.local"


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    """A copy, with its secrets made as the docs say."""
    folder = tmp_path_factory.mktemp("manifests") / "kubernetes"
    shutil.copytree(ROOT / "docker/kubernetes", folder, ignore=shutil.ignore_patterns("secrets"))
    check(CLI, "init", folder / "secrets", "--host", NAME)
    section = check(CLI, "token", "example", "--output", folder / "secrets/example.token")
    with (folder / "secrets/gpupoold.ini").open("a") as config:
        config.write(section)
    return folder


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, manifests):
    with api_server(tmp_path_factory.mktemp("cluster")) as kubectl:
        kubectl("apply", *STRICT, "-k", manifests)
        # A cluster's controllers and NVIDIA's operator would make these two.
        kubectl("create", "serviceaccount", "default", "--namespace=gpupool")
        kubectl("create", "-f", "-", stdin_text=json.dumps(RUNTIME_CLASS))
        token = f"--from-file=token={manifests}/secrets/example.token"
        kubectl("create", "secret", "generic", "gpupool-example", "--namespace=gpupool", token)
        kubectl("apply", *STRICT, "-f", ROOT / "docker/example/pod.yaml")
        print(kubectl("version"))
        yield kubectl


@pytest.fixture
def template(kubectl):
    return kubectl.get("daemonset", "gpupool")["spec"]["template"]


@pytest.fixture
def vault_template(kubectl):
    return kubectl.get("daemonset", "gpupool-vault")["spec"]["template"]


@pytest.fixture
def node(kubectl, podman, folder):
    return Node(kubectl, podman, folder)


def port_numbers(template):
    (container,) = template["spec"]["containers"]
    return {port["name"]: port["containerPort"] for port in container["ports"]}


def test_the_manifests_and_the_chart_have_one_source(tmp_path):
    helm = installs.from_conda_forge("kubernetes-helm", "helm")
    for name in ("docker", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("secrets"))
    tool = (sys.executable, tmp_path / "tools/manifests.py", f"--helm={helm}")
    check(*tool, "--check")
    for name in ("helm/gpupool/values.yaml", "grafana/alerts.yaml"):
        path = tmp_path / "docker" / name
        path.write_text(path.read_text().replace("critical", "other"))
        assert "is out of date" in run(*tool, "--check").stderr
        check(*tool)
        check(*tool, "--check")


@pytest.mark.parametrize(
    ("field", "typo"),
    [("readinessProbe", "readynessProbe"), ("clusterIP", "clusterIp"), ("policyTypes", "types")],
)
def test_an_unknown_field_is_refused(kubectl, manifests, field, typo):
    text = kubectl("kustomize", manifests)
    apply = ("apply", *STRICT, "--dry-run=server", "-f", "-")
    kubectl(*apply, stdin_text=text)
    result = kubectl.attempt(*apply, stdin_text=text.replace(f" {field}:", f" {typo}:"))
    assert result.returncode != 0 and re.search(rf'unknown field "[^"]*{typo}"', result.stderr)


def test_the_manuals_patch_keeps_the_daemons_from_rolling(kubectl, manifests, tmp_path):
    folder = shutil.copytree(manifests, tmp_path / "patched")
    patch = re.search(r"^patches:[^`]*", (ROOT / "docs/kubernetes.md").read_text(), re.M)[0]
    with (folder / "kustomization.yaml").open("a") as kustomization:
        kustomization.write(patch)
    objects = json.loads(kubectl("apply", *STRICT, "--dry-run=server", "-ojson", "-k", folder))
    sets = [each["spec"] for each in objects["items"] if each["kind"] == "DaemonSet"]
    assert [each["updateStrategy"]["type"] for each in sets] == ["OnDelete", "OnDelete"]


def test_the_namespace_admits_the_daemons_pod(kubectl, template):
    def create_in(namespace):
        pod = {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
        pod["metadata"] = {"name": "daemon", "namespace": namespace}
        return kubectl.attempt(
            "create", *STRICT, "--dry-run=server", "-f-", stdin_text=json.dumps(pod)
        )

    assert create_in("gpupool").returncode == 0
    kubectl("create", "namespace", "guarded")
    kubectl("label", "namespace", "guarded", "pod-security.kubernetes.io/enforce=baseline")
    kubectl("create", "serviceaccount", "default", "--namespace=guarded")
    assert "hostPath" in create_in("guarded").stderr


def test_the_objects_agree(kubectl, template):
    strategy = kubectl.get("daemonset", "gpupool")["spec"]["updateStrategy"]
    assert (strategy["type"], strategy["rollingUpdate"]["maxSurge"]) == ("RollingUpdate", 0)
    labels, ports = template["metadata"]["labels"], port_numbers(template)
    service = kubectl.get("service", "gpupool")["spec"]
    assert (service["clusterIP"], service["selector"]) == ("None", labels)
    # A headless Service translates no port.
    assert {port["targetPort"]: port["port"] for port in service["ports"]} == ports
    policy = kubectl.get("networkpolicy", "gpupool")["spec"]
    assert policy["podSelector"]["matchLabels"] == labels
    assert {port["port"] for rule in policy["ingress"] for port in rule["ports"]} == set(ports)
    (drain,) = re.findall(
        r"--drain-timeout=(\S+)", " ".join(template["spec"]["containers"][0]["args"])
    )
    assert seconds(drain) + 10 <= template["spec"]["terminationGracePeriodSeconds"]


def test_the_vault_stands_apart_from_the_daemon_and_its_clients(kubectl, template, vault_template):
    def host_paths(spec):
        return {Path(each["hostPath"]["path"]) for each in spec["volumes"] if "hostPath" in each}

    assert kubectl.get("daemonset", "gpupool-vault")["spec"]["updateStrategy"]["type"] == "OnDelete"
    labels, spec = vault_template["metadata"]["labels"], vault_template["spec"]
    assert not kubectl.get("service", "gpupool")["spec"]["selector"].items() <= labels.items()
    policy = kubectl.get("networkpolicy", "gpupool-vault")["spec"]
    assert policy["podSelector"]["matchLabels"] == labels and "ingress" not in policy
    assert "runtimeClassName" not in spec
    for key in ("nodeSelector", "tolerations", "priorityClassName"):
        assert spec[key] == template["spec"][key]
    (folder,) = host_paths(spec)
    (clients_folder,) = host_paths(kubectl.get("pod", "gpupool-example")["spec"])
    assert not folder.is_relative_to(clients_folder)


def test_a_replaced_pod_is_probed_every_second_until_it_is_ready(template):
    (container,) = template["spec"]["containers"]
    for probe in (container["startupProbe"], container["readinessProbe"]):
        assert (probe["periodSeconds"], probe["successThreshold"]) == (1, 1)
        assert "initialDelaySeconds" not in probe


def test_only_the_daemons_files_reach_the_cluster_and_none_reaches_git(kubectl):
    assert set(kubectl.get("secret", "gpupool")["data"]) == {"gpupoold.ini", "tls.crt", "tls.key"}
    assert (
        run("git", "-C", ROOT, "check-ignore", "docker/kubernetes/secrets/ca.key").returncode == 0
    )


def test_the_pods_run_and_a_daemon_whose_vault_is_missing_drains(kubectl, node, template):
    daemon = node.run_pod(template["spec"]).until_it_says("is ready")
    assert daemon.privileges() == unprivileged(7411)

    def probe(kind):
        request = template["spec"]["containers"][0][f"{kind}Probe"]["httpGet"]
        return daemon.http(port_numbers(template)[request["port"]], request["path"])[0]

    assert (probe("startup"), probe("readiness"), probe("liveness")) == (200, 200, 200)
    client = node.run_pod(kubectl.get("pod", "gpupool-example")["spec"]).until_it_says("verified")
    assert "mapped for GPU 0" in client.log and client.privileges() == unprivileged(1000)

    daemon.signal("TERM")
    wait_until(lambda: probe("readiness") == 503, "the drain")
    assert probe("liveness") == 200
    client.signal("TERM")
    assert (client.wait(), daemon.wait()) == (0, 0)


def test_a_client_finds_the_daemon_by_the_services_name(podman, node, template, manifests):
    daemon = node.run_pod(template["spec"]).until_it_says("is ready")
    client = podman.start(
        *(
            "--user=0",
            resolving_to_loopback(NAME, node.folder),
            f"--volume={manifests}/secrets:/mnt:ro",
        ),
        *("--env=GPUPOOL_TLS_CA=/mnt/ca.crt", "--env=GPUPOOL_TOKEN_FILE=/mnt/example.token"),
        f"--env=GPUPOOL_SERVERS=dns:{NAME}:{port_numbers(template)['grpc']}",
        *("--entrypoint=gpupool", "gpupool", "devices"),
        network=f"container:{daemon.name}",
    )
    assert "T4" in client.output()


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_a_pod_takes_over_the_last_ones_leases_and_bytes(
    kubectl, node, template, vault_template, manifests, signal
):
    token = (manifests / "secrets/example.token").read_text().strip()

    def shell(daemon, script):
        return daemon.exec("env", f"GPUPOOL_TOKEN={token}", "bash", "-ec", script)

    def mapped(daemon):
        blocks = json.loads(shell(daemon, "gpupool allocations --json"))["allocations"]
        return {block["id"]: block["mapping_count"] for block in blocks}

    vault = node.run_pod(vault_template["spec"]).until_it_says("is ready")
    assert vault.privileges() == unprivileged(7411)
    first = node.run_pod(template["spec"]).until_it_says("is ready")
    client = node.run_pod(kubectl.get("pod", "gpupool-example")["spec"]).until_it_says("verified")
    shell(first, "seq 1000000 | gpupool put - --name data")
    before = mapped(first)
    first.signal(signal)
    first.wait()

    second = node.run_pod(template["spec"]).until_it_says("is ready")
    shell(second, "seq 1000000 | cmp - <(gpupool get data -)")
    assert mapped(second) == before and 1 in before.values()
    client.signal("TERM")
    assert client.wait() == 0, client.log


@pytest.mark.parametrize(
    ("missing", "message"),
    [("initContainers", "Permission denied"), ("runtimeClassName", "libcuda")],
)
def test_without_its_folder_or_the_driver_it_stops_and_says_so(node, template, missing, message):
    del template["spec"][missing]
    daemon = node.run_pod(template["spec"])
    assert daemon.wait() != 0 and message in daemon.log, daemon.log
