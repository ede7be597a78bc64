"""The host device's default size, under made-up cgroups in a mount namespace of the test's own."""

import pytest

from support.cgroups import V1, V2, in_cgroups
from support.paths import GIB, MIB

UNLIMITED_V1 = 2**63 - 4096
SERVICE = "/system.slice/gpupoold.service"

LAYOUTS = {
    "v1 service": (
        f"5:cpu,cpuacct:/other\n4:memory:{SERVICE}\n0::/",
        [("/", "memory", V1), ("/", "unified", V2)],
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/other/memory.limit_in_bytes": 64 * MIB,
            f"memory{SERVICE}/memory.limit_in_bytes": GIB,
        },
    ),
    "v1 slice, mounted with another controller": (
        f"4:cpu,memory:{SERVICE}",
        [("/", "cpu,memory", "cgroup cgroup rw,cpu,memory")],
        {
            "cpu,memory/system.slice/memory.limit_in_bytes": GIB,
            f"cpu,memory{SERVICE}/memory.limit_in_bytes": UNLIMITED_V1,
        },
    ),
    "v1 container in a limited pod": (
        "4:memory:/pod/container",
        [("/pod/container", "memory", V1)],
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/memory.stat": f"cache 4096\nhierarchical_memory_limit {GIB}\ntotal_rss 1",
        },
    ),
    "v2 nested": (
        "0::/a/b/c",
        [("/", "", V2)],
        {"a/memory.max": GIB, "a/b/memory.max": "max", "a/b/c/memory.max": 2 * GIB},
    ),
    "v2 below a container's root": (
        r"0::/my\x2dpod/inner",
        [(r"/my\134x2dpod", "", V2)],
        {"memory.max": 2 * GIB, "inner/memory.max": GIB},
    ),
    "v2 beside v1": (
        f"1:name=systemd:/\n0::{SERVICE}",
        [("/", "unified", V2)],
        {f"unified{SERVICE}/memory.max": GIB},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_host_device_is_half_of_the_lowest_limit(launch, folder, layout):
    daemon = launch("--backend", "host", prefix=in_cgroups(folder, *LAYOUTS[layout]))
    (device,) = daemon.json("devices")["devices"]
    assert device["total_memory_bytes"] == GIB // 2
