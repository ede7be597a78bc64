"""A driver that does not answer. The simulator holds the exact times, and that of liveness."""

import urllib.error

import pytest

from support.cache import StockCache
from support.paths import MIB
from support.processes import wait_until
from support.wire import span

SERVING, NOT_SERVING = 1, 2


def reasons(daemon):
    return [device.properties.unavailable_reason for device in daemon.api.ListDevices().devices]


def takes_keys(daemon):
    return [device.stats.cache_limit_bytes > 0 for device in daemon.api.ListDevices().devices]


def offered(daemon):
    return [device["index"] for device in daemon.json("fit", "1GiB")["devices"]]


def test_a_hang_makes_its_device_unavailable_until_the_call_returns(fake, folder):
    """Three daemons share the one wait."""
    gate, slow = folder / "gate", folder / "slow"
    frozen = fake("t4", "--metrics", "127.0.0.1:0", FAKE_CUDA_FAULTS=f"*:@{gate}:hold")
    stuck = fake("t4,t4", FAKE_CUDA_FAULTS=f"cuMemcpyHtoDAsync_v2:@{gate}:hold")
    busy = fake("t4", FAKE_CUDA_FAULTS=f"cuMemCreate:@{slow}:1s,cuMemcpyHtoDAsync_v2:@{slow}:1s")
    kept = frozen.api.allocate(frozen.api.lease(), 4)
    frozen.api.write(kept, b"kept")
    target = stuck.api.allocate(stuck.api.lease(device="0"), 4)
    scattered = busy.api.allocate(busy.api.lease(), 512)
    cache = StockCache(stuck.api)
    keys = cache.fill("key", 64, 1)

    slow.touch()
    ranges = [span(scattered, 2 * at, 1) for at in range(256)]
    long_calls = [
        busy.api.start("Write", iter([{"ranges": ranges, "data": bytes(256)}])),
        busy.api.start(
            "Allocate", {"lease_id": scattered.lease_ids[0], "specs": [{"size_bytes": 2048 * MIB}]}
        ),
    ]
    busy.api.stats()  # A connection's calls arrive in order.
    gate.touch()
    try:
        write = stuck.api.start("Write", iter([{"ranges": [span(target)], "data": b"late"}]))
        for daemon in (frozen, stuck):
            wait_until(lambda: "device 0 is not ready" in daemon.log, timeout=30)  # noqa: B023
        assert "hangs" in reasons(frozen)[0]
        assert frozen.api.Check().status == NOT_SERVING
        assert frozen.api.Check(service="liveness").status == SERVING
        assert frozen.http("/healthz") == "serving\n"
        with pytest.raises(urllib.error.HTTPError, match="503"):
            frozen.http("/readyz")
        assert "fits nowhere" in frozen.cli("fit", "1GiB").stderr
        assert "hangs" in frozen.cli("run", "--reserve", "1GiB", "--", "true").stderr
        assert not frozen.api.RenewLeases(lease_ids=kept.lease_ids).lost_lease_ids

        assert [bool(reason) for reason in reasons(stuck)] == [True, False]
        assert (offered(stuck), stuck.api.Check().status) == ([1], SERVING)
        assert takes_keys(stuck) == [False, True] and 0 < len(cache.held(keys, 1)) < len(keys)

        assert not any(call.done() for call in long_calls)
        assert reasons(busy) == [""] and "not ready" not in busy.log
    finally:
        gate.unlink()
        slow.unlink()

    for call in (write, *long_calls):
        call.result()
    for daemon in (frozen, stuck):
        wait_until(lambda: "device 0 is ready again" in daemon.log)  # noqa: B023
    assert (offered(frozen), frozen.api.Check().status) == ([0], SERVING)
    assert (frozen.api.read(kept), stuck.api.read(target)) == (b"kept", b"late")
    assert takes_keys(stuck) == [True, True] and cache.held(keys, 1) == keys
