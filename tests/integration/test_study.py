"""Studies as Optuna and its dashboard see them, and what a finished search advises."""

import copy
import json
import shutil

import httpx
import numpy as np
import onnx
import optuna
import pytest
from onnx import helper, numpy_helper
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna_dashboard import wsgi
from typer.testing import CliRunner

import enginetune
from enginetune.api.errors import BadInputError, EngineNotFoundError, InvalidEngineError, LimitsNotMetError
from enginetune.cli.app import build_app
from enginetune.cli.python.progress import verdict
from enginetune.model.prepare import prepare_model
from enginetune.store.journal import ObjectJournal
from enginetune.store.objects import Store
from enginetune.tuning.measure.floor import count_operations
from enginetune.tuning.search.caches import leave_hint
from enginetune.tuning.search.trial import Observer
from tests import engines
from tests.builders import candidate, quick_job, spec, timing, tuning_context
from tests.damage import DAMAGES
from tests.engines import FORMAT_1
from tests.models import write_model

SEARCH = {"backends": ["onnxruntime"], "precisions": ["fp32", "int8"]}


def export(job, store, file, *flags):
    result = CliRunner().invoke(build_app(), ["study", "export", job, str(file), "--store", str(store), *flags])
    if result.exception:
        raise result.exception
    storage = JournalStorage(JournalFileBackend(str(file)))
    return [optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)]


