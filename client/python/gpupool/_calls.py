"""The ways in which the package calls the library. Each raises the library's error."""

import ctypes
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from gpupool import _abi
from gpupool._native import Handle
from gpupool._options import sized
from gpupool._resource import Resource, free_garbage
from gpupool._results import take_error
from gpupool._typing import Self


class Record(Protocol):
    """A class of _records.py."""

    @staticmethod
    def _struct_type() -> Any: ...

    @classmethod
    def _read(cls, struct: Any) -> Self: ...


R = TypeVar("R", bound=Record)
# A function of _abi.py that returns a gpupool_error, or NULL.
Function: TypeAlias = Callable[..., int | None]

# Python sees Ctrl-C only between calls, so a long wait is made of calls this short.
WAIT_STEP_MS = 200
# These call no server, and free no garbage first. Exporting a buffer needs no others, so it is safe
# while a CUDA graph is being captured.
LOCAL_CALLS = (_abi.gpupool_get_pointer_info, _abi.gpupool_cuda_ordinal)


def call(
    function: Function,
    subject: Resource | Handle | ctypes.c_void_p | bytes | None,
    *arguments: object,
) -> None:
    """Passes `subject` first. A resource is pinned, so no other thread destroys it meanwhile."""
    if isinstance(subject, Resource):
        with subject._pin() as pin:
            return call(function, pin, *arguments)
    if function not in LOCAL_CALLS:
        free_garbage()
    first = subject.address if isinstance(subject, Handle) else subject
    error = function(first, *arguments)
    if error:
        raise take_error(error)


def create(
    kind: int,
    function: Function,
    parent: Resource,
    *arguments: object,
    count: int = 1,
    parent_lease: Handle | None = None,
) -> list[Handle]:
    """Calls a function whose last argument receives new objects."""
    out = (ctypes.c_void_p * count)()
    with parent._pin() as pin:
        try:
            call(function, pin, *arguments, out)
        except BaseException:
            # Ctrl-C is raised once the call has returned, perhaps with success.
            for address in filter(None, out):
                Handle(kind, address, pin).close()
            raise
        return [Handle(kind, address or 0, pin, parent_lease) for address in out]


def get_record(record: type[R], function: Function, subject: Resource, *arguments: object) -> R:
    """Calls a function that fills in a struct."""
    out = sized(record._struct_type())
    call(function, subject, *arguments, out)
    return record._read(out)


def list_records(
    record: type[R], function: Function, subject: Resource, *arguments: object
) -> list[R]:
    """Calls a function that visits structs."""
    items: list[R] = []
    failures: list[BaseException] = []

    def visit(address: int) -> None:
        items.append(record._read(record._struct_type().from_address(address)))

    # native/visit.c finds the tuple by its id, which is its address.
    context = (visit, failures)
    call(function, subject, *arguments, _abi.LIBRARY.gpupool_python_visit, id(context))
    if failures:
        raise failures.pop()
    return items
