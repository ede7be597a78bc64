"""Kinds of fault that other systems have had, and that no test of one feature covers whole."""

import queue
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.paths import BUILD, CLI, GIB, MIB
from support.processes import environment, fake_driver, run, wait_until
from support.wire import METHODS, error_info, message, refused, span

EXTREMES = {
    "uint64": (2**64 - 1, 2**63),
    "int64": (-(2**63), 2**63 - 1),
    "uint32": (2**32 - 1,),
    "int32": (-(2**31), 2**31 - 1),
    "enum": (99, -1),
}


def mutations(descriptor, fields):
    """The request with one field changed: a number at an extreme, a message missing or empty."""
    for field in descriptor.fields:
        inner = field.message_type
        if inner and inner.GetOptions().map_entry:
            continue
        is_list = hasattr(getattr(message(descriptor.full_name)(), field.name), "append")
        if inner:
            given = fields.get(field.name, [{}] if is_list else {})
            values = [{}, *mutations(inner, given[0] if is_list else given)]
            yield fields | {field.name: None}
        else:
            kinds = (k for k in EXTREMES if field.type == getattr(field, f"TYPE_{k.upper()}"))
            values = EXTREMES.get(next(kinds, None), ())
        yield from (fields | {field.name: [value] if is_list else value} for value in values)


def good_fields(api):
    """Values for every request's fields that let it get past its first checks."""
    lease = api.lease()
    block = api.allocate(lease, 1000, mappable=True)
    return {
        "lease_id": lease,
        "allocation_id": block.id,
        "allocation_ids": [block.id],
        "specs": [{"size_bytes": 1}],
        "name": "draft",
        "mode": 3,
        "range": span(block, 0, 2),
        "ranges": [span(block, 0, 2)],
        "source": span(block, 0, 2),
        "target": span(block, 2, 2),
        "data": b"ab",
    }


def test_a_hostile_value_in_any_field_of_any_rpc_fails_that_call_alone(host):
    api, refusals = host.api, 0
    kept = api.allocate(api.lease(), 10)
    api.write(kept, b"untouched!")
    for name, method in METHODS.items():
        if not method.full_name.startswith("gpupool."):
            continue
        known = method.input_type.fields_by_name
        good = {key: value for key, value in good_fields(api).items() if key in known}
        for request in mutations(method.input_type, good):
            try:
                reply = api.stub(name)(
                    iter([request]) if method.client_streaming else request, timeout=60
                )
                if method.server_streaming:
                    next(reply, None)
                    reply.cancel()
            except grpc.RpcError as error:
                assert error_info(error).reason not in ("INTERNAL", "DEVICE_FAILED"), request
                refusals += 1
    assert refusals > 50 and api.read(kept) == b"untouched!"


@pytest.mark.parametrize("ending", ["expiry", "revoke", "parent", "free"])
def test_however_memory_is_lost_under_a_write_no_late_byte_lands(start, ending):
    api = start(8 * MIB).api
    parent = api.lease()
    lease = api.lease(2 if ending == "expiry" else 600, parent_lease_id=parent)
    block, messages = api.allocate(lease, 8 * MIB), queue.Queue()
    write = api.start("Write", iter(messages.get, None))
    messages.put({"ranges": [span(block, 0, 1)], "data": b"a"})
    wait_until(lambda: api.RenewLeases(lease_ids=[lease]) and api.read(block, 0, 1) == b"a")

    if ending == "revoke":
        api.RevokeLease(lease_id=lease)
    elif ending == "parent":
        api.ReleaseLease(lease_id=parent)
    elif ending == "free":
        api.free(block)
    wait_until(lambda: api.stats().active_bytes == 0)
    heir = api.allocate(api.lease(), 8 * MIB)
    messages.put({"ranges": [span(block, 1, 1)], "data": b"b"})
    messages.put(None)
    with refused("NOT_FOUND", reason="NOT_FOUND" if ending == "free" else "LEASE_LOST"):
        write.result()
    assert api.read(heir, 0, 2) == bytes(2)


def test_nvmls_figures_follow_the_gpu_in_any_order(fake):
    def windows(**settings):
        devices = fake("h100,t4", **settings).api.ListDevices().devices
        return {device.properties.name: device.stats.bar1_free_bytes for device in devices}

    in_order = windows()
    assert 0 < in_order["Tesla T4"] <= 256 * MIB < in_order["NVIDIA H100 80GB HBM3"]
    assert windows(CUDA_VISIBLE_DEVICES="1,0") == in_order


@pytest.mark.parametrize("call", ["cuMemsetD8Async", "cuMemUnmap"])
def test_nobody_waits_while_a_dead_lease_of_20_gib_is_reclaimed(fake, folder, call):
    gate = folder / "gate"
    api = fake("h100", FAKE_CUDA_FAULTS=f"{call}:@{gate}:hold").api
    lease, doomed = api.lease(), api.lease()
    api.allocate(lease, 1)
    for block in api.Allocate(lease_id=doomed, specs=[{"size_bytes": GIB}] * 20).allocations:
        api.write(block, b"secret")
    gate.touch()
    try:
        api.ReleaseLease(lease_id=doomed)
        trim = api.start("TrimPool", {})
        wait_until((folder / "gate.held").exists)
        assert api.allocate(lease, 1).id
        assert api.stats().num_frees == 20
        assert api.RenewLeases(lease_ids=[lease]).lost_lease_ids == []
        assert not trim.done()
    finally:
        gate.unlink()
    trim.result()
    assert api.stats().reserved_bytes == 2 * MIB


def test_a_daemon_that_lacks_an_rpc_is_named_with_its_version(host, folder):
    class WithoutNames(grpc.GenericRpcHandler):
        """Passes calls on, and ListNames under a name that the daemon does not know."""

        def service(self, details):
            call = host.api.channel.unary_unary(details.method.replace("ListNames", "Future"))

            def forward(request, context):
                try:
                    return call(request, timeout=60)
                except grpc.RpcError as error:
                    context.set_trailing_metadata(error.trailing_metadata())
                    context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(forward)

    older = grpc.server(ThreadPoolExecutor(2), [WithoutNames()])
    older.add_insecure_port(f"unix:{folder}/older")
    older.start()
    result = run(CLI, "names", "--server", f"unix:{folder}/older")
    older.stop(None)
    version = host.api.ListDevices().server_version
    assert result.returncode and f"gpupoold {version} does not have this RPC" in result.stderr


@pytest.mark.parametrize(
    "call",
    [
        "cuMemCreate",
        "cuMemcpyHtoDAsync_v2",
        "cuMemcpyDtoHAsync_v2",
        "cuMemImportFromShareableHandle",
    ],
)
def test_a_daemon_that_dies_inside_a_call_gives_an_error(fake, folder, call):
    (gate := folder / "gate").touch()
    daemon = fake("t4,t4", FAKE_CUDA_FAULTS=f"{call}:@{gate}:hold")
    settings = fake_driver("t4,t4", GPUPOOL_SERVERS=daemon.address, GPUPOOL_TIMEOUT="10m")
    with subprocess.Popen(
        [BUILD / "tests/swept_client", "tour"],
        env=environment(**settings),
        stdout=subprocess.PIPE,
        text=True,
    ) as client:
        try:
            wait_until((folder / "gate.held").exists)
            daemon.kill()
            assert client.communicate(timeout=60)[0].startswith("error UNAVAILABLE")
            assert client.returncode == 0
        finally:
            client.kill()
