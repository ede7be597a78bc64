"""Shares real models, and a shrunken form of every architecture of transformers that runs so.

The reference, the first worker and a later one are three processes. Each model must be exact in
both workers, or be refused by name. It needs the Python of .deps/torch.
"""

import collections
import contextlib
import random
import subprocess
import sys

from support import soak
from support.python import use_package
from support.workers import WorkerError, Workers

use_package()

import gpupool  # noqa: E402

TASKS = """
    SpeechSeq2Seq CTC AudioClassification ImageClassification ObjectDetection SemanticSegmentation
    DepthEstimation Seq2SeqLM MaskedLM CausalLM ImageTextToText
"""
KINDS = [f"AutoModelFor{task}" for task in TASKS.split()]
ENOUGH = 100
REAL_MODELS = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "FacebookAI/roberta-base": "AutoModelForMaskedLM",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "AutoModelForSequenceClassification",
    "openai/whisper-base": "AutoModelForSpeechSeq2Seq",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "facebook/dinov2-small": "AutoModel",
}


def first_line(error):
    return str(error).strip().splitlines()[0][:150]


class Judge:
    """Its methods return a verdict, and the details."""

    def __init__(self, stack):
        self.daemon = stack.enter_context(soak.serving("--backend=host", "--host-memory=4GiB"))
        self.first, self.later = (
            stack.enter_context(Workers(hash_seed, subprocess.DEVNULL)) for hash_seed in (1, 2)
        )

    def architectures(self):
        kinds = {}
        for kind in KINDS:
            for model_type in self.first.call("support.models:model_types", kind):
                kinds.setdefault(model_type, kind)
        return dict(sorted(kinds.items()))

    def shrunken(self, kind, model_type, seed):
        dtype = random.Random(f"{seed} {model_type}").choice(["auto", "bfloat16"])
        with soak.scratch() as folder:
            try:
                self.first.call("support.models:save_small", kind, model_type, folder, seed)
            except WorkerError as error:
                return "unusable", f"it cannot be shrunk: {first_line(error)}"
            return self.compare(kind, folder, dtype)

    def compare(self, kind, source, dtype="auto"):
        plain = "support.models:observe_plain", kind, source
        shared = "support.models:observe_shared", self.daemon.address, kind, source
        try:
            expected = self.first.call(*plain, dtype=dtype)
        except WorkerError as error:
            return "unusable", f"it does not run without gpupool: {first_line(error)}"
        for workers, mode in (self.first, "create"), (self.later, "fail"):
            try:
                seen = workers.call(*shared, mode=mode, dtype=dtype)
            except WorkerError as error:
                return "wrong", str(error)
            if "refused" in seen:
                # What the first worker has published, every later one must get.
                return "refused" if mode == "create" else "wrong", seen["refused"]
            if differing := [key for key in expected | seen if expected.get(key) != seen.get(key)]:
                if self.later.call(*plain, dtype=dtype) != expected:
                    return "unusable", "two plain loads differ from each other"
                return "wrong", f"with mode {mode}, it differs in {', '.join(differing)}"
        return "exact", dtype + ", with generate()" * ("generated" in expected)


def main():
    parser = soak.parser(__doc__)
    parser.add_argument("models", nargs="*", help="such as llama or google-t5/t5-small; else all")
    arguments = parser.parse_args()
    real, shrunken = collections.Counter(), collections.Counter()
    with contextlib.ExitStack() as stack:
        judge = Judge(stack)
        device = stack.enter_context(gpupool.connect(judge.daemon.address)).device()
        kinds = REAL_MODELS | judge.architectures()
        for model in arguments.models or kinds:
            if model in REAL_MODELS:
                verdict, details = judge.compare(kinds[model], model)
                real[verdict] += 1
            else:
                verdict, details = judge.shrunken(kinds[model], model, arguments.seed)
                shrunken[verdict] += 1
            print(f"{verdict:9}{model} as {kinds[model]}: {details}", flush=True)
            for name in device.names():
                device.delete_name(name.name)
    print(f"Real models: {soak.listed(real)}. Architectures: {soak.listed(shrunken)}.")
    if real["exact"] < real.total() or shrunken["wrong"]:
        sys.exit("every real model must be exact, and no architecture wrong")
    if not arguments.models and shrunken["exact"] < ENOUGH:
        sys.exit(f"at least {ENOUGH} architectures must be exact")


if __name__ == "__main__":
    main()
