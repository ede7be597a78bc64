"""gpupool.torch on a real GPU, and as much of it as can run on the host device.

./run test-cuda-torch runs it on the fake driver, where copies are real and kernels do nothing."""

import concurrent.futures
import copy
import gc
import io
import os
import sys

import pytest

from support.paths import GIB, MIB
from support.processes import wait_until
from support.python import package_settings, use_package

torch = pytest.importorskip("torch", reason="this Python has no PyTorch")
use_package()

import gpupool.torch  # noqa: E402
from gpupool.torch import shared_module  # noqa: E402
from gpupool.trace import convert  # noqa: E402

HAS_FAKE_RUNTIME = "libfake_runtime" in os.environ.get("LD_PRELOAD", "")


@pytest.fixture
def cuda_settings(cuda_settings):
    """PyTorch is in this process, so the daemon must be on the machine that this process sees."""
    if not HAS_FAKE_RUNTIME:
        return cuda_settings
    return cuda_settings | {k: v for k, v in os.environ.items() if k.startswith("FAKE_CUDA_")}


@pytest.fixture(autouse=True)
def no_misuse(capfd):
    yield
    assert "fake_cuda:" not in capfd.readouterr().err


@pytest.fixture
def place(backend):
    """PyTorch's name for the device."""
    if backend == "fake" and not HAS_FAKE_RUNTIME:
        pytest.skip("./run test-cuda-torch runs it on the fake driver")
    if backend == "gpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return torch.device("cpu" if backend == "host" else "cuda:0")


@pytest.fixture
def gpu(place):
    if place.type != "cuda":
        pytest.skip("it is about a GPU")


@pytest.fixture
def device(place, start, monkeypatch):
    daemon = start(None)
    monkeypatch.setenv("GPUPOOL_SERVERS", daemon.address)
    with gpupool.connect() as client:
        yield client.device()


class Model(torch.nn.Module):
    """It has each way of holding a tensor that real models have."""

    def __init__(self, width=1000):
        super().__init__()
        self.embed = torch.nn.Embedding(1001, width)
        self.norm = torch.nn.BatchNorm1d(width)
        self.recur = torch.nn.GRUCell(width, 3)
        self.head = torch.nn.Linear(width, 1001, bias=False)
        self.head.weight = self.embed.weight
        self.gain = self.same_gain = torch.nn.Parameter(torch.rand(7, dtype=torch.bfloat16))
        self.transposed = torch.nn.Parameter(self.embed.weight.t())
        self.nothing = torch.nn.Parameter(torch.empty(0, 3))
        self.register_buffer("ramp", torch.arange(width).float().expand(2, -1), persistent=False)
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, tokens):
        hidden = self.norm(self.embed(tokens)) + self.ramp[1]
        return (
            self.head(hidden) + hidden @ self.transposed + self.recur(hidden).sum() * self.gain[0]
        )


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(1)
    return Model().eval()


@pytest.fixture
def load(reference):
    return lambda module: module.load_state_dict(reference.state_dict())


def never(module):
    pytest.fail("the weights were loaded again")


