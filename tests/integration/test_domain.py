"""A published engine is right for every call that it takes, and refuses only what the job or the model rules out."""

import json

import numpy as np
import pytest

from enginetune.api.domain import ValueRange
from enginetune.api.errors import CallFailedError, CandidateError, InvalidInputsError
from enginetune.api.signature import Signature, TensorSpec
from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.openvino import build
from enginetune.backends.openvino.library import has_instructions_for
from enginetune.device.discover import describe
from enginetune.runtime.guard import Guard, is_within
from tests import domain_models as models
from tests.builders import assert_close, candidate, context_for, original
from tests.publishing import published

WIDTHS = {"width": {"min": 16, "opt": 64, "max": 128}}
RNG = np.random.default_rng(5)
NEEDS_BF16 = pytest.mark.skipif(not has_instructions_for(Precision.BF16), reason="this CPU has no bf16")
BF16 = pytest.param("openvino", "bf16", marks=NEEDS_BF16)
EXACT = [("onnxruntime", "fp32"), ("openvino", "fp32"), ("inductor", "fp32")]
STATIC = {"onnxruntime": {"quantization": "static"}, "openvino": {}}


@pytest.fixture
def publish(tmp_path):
    def publish(graph, backend="onnxruntime", precision="fp32", rows=1, options=None, compiles=False, **fields):
        context = context_for(graph, tmp_path, describe(DeviceKind.CPU), **fields)
        chosen = candidate(precision, rows, 1, backend, **options or {})
        engine = published(context, chosen, draft=backend == "inductor" and not compiles)
        tolerance = 1e-4 if precision == "fp32" else context.spec.accuracy.max_relative_error

        def is_tuned(inputs):
            before = engine.original_calls
            assert_close(engine.run(inputs), original(context.spec.model.uri, inputs), tolerance)
            return engine.original_calls == before

        engine.is_tuned, engine.exact = is_tuned, lambda inputs: original(context.spec.model.uri, inputs)
        return engine

    return publish


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def texts(folder, *lengths):
    (folder := folder / "texts").mkdir()
    for number, length in enumerate(lengths * 4):
        np.savez(folder / f"{number}.npz", tokens=RNG.integers(0, 50, (1, length)))
    return folder


def text(length):
    return {"tokens": RNG.integers(0, 50, (2, length))}


@pytest.mark.parametrize(("backend", "precision"), [*EXACT, BF16])
def test_hashed_ids_of_every_magnitude_run_on_the_tuned_programs(publish, backend, precision):
    engine = publish(models.hashed_ids(), backend, precision, rows=8)
    assert all(engine.is_tuned({"ids": RNG.integers(-(2**bits), 2**bits, (8, 4))}) for bits in (4, 25, 33, 62))


def test_openvino_runs_a_model_whose_samples_have_large_ids(publish):
    engine = publish(models.hashed_ids(), "openvino", rows=8, samples={"ids": RNG.integers(0, 2**40, (64, 4))})
    assert engine.is_tuned({"ids": RNG.integers(0, 2**40, (3, 4))})


def test_integers_that_a_program_rounds_go_to_the_original_which_needs_no_second_file(publish):
    engine = publish(models.seasons(), "openvino", rows=4)
    taken = [
        engine.is_tuned({"days": RNG.integers(2**bits, 2 << bits, (4, 4)), "x": floats(4, 16)}) for bits in (9, 27)
    ]
    assert (taken, list(engine.domain.values)) == ([True, False], ["days"])
    assert engine.is_tuned({"days": np.zeros((1, 4), int), "x": floats(1, 16)})
    assert sorted(path.name for path in engine.folder.iterdir()) == ["model.onnx", "programs.json"]


