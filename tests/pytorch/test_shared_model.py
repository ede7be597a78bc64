"""Workers that share a model as they start, stop and die."""

import contextlib
import runpy
import select
import signal
import subprocess
import sys

import pytest
import torch
import transformers

from support.paths import MIB, ROOT
from support.processes import environment, pause, wait_until
from support.python import package_settings, use_package

use_package()
EXAMPLE = ROOT / "examples/shared_model.py"
PROMPT = "464 3139 286 4881 318"

# As the writer, it fills the weights with its argument, and waits for a line before it goes on.
LAYER = """
import sys, torch, gpupool.torch

def load(layer):
    layer.weight.fill_(float(sys.argv[1]))
    print("loading", flush=True)
    input()

layer = gpupool.torch.shared_module("layer", lambda: torch.nn.Linear(2, 1, bias=False), load)
print(layer.weight.tolist(), flush=True)
"""

# Neither it nor its child ever collects the module. Each waits for a line before it goes on.
LINGERING = """
import atexit, multiprocessing, os, threading

def answer_at_the_very_end():
    print(layer(torch.ones(2)).item(), flush=True)
    os.read(0, 1)

atexit.register(answer_at_the_very_end)
import torch, gpupool.torch

def work():
    global layer
    build = lambda: torch.nn.Linear(2, 1, bias=False)
    layer = gpupool.torch.shared_module("layer", build, lambda layer: layer.weight.fill_(3))
    threading.Thread(target=lambda _: threading.Event().wait(), args=[layer], daemon=True).start()
    print("ready", flush=True)
    os.read(0, 1)

child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
print("the child has gone", flush=True)
os.read(0, 1)
work()
"""


class Worker(subprocess.Popen):
    def line(self):
        assert select.select([self.stdout], [], [], 300)[0], "the worker says nothing"
        return self.stdout.readline().decode().strip()

    def ask(self, text=""):
        self.stdin.write(f"{text}\n".encode())
        return self.line()


@pytest.fixture
def start_worker(host):
    # No test can pass by waiting out this TTL.
    settings = {"GPUPOOL_SERVERS": host.address, "GPUPOOL_TTL": "1h", "OMP_NUM_THREADS": 1}
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            worker = Worker(
                [sys.executable, *arguments],
                env=environment(**settings, **package_settings()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            return worker

        yield start


def test_the_examples_workers_share_one_copy_that_outlives_them(host, start_worker):
    source = "distilbert/distilgpt2"
    workers = [start_worker(EXAMPLE, source) for _ in range(2)]
    # How a sum is split among threads decides its last bits.
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = runpy.run_path(str(EXAMPLE))["answer"](model, PROMPT)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

    for worker in workers:
        assert (worker.line(), worker.ask(PROMPT)) == ("ready", expected)
    for worker in workers:
        worker.stdin.close()
        assert worker.wait(60) == 0
    wait_until(lambda: host.api.stats().live_leases == 0)
    stats = host.api.stats()
    assert size <= stats.active_bytes == stats.peak_active_bytes < size + 3 * MIB


def test_a_worker_takes_over_from_a_writer_that_is_killed(host, start_worker):
    writer = start_worker("-c", LAYER, "1")
    assert writer.line() == "loading"
    waiter = start_worker("-c", LAYER, "2")
    wait_until(lambda: host.api.stats().live_leases == 2, timeout=300)
    assert all(lease.ttl.ToMilliseconds() < 3000 for lease in host.api.leases())
    writer.kill()
    assert (waiter.line(), waiter.ask()) == ("loading", "[[2.0, 2.0]]")


def test_a_writer_that_was_stopped_for_a_while_still_gets_its_model(host, start_worker):
    writer = start_worker("-c", LAYER, "1")
    assert writer.line() == "loading"
    pause(writer)
    wait_until(lambda: host.api.stats().live_leases == 0)
    writer.send_signal(signal.SIGCONT)
    assert (writer.ask(), writer.ask()) == ("loading", "[[1.0, 1.0]]")


def test_a_worker_lets_go_as_it_exits_and_can_compute_until_then(host, start_worker):
    def holders():
        return host.api.stats().live_leases, host.json("names")["names"][0]["holder_count"]

    worker = start_worker("-c", LINGERING)
    assert (worker.line(), holders()) == ("ready", (1, 1))
    assert (worker.ask(), holders()) == ("the child has gone", (0, 0))
    assert (worker.ask(), holders()) == ("ready", (1, 1))
    assert (worker.ask(), holders()) == ("6.0", (0, 0))
    worker.stdin.close()
    assert worker.wait(60) == 0
