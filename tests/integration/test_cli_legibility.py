"""What people look at: the table of devices, and the colours and legend of the map."""

import contextlib
import itertools
import json
import math
import os
import pty
import re
import subprocess

from support.paths import CLI, GIB, MIB
from support.processes import check, environment, tool


def test_devices_shows_room_within_80_columns(fake):
    daemon = fake("h100,mig,t4")
    daemon.api.lease(device="0", reserve_bytes=10 * GIB)
    daemon.api.allocate(daemon.api.lease(device="0"), 5 * GIB)
    lines = daemon.cli("devices").stdout.splitlines()
    assert lines[0].split() == ["DEVICE", "UUID", "TOTAL", "FREE", "RESERVABLE", "NAME"]
    assert len(lines) == 4 and max(map(len, lines)) <= 80
    stats = daemon.api.stats("0")
    shown = [float(cell.removesuffix("GiB")) for cell in lines[1].split()[3:5]]
    for figure, size in zip(shown, [stats.available_bytes, stats.reservable_bytes], strict=True):
        assert abs(figure - size / GIB) < 0.1 and figure < 65


def test_devices_of_several_servers_fit_too(fake):
    servers = [fake(model, "--listen", "127.0.0.1:0").tcp_address for model in ("mig", "h100")]
    lines = check(CLI, "devices", GPUPOOL_SERVERS=",".join(servers)).splitlines()
    assert len(lines) == 3 and max(map(len, lines)) <= 80 and "RESERVABLE" in lines[0]
    assert "A100-SXM4" in lines[1] and lines[1].endswith("+") and "H100" in lines[2]


def test_the_uuid_in_the_table_selects_its_device(fake):
    daemon = fake("h100,t4")
    start = daemon.cli("devices").stdout.splitlines()[1].split()[1]
    for words in (["stats"], ["fit", "1"]):
        (device,) = daemon.json(*words, "--device", start)["devices"]
        assert device["uuid"] == daemon.api.stats("0").uuid
    result = daemon.cli("stats", "--device", "GPU-")
    assert result.returncode == 2 and "several UUIDs start with GPU-" in result.stderr
    assert "there is no device" in daemon.cli("stats", "--device", "GPU-zz").stderr


# On linear RGB, from Machado, Oliveira and Fernandes (2009), at full severity.
VISIONS = {
    "usual": [(1, 0, 0), (0, 1, 0), (0, 0, 1)],
    "protanopia": [(0.152, 1.053, -0.205), (0.115, 0.786, 0.099), (-0.004, -0.048, 1.052)],
    "deuteranopia": [(0.367, 0.861, -0.228), (0.280, 0.673, 0.047), (-0.012, 0.043, 0.969)],
    "tritanopia": [(1.256, -0.077, -0.179), (-0.078, 0.931, 0.148), (0.005, 0.691, 0.304)],
}
TO_XYZ = [(0.434, 0.376, 0.190), (0.213, 0.715, 0.072), (0.018, 0.109, 0.873)]


def times(matrix, vector):
    return [max(0, sum(a * b for a, b in zip(row, vector, strict=True))) for row in matrix]


def as_seen(rgb, vision):
    """In CIELAB, where a distance of about 2 is just noticeable."""
    linear = [((value / 255 + 0.055) / 1.055) ** 2.4 for value in rgb]
    x, y, z = (value ** (1 / 3) for value in times(TO_XYZ, times(vision, linear)))
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def assert_distinct_for_all(colours):
    assert len(colours) >= 5
    for name, vision in VISIONS.items():
        for a, b in itertools.combinations(colours, 2):
            assert math.dist(as_seen(a, vision), as_seen(b, vision)) > 15, (name, a, b)


def populate(api):
    for rank in range(14):
        api.allocate(api.lease(), (30 - rank) * MIB)


# Runs the page's script on a stand-in for a browser, and prints what it made.
BROWSER = """
const made = [], painted = new Set();
const pen = { scale() {},
  fillRect(x, y, width, height) { if (height > 4) painted.add(this.fillStyle); } };
const element = (tag) => ({ tag, style: {}, clientWidth: 1000, append() {}, getContext: () => pen,
  appendChild(child) { made.push(child); return child; } });
const document = { body: element("body"), createElement: element, getElementById: element };
const devicePixelRatio = 1, addEventListener = () => {};
SCRIPT
console.log(JSON.stringify({ tags: made.map((each) => each.tag), painted: [...painted] }));
"""


def test_the_page_has_its_legend_on_top_and_colours_for_all(host, folder):
    populate(host.api)
    assert host.cli("map", "--html", folder / "map.html").returncode == 0
    script = re.search(r"<script>(.*)</script>", (folder / "map.html").read_text(), re.S)[1]
    page = json.loads(check(tool("node"), stdin_text=BROWSER.replace("SCRIPT", script)))
    assert page["tags"].index("table") < page["tags"].index("canvas")
    assert_distinct_for_all([bytes.fromhex(colour[1:]) for colour in page["painted"]])


def test_the_terminals_map_has_colours_for_all(host):
    populate(host.api)
    ours, theirs = pty.openpty()
    settings = environment(GPUPOOL_SERVERS=host.address, TERM="xterm", NO_COLOR="")
    output = b""
    with subprocess.Popen([CLI, "map"], env=settings, stdout=theirs), contextlib.suppress(OSError):
        os.close(theirs)
        while piece := os.read(ours, 65536):
            output += piece
    os.close(ours)
    codes = set(re.findall(r"\x1b\[([\d;]+)m", output.decode())) - {"0", "39"}
    # The first 16 colours are the user's theme's, so nothing can be said of them.
    assert all(code.startswith("38;5;") for code in codes)
    cube = list(itertools.product([0, 95, 135, 175, 215, 255], repeat=3))
    assert_distinct_for_all([cube[int(code.split(";")[2]) - 16] for code in codes])
