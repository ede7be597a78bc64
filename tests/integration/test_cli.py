"""gpupool, as people and scripts use it."""

import http.server
import json
import os
import pty
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.paths import CLI, DEMO_TRACE, MIB
from support.processes import environment, pause, run, wait_until
from support.wire import message

NASTY = 'a "b" <i>\n\x1b[2J\\ é'


def fields(name):
    return set(message(name).DESCRIPTOR.fields_by_name)


def test_json_has_the_wires_fields(daemon):
    api = daemon.api
    lease = api.AcquireLease(ttl={"seconds": 90}, labels={NASTY: NASTY}).lease
    block = api.allocate(lease.id, 1000, label=NASTY)

    (device,) = daemon.json("devices")["devices"]
    assert set(device) >= fields("DeviceProperties") | fields("MemoryStats")
    assert device["kind"] in ("cpu", "cuda") and device["prefix_continuation_bit_exact"] is False
    stats = daemon.json("stats")
    beside = {"server", "measured_leases", "processes"}
    assert stats["errors"] == [] and set(stats["devices"][0]) == fields("MemoryStats") | beside
    for field, value in api.stats().ListFields():
        assert field.message_type or stats["devices"][0][field.name] == value

    (item,) = daemon.json("leases")["leases"]
    assert set(item) == fields("Lease") | {"server"}
    assert (item["id"], item["ttl"], item["labels"]) == (lease.id, 90, {NASTY: NASTY})
    assert item["created_at"][:19] == lease.created_at.ToJsonString()[:19]
    (item,) = daemon.json("allocations", "--lease", lease.id)["allocations"]
    assert set(item) == fields("Allocation") | {"server"}
    assert (item["id"], item["label"], item["server"]) == (block.id, NASTY, daemon.library_address)


def test_tables_have_a_row_each_and_keep_text_as_text(host):
    assert (host.cli("leases").stdout, host.cli("leases").stderr) == ("", "no leases\n")
    block = host.api.allocate(host.api.lease(labels={"k": NASTY}), 3 * MIB, label=NASTY)
    for command in ("devices", "stats", "leases", "allocations", "health"):
        heading, row = host.cli(command).stdout.splitlines()
        assert heading.isupper() and row.isprintable() and len(heading) <= 80
    assert row.split()[1:] == ["serving", "serving"]
    row = host.cli("allocations").stdout.splitlines()[1]
    assert row.split()[:3] == ["0", str(block.id), "3MiB"] and row.endswith(r"<i>\n\x1b[2J\ é")
    assert "largest_block_bytes" in host.cli("stats", "--device", "0").stdout


def test_long_lists_are_whole(host):
    host.api.Allocate(lease_id=host.api.lease(), specs=[{"size_bytes": 1}] * 2500)
    assert len(host.cli("allocations").stdout.splitlines()) == 2501
    assert len({item["id"] for item in host.json("allocations")["allocations"]}) == 2500


def test_exit_status_tells_how_many_servers_answered(host, launch, folder):
    hung = launch("--backend", "host")
    pause(hung.process)
    dead = ["--server", f"{folder}/none", "--server", hung.address, "--timeout", "1s"]
    for command, key in (("stats", "devices"), ("health", "servers")):
        result = host.cli(command, *dead, "--server", host.address, "--json")
        output = json.loads(result.stdout)
        assert result.returncode == 1
        assert [item["server"] for item in output[key]] == [host.address]
        assert [e["reason"] for e in output["errors"]] == ["UNAVAILABLE", "DEADLINE_EXCEEDED"]
    assert host.cli("leases", *dead).returncode == 3
    assert host.cli("replay", DEMO_TRACE, *dead).returncode == 3


def test_device_selects_by_uuid_across_servers(host, fake):
    other = fake("t4,h100")
    both = ["--server", host.address, "--server", other.address]
    uuid = other.api.stats("1").uuid
    (report,) = host.json("replay", DEMO_TRACE, *both, "--device", uuid.upper())["replays"]
    assert (report["device"], other.api.stats("1").num_allocs) == (uuid, report["allocations"])
    assert host.cli("stats", *both, "--device", "0").returncode == 2
    for words in (["stats", "--device", "7"], ["allocations", "--lease", "7"]):
        result = host.cli(*words)
        assert result.returncode == 1 and "there is no" in result.stderr


