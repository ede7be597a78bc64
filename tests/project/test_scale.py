"""A million allocations. It is here, and not in the integration suite, to run only once."""

import subprocess

from support.paths import CLI, GIB
from support.processes import environment, wait_until
from support.wire import message

COUNT = 1_000_000


def test_a_million_allocations_are_listed_and_drawn_beside_other_clients(host, folder):
    api = host.api
    lease = api.lease()
    request = message("AllocateRequest")(lease_id=lease, specs=[{"size_bytes": 1}] * 4000)
    for _ in range(COUNT // 4000):
        api.stub("Allocate")(request.SerializeToString())

    command = [CLI, "allocations", "--lease", str(lease), "--server", host.address]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as listing:
        # The lister is stuck on its pipe part of the way through, and holds nothing meanwhile.
        listing.stdout.readline()
        api.free(api.allocate(api.lease(), 1))
        assert listing.poll() is None
        assert sum(1 for _ in listing.stdout) == COUNT

    assert "in 1,000,000 blocks" in host.cli("map").stdout
    assert host.cli("map", "--html", folder / "map.html").returncode == 0
    assert (folder / "map.html").read_text().count(",256,0,") == COUNT
    api.ReleaseLease(lease_id=lease)
    # Others are answered all through the reclaiming, not only before and after it.
    during = [api.stats() for _ in range(50)]
    assert all(s.num_frees == COUNT + 1 and s.largest_block_bytes < GIB for s in during)
    wait_until(lambda: api.stats().largest_block_bytes == GIB)
