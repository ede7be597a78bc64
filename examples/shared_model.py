"""A worker that runs a language model on weights that all of this host's workers share.

    gpupoold &
    echo 464 3139 286 4881 318 | python examples/shared_model.py distilbert/distilgpt2

Start as many as you like. The first loads the weights; the others, and any that restarts within an
hour, attach to them. For each line of token ids it prints the likeliest next one, and a hash of the
logits. It needs PyTorch and transformers.
"""

import argparse
import hashlib
import sys

import torch
from transformers import AutoModelForCausalLM

import gpupool.torch


def answer(model: torch.nn.Module, line: str) -> str:
    tokens = torch.tensor([[int(word) for word in line.split()]], device=model.device)
    with torch.inference_mode():
        logits = model(tokens).logits.float().cpu()
    return f"{logits[0, -1].argmax()} {hashlib.sha256(logits.numpy()).hexdigest()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face name, or a folder")
    model = gpupool.torch.shared_pretrained(AutoModelForCausalLM, parser.parse_args().model)
    print("ready", flush=True)
    for line in filter(str.strip, sys.stdin):
        print(answer(model, line), flush=True)


if __name__ == "__main__":
    main()
