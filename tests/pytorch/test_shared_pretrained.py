"""shared_pretrained gives every worker what from_pretrained gives, or refuses by name."""

import contextlib
import copy
import ctypes
import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaForCausalLM, modeling_utils

from support.python import use_package
from support.workers import Workers

use_package()

import gpupool.torch  # noqa: E402
from support.models import observe, save_small  # noqa: E402

IN_OPEN = 0x20
REAL_MODELS = [
    ("AutoModelForCausalLM", "distilbert/distilgpt2", {"dtype": "bfloat16"}),
    # Its config ties two tensors that differ in its checkpoint.
    ("AutoModelForSeq2SeqLM", "google/flan-t5-small", {}),
    # Its generation config decides what it says.
    ("WhisperForConditionalGeneration", "openai/whisper-tiny", {}),
    ("AutoModelForImageClassification", "microsoft/resnet-50", {}),
]


@pytest.fixture(scope="module")
def workers():
    with Workers(hash_seed=1) as first, Workers(hash_seed=2) as later:
        yield first, later


@pytest.mark.parametrize(("kind", "source", "options"), REAL_MODELS, ids=lambda one: str(one)[:30])
def test_real_models_are_exact_in_every_worker(workers, host, tmp_path, kind, source, options):
    first, later = workers
    expected = first.call("support.models:observe_plain", kind, source, **options)
    assert ("generated" in expected) == ("resnet" not in source)
    share = "support.models:observe_shared", host.address, kind, source
    assert first.call(*share, **options) == expected
    # With a cache of its own, it would have to download the weights.
    assert later.call(*share, mode="fail", cache_dir=tmp_path, **options) == expected
    assert {file.suffix for file in tmp_path.glob("*/snapshots/*/*")} == {".json"}
    assert host.api.stats().num_allocs == 1
    (name,) = host.json("names")["names"]
    assert name["name"].startswith(f"{source}:{kind}:") and name["evictable"]


