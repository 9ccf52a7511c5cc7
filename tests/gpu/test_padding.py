"""Packed tokens on a GPU, with the kernel for attention and a CUDA graph for each variant."""

import pytest

from enginetune.api.spec import DeviceKind
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from tests.builders import assert_close, original
from tests.encoders import FAMILIES, padded_call
from tests.gpu.test_inductor import CAPTURED
from tests.integration import test_padding
from tests.integration.test_padding import LENGTHS, opened

prepared = test_padding.prepared


class TestPacking(test_padding.TestPacking):
    device, precision, tolerance, options, compiled = DeviceKind.CUDA, "fp16", 0.01, CAPTURED, tuple(FAMILIES)

    def check_on_device(self, engine, context):
        report = AccuracyCheck(context.model, Purpose.HOLDOUT).check((engine.run, 1), variants_of=engine)
        assert report.outputs[0].relative_error < self.tolerance
        with engine.resident(padded_call([9], 20)) as batch:
            batch.write(call := padded_call([17], 20, seed=1))
            batch.run()
            assert_close(batch.read(), original(context.model.path, call), self.tolerance)


@pytest.mark.parametrize(("backend", "options"), [("onnxruntime", {}), ("inductor", CAPTURED | {"dynamic_batch": "1"})])
def test_rows_are_regrouped_for_gpu_tensors_too(prepared, torch, backend, options):
    context, call = prepared("bert", "mean", DeviceKind.CUDA), padded_call(LENGTHS * 3)
    with opened(context, "fp32", 8, 2, backend, token_budget="256", **options) as engine:
        assert_close(engine.run(call), expected := original(context.model.path, call), 1e-3)
        answer = engine.run({name: torch.from_numpy(array).cuda() for name, array in call.items()})
        assert_close({"y": torch.from_dlpack(answer["y"]).cpu().numpy()}, expected, 1e-3)
