"""Shared models: what the checks add to an attach and to a call, and what memory is saved.

It needs the Python of .deps/torch.
"""

import contextlib
import functools
import gc
import os
import time
from unittest import mock

import torch
import transformers
from transformers import AutoModelForCausalLM

from bench.harness.results import Results, interleave
from support import soak
from support.paths import MIB
from support.processes import status_bytes
from support.python import use_package
from support.workers import Workers

use_package()

import gpupool.torch  # noqa: E402
from support.models import TOKENS, save_small  # noqa: E402

ROUNDS = 9
# The checks go by layers and tensors, not by their size. A Llama of 7B parameters has as many.
LAYERS = 32
REAL_MODEL = "distilbert/distilgpt2"
CHECKS = {
    "_meta_build.MetaBuild.__enter__": lambda *_: None,
    "_meta_build.MetaBuild.__exit__": lambda *_: None,
    "_meta_build.MetaBuild.aliased_buffers": lambda *_: set(),
    "_shared_module.refuse_self_modifying_layers": lambda *_: None,
    "_shared_module._compare": lambda *_: {},
    "_attributes.AttributeWalk.digests": lambda *_: {},
    "_rebuilt_model.first_difference": lambda *_: None,
    "_tensor_layout.guard": lambda *_: None,
}


def milliseconds(function):
    gc.collect()
    start = time.perf_counter()
    _kept_until_timed = function()
    return (time.perf_counter() - start) * 1000


def without_checks(function):
    with contextlib.ExitStack() as stack:
        for target, nothing in CHECKS.items():
            stack.enter_context(mock.patch(f"gpupool.torch.{target}", nothing))
        return milliseconds(function)


def measure_attaching(results, device, folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    weights = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    ways = {
        "shared_pretrained": (AutoModelForCausalLM, folder),
        "shared_module": (
            "llama",
            lambda: AutoModelForCausalLM.from_config(config),
            lambda model: model.load_state_dict(weights),
        ),
    }
    for name, arguments in ways.items():
        attach = functools.partial(getattr(gpupool.torch, name), *arguments, device=device)
        attach()
        measures = {
            "checked": functools.partial(milliseconds, attach),
            "unchecked": functools.partial(without_checks, attach),
        }
        times = interleave(measures, ROUNDS)
        measure = f"Attach {len(weights)} tensors with {name}"
        results.compare(measure, "ms", times["checked"], "no checks", times["unchecked"])


def measure_generating(results, device, folder):
    """Of a narrow model, whose time goes to Python rather than to arithmetic."""

    def timer(model):
        tokens = torch.tensor(TOKENS)
        return lambda: milliseconds(lambda: model.generate(tokens, max_new_tokens=8))

    shared = gpupool.torch.shared_pretrained(AutoModelForCausalLM, folder, device=device)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    times = interleave({"shared": timer(shared), "plain": timer(plain)}, ROUNDS)
    results.compare("Generate with a shared model", "ms", times["shared"], "plain", times["plain"])


def private_mib(server, dtype):
    """In a worker: the memory of its own that it gains as it loads the model and runs it."""
    before = status_bytes(os.getpid(), "RssAnon")
    if server:
        device = gpupool.connect(server).device()
        model = gpupool.torch.shared_pretrained(
            AutoModelForCausalLM, REAL_MODEL, dtype=dtype, device=device
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype)
    with torch.no_grad():
        model(torch.tensor(TOKENS))
    return (status_bytes(os.getpid(), "RssAnon") - before) / MIB


def measure_memory(results, server):
    with Workers(hash_seed=1) as workers:
        call = functools.partial(workers.call, "bench.models:private_mib")
        for dtype, what in ("auto", "as stored"), ("bfloat16", "converted to bfloat16"):
            measures = {
                "shared": functools.partial(call, server, dtype),
                "plain": functools.partial(call, None, dtype),
            }
            sizes = interleave(measures, 3)
            measure = f"A worker's own memory for distilgpt2, {what}"
            results.compare(measure, "MiB", sizes["shared"], "plain", sizes["plain"])


def main():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with (
        Results(__file__) as results,
        soak.serving("--backend=host", "--host-memory=1GiB") as daemon,
        soak.scratch() as folder,
        gpupool.connect(daemon.address) as client,
    ):
        save_small("AutoModelForCausalLM", "llama", folder, num_hidden_layers=LAYERS)
        measure_attaching(results, client.device(), folder)
        measure_generating(results, client.device(), folder)
        measure_memory(results, daemon.address)


if __name__ == "__main__":
    main()
