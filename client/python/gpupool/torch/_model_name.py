"""Opens the name under which a model is shared: waits for it or writes it, then holds its memory.

The name has one buffer, with all the weights. Its metadata is the manifest, a JSON object that
describes them.
"""

import contextlib
import dataclasses
import json
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

import gpupool
from gpupool.torch._devices import find_device

Manifest: TypeAlias = dict[str, Any]
Write: TypeAlias = Callable[[gpupool.Lease], tuple[gpupool.Buffer, Manifest]]

# How long waiters wait for a writer that was killed. A thread of the library renews the lease, and
# does not need the GIL, so however busy a writer is, it loses the lease only if it is stopped.
WRITER_TTL = 2.5


@dataclasses.dataclass(frozen=True)
class ModelName:
    """A name, the format of its manifest, and the options for opening and sealing it."""

    name: str
    format: str
    device: gpupool.Device | torch.device | str | None
    mode: gpupool.OpenMode
    timeout: float | None
    linger: float | None
    keep: bool
    evictable: bool | None

    def mismatch(self, difference: str) -> gpupool.InvalidArgumentError:
        return gpupool.InvalidArgumentError(
            f"the name {self.name!r} holds another model: {difference}. Use another name, or "
            "delete this one"
        )

    @contextlib.contextmanager
    def open(self, write: Write) -> Iterator[tuple[gpupool.Buffer, Manifest]]:
        """The sealed memory, mapped, and its manifest. The first caller makes them with `write`."""
        with contextlib.ExitStack() as stack:
            device = self.device
            if not isinstance(device, gpupool.Device):
                device = find_device(stack.enter_context(gpupool.connect()), device)
            started = time.monotonic()
            try:
                found = self._take(stack, device, write, WRITER_TTL, self.timeout)
            except gpupool.LeaseLostError:
                # This process was stopped for a while, and may be again, so use the usual TTL.
                left = None
                if self.timeout is not None:
                    left = max(self.timeout - (time.monotonic() - started), 0)
                found = self._take(stack, device, write, None, left)
            yield found

    def _take(
        self,
        stack: contextlib.ExitStack,
        device: gpupool.Device,
        write: Write,
        ttl: float | None,
        timeout: float | None,
    ) -> tuple[gpupool.Buffer, Manifest]:
        with device.lease(ttl=ttl) as opener:
            opened = opener.open_name(self.name, self.mode, timeout=timeout)
            if opened.writer:
                buffer, manifest = write(opener)
                # Uncompressed, the manifest of a model with many experts can exceed 2 MiB.
                metadata = zlib.compress(json.dumps({"format": self.format, **manifest}).encode())
                evictable = not self.keep if self.evictable is None else self.evictable
                opened.seal(
                    [buffer], metadata, linger=self.linger, keep=self.keep, evictable=evictable
                )
            manifest = self._decode(opened.metadata)
            # The opener may have the short TTL, so another lease holds the memory.
            holder = stack.enter_context(device.lease())
            return holder.hold(opened.buffers[0].allocation_id, mapped=True), manifest

    def _decode(self, metadata: bytes) -> Manifest:
        try:
            manifest = json.loads(zlib.decompress(metadata))
        except (zlib.error, ValueError):
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("format") != self.format:
            raise self.mismatch(f"it was not written by {self.format}")
        return manifest
