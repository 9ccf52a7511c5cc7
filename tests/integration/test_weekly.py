"""Models that are really tuned, one after another into one catalog, as by examples/weekly.sh."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import enginetune
from enginetune.runtime.stored import fetch
from tests import engines
from tests.classifier import WIDTH, write_classifier

SCRIPT = Path(__file__).parents[2] / "examples/weekly.sh"


class Pipeline:
    def __init__(self, folder):
        self.folder, self.catalog = folder, enginetune.Catalog(folder / "enginetune-output")
        features = np.random.default_rng(0).normal(size=(120, WIDTH)).astype(np.float32)
        np.savez(folder / "labelled.npz", x=features, label=(features[:, 0] < 0).astype(int))

    def release(self, week, smoke_test="true", flags=("--exact", "--trials=1"), **model):
        path = write_classifier(self.folder / f"fraud-2026-{week}.onnx", **model)
        command = [SCRIPT, path, f"2026-{week}", "labelled.npz", smoke_test, "--backend=onnxruntime", "--target=cpu"]
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run([*command, *flags], cwd=self.folder, env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr

    @property
    def serving(self):
        return self.catalog.show("fraud").spec.model.version


def test_good_weights_are_released_and_bad_ones_never_stay(tmp_path):
    pipeline = Pipeline(tmp_path)
    assert pipeline.release(48, depth=16)[0] == 0
    assert pipeline.release(49, depth=2)[0] == 0
    assert pipeline.serving == "2026-49"
    check = pipeline.catalog.show("fraud").spec.comparison
    assert (check.result, check.method, check.task.drop) == ("passed", "side-by-side", 0)
    assert (check.outputs[0].top1_agreement, check.outputs[0].relative_difference > 0.1) == (1, True)

    for week, model, cause in (
        (50, {"depth": 64}, "x (95%: 0."),
        (51, {"depth": 0, "signs": (0, 0)}, "its output logits is the same for every input"),
        (52, {"depth": 0, "signs": (-1, 1)}, "its accuracy is 0, not 1"),
    ):
        status, message = pipeline.release(week, **model)
        assert (status, pipeline.serving) == (2, "2026-49")
        assert "is held back, as it has regressed" in message
        assert cause in message.splitlines()[-1]
    answer = engines.enginetune("compare", "fraud", "fraud@2026-51", "--time=0.2s", "--store", pipeline.catalog)
    assert (answer.status, "RELATIVE DIFFERENCE" in answer.out) == (4, True)

    for week, samples, result in ((52, tmp_path / "labelled.npz", "regressed"), (49, None, "inconclusive")):
        # A copy lies apart from its job's samples.
        copy = pipeline.catalog.pull(f"fraud@2026-{week}", tmp_path / "copy").folder
        found = enginetune.compare("fraud@2026-48", copy, catalog=pipeline.catalog, samples=samples, time="0.2s")
        assert (found.result, "its accuracy is 0, not 1" in str(found)) == (result, bool(samples))

    assert pipeline.release(53, smoke_test="false", depth=0)[0] == 1
    assert (pipeline.serving, pipeline.catalog.show("fraud@2026-53").state.held) == ("2026-49", "rolled-back")


def test_an_engine_that_has_lost_a_file_is_tuned_again_and_identical_jobs_tune_once(tmp_path):
    model, store = write_classifier(tmp_path / "fraud.onnx", depth=1), tmp_path / "store"

    def tune(name):
        settings = {"trials": 1, "backends": "onnxruntime", "target": "cpu", "progress": False}
        return enginetune.tune(model, output=store, name=name, **settings).best

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(tune, ["a", "b"])
    assert (first.engine, len(list(store.glob("jobs/*/*/*/studies")))) == (second.engine, 1)
    (fetch(first.uri).folder / "model.onnx").unlink()
    maker = enginetune.Catalog(store).show("fraud").spec.source.job
    assert tune(maker).engine == enginetune.Catalog(store).load("fraud").record.name != first.engine


def test_another_model_that_would_get_the_same_name_replaces_nothing(tmp_path):
    settings = {
        "trials": 1,
        "backends": "onnxruntime",
        "target": "cpu",
        "progress": False,
        "output": tmp_path / "store",
    }
    first = enginetune.tune(write_classifier(tmp_path / "ner--en.onnx", depth=2), **settings).best.engine
    with pytest.raises(enginetune.EnginetuneError, match=r"named en from another place.*Set model_name"):
        enginetune.tune(write_classifier(tmp_path / "pos--en.onnx", depth=1), **settings)
    assert [entry.name for entry in enginetune.Catalog(tmp_path / "store").list()] == [first]


def test_a_refitted_engine_enters_the_catalog_and_is_not_mistaken_for_its_jobs(tmp_path):
    model, store = write_classifier(tmp_path / "fraud.onnx", depth=1), tmp_path / "store"
    settings = {"trials": 1, "backends": "onnxruntime", "target": "cpu", "refit": "head", "output": store}
    tuned = enginetune.tune(model, **settings).best.engine
    for name, scale in (("zero", 0), ("doubled", 2)):
        safetensors.numpy.save_file(
            {"head": scale * np.eye(WIDTH, 2, dtype=np.float32)}, tmp_path / f"{name}.safetensors"
        )
        engines.enginetune(
            "refit", "fraud", tmp_path / f"{name}.safetensors", "--output", tmp_path / name, "--store", store
        )
    catalog = enginetune.Catalog(store)
    with (
        mock.patch("enginetune.cli.python.catalog._CHECK_SECONDS", 0.2),
        # Two loads of so small a model can differ in speed by more than the tolerance.
        mock.patch("enginetune.catalog.rules.regression.SIDE_BY_SIDE_TOLERANCE", 10),
    ):
        zero, doubled = (catalog.import_engine(*(tmp_path / name).iterdir()) for name in ("zero", "doubled"))
    assert zero.spec.comparison.problems == ["its output logits is the same for every input"]
    assert (doubled.spec.comparison.problems, doubled.spec.comparison.method) == ([], "side-by-side")
    assert (doubled.spec.accuracy, doubled.state.held, catalog.show("fraud").name) == (None, "unchecked", tuned)
    assert "not checked" in engines.enginetune("catalog", "show", doubled.name, "--store", store).out
    catalog.promote(doubled.name)
    assert enginetune.tune(model, **settings).best.engine == tuned
    assert catalog.load("fraud").record.name == doubled.name
