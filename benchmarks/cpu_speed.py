"""Tunes a text, an image and a speech model on the CPU, and races each engine against its rivals.

The rivals are the defaults of ONNX Runtime and of OpenVINO, and the pick of Microsoft's Olive. The image model is
exported here, which needs torch and transformers. Olive has an environment of its own:

    python -m venv /tmp/olive
    /tmp/olive/bin/pip install olive-ai==0.13.0 torch==2.13.0 onnxruntime==1.32.0 psutil requests tabulate \
        opentelemetry-sdk==1.39.1 'pydantic==2.12.*'
    python -m benchmarks.cpu_speed /tmp/olive/bin/olive
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import enginetune
from enginetune.api.spec import Goal
from enginetune.backends.openvino.library import core
from enginetune.tuning.measure import timing

RIVALS = ("ONNX Runtime", "OpenVINO", "OpenVINO in fp32", "Olive")
_RANDOM = np.random.default_rng(0)
_ONES = np.ones((1, 128), np.int64)


@dataclass(frozen=True)
class Case:
    write: Callable[[Path], object]
    dims: dict[str, int]
    inputs: dict[str, np.ndarray]


def from_hub(repository: str, file: str) -> Callable[[Path], object]:
    return lambda path: shutil.copy(hf_hub_download(repository, file), path)


def export_resnet(path: Path) -> None:
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    names = {"input_names": ["pixels"], "output_names": ["logits"], "dynamic_axes": {"pixels": {0: "batch"}}}
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, opset_version=17, **names)


CASES = {
    "all-MiniLM-L6-v2": Case(
        from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        {"sequence_length": 128},
        {"input_ids": _RANDOM.integers(0, 30000, _ONES.shape), "attention_mask": _ONES, "token_type_ids": 0 * _ONES},
    ),
    "resnet-50": Case(export_resnet, {}, {"pixels": _RANDOM.normal(size=(1, 3, 224, 224)).astype(np.float32)}),
    "whisper-tiny-encoder": Case(
        from_hub("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
        {"feature_size": 80, "encoder_sequence_length": 3000},
        {"input_features": _RANDOM.normal(size=(1, 80, 3000)).astype(np.float32)},
    ),
}


def run_olive(program: str, model: Path, inputs: dict, seconds: int, folder: Path) -> onnxruntime.InferenceSession:
    data = {
        "input_names": list(inputs),
        "input_shapes": [array.shape for array in inputs.values()],
        "input_types": [array.dtype.name for array in inputs.values()],
    }
    tuning = {
        "type": "OrtSessionParamsTuning",
        "data_config": "data",
        "providers_list": "CPUExecutionProvider",
        "io_bind": False,
        "execution_mode_list": [0, 1],
        "opt_level_list": [99, 2, 1],
        "intra_thread_num_list": [os.cpu_count(), 1],
    }
    latency = {
        "name": "latency",
        "type": "latency",
        "sub_types": [{"name": "avg", "priority": 1}],
        "data_config": "data",
    }
    config = {
        "input_model": {"type": "ONNXModel", "model_path": str(model)},
        "data_configs": [{"name": "data", "type": "DummyDataContainer", "load_dataset_config": data}],
        "passes": {"tune": tuning},
        "evaluator": {"metrics": [latency]},
        "search_strategy": {"execution_order": "joint", "sampler": "sequential", "max_time": seconds},
        "output_dir": str(folder / "olive"),
    }
    (folder / "olive.json").write_text(json.dumps(config))
    command = [program, "run", "--config", "olive.json", "--disable_telemetry"]
    subprocess.run(command, cwd=folder, env=os.environ | {"CI": "1"}, check=True, stdout=subprocess.DEVNULL)
    settings = json.loads((folder / "olive/model_config.json").read_text())["config"]["inference_settings"] or {}
    chosen = {name: value for name, value in (settings.get("session_options") or {}).items() if value is not None}
    options = onnxruntime.SessionOptions()
    options.execution_mode = onnxruntime.ExecutionMode(chosen.get("execution_mode", 0))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(chosen.get("graph_optimization_level", 99))
    options.intra_op_num_threads = chosen.get("intra_op_num_threads", 0)
    options.inter_op_num_threads = chosen.get("inter_op_num_threads", 0)
    print(f"  Olive chose {chosen}")
    return onnxruntime.InferenceSession(model, options)


def run_case(case: Case, model: Path, arguments: argparse.Namespace) -> dict[str, float]:
    """Returns our speed over each rival's, and our median milliseconds."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, inputs = Path(temporary), case.inputs
        olive = run_olive(arguments.olive, model, inputs, arguments.seconds, folder)
        limits = {"time": f"{arguments.seconds}s", "max_relative_error": arguments.max_relative_error}
        best = enginetune.tune(model, output=folder / "out", target="cpu", dims=case.dims, **limits).best
        print(
            f"  enginetune chose {best.backend} {best.precision} {best.options}",
            f"error {best.accuracy.relative_error:.2g}",
        )

        defaults = onnxruntime.InferenceSession(model)
        request = core().compile_model(model, "CPU").create_infer_request()
        exact = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
        # Where the CPU has bf16, OpenVINO computes in it unless told otherwise.
        expected, usual = defaults.run(None, inputs)[0], request.infer(inputs)[0]
        error = np.linalg.norm(usual - expected) / np.linalg.norm(expected)
        print(f"  OpenVINO's defaults have an error of {error:.2g}")
        with enginetune.load(best.uri) as engine:
            calls = {
                "enginetune": lambda: engine.run(inputs),
                "ONNX Runtime": lambda: defaults.run(None, inputs),
                "OpenVINO": lambda: request.infer(inputs),
                "OpenVINO in fp32": lambda: exact.infer(inputs),
                "Olive": lambda: olive.run(None, inputs),
            }
            workloads = {
                name: timing.Workload(lambda call=call: nullcontext([call]), 1) for name, call in calls.items()
            }
            timings = timing.race(workloads, Goal.LATENCY, seconds=30, spare=30)
    gains = {rival: timings["enginetune"].speedup_over(timings[rival]) for rival in RIVALS}
    for rival, gain in gains.items():
        print(
            f"  over {rival:16} {timings[rival].latency_ms.p50:7.2f} ms",
            f"{gain.value:.2f}x ({gain.low:.2f} to {gain.high:.2f})",
            flush=True,
        )
    return {"ms": timings["enginetune"].latency_ms.p50} | {rival: gain.value for rival, gain in gains.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("olive", help="the path of Olive's command")
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="MODEL")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=90, help="the budget of each tuner")
    parser.add_argument("--max-relative-error", type=float, default=0.01)
    arguments = parser.parse_args()

    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases:
            CASES[name].write(model := Path(folder, f"{name}.onnx"))
            for run in range(arguments.runs):
                print(f"{name}, run {run + 1}", flush=True)
                results[name].append(run_case(CASES[name], model, arguments))
    for name, runs in results.items():
        figures = {key: [run[key] for run in runs] for key in runs[0]}
        print(
            name,
            *(f"{key} {statistics.median(v):.2f} ({min(v):.2f} to {max(v):.2f})" for key, v in figures.items()),
            sep="; ",
        )


if __name__ == "__main__":
    main()
