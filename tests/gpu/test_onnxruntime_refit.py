"""Refit on ONNX Runtime's CUDA provider."""

import pytest

from enginetune.api.errors import InvalidInputsError
from enginetune.api.spec import DeviceKind
from enginetune.device import cuda
from enginetune.tuning.measure.builder import on_gpu
from tests.refit_contract import RefitContract, new_weights


class TestExact(RefitContract):
    device = DeviceKind.CUDA

    def test_weights_on_the_gpu_are_taken_without_allocating_again(self, engine, answers_like, monkeypatch):
        first, second = on_gpu(new_weights(0)), on_gpu(new_weights(1))
        engine.refit(first)
        answers_like(new_weights(0))
        monkeypatch.setattr(cuda.Buffer, "__init__", lambda *_: pytest.fail("it allocated"))
        engine.refit(second)
        answers_like(new_weights(1))

    def test_parameters_on_the_gpu_are_taken_in_any_layout(self, engine, answers_like, torch):
        given = {name: torch.from_numpy(array).cuda() for name, array in new_weights(0).items()}
        given["y_w"] = given["y_w"].T.contiguous().T
        engine.refit({name: torch.nn.Parameter(tensor) for name, tensor in given.items()})
        answers_like(new_weights(0))

    @pytest.mark.parametrize("is_current", [True, False])
    def test_weights_that_another_stream_is_still_writing_are_waited_for(self, engine, answers_like, torch, is_current):
        engine.refit(on_gpu(new_weights(1)))  # The first refit allocates, which could wait for every stream by chance.
        ready = {name: torch.from_numpy(array).cuda() for name, array in new_weights(0).items()}
        late = {name: torch.zeros_like(tensor) for name, tensor in ready.items()}
        torch.cuda.synchronize()
        with torch.cuda.stream(writer := torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            for name, tensor in late.items():
                tensor.copy_(ready[name])
        with torch.cuda.stream(writer if is_current else torch.cuda.default_stream()):
            engine.refit(late)
        answers_like(new_weights(0))

    def test_a_gpu_weight_of_integers_changes_nothing(self, engine, answers_like, torch):
        with pytest.raises(InvalidInputsError, match="give floating point"):
            engine.refit(on_gpu(new_weights(0, "c1_w")) | {"y_b": torch.arange(10, device="cuda")})
        answers_like({})


class TestCapturedFp16(TestExact):
    precision = "fp16"
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1"}
