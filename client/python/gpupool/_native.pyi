"""The extension that native/ builds. It does what ctypes cannot do safely."""

from collections.abc import Callable, Iterable
from typing import Any, final

from gpupool._typing import Self

# The kinds of handle, as in native/owner.h.
CLIENT: int
WATCH: int
LEASE: int
BLOCK: int
RANGE: int
SLOT: int

SLOT_COUNT: int

@final
class Handle:
    """One reference to an object of the library. The last one to close destroys the object."""

    def __new__(
        cls,
        kind: int,
        address: int,
        parent: Handle | None = None,
        parent_lease: Handle | None = None,
        /,
    ) -> Self: ...
    @property
    def address(self) -> int: ...
    @property
    def references(self) -> int:
        """How many handles, children and exports hold the object. 0 if this handle is closed."""

    def pin(self) -> Handle | None:
        """Another reference, unless this one is closed."""

    def leave_to_parent(self) -> None:
        """The object will be destroyed with its parent, and not by a call of its own."""

    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class CacheItems:
    """A batch's list of gpupool_cache_item. It keeps the keys, and a view of each piece.

    A piece that is no plain buffer goes to `adapt`, with its item's index and `to_fill`.
    """

    def __new__(
        cls,
        keys: Iterable[bytes | str],
        values: Iterable[Any] = ...,
        to_fill: bool = False,
        adapt: Callable[[Any, int, bool], Any] = ...,
        /,
    ) -> Self: ...
    @property
    def address(self) -> int: ...
    @property
    def count(self) -> int: ...
    def flags(self) -> list[bool]: ...
    def take_values(self) -> list[bytes | None]:
        """What a get found. It can be taken only once."""

    def release_views(self) -> None:
        """Lets go of the pieces, once the library has."""

class Exporter:
    """Gives the buffer protocol to a class that has a method _export."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def address_of(view: memoryview, /) -> int: ...
def free_garbage() -> None: ...
def export_dlpack(
    handle: Handle,
    address: int,
    size: int,
    device: tuple[int, int],
    read_only: bool,
    versioned: bool,
    /,
) -> object: ...
