"""The Python package's GPU memory, used through the driver as an array library would use it."""

import pytest

from support.cuda import check_cuda_program
from support.paths import GIB


@pytest.fixture
def run_program(backend, start, cuda_settings):
    if backend == "host":
        pytest.skip("the host device has no GPU memory")
    daemon = start(None, "--pinned-memory", GIB // 16)
    return lambda code: check_cuda_program(code, daemon, **cuda_settings)


def test_the_cuda_array_interface_keeps_its_memory_while_the_buffer_lives(run_program):
    run_program("""
        buffer = lease.alloc(MIB, mapped=True)
        part = buffer[256:512]
        interface = part.__cuda_array_interface__
        address, is_read_only = interface["data"]
        assert (interface["shape"], interface["typestr"], is_read_only) == ((256,), "|u1", False)
        put(address, b"from the GPU")
        assert buffer.read(12, offset=256) == b"from the GPU"
        assert not hasattr(lease.alloc(1), "__cuda_array_interface__")
        try:
            memoryview(buffer)
            sys.exit("the CPU was given a GPU's address")
        except BufferError:
            pass

        lease.close()
        assert get(address, 4) == b"from" and device.stats().live_leases == 1
        del part
        assert (device.stats().active_bytes, device.stats().live_leases) == (0, 0)
    """)


def test_dlpack_lends_sealed_memory_until_its_deleter_is_called(run_program):
    run_program("""
        class Tensor(ctypes.Structure):
            _fields_ = [
                ("version", ctypes.c_uint32 * 2), ("context", c_void_p),
                ("deleter", ctypes.CFUNCTYPE(None, c_void_p)), ("flags", c_uint64),
                ("data", c_void_p), ("device", c_int * 2), ("rank", c_int),
                ("type", ctypes.c_uint8 * 4), ("shape", ctypes.POINTER(ctypes.c_int64)),
            ]

        buffer = lease.alloc(1000, mapped=True)
        buffer.write(b"weights")
        lease.open_name("model", "create").seal([buffer])
        assert buffer.__dlpack_device__() == (2, 0)
        capsule = ctypes.py_object(buffer.__dlpack__(stream=1, max_version=(1, 0)))
        ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.POINTER(Tensor)
        tensor = ctypes.pythonapi.PyCapsule_GetPointer(capsule, b"dltensor_versioned")[0]
        used = b"used_dltensor_versioned"
        ctypes.pythonapi.PyCapsule_SetName(capsule, used)
        del capsule
        lease.close()

        assert (tensor.version[0], tensor.flags, list(tensor.device)) == (1, 1, [2, 0])
        assert (tensor.rank, tensor.shape[0], list(tensor.type)) == (1, 1000, [1, 8, 1, 0])
        assert tensor.data % 256 == 0 and get(tensor.data, 7) == b"weights"
        assert device.stats().live_leases == 1
        tensor.deleter(ctypes.addressof(tensor))
        assert device.stats().live_leases == 0
    """)


def test_pinned_memory_is_reached_from_both_sides(run_program):
    run_program("""
        buffer = lease.alloc(MIB, heap="pinned", mapped=True)
        memoryview(buffer)[:4] = b"both"
        assert get(buffer.__cuda_array_interface__["data"][0], 4) == buffer.read(4) == b"both"
        assert (buffer.heap, buffer.__dlpack_device__()) == ("pinned", (1, 0))
        del buffer
    """)


def test_the_allocator_that_pytorch_calls(run_program):
    run_program("""
        import tempfile
        from gpupool._allocator import Allocator

        library = ctypes.CDLL(Allocator.library)
        free = library[Allocator.free_symbol]
        free.argtypes = [c_void_p, c_size_t, c_int, c_void_p]

        def alloc(allocator, size, gpu=0):
            kind = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
            return kind((allocator.alloc_symbol, library))(size, gpu, None)

        def held():
            return {found.id: found.active_bytes // MIB for found in device.leases()}

        other = device.lease(limit_bytes=20 * MIB)
        first, *rest = [Allocator(lease) for _ in range(63)]
        last = Allocator(other)
        try:
            Allocator(lease)
            sys.exit("there was one allocator too many")
        except gpupool.Error as error:
            assert error.status is gpupool.Status.LIMIT_EXCEEDED
        del rest

        def refusal(*arguments):
            with tempfile.TemporaryFile("w+") as errors:
                saved = os.dup(2)
                os.dup2(errors.fileno(), 2)
                segment = alloc(*arguments)
                os.dup2(saved, 2)
                errors.seek(0)
                assert segment is None
                return errors.read()

        small, large = alloc(first, 2 * MIB), alloc(last, 20 * MIB)
        assert "limit" in refusal(last, 2 * MIB) and "device=" in refusal(first, 2 * MIB, 1)
        assert held() == {lease.id: 2, other.id: 20}

        # A segment outlives its lease's close, which ends new ones.
        other.close()
        assert "closed" in refusal(last, 2 * MIB)
        put(large, b"still here")
        # Work may be queued on a segment when it is freed.
        cuda("cuMemsetD8Async", c_uint64(large), 1, c_size_t(20 * MIB), None)
        free(large, 20 * MIB, 0, None)
        cuda("cuCtxSynchronize")
        assert held() == {lease.id: 2}

        # And it outlives its allocator, whose slot goes to the next.
        symbol = first.alloc_symbol
        del first
        assert Allocator(lease).alloc_symbol == symbol
        free(small, 2 * MIB, 0, None)
        assert held() == {lease.id: 0}
    """)


def test_sealed_pinned_memory_is_read_from_both_sides(run_program):
    run_program("""
        buffer = lease.alloc(MIB, heap="pinned", mapped=True)
        buffer.write(b"weights")
        lease.open_name("model", "create").seal([buffer])
        (opened,) = gpupool.connect().device().lease().open_name("model", mapped=True).buffers
        for each in buffer, opened:
            assert get(gpu_address(each), 7) == bytes(memoryview(each)[:7]) == b"weights"
            with open("/proc/self/maps") as maps:
                assert f"\\n{each.address:x}-{each.address + 2 * MIB:x} r--s" in maps.read()
        del buffer, opened, each
    """)


def test_sealed_memory_has_an_array_interface_that_pytorch_takes(run_program):
    run_program("""
        buffer = lease.alloc(MIB, mapped=True)
        lease.open_name("model", "create").seal([buffer])
        assert buffer.__cuda_array_interface__["data"] == (buffer.address, False)
        del buffer
    """)


def test_a_forked_child_keeps_no_gpu_memory(run_program):
    run_program("""
        import warnings

        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
        buffer = lease.alloc(16 * MIB, mapped=True)
        waits, wakes = os.pipe()
        if (child := os.fork()) == 0:
            os.close(wakes)
            os.read(waits, 1)
            os._exit(0)
        buffer.close()
        wait_until(lambda: device.stats().active_bytes == 0)
        os.close(wakes)
        os.waitpid(child, 0)
    """)


def test_garbage_does_not_spoil_a_graph_capture(run_program):
    run_program("""
        garbage = [
            lease.alloc(MIB, mapped=True),
            lease.alloc(MIB, mapped=True).__dlpack__(),
            memoryview(lease.alloc(MIB, heap="pinned", mapped=True)),
            gpupool.connect().device().lease().alloc(MIB, mapped=True)[:8],
        ]
        kept = lease.alloc(MIB, mapped=True)
        stream = begin_capture()
        garbage.clear()
        assert gpu_address(kept) and kept.__dlpack__()
        assert end_capture(stream) == 0
        wait_until(lambda: len(device.allocations()) == len(device.leases()) == 1)

        def is_mapped(address=c_uint64(kept.address), DEVICE_ORDINAL=9):
            return driver.cuPointerGetAttribute(byref(c_int()), DEVICE_ORDINAL, address) == 0

        del kept
        assert is_mapped()
        gpupool.free_garbage()
        assert not is_mapped()
    """)


def test_a_free_during_a_graph_capture_is_made_up_for(run_program):
    run_program("""
        buffer = lease.alloc(MIB, mapped=True)
        stream = begin_capture()
        buffer.close()
        assert end_capture(stream) == 901 and device.stats().orphaned_bytes == 2 * MIB
        other = lease.alloc(256)
        wait_until(lambda: device.stats().active_bytes == 256)
    """)
