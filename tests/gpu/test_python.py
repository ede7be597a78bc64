"""The Python package's GPU memory, used through the driver as an array library would use it."""

import textwrap

import pytest

from support.paths import GIB
from support.python import check_python

# Each test is a program of its own, which can be put on the fake driver.
PRELUDE = """
import ctypes, gc
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

MIB = 1 << 20
driver = ctypes.CDLL("libcuda.so.1")
device = gpupool.connect().device()
lease = device.lease()

def cuda(name, *arguments):
    assert (result := getattr(driver, name)(*arguments)) == 0, (name, result)

context = c_void_p()
cuda("cuInit", 0)
cuda("cuDevicePrimaryCtxRetain", byref(context), 0)
cuda("cuCtxSetCurrent", context)

def put(address, data):
    cuda("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))
    cuda("cuCtxSynchronize")

def get(address, size):
    data = ctypes.create_string_buffer(size)
    cuda("cuMemcpyDtoH_v2", data, c_uint64(address), c_size_t(size))
    return data.raw
"""
ENDING = """
gc.collect()
cuda("cuDevicePrimaryCtxRelease_v2", 0)
"""


@pytest.fixture
def run_program(backend, start, cuda_settings):
    if backend == "host":
        pytest.skip("the host device has no GPU memory")
    daemon = start(None, "--pinned-memory", GIB // 16)
    return lambda code: check_python(
        PRELUDE + textwrap.dedent(code) + ENDING, daemon, **cuda_settings
    )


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

        small, large = alloc(first, 2 * MIB), alloc(last, 20 * MIB)
        assert alloc(last, 2 * MIB) is None and alloc(first, 2 * MIB, gpu=1) is None
        assert held() == {lease.id: 2, other.id: 20}

        # A segment outlives its lease's close, which ends new ones.
        other.close()
        assert alloc(last, 2 * MIB) is None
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
