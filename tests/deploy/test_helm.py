"""Helm installs the chart under real controllers, and podman runs the pods that they make."""

import hashlib
import json
import shutil
from urllib.parse import urlsplit

import installs
import pytest
from cluster import Node, api_server, control_plane, free_ports
from containers import resolving_to_loopback, unprivileged
from release import (
    CHART,
    RUNTIME_CLASS,
    STRICT,
    Release,
    helm_without_a_cluster,
    name_of,
    render,
)

from support.dra import NAME as DRIVER_NAME
from support.dra import PLUGIN, PROTOS
from support.paths import CLI, ROOT
from support.processes import check, wait_until

NODES = ("node-1", "node-2")
PROGRAMS = ("gpupool", "gpupool-vault", "gpupool-dra")
SERVICE = "gpupool.gpupool.svc.cluster.local"
OPERATORS_KINDS = {
    "PodMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "Certificate": "cert-manager.io",
}


def tenant(token, **keys):
    return {"tokenSha256": [hashlib.sha256(token.encode()).hexdigest()], **keys}


GITOPS = {
    "tenants": {"admin": tenant("first", role="admin"), "dra": tenant("second", role="admin")},
    "dra": {"tokenSecret": "ours"},
    "tls": {"issuerRef": {"name": "internal", "kind": "ClusterIssuer"}},
}
OPTIONS = {
    "defaults": {},
    "gitops": GITOPS,
    "secrets": {"configSecret": "a", "tls": {"secret": "b"}, "dra": {"tokenSecret": "c"}},
    "simulated": {"simulate": ["h100", "t4:4GiB"]},
    "monitoring": {key: {"enabled": True} for key in ("podMonitor", "alerts", "dashboard")},
    "bare": {
        "dra": {"enabled": False},
        "networkPolicy": {"enabled": False},
        "nodeSelector": None,
        "tolerations": [],
        "priorityClassName": "",
        "runtimeClassName": "",
    },
    "tuned": {
        "image": {"repository": "example.test:5000/pool", "tag": "2", "pullSecrets": ["key"]},
        "gpuOperator": {"yieldToUpgrades": True},
        "daemon": {
            "updateStrategy": "OnDelete",
            "maxUnavailable": "25%",
            "drainSeconds": 1_000_000,
            "extraArgs": ["--idle-trim=5s"],
            "resources": {"limits": {"nvidia.com/gpu": 2}},
        },
        "vault": {"imageTag": "1", "keep": "1h30m"},
        "dra": {
            "driverName": "pool.example.test",
            "deviceClassName": "pool",
            "kubeletDir": "/var/lib/k0s/kubelet",
            "reportDirectUse": False,
        },
        "tls": {"clusterDomain": "example.test", "extraNames": ["*.gpus.example.test"]},
    },
}


