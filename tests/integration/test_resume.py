"""A study outlasts an upgrade, a further back end, other wording, and damage to what can be made again."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import enginetune
from enginetune.api.errors import DamagedStateError
from enginetune.api.spec import DeviceKind
from enginetune.device.discover import describe
from enginetune.model.prepare import prepare_model
from enginetune.model.prepared import PreparedModel
from enginetune.store.journal import ObjectJournal
from enginetune.store.objects import Store, file_digest, folder_digests
from enginetune.tuning import prepare as prepare_stage
from enginetune.tuning.jobfile import read_jobs
from enginetune.tuning.local import tune
from enginetune.tuning.prepared_store import fetch_prepared, keep_prepared, prepared_identity, study_identity
from enginetune.tuning.run import Run
from enginetune.tuning.search.space_builder import runtime_versions
from enginetune.tuning.search.study import last_run
from enginetune.tuning.search.trial import Observer
from enginetune.tuning.studies import open_study, study_prefix
from tests.builders import job, quick_job
from tests.damage import DAMAGES
from tests.engines import FORMAT_1, FORMAT_2
from tests.models import write_model
from tests.unit.graph.networks import GPU

FORMAT_1_COMMIT = "e918dcd"
ROOT = FORMAT_1.parents[2]
RELEASE = FORMAT_1 / "0.2.0"
CHURN = quick_job(RELEASE / "churn.onnx", name="churn", search={"backends": ["onnxruntime"], "precisions": ["fp32"]})


class Tried(Observer):
    count = 0

    def stage(self, text):
        self.count += text.startswith("Trying")


def reworded(model):
    info = model.info.replace(name="another-name", notes=["In other words."])
    (model.folder / "prepared.json").write_text(info.to_json())
    return PreparedModel.open(model.folder)


def timings(trials):
    return [(trial["candidate"], trial["evaluation"]["timing"]["latencyMs"]) for trial in trials]


@pytest.fixture
def interrupted(tmp_path):
    """The output folder of 0.2.0, with the study of `churn` named as that release would name it on this machine."""
    store = Store(str(shutil.copytree(RELEASE / "store", tmp_path / "store")))
    run = Run(CHURN, store, None)
    (links,), (study,) = (store.folder.glob(f"{run.prefix}/{names}") for names in ("runs/*.links.json", "studies/*"))
    name = json.loads(links.read_text())["study"]
    engine = enginetune.Catalog(store.folder).show("spam").spec
    versions = {"onnxruntime": engine.runtime_version, "openvino": "2026.5.1"}
    recorded = study_prefix(run, "cpu", name, engine.device, versions)
    assert store.folder / recorded == study
    device = describe(DeviceKind.CPU)
    prefix = study_prefix(run, "cpu", name, device, runtime_versions(device, CHURN.spec.search.backends))
    study.rename(store.folder / prefix)
    return store, prefix, timings(trial.to_wire() for trial in last_run(store, prefix)[2])


def resume(store, churn=CHURN):
    """Returns the trials of the finished job, and how many of them had to be run."""
    (target,) = tune(churn, output=store.folder, observer=(tried := Tried())).targets
    lines = store.get(f"engines/default/{target.best.engine}/trials.jsonl").splitlines()
    return timings(map(json.loads, lines)), tried.count


@pytest.mark.parametrize("change", ["none", "wording", "damage"])
def test_an_interrupted_study_of_0_2_0_resumes(interrupted, monkeypatch, change):
    store, _, before = interrupted
    if change == "wording":
        monkeypatch.setattr(prepare_stage, "prepare_model", lambda *arguments: reworded(prepare_model(*arguments)))
    if change == "damage":
        for key in [*store.sizes("jobs/default/churn/local/runs"), *store.sizes("models")]:
            DAMAGES["emptied"](store, key)
    after, run = resume(store)
    assert (len(before), after[:2], len(after), run) == (2, before, 3, 1)


@pytest.mark.parametrize("repair", ["delete", "rerun"])
def test_both_repairs_that_a_damaged_journal_names_work(interrupted, repair):
    store, prefix, before = interrupted
    keys = sorted(store.sizes(prefix))
    DAMAGES["emptied"](store, keys[6])  # It holds the second trial's result.
    with pytest.raises(DamagedStateError, match=rf"{keys[6]} is damaged.* delete that entry and those .* spec.rerun"):
        resume(store)
    if repair == "delete":
        store.delete(*keys[6:])
    after, run = resume(store, CHURN.replace(spec=CHURN.spec.replace(rerun=int(repair == "rerun"))))
    assert (after[0] == before[0], len(after), run) == ((True, 3, 2) if repair == "delete" else (False, 3, 3))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Gives a new copy of one prepared folder each time, since storing a folder uses it up."""
    original = prepare_model(CHURN.spec, tmp_path_factory.mktemp("prepared")).folder
    return lambda: PreparedModel.open(shutil.copytree(original, tmp_path_factory.mktemp("copy") / "prepared"))


