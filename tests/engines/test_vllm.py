"""A real vLLM and LMCache on the CPU, started by the commands of docs/lmcache.md."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import urllib.request

import huggingface_hub
import pytest

from support.guides import guide_block, lmcache_adapter
from support.processes import environment, fetch, wait_until
from support.python import package_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The answer stands only at the start, so it must come from the cached part.
PROMPT = (
    "The name of the lighthouse keeper is Marigold Fenwick. "
    + "".join(f"On day {day} the sea was calm, and a ship passed by. " for day in range(80))
    + "The name of the lighthouse keeper is"
)
# Smaller than usual, so that there are enough chunks for both daemons.
CHUNK_TOKENS = 128
SMALL_LMCACHE = f"--l1-size-gb 0.25 --no-l1-use-lazy --chunk-size {CHUNK_TOKENS}"
# Without a prefix cache of its own, vLLM can have cached tokens only from LMCache.
SMALL_VLLM = (
    "--host 127.0.0.1 --dtype bfloat16 --max-model-len 2048 --max-num-batched-tokens 2048 "
    "--max-num-seqs 4 --enforce-eager --kv-cache-memory-bytes 268435456 "
    "--gpu-memory-utilization 0.15 --no-enable-prefix-caching"
)
PATIENCE = 900


def post(address_and_path, body):
    request = urllib.request.Request(
        f"http://{address_and_path}",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=PATIENCE) as reply:
        return json.load(reply)


def answers(address_and_path):
    with contextlib.suppress(OSError):
        fetch(address_and_path)
        return True
    return False


def stop(process):
    """Gently, so that the program removes its shared memory."""
    process.terminate()
    try:
        process.wait(120)
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise


class Deployment:
    """The guide's programs, on free ports in place of those that it shows."""

    def __init__(self, servers, folder):
        self.servers, self.folder, self.logs = servers, folder, []
        with contextlib.ExitStack() as stack:
            self.ports = {
                shown: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for shown in ("5555", "8080", "8000")
            }
        self.lmcache_address = f"127.0.0.1:{self.ports['8080']}"
        self.vllm_address = f"127.0.0.1:{self.ports['8000']}"

    @contextlib.contextmanager
    def running(self, command, health):
        for shown, port in self.ports.items():
            command = command.replace(f" {shown}", f" {port}")
        log = self.folder / f"{len(self.logs)}-{command.split()[0]}.log"
        self.logs.append(log)
        adapter = json.dumps(lmcache_adapter(self.servers))
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-c", f"exec {command}"],
                env=environment(ADAPTER=adapter, HF_HUB_OFFLINE=1, **package_settings()),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            wait_until(lambda: process.poll() is not None or answers(health), log, PATIENCE)
            assert process.poll() is None, log.read_text()
            yield
            assert process.poll() is None, log.read_text()
            assert "Traceback" not in log.read_text() and "ERROR" not in log.read_text(), log
        finally:
            stop(process)

    def lmcache(self):
        command = guide_block("lmcache.md", "lmcache server")
        return self.running(f"{command} {SMALL_LMCACHE}", f"{self.lmcache_address}/healthcheck")

    def vllm(self, with_cache=True):
        command = guide_block("lmcache.md", f"vllm serve {MODEL}")
        if not with_cache:
            command = command.split("\\\n")[0]
        return self.running(f"{command} {SMALL_VLLM}", f"{self.vllm_address}/health")

    def complete(self):
        """The answer's tokens, and how many of the prompt's were cached and could have been."""
        request = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        reply = post(f"{self.vllm_address}/v1/completions", request)
        choice, usage = reply["choices"][0], reply["usage"]
        print(repr(choice["text"]), usage)
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return choice["token_ids"], cached, usage["prompt_tokens"] // CHUNK_TOKENS * CHUNK_TOKENS


@pytest.fixture
def deployment(servers, tmp_path):
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    return Deployment(servers, tmp_path)


def test_a_prompt_outlives_the_engines_and_gives_way_to_a_job(deployment, devices):
    def counts(counter):
        return [getattr(device.stats(), counter) for device in devices]

    with deployment.vllm(with_cache=False):
        tokens, cached, whole = deployment.complete()
    assert (len(tokens), cached) == (8, 0) and whole >= 1024
    chunks = whole // CHUNK_TOKENS

    with deployment.lmcache(), deployment.vllm():
        assert deployment.complete() == (tokens, 0, whole)
        wait_until(lambda: sum(counts("cache_entries")) == chunks, "the chunks")
    assert counts("cache_hits") == [0, 0]

    with deployment.lmcache(), deployment.vllm():
        assert deployment.complete() == (tokens, whole, whole)
        assert counts("cache_hits") == counts("cache_entries")
        assert all(counts("cache_hits"))

        with contextlib.ExitStack() as job:
            for device in devices:
                job.enter_context(
                    device.lease(reserve_bytes=device.properties().total_memory_bytes)
                )
            assert counts("cache_entries") == [0, 0]
            # LMCache's own memory has the chunks by now.
            post(f"{deployment.lmcache_address}/cache/clear", {})
            assert deployment.complete() == (tokens, 0, whole)
            wait_until(lambda: sum(counts("cache_failed_puts")) == chunks, "the refused chunks")
            assert counts("cache_entries") == [0, 0]
