"""The C functions through which PyTorch takes segments from a lease."""

import weakref

from gpupool import _native
from gpupool._calls import Resource
from gpupool._errors import Status, error_for
from gpupool._lease import Lease

_free_slots = list(reversed(range(_native.SLOT_COUNT)))


def _give_back(handle: _native.Handle, slot: int) -> None:
    handle.close()
    _free_slots.append(slot)


class Allocator(Resource):
    """Two symbols of a library. Once it is closed, with its lease, the first gives only NULL.

    Keep it for as long as anything may call that one, since its slot then goes to another lease.
    """

    library = _native.__file__
    free_symbol = "gpupool_torch_free"

    def __init__(self, lease: Lease) -> None:
        with lease._pin() as pin:
            try:
                slot = _free_slots.pop()
            except IndexError:
                message = f"a process can have at most {_native.SLOT_COUNT} pools at once"
                raise error_for(Status.LIMIT_EXCEEDED, message) from None
            super().__init__(_native.Handle(_native.SLOT, slot, pin), lease)
        self.alloc_symbol = f"gpupool_torch_alloc_{slot:02o}"
        weakref.finalize(self, _give_back, self._handle, slot).atexit = False