def write_wide_model(path):
    """A 3x3 convolution of 8 channels on 16 by 16 pixels, and a MatMul of its 2,048 values to 512."""
    generator = np.random.default_rng(0)
    weights = {"kernel": (8, 3, 3, 3), "matrix": (2048, 512)}
    nodes = [
        helper.make_node("Conv", ["x", "kernel"], ["image"], pads=[1] * 4),
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("MatMul", ["flat", "matrix"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "wide",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, 16, 16])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 512])],
        [numpy_helper.from_array(generator.standard_normal(s, np.float32), name) for name, s in weights.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    job = quick_job(write_wide_model(folder / "wide.onnx"), 4, search=SEARCH, accuracy={"maxRelativeError": 1e-4})
    return folder / "store", enginetune.tune(job, output=folder / "store").targets[0]


def test_an_exported_study_has_params_values_and_constraints(tuned, tmp_path):
    store, target = tuned
    (study,) = export("test", store, tmp_path / "study.log")
    assert (study.study_name, len(study.trials)) == (target.best.engine, target.trials.total)
    inexact = [trial for trial in study.trials if trial.constraints["accuracy"] > 0]
    assert len(inexact) == target.trials.rejected > 0
    assert {trial.params["precision"] for trial in inexact} == {"int8"}
    assert study.best_trial.user_attrs["outcome"] == "completed"


def test_the_dashboard_serves_an_exported_study(tuned, tmp_path):
    export("test", tuned[0], tmp_path / "study.log")
    app = wsgi(JournalStorage(JournalFileBackend(str(tmp_path / "study.log"))))
    with httpx.Client(transport=httpx.WSGITransport(app), base_url="http://127.0.0.1") as client:
        detail = client.get("/api/studies/0").raise_for_status().json()
    assert len(detail["trials"]) == tuned[1].trials.total
    assert "precision" in {axis["name"] for axis in detail["union_search_space"]}


def test_the_stored_study_is_itself_an_optuna_study(tuned):
    (first,) = tuned[0].glob("jobs/*/*/*/studies/*/00000000.json")
    journal = ObjectJournal(Store(str(first.parent.parent)), first.parent.name)
    best = optuna.load_study(study_name="search", storage=JournalStorage(journal)).best_trial
    assert best.params["backend"] == "onnxruntime"
    assert best.constraints["accuracy"] <= 0


def test_a_job_that_found_no_engine_can_be_exported(tmp_path):
    job = quick_job(write_model("control_cnn", tmp_path), 2, search=SEARCH, objective={"maxLatency": "0.001ms"})
    with pytest.raises(LimitsNotMetError):
        enginetune.tune(job, output=tmp_path / "store")
    (study,) = export("test", tmp_path / "store", tmp_path / "study.log")
    assert [trial.constraints["objective.maxLatency"] > 0 for trial in study.trials] == [True, True]


def test_a_study_of_format_1_can_be_exported(tmp_path):
    shutil.copytree(FORMAT_1 / "study", tmp_path / "store/jobs/default/old/local/studies/cpu-0123456789abcdef")
    (study,) = export("old", tmp_path / "store", tmp_path / "study.log")
    assert [trial.params["precision"] for trial in study.trials] == ["fp32", "int8", "int8"]


@pytest.mark.parametrize(("folder", "job"), [("store", "tiny"), ("0.2.0/store", "spam"), ("0.2.0/store", "churn")])
def test_the_studies_in_a_released_store_can_be_exported(tmp_path, folder, job):
    (study,) = export(job, shutil.copytree(FORMAT_1 / folder, tmp_path / "store"), tmp_path / "study.log")
    assert [trial.user_attrs["p50 ms"] > 0 for trial in study.trials] == [True, True]


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_trials_of_an_engine_are_not_exported(tmp_path, damage):
    store = Store(str(shutil.copytree(FORMAT_1 / "0.2.0/store", tmp_path / "store")))
    (key,) = (key for key in store.sizes("engines") if "/spam-" in key and key.endswith("trials.jsonl"))
    DAMAGES[damage](store, key)
    with pytest.raises(InvalidEngineError, match=r"trials\.jsonl"):
        export("spam", store.folder, tmp_path / "study.log")


DELETED = {"fuse_relu": "1", "spare_wide_kernels": "1", "absorb_biases": "1"}


class StopAfterTheBaseline(Observer):
    def trial(self, trial):
        raise KeyboardInterrupt


def add_trials_with_deleted_options(store):
    """Adds what 0.2.0 left on a GPU: a trial that beats all others, unfinished ones, a profile and a no-op option."""
    (first,) = store.glob("jobs/*/*/*/studies/*/00000000.json")
    storage = JournalStorage(ObjectJournal(Store(str(first.parent.parent)), first.parent.name))
    study, old = optuna.load_study(study_name="search", storage=storage), candidate(**DELETED).to_wire()
    (baseline,) = study.trials
    unfinished = {name: baseline.user_attrs[name] for name in ("worker", "run")} | {"candidate": old, "space": "old"}
    attempt = copy.deepcopy(baseline.user_attrs["attempt"])
    attempt["evaluation"]["timing"] = timing(1e-6).to_wire()
    states = optuna.trial.TrialState
    study.add_trial(optuna.trial.create_trial(value=1e-6, user_attrs=unfinished | {"attempt": attempt}))
    study.add_trial(optuna.trial.create_trial(state=states.FAIL, user_attrs=unfinished | {"withdrawn": "interrupted"}))
    study.add_trial(optuna.trial.create_trial(state=states.RUNNING, user_attrs=unfinished))
    study.set_user_attr("profile onnxruntime", {"candidate": old, "suspects": ["convolution"], "heavy": []})
    study.set_user_attr("idle onnxruntime fp32 absorb_biases", ["onnxruntime", "fp32", "absorb_biases"])


def test_a_study_a_hint_and_a_current_engine_with_deleted_options_lend_no_timing_to_another_program(tmp_path):
    store, search = tmp_path / "store", {"backends": ["onnxruntime"], "precisions": ["fp32"]}
    job = quick_job(write_model("control_cnn", tmp_path), search=search)
    job = job.replace(spec=job.spec.replace(model=job.spec.model.replace(name="control_cnn")))
    with pytest.raises(KeyboardInterrupt):
        enginetune.tune(job, output=store, observer=StopAfterTheBaseline())
    add_trials_with_deleted_options(store)
    current, hinted = {"enable_mem_pattern": "0"}, {"graph_optimization_level": "basic"}
    engines.publish(store, "old", options=current | DELETED, model={"name": "control_cnn", "digest": "sha256:old"})
    leave_hint(Store(str(store)), tuning_context("control_cnn", tmp_path), candidate(**hinted, **DELETED))

    (study,) = export("test", store, tmp_path / "study.log")
    assert study.best_trial.params["onnxruntime.fuse_relu"] == "1"

    best = enginetune.tune(job, output=store).best
    folder = store / "engines/default" / best.engine
    trials = [json.loads(line) for line in (folder / "trials.jsonl").read_text().splitlines()]
    assert [trial["candidate"]["options"] for trial in trials] == [{}, current, hinted]
    assert all(trial["evaluation"]["timing"]["latencyMs"]["p50"] > 1e-6 for trial in trials)
    assert best.options in ({}, current, hinted)
    assert "<svg" in (folder / "report.html").read_text()


def test_a_wrong_name_or_a_file_in_the_way_is_refused(tuned, tmp_path):
    (file := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(BadInputError, match="--force"):
        export("test", tuned[0], file)
    with pytest.raises(EngineNotFoundError, match="Did you mean test"):
        export("tets", tuned[0], file, "--force")
    with pytest.raises(BadInputError, match="Cannot write"):
        export("test", tuned[0], tmp_path / "absent/study.log")
    assert file.read_text() == "mine"


def test_the_work_of_a_call_is_counted_by_kind_of_layer(tmp_path):
    (tmp_path / "prepared").mkdir()
    work = count_operations(prepare_model(spec(write_wide_model(tmp_path / "wide.onnx")), tmp_path / "prepared"), 4)
    assert work.operations == {"convolution": 2 * 4 * 2048 * 27, "MatMul": 2 * 4 * 512 * 2048}
    assert work.weights == 8 * 27 + 2048 * 512


def test_the_advice_and_the_report_place_the_winner_against_the_devices_floor(tuned):
    store, target = tuned
    (sentence,) = (each for each in target.advice if "floor" in each)
    assert "/s measured" in sentence
    assert "/s measured" in (store / "engines/default" / target.best.engine / "report.html").read_text()


def test_a_budget_that_fits_only_the_baseline_is_not_a_win_for_the_defaults(tmp_path):
    target = enginetune.tune(quick_job(write_model("control_cnn", tmp_path), 1), output=tmp_path / "store").targets[0]
    assert target.advice[0].startswith("Nothing but the untuned model was tried. Raise spec.budget.trials by at least")
    assert "nothing else was tried" in verdict(target.best, target.trials.total)
