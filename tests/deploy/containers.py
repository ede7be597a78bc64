"""Podman with a store of its own, no registry and no network."""

import json
import re
import sys

import installs

from support.paths import FAKE_CUDA, ROOT
from support.processes import check, run, wait_until

SOCKET_FOLDER = "/run/gpupool"
LIMITS = ("--ulimit=nofile=20000:20000", "--ulimit=nproc=4096:4096", "--memory=2g")
LOCKED_DOWN = ("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")

# Where the NVIDIA runtime would put the driver's libraries.
LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1", "libfake_machine.so")
DRIVER = [f"--volume={FAKE_CUDA / name}:/usr/lib/{name}:ro" for name in LIBRARIES]
DRIVER.append("--env=FAKE_CUDA_DEVICES=t4")

FETCH = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=60)
connection.request("GET", sys.argv[2])
reply = connection.getresponse()
print(reply.status, reply.read().decode())
"""


class Podman:
    def __init__(self, folder, program=None):
        # Otherwise it asks the machine's systemd for a timer to run each health check.
        self.words = ["env", "DISABLE_HC_SYSTEMD=true", program or installs.podman()]
        self.words += ["--runtime=runc", "--cgroup-manager=cgroupfs"]
        self.words += [f"--{name}={folder}/{name}" for name in ("root", "runroot", "tmpdir")]
        self.words += [f"--network-config-dir={folder}/networks", "--events-backend=none"]

    def __call__(self, *words, **settings):
        return check(*self.words, *words, **settings)

    def attempt(self, *words):
        return run(*self.words, *words)

    def build(self, tag, *flags):
        # Docker's format is the one that has a health check.
        self(
            *("build", "--isolation=chroot", "--format=docker", "--layers", "--pull=never"),
            *("--build-arg=BASE=localhost/base", "-f", ROOT / "docker/Dockerfile", "-t", tag),
            *(*flags, ROOT),
            timeout=3000,
        )

    def start(self, *words, network="none"):
        """As with Docker and Kubernetes, a read-only root has no /tmp or /run to write in."""
        fixed = ("--detach", "--pull=never", f"--network={network}", "--read-only-tmpfs=false")
        return Container(
            self, self("run", *fixed, *LIMITS, "--log-driver=k8s-file", *words).strip()
        )

    def clear(self):
        # The newest first, since it may use an older one's network.
        for name in reversed(self("ps", "--all", "--quiet", "--sort=created").split()):
            self("rm", "--force", "--time=0", name)
        self("volume", "rm", "--all", "--force")


class Container:
    def __init__(self, podman, name):
        self.podman = podman
        self.name = name

    @property
    def state(self):
        return json.loads(self.podman("inspect", self.name))[0]["State"]

    @property
    def log(self):
        result = self.podman.attempt("logs", self.name)
        return result.stdout + result.stderr

    def until_it_says(self, text):
        wait_until(lambda: text in self.log or not self.state["Running"], text)
        assert text in self.log, self.log
        return self

    def wait(self):
        return int(self.podman("wait", self.name, timeout=60))

    def output(self):
        """Of one that must end well."""
        assert self.wait() == 0, self.log
        return self.log

    def signal(self, name):
        self.podman("kill", "--signal", name, self.name)

    def exec(self, *words):
        return self.podman("exec", self.name, *words)

    def is_healthy(self):
        return self.podman.attempt("healthcheck", "run", self.name).returncode == 0

    def http(self, port, path):
        """The status and the body, from its own loopback; (0, "") if nothing answers."""
        inside = ("nsenter", "--net", "--target", self.state["Pid"])
        status, _, body = run(*inside, sys.executable, "-c", FETCH, port, path).stdout.partition(
            " "
        )
        return int(status or 0), body

    def charged(self):
        """The private and the shared memory of its cgroup, in either version of cgroups."""
        text = self.exec("sh", "-c", "cd /sys/fs/cgroup; cat memory.stat memory/memory.stat || :")
        counters = {name: int(n) for name, n in (line.split() for line in text.splitlines())}
        return counters.get("anon", counters.get("rss")), counters["shmem"]

    def privileges(self):
        """What the kernel says of its first process."""
        lines = self.exec("cat", "/proc/1/status").splitlines()
        status = {key: values for key, *values in map(str.split, lines)}
        mounts = map(str.split, self.exec("cat", "/proc/1/mounts").splitlines())
        return {
            "uid": int(status["Uid:"][1]),
            "capabilities": int(status["CapBnd:"][0], 16),
            "can_gain": status["NoNewPrivs:"] == ["0"],
            "root": next(mount[3][:2] for mount in mounts if mount[1] == "/"),
        }


def unprivileged(uid):
    return {"uid": uid, "capabilities": 0, "can_gain": False, "root": "ro"}


def seconds(duration):
    assert re.fullmatch(r"(\d+[hms])+", duration)
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(.)", duration))


def resolving_to_loopback(name, folder):
    """A flag that stands in for DNS, for a container that is in the daemon's network."""
    (folder / "hosts").write_text(f"127.0.0.1 {name}\n")
    return f"--volume={folder}/hosts:/etc/hosts:ro"
