"""The kernel that looks for values outside their range, and engines in 8 and 16 bits that rely on it."""

import ml_dtypes
import numpy as np
import pytest

from enginetune.device.cuda import Stream
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.watch import Watch
from tests import domain_models as models
from tests.builders import assert_close, candidate, context_for, original
from tests.gpu.test_inductor import CAPTURED
from tests.gpu_contract import to_gpu, to_host
from tests.publishing import published

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("dtype", [np.dtype(each) for each in (*FLOATS, *INTEGERS)], ids=str)
@pytest.mark.parametrize("count", [1, 2047, 2049, 300_001])
def test_the_kernel_finds_one_value_anywhere(dtype, count):
    watch, stream = Watch({"x": (2, 100)}, {"x": dtype}), Stream()

    def is_flagged(values):
        array = GpuArray.empty((count + 1,), dtype)
        array[()] = np.append(values, 0).astype(dtype)  # What lies past the end does not count.
        watch.queue({"x": array[(slice(count),)]}, {}, stream)
        watch.wait()
        return watch.take_flag()

    values = np.random.default_rng(0).integers(2, 100, count, endpoint=True).astype(float)
    odd = [1, 101, *([np.nan, -np.inf] if dtype.name not in INTEGERS else [-3] * (dtype.kind == "i"))]
    for place in {0, count // 2, count - 1}:
        for value in odd:
            assert is_flagged(np.where(np.arange(count) == place, value, values))
        assert not is_flagged(values)


@pytest.mark.usefixtures("shared_programs", "torch")
def test_int8_gives_a_row_beyond_its_calibration_to_the_original(gpu, tmp_path):
    fields = {"samples": {"x": models.normal_readings(192)}, "accuracy": {"maxRelativeError": 0.03}}
    context = context_for(models.anomaly_scores(), tmp_path, gpu, **fields)
    normal = models.normal_readings(512, seed=2)
    odd = normal.copy()
    odd[[3, 500], 5] = 30, -1e6
    with published(context, candidate("int8", 512, 1, "inductor", eight_bit_layers="all", **CAPTURED)) as engine:
        for run in (engine.run, lambda call: to_host(engine.run(to_gpu(call)))):
            counted = engine.original_calls
            before, after = run({"x": normal})["y"], run({"x": odd})["y"]
            assert engine.original_calls == counted + 1
            exact = original(context.model.path, {"x": odd})["y"]
            np.testing.assert_allclose(after[[3, 500]], exact[[3, 500]], rtol=1e-3)
            np.testing.assert_allclose(np.delete(after, [3, 500]), np.delete(before, [3, 500]), rtol=2e-3)


@pytest.mark.usefixtures("torch")
def test_integers_that_become_fp16_are_right_at_every_magnitude(gpu, tmp_path):
    context, rng = context_for(models.counts(), tmp_path, gpu), np.random.default_rng(0)
    with published(context, candidate("fp16", 4)) as engine:
        assert engine.domain.values["counts"].max <= 65504
        for call in ({"counts": rng.integers(0, 2**bits, (4, 32))} for bits in (3, 12, 17, 40)):
            assert_close(engine.run(call), expected := original(context.model.path, call), 0.01)
            assert_close(to_host(engine.run(to_gpu(call))), expected, 0.01)
