"""A model is tuned again and again into one catalog: on an older ONNX Runtime, on this one, and with a worse search."""

import json
import os
import subprocess
import sys

import onnxruntime
import pytest

import enginetune
from enginetune.runtime.stored import fetch
from enginetune.tuning.search.trial import Observer
from tests import engines
from tests.builders import quick_job
from tests.engines import assert_original_outputs, installed_apart
from tests.models import write_model

OLDER = "1.30.0"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    path = write_model("token_ids", tmp_path_factory.mktemp("model"))

    def with_batch(size, name):
        """A call to this model is nearly all overhead, so a sample costs many times more in a smaller batch."""
        fields = {"inputs": {"dims": {"seq": {"min": 2, "opt": 3, "max": 4}}}, "objective": {"goal": "throughput"}}
        search = {"batchSizes": [size], "concurrency": [1], "precisions": ["fp32"]}
        return quick_job(path, name=name, search=search, budget={"trials": 1, "time": "15s"}, **fields)

    return with_batch


@pytest.fixture(scope="module")
def older(store, job):
    (file := store / "job.json").write_text(job(256, "older").to_json())
    environment = os.environ | {"PYTHONPATH": str(installed_apart("onnxruntime", OLDER))}
    command = [sys.executable, "-m", "enginetune", "tune", file, "--output", store, "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return fetch(json.loads(done.stdout)["targets"][0]["best"]["uri"]).record


@pytest.fixture(scope="module")
def newer(store, job, older):
    return fetch(enginetune.tune(job(256, "newer"), output=store).targets[0].best.uri).record


def catalog(store, *arguments):
    return engines.enginetune("catalog", *arguments, "--store", store, "--json").json


def current(store):
    (entry,) = catalog(store, "list", "--current")
    return entry["name"]


def test_a_new_runtime_is_held_against_the_recorded_figures_of_the_old(store, older, newer):
    assert (older.runtime_version, newer.runtime_version) == (OLDER, onnxruntime.__version__)
    found = newer.comparison
    assert (found.against, found.method) == (older.name, "recorded")
    assert [change.before_ms for change in found.shapes] == pytest.approx(
        [older.shape_latency_ms["min"].p50 / 256, 1000 / older.throughput, older.shape_latency_ms["max"].p50 / 256],
        rel=1e-3,
    )
    assert f"onnxruntime {OLDER} is not installed here" in newer.notes[0]
    # Which version is the faster depends on the machine.
    assert current(store) == (older.name if found.regressed else newer.name)
    assert [entry["name"] for entry in catalog(store, "list", "--stale")] == [older.name]


def test_a_narrowed_search_is_held_back_until_it_is_promoted(store, job, newer):
    catalog(store, "promote", newer.name, "--unpin")
    status = enginetune.tune(job(1, "narrow"), output=store)
    assert [(each.type, each.status) for each in status.conditions] == [("Ready", "True"), ("Regressed", "True")]
    (target,) = status.targets
    found = fetch(target.best.uri).record.comparison
    assert (found.against, found.method, found.regressed) == (newer.name, "side-by-side", True)
    assert [change.shape for change in found.shapes] == ["min", "opt", "max"]
    assert any(note.startswith("Regressed") and "side by side" in note for note in target.notes)
    assert catalog(store, "resolve", "token_ids")["name"] == newer.name

    catalog(store, "promote", target.best.engine)
    assert current(store) == target.best.engine
    catalog(store, "promote", "token_ids", "--rollback")
    assert catalog(store, "pull", "token_ids", store / "served")["name"] == newer.name
    assert_original_outputs(enginetune.load(store / "served"))


def test_an_identical_job_finishes_from_the_catalog_even_in_a_later_release(store, job, newer, monkeypatch):
    monkeypatch.setattr(enginetune, "__version__", "99.0.0")
    (target,) = enginetune.tune(job(256, "repeat"), output=store).targets
    assert target.best.engine == newer.name
    assert target.reused_from == "newer"
    assert not list(store.glob("jobs/default/repeat/*/studies"))


def test_a_job_that_asks_to_run_again_is_not_reused(store, job, newer):
    class StopAtTheFirstTrial(Observer):
        def stage(self, text):
            if text.startswith("Trying"):
                raise KeyboardInterrupt

    again = job(256, "newer")
    with pytest.raises(KeyboardInterrupt):
        enginetune.tune(again.replace(spec=again.spec.replace(rerun=1)), output=store, observer=StopAtTheFirstTrial())


def test_the_current_configuration_is_tried_first(tmp_path):
    path = write_model("token_ids", tmp_path)
    options = {"enable_mem_pattern": "0", "graph_optimization_level": "basic"}
    engines.publish(tmp_path / "store", "tuned", options=options, model={"name": "token_ids", "digest": "sha256:old"})
    job = quick_job(path, 2, model={"uri": str(path), "name": "token_ids"}, inputs={"dims": {"seq": 4}})
    (target,) = enginetune.tune(job, output=tmp_path / "store").targets
    trials = (fetch(target.best.uri).folder / "trials.jsonl").read_text().splitlines()
    assert [json.loads(trial)["candidate"]["options"] for trial in trials] == [{}, options]
    assert "Regressed: unlike tuned, it serves seq at 4, not at 2 to 64" in target.notes
    assert current(tmp_path / "store") == "tuned"