def test_a_studys_name_depends_on_the_examples_but_not_on_wording(prepared, tmp_path):
    def names(model):
        keep_prepared(run := Run(CHURN, Store(str(tmp_path)), None), model)
        return prepared_identity(run), study_identity(run)

    shutil.copy((other := prepared()).folder / "holdout-opt.npz", other.folder / "search-opt.npz")
    folders, studies = zip(names(prepared()), names(reworded(prepared())), names(other), strict=True)
    assert len(set(folders)) == 3
    assert studies[0] == studies[1] != studies[2]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_worker_opens_no_damaged_file_and_preparing_replaces_it(request, prepared, tmp_path, kind, damage):
    store = request.getfixturevalue("bucket") if kind == "bucket" else Store(str(tmp_path / "store"))
    run, digests = Run(CHURN, store, tmp_path / "scratch"), folder_digests(prepared().folder)
    keep_prepared(run, prepared())
    intact = {key: store.digest(key) for key in store.sizes()}
    for key in intact:
        DAMAGES[damage](store, key)
        try:
            folder = fetch_prepared(run, prepared_identity(run)).folder
        except DamagedStateError as error:
            assert store.uri in str(error)  # noqa: PT017
        else:
            assert key.endswith(("enginetune-model.json", ".links.json"))
            assert {name: file_digest(folder / name) for name in digests} == digests
        keep_prepared(run, prepared())
        assert {key: store.digest(key) for key in store.sizes()} == intact


def test_a_prepared_folder_with_its_own_copy_of_the_model_opens(tmp_path):
    run = Run(job("m", "tiny"), Store(str(FORMAT_1 / "store")), tmp_path)
    (folder,) = (FORMAT_1 / "store" / run.prefix / "prepared").iterdir()
    assert fetch_prepared(run, folder.name).path.read_bytes() == (folder / "model/model.onnx").read_bytes()


def test_the_study_of_the_format_1_store_is_carried_over(tmp_path):
    store = Store(str(shutil.copytree(FORMAT_1 / "store", tmp_path / "store")))
    run = Run(job("m", "tiny"), store, None)
    (prepared,), (study,) = (store.folder.glob(f"{run.prefix}/{name}/*") for name in ("prepared", "studies"))
    engine = enginetune.Catalog(store.folder).show("tiny").spec
    keep_prepared(run, reworded(PreparedModel.open(shutil.copytree(prepared, tmp_path / "prepared"))))
    found = open_study(run, "cpu", study_identity(run), engine.device, {"onnxruntime": engine.runtime_version})
    assert store.folder / found != study
    assert last_run(store, found) == last_run(store, study.relative_to(store.folder).as_posix())
    assert len(last_run(store, found)[2]) == 2


def test_the_study_of_the_format_2_store_resumes(tmp_path):
    store = Store(str(shutil.copytree(FORMAT_2 / "store", tmp_path / "store")))
    towers = quick_job(FORMAT_2 / "towers.onnx", 3, name="towers", search=CHURN.spec.search)
    run, device = Run(towers, store, None), describe(DeviceKind.CPU)
    (links,), (study,) = (store.folder.glob(f"{run.prefix}/{names}") for names in ("runs/*.links.json", "studies/*"))
    versions = runtime_versions(device, towers.spec.search.backends)
    study.rename(
        store.folder / (prefix := study_prefix(run, "cpu", json.loads(links.read_text())["study"], device, versions))
    )
    before = timings(trial.to_wire() for trial in last_run(store, prefix)[2])
    after, _ = resume(store, towers)
    assert after[:2] == before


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
