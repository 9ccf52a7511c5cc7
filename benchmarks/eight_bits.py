"""Races Inductor in 8 bits against fp16, on a GPU. No precision is repaired.

    python -m benchmarks.eight_bits bert-base

Each contender counts with its fastest engine: for each level of `autotune`, with and without prefetched weights.
BERT-base has trained weights and reads passages of Python's language reference. The others have random weights, so only
their speed means anything. Needs enginetune[gpu,inductor,export] and diffusers.
"""

import argparse
import itertools
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import builds, families, zoo
from enginetune.backends.context import TuningContext
from enginetune.backends.options.shared import PREFETCH
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Build, Builder
from enginetune.tuning.measure.variants import Use

BERT, TOKENS = "google-bert/bert-base-uncased", 128


class MeanEmbedding(nn.Module):
    def __init__(self, attention: str) -> None:
        super().__init__()
        self.inner = transformers.BertModel.from_pretrained(BERT, attn_implementation=attention, dtype=torch.float32)

    def forward(self, *inputs: Tensor) -> Tensor:
        return functional.normalize(self.inner(*inputs)[0].mean(1))


def passages(count: int) -> dict[str, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    words = [word for topic in sorted(set(topics.values())) for word in topic.split() if word[0].isalpha()]
    texts = [" ".join(words[start : start + TOKENS]) for start in range(0, count * TOKENS, TOKENS)]
    tokens = tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="pt")
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 6}
# The model, its batches, and the number of its samples.
CASES = {
    "bert-base": (zoo.Case(MeanEmbedding, passages, 128, dynamo=True), [128], 192),
    "wide-encoder": (zoo.Case(zoo.hub_model("BertModel", "BertConfig", **WIDE), zoo.tokens(256), 32, True), [32], 8),
    "stable-diffusion": (families.CASES["stable-diffusion"], [2, 8], 4),
}
CONTENDERS = {"fp8": ("fp8", {}), "fp8-tensor": ("fp8", {"scales": "tensor"}), "int8": ("int8", {})}


def arrays(case: zoo.Case, rows: int) -> dict:
    return {name: tensor.numpy() for name, tensor in case.example(rows).items()}


def prepare(name: str, folder: Path) -> TuningContext:
    (case, batches, samples), model = CASES[name], folder / "model.onnx"
    module = case.module("eager").eval() if case.module is MeanEmbedding else zoo.build(case)
    zoo.write(module, case.example(2), model, dynamo=case.dynamo)
    np.savez(file := folder / "samples.npz", **arrays(case, samples))
    return builds.prepared(model, batches, inputs={"samples": {"uri": str(file)}}, objective={"io": "device"})


def build(context: TuningContext, label: str, batch: int, autotune: str) -> Build:
    precision, options = CONTENDERS.get(label, (label, {}))
    return builds.first_guess(context, precision, batch, autotune=autotune, **options)


def fastest(name: str, context: TuningContext, batch: int, label: str, built: dict[str, Build]) -> Build:
    """Takes a build for each level of `autotune`."""
    variants = {f"autotune={level}": each for level, each in built.items()}
    variants |= {
        f"{key} without prefetching": replace(each, candidate=each.candidate.without([PREFETCH.name]))
        for key, each in variants.items()
    }
    with ExitStack() as stack:
        engines = {key: stack.enter_context(Builder(context).open(each, Use.RACE)) for key, each in variants.items()}
        times = builds.race(engines, arrays(CASES[name][0], batch))
    print(f"{label} at batch {batch}:", ", ".join(f"{ms:.3f} ms with {key}" for key, ms in times.items()), flush=True)
    return variants[min(times, key=times.get)]


def report(name: str, context: TuningContext, batch: int, built: dict[str, Build]) -> None:
    """The error and the cosine are those of the worst sample that calibration has not seen."""
    check = AccuracyCheck(context.model, Purpose.HOLDOUT)
    with ExitStack() as stack:
        engines = {label: stack.enter_context(Builder(context).open(each, Use.RACE)) for label, each in built.items()}
        times = builds.race(engines, arrays(CASES[name][0], batch))
        for label, engine in engines.items():
            [output] = check.check((engine.run, batch)).outputs
            speed = f"{times[label]:.3f} ms, {times['fp16'] / times[label]:.2f}x fp16"
            accuracy = f"error {output.relative_error:.4f}, cosine {output.cosine:.4f}"
            print(f"{name} at batch {batch} in {label}: {speed}, {accuracy}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["fp8", "fp8-tensor", "int8"])
    parser.add_argument("--autotune", nargs="+", choices=["quick", "descent", "max"], default=["quick", "descent"])
    arguments = parser.parse_args()
    name, labels, levels = arguments.case, ["fp16", *arguments.contenders], arguments.autotune
    with tempfile.TemporaryDirectory() as temporary:
        context, wanted = prepare(name, Path(temporary)), list(itertools.product(labels, CASES[name][1], levels))
        with builds.side_by_side(len(wanted)) as pool:
            built = {each: pool.submit(build, context, *each) for each in wanted}
        for batch in CASES[name][1]:
            own = {label: {level: built[label, batch, level].result() for level in levels} for label in labels}
            report(name, context, batch, {label: fastest(name, context, batch, label, own[label]) for label in labels})


if __name__ == "__main__":
    main()
