"""Times swaps between LoRA adapters of rank 32, on the 128 attention projections of Stable Diffusion 1.5's UNet.

    python -m benchmarks.lora [cpu]

The model has just those layers, with random weights. A swap touches no others.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

import enginetune

WIDTHS, TEXT, RANK, SWAPS = [320] * 5 + [640] * 5 + [1280] * 6, 768, 32, 100


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(depth, width, bias=False) for depth in (*[width] * 6, TEXT, TEXT))
            for width in WIDTHS
        )

    def forward(self, x):
        results = []
        for block in self.blocks:
            y = x[..., : block[0].in_features]
            for layer in block[:6]:
                y = y + layer(y)
            results.append(y + block[6](x[..., :TEXT]) + block[7](x[..., :TEXT]))
        return {"y": torch.cat(results, -1)}


def tune(folder, target, **settings):
    samples = list(torch.randn(4, 2, 256, max(WIDTHS)))
    model = Projections().eval()
    for number in range(2):
        factors = {}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                factors[f"unet.{name}.lora_A.weight"] = (torch.randn(RANK, layer.in_features) / 50).half()
                factors[f"unet.{name}.lora_B.weight"] = (torch.randn(layer.out_features, RANK) / 50).half()
        safetensors.torch.save_file(factors, folder / f"{number}.safetensors")
    return enginetune.tune(
        model, samples=samples, refit=["blocks.*"], target=target, output=folder, **settings
    ).best.uri


def swap(folder, uri):
    call, times = {"x": torch.randn(1, 256, max(WIDTHS)).numpy()}, []
    with enginetune.load(uri) as engine:
        base = engine.run(call)["y"]
        for number in range(1 + SWAPS):
            start = time.perf_counter()
            engine.load_lora(folder / f"{number % 2}.safetensors")
            times.append(1e3 * (time.perf_counter() - start))
        change = np.linalg.norm(engine.run(call)["y"] - base) / np.linalg.norm(base)
        engine.unload_lora()
        is_exact = np.array_equal(engine.run(call)["y"], base)
        print(f"{engine.record.backend} {engine.record.precision}: the first adapter takes {times[0]:.0f} ms.")
    print(f"A swap takes {statistics.median(times[1:]):.1f} ms, and {max(times[1:]):.1f} at most.")
    print(f"An adapter changes the output by {change:.2f}. After unloading it equals the base's: {is_exact}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        swap(Path(temporary), tune(Path(temporary), sys.argv[1] if sys.argv[1:] else "gpu", time="240s"))
