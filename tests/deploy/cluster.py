"""A real control plane on loopback, and a stand-in for the kubelet that runs pods with podman."""

import base64
import contextlib
import json
import os
import secrets
import socket
import subprocess
import tempfile
from pathlib import Path

import installs
from containers import DRIVER

from support.processes import check, run, wait_until

SHARING_GATE = "--feature-gates=DRAConsumableCapacity=true"
# Not the node lifecycle controller, which would find that no kubelet reports.
CONTROLLERS = ("resourceclaim", "serviceaccount", "garbage-collector", "daemonset", "namespace")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Kubectl:
    def __init__(self, folder, server, token):
        self.server, self.ca, self.config = server, folder / "apiserver.crt", folder / "kubeconfig"
        cluster = {"server": server, "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.config.touch(mode=0o600)
        self.config.write_text(json.dumps(config))
        program = installs.from_conda_forge("kubernetes-client", "kubectl")
        self.words = [program, f"--kubeconfig={self.config}", f"--cache-dir={folder}/cache"]

    def __call__(self, *words, **settings):
        return check(*self.words, *words, **settings)

    def attempt(self, *words, **settings):
        return run(*self.words, *words, **settings)

    def get(self, kind, name, namespace="gpupool"):
        return json.loads(self("get", kind, name, f"--namespace={namespace}", "--output=json"))

    def list(self, kind, namespace="gpupool"):
        return json.loads(self("get", kind, f"--namespace={namespace}", "--output=json"))["items"]

    def create(self, *objects):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self("create", "--filename=-", stdin_text=text)

    def add_node(self, name, labels=None):
        """One that is ready and roomy, though no kubelet is behind it."""
        room = {"cpu": "64", "memory": "512Gi", "pods": "1000"}
        ready = {"type": "Ready", "status": "True"}
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **(labels or {})}
        self.create(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels},
                "status": {"capacity": room, "allocatable": room, "conditions": [ready]},
            }
        )

    def helm(self, *words, **settings):
        return check(*self.helm_words(), *words, **settings)

    def helm_words(self):
        program = installs.from_conda_forge("kubernetes-helm", "helm")
        return [program, f"--kubeconfig={self.config}"]


@contextlib.contextmanager
def running(log, *command):
    with (
        log.open("w") as stream,
        subprocess.Popen(command, stdout=stream, stderr=stream) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def api_server(folder, flags=(SHARING_GATE,)):
    """Gives a kubectl that is its admin. There are no controllers and no nodes."""
    program = installs.from_conda_forge("kubernetes-server", "kube-apiserver")
    store, peers, server_url = (f"127.0.0.1:{port}" for port in free_ports(3))
    token, key = secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    check("openssl", "genrsa", "-out", key, "2048")
    etcd = [
        installs.from_debian("etcd-server", "etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://{store}",
        f"--advertise-client-urls=http://{store}",
        f"--listen-peer-urls=http://{peers}",
        f"--initial-advertise-peer-urls=http://{peers}",
        f"--initial-cluster=default=http://{peers}",
    ]
    server = [
        program,
        f"--etcd-servers=http://{store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={server_url.split(':')[1]}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer=https://{server_url}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--disable-admission-plugins=TaintNodesByCondition",
        *flags,
    ]
    kubectl = Kubectl(folder, f"https://{server_url}", token)
    with running(folder / "etcd.log", *etcd), running(folder / "log", *server) as process:

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()
            return kubectl.attempt("get", "--raw=/readyz").returncode == 0

        wait_until(is_ready, "the API server", timeout=300)
        yield kubectl


@contextlib.contextmanager
def control_plane(folder):
    """The same, with the scheduler and the controllers. Nodes are still to be added."""
    with api_server(folder) as kubectl, contextlib.ExitStack() as stack:
        shared = [f"--kubeconfig={kubectl.config}", "--leader-elect=false", "--secure-port=0"]
        controllers = ",".join(f"{name}-controller" for name in CONTROLLERS)
        for name, *flags in (
            ["kube-scheduler"],
            ["kube-controller-manager", f"--controllers={controllers}"],
        ):
            program = installs.from_conda_forge("kubernetes-server", name)
            log = folder / f"{name}.log"
            stack.enter_context(running(log, program, *shared, SHARING_GATE, *flags))
        wait_until(
            lambda: kubectl.list("serviceaccounts", "default"), "the controllers", timeout=300
        )
        yield kubectl


class Node:
    """It has one simulated GPU, and its root is a folder."""

    def __init__(self, kubectl, podman, folder):
        self.kubectl, self.podman, self.folder = kubectl, podman, folder
        # The service account's volume, which a test fills if its pod needs it.
        self.account = Path(tempfile.mkdtemp(dir=folder))

    def run_pod(self, spec, *flags, network="none"):
        """Runs the init containers, and returns the one container, started with the flags."""
        group = spec["securityContext"].get("fsGroup", 0)
        volumes = {each["name"]: self.make_volume(each, group) for each in spec.get("volumes", [])}
        for container in spec.get("initContainers", []):
            self.podman.start(*self.words(spec, container, volumes)).output()
        (container,) = spec["containers"]
        return self.podman.start(*flags, *self.words(spec, container, volumes), network=network)

    def path(self, text):
        return self.folder / text.lstrip("/")

    def make_volume(self, volume, group):
        if host_path := volume.get("hostPath"):
            path = self.path(host_path["path"])
            if host_path["type"] == "DirectoryOrCreate" and not path.exists():
                path.mkdir(parents=True)
                path.chmod(0o755)
            assert path.is_dir()
            return path
        if "projected" in volume:
            return self.account
        path = Path(tempfile.mkdtemp(dir=self.folder))
        path.chmod(0o755)
        for name, data in self.kubectl.get("secret", volume["secret"]["secretName"])[
            "data"
        ].items():
            (path / name).write_bytes(base64.b64decode(data))
            (path / name).chmod(volume["secret"]["defaultMode"])
            os.chown(path / name, 0, group)
        return path

    def words(self, spec, container, volumes):
        words = security_flags(spec["securityContext"] | container["securityContext"])
        for mount in container.get("volumeMounts", []):
            mode = "ro" if mount.get("readOnly") else "rw"
            words.append(f"--volume={volumes[mount['name']]}:{mount['mountPath']}:{mode}")
        settings = {each["name"]: each.get("value", "node-1") for each in container.get("env", [])}
        words += [f"--env={name}={value}" for name, value in settings.items()]
        if spec.get("runtimeClassName") == "nvidia" and "NVIDIA_VISIBLE_DEVICES" in settings:
            words += DRIVER
        if "command" in container:
            words.append(f"--entrypoint={json.dumps(container['command'])}")
        words += [container["image"].split(":")[0], *container.get("args", [])]
        return [word.replace("$(NODE_NAME)", "node-1") for word in words]


def security_flags(context):
    user = context.pop("runAsUser")
    assert not (context.pop("runAsNonRoot") and user == 0)
    # Podman applies its own profile unless it is told not to.
    assert context.pop("seccompProfile") == {"type": "RuntimeDefault"}
    group = context.pop("runAsGroup")
    groups = [context.pop("fsGroup", group), *context.pop("supplementalGroups", [])]
    words = [f"--user={user}:{group}", *(f"--group-add={each}" for each in groups)]
    words.append(f"--read-only={context.pop('readOnlyRootFilesystem')}")
    if not context.pop("allowPrivilegeEscalation"):
        words.append("--security-opt=no-new-privileges")
    for change, names in context.pop("capabilities").items():
        words += [f"--cap-{change}={name}" for name in names]
    assert not context, "these settings are not carried out"
    return words
