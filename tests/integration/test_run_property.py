"""A tuned engine gives the original's outputs at any batch size, and at any shape inside its ranges."""

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

import enginetune
from enginetune.api.errors import InvalidInputsError
from tests.models import write_model

SEEDS = st.integers(0, 2**32 - 1).map(np.random.default_rng)
ROWS = st.integers(1, 20)


def tuned(name, folder, dims):
    """The engine, tuned for batches of 4 so that others are split or padded, and the original."""
    path = write_model(name, folder)
    spec = {
        "model": {"uri": str(path)},
        "inputs": {"dims": dims},
        "search": {"batchSizes": [4]},
        "budget": {"trials": 3, "time": "15s"},
    }
    status = enginetune.tune({"metadata": {"name": "property"}, "spec": spec}, output=folder / "output", target="cpu")
    with enginetune.load(status.targets[0].best.uri) as engine:
        yield engine, ort.InferenceSession(path)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    yield from tuned("token_ids", tmp_path_factory.mktemp("text"), {"seq": {"min": 2, "opt": 16, "max": 48}})


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    dims = {"height": {"min": 4, "opt": 16, "max": 32}, "width": {"min": 8, "opt": 8, "max": 24}}
    yield from tuned("multi_dynamic_axes", tmp_path_factory.mktemp("image"), dims)


def tokens(rng, rows, length):
    mask = np.arange(length) < rng.integers(1, length + 1, (rows, 1))
    ids = rng.integers(0, 100, (rows, length))
    return {"input_ids": ids, "token_type_ids": rng.integers(0, 2, ids.shape), "attention_mask": mask.astype(np.int64)}


def assert_each_row_agrees(engine, original, inputs):
    found, [wanted] = engine.run(inputs)["y"], original.run(None, inputs)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    for row, expected in zip(found, wanted, strict=True):
        assert np.linalg.norm(row - expected) <= 0.01 * np.linalg.norm(expected)


@given(rng=SEEDS, rows=ROWS, length=st.integers(2, 48))
def test_padded_text(text, rng, rows, length):
    assert_each_row_agrees(*text, tokens(rng, rows, length))


@given(rng=SEEDS, rows=ROWS, height=st.integers(1, 8), width=st.integers(2, 6), order=st.sampled_from("CF"))
def test_images_in_any_memory_layout(image, rng, rows, height, width, order):
    pixels = rng.standard_normal((rows, 3, 4 * height, 4 * width), np.float32)
    assert_each_row_agrees(*image, {"x": np.asarray(pixels, order=order)})


@given(rng=SEEDS, rows=ROWS, length=st.just(1) | st.integers(49, 100))
def test_a_shape_outside_the_range_names_the_range(text, rng, rows, length):
    with pytest.raises(InvalidInputsError, match=f"seq is {length} .* 2 to 48"):
        text[0].run(tokens(rng, rows, length))
