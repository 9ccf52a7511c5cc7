"""The Python API, as a newcomer calls it."""

import subprocess
import sys

import pytest

import enginetune
from enginetune.api.errors import InvalidEngineError, InvalidSpecError
from enginetune.backends.inductor.backend import Inductor
from enginetune.backends.onnxruntime.backend import OnnxRuntime
from tests.builders import quick_job
from tests.engines import FORMAT_1, assert_original_outputs, write_engine
from tests.models import write_model

pytestmark = pytest.mark.usefixtures("store")


def test_a_bare_model_is_tuned_with_keywords_and_shows_its_progress(tmp_path, capsys):
    status = enginetune.tune(write_model("control_cnn", tmp_path), trials=2, goal="throughput", batch_sizes=4)

    with enginetune.load(status.best.uri) as engine:
        assert (engine.record.goal, engine.batch_size, status.targets[0].trials.total) == ("throughput", 4, 2)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("completed")) == ("", 2)
    assert [entry.name for entry in enginetune.Catalog().list("control_cnn")] == [status.best.engine]


def test_a_job_needs_no_metadata_and_can_be_quiet(tmp_path, capsys):
    spec = {"model": {"uri": str(write_model("control_cnn", tmp_path))}, "budget": {"trials": 5}}
    status = enginetune.tune({"spec": spec}, trials=1, progress=False)
    assert (status.best.engine[:12], status.targets[0].trials.total, capsys.readouterr().err) == ("control-cnn-", 1, "")


def test_validate_describes_the_model(tmp_path):
    found = enginetune.validate(write_model("token_ids", tmp_path), dims={"seq": (2, 16, 64)})
    assert found.signature.dims["seq"].max == 64
    assert "input_ids: int64[batch, seq]" in str(found)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, r"set dims\['seq'\] to one number or to a range, as in dims=\{'seq': \{'min': 16, .*Or give samples=\.$"),
        ({"trails": 3}, "no keyword trails; did you mean trials"),
        ({"max_latency": 10}, "^max_latency=: '10' is not a duration"),
        ({"dims": 16}, "^dims: needs a dict"),
        ({"backends": "openvion"}, "^backends=: no back end is named openvion; did you mean openvino"),
    ],
)
def test_errors_name_keywords(tmp_path, keywords, message):
    with pytest.raises(InvalidSpecError, match=message):
        enginetune.tune(write_model("token_ids", tmp_path), **keywords)


def test_the_catalog_lists_loads_promotes_compares_and_prunes(history, tmp_path):
    catalog = enginetune.Catalog("enginetune-output")
    assert [entry.name for entry in catalog.list(current=True)] == [catalog.resolve("token_ids").name] == ["second"]
    with catalog.load("token_ids") as engine:
        assert_original_outputs(engine)

    slower = enginetune.compare("second", "slow", catalog=catalog, recorded=True)
    assert slower.regressed
    assert str(slower).startswith("Regressed: 0.33x the speed of second")

    assert (
        catalog.promote("token_ids", rollback=True).name
        == catalog.pull("token_ids", tmp_path / "served").record.name
        == "first"
    )
    assert {removal.name for removal in catalog.prune()[0]} == {"second", "slow"}


def test_a_missing_folder_is_called_that():
    with pytest.raises(InvalidEngineError, match="There is no folder missing"):
        enginetune.load("missing")


def test_loading_an_engine_imports_only_what_runs_it(tmp_path):
    script = """
import json, sys, enginetune
enginetune.load(sys.argv[1]).run(json.load(open(sys.argv[2]))["inputs"])
print(*sys.modules)
"""
    command = [sys.executable, "-c", script, write_engine(tmp_path / "engine"), FORMAT_1 / "call.json"]
    modules = subprocess.check_output(command, text=True).split()
    unwanted = ("sympy", "optuna", "onnx", "onnx_ir", "openvino", "tensorrt", "torch", "typer")
    unwanted += tuple(f"enginetune.{name}" for name in ("tuning", "graph.ir", "graph.passes"))

    assert [name for name in modules if name.startswith(tuple(f"{top}." for top in unwanted)) or name in unwanted] == []
    assert [name for name in modules if name.startswith("enginetune.backends.") and name.endswith(".backend")] == [
        "enginetune.backends.onnxruntime.backend"
    ]


def test_an_engine_that_cannot_run_on_this_cpu_is_not_reused(tmp_path, monkeypatch):
    job = quick_job(write_model("control_cnn", tmp_path), trials=1, search={"backends": ["onnxruntime"]})
    monkeypatch.setattr(OnnxRuntime, "cpu_flags", lambda *_: ["a flag of another CPU"])
    first = enginetune.tune(job, output=tmp_path / "out", progress=False).best
    monkeypatch.undo()
    monkeypatch.setattr(OnnxRuntime, "why_not_on", lambda _, *both: Inductor().why_not_on(*both))
    second = enginetune.tune(job, output=tmp_path / "out", progress=False)
    assert (second.best.engine != first.engine, second.targets[0].held) == (True, None)