def on_cpu(tensor):
    """By a plain copy of its whole storage, for which no strides need a kernel."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().cpu(), *layout)


def tensors_of(module):
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers())


def assert_same_tensors(module, reference, place):
    found, expected = tensors_of(module), tensors_of(reference)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.device == place and torch.equal(on_cpu(tensor), expected[name]), name


def add_one(tensor):
    """Gives the new sum."""
    if HAS_FAKE_RUNTIME:
        return tensor.copy_(tensor.cpu() + 1).cpu().sum()
    return tensor.add_(1).sum()


def assert_same(module, reference, place):
    assert_same_tensors(module, reference, place)
    if HAS_FAKE_RUNTIME:
        return
    tokens = torch.tensor([1, 5, 1000], device=place)
    assert torch.equal(module(tokens), copy.deepcopy(reference).to(place)(tokens))


def test_a_tensor_is_the_buffer_and_outlives_its_client(device, place):
    lease = device.lease()
    buffer = lease.alloc(MIB, mapped=True)
    tensor = torch.from_dlpack(buffer).view(torch.int32)
    assert tensor.device == place and add_one(tensor) == MIB // 4
    assert buffer.read(4) == b"\1\0\0\0"
    other = torch.as_tensor(buffer, device=place) if place.type == "cuda" else torch.asarray(buffer)
    assert other.data_ptr() == tensor.data_ptr()
    device.client.close()
    del lease, buffer, other
    assert add_one(tensor) == MIB // 2


def test_modules_alias_one_copy_with_their_ties(device, place, reference, load):
    first = shared_module("model", Model, load)
    second = shared_module("model", Model, never, device=place, mode="fail")
    for module in first, second:
        assert_same(module, reference, place)
        assert module.head.weight is module.embed.weight and module.gain is module.same_gain
        assert module.transposed.data_ptr() == module.embed.weight.data_ptr()
        assert isinstance(module.gain, torch.nn.Parameter) and not module.gain.requires_grad
        assert module.state_dict().keys() == reference.state_dict().keys()
        assert all(buffer.device == place for buffer in module.buffers())
        tensors = [tensor for tensor in module.parameters() if tensor.numel()]
        assert all(tensor.device == place and tensor.data_ptr() % 256 == 0 for tensor in tensors)
        addresses = [tensor.data_ptr() for tensor in tensors]
        assert max(addresses) - min(addresses) < 4.1e6
    (allocation,) = device.allocations()
    assert allocation.sealed and allocation.mapping_count == 2 and allocation.size_bytes < 4.1e6
    torch.save(second.state_dict(), io.BytesIO())

    del first, second, module, tensors
    gc.collect()
    assert device.leases() == [] and device.names()[0].expires_in_ms > 3_000_000


def test_the_gpu_never_holds_the_weights_twice(gpu, device, load):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    shared_module("model", Model, load)
    assert torch.cuda.max_memory_allocated() - before < MIB
    assert device.stats().peak_active_bytes == 4 * MIB


def test_building_takes_no_memory_and_leaves_other_threads_alone(device):
    def build():
        with concurrent.futures.ThreadPoolExecutor() as threads:
            assert not threads.submit(torch.nn.Linear, 2, 2).result().weight.is_meta
        module = torch.nn.Linear(2, 2)
        assert module.weight.is_meta
        return module

    with pytest.raises(gpupool.NotFoundError):
        shared_module("model", build, never, mode="fail")
    assert not torch.nn.Linear(2, 2).weight.is_meta


def test_tensors_that_load_replaces_are_copied_in(device, place, reference):
    def assign(module):
        module.load_state_dict(copy.deepcopy(reference).state_dict(), assign=True)

    writer = shared_module("model", Model, assign, device=device, keep=True)
    assert writer.head.weight is writer.embed.weight and device.names()[0].keep
    assert_same(shared_module("model", Model, never), reference, place)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda module: Model(), "left 8 of its tensors unwritten: gain, "),
        (lambda module: module.half(), "made gain torch.float16"),
        (lambda module: module.register_buffer("more", torch.ones(1)), "added or removed more"),
        (lambda module: int("a failure of its own"), "of its own"),
    ],
)
def test_a_failed_load_publishes_and_keeps_nothing(device, wrong, words):
    with pytest.raises(ValueError, match=words) as raised:
        shared_module("model", Model, wrong)
    # Even while the exception, with all its frames, is held.
    assert raised.value and device.names() == [] and device.stats().active_bytes == 0


def test_a_name_that_holds_something_else_is_refused(device, load):
    shared_module("model", Model, load)
    with pytest.raises(ValueError, match=r"another model: .*\[1000, 1001\].*\[8, 1001\]"):
        shared_module("model", lambda: Model(8), never)
    with device.lease() as lease:
        lease.open_name("file", "create").seal([lease.alloc(1, mappable=True)])
    with pytest.raises(ValueError, match="not written by"):
        shared_module("file", Model, never)
    with pytest.raises(gpupool.NotFoundError, match="device cuda:99"):
        shared_module("model", Model, never, device="cuda:99")


def test_a_caller_may_insist_on_waiting(device, place, reference, load):
    with pytest.raises(gpupool.DeadlineExceededError):
        shared_module("model", Model, never, mode="wait", timeout=0)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiter = threads.submit(shared_module, "model", Model, never, mode="wait", timeout=60)
        wait_until(device.leases)
        shared_module("model", Model, load)
        assert_same(waiter.result(), reference, place)


def test_a_pretrained_model_is_one_sealed_copy_on_the_gpu(gpu, device, place, tmp_path):
    transformers = pytest.importorskip("transformers", reason="this Python has no transformers")
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=4, tie_word_embeddings=True,
    )  # fmt: skip
    kind = transformers.AutoModelForCausalLM
    kind.from_config(config).save_pretrained(tmp_path)
    plain = kind.from_pretrained(tmp_path, dtype="bfloat16")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    models = [
        gpupool.torch.shared_pretrained(kind, tmp_path, dtype="bfloat16", mode=mode)
        for mode in ("create", "fail")
    ]
    assert torch.cuda.max_memory_allocated() - before < plain.num_parameters() // 10
    (allocation,) = device.allocations()
    assert allocation.sealed and allocation.mapping_count == 2
    for model in models:
        assert_same_tensors(model, plain, place)
        assert model.lm_head.weight is model.model.embed_tokens.weight
    if not HAS_FAKE_RUNTIME:
        tokens = torch.tensor([[5, 17, 9]], device=place)
        assert torch.equal(models[1](tokens).logits, plain.to(place)(tokens).logits)


def test_a_pool_takes_its_segments_from_the_lease(gpu, device):
    lease, other = device.lease(limit_bytes=256 * MIB), device.lease()
    pool, other_pool = gpupool.torch.mem_pool(lease), gpupool.torch.mem_pool(other)
    with torch.cuda.use_mem_pool(pool, device=pool.device):
        ones = torch.ones(16 * MIB).cuda()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(GIB, device="cuda")
    with torch.cuda.use_mem_pool(other_pool):
        small = torch.ones(8).cuda()
    (segment,) = device.allocations(lease.id)
    assert (segment.size_bytes, segment.mappable) == (64 * MIB, True)
    assert [found.size_bytes for found in device.allocations(other.id)] == [2 * MIB]
    torch.cuda.synchronize()
    assert other.hold(segment.id).read(4) == b"\0\0\x80\x3f"

    lease.close()
    other.close()
    assert (add_one(ones), add_one(small)) == (32 * MIB, 16)
    del ones, small, pool, other_pool
    gc.collect()
    torch.cuda.empty_cache()
    assert device.leases() == []


def test_the_allocator_is_limited_to_the_reservation(gpu, device, monkeypatch):
    torch.cuda.empty_cache()
    lease = device.lease(reserve_bytes=GIB, external=True)
    monkeypatch.setenv("GPUPOOL_LEASES", f"{lease.id}@{device.properties().server}")
    try:
        assert gpupool.torch.limit_to_reservation() == {0: GIB}
        torch.empty(GIB // 2, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(GIB + 2 * MIB, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


FILLING_JOB = """
import time, torch, gpupool.torch
(cap,) = gpupool.torch.limit_to_reservation(spare_bytes=2**30).values()
blocks = []
try:
    while True:
        blocks.append(torch.empty(2**26, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    print(len(blocks))
device = gpupool.connect().device()
for _ in range(300):
    if device.stats().measured_used_bytes > len(blocks) * 2**26:
        raise SystemExit(0)
    time.sleep(0.1)
raise SystemExit("its use was not measured")
"""


def test_a_job_that_keeps_to_its_reservation_is_not_stopped(gpu, start, cuda_settings):
    daemon = start(None)
    words = ("run", "--reserve=2GiB", "--on-overrun=stop", "--", sys.executable, "-c", FILLING_JOB)
    result = daemon.cli(*words, **cuda_settings | package_settings())
    assert result.returncode == 0 and int(result.stdout) in (15, 16), result.stderr
    assert daemon.api.stats().num_overruns == 0


def test_a_real_snapshot_becomes_a_trace(gpu, tmp_path):
    early = torch.empty(1234, dtype=torch.uint8, device="cuda")
    torch.cuda.memory._record_memory_history()
    try:
        torch.empty(4321, dtype=torch.uint8, device="cuda")
        torch.cuda.memory._dump_snapshot(str(tmp_path / "snapshot"))
    finally:
        torch.cuda.memory._record_memory_history(None)
    trace = convert(tmp_path / "snapshot", 0)
    *_, allocation, free = map(str.split, trace.splitlines())
    assert f" {len(early)}\n" in trace and (allocation[2], free) == ("4321", ["f", allocation[1]])
