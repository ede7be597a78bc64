"""gpupool doctor, on healthy and broken set-ups."""

import json
import re
import signal
import socket
import subprocess

import pytest

from support.namespaces import put_entries
from support.paths import CLI, GIB, MIB, ROOT
from support.processes import environment, fake_driver, pause, run, wait_until
from support.proxy import shut, spawn
from support.trust import DAY, Authority, tls_flags, token_of, write_config
from support.vault import await_shortfall

HOST = ("--backend", "host", "--host-memory", GIB)
STEPS = ("allocation", "copy", "mapping", "seal")


class Report:
    def __init__(self, servers, *flags, prefix=(), **settings):
        command = (*prefix, CLI, "doctor", "--json", *flags)
        result = run(*command, GPUPOOL_SERVERS=servers, **settings)
        assert result.stderr == ""
        self.status, self.text = result.returncode, result.stdout
        self.findings = json.loads(result.stdout)["findings"]
        for finding in self.findings:
            if finding["check"] not in ("transport", "vault"):
                is_fault = finding["result"] in ("warning", "failed")
                assert bool(finding["remedy"]) == is_fault, finding

    def checks(self, result):
        return [finding["check"] for finding in self.findings if finding["result"] == result]

    def only(self, result):
        """The check, message and remedy of the one finding with that result."""
        (finding,) = [finding for finding in self.findings if finding["result"] == result]
        return "{check}: {message} / {remedy}".format(**finding)


def assert_untouched(daemon):
    for kind in ("leases", "allocations", "names", "events"):
        assert daemon.json(kind)[kind] == []
    wait_until(
        lambda: all(
            heap["reserved_bytes"] == 0
            for device in daemon.json("devices")["devices"]
            for heap in device["heaps"]
        ),
        "the memory to go back",
    )


@pytest.fixture
def driver(folder):
    return fake_driver("t4,t4", FAKE_CUDA_STATE=folder / "gpus")


@pytest.fixture
def tenants(launch, folder):
    sections = {
        "vision": {},
        "small": {"quota": "4MiB"},
        "copier": {"map": "no"},
        "watcher": {"role": "observer"},
    }
    return launch(*HOST, "--config", write_config(folder / "ini", sections))


def test_a_healthy_server_passes_and_is_left_as_it_was(host):
    result = host.cli("doctor", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stderr) == (0, "")
    for step in STEPS:
        assert re.search(rf"^  ok +{step} ", result.stdout, re.M)
    assert result.stdout.endswith("0 warnings, 0 failed\n")
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert_untouched(host)


def test_it_says_whether_a_restart_would_lose_state(launch, host, vault):
    def finding(daemon):
        report = Report(daemon.address, CUDA_VISIBLE_DEVICES="")
        (found,) = [each for each in report.findings if each["check"] == "vault"]
        assert report.status == 0
        return "{result} / {message} / {remedy}".format(**found)

    assert re.match("ok / none, .* / .*--vault", finding(host))
    daemon = launch(*HOST, *vault.flags)
    assert finding(daemon) == "ok / it holds all the state, so a restart loses nothing / "
    vault.stop()
    await_shortfall(daemon, str(vault.path))
    assert re.match(
        f"warning / .*would lose state: .*{vault.path}.* / .*gpupool-vault", finding(daemon)
    )


def transport_finding(report):
    assert report.status == 0 and report.checks("warning") == []
    (finding,) = [finding for finding in report.findings if finding["check"] == "transport"]
    assert finding["result"] == "ok" and report.findings[-1]["transport"] == finding["transport"]
    return "{transport} / {message} / {remedy}".format(**finding)


def test_the_transport_is_named(launch):
    daemon = launch(*HOST, "--listen", "127.0.0.1:0")

    def found(address, choice):
        return transport_finding(Report(address, GPUPOOL_TRANSPORT=choice, CUDA_VISIBLE_DEVICES=""))

    assert found(daemon.address, "auto") == "shared_memory / direct, through shared memory / "
    assert found(daemon.tcp_address, "auto") == "direct / direct, on the socket / "
    assert re.match("grpc / .*GPUPOOL_TRANSPORT.* / .*unset it", found(daemon.address, " gRPC"))


