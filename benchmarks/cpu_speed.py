"""Tunes all-MiniLM-L6-v2 on the CPU, and races the engines against the pick of Microsoft's Olive.

    python -m venv /tmp/olive
    /tmp/olive/bin/pip install olive-ai==0.13.0 torch==2.13.0 onnxruntime==1.32.0 psutil requests tabulate \
        opentelemetry-sdk==1.39.1 'pydantic==2.12.*'
    python -m benchmarks.cpu_speed /tmp/olive/bin/olive
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import enginetune
from enginetune.api.spec import Goal
from enginetune.measure import timing
from enginetune.pipeline.observer import Observer
from tests.builders import job

TOKENS, SECONDS = 128, 60
NAMES = ["input_ids", "attention_mask", "token_type_ids"]


class Stopwatch(Observer):
    """From the first look at the study to publishing, which is what budget.time covers but for the start."""

    first = last = 0.0

    def progress(self, status: object) -> None:
        self.first = self.first or time.monotonic()

    def stage(self, text: str) -> None:
        self.last = time.monotonic()


def run_olive(program: str, model: Path, folder: Path) -> tuple[onnxruntime.InferenceSession, dict]:
    data = {"input_names": NAMES, "input_shapes": [[1, TOKENS]] * 3, "input_types": ["int64"] * 3}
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
        "search_strategy": {"execution_order": "joint", "sampler": "sequential", "max_time": SECONDS},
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
    return onnxruntime.InferenceSession(model, options), chosen


def tune(model: Path, output: Path, error: float) -> enginetune.Engine:
    fields = {"inputs": {"dims": {"sequence_length": TOKENS}}, "accuracy": {"maxRelativeError": error}}
    watch = Stopwatch()
    tuning = job(model, budget={"time": f"{SECONDS}s"}, **fields)
    target = enginetune.tune(tuning, output=output, target="cpu", observer=watch).targets[0]
    best = target.best
    print(f"enginetune at {error}: {best.precision} {best.options}, {best.kept_node_count} nodes kept, ", end="")
    print(f"error {best.accuracy.relative_error:.2g}; {target.trials.total} trials in {watch.last - watch.first:.0f} s")
    return enginetune.load(best.uri)


def main(program: str) -> None:
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        model = Path(shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder))
        started = time.monotonic()
        olive, chosen = run_olive(program, model, folder)
        seconds = time.monotonic() - started
        print(f"Olive took {seconds:.0f} s and chose {chosen}")
        exact, loose = (stack.enter_context(tune(model, folder / str(e), e)) for e in (0.01, 0.05))

        ones = np.ones((1, TOKENS), np.int64)
        inputs = dict(
            zip(NAMES, [np.random.default_rng(0).integers(0, 30000, ones.shape), ones, 0 * ones], strict=True)
        )
        defaults = onnxruntime.InferenceSession(model)
        calls = {
            "defaults": lambda: defaults.run(None, inputs),
            "Olive": lambda: olive.run(None, inputs),
            "enginetune at 0.01": lambda: exact.run(inputs),
            "enginetune at 0.05": lambda: loose.run(inputs),
        }
        workloads = {name: timing.Workload(lambda call=call: nullcontext([call]), 1) for name, call in calls.items()}
        timings = timing.race(workloads, Goal.LATENCY, seconds=60)
    for name, measured in timings.items():
        gains = [measured.speedup_over(timings[rival]) for rival in ("defaults", "Olive")]
        text = [f"{gain.value:.2f}x ({gain.low:.2f} to {gain.high:.2f})" for gain in gains]
        print(f"{name:20} {measured.latency_ms.p50:6.2f} ms  over defaults {text[0]}, over Olive {text[1]}")


if __name__ == "__main__":
    main(sys.argv[1])
