"""Python programs that use gpupool beside the CUDA driver, which may be the fake one."""

import textwrap

from support.python import check_python

PRELUDE = """
import ctypes, gc, time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

MIB = 1 << 20
READ, READ_WRITE = 1, 3
driver = ctypes.CDLL("libcuda.so.1")
device = gpupool.connect().device(0)
lease = device.lease()
contexts = {}

def cuda(name, *arguments):
    assert (result := getattr(driver, name)(*arguments)) == 0, (name, result)

def use_gpu(ordinal):
    if ordinal not in contexts:
        cuda("cuDevicePrimaryCtxRetain", byref(contexts.setdefault(ordinal, c_void_p())), ordinal)
    cuda("cuCtxSetCurrent", contexts[ordinal])

def put(address, data):
    cuda("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))
    cuda("cuCtxSynchronize")

def get(address, size):
    data = ctypes.create_string_buffer(size)
    cuda("cuMemcpyDtoH_v2", data, c_uint64(address), c_size_t(size))
    return data.raw

def gpu_address(buffer):
    return buffer.__cuda_array_interface__["data"][0]

def access_of(buffer, ordinal):
    location = (c_int * 2)(1, ordinal)
    cuda("cuMemGetAccess", byref(flags := c_uint64()), location, c_uint64(buffer.address))
    return flags.value

def begin_capture():
    cuda("cuStreamCreate", byref(stream := c_void_p()), 1)
    cuda("cuStreamBeginCapture_v2", stream, 0)
    return stream

def end_capture(stream):
    result = driver.cuStreamEndCapture(stream, byref(c_void_p()))
    cuda("cuStreamDestroy_v2", stream)
    return result

def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)

cuda("cuInit", 0)
use_gpu(0)
"""
ENDING = """
gc.collect()
for ordinal in contexts:
    cuda("cuDevicePrimaryCtxRelease_v2", ordinal)
"""


def check_cuda_program(code, daemon, **settings):
    """The program starts with a lease on the daemon's first device, and its first GPU current."""
    return check_python(PRELUDE + textwrap.dedent(code) + ENDING, daemon, **settings)
