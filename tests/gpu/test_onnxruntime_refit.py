"""Refit on ONNX Runtime's CUDA provider."""

import pytest

from enginetune.api.spec import DeviceKind
from enginetune.device import cuda
from enginetune.runtime.cuda.transfer import upload
from tests.refit_contract import RefitContract, new_weights


def on_gpu(weights):
    stream = cuda.Stream()
    tensors = {name: cuda.Buffer.holding(array.shape, array.dtype) for name, array in weights.items()}
    for name, tensor in tensors.items():
        upload(weights[name], tensor, stream)
    stream.wait()
    return tensors


class TestExact(RefitContract):
    device = DeviceKind.CUDA

    def test_weights_on_the_gpu_are_taken_without_allocating_again(self, engine, answers_like, monkeypatch):
        first, second = on_gpu(new_weights(0)), on_gpu(new_weights(1))
        engine.refit(first)
        answers_like(new_weights(0))
        monkeypatch.setattr(cuda.Buffer, "__init__", lambda *_: pytest.fail("it allocated"))
        engine.refit(second)
        answers_like(new_weights(1))


class TestCapturedFp16(TestExact):
    precision = "fp16"
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1"}
