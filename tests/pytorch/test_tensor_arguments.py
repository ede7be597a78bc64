"""Tensors as the caller's side of a copy."""

import gc

import pytest
import torch

from support.paths import MIB
from support.python import use_package

use_package()

import gpupool  # noqa: E402

TYPES = [
    *(torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.complex64),
    *(torch.int8, torch.int64, torch.uint16, torch.bool, torch.float4_e2m1fn_x2),
]
WRONG = {
    "on meta, and must be on the CPU": lambda: torch.empty(4, device="meta"),
    r"contiguous.*strides \[1, 3\]": lambda: torch.zeros(2, 3).t(),
    r"contiguous.*strides \[0\]": lambda: torch.zeros(1).expand(4),
    "dense": lambda: torch.zeros(4).to_sparse(),
    "resolve_conj": lambda: torch.zeros(4, dtype=torch.complex64).conj(),
}


@pytest.fixture
def client(host):
    with gpupool.connect(host.address) as client:
        yield client


@pytest.fixture
def buffer(client):
    return client.device().lease().alloc(8 * MIB)


def test_a_tensor_of_any_type_is_copied_both_ways(client, buffer):
    source = torch.randint(2, (3, 64), dtype=torch.uint8, generator=torch.manual_seed(3))
    expected = source[1:].numpy().tobytes()
    for dtype in TYPES:
        buffer.fill(9)
        buffer.write(source.view(dtype)[1:], offset=5)
        client.write_async([(buffer, source.view(dtype)[1:], 1000)]).result()
        assert buffer.read(129, 5) == buffer.read(129, 1000) == expected + b"\x09"

        target = torch.full((4, 64), 7, dtype=torch.uint8)
        buffer.read_into(target.view(dtype)[1], offset=5)
        client.read_async([(buffer, target.view(dtype)[2], 1064)]).result()
        assert target.numpy().tobytes() == b"\7" * 64 + expected + b"\7" * 64


def test_scalars_empty_tensors_parameters_and_inference_tensors_are_tensors_too(buffer):
    buffer.write(torch.nn.Parameter(torch.tensor(1.5)))
    buffer.write(torch.empty(0, 3))
    with torch.inference_mode():
        inferred = torch.zeros(1)
    for target in torch.tensor(0.0), torch.nn.Parameter(torch.zeros(1)), inferred:
        buffer.read_into(target)
        assert target.item() == 1.5
    with pytest.raises(gpupool.OutOfRangeError):
        buffer.write(torch.zeros(4 * MIB + 1, dtype=torch.bfloat16))


def test_autograd_notices_that_a_tensor_was_filled(buffer):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    buffer.read_into(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_transfer_keeps_the_memory_of_its_tensor(client, buffer):
    tensor = torch.ones(8 * MIB, dtype=torch.uint8)
    storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    transfer = client.write_async([(buffer, tensor)])
    tensor.data = torch.zeros(1, dtype=torch.uint8)
    gc.collect()
    assert not storage.expired()
    transfer.result()
    assert storage.expired() and buffer.read() == b"\1" * 8 * MIB


@pytest.mark.parametrize("words", WRONG)
def test_a_tensor_that_is_not_plain_bytes_on_the_cpu_is_refused(client, buffer, words):
    for copy in (
        buffer.write,
        buffer.read_into,
        lambda tensor: client.write_async([(buffer, tensor)]),
        lambda tensor: client.read_async([(buffer, tensor)]),
    ):
        with pytest.raises(gpupool.InvalidArgumentError, match=words):
            copy(WRONG[words]())
