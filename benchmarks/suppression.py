"""What a NonMaxSuppression inside a detector costs, beyond the detector without it and that node alone.

    python -m benchmarks.suppression

All three are tuned, and raced in one process with their tensors on the GPU.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

import enginetune
from benchmarks import families, gpu_speed, zoo
from enginetune.api.spec import DeviceKind, Goal
from enginetune.device.turns import turn_at
from enginetune.tuning.measure import timing

SIZE, KEPT = 640, 100
LIMITS = {"most": np.array([KEPT]), "overlap": np.array([0.5], np.float32), "least": np.array([0.5], np.float32)}


class Boxes(nn.Module):
    """The detector, with a box and the best class's score for each place."""

    def __init__(self) -> None:
        super().__init__()
        self.detector = zoo.build(families.CASES["detector"])
        self.register_buffer("corners", SIZE * torch.rand(1, 8400, 2))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        found = self.detector(images)
        extents = 64 * found[:, :4].transpose(1, 2)
        boxes = torch.cat([self.corners - extents[..., :2], self.corners + extents[..., 2:]], 2)
        return boxes, found[:, 4:].amax(1, keepdim=True)


def write_models(folder: Path) -> dict[str, Path]:
    paths = {name: folder / name / "model.onnx" for name in ("without", "alone", "with")}
    for path in paths.values():
        path.parent.mkdir(parents=True)
    names = {"input_names": ["images"], "output_names": ["boxes", "scores"]}
    torch.onnx.export(
        Boxes(), (torch.randn(1, 3, SIZE, SIZE),), paths["without"], dynamo=False, opset_version=17, **names
    )
    model = onnx.load(paths["without"])
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", *LIMITS], ["kept"], name="suppression")
    limits = [numpy_helper.from_array(value, name) for name, value in LIMITS.items()]
    kept = helper.make_tensor_value_info("kept", TensorProto.INT64, ["count", 3])
    alone = helper.make_graph([node], "alone", model.graph.output, [kept], limits)
    onnx.save(helper.make_model(alone, opset_imports=model.opset_import, ir_version=model.ir_version), paths["alone"])
    model.graph.node.append(node)
    model.graph.initializer.extend(limits)
    model.graph.output.append(kept)
    onnx.save(model, paths["with"])
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/suppression"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        paths, images = write_models(Path(temporary)), np.random.default_rng(0).normal(size=(1, 3, SIZE, SIZE))
        # With random weights all scores are nearly equal, so that no two runs in 16 bits keep the same boxes.
        flags = {
            "without": ["--trials=6"],
            "alone": ["--trials=2"],
            "with": ["--trials=6", "--output-limit=kept.check=false"],
        }
        jobs = {
            n: pool.submit(gpu_speed.tune, n, path, arguments.output, gpu_speed.SECONDS, *flags[n])
            for n, path in paths.items()
        }
        engines = {
            name: stack.enter_context(enginetune.load(job.result()["best"]["uri"])) for name, job in jobs.items()
        }
        inputs = {name: {"images": images} for name in paths} | {"alone": engines["without"].run({"images": images})}
        runs = {name: stack.enter_context(engine.resident(inputs[name])).run for name, engine in engines.items()}
        workloads = {name: timing.Workload(lambda run=run: nullcontext([run]), 1) for name, run in runs.items()}
        with turn_at(DeviceKind.CUDA):
            ms = {name: each.latency_ms.p50 for name, each in timing.race(workloads, Goal.LATENCY, seconds=2).items()}
        for name, engine in engines.items():
            print(f"{name:8} {ms[name]:.3f} ms  {engine.record.backend} {engine.record.precision}")
        print(f"With it, a call takes {ms['with'] / (ms['without'] + ms['alone']):.2f} times the sum of the two.")


if __name__ == "__main__":
    main()