def test_grpc_that_nobody_asked_for_gets_its_likely_causes(host, folder):
    """In front of the daemon stands something that answers a direct hello as HTTP/2 would."""
    empty_settings = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])

    def pump(source, target):
        while data := source.recv(MIB):
            target.sendall(data)
        shut(target)

    def serve(client):
        with client, socket.socket(socket.AF_UNIX) as server:
            if client.recv(1, socket.MSG_PEEK) != b"P":
                client.recv(MIB)
                client.sendall(empty_settings)
                return
            server.connect(host.address.removeprefix("unix:"))
            spawn(pump, server, client)
            pump(client, server)

    def accept():
        while True:
            spawn(serve, listener.accept()[0])

    (folder / "front.map").symlink_to(f"{host.address.removeprefix('unix:')}.map")
    with socket.create_server(str(folder / "front"), family=socket.AF_UNIX) as listener:
        spawn(accept)
        report = Report(f"unix:{folder}/front", GPUPOOL_TRANSPORT="auto", CUDA_VISIBLE_DEVICES="")
        shut(listener)
    assert re.match("grpc / .*too old.*proxy.* / .*upgrade gpupoold", transport_finding(report))


def test_each_gpu_is_tried_or_the_one_that_is_asked_for(launch, driver):
    daemon = launch(**driver)
    assert Report(daemon.address, **driver).checks("ok").count("pinned") == 2
    assert Report(daemon.address, "--device", 1, **driver).checks("ok").count("pinned") == 1
    assert 'no device "7"' in Report(daemon.address, "--device", 7, **driver).only("failed")
    assert_untouched(daemon)


def test_a_killed_doctor_leaves_nothing_past_its_ttl(launch, driver):
    daemon = launch(**driver)
    # The second import is that of the sealed name.
    held = driver | {"FAKE_CUDA_FAULTS": "cuMemImportFromShareableHandle:2:60s"}
    settings = environment(GPUPOOL_SERVERS=daemon.address, GPUPOOL_TTL="1s", **held)
    with subprocess.Popen([CLI, "doctor"], env=settings, stdout=subprocess.DEVNULL) as doctor:
        try:
            wait_until(lambda: any(name["sealed"] for name in daemon.json("names")["names"]))
        finally:
            doctor.kill()
    for kind in ("leases", "allocations", "names"):
        wait_until(lambda kind=kind: daemon.json(kind)[kind] == [], f"the {kind} to go")


def test_no_server_is_status_3_and_one_of_two_is_status_1(host, folder):
    report = Report(f"unix:{folder}/none")
    assert report.status == 3 and "Start gpupoold" in report.only("failed")
    report = Report(f"unix:{folder}/none,{host.address}")
    assert report.status == 1 and set(STEPS) <= set(report.checks("ok"))


def test_a_stopped_server_costs_one_timeout(host):
    pause(host.process)
    report = Report(host.address, "--timeout", "300ms")
    host.process.send_signal(signal.SIGCONT)
    assert report.status == 3 and "stopped or overloaded" in report.only("failed")


@pytest.mark.parametrize(
    ("tenant", "warning", "passed"),
    [
        ("small", "allocation: not tried, since only 4MiB of the quota", ()),
        ("copier", "map = no", ("allocation", "copy", "seal")),
        ("watcher", "role observer", ()),
    ],
)
def test_what_an_admin_has_ruled_out_is_a_warning(tenants, tenant, warning, passed):
    report = Report(tenants.address, GPUPOOL_TOKEN=token_of(tenant), CUDA_VISIBLE_DEVICES="")
    assert report.status == 0 and warning in report.only("warning")
    assert tuple(check for check in report.checks("ok") if check in STEPS) == passed


def test_a_full_device_is_a_warning_and_no_refusal(host):
    host.api.lease(reserve_bytes=GIB)
    report = Report(host.address, CUDA_VISIBLE_DEVICES="")
    assert report.status == 0 and "gpupool top" in report.only("warning")
    assert host.json("events")["events"] == []


def test_no_name_gives_way_for_it(host, folder):
    (folder / "model").write_bytes(bytes(8 * MIB))
    assert host.cli("put", folder / "model", "--name", "model", "--evictable").returncode == 0
    host.api.lease(reserve_bytes=GIB - 36 * MIB)
    assert "not tried" in Report(host.address, CUDA_VISIBLE_DEVICES="").only("warning")
    assert [name["name"] for name in host.json("names")["names"]] == ["model"]


