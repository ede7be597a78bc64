"""Records the demo's trace: every allocation of one PyTorch training step, on the CPU.

Usage, with PyTorch installed:  python tools/record_trace.py examples/train-step.trace
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, CONTEXT = 8, 512, 8, 16384, 8, 256


def train_one_step() -> None:
    torch.manual_seed(0)
    embed = nn.Embedding(VOCABULARY, WIDTH)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True)
        for _ in range(LAYERS)
    ]
    head = nn.Linear(WIDTH, VOCABULARY)
    optimizer = torch.optim.AdamW(nn.ModuleList([embed, *layers, head]).parameters())
    tokens = torch.randint(VOCABULARY, (BATCH, CONTEXT + 1))
    mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    hidden = embed(tokens[:, :-1])
    for layer in layers:
        hidden = layer(hidden, src_mask=mask, is_causal=True)
    nn.functional.cross_entropy(head(hidden).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()


def record() -> list[tuple[int, int]]:
    """The profiler's memory events in order, as (address, bytes); a free has negative bytes."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train_one_step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "profile.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    memory = sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])
    return [(e["args"]["Addr"], e["args"]["Bytes"]) for e in memory]


def to_trace(events: list[tuple[int, int]]) -> str:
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
        "# One training step (set-up, forward, backward, AdamW) of a Transformer",
        f"# with {LAYERS} layers of width {WIDTH}, on {BATCH} sequences of {CONTEXT} tokens.",
        f"# Recorded by tools/record_trace.py with PyTorch {torch.__version__} on the CPU.",
        f"# {len(lines)} events; peak live bytes: {peak}",
    ]
    return "\n".join(header + lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.parse_args().output.write_text(to_trace(record()))


if __name__ == "__main__":
    main()
