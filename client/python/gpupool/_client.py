"""Clients, and what spans their servers."""

import ctypes
import os
from collections.abc import Iterable, Mapping
from typing import Any

from gpupool import _abi, _native
from gpupool._arguments import (
    Path,
    lease_options,
    milliseconds,
    optional_text,
    positive,
    text,
    unsigned,
)
from gpupool._calls import Resource, call, collect, create
from gpupool._device import Device
from gpupool._lease import Lease
from gpupool._records import FitInfo, HealthInfo, ServerInfo
from gpupool._transfer import Piece, Transfer


def connect(
    servers: Path | Iterable[str] | None = None,
    *,
    timeout: float | None = None,
    token: str | None = None,
    token_file: Path | None = None,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    tls_server_name: str | None = None,
    insecure: bool = False,
) -> "Client":
    """Makes a client for unix:PATH, HOST:PORT and dns:NAME:PORT, listed or joined by commas.

    What is left out comes from GPUPOOL_SERVERS, GPUPOOL_TOKEN and so on. Servers are first
    contacted when a call needs them, so this fails only on bad settings.
    """
    if servers is not None and not isinstance(servers, str | os.PathLike):
        servers = ",".join(servers)
    options = _abi.sized(
        _abi.Options,
        timeout_ms=milliseconds("timeout", timeout),
        token=optional_text("token", token),
        token_file=optional_text("token_file", token_file),
        tls_ca=optional_text("tls_ca", tls_ca),
        tls_cert=optional_text("tls_cert", tls_cert),
        tls_key=optional_text("tls_key", tls_key),
        tls_server_name=optional_text("tls_server_name", tls_server_name),
        insecure=bool(insecure),
    )
    out = ctypes.c_void_p()
    call("connect", optional_text("servers", servers), options, ctypes.byref(out))
    return Client(_native.Handle(_native.CLIENT, out.value or 0), None)


def _fit_options(
    compute_capability: tuple[int, int] | None,
    name: str | None,
    tenant: str | None,
    count: int,
    **flags: bool,
) -> Any:
    major, minor = compute_capability or (0, 0)
    return _abi.sized(
        _abi.FitOptions,
        compute_capability_major=unsigned("compute_capability", major, bits=31),
        compute_capability_minor=unsigned("compute_capability", minor, bits=31),
        name=optional_text("name", name),
        tenant=optional_text("tenant", tenant),
        count=positive("count", unsigned("count", count, bits=16)),
        **{key: bool(flag) for key, flag in flags.items()},
    )


class Client(Resource):
    """Connections to any number of servers, from `connect`. Any thread may use it."""

    def devices(self) -> list[Device]:
        """Every server's devices. One that cannot be reached has one, which is unavailable."""
        count = ctypes.c_size_t()
        call("device_count", self, ctypes.byref(count))
        return [Device(self, ordinal) for ordinal in range(count.value)]

    def device(self, which: int | str = 0) -> Device:
        """The device with this ordinal, which is its place in `devices`, or with this UUID."""
        if isinstance(which, str):
            ordinal = ctypes.c_size_t()
            call("device_find", self, text("the device", which), ctypes.byref(ordinal))
            return Device(self, ordinal.value)
        device = Device(self, unsigned("the device", which))
        # So that a wrong ordinal fails here, as a wrong UUID does.
        device.properties()
        return device

    def servers(self) -> list[ServerInfo]:
        """Asks all servers at once for their devices, statistics and biggest holders."""
        return collect(ServerInfo, "list_servers", self)

    def health(self) -> list[HealthInfo]:
        return collect(HealthInfo, "list_health", self)

    def write_async(self, pieces: Iterable[Piece]) -> Transfer:
        """Starts to copy each (buffer, data) or (buffer, data, offset), as `Buffer.write` would."""
        return Transfer(self, pieces, writes=True)

    def read_async(self, pieces: Iterable[Piece]) -> Transfer:
        """Starts to fill each (buffer, target) or (buffer, target, offset), like `read_into`."""
        return Transfer(self, pieces, writes=False)

    def fits(
        self,
        size_bytes: int,
        *,
        count: int = 1,
        same_host: bool = False,
        local: bool = False,
        compute_capability: tuple[int, int] | None = None,
        needs_bf16: bool = False,
        needs_fp8: bool = False,
        name: str | None = None,
        tenant: str | None = None,
    ) -> list[FitInfo]:
        """Where that much could be reserved, tightest first; then servers that gave no answer."""
        options = _fit_options(
            compute_capability, name, tenant, count,
            same_host=same_host, local=local, needs_bf16=needs_bf16, needs_fp8=needs_fp8,
        )  # fmt: skip
        return collect(FitInfo, "list_fits", self, unsigned("size_bytes", size_bytes), options)

    def reserve(
        self,
        size_bytes: int,
        *,
        count: int = 1,
        same_host: bool = False,
        local: bool = False,
        compute_capability: tuple[int, int] | None = None,
        needs_bf16: bool = False,
        needs_fp8: bool = False,
        name: str | None = None,
        tenant: str | None = None,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
        external: bool = False,
        limit_bytes: int | None = None,
    ) -> list[Lease]:
        """Reserves that much on each of the `count` tightest devices: all or none."""
        options = _fit_options(
            compute_capability, name, tenant, count,
            same_host=same_host, local=local, needs_bf16=needs_bf16, needs_fp8=needs_fp8,
        )  # fmt: skip
        size = unsigned("size_bytes", size_bytes)
        terms = lease_options(ttl, labels, external, limit_bytes, tenant)
        handles = create(_native.LEASE, "reserve", self, size, options, terms, count=count)
        ordinal_of = _abi.function("lease_device")
        return [Lease(handle, Device(self, ordinal_of(handle.address))) for handle in handles]
