"""Swaps LoRA adapters of rank 32 in Stable Diffusion 1.5's UNet on a GPU, and races that against fixed weights.

    python -m benchmarks.lora

The weights are random. An adapter changes the 128 projections of attention, as diffusers trains it, or all 192 layers
of the transformers, as kohya does. Needs what benchmarks.eight_bits needs.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from benchmarks import builds, eight_bits
from enginetune.api.spec import Refit
from enginetune.backends.context import TuningContext
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure.builder import Build, Builder
from enginetune.tuning.measure.variants import Use

NAME, BATCH, RANK, SWAPS = "stable-diffusion", 2, 32, 100
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
LAYERS = {"attention": ATTENTION, "transformers": (*ATTENTION, "net.0.proj", "net.2", "proj_in", "proj_out")}


def with_refit(context: TuningContext) -> TuningContext:
    refit = Refit(weights=[f"*.{each}.weight" for each in LAYERS["transformers"]])
    return replace(context, spec=context.spec.replace(refit=refit))


def write_adapter(path: Path, kind: str) -> None:
    """Names the factors as diffusers does."""
    with torch.device("meta"):
        unet, factors = eight_bits.CASES[NAME][0].module("eager").inner, {}
    for name, layer in unet.named_modules(prefix="unet"):
        if name.endswith(LAYERS[kind]):
            outputs, inputs, *pixel = layer.weight.shape
            factors[f"{name}.lora_A.weight"] = (torch.randn(RANK, inputs, *pixel) / 20).half()
            factors[f"{name}.lora_B.weight"] = (torch.randn(outputs, RANK, *pixel) / 20).half()
    safetensors.torch.save_file(factors, path)


def swap(engine: Engine, folder: Path, kind: str) -> None:
    for file in (files := [folder / f"{kind}-{number}.safetensors" for number in range(2)]):
        write_adapter(file, kind)
    times = []
    for number in range(1 + SWAPS):
        start = time.perf_counter()
        engine.load_lora(files[number % 2])
        times.append(1e3 * (time.perf_counter() - start))
    first, *swaps = times
    print(f"Adapters of {files[0].stat().st_size / 1e6:.0f} MB for {kind}:", end=" ")
    print(f"a swap takes {statistics.median(swaps):.1f} ms, and {max(swaps):.1f} at most. The first took {first:.0f}.")


def report(context: TuningContext, fixed: Build, refittable: Build) -> None:
    builder, call = Builder(context), eight_bits.arrays(eight_bits.CASES[NAME][0], BATCH)
    refittable.copy_to(folder := context.folder / "engine")
    with builder.open(Build(folder, refittable.candidate), Use.RACE) as engine, builder.open(fixed, Use.RACE) as rival:
        base = engine.run(call)["output"]
        for kind in LAYERS:
            swap(engine, context.folder, kind)
        change = np.linalg.norm(engine.run(call)["output"] - base) / np.linalg.norm(base)
        ms = builds.race({"adapted": engine, "fixed": rival}, call)
        engine.unload_lora()
        is_exact = np.array_equal(engine.run(call)["output"], base)
    print(f"A call takes {ms['adapted']:.3f} ms with an adapter, and {ms['fixed']:.3f} with fixed weights.")
    print(f"An adapter changes the output by {change:.2f}. After unloading it equals the base's: {is_exact}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        context = eight_bits.prepare(NAME, Path(temporary))
        with builds.side_by_side(2) as pool:
            built = [pool.submit(builds.first_guess, each, "fp16", BATCH) for each in (context, with_refit(context))]
        report(context, *(each.result() for each in built))


if __name__ == "__main__":
    main()
