"""One declaration gives a setting its flag, its keyword, its help and its row in the manual."""

import inspect
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import enginetune
from enginetune.api.spec import SETTINGS
from enginetune.cli.python.tuning import LocalJob
from enginetune.tuning import local
from tests import public_names
from tests.engines import enginetune as command
from tests.models import write_model

EXAMPLE = Path(__file__).parents[2] / "examples/minilm.yaml"
# For each setting: its flags, the same as a keyword, and what the job then holds.
CASES = {
    "model_name": ("--model-name fraud", "fraud", "fraud"),
    "model_version": ("--model-version 7", 7, "7"),
    "samples": ("--samples /data/a.csv", Path("/data/a.csv"), "/data/a.csv"),
    "columns": ("--column 'a, b' --column c", ("a, b", "c"), ["a, b", "c"]),
    "preprocessor": ("--preprocessor hf://a/b", "hf://a/b", "hf://a/b"),
    "dims": (
        "--dim a.b=c=1:2:3 --dim n=4",
        {"a.b=c": (1, 2, 3), "n": 4},
        {"a.b=c": {"min": 1, "opt": 2, "max": 3}, "n": {"min": 4, "opt": 4, "max": 4}},
    ),
    "values": ("--value k=[1,2] --value on=True", {"k": [1, 2], "on": True}, {"k": [1, 2], "on": True}),
    "traffic": (
        "--traffic 'rows=8, seq=256,share=0.2' --traffic seq=32",
        [{"rows": 8, "dims": {"seq": 256}, "share": 0.2}, {"dims": {"seq": 32}}],
        [{"rows": 8, "dims": {"seq": 256}, "share": 0.2}, {"dims": {"seq": 32}, "share": 1}],
    ),
    "state": ("--state past.*=present.*", {"past.*": "present.*"}, {"past.*": "present.*"}),
    "goal": ("--goal Throughput", "throughput", "throughput"),
    "io": ("--io device", "device", "device"),
    "max_latency": ("--max-latency 10ms", "10ms", "10ms"),
    "max_memory": ("--max-memory 4Gi", "4Gi", "4Gi"),
    "max_relative_error": ("--max-relative-error 1e-3", 0.001, 0.001),
    "min_cosine": ("--min-cosine 0", 0, 0),
    "min_top1_agreement": ("--min-top1-agreement 0.9", 0.9, 0.9),
    "output_limits": (
        "--output-limit a.b.check=false --output-limit a.b.min-cosine=0.5",
        {"a.b": {"check": False, "min_cosine": 0.5}},
        {"a.b": {"check": False, "minCosine": 0.5}},
    ),
    "metric": ("--metric ranking", "ranking", "ranking"),
    "task_output": ("--task-output logits", "logits", "logits"),
    "labels": ("--labels y", "y", "y"),
    "max_drop": ("--max-drop 0.005", 0.005, 0.005),
    "task": ("--task top-k=5", {"top_k": 5}, {"metric": "accuracy", "topK": 5, "boxFormat": "xyxy", "minScore": 0.5}),
    "backends": ("--backend openvino", "openvino", ["openvino"]),
    "precisions": ("--precision 'fp16, int8' --precision fp8", ["fp16", "int8", "fp8"], ["fp16", "int8", "fp8"]),
    "batch_sizes": ("--batch-size 1,2", range(1, 3), [1, 2]),
    "concurrency": ("--concurrency 2", 2, [2]),
    "options": (
        "--option 'TensorRT.a.b=-a=on -b:c=2,true'",
        {"tensorrt": {"a.b": ["-a=on -b:c=2", True]}},
        {"tensorrt": {"a.b": ["-a=on -b:c=2", "1"]}},
    ),
    "seed": ("--seed 3", 3, 3),
    "sampler": ("--sampler tpe", "tpe", "tpe"),
    "refit": ("--refit 'a,*'", "a,*", ["a,*"]),
    "trials": ("--trials 5", 5, 5),
    "time": ("--time 5m", "5m", "5m"),
    "rerun": ("--rerun 1", 1, 1),
    "promotion": ("--no-promote", "manual", "manual"),
}


@pytest.fixture
def spec_from_flags(monkeypatch):
    """Returns the spec that `enginetune tune` would tune."""
    jobs = []
    monkeypatch.setattr(local, "tune", lambda job, **_: jobs.append(job) or local.final_status(None))

    def spec(*words):
        answer = command("tune", *words)
        assert answer.status == 0, answer.err
        return jobs.pop().spec

    return spec


