"""A million allocations. It is here, and not in the integration suite, to run only once."""

import subprocess

from support.paths import CLI
from support.processes import environment, wait_until
from support.wire import message

COUNT = 1_000_000


def test_a_million_allocations_are_listed_and_drawn_beside_other_clients(fake, folder):
    hold = folder / "hold"
    daemon = fake("h100:4GiB", FAKE_CUDA_FAULTS=f"cuMemsetD8Async:@{hold}:hold")
    api = daemon.api
    whole_bytes = api.stats().largest_block_bytes
    lease = api.lease()
    request = message("AllocateRequest")(lease_id=lease, specs=[{"size_bytes": 1}] * 4000)
    for _ in range(COUNT // 4000):
        last = api.stub("Allocate")(request.SerializeToString()).allocations[-1]
    api.write(last, b"x")

    command = [CLI, "allocations", "--lease", str(lease), "--server", daemon.address]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as listing:
        # The lister is stuck on its pipe part of the way through, and holds nothing meanwhile.
        listing.stdout.readline()
        api.free(api.allocate(api.lease(), 1))
        assert listing.poll() is None
        assert sum(1 for _ in listing.stdout) == COUNT

    assert "in 1,000,000 blocks" in daemon.cli("map").stdout
    assert daemon.cli("map", "--html", folder / "map.html").returncode == 0
    assert (folder / "map.html").read_text().count(",256,0,") == COUNT

    # The written block must be cleared, so the reclaiming cannot end while the driver is held.
    hold.touch()
    try:
        api.ReleaseLease(lease_id=lease)
        wait_until(hold.with_suffix(".held").exists, "the clearing to reach the driver")
        during = api.stats()
        assert (during.num_frees, during.active_bytes) == (COUNT + 1, 0)
        api.ReleaseLease(lease_id=api.lease())
    finally:
        hold.unlink()
    wait_until(lambda: api.stats().largest_block_bytes == whole_bytes)
    api.allocate(api.lease(), whole_bytes)
