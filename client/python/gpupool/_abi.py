"""The functions and option structs of gpupool.h, for ctypes. A test holds them to the C API."""

import ctypes
import functools
from ctypes import c_char_p as text
from ctypes import c_int32 as i32
from ctypes import c_size_t as size
from ctypes import c_uint8 as u8
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from ctypes import c_void_p as ptr
from typing import Any

from gpupool import _native

# Symbols are also found in what the extension links, so this is the very same libgpupool. ctypes
# releases the GIL around every call.
LIBRARY = ctypes.CDLL(_native.__file__)

# Each name lacks its gpupool_. These give an error, or NULL.
FALLIBLE: dict[str, list[Any]] = {
    "connect": [text, ptr, ptr],
    "device_count": [ptr, ptr],
    "device_find": [ptr, text, ptr],
    "get_device_properties": [ptr, size, ptr],
    "get_memory_stats": [ptr, size, ptr],
    "get_heap_stats": [ptr, size, u64, ptr],
    "get_extended_stats": [ptr, size, ptr],
    "get_cal_status": [ptr, size, ptr],
    "trim": [ptr, size, ptr],
    "reset_peak_stats": [ptr, size],
    "watch_open": [ptr, size, u64, ptr],
    "watch_next": [ptr, u64, ptr],
    "lease_acquire": [ptr, size, ptr, ptr],
    "lease_check": [ptr],
    "lease_revoke": [ptr, size, u64, ptr, ptr],
    "alloc_many": [ptr, ptr, size, ptr, ptr],
    "write": [ptr, ptr, ptr, size],
    "read": [ptr, ptr, ptr, size],
    "fill": [ptr, ptr, u8, size],
    "copy": [ptr, ptr, ptr, size],
    "write_async": [ptr, ptr, size, ptr],
    "read_async": [ptr, ptr, size, ptr],
    "transfer_descriptor": [ptr, ptr],
    "transfer_finish": [ptr],
    "get_pointer_info": [ptr, ptr, ptr],
    "hold": [ptr, u64, ptr, ptr],
    "wrap": [ptr, i32, size, ptr, ptr],
    "name_open": [ptr, text, ptr, ptr],
    "name_seal": [ptr, text, ptr, size, ptr],
    "name_abandon": [ptr, text],
    "name_delete": [ptr, size, text, text],
    "list_servers": [ptr, ptr, ptr],
    "list_health": [ptr, ptr, ptr],
    "list_leases": [ptr, size, ptr, ptr],
    "list_allocations": [ptr, size, u64, ptr, ptr],
    "list_names": [ptr, size, ptr, ptr],
    "list_layout": [ptr, size, u64, ptr, ptr],
    "list_events": [ptr, size, ptr, ptr],
    "list_fits": [ptr, u64, ptr, ptr, ptr],
    "reserve": [ptr, u64, ptr, ptr, ptr],
}

# The result's type comes first.
PROTOTYPES: dict[str, list[Any]] = {
    **{name: [ptr, *parameters] for name, parameters in FALLIBLE.items()},
    "version": [text],
    "error_status": [i32, ptr],
    "error_message": [text, ptr],
    "error_free": [None, ptr],
    "lease_id": [u64, ptr],
    "lease_device": [size, ptr],
    "transfer_wait": [i32, ptr, u64],
    "transfer_cancel": [None, ptr],
    "contents_free": [None, ptr],
}


@functools.cache
def function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*PROTOTYPES[name])((f"gpupool_{name}", LIBRARY))


STRUCTS: dict[str, type[ctypes.Structure]] = {}


def struct(c_name: str, /, **members: Any) -> type[ctypes.Structure]:
    STRUCTS[c_name] = type(c_name, (ctypes.Structure,), {"_fields_": list(members.items())})
    return STRUCTS[c_name]


# fmt: off
Label = struct("gpupool_label", key=text, value=text)
Piece = struct("gpupool_piece", target=ptr, source=ptr, size=size)
Options = struct(
    "gpupool_options", struct_size=size, timeout_ms=u64, token=text, token_file=text, tls_ca=text,
    tls_cert=text, tls_key=text, tls_server_name=text, insecure=u64)
LeaseOptions = struct(
    "gpupool_lease_options", struct_size=size, ttl_ms=u64, labels=ctypes.POINTER(Label),
    label_count=size, reserve_bytes=u64, external=u64, limit_bytes=u64, parent_lease_id=u64,
    tenant=text)
AllocOptions = struct(
    "gpupool_alloc_options", struct_size=size, alignment=size, label=text, heap=u64,
    element_type=text, element_size=size, mappable=u64, mapped=u64)
HoldOptions = struct("gpupool_hold_options", struct_size=size, mapped=u64)
OpenOptions = struct("gpupool_open_options", struct_size=size, mode=u64, mapped=u64, wait_ms=u64)
SealOptions = struct(
    "gpupool_seal_options", struct_size=size, metadata=text, metadata_size=size, linger_ms=u64,
    keep=u64)
FitOptions = struct(
    "gpupool_fit_options", struct_size=size, compute_capability_major=i32,
    compute_capability_minor=i32, needs_bf16=u32, needs_fp8=u32, name=text, device=text,
    tenant=text, count=size, same_host=u32, local=u32)
Contents = struct(
    "gpupool_contents", struct_size=size, writer=u64, pointers=ctypes.POINTER(ptr),
    sizes=ctypes.POINTER(size), count=size, metadata=ptr, metadata_size=size)
PointerInfo = struct(
    "gpupool_pointer_info", struct_size=size, base=ptr, size_bytes=u64, allocation_id=u64,
    lease_id=u64, device=size, heap=u64, host_address=ptr, gpu_address=u64, cuda_ordinal=i32,
    mappable=u32, wrapped=u32, sealed=u32)
# fmt: on


def sized(kind: type[ctypes.Structure], /, **members: object) -> Any:
    """A pointer to a new struct that knows its size."""
    return ctypes.pointer(kind(struct_size=ctypes.sizeof(kind), **members))
