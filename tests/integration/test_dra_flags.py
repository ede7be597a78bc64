"""gpupool-dra says what is wrong with its settings."""

import json
import re
import shutil

import pytest

from support.dra import PROGRAM
from support.dra_node import Node
from support.paths import ROOT
from support.processes import check, run, tool, wait_until
from support.trust import token_of

REFERENCE = ROOT / "docs/dra.md"
NO_CLUSTER = {"KUBERNETES_SERVICE_HOST": "", "KUBERNETES_SERVICE_PORT": ""}


def failure_of(dra, *flags, without=None):
    command = [word for word in dra.command if not (without and str(word).startswith(without))]
    result = run(*command, *flags, timeout=60, **dra.settings | NO_CLUSTER)
    return result.returncode, result.stderr


def test_a_bad_flag_is_named(make_dra):
    dra = make_dra()
    for flag in [
        *("--node-name=", "--node-name=N1", "--node-name=a/b", f"--node-name={'n' * 141}"),
        *("--driver-name=../x", "--driver-name=1.example", f"--driver-name={'d' * 64}"),
        *("--server=127.0.0.1:1", "--server=unix:sock", "--server=unix:/sock"),
        *("--kubelet-dir=here", f"--kubelet-dir={dra.folder}/{'k' * 100}", "--cdi-dir="),
        *("--socket-group=0", "--socket-group=video", "--client-timeout=0", "--client-timeout=5"),
        *("--gpu-cdi-kind=gpu", "--gpu-cdi-kind=a/b=c", "--interval=1m", "--log-format=xml"),
        *(f"--metrics={dra.folder}/sock", "--node", "extra"),
    ]:
        status, message = failure_of(dra, flag)
        assert status == 2 and flag.partition("=")[0] in message, (flag, message)
    for flag in ("--node-name", "--api-server"):
        status, message = failure_of(dra, without=flag)
        assert status == 2 and f"{flag} is required" in message


def test_it_does_not_start_without_what_it_needs(make_dra):
    dra = make_dra()
    missing = dra.folder / "missing"
    for flag, words in [
        (f"--api-server=ftp://127.0.0.1:{dra.cluster.server.server_port}", "must be an https://"),
        (f"--api-token-file={missing}", str(missing)),
        (f"--kubelet-dir={missing}", str(missing)),
        (f"--cdi-dir={missing}/cdi", str(missing)),
        (f"--metrics=127.0.0.1:{dra.cluster.server.server_port}", "in use"),
    ]:
        status, message = failure_of(dra, flag)
        assert status == 1 and words in message, (flag, message)
    shutil.rmtree(dra.registration_socket.parent)
    status, message = failure_of(dra)
    assert status == 1 and "plugins_registry" in message and not dra.service_socket.exists()


def test_its_token_is_not_sent_beyond_loopback_in_clear_text(make_dra):
    dra = make_dra()
    no_network = ("unshare", "--map-root-user", "--net")
    if run(*no_network, "true").returncode:
        pytest.skip("a network namespace cannot be made here")
    dra.command[:0] = no_network
    status, message = failure_of(dra, "--api-server=http://192.0.2.1")
    assert status == 1 and "must be an https://" in message


def test_a_second_driver_leaves_the_first_alone(dra):
    status, message = failure_of(dra)
    assert status == 1 and "already in use" in message
    dra.prepared("a", "2Mi")


def test_a_token_that_is_no_admins_offers_nothing(make_dra):
    dra = make_dra("--log-format=json")
    dra.settings["GPUPOOL_TOKEN_FILE"].write_text(token_of("other"))
    dra.start()
    wait_until(lambda: "must have an admin's token" in dra.log)
    assert "admin's token" in dra.try_to_prepare(dra.claim("a", "2Mi")).error
    dra.stop()
    assert not dra.cluster.slices()
    assert all(json.loads(line)["level"] for line in dra.log.splitlines())


def test_a_daemon_without_tenants_offers_nothing(host, cluster, folder):
    dra = Node(folder / "node", host, cluster).start()
    try:
        assert "must have tenants" in dra.try_to_prepare(dra.claim("a", "2Mi")).error
        dra.await_audit()
    finally:
        dra.stop()
    assert "must have tenants" in dra.log and not cluster.slices()


def test_the_reference_has_every_flag_attribute_and_counter(dra):
    (published,) = wait_until(dra.cluster.slices)
    names = [
        *re.findall(r"^  (--[a-z-]+)", check(PROGRAM, "--help"), re.M),
        *re.findall(r"^gpupool_dra_(\w+)", dra.http("/metrics"), re.M),
        *published["spec"]["devices"][0]["attributes"],
    ]
    assert len(names) > 40
    assert [name for name in names if f"`{name}" not in REFERENCE.read_text()] == []
    assert check(PROGRAM, "--version").startswith("gpupool-dra 0.")


def test_prometheus_accepts_its_metrics(dra):
    check(tool("promtool"), "check", "metrics", stdin_text=dra.http("/metrics"))
