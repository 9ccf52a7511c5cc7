"""A study outlasts an upgrade, also one that brings a further back end."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import enginetune
from enginetune.store.journal import ObjectJournal
from enginetune.store.objects import Store
from enginetune.tuning.jobfile import read_jobs
from enginetune.tuning.run import Run
from enginetune.tuning.studies import open_study, study_prefix
from tests.builders import job
from tests.engines import FORMAT_1
from tests.models import write_model
from tests.unit.graph.networks import GPU

FORMAT_1_COMMIT = "e918dcd"
ROOT = FORMAT_1.parents[2]


def test_the_study_of_the_format_1_store_is_found_by_its_name():
    store = FORMAT_1 / "store"
    (record,), (prepared,), (study,) = (
        store.glob(pattern) for pattern in ("engines/*/*/engine.json", "jobs/*/*/*/prepared/*", "jobs/*/*/*/studies/*")
    )
    engine = enginetune.Catalog(store).show(record.parent.name).spec
    versions = {"onnxruntime": engine.runtime_version}
    found = study_prefix(Run(job("m", "tiny"), None, None), "cpu", prepared.name, engine.device, versions)
    assert found == study.relative_to(store).as_posix()


def test_trials_carry_over_to_more_back_ends_but_not_to_other_versions(tmp_path):
    run = Run(read_jobs(FORMAT_1 / "tuningjob.yaml")[0], Store(str(tmp_path)), tmp_path)

    def journal(**versions):
        return ObjectJournal(run.store, open_study(run, "gpu", "model", GPU, versions))

    journal(onnxruntime="1", a="1").append_logs([{"trial": "first"}])
    journal(onnxruntime="1", a="1", b="1").append_logs([{"trial": "of b"}])
    assert journal(onnxruntime="1", a="1", b="1").read_logs(0) == [{"trial": "first"}, {"trial": "of b"}]
    assert journal(onnxruntime="1", a="1", b="2").read_logs(0) == [{"trial": "first"}]
    assert journal(onnxruntime="1", a="2", b="1").read_logs(0) == []


@pytest.mark.parametrize("has_samples", [False, True])
def test_a_study_that_the_release_of_format_1_wrote_resumes(tmp_path, has_samples):
    """With samples, that release served no text shorter than the shortest of them."""
    source = subprocess.run(["git", "archive", FORMAT_1_COMMIT, "tuner"], cwd=ROOT, capture_output=True)
    if source.returncode:
        pytest.skip(f"this checkout lacks the commit {FORMAT_1_COMMIT}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=source.stdout, check=True)
    model, output = write_model("token_ids", tmp_path), tmp_path / "out"
    calls = tmp_path / "calls"
    for length in range(5, 17):
        ids = np.arange(length)[None] + length
        (folder := calls / f"test_data_set_{length - 5}").mkdir(parents=True)
        for number, array in enumerate((ids, ids % 2, 0 * ids + 1)):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"input_{number}.pb")
    flag, inputs = (
        (f"--samples={calls}", {"samples": calls})
        if has_samples
        else ("--dim=seq=2:16:64", {"dims": {"seq": (2, 16, 64)}})
    )
    flags = [model, flag, "--trials=4", "--target=cpu", "--json", "--output", output]
    released = os.environ | {"PYTHONPATH": str(tmp_path / "tuner")}
    printed = subprocess.check_output([sys.executable, "-m", "enginetune", "tune", *flags], env=released)

    def trials(name):
        lines = (output / "engines/default" / name / "trials.jsonl").read_text().splitlines()
        return [(trial["candidate"], trial["evaluation"]["timing"]["latencyMs"]) for trial in map(json.loads, lines)]

    before = trials(json.loads(printed)["targets"][0]["best"]["engine"])
    after = trials(enginetune.tune(model, trials=3, target="cpu", output=output, **inputs).best.engine)

    assert after[:4] == before
    assert "openvino" in {candidate["backend"] for candidate, _ in after[4:]}
    assert not [candidate for candidate, _ in after[4:] if candidate in [each for each, _ in before]]
