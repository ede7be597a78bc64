"""Matches gpupool's devices with PyTorch's. Each numbers the GPUs its own way, so by UUID."""

import torch

from gpupool import Client, Device, DeviceProperties, NotFoundError

UUID_LENGTH = 36


def cuda_ordinal(properties: DeviceProperties) -> int | None:
    """None unless it is a GPU that PyTorch sees."""
    if properties.kind == "cuda":
        for ordinal in range(torch.cuda.device_count()):
            uuid = str(torch.cuda.get_device_properties(ordinal).uuid)
            # Only one of the two puts GPU- or MIG- in front.
            if uuid[-UUID_LENGTH:] == properties.uuid[-UUID_LENGTH:]:
                return ordinal
    return None


def find_device(client: Client, wanted: torch.device | str | None) -> Device:
    """By default, PyTorch's current GPU. Where this host's servers have no GPU, host memory."""
    servers = client.servers()
    local = [info for server in servers if server.local for info in server.devices]
    has_gpus = any(info.properties.kind == "cuda" for info in local)
    target = torch.device(("cuda" if has_gpus else "cpu") if wanted is None else wanted)
    if target.type == "cuda" and target.index is None and torch.cuda.is_available():
        target = torch.device("cuda", torch.cuda.current_device())

    for info in local:
        ordinal = cuda_ordinal(info.properties) if target.type == "cuda" else None
        is_that_gpu = ordinal is not None and ordinal == target.index
        if is_that_gpu or info.properties.kind == target.type == "cpu":
            return Device(client, info.device)
    for server in servers:
        if server.error and (server.local or len(servers) == 1):
            raise server.error
    served = ", ".join(f"{info.properties.name} {info.properties.uuid}" for info in local)
    raise NotFoundError(
        f"no server on this host has PyTorch's device {target}"
        + (", and PyTorch sees no GPU" if has_gpus and not torch.cuda.is_available() else "")
        + f"; those reached by a unix socket or loopback have: {served or 'nothing'}"
    )