@pytest.fixture
def llama(tmp_path):
    save_small("AutoModelForCausalLM", "llama", tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def share(host):
    with gpupool.connect(host.address) as client:

        def share(source, kind=AutoModelForCausalLM, **options):
            return gpupool.torch.shared_pretrained(kind, source, device=client.device(), **options)

        yield share


def plain(source, **options):
    return observe(AutoModelForCausalLM.from_pretrained(source, **options))


@contextlib.contextmanager
def watching_opens(path):
    """Gives a function that says whether any process has opened the file."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(path), IN_OPEN) > 0
        yield lambda: events.read(4096) is not None


def test_a_later_worker_opens_no_weight_file_and_allocates_nothing(workers, host, llama):
    share = "support.models:observe_shared", host.address, "AutoModelForCausalLM", llama
    with watching_opens(llama / "model.safetensors") as was_opened:
        seen = workers[0].call(*share)
        assert was_opened()
        assert workers[1].call(*share) == seen and "outputs" in seen
        assert not was_opened()
    assert host.api.stats().num_allocs == 1


def test_an_overwritten_checkpoint_is_loaded_anew(share, llama, tmp_path):
    old, weights = observe(share(llama)), llama / "model.safetensors"
    before = weights.stat()
    save_small("AutoModelForCausalLM", "llama", tmp_path / "new", seed=1)
    # In place, and with its size and its time kept, as by cp -p.
    shutil.copyfile(tmp_path / "new/model.safetensors", weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert observe(share(llama)) == plain(llama) != old


def test_a_checkpoint_that_changes_while_it_loads_is_not_published(share, host, llama):
    class Disturbed(LlamaForCausalLM):
        def post_init(self):
            super().post_init()
            (llama / "model.safetensors").touch()

    with pytest.raises(gpupool.UnavailableError, match=r"model\.safetensors changed"):
        share(llama, Disturbed)
    assert not host.json("names")["names"]


def test_each_set_of_options_has_its_own_copy(share, host, llama):
    def choices():
        return [
            {},
            {"dtype": torch.bfloat16},
            {"attn_implementation": "eager"},
            {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
            {"config": transformers.AutoConfig.from_pretrained(llama, rms_norm_eps=0.1)},
            {"generation_config": transformers.GenerationConfig(repetition_penalty=3.0)},
        ]

    for mode in "create", "fail":
        for ours, theirs in zip(choices(), choices(), strict=True):
            assert observe(share(llama, mode=mode, **ours)) == plain(llama, **theirs)
    share(f"{llama}/../llama/", mode="fail", dtype="bfloat16", token="not in the name")
    assert len(host.json("names")["names"]) == len(choices())


def scaling(factor, offset):
    class Scaled(LlamaForCausalLM):
        shift = offset

        @classmethod
        def from_pretrained(cls, *arguments, **options):
            model = super().from_pretrained(*arguments, **options)
            model.lm_head.weight.data = model.lm_head.weight.data * factor + cls.shift
            return model

    return Scaled


def test_classes_with_one_source_but_other_values_have_their_own_copies(share, llama):
    for kind in scaling(2, 0), scaling(3, 0), scaling(3, 1):
        expected = kind.from_pretrained(llama).lm_head.weight
        for mode in "create", "fail":
            assert torch.equal(share(llama, kind, mode=mode).lm_head.weight, expected)
    share(llama, scaling(2, 0), mode="fail")


def test_the_caller_says_how_long_a_copy_stays(share, host, llama):
    share(llama, linger=90, evictable=False)
    (name,) = gpupool.connect(host.address).device().names()
    assert (name.linger_ms, name.evictable) == (90_000, False)


def test_a_shared_model_can_be_saved_but_not_overwritten(share, llama, tmp_path):
    share(llama)
    model = share(llama, mode="fail")
    model.save_pretrained(tmp_path / "saved")
    assert plain(tmp_path / "saved")["outputs"] == plain(llama)["outputs"]
    with pytest.raises(gpupool.SealedError, match=r"load_state_dict would write to model\.embed"):
        model.load_state_dict(safetensors.torch.load_file(llama / "model.safetensors"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device_map": "auto"}, "option device_map"),
        ({"device_map": 0}, "option device_map"),
        ({"quantization_config": {"bits": 4}}, "option quantization_config"),
        ({"state_dict": {"a": 1}}, "option state_dict"),
        ({"hidden_act": object()}, "option hidden_act cannot be part of a name"),
        ({"config": "elsewhere"}, "option config must be a config object"),
    ],
)
def test_options_that_cannot_be_shared_are_refused(share, llama, options, words):
    with pytest.raises(gpupool.InvalidArgumentError, match=words):
        share(llama, **options)


def test_a_class_that_makes_no_model_is_refused(share, llama):
    with pytest.raises(TypeError, match=r"expected a model class.*AutoTokenizer"):
        share(llama, transformers.AutoTokenizer)


def test_shared_module_with_from_config_is_exact_or_refused(host, llama):
    def share(kind, source):
        return gpupool.torch.shared_module(
            str(source),
            lambda: kind.from_config(transformers.AutoConfig.from_pretrained(source)),
            lambda model: model.load_state_dict(kind.from_pretrained(source).state_dict()),
            device=gpupool.connect(host.address).device(),
        )

    # Aligned as a shared module is, since the CPU's order of adding can depend on that.
    expected = observe(copy.deepcopy(AutoModelForCausalLM.from_pretrained(llama)))["generated"]
    for _ in range(2):
        assert observe(share(AutoModelForCausalLM, llama))["generated"] == expected
    with pytest.raises(gpupool.InvalidArgumentError, match=r"lm_head\.weight, which build.. ties"):
        share(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small")


class Calibrated(LlamaForCausalLM):
    """Part of its state comes from the values of its weights."""

    @classmethod
    def from_pretrained(cls, *arguments, **options):
        model = super().from_pretrained(*arguments, **options)
        model.model.largest = model.lm_head.weight.max().item()
        return model


def test_models_that_cannot_be_shared_are_refused(share, host, llama, tmp_path):
    with pytest.raises(gpupool.InvalidArgumentError, match=r"model\.largest is not the same"):
        share(llama, Calibrated)
    save_small("AutoModelForCausalLM", "rwkv", tmp_path / "rwkv", attention_hidden_size=64)
    with pytest.raises(gpupool.InvalidArgumentError, match="RwkvModel writes to its weights"):
        share(tmp_path / "rwkv")
    (llama / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "base"}))
    with pytest.raises(gpupool.InvalidArgumentError, match="it is an adapter"):
        share(llama)
    assert host.api.stats().num_allocs == 0


@pytest.mark.parametrize("is_published", [False, True])
@pytest.mark.parametrize(
    ("owner", "part"),
    [
        (modeling_utils, "_get_resolved_checkpoint_files"),
        (modeling_utils, "LoadStateDictInfo"),
        (modeling_utils.PreTrainedModel, "_load_pretrained_model"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_transformers_whose_private_parts_have_moved_is_refused(
    share, llama, monkeypatch, owner, part, is_published
):
    if is_published:
        share(llama)
    monkeypatch.delattr(owner, part)
    with pytest.raises(
        gpupool.InvalidArgumentError, match=f"transformers .* not supported.*{part}"
    ):
        share(llama)


def test_a_transformers_that_loads_in_another_way_is_refused(share, llama, monkeypatch):
    class Unseen(LlamaForCausalLM):
        _load_pretrained_model = staticmethod(LlamaForCausalLM._load_pretrained_model)

    with pytest.raises(gpupool.InvalidArgumentError, match="did not call _load_pretrained_model"):
        share(llama, Unseen)
    monkeypatch.setattr("gpupool.torch._checkpoint.transformers.__version__", "4.57.1")
    with pytest.raises(gpupool.InvalidArgumentError, match=r"4\.57\.1 is not supported"):
        share(llama)
