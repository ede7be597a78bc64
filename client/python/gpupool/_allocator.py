"""The C functions through which PyTorch takes segments from a lease."""

import weakref

from gpupool import _native
from gpupool._abi import Status
from gpupool._errors import error_for
from gpupool._objects import Lease
from gpupool._resource import Resource

_free_slots = list(reversed(range(_native.SLOT_COUNT)))


def _free_slot(handle: _native.Handle, slot: int) -> None:
    handle.close()
    _free_slots.append(slot)


class Allocator(Resource):
    """The names of a library and of its functions that allocate from one lease, and free.

    It closes with its lease, and `alloc_symbol` then returns only NULL. Keep it for as long as
    anything may call that function, because another lease gets the function afterwards.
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
        weakref.finalize(self, _free_slot, self._handle, slot).atexit = False
