"""NumPy and PyTorch on buffers; and gpupool.torch on the fake driver's GPUs, by a stand-in."""

import gc
import types

import numpy
import pytest
import torch

from support.paths import GIB, MIB
from support.processes import fake_driver
from support.python import check_example, check_python, doc_examples, use_package
from support.trust import token_of, write_config

use_package()

import gpupool.torch  # noqa: E402
from gpupool.torch._devices import find_device  # noqa: E402

CONSUMERS = {
    "numpy.asarray": numpy.asarray,
    "numpy.from_dlpack": numpy.from_dlpack,
    "numpy.frombuffer": lambda buffer: numpy.frombuffer(buffer, numpy.uint8),
    "numpy.ndarray": lambda buffer: numpy.ndarray(MIB, numpy.uint8, buffer),
    "numpy.ndarray of a view": lambda buffer: numpy.ndarray(MIB, numpy.uint8, memoryview(buffer)),
    "torch.from_dlpack": torch.from_dlpack,
    "torch.from_dlpack, unversioned": lambda buffer: torch.from_dlpack(buffer.__dlpack__()),
    "torch.frombuffer": lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8),
}


@pytest.mark.parametrize("consume", CONSUMERS.values(), ids=CONSUMERS)
def test_an_array_is_the_memory_and_keeps_it(host, consume):
    with gpupool.connect(host.address) as client:
        buffer = client.device().lease().alloc(MIB, mapped=True)
        array = consume(buffer)
        array[:] = 3
        assert buffer.read(1, MIB - 1) == b"\3"
    del buffer, client
    gc.collect()
    assert array.sum() == 3 * MIB and host.api.stats().live_leases == 1
    del array
    assert host.api.stats().live_leases == 0


def test_numpy_knows_that_sealed_memory_is_read_only(host):
    lease = gpupool.connect(host.address).device().lease()
    buffer = lease.alloc(8, mapped=True)
    lease.open_name("sealed", "create").seal([buffer])
    for array in numpy.asarray(buffer), numpy.from_dlpack(buffer), numpy.frombuffer(buffer):
        assert not array.flags.writeable


@pytest.fixture
def devices(fake):
    with gpupool.connect(fake("h100,t4,a100").address) as client:
        yield client.devices()


@pytest.fixture
def fractions(devices, monkeypatch):
    """PyTorch sees the third GPU and the first, in that order. These are the limits it is given."""
    visible = devices[2].properties(), devices[0].properties()
    seen = [types.SimpleNamespace(total_memory=found.total_memory_bytes) for found in visible]
    ordinals = {found.uuid: ordinal for ordinal, found in enumerate(visible)}
    monkeypatch.setattr("gpupool.torch._devices._drivers_ordinal", ordinals.get)
    fractions = {}
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: len(seen),
        "current_device": lambda: 1,
        "get_device_properties": seen.__getitem__,
        "set_per_process_memory_fraction": lambda part, gpu: fractions.update({gpu: part}),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return fractions


def test_gpus_are_matched_by_uuid(devices, fractions):
    client = devices[0].client
    found = [find_device(client, wanted).ordinal for wanted in (None, "cuda", "cuda:0", "cuda:1")]
    assert found == [0, 0, 2, 0]
    with pytest.raises(gpupool.NotFoundError, match=r"device cpu.*T4"):
        find_device(client, "cpu")
    with pytest.raises(gpupool.NotMappableError, match=r"T4.*not a GPU that PyTorch sees"):
        gpupool.torch.mem_pool(devices[1].lease())


def test_a_pool_is_given_working_functions_that_last_as_long_as_it(fake):
    program = """
        import contextlib, ctypes, resource, torch, gpupool.torch
        from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p

        class MemPool:
            def __init__(self, functions):
                self.alloc = CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(functions[0])
                self.free = CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(functions[1])

        device = gpupool.connect().device()
        torch._C._cuda_customAllocator = lambda *functions: functions
        torch.cuda.MemPool, torch.cuda.device = MemPool, contextlib.nullcontext
        torch.cuda.is_available = lambda: True
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))

        pool = gpupool.torch.mem_pool(device.lease())
        assert pool.device == torch.device("cuda", 1)
        segments = [pool.alloc(2 << 20, 1, None) for _ in range(100)]
        print(device.stats().active_bytes >> 20)
        free = pool.free
        del pool
        print(device.stats().live_leases)
        for segment in segments:
            free(segment, 2 << 20, 1, None)
        print(device.stats().live_leases)
    """
    reordered = fake_driver("h100,t4", CUDA_VISIBLE_DEVICES="1,0")
    assert check_python(program, fake("h100,t4"), **reordered).split() == ["200", "1", "0"]


