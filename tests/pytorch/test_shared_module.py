"""shared_module gives every worker what `build` and `load` would, or refuses by name."""

import copy
import gc
import io
import pickle
import random
import warnings

import pytest
import torch
from torch import nn

from support.paths import MIB
from support.python import use_package

use_package()

import gpupool.torch  # noqa: E402

INPUT = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture
def share(host):
    with gpupool.connect(host.address) as client:

        def share(build, load=None, **options):
            load = load or (lambda _: pytest.fail("the weights were loaded again"))
            options["device"] = client.device()
            return gpupool.torch.shared_module("model", build, load, **options)

        yield share


class Layer(nn.Module):
    """A linear layer, with whatever `extend` adds to it."""

    def __init__(self, extend=lambda _: None):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.scale = 1.0
        extend(self)

    def forward(self, values):
        return self.linear(values) * self.scale


def randomize(module):
    for parameter in module.parameters():
        parameter.normal_()


def loading(reference):
    return lambda module: module.load_state_dict(reference.state_dict())


class Holder:
    def __init__(self, value):
        self.value = value


def closure(value):
    return lambda: value


HIDING_PLACES = {
    "list": lambda layer: [layer.linear.weight],
    "view": lambda layer: layer.linear.weight[:4],
    "data": lambda layer: layer.linear.weight.data,
    "product": lambda layer: layer.linear.weight * 2,
    "object": lambda layer: Holder({"weights": (layer.linear.weight,)}),
    "closure": lambda layer: closure(layer.linear.weight),
    "its device": lambda layer: {"device": layer.linear.weight.device},
    "unregistered layer": lambda layer: [nn.Linear(2, 2)],
}


