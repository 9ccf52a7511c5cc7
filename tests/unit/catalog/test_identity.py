"""What makes two engines the same model, and what makes one unfit to replace the other."""

import pytest

from enginetune.api.engine import ModelIdentity
from enginetune.api.errors import InvalidSpecError
from enginetune.api.identity import derived_identity
from enginetune.api.signature import Signature
from enginetune.api.spec import ModelSource
from enginetune.catalog.rules.admission import Arrival, decide, name_conflict
from enginetune.catalog.rules.listing import Listing
from enginetune.catalog.rules.regression import breaking_changes
from enginetune.cli.python.tuning import LocalJob
from enginetune.runtime.stored import catalog_spec
from tests.engines import entry, record


@pytest.mark.parametrize(
    ("uri", "name", "version"),
    [
        ("s3://models/fraud/v1/model.onnx", "fraud", "v1"),
        ("/data/churn/V2.1/onnx/model_fp16.onnx", "churn", "V2.1"),
        ("pvc://claim/triton/ranker/3/model.onnx", "ranker", "3"),
        ("gs://b/fraud-2026-12-20.onnx", "fraud", "2026-12-20"),
        ("gs://b/fraud_20261220T0300.onnx", "fraud", "20261220T0300"),
        ("gs://b/2026-W52_fraud.onnx", "fraud", "2026-W52"),
        ("gs://b/fraud/date=2026-12-20/model.onnx", "fraud", "2026-12-20"),
        ("gs://b/fraud/model-2026-52.onnx", "fraud", "2026-52"),
        ("/runs/ner/checkpoint-500/model.safetensors", "ner", "checkpoint-500"),
        ("https://host/spam/latest/best.onnx?token=v1", "spam", None),
        ("s3://b/spam/0123456789abcdef0123456789abcdef/artifacts/model/model.onnx", "spam", None),
        ("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "all-MiniLM-L6-v2", None),
        ("hf://owner/embed@refs/pr/3/onnx/model.onnx", "embed", None),
        ("hf://owner/embed-2024-05-13@main/model.onnx", "embed-2024-05-13", None),
        ("/models/resnet50-v1-7.onnx", "resnet50-v1-7", None),
        ("/models/vit-2048-16.onnx", "vit-2048-16", None),
        ("s3://models/v1/model.onnx", "model", "v1"),
        ("s3://b/fraud/v1.0.0-rc1/saved_model/best_model.onnx", "fraud", "v1.0.0-rc1"),
        ("s3://b/fraud/v2b/3fa9c2d/pytorch_model.onnx", "fraud", "v2b"),
        ("s3://b/fraud/year=2026/month=12/day=27/model.onnx", "fraud", "2026-12-27"),
        ("s3://b/fraud/2026-12-27T03:00:00.123Z/model.onnx", "fraud", "2026-12-27T03:00:00.123Z"),
        ("s3://b/ner/v2/checkpoint-100/model.onnx", "ner", "v2-checkpoint-100"),
        ("s3://b/faded1/model.onnx", "faded1", None),
    ],
)
def test_a_derived_name_skips_versions_and_dates(uri, name, version):
    assert derived_identity(uri) == (name, version)


def conflict(first, second, **named):
    """Returns what the catalog says to a job of the second URI, after one of the first has made an engine."""

    def identity(uri):
        name, version = derived_identity(uri)
        return ModelIdentity(name=name, version=version, digest=uri)

    known = decide(Listing(), Arrival(entry("first", model=identity(first)), source=ModelSource(uri=first)))
    return name_conflict([known], known.spec.source, ModelSource(uri=second, **named), identity(second))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/m/ner--en.onnx", "/m/pos--en.onnx"),
        ("/m/a1b2c3d4.onnx", "/m/ffee0099.onnx"),
        ("/m/model_a.onnx", "/m/model_b.onnx"),
        ("s3://b/cats/encoder.onnx", "s3://b/dogs/encoder.onnx"),
        ("s3://b/churn/customer=17/model.onnx", "s3://b/churn/customer=18/model.onnx"),
        ("hf://one/embed", "hf://other/embed"),
        ("/m/fraud.pt2", "/m/fraud-v2.pt2"),
        ("/m/fraud_v1.onnx", "/m/fraud_v2.onnx"),
    ],
)
def test_sources_that_may_or_may_not_be_one_model_must_give_a_name(first, second):
    assert "Set spec.model.name" in conflict(first, second)
    assert conflict(first, second, name="chosen") is None


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("s3://b/fraud/v1/model.onnx", "s3://b/fraud/v2/model.onnx"),
        ("s3://b/fraud/v1/model.onnx", "s3://b/fraud/latest/model.onnx"),
        ("/m/fraud-2026-12-20.onnx", "/m/fraud-2026-12-27.onnx"),
        ("/runs/ner/checkpoint-500/model.safetensors", "/runs/ner/checkpoint-1000/model.safetensors"),
        ("https://host/spam.onnx?token=a", "https://host/spam.onnx?token=b"),
        ("hf://owner/embed@1a2b3c4", "hf://owner/embed@main"),
        ("hf://owner/embed-v1", "hf://owner/embed-v2"),
        ("/m/fraud.onnx", "/m/churn.onnx"),
    ],
)
def test_plain_versions_and_plainly_different_models_need_no_name(first, second):
    assert conflict(first, second) is None