def test_a_mig_slice_is_found_though_pytorch_gives_it_another_uuid(fake):
    program = """
        import ctypes, types, uuid, torch
        from gpupool.torch._devices import cuda_ordinal

        def properties_as_the_runtime_has_them(ordinal):
            driver, found = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
            assert driver.cuInit(0) == driver.cuDeviceGetUuid(found, ordinal) == 0
            return types.SimpleNamespace(uuid=uuid.UUID(bytes=found.raw))

        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
        torch.cuda.get_device_properties = properties_as_the_runtime_has_them
        print(*(cuda_ordinal(device.properties()) for device in gpupool.connect().devices()))
    """
    settings = fake_driver("mig,t4,a100", CUDA_VISIBLE_DEVICES="1,0")
    assert check_python(program, fake("mig,t4,a100"), **settings).split() == ["1", "0", "None"]


def test_each_visible_gpu_is_limited_to_its_reservations(devices, fractions, monkeypatch):
    monkeypatch.delenv("GPUPOOL_LEASES", raising=False)
    assert gpupool.torch.limit_to_reservation() == fractions == {}

    server = devices[0].properties().server
    sizes = [(0, 8), (0, 2), (1, 1), (2, 4)]
    leases = [devices[at].lease(reserve_bytes=size * GIB, external=True) for at, size in sizes]
    with devices[2].lease(reserve_bytes=GIB):
        monkeypatch.setenv("GPUPOOL_LEASES", "".join(f" {one.id}@{server}," for one in leases))
        assert gpupool.torch.limit_to_reservation(spare_bytes=GIB) == {0: 3 * GIB, 1: 9 * GIB}
    total = [devices[at].properties().total_memory_bytes for at in (2, 0)]
    assert fractions == {0: 3 * GIB / total[0], 1: 9 * GIB / total[1]}

    with pytest.raises(ValueError, match="leaves nothing"):
        gpupool.torch.limit_to_reservation(spare_bytes=4 * GIB)
    leases[0].close()
    with pytest.raises(gpupool.LeaseLostError, match=str(leases[0].id)):
        gpupool.torch.limit_to_reservation()
    monkeypatch.setenv("GPUPOOL_LEASES", server)
    with pytest.raises(ValueError, match="ID@ADDRESS"):
        gpupool.torch.limit_to_reservation()


def test_a_guest_is_limited_to_its_tokens_reservations(fake, fractions, folder, monkeypatch):
    config = write_config(folder / "ini", {"root": {"role": "admin"}})
    daemon = fake("h100,t4,a100", "--config", config)
    with gpupool.connect(daemon.address, token=token_of("root")) as root:
        root.device(0).lease(reserve_bytes=2 * GIB, key="k", token="pod")
    monkeypatch.delenv("GPUPOOL_LEASES", raising=False)
    monkeypatch.setenv("GPUPOOL_SERVERS", daemon.address)
    for token, caps in (("pod", {1: 2 * GIB}), (token_of("root"), {})):
        monkeypatch.setenv("GPUPOOL_TOKEN", token)
        assert gpupool.torch.limit_to_reservation() == caps


def test_a_reservation_is_found_after_its_daemon_has_moved(devices, fractions, folder, monkeypatch):
    (server,) = devices[0].client.servers()
    former = f"unix:{folder}/former"
    lease = devices[0].lease(reserve_bytes=GIB, external=True)
    monkeypatch.setenv("GPUPOOL_SERVERS", f"unix:{folder}/dead,{server.server}")
    monkeypatch.setenv("GPUPOOL_LEASES", f"{lease.id}@{former}")
    monkeypatch.setenv("GPUPOOL_VAULTS", f"{server.instance_id}@{former}")
    assert gpupool.torch.limit_to_reservation() == {1: GIB}
    lease.close()
    with pytest.raises(gpupool.LeaseLostError, match=str(lease.id)):
        gpupool.torch.limit_to_reservation()


@pytest.mark.parametrize("code", doc_examples(with_torch=True), ids=lambda _: "")
def test_example_of_the_docs(host, tmp_path, code):
    check_example(code, host, tmp_path)


def test_the_cache_takes_tensors_and_arrays_as_pieces(host):
    keys, values = torch.arange(6, dtype=torch.bfloat16).view(2, 3), numpy.arange(4.0)
    room = [torch.empty_like(keys), numpy.empty_like(values)]
    with gpupool.connect(host.address) as client:
        cache = client.cache("model")
        assert cache.put_async(["a"], [[keys.clone(), values]]).result() == [True]
        assert cache.get_into(["a"], [room]) == [True]
        with pytest.raises(gpupool.InvalidArgumentError, match=r"item 0: .* contiguous"):
            cache.put(["b"], [keys.T])
    assert torch.equal(room[0], keys) and numpy.array_equal(room[1], values)