@pytest.mark.parametrize(
    ("words", "settings", "complaint"),
    [
        (["frob"], {}, 'unknown command "frob"'),
        (["stats", "--frob"], {}, "unknown flag --frob"),
        (["stats", "-xy"], {}, "unknown flag -x"),
        (["stats", "--time=1s"], {}, "unknown flag --time"),
        (["stats", "--json=1"], {}, "--json takes no value"),
        (["stats", "--timeout", "9999h"], {}, "--timeout: it must be from"),
        (["stats", "--verify"], {}, "stats does not take --verify"),
        (["stats", "extra"], {}, "unexpected argument"),
        (["replay"], {}, "needs a TRACE"),
        (["fit", "lots"], {}, '"lots" is not a size'),
        (["fit", "1", "--count", "0"], {}, "is not a number from 1"),
        (["fit", "1", "--compute-capability", "86"], {}, "is not like 8.6"),
        (["run", "true", "--reserve", "1"], {}, "run needs --reserve SIZE"),
        (["run", "--reserve", "1", "--"], {}, "needs a COMMAND"),
        (["run", "--reserve", "0", "true"], {}, "more than 0"),
        (["put", "-"], {}, "put needs --name"),
        (["put", "-", "--name", "é" * 257], {}, "up to 512 bytes"),
        (["get", "x", "-", "--json"], {}, "both need stdout"),
        (["revoke", "x"], {}, "is not a lease's id"),
        (["stats", "--token=x"], {}, "unknown flag --token"),
        (["stats", "--timeout", "5"], {}, "is not a duration"),
        (["stats", "--server", "http://x"], {}, "is not an address"),
        (["stats"], {"GPUPOOL_TTL": "10ms"}, "GPUPOOL_TTL must be from 1s"),
        (["stats"], {"GPUPOOL_LABELS": "team"}, 'GPUPOOL_LABELS: "team" is not key=value'),
    ],
)
def test_wrong_usage(host, words, settings, complaint):
    result = host.cli(*words, **settings)
    assert (result.returncode, result.stdout) == (2, "") and complaint in result.stderr


def test_a_dns_entry_always_shows_its_servers(launch):
    daemon = launch("--backend", "host", "--listen", "127.0.0.1:0")
    entry = f"dns:{daemon.tcp_address}"
    rows = run(CLI, "devices", GPUPOOL_SERVERS=entry).stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["SERVER", daemon.tcp_address]
    assert "takes a UUID" in daemon.cli("stats", "--server", entry, "--device", "0").stderr


def test_another_kind_of_server_is_named():
    other = grpc.server(ThreadPoolExecutor(1))
    port = other.add_insecure_port("127.0.0.1:0")
    other.start()
    assert "some other gRPC service" in run(CLI, "devices", "--server", f"127.0.0.1:{port}").stderr
    other.stop(None)

    class Web(http.server.BaseHTTPRequestHandler):
        def handle(self):
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
            self.rfile.read()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Web) as web:
        threading.Thread(target=web.serve_forever).start()
        result = run(CLI, "devices", "--server", f"127.0.0.1:{web.server_port}")
        web.shutdown()
    assert result.returncode == 3 and "an HTTP server" in result.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_traces_are_read_as_people_type_them(host, folder, newline):
    lines = ["\ufeff# note", "", " A x\t1 KiB # why", "a 2 0", "F x ", "a x 2048", "\t", "f 2"]
    (folder / "trace").write_bytes(newline.join(lines).encode())
    (report,) = host.json("replay", folder / "trace", "--verify")["replays"]
    assert (report["events"], report["peak_live_bytes"]) == (5, 2048)
    (folder / "trace").write_bytes(newline.join([*lines, "f 2"]).encode())
    assert "line 9:" in host.cli("replay", folder / "trace").stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("x 1 2", 'line 3: expected "a ID BYTES" or "f ID", found "x 1 2"'),
        ("a 2", "line 3: expected"),
        ("f 1 100", "line 3: expected"),
        ("a 2 -5", 'line 3: "-5" is not a size'),
        ("a 2 99999999999999999999", "line 3: the size"),
        ("a 1 5", "line 3: block 1 is still live from line 2"),
        ("f 2", "line 3: block 2 is not live"),
        ("a\0 \0", "line 3: this is not UTF-8"),
    ],
)
def test_a_bad_line_stops_replay_before_it_starts(host, line, complaint):
    result = host.cli("replay", "-", stdin_text=f"# first\na 1 100\n{line}\n")
    assert result.returncode == 1 and complaint in result.stderr
    assert host.api.stats().num_allocs == 0


