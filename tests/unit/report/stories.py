"""Runs to report on, with a part for every section of the page."""

import html
import re

from enginetune.api.engine import StoredEngine
from enginetune.api.figures import DeviceInfo
from enginetune.api.protocol import Problem
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.search.trial import Attempt, judge
from tests.builders import candidate, evaluation, job

GPU = DeviceInfo(kind="cuda", name="NVIDIA L4", compute_capability="8.9")
CREATED = "2026-03-01T12:00:00Z"


def trials(spec, name="node"):
    attempts = [
        (candidate("tf32"), Attempt(evaluation=evaluation(8, precision="tf32"))),
        (candidate("fp16"), Attempt(evaluation=evaluation(3, precision="fp16", error=0.002))),
        (candidate("int8"), Attempt(evaluation=evaluation(1, precision="int8", error=0.3))),
        (candidate("bf16", sdpa_kernel=name), Attempt(error=f"{name} has no kernel", log=f"at {name}")),
        (
            candidate("fp16", enable_cuda_graph="1").replace(keep=(name,)),
            Attempt(evaluation=evaluation(2, precision="fp16")),
        ),
        (candidate("fp16", 32), Attempt(evaluation=evaluation(20, rows=32, precision="fp16"))),
    ]
    return [
        judge(n, 0, tried, attempt.replace(clock=5.0 * (n + 1)), spec) for n, (tried, attempt) in enumerate(attempts)
    ]


def engine(name="node", **changes):
    def ms(p50):
        return {"p50": p50, "p99": 1.1 * p50}

    def gain(value, spread):
        return {"gain": value, "interval": {"value": value, "low": value - spread, "high": value + spread}}

    tensor = {"name": name, "dtype": "float32", "shape": ["batch", name]}
    record = {
        "name": "test-gpu-1234",
        "created": CREATED,
        "source": {"namespace": "default", "job": "test", "target": "gpu"},
        "model": {"name": name, "digest": f"sha256:{'ab' * 32}"},
        "device": GPU,
        "backend": "onnxruntime",
        "runtime_version": "1.32.0",
        "goal": "latency",
        "io": "host",
        "precision": "fp16",
        "batch_size": 1,
        "options": {"enable_cuda_graph": "1"},
        "kept_nodes": [name],
        "shapes": {name: {"min": 1, "opt": 2, "max": 3}},
        "latency_ms": ms(2),
        "throughput": 500,
        "host_latency_ms": ms(2),
        "device_latency_ms": ms(1.6),
        "shape_latency_ms": {"min": ms(1), "opt": ms(2), "max": ms(3)},
        "peak_memory_bytes": 2**30,
        "speedup": {"value": 4, "low": 3.9, "high": 4.1},
        "baseline": {"batch_size": 1, "latency_ms": ms(8), "throughput": 125},
        "accuracy": {"relative_error": 0.002, "data": "samples"},
        "refit": {"weights": 12, "time_ms": 30},
        "signature": {"inputs": [tensor], "outputs": [tensor]},
        "output_accuracy": [{"name": name, "relative_error": 0.002, "cosine": 0.99999, "top1_agreement": 0.9999}],
        "contributions": [
            {"setting": "prefer_nhwc", "value": "1", "source": "race", **gain(1.01, 0.02)},
            {"setting": "precision", "value": "fp16", "source": "race", **gain(2.6, 0.1)},
            {"setting": "enable_cuda_graph", "value": "1", "source": "trials", "gain": 1.5},
            {"setting": "pin_dimensions", "value": "1", "source": "race", "needed": f"{name} is on the CPU"},
            {"setting": "sdpa_kernel", "value": name},
        ],
        "layers": [{"name": name, "operator": name, "ms": 0.5}, {"name": "head", "operator": "Gemm", "ms": 0.1}],
        "notes": [f"CUDA graphs skipped: node {name} is control flow"],
        "files": {"model.onnx": "sha256:0"},
    }
    return StoredEngine.model_validate(record | changes)


def published(name="node", uri="model.onnx", spec=None, **changes):
    """`name` stands wherever a model can put text of its own."""
    tuning = job(uri, **(spec or {"objective": {"maxLatency": "10ms"}}))
    return ReportData(
        tuning, CREATED, "gpu", GPU, trials(tuning.spec, name), engine(name, **changes), "s3://bucket/engine"
    )


def failed(name="node"):
    tuning = job("model.onnx", objective={"maxLatency": "1us"})
    problem = Problem(reason="LimitsNotMet", message=f"None met the limits, not even with {name} kept.")
    return ReportData(tuning, CREATED, "gpu", GPU, trials(tuning.spec, name), problem=problem)


def text_of(page, section):
    content = re.search(rf'<(section|header|pre) id="{section}".*?</\1>', page, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", content)).split())
