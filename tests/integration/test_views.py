"""gpupool top, map, events and trim."""

import json
import os
import pty
import re
import subprocess
import termios

from support.paths import CLI, GIB, MIB
from support.processes import environment
from support.wire import message, out_of_memory

NASTY = '"</script><img src=x>\n\x1b[2J'


def populate(api):
    first, second = api.lease(labels={"job": NASTY}), api.lease(labels={"job": "other"})
    blocks = [
        api.allocate(lease, size * MIB, label=NASTY)
        for lease, size in ((first, 256), (first, 128), (second, 128))
    ]
    api.free(blocks[1])
    with out_of_memory():
        api.allocate(first, 2 * GIB)
    return first, second


def test_a_label_stays_text_in_every_view(host, folder):
    populate(host.api)
    for command in ("top", "map", "events", "leases", "allocations"):
        text = host.cli(command, LC_ALL="C").stdout
        assert "</script>" in text and text.replace("\n", "").isprintable()
        assert not re.search(r"src=x>$", text, re.M), "the newline was printed"
    (event,) = host.json("events")["events"]
    assert set(event) == {"server", *message("Event").DESCRIPTOR.fields_by_name}
    assert event["labels"]["job"] == event["holders"][0]["labels"]["job"] == NASTY
    assert [item["label"] for item in host.json("map")["layout"] if item["kind"] == "block"] == [
        NASTY
    ] * 2

    assert host.cli("map", "--html", folder / "map.html").returncode == 0
    page = (folder / "map.html").read_text()
    assert page.count("</script>") == 1 and "<img" not in page and "://" not in page
    assert json.loads(re.search(r"blocks:\[(.*),\]", page)[1].join("[]"))[4] == NASTY


def test_a_failed_map_leaves_the_old_page(host, folder):
    (folder / "out").mkdir()
    (page := folder / "out/map.html").write_text("old")
    assert host.cli("map", "--html", page, "--server", folder / "none").returncode == 3
    assert host.cli("map", "--html", page, "--heap", "pinned").returncode == 1
    assert [(path, path.read_text()) for path in page.parent.iterdir()] == [(page, "old")]
    result = host.cli("map", "--html", folder / "no/such/folder")
    assert result.returncode == 1 and "cannot write" in result.stderr


def test_the_map_shows_each_lease_and_the_cache(host):
    first, second = populate(host.api)
    text = host.cli("map").stdout
    cells = "".join(re.findall(r"^ *[0-9a-f]+  (\S+)$", text, re.M))
    assert cells == "A" * 512 + ("." * 16 + ":" * 16) * 8 + "B" * 256
    assert re.search(rf"A +256MiB in 1 +lease {first}", text)
    assert re.search(rf"B +128MiB in 1 +lease {second} +job=other", text)


def test_top_prints_one_frame_into_a_pipe(host, folder):
    first, second = populate(host.api)
    result = host.cli("top", "--server", host.address, "--server", folder / "none", LC_ALL="C")
    lines = result.stdout.splitlines()
    assert lines[1] == "  " + "#" * 28 + "=" * 10 + "." * 38
    assert lines[2] == "  # active 384MiB  = cached 128MiB  + other 0B  . free 512MiB"
    assert str(first) in lines[4] and str(second) in lines[5]
    assert result.returncode == 1 and "cannot reach" in result.stderr


def test_top_follows_changes_and_restores_the_terminal(host):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    command = [CLI, "top", "--interval", "20ms", "--server", host.address]

    def read_until(wanted):
        seen = b""
        while wanted not in seen:
            seen += os.read(ours, 4096)

    with subprocess.Popen(
        command, env=environment(TERM="xterm"), stdin=theirs, stdout=theirs
    ) as top:
        read_until(b"active 0B")
        host.api.allocate(host.api.lease(), 64 * MIB)
        read_until(b"up to 64MiB")
        os.write(ours, b"q")
        read_until(b"\x1b[?1049l")
    assert top.returncode == 0 and termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_trim_gives_back_the_cache(daemon):
    populate(daemon.api)
    assert daemon.json("trim", "--reset-peaks")["devices"][0]["released_bytes"] == 128 * MIB
    stats = daemon.api.stats()
    assert stats.peak_reserved_bytes == stats.peak_active_bytes == 384 * MIB