@pytest.mark.parametrize("hide", HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_a_parameter_in_a_plain_attribute_is_refused(share, hide):
    def build():
        return nn.Sequential(Layer(lambda layer: setattr(layer, "side", hide(layer))))

    with pytest.raises(gpupool.InvalidArgumentError, match=r"^0\.side cannot be shared"):
        share(build, randomize)


def test_a_plain_attribute_that_views_a_buffer_sees_what_was_loaded(share):
    def extend(layer):
        layer.register_buffer("table", torch.zeros(MIB))
        layer.scale = layer.table[:8]

    def load(layer):
        randomize(layer)
        layer.table.fill_(3)

    for module in share(lambda: Layer(extend), load), share(lambda: Layer(extend)):
        assert module.scale.tolist() == [3] * 8


def test_plain_values_that_load_sets_reach_every_worker(share):
    def load(layer):
        randomize(layer)
        layer.scale, layer.linear.labels = 0.25, {"a": [1, None]}

    first, later = share(Layer, load), share(Layer)
    assert (later.scale, later.linear.labels) == (0.25, {"a": [1, None]})
    assert torch.equal(first(INPUT), later(INPUT))


ACTIVATIONS = [lambda values: values + 2, lambda values: values * 2]


class WithExtraState(Layer):
    def __init__(self):
        super().__init__()
        self.options, self.steps, self.offset = Holder(1), [1], torch.zeros(2)
        self.activation = ACTIVATIONS[0]

    def get_extra_state(self):
        return self.options.value

    def set_extra_state(self, state):
        self.options.value = state


CHANGES = {
    "scale": lambda layer: setattr(layer, "scale", torch.tensor(2.0)),
    "offset": lambda layer: layer.offset.add_(1),
    "activation": lambda layer: setattr(layer, "activation", ACTIVATIONS[1]),
    "steps": lambda layer: layer.steps.append(2),
    "options": lambda layer: layer.load_state_dict({"_extra_state": 2}, strict=False),
    "linear._forward_hooks": lambda layer: layer.linear.register_forward_hook(print),
    "linear.weight.scale": lambda layer: setattr(layer.linear.weight, "scale", 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_other_state_that_load_changes_is_refused(share, host, name):
    with pytest.raises(gpupool.InvalidArgumentError, match=rf"^{name} cannot be shared: load"):
        share(WithExtraState, lambda layer: (randomize(layer), CHANGES[name](layer)))
    assert host.api.stats().active_bytes == 0


@pytest.mark.parametrize("assign", [False, True])
def test_two_values_for_tied_tensors_are_refused(share, assign):
    def build(is_tied=True):
        pair = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        if is_tied:
            pair[1].weight = pair[0].weight
        return pair

    untied = build(is_tied=False).state_dict()
    with pytest.raises(gpupool.InvalidArgumentError, match=r"0\.weight and 1\.weight"):
        share(build, lambda pair: pair.load_state_dict(untied, assign=assign))


def rotary(theta):
    def extend(layer):
        layer.register_buffer("inv_freq", theta ** -torch.linspace(0, 1, 8), persistent=False)

    return lambda: Layer(extend)


def test_a_worker_that_computes_a_buffer_otherwise_gets_its_own(share):
    first, later = share(rotary(1e5), randomize), share(rotary(1e6))
    assert torch.equal(first.inv_freq, rotary(1e5)().inv_freq)
    assert torch.equal(later.inv_freq, rotary(1e6)().inv_freq)


def test_it_is_refused_if_load_has_worked_on_that_buffer(share):
    share(rotary(1e5), lambda layer: (randomize(layer), layer.inv_freq.mul_(2)))
    assert torch.equal(share(rotary(1e5)).inv_freq, 2 * rotary(1e5)().inv_freq)
    with pytest.raises(gpupool.InvalidArgumentError, match="gave inv_freq other values"):
        share(rotary(1e6))


DRAWS = {
    "many bits": lambda: torch.randn(8),
    "one bit": lambda: torch.rand(1) < 0.5,
    "not PyTorch's": lambda: torch.tensor(random.random()),
}


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_buffer_that_build_draws_at_random_has_the_writers_values(share, draw, is_saved):
    def build():
        layer = rotary(1e5)()
        layer.register_buffer("noise", draw(), is_saved)
        return layer

    random.seed(0)
    torch.manual_seed(0)
    first = share(build, randomize)
    for _ in range(12):
        assert torch.equal(share(build).noise, first.noise)


def test_telling_chance_from_settings_uses_up_no_random_numbers(share, host):
    def clear(layer):
        for parameter in layer.parameters():
            parameter.zero_()

    def next_number(load):
        share(lambda: Layer(lambda layer: layer.register_buffer("noise", torch.rand(8))), load)
        return torch.rand(1)

    torch.manual_seed(0)
    next_number(clear)
    torch.manual_seed(1)
    later = next_number(None)
    gpupool.connect(host.address).device().delete_name("model")
    torch.manual_seed(1)
    assert later == next_number(clear)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(8, 8))


def with_uninitialized_buffer():
    return Layer(lambda layer: layer.register_buffer("scratch", torch.empty(999), False))


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(8),
    "LSTM": lambda: nn.LSTM(8, 8, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "old weight norm": old_weight_norm,
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "uninitialized buffer": with_uninitialized_buffer,
}


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_the_layers_of_pytorch_keep_their_results(share, build):
    def answer(module):
        with torch.no_grad():
            result = module(torch.linspace(-1, 1, 128).reshape(2, 8, 8))
        return result[0] if isinstance(result, tuple) else result

    reference = build()
    answer(reference)
    reference.eval().requires_grad_(False)
    for module in share(build, loading(reference)), share(build):
        assert torch.equal(answer(module), answer(reference))


def test_a_layer_that_writes_to_its_weights_is_refused(share):
    with pytest.raises(gpupool.InvalidArgumentError, match=r"^0 cannot be shared: with max_norm"):
        share(lambda: nn.Sequential(nn.Embedding(4, 4, max_norm=1)), randomize)


def with_caches():
    def extend(layer):
        layer.register_buffer("small", torch.zeros(MIB, dtype=torch.uint8))
        layer.register_buffer("large", torch.zeros(MIB + 1, dtype=torch.uint8))

    return Layer(extend)


def test_small_buffers_and_named_ones_are_each_workers_own(share):
    def load(layer):
        randomize(layer)
        layer.small.fill_(5)
        layer.large.fill_(7)

    first, second = share(with_caches, load), share(with_caches, private_buffers=["lar*"])
    first.small += 1
    second.large += 1
    with pytest.raises(gpupool.SealedError, match=r"write to large.*private_buffers"):
        first.large += 1
    modules = first, second, share(with_caches)
    assert [(one.small[-1], one.large[-1]) for one in modules] == [(6, 7), (5, 8), (5, 7)]
    with pytest.raises(gpupool.InvalidArgumentError, match=r"no buffer is named 'linear\.bias'"):
        share(with_caches, private_buffers=["linear.bias"])


def train(layer, **options):
    layer.requires_grad_()
    layer(INPUT).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1, **options).step()


WRITES = {
    "load_state_dict": lambda layer: layer.load_state_dict(with_caches().state_dict()),
    "a child's load_state_dict": lambda layer: loading(nn.Linear(8, 8))(layer.linear),
    "reset_parameters": lambda layer: layer.linear.reset_parameters(),
    "init": lambda layer: nn.init.xavier_uniform_(layer.linear.weight),
    "an optimizer": train,
    "a fused optimizer": lambda layer: train(layer, fused=True),
    "a foreach optimizer": lambda layer: train(layer, foreach=True),
    "data": lambda layer: layer.linear.weight.data.mul_(2),
    "an item": lambda layer: layer.linear.weight.__setitem__(0, 1),
    "a view of a view": lambda layer: layer.linear.weight.T[1:].view(7, 8).zero_(),
    "a chunk": lambda layer: layer.linear.weight.chunk(2)[1].fill_(1),
    "an unsafe chunk": lambda layer: layer.linear.weight.unsafe_chunk(2)[1].fill_(1),
    "a shallow copy": lambda layer: copy.copy(layer.linear.weight).zero_(),
    "the real part": lambda layer: setattr(layer.linear.bias, "real", INPUT[0]),
    "a row": lambda layer: next(iter(layer.linear.weight)).zero_(),
    "state_dict": lambda layer: layer.state_dict()["linear.bias"].copy_(INPUT[0]),
    "what needed no conversion": lambda layer: layer.linear.bias.float().cpu().contiguous().neg_(),
    "after a move to where it is": lambda layer: layer.to("cpu").linear.bias.neg_(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_shared_weights_raises(share, write):
    module = share(with_caches, lambda layer: (randomize(layer), layer.small.fill_(5)))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(gpupool.SealedError, match=r"would write to .*read-only"):
        write(module)
    assert all(torch.equal(before[name], now) for name, now in module.state_dict().items())


def test_a_layer_of_its_own_can_be_trained_on_top_of_a_shared_one(share):
    model = nn.Sequential(share(Layer, randomize), nn.Linear(8, 1))
    before = model(INPUT).sum()
    before.backward()
    torch.optim.SGD(model.parameters(), lr=0.01, fused=True).step()
    assert model(INPUT).sum() < before


def test_numpy_is_told_that_shared_weights_are_read_only(share):
    weight = share(Layer, randomize).linear.weight
    assert not weight.numpy().flags.writeable and not weight.__array__().flags.writeable


def test_copies_of_a_shared_module_are_ordinary(share):
    module = share(Layer, randomize)
    expected, file = module(INPUT), io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    assigned = share(Layer)
    assigned.load_state_dict(torch.load(file, weights_only=True), assign=True)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), assigned]
    for other in *copies, share(Layer).double().float():
        assert torch.equal(other(INPUT), expected)
        other.load_state_dict(Layer().state_dict())
    assert all(type(other.linear.weight) is nn.Parameter for other in copies)
    assert type(expected) is torch.Tensor and torch.equal(module(INPUT), expected)


def test_old_versions_give_way_unless_they_are_used_or_not_evictable(launch):
    daemon = launch("--backend", "host", "--host-memory", "24MiB")
    device = gpupool.connect(daemon.address).device()

    def share(version, **options):
        return gpupool.torch.shared_module(
            f"v{version}", lambda: nn.Embedding(1024, 1024), randomize, device=device, **options
        )

    in_use = [share(1)]
    share(2, evictable=False)
    share(3, keep=True, evictable=True)
    share(4, keep=True)
    for version in range(5, 9):
        share(version)
        gc.collect()
    assert sorted(name.name for name in device.names()) == ["v1", "v2", "v4", "v6", "v7", "v8"]
    in_use += [share(version) for version in (4, 6, 7, 8)]
    with pytest.raises(gpupool.OutOfMemoryError, match="v2"):
        share(9)
