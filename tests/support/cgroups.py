"""Made-up cgroups, in a mount namespace of the test's own."""

import pytest

from support.processes import run, tool

V1 = "cgroup cgroup rw,memory"
V2 = "cgroup2 cgroup2 rw"

ENTER = """set -e
mount --bind "$0/tree" /sys/fs/cgroup
mount --bind "$0/cgroup" /proc/$$/cgroup
mount --bind "$0/mountinfo" /proc/$$/mountinfo
exec "$@"
"""


def in_cgroups(folder, groups, mounts, files):
    """A command's prefix, from the lines of /proc/self/cgroup, the mounts as (root, folder, type
    and options), and their files."""
    if run(tool("unshare"), "-rm", "true").returncode:
        pytest.skip("this user cannot make namespaces")
    (folder / "cgroup").write_text(f"{groups}\n")
    with (folder / "mountinfo").open("w") as mountinfo:
        for root, name, kind in mounts:
            point = f"/sys/fs/cgroup/{name}".rstrip("/")
            print(f"40 36 0:36 {root} {point} rw shared:9 - {kind}", file=mountinfo)
    for name, value in files.items():
        (folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "tree" / name).write_text(f"{value}\n")
    return ("unshare", "-rm", "sh", "-c", ENTER, str(folder))