@pytest.mark.parametrize("reserve", ["2MiB", "32MiB"])
def test_nor_within_a_run_on_its_device_or_another(launch, driver, folder, reserve):
    daemon = launch("--device-memory=40MiB", **driver)
    (folder / "model").write_bytes(bytes(38 * MIB))

    def put(device):
        words = ("put", folder / "model", "--name", "model", "--evictable", "--device", device)
        assert daemon.cli(*words).returncode == 0

    put(1)
    if reserve == "2MiB":
        put(0)
    report = daemon.cli("run", "--reserve", reserve, "--", CLI, "doctor", **driver)
    assert report.returncode == 0 and "not tried" in report.stdout
    # A measurement that catches the doctor with its CUDA context is rightly an overrun.
    assert {event["kind"] for event in daemon.json("events")["events"]} <= {"overrun"}


def test_a_cache_that_leaves_no_room_for_a_context_is_named_with_its_remedy(launch, driver):
    daemon = launch("--headroom=0", **driver)
    # What is then free of this GPU holds a context only without the cache.
    size = daemon.api.stats("0").device_free_bytes - 776 * MIB
    daemon.api.lease(device="0", reserve_bytes=size, external=True)
    assert Report(daemon.address, "--device", 0, **driver).checks("warning") == []
    put_entries(daemon.api, "model", 64)
    report = Report(daemon.address, "--device", 0, **driver)
    assert re.match("mapping: .*the cache leaves .* / .*--headroom", report.only("warning"))


def test_a_refusal_is_told_without_the_holders_labels(launch, driver):
    daemon = launch(**driver | {"FAKE_CUDA_FAULTS": "cuMemCreate:2+:2"})
    daemon.api.allocate(daemon.api.lease(device="0", labels={"job": "secret"}), MIB)
    report = Report(daemon.address, "--device", 0, **driver)
    assert "allocation" in report.only("warning") and "secret" not in report.text
    assert "secret" in daemon.json("events")["events"][0]["message"]


def test_within_a_run_it_draws_on_that_reservation(host):
    report = host.cli("run", "--reserve", GIB, "--", CLI, "doctor")
    assert report.returncode == 0 and "0 warnings" in report.stdout
    stale = Report(host.address, GPUPOOL_LEASES=f"5@{host.address}")
    assert "unset it" in stale.only("failed")


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"GPUPOOL_TOKEN": token_of("vision"), "GPUPOOL_LABELS": "key=secret-label"}, 0),
        ({"GPUPOOL_TOKEN": "secret-but-wrong"}, 1),
        ({"GPUPOOL_TOKEN": "secret with spaces"}, 1),
        ({"GPUPOOL_TOKEN_FILE": token_of("vision")}, 1),
        ({"GPUPOOL_TLS_KEY": "-----BEGIN PRIVATE KEY-----\nsecret\n"}, 1),
        ({"GPUPOOL_TOKEN": token_of("vision"), "GPUPOOL_LABELS": "key=a,secret"}, 1),
        ({"GPUPOOL_TOKEN": token_of("vision"), "GPUPOOL_LEASES": "5@me:secret@host:1"}, 1),
        ({"GPUPOOL_TOKENS": token_of("vision")}, 1),
    ],
)
def test_no_secret_is_printed_even_from_the_wrong_variable(tenants, settings, status):
    report = Report(tenants.address, **settings)
    assert report.status == status and "secret" not in report.text


def test_a_password_in_an_address_is_not_printed():
    report = Report("me:secret@127.0.0.1:1")
    assert report.status == 1 and "secret" not in report.text


def test_a_misspelt_variable_is_named_but_not_one_of_kubernetes(host):
    report = Report(host.address, GPUPOOL_SERVER="x", GPUPOOL_SERVICE_HOST="x", GPUPOOL_PORT="1")
    assert "If you meant GPUPOOL_SERVERS" in report.only("warning")


def test_it_knows_every_variable_that_the_library_reads(host):
    sources = "".join(path.read_text() for path in (ROOT / "client/src").rglob("*.c"))
    names = set(re.findall(r'"(GPUPOOL_[A-Z_]+)"', sources)) - {"GPUPOOL_SERVERS"}
    listed = Report(host.address, **dict.fromkeys(names, "")).findings[1]["message"]
    assert names and names <= set(re.findall(r"\w+", listed))


