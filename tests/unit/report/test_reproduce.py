import shlex

import pytest
from typer.testing import CliRunner

from enginetune.api.spec import DeviceKind
from enginetune.cli.app import build_app
from enginetune.tuning import local
from enginetune.tuning.report.page import JOB_FILE, command, job_file
from tests.builders import candidate, job

CONDITIONS = {
    "inputs": {
        "samples": {"uri": "/data/it's here.npz"},
        "dims": {"$(seq); len": {"min": 1, "opt": 2, "max": 3}, "a=b": 4},
        "values": {"scales": [0.5, 1], "greedy": True},
    },
    "objective": {"goal": "throughput", "io": "device", "maxLatency": "10 ms", "maxMemory": "1Gi"},
    "accuracy": {"maxRelativeError": 1e-5},
    "search": {"seed": 7, "precisions": ["fp16", "int8"]},
}


@pytest.mark.parametrize("beyond_flags", [{}, {"accuracy": {"minCosine": 0.9}, "refit": {}}])
def test_the_command_asks_for_that_trial_under_the_same_conditions(beyond_flags, tmp_path, monkeypatch):
    original = job("/models/a b;$HOME.onnx", **CONDITIONS | beyond_flags)
    monkeypatch.chdir(tmp_path)
    if content := job_file(original):
        (tmp_path / JOB_FILE).write_text(content)
    asked = []
    monkeypatch.setattr(local, "tune", lambda job, **given: asked.append((job.spec, given)) or local.final_status(None))

    line = command(original.spec, DeviceKind.CUDA, 9, candidate("fp16", 8, 2, prefer_nhwc="1"))
    result = CliRunner().invoke(build_app(), shlex.split(line)[1:])

    assert result.exit_code == 0, result.output
    [(spec, given)] = asked
    for field in ("model", "inputs", "objective", "accuracy", "refit"):
        assert getattr(spec, field) == getattr(original.spec, field)
    search = spec.search
    assert (search.precisions, search.batch_sizes, search.concurrency, search.seed) == (["fp16"], [8], [2], 7)
    assert search.options["onnxruntime"] == {"prefer_nhwc": ["1"], "*": ["default"]}
    assert (given["target"], given["output"]) == ("gpu", "trial-9")