@pytest.mark.parametrize("keyword", CASES)
def test_a_flag_and_its_keyword_set_the_same_field_and_the_flag_can_be_written_back(keyword, spec_from_flags):
    flags, value, stored = CASES[keyword]
    (setting,) = [setting for setting in SETTINGS if setting.keyword == keyword]
    source = ["model.onnx", "--samples", "/data/b.csv"]

    spec = spec_from_flags(*source, *shlex.split(flags))

    assert setting.changed_in(spec.to_wire()) == stored
    assert LocalJob.of("model.onnx", None, {"samples": "/data/b.csv", keyword: value}).job.spec == spec
    assert spec_from_flags(*source, *setting.arguments(stored)) == spec


def test_flags_override_the_job_file_and_merge_with_its_mappings(spec_from_flags):
    spec = spec_from_flags(EXAMPLE, "--time=5s", "--dim=other=3")
    sizes = {name: sizes.opt for name, sizes in spec.inputs.dims.items()}
    assert (spec.budget.time, spec.budget.trials, sizes) == ("5s", 60, {"sequence_length": 128, "other": 3})


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--dim seq", "give NAME=SIZE, as in seq=16:128:256"),
        ("--dim seq=1:2", "give one size, or MIN:OPT:MAX"),
        ("--value k=three", "give a number"),
        ("--traffic rows=8,seq", "give NAME=VALUE pairs"),
        ("--option prefer_nhwc=1", "give BACKEND.NAME=LIST"),
        ("--output-limit check=false", "give OUTPUT.LIMIT=VALUE"),
    ],
)
def test_a_malformed_flag_says_what_it_takes(flag, advice):
    answer = command("validate", "model.onnx", *flag.split())
    assert answer.status == 2
    assert f"{flag}: {advice}" in answer.err


def test_validate_takes_all_that_describes_a_job():
    flags = public_names.flags()
    assert set(flags["enginetune tune"]) - set(flags["enginetune validate"]) == {"--output", "--store", "--target"}
    tune, validate = (set(inspect.signature(call).parameters) for call in (enginetune.tune, enginetune.validate))
    assert tune - validate == {"output", "target", "observer", "progress"}


NEW_FIELD = '''
    warm_up_calls: Annotated[int, Flag()] = Field(default=3, ge=0)
    """The number of calls before the timing starts. More make it steadier."""
'''
PROBE = """
import json, pydoc, sys
import enginetune
from typer.testing import CliRunner
from enginetune.cli import app, manual
from enginetune.tuning.report import page as report
from tests.builders import candidate

def run(*words):
    result = CliRunner().invoke(app.build_app(words[0]), words)
    return " ".join(result.output.split()) + str(result.exception)

spec = enginetune.validate(sys.argv[1], warm_up_calls=7).job.spec
print(json.dumps({
    "value": spec.search.warm_up_calls,
    "help": [run("tune", "--help"), run("validate", "--help")],
    "error": run("validate", sys.argv[1], "--warm-up-calls=-1"),
    "pydoc": pydoc.plain(pydoc.render_doc(enginetune.tune)),
    "manual": manual.page(),
    "reproduce": report.command(spec, "cpu", 0, candidate()),
}))
"""


def test_a_new_setting_takes_one_declaration(tmp_path):
    package = shutil.copytree(Path(enginetune.__file__).parent, tmp_path / "copy/enginetune")
    source, start = package / "api/spec.py", "\n    seed: Annotated"
    source.write_text(source.read_text().replace(start, NEW_FIELD + start))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), str(EXAMPLE.parents[1])])}

    probe = [sys.executable, "-c", PROBE, write_model("control_cnn", tmp_path)]
    seen = json.loads(subprocess.check_output(probe, env=environment, cwd=tmp_path))

    meaning = "The number of calls before the timing starts"
    assert seen["value"] == 7
    assert [f"--warm-up-calls NUMBER {meaning} (default 3)." in page for page in seen["help"]] == [True, True]
    assert seen["error"].startswith("--warm-up-calls: should be greater than or equal to 0")
    assert "warm_up_calls=None" in seen["pydoc"]
    assert f"warm_up_calls (search.warmUpCalls): {meaning}" in seen["pydoc"]
    assert f"| `search.warmUpCalls` | `--warm-up-calls NUMBER` | `warm_up_calls` | `3` | {meaning}" in seen["manual"]
    assert " --warm-up-calls 7 " in seen["reproduce"]