@pytest.mark.parametrize("backend", STATIC)
def test_a_row_beyond_the_calibration_gets_the_originals_score_and_leaves_the_others_alone(publish, backend):
    samples, limits = {"x": models.normal_readings(192)}, {"maxRelativeError": 0.02}
    engine = publish(models.anomaly_scores(), backend, "int8", 16, STATIC[backend], samples=samples, accuracy=limits)
    normal = models.normal_readings(40, seed=2)
    assert engine.is_tuned({"x": normal})
    odd, rows = normal.copy(), [1, 7, 20, 33, 39]
    odd[rows, 5] = 3, -10, 30, 1e6, np.nan
    counted = engine.original_calls
    before, after, exact = engine.run({"x": normal})["y"], engine.run({"x": odd})["y"], engine.exact({"x": odd})["y"]
    np.testing.assert_allclose(after[rows], exact[rows], rtol=1e-4)
    np.testing.assert_allclose(np.delete(after, rows), np.delete(before, rows), rtol=1e-6)
    assert engine.original_calls == counted + 3
    assert not engine.is_tuned({"x": odd[7:8]})
    # Each of these values is ordinary, and a whole row of them is not.
    assert not any(engine.is_tuned({"x": np.clip(2.5 * row[None], -1, 1)}) for row in normal)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((1, 40), 0, "float32"), ((900, 3, 50), 0, "float16"), ((30, 7, 2), 1, "float64")]
)
def test_the_guard_finds_the_row_that_spreads_too_widely(shape, axis, dtype):
    spec = TensorSpec(name="x", dtype=dtype, shape=list(shape), batch_axis=axis)
    ranges = {"x": ValueRange(min=99, max=101, centre=100, spread=0.8)}
    guard, x = Guard(ranges, Signature(inputs=[spec], outputs=[])), RNG.uniform(99, 101, shape).astype(dtype)
    assert guard.admits({"x": x})
    x.swapaxes(0, axis)[-1] = 100.9
    assert not guard.admits({"x": x})
    assert np.flatnonzero(guard.outside({"x": x})).tolist() == [shape[axis] - 1]


@pytest.mark.parametrize("count", [5, 300_001])
def test_far_bounds_hold_for_each_value_and_not_for_their_sum(count):
    spec, x = TensorSpec(name="x", dtype="float32", shape=[count]), floats(count)
    guard = Guard({"x": ValueRange(min=-4000, max=5000, is_far=True)}, Signature(inputs=[spec], outputs=[]))
    for value, is_inside in ((1, True), (5000, True), (-4001, False), (3e38, False), (np.nan, False)):
        x[-2:] = value
        assert guard.admits({"x": x}) == is_inside


@NEEDS_BF16
def test_16_bits_take_values_only_as_far_as_they_were_checked(publish):
    samples, limits = {"x": models.normal_readings(24)}, {"maxRelativeError": 0.05}
    engine = publish(models.anomaly_scores(), "openvino", "bf16", samples=samples, accuracy=limits)
    assert [engine.is_tuned({"x": scale * models.normal_readings(1)}) for scale in (900, 1e6)] == [True, False]
    assert engine.domain.values["x"].is_far


def test_a_division_by_zero_fails_as_in_the_original(publish):
    engine, ones = publish(models.averages(), "openvino", rows=2), np.ones((2, 4), int)
    assert engine.is_tuned({"totals": 7 * ones, "counts": -5 * ones})
    with pytest.raises(CallFailedError, match="by zero"):
        engine.run({"totals": 7 * ones, "counts": np.eye(2, 4, dtype=int)})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
@pytest.mark.parametrize("count", [5, 40_000, 300_001])
def test_the_guard_finds_one_value_in_an_array_of_any_size(dtype, count):
    values = RNG.integers(2, 100, count, endpoint=True).astype(dtype)
    assert is_within(values, 2, 100)
    for odd in (1, 101, *[np.nan] * (dtype is not np.int64)):
        values[-1] = odd
        assert not is_within(values, 2, 100)
        assert not is_within(values[::-2], 2, 100)


@pytest.mark.parametrize(("low", "high"), [(-3, 5), (0, 5), (-3, 0), (-np.inf, 5), (-3, np.inf)])
@pytest.mark.parametrize("signs", [(-1, 1), (0, 1), (-1, -0.5)])
def test_the_guard_is_exact_on_many_floats_around_zero(low, high, signs):
    values = RNG.uniform(*signs, 40_000).astype(np.float32).clip(low, high)
    ends = np.array([-3, -0.0, 0, 5], np.float32)
    beside = [np.nextafter(ends, np.float32(side)) for side in (-9, 9)]
    for odd in np.concatenate([ends, *beside, np.array([np.nan, -np.nan, np.inf, -np.inf], np.float32)]):
        values[12_345] = odd
        assert is_within(values, low, high) == is_within(values[::-1], low, high) == (low <= odd <= high), odd


@pytest.mark.parametrize(("backend", "precision"), EXACT)
def test_an_exact_program_gets_no_guard(publish, backend, precision):
    engine = publish(models.anomaly_scores(), backend, precision, samples={"x": models.normal_readings(24)})
    assert engine.is_tuned({"x": 30 * floats(1, 64)})
    assert not engine.domain.needs_original