def test_a_replay_that_does_not_fit_frees_all(host):
    result = host.cli("replay", "-", stdin_text="a 1 600MiB\na 2 600MiB\n")
    assert result.returncode == 1 and "line 2" in result.stderr
    assert "cannot allocate 600MiB" in result.stderr
    assert (host.api.stats().num_frees, host.api.leases()) == (1, [])


def test_an_interrupted_replay_has_shown_progress_and_frees_all(host, folder):
    (folder / "trace").write_text("a kept 100\n" + "a 1 100\nf 1\n" * 200_000)
    command = [CLI, "replay", folder / "trace", "--server", host.address]
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, env=environment(), stderr=theirs) as replay:
        seen = b""
        while b"of 400,001 events" not in seen:
            seen += os.read(ours, 1000)
        replay.send_signal(signal.SIGINT)
    os.close(ours)
    os.close(theirs)
    assert (replay.returncode, host.api.leases()) == (1, [])


def test_verify_notices_a_changed_byte(host, folder):
    (folder / "trace").write_text("a kept 999\n" + "a 1 100\nf 1\n" * 1500)
    command = [CLI, "replay", folder / "trace", "--verify", "--server", host.address]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as replay:
        wait_until(lambda: host.api.stats().num_allocs > 1)
        pause(replay)
        (kept,) = (block for block in host.api.allocations() if block.size_bytes == 999)
        host.api.write(kept, b"\0", 998)
        replay.send_signal(signal.SIGCONT)
        assert "a block has changed" in replay.stderr.read()
    assert replay.returncode == 1


def test_the_report_has_its_figures_and_a_chart(host):
    trace = "a 1 8MiB\na 2 8MiB\nf 1\nf 2\n"
    lines = host.cli("replay", "-", stdin_text=trace, LC_ALL="C").stdout.splitlines()
    assert lines[2:5] == ["peak live      16MiB", "peak reserved  16MiB", "live/reserved  100.0%"]
    assert (lines[6], lines[10]) == ("    16MiB + #..", "     8MiB +###.")


def test_bench_measures_real_copies_and_leaves_nothing(host):
    measures = {m["measure"]: m for m in host.json("bench", "--size", "1000001")["measures"]}
    stats = host.api.stats()
    copies = [m for m in measures.values() if m["size_bytes"]]
    assert len(copies) == 4 and all(0 < m["median"] <= m["p99"] for m in measures.values())
    assert stats.total_transferred_bytes == sum(m["samples"] + 1 for m in copies) * 1000001
    assert stats.num_allocs == stats.num_frees == measures["allocate_and_free"]["samples"] + 2
    refused = host.cli("bench", "--size", "1TiB")
    assert refused.returncode == 1 and "cannot allocate 1TiB" in refused.stderr


@pytest.mark.transports("ring")
def test_bench_names_the_transport(host):
    words = ("bench", "--size", "16MiB")
    rows = host.cli(*words, GPUPOOL_TRANSPORT="auto").stdout.splitlines()
    assert [row.split()[1] for row in rows] == ["TRANSPORT", *["shared_memory"] * 6]
    measures = json.loads(host.cli(*words, "--json", GPUPOOL_TRANSPORT="grpc").stdout)["measures"]
    assert {measure["transport"] for measure in measures} == {"grpc"}
