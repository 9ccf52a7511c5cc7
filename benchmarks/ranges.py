"""Tunes a model for a range of heights and widths, and races it at several sizes against a rival compiled for each.

    python -m benchmarks.ranges restorer
    python -m benchmarks.ranges detector

The first size is the job's usual one. The others are drawn with a seed.
"""

import argparse
import json
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._inductor.async_compile import shutdown_compile_workers

from benchmarks import gpu_speed, rivals, zoo
from enginetune.api.spec import DeviceKind
from enginetune.device.turns import turn_at


@dataclass(frozen=True)
class Range:
    low: int
    usual: int
    high: int
    multiple: int
    batch: int

    def sizes(self, seed: int) -> list[tuple[int, int]]:
        chance, choices = random.Random(seed), range(self.low, self.high + 1, self.multiple)
        return [(self.usual, self.usual), *((chance.choice(choices), chance.choice(choices)) for _ in range(3))]


RANGES = {"restorer": Range(64, 1024, 1920, 8, 1), "detector": Range(160, 640, 1280, 32, 4)}


def export(name: str, path: Path) -> None:
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, "output": {0: "batch"}}
    names = {"input_names": ["images"], "output_names": ["output"], "dynamic_axes": axes}
    path.parent.mkdir(parents=True, exist_ok=True)
    module = zoo.build(gpu_speed.CASES[name])
    torch.onnx.export(module, (torch.randn(1, 3, 64, 64),), path, dynamo=False, opset_version=17, **names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=RANGES)
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/ranges"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    name, span = arguments.case, RANGES[arguments.case]
    flags = [f"--dim={axis}={span.low}:{span.usual}:{span.high}" for axis in ("height", "width")]
    calls = {size: {"images": torch.randn(span.batch, 3, *size)} for size in span.sizes(arguments.seed)}
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(1) as pool:
        export(name, model := Path(temporary, name, "model.onnx"))
        flags += [f"--trials={arguments.trials}", *gpu_speed.full_batches(span.batch)]
        tuned = pool.submit(gpu_speed.tune, name, model, arguments.output, gpu_speed.SECONDS, *flags)
        case = gpu_speed.CASES[name]
        others = {size: rivals.torch_compile(case, inputs, channels_last=True) for size, inputs in calls.items()}
        result = tuned.result()
        print(name, result["best"]["backend"], result["best"]["precision"], result["best"]["options"])
        for size, inputs in calls.items():
            with turn_at(DeviceKind.CUDA):
                race = gpu_speed.race(
                    result["best"]["uri"], {"images": inputs["images"].numpy()}, {"rival": others[size]}
                )
            ours, theirs = race["raceMs"].values()
            result[f"{size[0]} x {size[1]}"] = race
            print(f"  {size[0]:4} x {size[1]:4}: {ours:.3f} ms against {theirs:.3f}, {theirs / ours:.2f}x", flush=True)
    (arguments.output / f"{name}.json").write_text(json.dumps(result, indent=1))
    shutdown_compile_workers()


if __name__ == "__main__":
    main()
