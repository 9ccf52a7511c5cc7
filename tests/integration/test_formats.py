"""What earlier releases wrote still opens, and what is damaged is refused."""

import json
import shutil

import numpy as np
import pytest

import enginetune
from enginetune.api.errors import IncompatibleEngineError, InvalidEngineError
from enginetune.runtime.stored import fetch
from enginetune.tuning.jobfile import read_jobs
from enginetune.tuning.search.trial import Trial
from tests import engines
from tests.builders import assert_close, original
from tests.engines import FORMAT_1, FORMAT_2, H100, assert_original_outputs, write_engine

FORMAT_2_DIGEST = "sha256:a23832ac1eac624b42e16ad7b44fa7dd11559fcb9b258ef0f7733bcdf3e1eaf4"
FORMAT_1_DIGEST = "sha256:8388ca1d2add693eed4a8c74919c09d4ff7b27e82826318b873dc0468ac02929"


def test_an_engine_of_format_1_gives_the_original_outputs():
    with enginetune.load(FORMAT_1 / "engine", digest=FORMAT_1_DIGEST, any_version=True) as engine:
        assert_original_outputs(engine)
        assert engine.record.comparison.regressed


def test_the_commands_open_an_engine_of_format_1(tmp_path):
    folder = FORMAT_1 / "engine"
    assert engines.enginetune("catalog", "show", folder, "--json").json["digest"] == FORMAT_1_DIGEST
    assert engines.enginetune("compare", folder, folder, "--recorded").status == 0
    assert engines.enginetune("export", "triton", folder, tmp_path).status == 0
    trials = [Trial.model_validate_json(line) for line in (folder / "trials.jsonl").read_text().splitlines()]
    assert [trial.candidate.batch_size for trial in trials] == [1, 1]


def test_an_engine_of_format_2_gives_the_original_outputs_and_counts_the_calls_that_it_leaves():
    with enginetune.load(FORMAT_2 / "engine", digest=FORMAT_2_DIGEST, any_version=True) as engine:
        assert (engine.record.format_version, engine.record.serves.own_rows) == (2, {"images": "image_batch"})
        for rows, counted in ((3, 0), (5, 1)):
            call = {"texts": np.linspace(-1, 1, 24, dtype="f").reshape(3, 8), "images": np.ones((rows, 12), "f")}
            assert_close(engine.run(call), original(FORMAT_2 / "towers.onnx", call))
            assert engine.original_calls == counted


def test_a_tuning_job_of_format_1_keeps_its_meaning():
    (job,) = read_jobs(FORMAT_1 / "tuningjob.yaml")
    assert (job.spec.objective.max_latency_ms, job.spec.objective.max_memory_bytes) == (10, 4 * 2**30)
    assert (job.spec.inputs.dims["seq"].max, job.spec.inputs.dims["frames"].min, job.spec.budget.seconds) == (
        64,
        100,
        1200,
    )
    assert [(target.name, target.device, target.workers) for target in job.spec.targets] == [
        ("h100", "cuda", 2),
        ("cpu", "cpu", 1),
    ]


def edit(folder, change):
    file = folder / "engine.json"
    document = json.loads(file.read_text())
    file.write_text(json.dumps(document | change(document)))


def flip_a_byte(folder):
    content = bytearray((folder / "model.onnx").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "model.onnx").write_bytes(content)


def without_the_model(document):
    return {"files": {name: digest for name, digest in document["files"].items() if name != "model.onnx"}}


def naming(path):
    def damage(folder):
        # With the right digest, so that only the path is wrong.
        shutil.copyfile(folder / "model.onnx", folder.parent / "outside.onnx")
        name = path.format(parent=folder.parent)
        edit(folder, lambda document: {"files": document["files"] | {name: document["files"]["model.onnx"]}})

    return damage


DAMAGES = {
    "a flipped byte": (flip_a_byte, "model.onnx in .* does not have the digest that was tested"),
    "a missing file": (lambda folder: (folder / "model.onnx").unlink(), "lacks its file model.onnx"),
    "an interrupted publish": (lambda folder: (folder / "engine.json").unlink(), "publishing it was cut short"),
    "a path that climbs": (naming("../outside.onnx"), "outside its folder"),
    "an absolute path": (naming("{parent}/outside.onnx"), "outside its folder"),
    "half a record": (lambda folder: (folder / "engine.json").write_text('{"name": "fi'), "is damaged"),
    "an unlisted model": (lambda folder: edit(folder, without_the_model), "model.onnx in .* has no digest"),
    "no files": (lambda folder: edit(folder, lambda _: {"files": {}}), "lists none"),
    "a later format": (lambda folder: edit(folder, lambda _: {"formatVersion": 3}), "format version 3"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_engine_is_refused_everywhere(tmp_path, damage, message):
    damage(folder := write_engine(tmp_path / "source" / "engine"))
    with pytest.raises(InvalidEngineError, match=message) as refusal:
        enginetune.load(folder)
    target = tmp_path / "target" / "engine"
    for command in (
        ["catalog", "pull", folder, target],
        ["export", "triton", folder, target],
        ["compare", folder, folder],
    ):
        answer = engines.enginetune(*command)
        assert (answer.status, answer.err.strip()) == (2, f"Error: {refusal.value}")
    assert not target.exists()
    assert not (target.parent / "outside.onnx").exists()


def test_a_field_from_a_later_release_is_ignored(tmp_path):
    edit(folder := write_engine(tmp_path / "engine"), lambda _: {"newField": 1})
    assert fetch(str(folder)).record.name == "first"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"runtimeVersion": "1.13.1"}, ["1.13.1", engines.record().runtime_version]),
        ({"device": H100 | {"computeCapability": "3.5"}}, ["H100", "GPU"]),
    ],
)
def test_loading_elsewhere_names_both_sides(tmp_path, fields, words):
    with pytest.raises(IncompatibleEngineError) as refusal:
        enginetune.load(write_engine(tmp_path / "engine", **fields))
    assert all(word in str(refusal.value) for word in words)
