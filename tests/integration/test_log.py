"""The daemon's log of refusals: its formats, its rate limit, and a reader that stops."""

import contextlib
import fcntl
import json
import re
import signal
import subprocess

import grpc
import pytest

from support.paths import DAEMON, GIB
from support.processes import environment, wait_until
from support.trust import TrustedApi, as_tenant, events, sha256, token_of, write_config
from support.wire import Api, out_of_memory, refused

HOST = ("--backend", "host", "--host-memory", "1GiB")


@pytest.fixture
def config(folder):
    return write_config(folder / "ini", {"ann": {}, "bob": {}})


def be_refused(call, count=1):
    for _ in range(count):
        with pytest.raises(grpc.RpcError) as caught:
            call()
        assert caught.value.code().name in ("UNAUTHENTICATED", "PERMISSION_DENIED")


def test_each_refusal_is_logged_without_a_secret(launch, config):
    daemon = launch(*HOST, "--config", config, "--log-format", "json", "--listen", "127.0.0.1:0")
    ann = as_tenant(daemon, "ann")
    be_refused(TrustedApi(daemon.tcp_address, "secret-typo").ListDevices)
    with refused("NOT_FOUND"):
        ann.stats("9")
    be_refused(ann.TrimPool)
    with out_of_memory():
        ann.allocate(ann.lease(), 2 * GIB)
    daemon.stop()
    found = events(daemon, "call_refused")
    assert [(e["reason"], e["tenant"], e["method"], e["peer"].split(":")[0]) for e in found] == [
        ("UNAUTHENTICATED", "", "ListDevices", "127.0.0.1"),
        ("PERMISSION_DENIED", "ann", "TrimPool", "unix"),
        ("OUT_OF_MEMORY", "ann", "Allocate", "unix"),
    ]
    assert "2GiB" in found[2]["message"]
    assert "secret" not in daemon.log and sha256(token_of("ann")) not in daemon.log
    assert all({"time", "level"} < json.loads(line).keys() for line in daemon.log.splitlines())


def test_the_text_format_quotes_values(launch, config):
    daemon = launch(*HOST, "--config", config)
    be_refused(TrustedApi(daemon.address, "x", scheme="Basic").ListDevices)
    line = wait_until(lambda: re.search(r"^\S+Z (info: call_refused .*)\n", daemon.log, re.M))
    assert line[1] == (
        'info: call_refused reason=UNAUTHENTICATED tenant="" method=ListDevices peer=unix '
        r'message="the authorization header is not \"Bearer TOKEN\""'
    )


def test_odd_bytes_stay_within_one_line_of_json(launch, config):
    daemon = launch(*HOST, "--config", config, "--log-format", "json")
    config.write_bytes(b'[a\x1b\xff"]')
    wait_until(lambda: "unknown section" in daemon.log)
    assert 'unknown section [a\\x1b\\xff"]' in events(daemon, None)[-1]["message"]


def test_a_flood_is_counted_and_hides_nothing_else(launch, config):
    daemon = launch(*HOST, "--config", config, "--log-format", "json")
    ann = as_tenant(daemon, "ann")
    be_refused(ann.TrimPool, 1000)
    be_refused(as_tenant(daemon, "bob").TrimPool)
    with out_of_memory():
        ann.allocate(ann.lease(), 2 * GIB)

    def count(name, tenant, reason):
        found = [e for e in events(daemon, name) if e.get("tenant") == tenant]
        return sum(e.get("count", 1) for e in found if e["reason"] == reason)

    flood = ("ann", "PERMISSION_DENIED")
    wait_until(lambda: count("call_refused", *flood) + count("lines_dropped", *flood) == 1000)
    wait_until(lambda: count("call_refused", "ann", "OUT_OF_MEMORY") == 1)
    assert 100 <= count("call_refused", *flood) < 1000
    assert count("call_refused", "bob", "PERMISSION_DENIED") == 1


def test_a_full_pipe_holds_up_no_call_no_reload_and_no_exit(folder, config):
    address = f"unix:{folder}/sock"
    command = [DAEMON, *HOST, "--config", config, "--listen", address]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as daemon:
        try:
            fcntl.fcntl(daemon.stderr, fcntl.F_SETPIPE_SZ, 4096)
            assert any(b"is ready" in line for line in daemon.stderr)
            be_refused(Api(address).ListDevices, 200)
            watch = TrustedApi(address, token_of("ann")).WatchMemoryStats()
            next(watch)
            for name in ("bob", "cat"):
                write_config(config, {name: {}})
                daemon.send_signal(signal.SIGHUP)
                api = TrustedApi(address, token_of(name))
                wait_until(lambda api=api: gets_in(api))
            assert watch.code().name == "UNAUTHENTICATED"
            daemon.terminate()
            assert daemon.wait(timeout=60) == 0
            assert 0 < daemon.stderr.read().count(b"call_refused") < 100
        finally:
            daemon.kill()


def gets_in(api):
    with contextlib.suppress(grpc.RpcError):
        return api.ListDevices()