def definition_of(kind, group):
    """It stands in for the operator's own, and takes any field."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as kubectl:
        kubectl("apply", "-f", ROOT / "docker/kubernetes/namespace.yaml")
        kubectl.create(RUNTIME_CLASS, *(definition_of(*each) for each in OPERATORS_KINDS.items()))
        kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        for name in NODES:
            kubectl.add_node(name, {"gpupool/enabled": "true"})
        kubectl.add_node("unlabelled")
        yield kubectl


@pytest.fixture
def release(kubectl):
    yield (release := Release(kubectl))
    release.uninstall()
    kubectl("delete", "resourceslices", "--all")


@pytest.fixture
def node(kubectl, podman, folder):
    return Node(kubectl, podman, folder)


def accepted(kubectl, values):
    """The objects as the API server would store them, by kind and name."""
    words = ("create", *STRICT, "--dry-run=server", "--output=jsonpath={@}{'\\n'}", "-f-")
    objects = map(json.loads, kubectl(*words, stdin_text=render(values)).splitlines())
    return {(each["kind"], name_of(each)): each for each in objects}


def uids(release, program):
    return {node: pod["metadata"]["uid"] for node, pod in release.pods(program).items()}


def test_it_has_the_projects_version():
    version = check(CLI, "--version").split()[-1]
    assert f"\nversion: {version}\nappVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
    assert f"image: gpupool:{version}\n" in (ROOT / "docker/example/claim.yaml").read_text()


@pytest.mark.parametrize("values", OPTIONS.values(), ids=OPTIONS)
def test_lint_and_the_api_server_accept_each_option(kubectl, values):
    result = helm_without_a_cluster("lint", "--strict", CHART, values=values)
    assert result.returncode == 0, result.stdout + result.stderr
    objects = accepted(kubectl, values)
    assert (("DaemonSet", "gpupool-dra") in objects) == (values is not OPTIONS["bare"])
    assert objects["DaemonSet", "gpupool-vault"]["spec"]["updateStrategy"]["type"] == "OnDelete"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"simulated": ["h100"]}, "'simulated' not allowed"),
        ({"dra": {"enable": False}}, "'enable' not allowed"),
        ({"daemon": {"resources": {"limit": {}}}}, "'limit' not allowed"),
        ({"tenants": {"a": tenant("a", qouta="1GiB")}}, "'qouta' not allowed"),
        ({"tenants": {"a": tenant("a", quota="1GiB\nrole = admin")}}, "/tenants/a/quota"),
        ({"tenants": {"a": tenant("a", quota=40)}}, "/tenants/a/quota"),
        ({"tenants": {"a]": tenant("a")}}, "'a]'"),
        ({"tenants": {"a": {"tokenSha256": ["the-token-itself"]}}}, "/tenants/a/tokenSha256/0"),
        ({"simulate": ["h200"]}, "/simulate/0"),
        ({"vault": {"keep": "1 day"}}, "/vault/keep"),
        ({"daemon": {"maxUnavailable": 0}}, "/daemon/maxUnavailable"),
        ({"dra": {"kubeletDir": "var/lib/kubelet"}}, "/dra/kubeletDir"),
        ({"tls": {"secret": "a", "issuerRef": {"name": "b"}}}, "either tls.secret or"),
        ({"configSecret": "a"}, "set dra.tokenSecret"),
        ({"configSecret": "a", "tenants": {"a": tenant("a")}}, "either tenants or configSecret"),
        ({"dra": {"tokenSecret": "a"}}, "give tenants.dra"),
        ({"tenants": {"dra": tenant("a")}}, "the driver's tenant"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, message):
    result = helm_without_a_cluster("template", "gpupool", CHART, values=values)
    assert result.returncode != 0 and message in result.stderr, result.stderr


def test_given_its_credentials_it_renders_the_same_each_time():
    assert render(GITOPS) == render(GITOPS)
    assert render({}) != render({})


def test_the_certificate_of_cert_manager_is_the_one_that_is_mounted(kubectl):
    objects = accepted(kubectl, GITOPS)
    certificate = objects["Certificate", "gpupool-tls"]["spec"]
    volumes = objects["DaemonSet", "gpupool"]["spec"]["template"]["spec"]["volumes"]
    (mounted,) = (each["secret"]["secretName"] for each in volumes if each["name"] == "tls")
    assert certificate["secretName"] == mounted and SERVICE in certificate["dnsNames"]
    assert [name for kind, name in objects if kind == "Secret"] == ["gpupool-config"]


def test_monitoring_has_the_projects_rules_and_dashboard(kubectl, tmp_path):
    objects = accepted(kubectl, OPTIONS["monitoring"])
    dashboard = objects["ConfigMap", "gpupool-dashboard"]["data"]["gpupool.json"]
    assert dashboard == (ROOT / "docker/grafana/dashboard.json").read_text()

    (tmp_path / "rules").write_text(json.dumps(objects["PrometheusRule", "gpupool"]["spec"]))
    count = (ROOT / "docker/grafana/alerts.yaml").read_text().count("- alert:")
    promtool = installs.from_debian("prometheus", "promtool")
    assert f"{count} rules found" in check(promtool, "check", "rules", tmp_path / "rules")

    monitor = objects["PodMonitor", "gpupool"]["spec"]
    (selector,), (endpoint,) = (
        monitor["selector"]["matchExpressions"],
        monitor["podMetricsEndpoints"],
    )
    for name in selector["values"]:
        pod = objects["DaemonSet", name]["spec"]["template"]
        assert pod["metadata"]["labels"][monitor["jobLabel"]] == name
        assert endpoint["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]


def test_a_cluster_without_claims_is_told_what_to_set(tmp_path):
    with api_server(
        tmp_path,
        [
            "--feature-gates=DynamicResourceAllocation=false",
            "--runtime-config=resource.k8s.io/v1=false",
        ],
    ) as kubectl:
        release = Release(kubectl)
        assert "dra.enabled=false" in release.attempt("install", {}, "--create-namespace").stderr
        release.install({"dra": {"enabled": False}}, "--create-namespace")


def test_each_labelled_node_gets_three_critical_pods(release):
    release.install()
    release.roll_out()
    for program in PROGRAMS:
        pods = release.pods(program)
        assert set(pods) == set(NODES)
        assert pods["node-1"]["spec"]["priorityClassName"] == "system-node-critical"
        has_account = any("projected" in each for each in pods["node-1"]["spec"]["volumes"])
        assert has_account == (program == "gpupool-dra")


def test_an_upgrade_rolls_the_daemons_and_keeps_the_vaults_and_the_secrets(release):
    def secrets():
        return [release.secret(f"gpupool-{name}") for name in ("admin", "dra", "tls", "config")]

    release.install()
    release.roll_out()
    vaults, before = uids(release, "gpupool-vault"), secrets()
    release.upgrade({"image": {"tag": "next"}})
    steps = release.roll_out()

    def serving(pods):
        return sum(
            pod["metadata"]["labels"]["app.kubernetes.io/name"] == "gpupool"
            and pod["status"]["phase"] == "Running"
            and "deletionTimestamp" not in pod["metadata"]
            for pod in pods
        )

    assert min(map(serving, steps)) == len(NODES) - 1
    for program in ("gpupool", "gpupool-dra"):
        images = [pod["spec"]["containers"][0]["image"] for pod in release.pods(program).values()]
        assert images == ["gpupool:next"] * len(NODES)
    assert (uids(release, "gpupool-vault"), secrets()) == (vaults, before)


def test_a_new_tenant_replaces_no_pod_and_a_new_budget_only_the_daemons(release):
    release.install()
    release.roll_out()
    before = {program: uids(release, program) for program in PROGRAMS}

    def replaced_by(values):
        release.upgrade(values)
        release.roll_out()
        return [program for program in PROGRAMS if uids(release, program) != before[program]]

    assert replaced_by({"tenants": {"vision": tenant("a")}}) == []
    assert "[tenant vision]" in release.secret("gpupool-config")["gpupoold.ini"]
    assert replaced_by({"daemon": {"deviceMemory": "40GiB"}}) == ["gpupool"]


def test_a_deleted_secret_is_made_anew_and_a_certificate_never_by_surprise(kubectl, release):
    release.install()
    token, tls = release.secret("gpupool-admin")["token"], release.secret("gpupool-tls")
    renamed = {"tls": {"extraNames": ["pool.example.test"]}}
    assert "Delete that Secret" in release.attempt("upgrade", renamed).stderr
    assert release.secret("gpupool-tls") == tls

    kubectl("delete", "secret", "gpupool-tls", "gpupool-admin", "--namespace=gpupool")
    release.upgrade(renamed)
    certificate = release.secret("gpupool-tls")["tls.crt"]
    assert "DNS:pool.example.test" in check("openssl", "x509", "-text", stdin_text=certificate)
    config = release.secret("gpupool-config")["gpupoold.ini"]
    assert tenant(release.secret("gpupool-admin")["token"])["tokenSha256"][0] in config
    assert tenant(token)["tokenSha256"][0] not in config


def test_only_a_node_that_the_gpu_operator_pauses_is_left(kubectl, release):
    label = "nvidia.com/gpu.deploy.client"
    kubectl("label", "node", "node-1", f"{label}=true")
    release.install({"gpuOperator": {"yieldToUpgrades": True}})
    release.roll_out()
    assert all(set(release.pods(program)) == set(NODES) for program in PROGRAMS)
    kubectl("label", "node", "node-1", "--overwrite", f"{label}=paused-for-driver-upgrade")
    try:
        wait_until(lambda: len(release.act_as_kubelets()) == len(PROGRAMS), "the pods to leave")
        assert all(set(release.pods(program)) == {"node-2"} for program in PROGRAMS)
    finally:
        kubectl("label", "node", "node-1", f"{label}-")


def test_it_takes_over_from_the_manifests_and_keeps_their_vaults(kubectl, release, tmp_path):
    folder = tmp_path / "kubernetes"
    shutil.copytree(ROOT / "docker/kubernetes", folder, ignore=shutil.ignore_patterns("secrets"))
    check(CLI, "init", folder / "secrets", "--host", SERVICE)
    kubectl("apply", "-k", folder)
    release.roll_out()
    vaults, secret = uids(release, "gpupool-vault"), release.secret("gpupool")

    values = {"configSecret": "gpupool", "tls": {"secret": "gpupool"}, "dra": {"tokenSecret": "t"}}
    release.install(values, "--take-ownership", "--force-conflicts")
    release.roll_out()
    assert (uids(release, "gpupool-vault"), release.secret("gpupool")) == (vaults, secret)
    assert set(release.pods("gpupool-dra")) == set(NODES)
    kubectl("delete", "secret", "gpupool", "--namespace=gpupool")


def resource_slice(node, driver=DRIVER_NAME, memory="80Gi"):
    device = {"name": "gpu-0", "allowMultipleAllocations": True}
    device["capacity"] = {"memory": {"value": memory}}
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-{driver}"},
        "spec": {"driver": driver, "nodeName": node, "pool": pool, "devices": [device]},
    }


def test_uninstalling_leaves_only_the_slices(kubectl, release):
    release.install(OPTIONS["monitoring"])
    release.roll_out()
    kubectl.create(resource_slice("node-1"))
    text = kubectl.helm("get", "manifest", "gpupool", "--namespace=gpupool")
    installed = kubectl("get", "-f-", "--output=name", stdin_text=text).split()
    kinds = ",".join({name.split("/")[0] for name in installed})
    release.uninstall()
    names = kubectl("get", f"{kinds},resourceslices", "--all-namespaces", "--output=name").split()
    assert [name for name in names if "gpupool" in name] == [
        f"resourceslice.resource.k8s.io/node-1-{DRIVER_NAME}"
    ]


def test_the_driver_changes_only_its_own_nodes_slices(kubectl, release):
    release.install()
    pod = name_of(release.pod("gpupool-dra"))
    make_token = ("create", "token", "gpupool-dra", "--namespace=gpupool")
    bound = kubectl(*make_token, "--bound-object-kind=Pod", f"--bound-object-name={pod}").strip()

    def refusal(token, verb, each, *flags):
        words = (f"--token={token}", verb, "-f-", *flags)
        return kubectl.attempt(*words, stdin_text=json.dumps(each)).stderr

    own, others = resource_slice("node-1"), resource_slice("node-2")
    wait_until(lambda: "only its own" in refusal(bound, "create", others, "--dry-run=server"))
    assert "only its own" in refusal(bound, "create", resource_slice("node-1", "other.test"))
    assert "bound to a pod" in refusal(kubectl(*make_token).strip(), "create", own)
    kubectl.create(others)
    shrunk = resource_slice("node-2", memory="1Gi")
    assert "only its own" in refusal(bound, "apply", shrunk, "--server-side", "--force-conflicts")
    assert "only its own" in refusal(bound, "delete", others)
    assert refusal(bound, "apply", own, "--server-side") == ""
    assert refusal(bound, "delete", own, "--wait=false") == ""
    assert "forbidden" in kubectl.attempt(f"--token={bound}", "get", "secrets", "-A").stderr


def test_a_request_takes_one_gpu(kubectl, release):
    def refusal(kind, *requests):
        spec = {"devices": {"requests": [{"name": f"r{i}", **r} for i, r in enumerate(requests)]}}
        each = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": "claim"}}
        each["spec"] = spec if kind == "ResourceClaim" else {"spec": spec}
        words = ("create", "--dry-run=server", "-f-")
        return kubectl.attempt(*words, stdin_text=json.dumps(each)).stderr

    release.install()
    one = {"deviceClassName": "gpupool"}
    two, every = one | {"count": 2}, one | {"allocationMode": "All"}
    wait_until(lambda: refusal("ResourceClaim", {"exactly": two}), "the policy")
    for kind in ("ResourceClaim", "ResourceClaimTemplate"):
        choices = [one | {"name": "a"}, two | {"name": "b"}]
        for request in ({"exactly": two}, {"exactly": every}, {"firstAvailable": choices}):
            assert "a count of 1" in refusal(kind, {"exactly": one}, request)
        assert refusal(kind) == refusal(kind, {"exactly": one}, {"exactly": one}) == ""
        assert refusal(kind, {"firstAvailable": choices[:1]}) == ""
        assert refusal(kind, {"exactly": two | {"deviceClassName": "other"}}) == ""


def start(release, node, program):
    return node.run_pod(release.pod(program)["spec"]).until_it_says("is ready")


def shell(release, daemon, script):
    token = release.secret("gpupool-admin")["token"]
    return daemon.exec("env", f"GPUPOOL_TOKEN={token}", "bash", "-ec", script)


def holds_all(daemon):
    return "\ngpupool_vault_holds_all 1\n" in daemon.http(7412, "/metrics")[1]


def test_the_credentials_that_it_makes_work(podman, release, node):
    release.install({"tenants": {"vision": tenant("a-token", quota="1GiB", map=False)}})
    daemon = start(release, node, "gpupool")
    (node.folder / "ca.crt").write_text(release.secret("gpupool-tls")["ca.crt"])
    (node.folder / "ca.crt").chmod(0o644)

    def client(token, script):
        return podman.start(
            resolving_to_loopback(SERVICE, node.folder),
            f"--volume={node.folder}/ca.crt:/mnt/ca.crt:ro",
            *("--env=GPUPOOL_TLS_CA=/mnt/ca.crt", f"--env=GPUPOOL_TOKEN={token}"),
            f"--env=GPUPOOL_SERVERS=dns:{SERVICE}:7411",
            *("--entrypoint=sh", "gpupool", "-c", script),
            network=f"container:{daemon.name}",
        ).output()

    for name in ("gpupool-admin", "gpupool-dra"):
        client(release.secret(name)["token"], "gpupool trim")
    assert "needs the role admin" in client("a-token", "! gpupool trim")
    assert "quota" in client("a-token", "! gpupool run --reserve 2GiB -- true")
    assert "token" in client("wrong", "! gpupool devices")


def test_simulated_gpus_keep_their_bytes_through_an_upgrade(release, node):
    # The containers get too few descriptors for all of that to be in small extents.
    values = {"simulate": ["h100:20GiB", "t4:4GiB"]}
    release.install(values)
    release.roll_out()
    assert start(release, node, "gpupool-vault").privileges() == unprivileged(7411)
    first = start(release, node, "gpupool")
    devices = shell(release, first, "gpupool devices --json")
    assert devices.count("(simulated)") == 2
    shell(release, first, "seq 1000000 | gpupool put - --name data")

    wait_until(lambda: holds_all(first), "the vault")
    release.upgrade(values | {"daemon": {"deviceMemory": "2GiB", "cacheMemory": 0}})
    first.signal("TERM")
    assert first.wait() == 0
    release.roll_out()
    second = start(release, node, "gpupool")
    shell(release, second, "seq 1000000 | cmp - <(gpupool get data -)")
    wait_until(lambda: holds_all(second), "the vault")
    assert "fake_cuda:" not in first.log + second.log


def test_a_node_that_an_upgrade_would_empty_is_served_only_on_request(release, node):
    values = {"simulate": ["h100", "h100"]}
    release.install(values)
    release.roll_out()
    start(release, node, "gpupool-vault")
    refused = node.run_pod(release.pod("gpupool")["spec"])
    assert refused.wait() == 2 and "ulimit -n is 20000, and would have to be" in refused.log

    release.upgrade(values | {"daemon": {"requireKeeping": False}})
    release.roll_out()
    assert not holds_all(start(release, node, "gpupool"))


@pytest.fixture
def example(kubectl):
    """Applies it, and gives a way to see its pod."""
    kubectl("apply", *STRICT, "-f", ROOT / "docker/example/claim.yaml")
    yield lambda: kubectl.get("pod", "hello", "vision")
    kubectl("delete", "pod", "hello", "--namespace=vision", "--force", "--grace-period=0")
    kubectl("delete", "namespace", "vision")


def test_the_example_waits_for_a_gpu_that_has_its_bytes(kubectl, release, example):
    release.install()
    kubectl.create(resource_slice("node-1", memory="8Gi"))
    wait_until(lambda: "cannot allocate all claims" in json.dumps(example()["status"]))
    kubectl.create(resource_slice("node-2", memory="16Gi"))
    assert wait_until(lambda: example()["spec"].get("nodeName")) == "node-2"
    (claim,) = kubectl.list("resourceclaims", "vision")
    (share,) = claim["status"]["allocation"]["devices"]["results"]
    assert share["consumedCapacity"] == {"memory": "10Gi"}


def start_driver(kubectl, node, pod, port):
    """It shares the API server's network, so it listens only on loopback."""
    bound = ("--bound-object-kind=Pod", f"--bound-object-name={name_of(pod)}")
    token = kubectl("create", "token", "gpupool-dra", "--namespace=gpupool", *bound)
    (node.account / "token").write_text(token.strip())
    shutil.copy(kubectl.ca, node.account / "ca.crt")
    node.path("/var/lib/kubelet/plugins_registry").mkdir(parents=True, mode=0o750)
    flags = pod["spec"]["containers"][0]["args"]
    flags[flags.index("--metrics=0.0.0.0:7413")] = f"--metrics=127.0.0.1:{port}"
    server = urlsplit(kubectl.server)
    settings = {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": server.port}
    words = [f"--env={name}={value}" for name, value in settings.items()]
    return node.run_pod(pod["spec"], *words, network="host").until_it_says("is ready")


def prepare(node, claim):
    """Gives the names of its CDI devices."""
    claims = [{key: claim["metadata"][key] for key in ("namespace", "name", "uid")}]
    socket = node.path(f"/var/lib/kubelet/plugins/{DRIVER_NAME}/dra.sock")
    reply = check(
        *(installs.from_conda_forge("grpcurl", "grpcurl"), "-plaintext", "-proto=dra.proto"),
        *(f"-import-path={PROTOS}", f"-d={json.dumps({'claims': claims})}"),
        *(f"unix://{socket}", f"{PLUGIN}/NodePrepareResources"),
    )
    (answer,) = json.loads(reply)["claims"].values()
    assert "error" not in answer, answer
    return [name for device in answer["devices"] for name in device["cdiDeviceIds"]]


def flags_of_the_cdi_file(node):
    (path,) = node.path("/var/run/cdi").glob("*.json")
    edits = json.loads(path.read_text())["devices"][0]["containerEdits"]
    return [
        *(f"--env={setting}" for setting in edits["env"]),
        *(f"--group-add={group}" for group in edits["additionalGids"]),
        *(f"--volume={node.path(m['hostPath'])}:{m['containerPath']}:ro" for m in edits["mounts"]),
    ]


@pytest.mark.parametrize("values", [{}, {"simulate": ["t4"]}], ids=["nvidia", "simulated"])
def test_the_example_runs_on_what_the_drivers_pod_gives_it(kubectl, release, node, example, values):
    release.install(values)
    pod, (port,) = release.pod("gpupool-dra"), free_ports(1)
    assert pod["spec"].get("hostPID", False) == (not values)
    driver = start_driver(kubectl, node, pod, port)
    assert driver.privileges() == unprivileged(0)
    assert [driver.http(port, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]

    start(release, node, "gpupool")
    wait_until(lambda: driver.http(port, "/readyz")[0] == 200, "the driver")
    assert node.path(f"/var/lib/kubelet/plugins_registry/{DRIVER_NAME}-reg.sock").is_socket()
    assert wait_until(lambda: example()["spec"].get("nodeName")) == "node-1"

    (claim,) = kubectl.list("resourceclaims", "vision")
    devices = prepare(node, claim)
    assert any(name.startswith("nvidia.com/gpu=GPU-") for name in devices) == (not values)
    hello = node.run_pod(example()["spec"], *flags_of_the_cdi_file(node))
    assert "Hello from GPU memory\n" in hello.output()
