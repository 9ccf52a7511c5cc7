"""Objects as the API server gives them, so that a test shows only what differs."""

from enginetune.api.base import API_VERSION
from enginetune.api.engine import EngineSpec
from enginetune.api.protocol import Problem, Report
from enginetune.api.status import ModelStatus, Phase, StoreCheck, TargetStatus, TrialCounts
from enginetune_operator.settings import Settings

LONG_AGO = StoreCheck(time="1970-01-01T00:00:00Z")
PREPARED = Report(model=ModelStatus(digest="sha256:" + "ab" * 32, name="tiny", inputs_digest="inputs", stored=LONG_AGO))


def settings(**changes):
    pods = {"prepare": {"image": "tuner-cpu:1"}, "cpu": {"image": "tuner-cpu:1"}, "cuda": {"image": "tuner-gpu:1"}}
    usual = {"storeUri": "s3://default", "storeCredentials": "/keys"}
    return Settings.model_validate(usual | changes | {"pods": pods | changes.get("pods", {})})


def tuning_job(name="tiny", **spec):
    return {
        "apiVersion": API_VERSION,
        "kind": "TuningJob",
        "metadata": {"name": name, "namespace": "team", "uid": "job-uid", "generation": 1},
        "spec": {"model": {"uri": "s3://models/tiny.onnx"}} | spec,
    }


def engine(**changes):
    figures = {"batchSize": 1, "latencyMs": {"p50": 2.0, "p99": 2.5}, "throughput": 500.0}
    fields = figures | {
        "backend": "onnxruntime",
        "precision": "fp16",
        "peakMemoryBytes": 2**20,
        "speedup": {"value": 3.1, "low": 3.0, "high": 3.2},
        "accuracy": {"relativeError": 0.002, "data": "synthetic"},
        "source": {"namespace": "team", "job": "tiny", "target": "gpu"},
        "model": {"name": "tiny", "digest": PREPARED.model.digest},
        "device": {"kind": "cuda", "name": "NVIDIA H100 80GB HBM3", "computeCapability": "9.0"},
        "runtimeVersion": "1.32.0",
        "goal": "latency",
        "io": "host",
        "uri": "s3://default/engines/tiny",
        "digest": "sha256:" + "cd" * 32,
        "interface": "usual",
    }
    return EngineSpec.model_validate(fields | changes)


def tuned(name="tiny-gpu-1", notes=(), **changes):
    status = TargetStatus(name="gpu", phase=Phase.SUCCEEDED, trials=TrialCounts(completed=5), notes=list(notes))
    return Report(target=status, engine_name=name, engine=engine(**changes))


def failure(reason):
    return Report(problem=Problem(reason=reason, message="Something is wrong. Put it right."))