@pytest.mark.parametrize(("backend", "precision"), [*EXACT, BF16])
def test_a_pool_that_rounds_up_is_right_at_every_width(publish, backend, precision):
    engine = publish(models.ceil_max_pool(), backend, precision, dims=WIDTHS)
    assert all(engine.is_tuned({"x": floats(1, 3, 8, width)}) for width in range(16, 129))


def test_a_program_that_is_wrong_only_between_the_three_shapes_is_dropped(publish, monkeypatch):
    monkeypatch.setattr(build, "_rounds_up", lambda _: False)
    with pytest.raises(CandidateError, match=r"has another shape .* at width=65"):
        publish(models.ceil_max_pool(), "openvino", dims=WIDTHS)


@pytest.mark.usefixtures("shared_programs")
@pytest.mark.parametrize(("backend", "precision"), EXACT)
def test_resizing_is_right_at_every_width(publish, backend, precision):
    engine = publish(models.resize_at_middle_widths(), backend, precision, compiles=True, dims=WIDTHS)
    assert all(engine.is_tuned({"x": floats(1, 3, 8, width)}) for width in range(16, 129))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_texts_run_tuned_up_to_the_models_own_limit(publish, tmp_path, backend):
    pinned = {"pin_dimensions": "1"}
    engine = publish(models.tagger(300), backend, rows=2, options=pinned, samples=texts(tmp_path, 4, 7, 12))
    assert engine.signature.dims["length"].max == 12
    assert all(engine.is_tuned(text(length)) for length in (1, 13, 299, 300))
    with pytest.raises(InvalidInputsError, match=r"length is 301 .* serves 1 to 300"):
        engine.run(text(301))
    assert not (engine.folder / "original").exists()


@pytest.mark.parametrize(("slices", "longest"), [(False, 8194), (True, 8192)])
def test_a_long_table_of_positions_is_a_limit_too(publish, tmp_path, slices, longest):
    engine = publish(models.tagger(8194, slices=slices), samples=texts(tmp_path, 4, 12))
    assert engine.is_tuned(text(longest))
    with pytest.raises(InvalidInputsError, match=f"serves 1 to {longest}"):
        engine.run(text(longest + 1))


def test_without_a_limit_the_original_answers_the_longest_texts(publish, tmp_path):
    engine = publish(models.tagger(), options={"pin_dimensions": "1"}, samples=texts(tmp_path, 4, 7, 12))
    assert [engine.is_tuned(text(length)) for length in (512, 513, 5000)] == [True, False, False]


def test_an_engine_that_is_the_original_takes_any_size_itself(publish, tmp_path):
    engine = publish(models.tagger(), samples=texts(tmp_path, 9))
    assert all(engine.is_tuned(text(length)) for length in (1, 9, 5000))
    assert not json.loads((engine.folder / "programs.json").read_text())["hasOriginal"]


def test_only_the_jobs_own_range_refuses(publish, tmp_path):
    engine = publish(models.tagger(), samples=texts(tmp_path, 4, 12), dims={"length": {"min": 2, "opt": 8, "max": 20}})
    with pytest.raises(InvalidInputsError, match=r"length is 21 .* tuned for 2 to 20"):
        engine.run(text(21))


def test_pictures_of_other_sizes_than_the_samples_go_to_the_original(publish):
    samples = {"x": floats(12, 3, 8, 32)}
    engine = publish(models.ceil_max_pool(), "openvino", options={"pin_dimensions": "1"}, samples=samples)
    assert [engine.is_tuned({"x": floats(3, 3, 8, width)}) for width in (32, 5, 77)] == [True, False, False]
    engine.warm_up({"x": floats(1, 3, 8, 40)})


@pytest.mark.parametrize("has_samples", [False, True])
def test_inputs_that_are_matched_with_each_other_take_any_numbers_of_rows(publish, has_samples):
    samples = {"texts": floats(24, 8), "images": floats(24, 12)} if has_samples else None
    engine = publish(models.two_towers(matches=True), "openvino", samples=samples)
    assert list(engine.signature.dims) == ["text_batch", "image_batch"]
    calls = [{"texts": floats(a, 8), "images": floats(b, 12)} for a, b in ((1, 1), (5, 2), (2, 16), (100, 3))]
    assert list(map(engine.is_tuned, calls)) == [True, True, True, False]


def test_inputs_that_are_batched_together_may_still_differ_in_their_rows(publish):
    engine = publish(models.two_towers(matches=False), rows=4)
    calls = [{"texts": floats(a, 8), "images": floats(b, 12)} for a, b in ((9, 9), (5, 2), (1, 7))]
    assert list(map(engine.is_tuned, calls)) == [True, False, False]