def test_tls_faults_and_files_that_need_attention(launch, folder):
    authority, stranger = Authority(folder / "ca"), Authority(folder / "other")
    daemon = launch(*HOST, *tls_flags(authority.server(), authority.cert))
    own = authority.issue("vision", end=3 * DAY)
    own.key.chmod(0o644)
    settings = {"GPUPOOL_TLS_CERT": own.cert, "GPUPOOL_TLS_KEY": own.key}

    report = Report(daemon.tcp_address, GPUPOOL_TLS_CA=authority.cert, **settings)
    assert report.status == 0 and "seal" in report.checks("ok")
    assert "GPUPOOL_TLS_CERT expires in under" in report.text
    assert "lets every user read it" in report.text
    assert own.key.read_text().splitlines()[1] not in report.text

    report = Report(daemon.tcp_address, GPUPOOL_TLS_CA=stranger.cert, **settings)
    assert report.status == 3 and "not signed by the CA" in report.only("failed")
    assert "speaks TLS" in Report(daemon.tcp_address).only("failed")


def test_a_low_limit_on_descriptors_is_a_warning(host):
    report = Report(host.address, prefix=("prlimit", "--nofile=128"))
    assert report.status == 0 and "ulimit -n" in report.only("warning")


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1"}, 0, "add it to CUDA_VISIBLE_DEVICES"),
        ({"FAKE_CUDA_MODE": "stub"}, 0, "the toolkit's stub"),
        ({"FAKE_CUDA_MODE": "no-nvml"}, 0, "NVML does not answer"),
        ({"FAKE_CUDA_MODE": "old-driver"}, 1, "needs 12.0 or newer"),
        ({"FAKE_CUDA_MODE": "prohibited"}, 1, "nvidia-smi -c DEFAULT"),
        ({"FAKE_CUDA_FAULTS": "cuInit:1:803"}, 1, "SYSTEM_DRIVER_MISMATCH"),
        ({"FAKE_CUDA_FAULTS": "cuMemMap:1:801"}, 1, "cuMemMap failed"),
    ],
)
def test_a_fault_in_this_processs_driver(launch, driver, change, status, words):
    daemon = launch(**driver)
    report = Report(daemon.address, "--device", 0, **driver | change)
    assert report.status == status and words in report.text
    assert "copy" in report.checks("ok")
    assert_untouched(daemon)


@pytest.mark.parametrize(
    ("mode", "flags", "result", "words"),
    [
        ("prohibited", (), "failed", "compute mode is Prohibited"),
        ("no-export", (), "warning", "cannot share this device's memory"),
        ("", HOST, "warning", "--backend cuda"),
    ],
)
def test_a_fault_in_the_daemons_driver(launch, driver, mode, flags, result, words):
    daemon = launch(*flags, **driver | {"FAKE_CUDA_MODE": mode})
    assert words in Report(daemon.address, "--device", 0, **driver).only(result)


def test_a_map_socket_that_a_container_lacks(host, folder):
    (folder / "alone").symlink_to(host.folder / "sock")
    report = Report(f"unix:{folder}/alone")
    assert report.status == 1 and "whole folder" in report.only("failed")
    assert "seal" in report.checks("ok")
    assert_untouched(host)


def spoil(source, target):
    """Relays a client's HTTP/2 frames, with a bit flipped in the middle of each big one."""
    with source.makefile("rb") as stream:
        target.sendall(stream.read(len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")))
        while head := stream.read(9):
            body = bytearray(stream.read(int.from_bytes(head[:3], "big")))
            if len(body) > MIB // 128:
                body[len(body) // 2] ^= 1
            target.sendall(head + body)
    target.shutdown(socket.SHUT_RDWR)


def test_bytes_that_change_on_the_way_fail_every_step_that_writes(host, folder):
    def relay(client):
        with client, socket.socket(socket.AF_UNIX) as server:
            server.connect(f"{host.folder}/sock")
            upstream = spawn(spoil, client, server)
            while data := server.recv(65536):
                client.sendall(data)
            upstream.join()

    def accept():
        while True:
            spawn(relay, listener.accept()[0])

    (folder / "link.map").symlink_to(host.folder / "sock.map")
    with socket.create_server(f"{folder}/link", family=socket.AF_UNIX) as listener:
        spawn(accept)
        report = Report(f"unix:{folder}/link")
        shut(listener)
    assert report.status == 1 and report.checks("failed") == ["copy", "mapping", "seal"]
    assert report.text.count("has wrong bytes") == 3
