"""A message carries the fields that it names, and each front end names them in its user's words."""

import ast
import json
import pickle
from pathlib import Path

import pytest
import yaml

import enginetune
from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import argument, joined, mentions_in, redact, spec_field
from enginetune.api.protocol import Problem, Report
from enginetune.api.settings import fields_of
from enginetune.api.spec import TuningJobSpec
from enginetune.api.status import TargetStatus, brief
from enginetune.api.tunedmodel import in_template
from enginetune.cli.python.settings import Wording
from enginetune.runtime.stored import parse_record
from tests.engines import enginetune as command
from tests.engines import record
from tests.models import write_model

FLAGS, KEYWORDS = Wording(as_flags=True), Wording(as_flags=False)
ADVICE = "Lower " + spec_field("search.batchSizes") + "."


@pytest.mark.parametrize(
    ("field", "in_file", "flag", "keyword"),
    [
        (spec_field("search.batchSizes"), "search.batchSizes", "--batch-size", "batch_sizes="),
        (spec_field("search.batchSizes", 1), "search.batchSizes[1]", "--batch-size", "batch_sizes[1]"),
        (spec_field("inputs.samples"), "inputs.samples", "--samples", "samples="),
        (spec_field("inputs.dims", "a.b: c"), "inputs.dims.a.b: c", "--dim a.b: c", "dims['a.b: c']"),
        (spec_field("accuracy.task.maxDrop"), "accuracy.task.maxDrop", "--max-drop", "max_drop="),
        (spec_field("accuracy.task.scores"), "accuracy.task.scores", "--task scores", "task['scores']"),
        (
            spec_field("inputs.traffic", 0, "dims", "n"),
            "inputs.traffic[0].dims.n",
            "--traffic n",
            "traffic[0]['dims']['n']",
        ),
        (spec_field("budget.trials", example=5), "budget.trials: 5", "--trials 5", "trials=5"),
        (spec_field("model.sha256"), "model.sha256", "spec.model.sha256", "spec.model.sha256"),
    ],
)
def test_each_front_end_has_its_own_name_for_a_field(field, in_file, flag, keyword):
    text = "Check " + field + "."
    names = [f"spec.{in_file}", f"spec.template.{in_file}", flag, keyword]
    assert [text, in_template(text), FLAGS(text), KEYWORDS(text)] == [f"Check {name}." for name in names]


def test_with_a_job_file_only_the_overridden_fields_become_flags():
    fields = [spec_field("budget.time"), spec_field("budget.trials"), *(spec_field("inputs.dims", n) for n in "ab")]
    wording = Wording(as_flags=True, overridden=[("budget", "time"), ("inputs", "dims", "a")])
    assert wording(joined(", ", fields)) == "--time, spec.budget.trials, --dim a, spec.inputs.dims.b"


def test_an_error_in_a_job_file_names_the_field_even_if_a_flag_overrides_it(tmp_path):
    (tmp_path / "job.yaml").write_text("spec: {model: {uri: m.onnx}, budget: {trials: 0}}")
    assert "\nspec.budget.trials: should be" in command("validate", tmp_path / "job.yaml", "--trials=5").err


def test_a_users_text_that_looks_like_a_field_is_left_alone(tmp_path):
    answer = command("validate", write_model("token_ids", tmp_path), "--dim", "spec.budget.time=3")
    assert "Error: --dim spec.budget.time: the model has no such dynamic axis" in answer.err
    answer = command("validate", "model.onnx", "--trials", "raise spec.budget.time")
    assert answer.err == "Error: --trials: should be a valid integer, but has 'raise spec.budget.time'.\n"
    assert in_template("No file spec.yaml. " + ADVICE) == "No file spec.yaml. Lower spec.template.search.batchSizes."


def test_an_error_from_a_child_process_keeps_its_fields(tmp_path):
    model = write_model("token_ids", tmp_path)
    with pytest.raises(InvalidSpecError) as caught:
        enginetune.validate(model)
    assert pickle.loads(pickle.dumps(caught.value)).fields == ["spec.inputs.dims.seq", "spec.inputs.samples"]
    assert "set --dim seq to one number or to a range, as in --dim seq=16:128:256." in command("validate", model).err


def test_the_notes_on_a_model_are_in_the_users_words(tmp_path):
    found = enginetune.validate(write_model("fixed_batch", tmp_path), batch_sizes=64)
    assert found.model.notes[0].endswith(" Left out of batch_sizes=: 64.")


@pytest.mark.parametrize("limit", [4096, 400])
def test_a_pods_report_keeps_the_fields_of_a_long_message(limit):
    error = InvalidSpecError(
        spec_field("inputs.dims", "n") + f": {'x' * 2000} " + spec_field("refit") + "y" * 900 + ADVICE
    )
    message = Report.decode(Report(problem=Problem.from_error(error)).encode(limit)).problem.message
    assert len(mentions_in(message)) == 2
    assert (FLAGS(message)[:10], FLAGS(message)[-20:]) == ("--dim n: x", "yLower --batch-size.")


def test_an_engine_keeps_the_fields_of_its_advice_beside_the_plain_text():
    stored = record(files={"model.onnx": "sha256:0"}).replace(advice=["Wait.", ADVICE]).to_json()
    assert json.loads(stored)["advice"] == ["Wait.", "Lower spec.search.batchSizes."]
    status = TargetStatus(name="cpu", advice=brief(parse_record(stored.encode(), "here").advice))
    assert FLAGS(status).advice == ["Wait.", "Lower --batch-size."]
    assert yaml.safe_load(yaml.safe_dump(status.to_wire()))["advice"][1] == ADVICE


def test_a_secret_goes_and_the_fields_stay():
    text = redact("Cannot read https://me:hidden@example.com/a?token=hidden now. " + ADVICE)
    assert FLAGS(text) == "Cannot read https://example.com/a?... now. Lower --batch-size."


def test_the_argument_of_a_function_becomes_its_flag(tmp_path):
    assert InvalidSpecError(argument("idle") + ": no.").fields == ["idle"]
    answer = command("compare", "a", "b", "--time=soon", "--store", tmp_path, "--json")
    assert answer.json["error"]["message"].startswith("--time: 'soon' is not a duration")
    assert answer.err.startswith("Error: --time: 'soon'")


def test_every_field_that_a_message_names_exists():
    trees = (ast.parse(path.read_bytes()) for path in Path(enginetune.__file__).parent.rglob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    firsts = [call.args[0] for call in calls if getattr(call.func, "id", None) == "spec_field"]
    named = {first.value for first in firsts if isinstance(first, ast.Constant)}
    assert named - {".".join(path) for path, _, _ in fields_of(TuningJobSpec)} == {"", "template"}
