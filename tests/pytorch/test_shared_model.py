"""examples/shared_model.py: workers that share one copy of a real model."""

import contextlib
import os
import runpy
import select
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from support.paths import MIB, ROOT
from support.processes import environment, wait_until
from support.python import package_settings, use_package

use_package()
EXAMPLE = ROOT / "examples/shared_model.py"
answer = runpy.run_path(str(EXAMPLE))["answer"]
PROMPT = "464 3139 286 4881 318"

# The example, except that it stops for good after it has written half of the weights, wrongly.
HALF_LOADER = f"""
import runpy, signal, torch

def load_half(model, weights):
    parameters = list(model.parameters())
    for parameter in parameters[: len(parameters) // 2]:
        parameter.fill_(1)
    print("half-way", flush=True)
    signal.pause()

torch.nn.Module.load_state_dict = load_half
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def save_distilgpt2(folder):
    files = ["config.json", "model.safetensors"]
    cached = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    for name in files:
        (folder / name).symlink_to(os.path.join(cached, name))


def save_llama(folder):
    torch.manual_seed(5)
    shape = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=5000, **shape, **heads)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def load_as_usual(folder):
    """Its answer, and its size in bytes."""
    # How a sum is split among threads decides its last bits.
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return answer(model, PROMPT), sum(t.nbytes for t in (*model.parameters(), *model.buffers()))


class Worker(subprocess.Popen):
    def line(self):
        assert select.select([self.stdout], [], [], 300)[0], "the worker says nothing"
        return self.stdout.readline().decode().strip()

    def loaded(self):
        """Waits until it is ready, and says whether it loaded the weights."""
        has_loaded = (line := self.line()) == "loading the weights"
        assert (self.line() if has_loaded else line) == "ready"
        return has_loaded

    def ask(self):
        self.stdin.write(f"{PROMPT}\n".encode())
        return self.line()


@pytest.fixture
def start_worker(host, tmp_path):
    settings = {"GPUPOOL_SERVERS": host.address, "GPUPOOL_TTL": "3s", "OMP_NUM_THREADS": 1}
    with contextlib.ExitStack() as stack:

        def start(program=(EXAMPLE,)):
            worker = Worker(
                [sys.executable, *program, tmp_path],
                env=environment(**settings, **package_settings()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            return worker

        yield start


@pytest.mark.parametrize("save", [save_distilgpt2, save_llama], ids=["distilgpt2", "llama"])
def test_four_workers_share_one_copy_that_outlives_them(host, start_worker, tmp_path, save):
    save(tmp_path)
    expected, size = load_as_usual(tmp_path)
    workers = [start_worker() for _ in range(4)]
    loaded = [worker.loaded() for worker in workers]
    assert sorted(loaded) == [False] * 3 + [True]
    assert [worker.ask() for worker in workers] == [expected] * 4
    stats = host.api.stats()
    assert size <= stats.active_bytes == stats.peak_active_bytes < size + 3 * MIB

    workers.pop(loaded.index(True)).kill()
    (tmp_path / "model.safetensors").unlink()
    workers.append(start_worker())
    assert not workers[-1].loaded()
    assert [worker.ask() for worker in workers] == [expected] * 4

    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(60) for worker in workers] == [0] * 4
    wait_until(lambda: host.api.stats().live_leases == 0)
    assert (host.api.stats().num_allocs, host.api.stats().active_bytes) == (1, stats.active_bytes)


def test_a_worker_takes_over_from_a_loader_that_is_killed(host, start_worker, tmp_path):
    save_llama(tmp_path)
    loader = start_worker(["-c", HALF_LOADER])
    expected, size = load_as_usual(tmp_path)
    assert (loader.line(), loader.line()) == ("loading the weights", "half-way")
    workers = [start_worker() for _ in range(2)]
    wait_until(lambda: host.api.stats().live_leases == 3, timeout=300)
    loader.kill()
    assert sorted(worker.loaded() for worker in workers) == [False, True]
    assert [worker.ask() for worker in workers] == [expected] * 2
    assert host.api.stats().peak_active_bytes < size + 3 * MIB
