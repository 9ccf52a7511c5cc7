"""Refits the attention weights of the zoo's UNet from GPU memory, and races that engine against one with fixed weights.

    python -m benchmarks.refit_speed

Needs what benchmarks/gpu_speed.py needs.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import zoo
from benchmarks.builds import first_guess, gpu_context, race
from enginetune.backends.context import TuningContext
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.builder import Builder

CASE = zoo.CASES["diffusion-unet"]
ATTENTION_WEIGHTS = "*/attn?/to_*/MatMul"
"""The matrices that a LoRA adapts."""


def prepare(folder: Path) -> TuningContext:
    zoo.export(CASE, model := folder / "model.onnx")
    np.savez(samples := folder / "samples.npz", **{name: tensor.numpy() for name, tensor in CASE.example(8).items()})
    return gpu_context(model, samples, CASE.batch, folder, refit={"weights": [ATTENTION_WEIGHTS]})


def measure(context: TuningContext) -> None:
    builder, candidate = Builder(context), first_guess(context, "fp16")
    with builder.open(builder.build(candidate)) as engine:
        accuracy, figures = builder.refit.prove(
            engine, Purpose.HOLDOUT, lambda check: check.check((engine.run, CASE.batch))
        )
        error = accuracy.outputs[0].relative_error
        print(f"{figures.weights} weights in {figures.time_ms} ms. Error with the new weights: {error:.4f}", flush=True)
        with builder.open(builder.build(candidate, refittable=False)) as fixed:
            timings = race(context, {"refitted": engine, "fixed": fixed})
    latencies = {name: measured.latency_ms.p50 for name, measured in timings.items()}
    print(f"{latencies} ms. Fixed over refitted: {timings['fixed'].speedup_over(timings['refitted'])}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        measure(prepare(Path(temporary)))
