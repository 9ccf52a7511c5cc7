"""Engines that were tuned with options which no longer exist keep working, and new jobs cannot name those."""

import json

import pytest

import enginetune
from enginetune.api.engine import Contribution
from enginetune.runtime.stored import fetch
from enginetune.tuning.report.verdict import effects
from tests import engines
from tests.backend_contract import images
from tests.builders import assert_close, original, quick_job
from tests.engines import DELETED_OPTIONS, assert_original_outputs, write_engine
from tests.models import write_model
from tests.refit_contract import new_weights, with_weights

OPTIONS = dict.fromkeys(DELETED_OPTIONS, "1")


@pytest.fixture
def folder(tmp_path):
    gains = [Contribution(setting=name, value="1", source="trials", gain=1.2) for name in OPTIONS]
    return write_engine(tmp_path / "old", options=OPTIONS, contributions=gains)


@pytest.fixture
def tuned(tmp_path):
    """A refittable engine in a store, whose record has the options."""
    model = write_model("control_cnn", tmp_path)
    status = enginetune.tune(quick_job(model, trials=1, refit={"weights": ["y_*"]}), output=tmp_path / "store")
    stored = fetch(status.targets[0].best.uri)
    record = stored.record.replace(options=stored.record.options | OPTIONS)
    (stored.folder / "engine.json").write_text(record.to_json())
    return model, stored.folder


def test_the_engine_loads_and_gives_the_original_outputs(folder):
    with enginetune.load(folder) as engine:
        assert_original_outputs(engine)
        assert [effect.contribution.setting for effect in effects(engine.record)] == list(OPTIONS)


def test_the_commands_show_compare_and_export_it(folder, tmp_path):
    assert "fuse_relu" in engines.enginetune("catalog", "show", folder).out
    compared = engines.enginetune("compare", folder, write_engine(tmp_path / "new", "second"), "--time", "0.1s")
    assert all(name in compared.out for name in OPTIONS), compared.err
    for backend in ([], ["--backend", "python"]):
        exported = engines.enginetune("export", "triton", folder, tmp_path / f"models{len(backend)}", *backend)
        assert exported.status == 0, exported.err
        assert not any(name in exported.out + exported.err for name in OPTIONS)


def test_the_command_saves_its_report(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert engines.enginetune("report", folder).status == 0
    assert [path.read_bytes() for path in tmp_path.glob("*.html")] == [(folder / "report.html").read_bytes()]


def test_a_refittable_one_takes_new_weights(tuned, tmp_path):
    (model, folder), weights = tuned, new_weights(0, "y_w", "y_b")
    with enginetune.load(folder) as engine:
        engine.refit(weights)
        assert_close(engine.run(images(3)), original(with_weights(model, weights, tmp_path / "new.onnx"), images(3)))


@pytest.mark.parametrize("name", DELETED_OPTIONS)
def test_a_job_file_or_a_flag_that_names_one_is_refused(tmp_path, name):
    model = write_model("control_cnn", tmp_path)
    job = quick_job(model, search={"options": {"onnxruntime": {name: [1]}}})
    (file := tmp_path / "job.yaml").write_text(json.dumps(job.to_wire()))
    for arguments in ([file], [model, "--option", f"onnxruntime.{name}=1"]):
        answer = engines.enginetune("tune", *arguments, "--output", tmp_path / "store")
        assert answer.status == 2
        assert f"{name}: no such option" in " ".join(answer.err.split())
