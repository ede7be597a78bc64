"""The daemon, the CLI and the scenarios, as a test runs them."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from support.paths import BUILD, CLI, DAEMON, FAKE_CUDA
from support.wire import Api


def wait_until(condition, what="the condition", timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def environment(**settings):
    """Without the settings that whoever runs the tests has for their own servers."""
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith(("GPUPOOL_", "FAKE_CUDA_", "GRPC_"))
    }
    if os.environ.get("GPUPOOL_TEST_TRANSPORT") == "grpc":
        kept["GPUPOOL_TRANSPORT"] = "grpc"
    return kept | {key: str(value) for key, value in settings.items()}


def fake_driver(devices, FAKE_CUDA_MODE="", **settings):
    """The environment that puts a process on the fake driver."""
    modes = filter(None, [os.environ.get("GPUPOOL_TEST_FAKE_MODE"), FAKE_CUDA_MODE])
    visible = ",".join(str(i) for i in range(len(devices.split(","))))
    return {
        "LD_LIBRARY_PATH": FAKE_CUDA,
        "FAKE_CUDA_DEVICES": devices,
        "FAKE_CUDA_MODE": ",".join(modes),
        "CUDA_VISIBLE_DEVICES": visible,
    } | settings


def run(*command, timeout=300, stdin_text=None, **settings):
    return subprocess.run(
        [str(word) for word in command],
        env=environment(**settings),
        input=stdin_text,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def check(*command, **settings):
    """The output of a command that must succeed."""
    result = run(*command, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def fetch(address_and_path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address_and_path}", timeout=60) as reply:
        return reply.read().decode()


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def status_bytes(pid: int, field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.M)
    assert found
    return int(found[1]) * 1024


def pause(process):
    """Returns once every thread has stopped."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


def library_settings(server):
    """The environment in which the library reaches a daemon, or anything else with an address."""
    if not isinstance(server, Daemon):
        return {"GPUPOOL_SERVERS": server.address}
    trust = {"GPUPOOL_TLS_CA": server.ca} if server.ca else {}
    return {"GPUPOOL_SERVERS": server.library_address} | trust


class Daemon:
    def __init__(self, folder: Path, flags, settings):
        self.folder = folder
        self.address = f"unix:{folder}/sock"
        self.command = [str(word) for word in (DAEMON, "--listen", self.address, *flags)]
        self.settings = settings
        self.process = self.api = self.ca = None
        self.library_address = self.address

    def serve_library_by(self, *flags, ca=None):
        """The flags add a listener on a free port, which a restart keeps."""
        self.command += map(str, flags)
        self.library_address, self.ca = None, ca

    def start(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                self.command, env=environment(**self.settings), stderr=log
            )
        wait_until(lambda: "is ready" in self.log or self.process.poll() is not None, "the daemon")
        assert self.process.poll() is None, self.log
        if not self.library_address:
            self.library_address = self.tcp_address
            self.command[-1 - self.command[::-1].index("127.0.0.1:0")] = self.tcp_address
        self.api = Api(self.address)
        return self

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def tcp_address(self):
        return re.search(r"listening on (127[\d.:]+)", self.log)[1]

    @property
    def http_address(self):
        return re.search(r"metrics at http://([^/]+)", self.log)[1]

    def http(self, path):
        return fetch(self.http_address + path)

    def metrics(self):
        """The samples of a daemon with one device, by name and heap."""
        samples = re.findall(
            r'^(\w+){device=.*?(?:heap="(\w+)")?} (\S+)$', self.http("/metrics"), re.M
        )
        return {(name, heap or None): float(value) for name, heap, value in samples}

    def sample(self, name):
        """One of the daemon's own metrics, with its labels and without gpupool_."""
        return int(re.search(rf"^gpupool_{re.escape(name)} (\d+)$", self.http("/metrics"), re.M)[1])

    def kill(self):
        if self.api:
            self.api.channel.close()
        self.process.kill()
        self.process.wait()

    def restart(self, signal_number=signal.SIGKILL):
        self.process.send_signal(signal_number)
        assert self.process.wait(timeout=60) == (-9 if signal_number == signal.SIGKILL else 0)
        assert "fake_cuda: violation" not in self.log, self.log
        self.kill()
        return self.start()

    def stop(self, allow_leaks=False):
        """A clean end: status 0, so no sanitizer report, and no complaint from the fake."""
        if self.process is None or self.process.returncode is not None:
            return
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            assert self.process.wait(timeout=60) == 0, self.log
        finally:
            self.kill()
        assert "fake_cuda: violation" not in self.log, self.log
        assert allow_leaks or "fake_cuda:" not in self.log, self.log

    def cli(self, *words, **settings):
        return run(CLI, *words, **library_settings(self) | settings)

    def json(self, *words):
        result = self.cli(*words, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)


def run_scenario(name, daemon, actions=None, prefix=(), **settings):
    """Runs a scenario of tests/programs. An action gets its process and its output so far."""

    def restart_server(*_):
        daemon.kill()
        daemon.start()

    actions = {
        "pause_server": lambda *_: pause(daemon.process),
        "resume_server": lambda *_: daemon.process.send_signal(signal.SIGCONT),
        "kill_server": lambda *_: daemon.kill(),
        "restart_server": restart_server,
    } | (actions or {})
    with subprocess.Popen(
        [*prefix, BUILD / "tests/scenarios", name],
        env=environment(**library_settings(daemon) | settings),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            printed = []
            for line in map(str.strip, process.stdout):
                if "=" in line:
                    printed.append(line)
                    continue
                actions[line](process, printed)
                print(file=process.stdin, flush=True)
            # The library never prints.
            assert (process.stderr.read(), process.wait()) == ("", 0)
        finally:
            process.kill()
