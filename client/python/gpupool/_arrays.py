"""The caller's side of a copy: anything with the buffer protocol, or a tensor of PyTorch."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from gpupool import _native
from gpupool._errors import InvalidArgumentError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Tensor(Protocol):
    def data_ptr(self) -> int: ...


Array: TypeAlias = "ReadableBuffer | Tensor"


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is no more than a view of its storage."""
    torch = sys.modules["torch"]
    return bool(
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _check_tensor(tensor: Any) -> None:
    if tensor.device.type != "cpu":
        raise InvalidArgumentError(
            f"the tensor is on {tensor.device}, and must be on the CPU: use .cpu(), or copy it "
            "to or from torch.from_dlpack() of a mapped buffer"
        )
    if not is_dense(tensor):
        raise InvalidArgumentError("the tensor must be dense: not sparse, nested or quantized")
    if not tensor.is_contiguous():
        raise InvalidArgumentError(
            f"the tensor must be contiguous, but has shape {list(tensor.shape)} and strides "
            f"{list(tensor.stride())}: use .contiguous()"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError(
            "the tensor's bytes are not its values: use .resolve_conj() and .resolve_neg()"
        )


@contextlib.contextmanager
def borrow(array: Any, *, to_fill: bool) -> Iterator[tuple[int, int]]:
    """The address and the size of an array's bytes, which stay for as long as they are borrowed."""
    # Whoever has a tensor has imported PyTorch.
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        _check_tensor(array)
        if to_fill:
            # Writing no elements tells autograd of the change, and makes a shared weight refuse it.
            with torch.inference_mode(array.is_inference()):
                array.detach().view(-1)[:0].copy_(array.new_empty(0))
        # A tensor of our own keeps the memory, even if the caller's is given other data.
        kept = array.detach()
        yield kept.data_ptr(), kept.nbytes
        return
    with memoryview(array) as view:
        if to_fill and view.readonly:
            raise TypeError("cannot read into read-only memory")
        if not view.c_contiguous:
            raise InvalidArgumentError("the bytes must be contiguous, in C order")
        yield _native.address_of(view), view.nbytes
