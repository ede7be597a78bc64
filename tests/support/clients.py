"""The Python package's clients in this process, on the test's transport."""

import ctypes

import gpupool
from gpupool import _abi
from gpupool._calls import call

GRPC, DIRECT, SHARED_MEMORY = 1, 2, 3


def connect(daemon, **options):
    return gpupool.connect(daemon.library_address, tls_ca=daemon.ca, **options)


def transport_of(device):
    found = ctypes.c_int32()
    call(_abi.gpupool_get_transport, device.client, device.ordinal, ctypes.byref(found))
    return found.value
