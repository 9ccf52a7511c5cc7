"""What copies cost: one engine of the zoo on resident tensors, on PyTorch's GPU tensors, and on host arrays.

    python -m benchmarks.copies [bert-base] [--io host]

The engine is what a search with that objective would try first with Inductor in fp16. Needs what
benchmarks/gpu_speed.py needs.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import zoo
from benchmarks.builds import first_guess, gpu_context
from benchmarks.traffic import in_turns
from enginetune.device.turns import turn_at
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.variants import Use


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="bert-base", choices=zoo.CASES)
    parser.add_argument("--io", default="host", choices=["host", "device"])
    arguments = parser.parse_args()
    case = zoo.CASES[arguments.model]
    arrays = {name: tensor.numpy() for name, tensor in case.example(case.batch).items()}
    tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        zoo.export(case, model := folder / "model.onnx")
        np.savez(samples := folder / "samples.npz", **{name: each.numpy() for name, each in case.example(8).items()})
        context = gpu_context(model, samples, case.batch, folder, objective={"io": arguments.io})
        builder = Builder(context)
        built = builder.build(first_guess(context, "fp16").replace(concurrency=2))  # The resident batch takes a lane.
        with builder.open(built, Use.SERVICE) as engine, engine.resident(arrays) as batch:
            runs = {
                "resident": lambda _: batch.run(),
                "GPU tensors": lambda _: engine.run(tensors)["output"],
                "GPU tensors, and wrapping the output": lambda _: torch.from_dlpack(engine.run(tensors)["output"]),
                "host arrays": lambda _: engine.run(arrays),
            }
            np.testing.assert_allclose(runs["GPU tensors"](None), engine.run(arrays)["output"], atol=1e-3)
            with turn_at(engine.device):
                medians = np.median(in_turns(runs.values(), [None] * 500, 50), axis=1)
    for name, median in zip(runs, medians, strict=True):
        print(f"{name}: {median:.3g} ms, {median / medians[0]:.2f} of resident")


if __name__ == "__main__":
    main()
