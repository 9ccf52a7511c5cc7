"""Each model of tests/models.py gives its right result through the `enginetune tune` command.

What concerns fp16 and CUDA graphs needs a GPU, and is in tests/gpu.
"""

import json
import re

import numpy as np
import onnxruntime as ort
import pytest

import enginetune
from enginetune.api.errors import InvalidInputsError
from tests import engines
from tests.models import write_model

BRIEF = ["--target", "cpu", "--trials", "2"]
RNG = np.random.default_rng(0)


class Tuned:
    def __init__(self, name, folder, flags):
        self.path = write_model(name, folder)
        self.output = folder / "output"
        ended = engines.enginetune("tune", self.path, "--output", self.output, "--json", *BRIEF, *flags)
        assert "Traceback" not in ended.err
        self.exit_status, self.stderr, self.status = ended.status, ended.err, json.loads(ended.out)

    @property
    def notes(self):
        return " ".join(self.status["model"]["notes"] + self.status["targets"][0]["notes"])

    @property
    def best(self):
        assert self.exit_status == 0, self.stderr
        return self.status["targets"][0]["best"]

    def run(self, inputs):
        with enginetune.load(self.best["uri"]) as engine:
            return engine.run(inputs)

    def assert_like_the_original(self, inputs, left_out=()):
        outputs = self.run({name: array for name, array in inputs.items() if name not in left_out})
        for found, wanted in zip(outputs.values(), ort.InferenceSession(self.path).run(None, inputs), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            assert np.linalg.norm(found - wanted) <= 0.01 * np.linalg.norm(wanted)


@pytest.fixture
def tune(tmp_path):
    return lambda name, *flags: Tuned(name, tmp_path, flags)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("external_data_missing", r"model\.onnx_data, which is missing"),
        ("ir_too_new", r"IR version 99, but .* supports up to \d+"),
        ("lfs_pointer", "git lfs pull"),
        ("multi_dynamic_axes", r"--dim height and --dim width"),
        ("scalar_inputs", r"--value k"),
        ("token_ids", r"--dim seq"),
    ],
)
def test_what_only_the_user_can_mend_is_asked_for_before_any_trial(tune, name, message):
    tuned = tune(name)
    assert (tuned.exit_status, tuned.status["targets"]) == (2, [])
    assert re.search(message, " ".join(tuned.stderr.split()))


def test_control_cnn(tune):
    tuned = tune("control_cnn", "--batch-size", "8")
    assert (tuned.best["batchSize"], tuned.best["accuracy"]["data"]) == (8, "synthetic")
    tuned.assert_like_the_original({"x": floats(11, 3, 32, 32)})


def test_fp16_overflow_nan(tune):
    tune("fp16_overflow_nan").assert_like_the_original({"x": floats(5, 64)})


def test_token_ids(tune):
    ids = RNG.integers(0, 100, (3, 64))
    inputs = {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": np.tri(3, 64, 9, np.int64)}
    tune("token_ids", "--dim", "seq=1:16:64").assert_like_the_original(inputs)


def test_external_data(tune):
    tuned = tune("external_data")
    tuned.assert_like_the_original(inputs := {"x": floats(5, 64)})
    before = tuned.run(inputs)
    tuned.path.with_name("model.onnx_data").unlink()
    np.testing.assert_array_equal(tuned.run(inputs)["y"], before["y"])


def test_control_flow(tune):
    tuned = tune("control_flow")
    assert "branch of the node chosen" in tuned.notes
    for level in (0, 5):
        tuned.assert_like_the_original({"x": floats(1, 32) + level})


def test_fixed_batch(tune):
    tuned = tune("fixed_batch", "--goal", "throughput", "--concurrency", "1")
    assert tuned.best["batchSize"] == 1
    assert "batch 1 only: the model has no dynamic batch axis" in tuned.notes
    tuned.assert_like_the_original({"x": floats(1, 3, 32, 32)})


def test_multi_dynamic_axes(tune):
    tuned = tune("multi_dynamic_axes", "--dim", "height=8:16:32", "--dim", "width=4:24:48")
    tuned.assert_like_the_original({"x": floats(2, 3, 28, 4)})
    with pytest.raises(InvalidInputsError, match="8 to 32"):
        tuned.run({"x": floats(1, 3, 4, 4)})


def test_scalar_inputs(tune):
    settings = {"temperature": np.array(0.7, np.float32), "normalise": np.array(True), "k": np.array(3)}
    tuned = tune("scalar_inputs", "--value", "k=3", "--batch-size", "4")
    tuned.assert_like_the_original({"x": floats(6, 64), **settings}, left_out=["k"])


def test_contrib_op(tune):
    tuned = tune("contrib_op")
    assert tuned.best["backend"] == "onnxruntime"
    assert "com.microsoft::FusedGemm" in tuned.notes
    tuned.assert_like_the_original({"x": floats(5, 64)})
