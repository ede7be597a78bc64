"""DeviceService and health."""

import grpc
import pytest

from support.paths import GIB, MIB
from support.wire import about, refused

SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3


def test_a_new_device_is_empty(api, backend):
    reply = api.ListDevices()
    (device,) = reply.devices
    assert reply.node_name and reply.server_version and 0 < reply.instance_id < 2**53
    assert device.properties == api.GetDeviceProperties().properties
    assert device.properties.kind == (1 if backend == "host" else 2)
    assert (device.properties.sm_count == 0) == (backend == "host")
    assert device.properties.unavailable_reason == ""

    stats = device.stats
    assert stats.uuid == device.properties.uuid
    assert stats.device_total_bytes == device.properties.total_memory_bytes
    assert stats.available_bytes == stats.largest_block_bytes == GIB
    assert (stats.active_bytes, stats.reserved_bytes, stats.num_allocs) == (0, 0, 0)


def test_a_device_is_named_by_index_or_uuid(api):
    uuid = api.stats().uuid
    for name in ("0", " 0 ", uuid, uuid.upper(), uuid.lower()):
        assert api.stats(name).uuid == uuid
    for name in ("1", "-1", "GPU-0", str(2**64)):
        with refused("NOT_FOUND", name):
            api.stats(name)


def test_the_counters_follow_allocations(api):
    lease = api.lease()
    free = api.stats().device_free_bytes
    small, large = api.allocate(lease, 1000), api.allocate(lease, 20 * MIB + 1)
    api.free(large)
    stats = api.stats()
    assert (small.size_bytes, small.active_bytes) == (1000, 1024)
    assert (stats.requested_bytes, stats.active_bytes) == (1000, 1024)
    assert stats.peak_active_bytes == 1024 + 20 * MIB + 256
    assert stats.reserved_bytes == stats.peak_reserved_bytes >= stats.peak_active_bytes
    assert stats.cached_bytes == stats.reserved_bytes - 1024
    assert stats.device_free_bytes == about(free - stats.reserved_bytes)
    assert stats.available_bytes == GIB - 1024
    assert stats.largest_block_bytes == GIB - 2 * MIB
    assert (stats.num_allocs, stats.num_frees, stats.num_oom) == (2, 1, 0)

    api.allocate(lease, 20 * MIB)
    assert api.stats().extents_created == stats.extents_created > 0


def test_health(daemon):
    api = daemon.api
    assert api.Check().status == api.Check(service="liveness").status == SERVING
    with refused("NOT_FOUND"):
        api.Check(service="other")
    assert next(api.Watch(service="other")).status == SERVICE_UNKNOWN

    watch = api.Watch()
    assert next(watch).status == SERVING
    daemon.process.terminate()
    assert next(watch).status == NOT_SERVING
    with refused("UNAVAILABLE", reason="SHUTTING_DOWN"):
        next(watch)


def test_an_unknown_rpc_names_the_version(api):
    version = api.ListDevices().server_version
    with refused("UNIMPLEMENTED", version, "UNSUPPORTED"):
        api.channel.unary_unary("/gpupool.v1.DeviceService/Future")(b"", timeout=60)


def test_a_damaged_request_fails_alone(api):
    with refused("INVALID_ARGUMENT", "not a valid gpupool.v1.GetMemoryStatsRequest"):
        api.stub("GetMemoryStats")(b"\x0a\x05ab")
    with refused("INVALID_ARGUMENT", "not valid UTF-8"):
        api.stub("GetMemoryStats")(b"\x0a\x01\xff")
    with pytest.raises(grpc.RpcError, match="carried no"):
        api.channel.stream_unary("/gpupool.v1.DeviceService/GetMemoryStats")(iter([]))
    unknown_field = b"\xf8\x07\x01"
    assert api.stub("GetMemoryStats")(unknown_field).stats.uuid
