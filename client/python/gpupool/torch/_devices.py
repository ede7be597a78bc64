"""Matches gpupool's devices with PyTorch's. It goes by UUID, since each has its own numbering."""

import ctypes

import torch

from gpupool import Client, Device, DeviceProperties, NotFoundError, _abi
from gpupool._calls import call


def _drivers_ordinal(uuid: str) -> int | None:
    """PyTorch numbers the GPUs as the driver does, but may give a MIG slice its GPU's UUID."""
    ordinal = ctypes.c_int32()
    try:
        call(_abi.gpupool_cuda_ordinal, uuid.encode(), ctypes.byref(ordinal))
    except NotFoundError:
        return None
    return ordinal.value


def cuda_ordinal(properties: DeviceProperties) -> int | None:
    """None unless it is a GPU that PyTorch sees."""
    if properties.kind != "cuda" or not torch.cuda.is_available():
        return None
    return _drivers_ordinal(properties.uuid)


def _is_target(properties: DeviceProperties, target: torch.device) -> bool:
    if target.type == "cuda":
        ordinal = cuda_ordinal(properties)
        return ordinal is not None and ordinal == target.index
    return bool(target.type == "cpu" and properties.kind == "cpu")


def find_device(client: Client, wanted: torch.device | str | None) -> Device:
    """By default, PyTorch's current GPU. Where this host's servers have no GPU, host memory."""
    servers = client.servers()
    local = [info for server in servers if server.local for info in server.devices]
    has_gpus = any(info.properties.kind == "cuda" for info in local)
    if wanted is None:
        wanted = "cuda" if has_gpus else "cpu"
    target = torch.device(wanted)
    if target.type == "cuda" and target.index is None and torch.cuda.is_available():
        target = torch.device("cuda", torch.cuda.current_device())

    for info in local:
        if _is_target(info.properties, target):
            return Device(client, info.device)
    for server in servers:
        if server.error and (server.local or len(servers) == 1):
            raise server.error
    served = ", ".join(f"{info.properties.name} {info.properties.uuid}" for info in local)
    remark = ""
    if has_gpus and not torch.cuda.is_available():
        remark = ", and PyTorch sees no GPU"
    raise NotFoundError(
        f"no server on this host has PyTorch's device {target}{remark}"
        f"; those reached by a unix socket or loopback have: {served or 'nothing'}"
    )
