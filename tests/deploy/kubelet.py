"""A stand-in for the kubelet's part in a claim. grpcurl makes its calls, with grpc-go as it does,
and a process in a root of its own is its container."""

import json
import os
import shlex
import subprocess
import tempfile

import installs
from google.protobuf import json_format

from support.dra import NAME, PLUGIN, PROTOS, REGISTRATION, Driver, message_classes
from support.paths import BUILD, ROOT
from support.processes import check
from support.python import PACKAGE

GROUP = 7411
REPLIES = {"GetInfo": "PluginInfo", "NotifyRegistrationStatus": "RegistrationStatusResponse"}


class Kubelet(Driver):
    """Its driver has the privileges that the chart gives it, on the node and in the cluster."""

    def __init__(self, kubectl, node, folder, daemon, gpus):
        bound = ("--bound-object-kind=Node", f"--bound-object-name={node}")
        folder.mkdir()
        token = kubectl("create", "token", "gpupool-dra", "--namespace=gpupool", *bound)
        (folder / "api.token").write_text(token)
        api = [f"--api-server={kubectl.server}", f"--api-ca={kubectl.ca}"]
        api.append(f"--api-token-file={folder}/api.token")
        super().__init__(folder, daemon, api, "--interval=100ms", node=node, **gpus)
        self.command[:0] = ["setpriv", "--bounding-set=-all", f"--groups={GROUP}", "--no-new-privs"]
        self.gpus = gpus

    def call(self, service, name, **fields):
        path = self.registration_socket
        if service == PLUGIN:
            path = self.call(REGISTRATION, "GetInfo").endpoint
        proto = "dra.proto" if service == PLUGIN else "registration.proto"
        reply = check(
            *(installs.from_conda_forge("grpcurl", "grpcurl"), "-plaintext", "-max-time=45"),
            *(f"-import-path={PROTOS}", f"-proto={proto}", f"-d={json.dumps(fields)}"),
            *(f"unix://{path}", f"{service}/{name}"),
        )
        kind = f"{service.rpartition('.')[0]}.{REPLIES.get(name, f'{name}Response')}"
        return json_format.Parse(reply, message_classes()[kind]())

    def find_edits(self, cdi_name):
        """As a runtime does: by the kind and the device's name, in whichever file has them."""
        specs = [json.loads(path.read_text()) for path in self.cdi_folder.glob("*.json")]
        (edits,) = (
            device["containerEdits"]
            for spec in specs
            for device in spec["devices"]
            if f"{spec['kind']}={device['name']}" == cdi_name
        )
        return edits

    def run_container(self, pod, devices, code):
        """Besides the edits, it has Python with the package, and the fake for NVIDIA's part."""
        (own,) = {name for each in devices for name in each.cdi_device_ids if name.startswith(NAME)}
        edits, root = self.find_edits(own), tempfile.mkdtemp(dir=self.folder)
        assert set(edits) == {"env", "mounts", "additionalGids"}
        image = ["/usr", "/dev", "/proc", BUILD, ROOT / "client/python"]
        mounts = [{"hostPath": at, "containerPath": at, "options": ["rbind", "ro"]} for at in image]
        steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "none", root]]
        steps += [["ln", "-s", f"usr/{name}", f"{root}/{name}"] for name in ("lib", "lib64")]
        for mount in mounts + edits["mounts"]:
            source, target = str(mount["hostPath"]), f"{root}{mount['containerPath']}"
            make = ["mkdir", "-p"] if os.path.isdir(source) else ["install", "-D", "/dev/null"]
            steps += [[*make, target], ["mount", "-o", ",".join(mount["options"]), source, target]]
        state = self.gpus["FAKE_CUDA_STATE"]
        state.chmod(0o666)
        steps += [["install", "-D", "/dev/null", f"{root}{state}"]]
        steps += [["mount", "--bind", str(state), f"{root}{state}"]]
        user = pod["spec"]["securityContext"]["runAsUser"]
        groups = ",".join(map(str, edits["additionalGids"]))
        settings = [f"{name}={value}" for name, value in self.gpus.items()]
        steps.append(
            [
                *("exec", "chroot", f"--userspec={user}:{user}", f"--groups={groups}", root),
                *("env", "-i", *edits["env"], *settings, f"PYTHONPATH={PACKAGE}"),
                *("/usr/bin/python3", "-u", "-c", code),
            ]
        )
        return subprocess.Popen(
            ["unshare", "--mount", "--net", "sh", "-ec", "\n".join(map(shlex.join, steps))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
