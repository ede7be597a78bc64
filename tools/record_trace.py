"""Records a trace of examples/: every allocation of some PyTorch training steps, on the CPU.

Usage, with PyTorch installed:  python tools/record_trace.py examples/train-step.trace
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile


class Workload(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    batch: int
    context: int
    steps: int


WORKLOADS = {
    "train-step": Workload(8, 512, 8, vocabulary=16384, batch=8, context=256, steps=1),
    "train-large": Workload(12, 768, 12, vocabulary=50257, batch=2, context=384, steps=2),
}


def train(work: Workload) -> None:
    torch.manual_seed(0)
    embed = nn.Embedding(work.vocabulary, work.width)
    layers = [
        nn.TransformerEncoderLayer(
            work.width, work.heads, 4 * work.width, dropout=0.0, batch_first=True
        )
        for _ in range(work.layers)
    ]
    head = nn.Linear(work.width, work.vocabulary)
    optimizer = torch.optim.AdamW(nn.ModuleList([embed, *layers, head]).parameters())
    tokens = torch.randint(work.vocabulary, (work.batch, work.context + 1))
    mask = nn.Transformer.generate_square_subsequent_mask(work.context)

    for _ in range(work.steps):
        hidden = embed(tokens[:, :-1])
        for layer in layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        nn.functional.cross_entropy(head(hidden).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def record(work: Workload) -> list[tuple[int, int]]:
    """The profiler's memory events in order, as (address, bytes); a free has negative bytes."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train(work)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "profile.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    memory = sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])
    return [(e["args"]["Addr"], e["args"]["Bytes"]) for e in memory]


def to_trace(work: Workload, events: list[tuple[int, int]]) -> str:
    lines = []
    live: dict[int, int] = {}
    count = live_bytes = peak = 0
    for address, size in events:
        if size > 0:
            live[address] = count
            lines.append(f"a {count} {size}")
            count += 1
        elif size < 0:
            lines.append(f"f {live.pop(address)}")
        live_bytes += size
        peak = max(peak, live_bytes)
    header = [
        f"# Training (forward, backward, AdamW; steps: {work.steps}) of a Transformer with",
        f"# {work.layers} layers of width {work.width}, on {work.batch} sequences"
        f" of {work.context} tokens.",
        f"# Recorded by tools/record_trace.py with PyTorch {torch.__version__} on the CPU.",
        f"# {len(lines)} events; peak live bytes: {peak}",
    ]
    return "\n".join(header + lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="its name picks the workload")
    output = parser.parse_args().output
    if output.stem not in WORKLOADS:
        parser.error(f"the file's name must be one of: {', '.join(WORKLOADS)}")
    work = WORKLOADS[output.stem]
    output.write_text(to_trace(work, record(work)))


if __name__ == "__main__":
    main()