def test_a_bare_models_job_is_named_after_the_model():
    assert LocalJob.of("fraud/v1/model.onnx", None, {}).job.metadata.name == "fraud"
    assert LocalJob.of("x.onnx", None, {"model_name": "Re.Ranker"}).job.metadata.name == "re-ranker"


@pytest.mark.parametrize(("field", "value"), [("name", "a/b"), ("name", "a@1"), ("name", ""), ("version", 1.10)])
def test_a_name_that_commands_could_not_take_is_refused(field, value):
    with pytest.raises(InvalidSpecError, match=f"model.{field}"):
        LocalJob.of({"spec": {"model": {"uri": "m.onnx", field: value}}}, None, {})


def tensor(name, *shape, dtype="float32", batch_axis=0):
    return {"name": name, "dtype": dtype, "shape": list(shape), "batchAxis": batch_axis}


def engine(digest, **changes):
    seq = {"seq": {"min": 1, "opt": 16, "max": 256}}
    usual = {"inputs": [tensor("x", "n", "seq", 8)], "outputs": [tensor("y", "n", 2)], "batchDim": "n", "dims": seq}
    signature = Signature.model_validate(usual | changes)
    return record(signature=signature, shapes=signature.dims, model={"name": "m", "digest": digest})


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"inputs": [tensor("features", "n", "seq", 8)]}, "it lacks the input x"),
        ({"inputs": [tensor("x", "n", "seq", 9)]}, "its input x is float32[n, seq, 9], not float32[n, seq, 8]"),
        ({"outputs": [tensor("y", "n", 3)]}, "its output y is float32[n, 3]"),
        ({"outputs": [tensor("y", "n", 2, dtype="float16")]}, "its output y is float16"),
        ({"outputs": [tensor("y", "n", 2), tensor("z", "n")]}, "it has a further output, z"),
        ({"dims": {"seq": 16}}, "it serves seq at 16, not at 1 to 256"),
        ({"inputs": [tensor("x", "n", 16, 8)], "dims": {}}, "it serves seq at 16, not at 1 to 256"),
        (
            {"inputs": [tensor("x", 1, "seq", 8, batch_axis=None)], "batchDim": None},
            "it serves n at 1, not at any size",
        ),
    ],
)
def test_what_callers_would_trip_over_is_named(changes, problem):
    old, new = engine("a"), engine("b", **changes)
    assert breaking_changes(old, new)[0].startswith(problem)
    assert breaking_changes(*(catalog_spec(each, "uri", "digest") for each in (old, new)))


def test_wider_ranges_and_renamed_axes_break_nothing():
    wider = {"inputs": [tensor("x", "b", "t", 8)], "batchDim": "b", "dims": {"t": {"min": 1, "opt": 8, "max": 512}}}
    assert breaking_changes(engine("a"), engine("b", **wider)) == []


def test_losing_the_pipeline_breaks_callers_and_gaining_one_does_not():
    plain, classifier = engine("a"), engine("b").replace(pipeline="classification")
    assert breaking_changes(classifier, plain) == ["it lacks the pipeline for classification"]
    assert breaking_changes(plain, classifier) == []
