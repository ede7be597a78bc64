"""gpupool-dra as a test runs it, and stock grpcio as its kubelet."""

import functools
import json
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory

from support.paths import BUILD, ROOT
from support.processes import check, environment, fetch, tool, wait_until
from support.trust import TrustedApi, token_of, write_config

PROGRAM = BUILD / "bin/gpupool-dra"
NAME = "gpu.gpupool.io"
PROTOS = ROOT / "tests/support/kubelet"
REGISTRATION = "pluginregistration.Registration"
PLUGIN = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"

# The system call and the file with which each step begins. The leases are taken before the token.
PREPARE_STEPS = {
    "write the state": ("open", "{state}.new"),
    "commit the state": ("rename", "{state}.new"),
    "write the token": ("open", "{token}.new"),
    "commit the token": ("rename", "{token}.new"),
    "commit the CDI file": ("rename", "{cdi}.new"),
}
UNPREPARE_STEPS = {
    "remove the CDI file": ("unlink", "{cdi}"),
    "remove the token": ("unlink", "{token}"),
    "remove the state": ("unlink", "{state}"),
}


def tenant_flags(folder):
    """For a daemon that the driver can use, as the tenant dra."""
    tenants = {"dra": {"role": "admin"}, "other": {"role": "user"}}
    return "--config", write_config(folder / "gpupoold.ini", tenants)


@functools.cache
def message_classes():
    with tempfile.NamedTemporaryFile() as out:
        protos = PROTOS.glob("*.proto")
        compiler = shutil.which("protoc-c") or "protoc"
        check(compiler, f"-I{PROTOS}", f"--descriptor_set_out={out.name}", *protos)
        return message_factory.GetMessages(
            list(descriptor_pb2.FileDescriptorSet.FromString(out.read()).file)
        )


def reference_to(claim):
    return {key: claim["metadata"][key] for key in ("namespace", "uid", "name")}


def uid_of(claim):
    return claim["metadata"]["uid"]


class Driver:
    """Its kubelet's folder and its CDI folder are in `folder`. `api_flags` name its API server."""

    def __init__(self, folder: Path, daemon, api_flags, *flags, node="n1", **settings):
        self.folder, self.daemon, self.process = folder, daemon, None
        self.cdi_folder, self.claims_folder = folder / "cdi", folder / "plugins" / NAME / "claims"
        self.registration_socket = folder / f"plugins_registry/{NAME}-reg.sock"
        self.service_socket = folder / "plugins" / NAME / "dra.sock"
        for name in ("plugins", "plugins_registry"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "admin.token").write_text(token_of("dra"))
        self.settings = {"GPUPOOL_TOKEN_FILE": folder / "admin.token"} | settings
        self.command = [
            *(PROGRAM, f"--node-name={node}", f"--server={daemon.address}", *api_flags),
            *(f"--kubelet-dir={folder}", f"--cdi-dir={self.cdi_folder}", "--metrics=127.0.0.1:0"),
            *flags,
        ]

    def start(self, *prefix):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, [*prefix, *self.command])),
                env=environment(**self.settings),
                stderr=log,
            )
        wait_until(lambda: "is ready" in self.log or self.process.poll() is not None, "the driver")
        assert self.process.poll() is None, self.log
        return self

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL, self.log

    def start_doomed(self, claim, step):
        """It is killed as it comes to that step for that claim."""
        call, file = (PREPARE_STEPS | UNPREPARE_STEPS)[step]
        stem = self.claims_folder / uid_of(claim)
        path = file.format(state=f"{stem}.json", token=f"{stem}.token", cdi=self.cdi_path(claim))
        watch = ("-D", "-f", "-o/dev/null", f"--trace-path={path}", f"--trace=/^{call}")
        return self.start(tool("strace"), *watch, f"--inject=/^{call}:signal=KILL")

    def restart(self):
        self.kill()
        return self.start()

    def stop(self):
        if self.process and self.process.returncode is None:
            self.process.terminate()
            assert self.process.wait(timeout=60) == 0, self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def http(self, path):
        return fetch(re.search(r"metrics at http://([^/]+)", self.log)[1] + path)

    def counter(self, name):
        return int(re.search(rf"^gpupool_dra_{name} (\d+)$", self.http("/metrics"), re.M)[1])

    def await_more(self, name, count=1):
        wanted = self.counter(name) + count
        wait_until(lambda: self.counter(name) >= wanted, name)

    def await_audit(self):
        """Until a whole audit has begun and ended."""
        self.await_more("surveys_total", 7)

    def call(self, service, name, timeout=60, **fields):
        package = service.rpartition(".")[0]
        classes = message_classes()
        pool = next(iter(classes.values())).DESCRIPTOR.file.pool
        method = pool.FindServiceByName(service).methods_by_name[name]
        path = self.service_socket if service == PLUGIN else self.registration_socket
        request = classes[f"{package}.{method.input_type.name}"](**fields)
        with grpc.insecure_channel(f"unix:{path}", [("grpc.use_local_subchannel_pool", 1)]) as link:
            reply = link.unary_unary(f"/{service}/{name}")(request.SerializeToString(), timeout)
        return classes[method.output_type.full_name].FromString(reply)

    def answer(self, name, claim, **options):
        answers = self.call(PLUGIN, name, claims=[reference_to(claim)], **options).claims
        assert list(answers) == [uid_of(claim)]
        return answers[uid_of(claim)]

    def try_to_prepare(self, claim, **options):
        return self.answer("NodePrepareResources", claim, **options)

    def prepare(self, claim):
        answer = self.try_to_prepare(claim)
        assert not answer.error, answer.error
        return list(answer.devices)

    def unprepare(self, claim):
        assert self.answer("NodeUnprepareResources", claim).error == ""

    def files(self):
        return sorted([*self.cdi_folder.iterdir(), *self.claims_folder.iterdir()])

    def cdi_path(self, claim):
        return self.cdi_folder / f"{NAME}-{uid_of(claim)}.json"

    def edits(self, claim):
        (device,) = json.loads(self.cdi_path(claim).read_text())["devices"]
        return device["containerEdits"]

    def variables(self, claim):
        return dict(each.split("=", 1) for each in self.edits(claim)["env"])

    def token_path(self, claim):
        """On the node, of the file that the claim's containers are told to read."""
        mounts = {each["containerPath"]: each["hostPath"] for each in self.edits(claim)["mounts"]}
        return Path(mounts[self.variables(claim)["GPUPOOL_TOKEN_FILE"]])

    def guest(self, claim):
        return TrustedApi(self.daemon.address, self.token_path(claim).read_text())

    def admin(self):
        return TrustedApi(self.daemon.address, token_of("dra"))

    def reservations(self):
        """The bytes of the claims' leases, by the claim's UID and the device's UUID."""
        return {
            (lease.key.removeprefix("dra/"), lease.device): lease.reserve_bytes
            for lease in self.admin().leases()
            if lease.has_token
        }
