"""No JSON key or metric that outputs.txt records goes away. ./run record-interface adds to it."""

import json
import os
import re

from support.namespaces import put_entries
from support.paths import GIB, MIB, ROOT
from support.processes import wait_until
from support.wire import out_of_memory

RECORD = ROOT / "tests/project/outputs.txt"


def keys_of(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys_of(path + "[]", item)
    elif isinstance(value, dict) and not path.endswith("labels"):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys_of(f"{path}.{key}", item)


def command_facts(daemon, folder):
    lease = daemon.api.lease(labels={"job": "a"})
    daemon.api.allocate(lease, MIB)
    with out_of_memory():
        daemon.api.allocate(lease, 100 * GIB)
    job = daemon.api.lease(reserve_bytes=GIB, external=True)
    daemon.api.ReportUsage(lease_id=job, measured_bytes=2 * GIB)
    (folder / "file").write_text("a x 1\n")
    put_entries(daemon.api, "model", 1)
    for words in (
        ["cache"],
        ["cache", "clear", "model"],
        ["put", folder / "file", "--name", "n"],
        *([name] for name in ("devices", "stats", "top", "health", "leases", "allocations")),
        *([name] for name in ("events", "map", "names", "trim", "doctor")),
        *(["stats", f"--view={view}"] for view in ("clika", "extended", "cal")),
        ["fit", "1MiB"],
        ["get", "n", folder / "copy"],
        ["rm", "n"],
        ["replay", folder / "file"],
        ["bench", "--size", "64KiB"],
        ["revoke", lease],
        ["init", folder / "pool", "--host", "localhost"],
        ["token", "vision", "--output", folder / "token"],
    ):
        yield from keys_of(f"json {words[0]} ", daemon.json(*words))
    yield from keys_of("json rm ", json.loads(daemon.cli("rm", "missing", "--json").stdout))


def drain_facts(daemon):
    daemon.api.lease()
    daemon.cli("put", "-", "--name", "n", stdin_text="bytes")
    yield from keys_of("json drain ", daemon.json("drain", "--force"))
    daemon.process.wait(timeout=60)


def daemon_facts(daemon):
    for name, labels in re.findall(r"^(\w+)(?:{(.*)})? ", daemon.http("/metrics"), re.M):
        yield f"metric {name}"
        yield from (f"metric {name} has {label}" for label in re.findall(r'(\w+)="', labels))
    wait_until(lambda: "lease_revoked" in daemon.log, "the log")
    for entry in map(json.loads, daemon.log.splitlines()):
        yield from keys_of(f"log {entry.get('event', 'message')} ", entry)


def test_no_json_key_or_metric_has_gone(fake, folder):
    daemon = fake("h100", "--metrics=127.0.0.1:0", "--log-format=json")
    found = {*command_facts(daemon, folder), *daemon_facts(daemon), *drain_facts(daemon)}
    recorded = set(RECORD.read_text().splitlines())
    assert sorted(recorded - found) == []
    if os.environ.get("RECORD_INTERFACE"):
        RECORD.write_text("".join(f"{fact}\n" for fact in sorted(found)))
    else:
        assert sorted(found - recorded) == [], "run ./run record-interface"
