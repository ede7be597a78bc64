"""Lets go of a model as its process exits, when Python may never collect its tensors."""

import contextlib
import multiprocessing.util
import weakref
from collections.abc import Iterable

import torch

from gpupool import Error, Lease, _abi
from gpupool._calls import call


class _LeasePin:
    """Reaches the lease even after it is closed. The model's storages keep this object alive."""

    def __init__(self, lease: Lease) -> None:
        self.pin = lease._pin()


def _end(reference: weakref.ref[_LeasePin]) -> None:
    lease_pin = reference()
    if lease_pin:
        # If the server cannot be told, the lease expires.
        with contextlib.suppress(Error):
            call(_abi.gpupool_lease_end, lease_pin.pin)


def end_at_exit(lease: Lease, storages: Iterable[torch.UntypedStorage]) -> None:
    """The storages stay mapped, for the threads and exit handlers that still compute on them."""
    lease_pin = _LeasePin(lease)
    for storage in storages:
        storage._gpupool_lease_pin = lease_pin
    # Unlike atexit, this runs in the children of multiprocessing too.
    multiprocessing.util.Finalize(lease_pin, _end, [weakref.ref(lease_pin)], exitpriority=0)
