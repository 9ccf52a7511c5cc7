"""What every back end on a GPU has to do with tensors that are there: PyTorch's, or a stand-in's without a GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import onnx
import pytest

from enginetune.api.domain import Domain, ValueRange
from enginetune.api.errors import InvalidInputsError
from enginetune.api.spec import DeviceKind, Io
from enginetune.device import cuda
from enginetune.device.discover import describe
from enginetune.runtime.cuda import exchange, transfer
from enginetune.runtime.cuda.dlpack import GpuTensor
from enginetune.runtime.programs import Programs
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.variants import Use
from enginetune.tuning.measure.workloads import workload
from tests import traps
from tests.backend_contract import BackendContract, images, tokens
from tests.builders import assert_close, candidate, context_for, original, tuning_context
from tests.doubles.foreign_tensor import ForeignTensor
from tests.doubles.host_cuda import HostCuda


def to_gpu(arrays):
    if isinstance(cuda.runtime, HostCuda):
        return {name: ForeignTensor(array) for name, array in arrays.items()}
    import torch

    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def to_host(tensors):
    assert {tensor.__dlpack_device__() for tensor in tensors.values()} == {(2, 0)}
    if isinstance(cuda.runtime, HostCuda):
        return {name: np.asarray(tensor) for name, tensor in tensors.items()}
    import torch

    return {name: torch.from_dlpack(tensor).cpu().numpy() for name, tensor in tensors.items()}


class GpuContract(BackendContract):
    device = DeviceKind.CUDA

    def test_gpu_tensors_of_any_number_of_rows_give_gpu_tensors_that_outlive_the_engine(self, load):
        engine, expected = load("control_cnn")
        calls = [images(rows, seed) for seed, rows in enumerate([4, 4, 1, 3, 9, 4])]
        answers = [engine.run(to_gpu(call)) for call in calls]
        engine.close()
        for call, answer in zip(calls, answers, strict=True):
            assert_close(to_host(answer), expected(call))

    def test_outputs_in_pinned_memory_outlive_later_calls_and_the_engine(self, load, monkeypatch):
        monkeypatch.setattr(transfer, "_HANDOVER_BYTES", 1)
        engine, expected = load("control_cnn")
        answers = []
        for seed in range(7):
            engine.run(images(4, seed + 7))
            answers.append(engine.run(images(4, seed)))
        engine.close()
        for seed, answer in enumerate(answers):
            assert_close(answer, expected(images(4, seed)))

    def test_gpu_tensors_need_not_be_contiguous_or_of_the_models_type(self, load):
        engine, expected = load("control_cnn")
        turned = images(4)["x"].astype(np.float16).transpose(0, 1, 3, 2)
        for x in (turned, turned.astype(np.float32), turned.astype(np.float64), turned.astype(np.int8)):
            assert_close(to_host(engine.run(to_gpu({"x": x}))), expected({"x": x.astype(np.float32, order="C")}))

    def test_threads_may_mix_gpu_tensors_with_host_arrays(self, load):
        engine, expected = load("token_ids", concurrency=2)
        calls = [tokens(1 + seed % 6, [8, 20, 40][seed % 3], seed) for seed in range(24)]

        def answer(call):
            return to_host(engine.run(to_gpu(call) | {"attention_mask": call["attention_mask"]}))

        with ThreadPoolExecutor(6) as pool:
            for call, got in zip(calls, pool.map(answer, calls), strict=True):
                assert_close(got, expected(call))

    def test_a_gpu_tensor_is_checked_like_a_host_array(self, load):
        engine, _ = load("token_ids")
        call = tokens(4, 32)
        with pytest.raises(InvalidInputsError, match=r"seq is 65 .* tuned for 2 to 64"):
            engine.run(to_gpu(tokens(4, 65)))
        with pytest.raises(InvalidInputsError, match="'input_ids' holds 1"):
            engine.run(to_gpu(call | {"input_ids": call["input_ids"] + 100}))
        with pytest.raises(InvalidInputsError, match="float64 values that do not fit"):
            engine.run(to_gpu(call | {"token_type_ids": call["token_type_ids"] / 2}))
        with pytest.raises(InvalidInputsError, match=r"'input_ids' cannot be read on the GPU: .*complex"):
            engine.run(to_gpu(call | {"input_ids": call["input_ids"] * 1j}))

    @pytest.mark.parametrize("place", ["host", "gpu", "resident"])
    def test_only_the_rows_outside_a_range_of_values_go_to_the_original(self, tmp_path, place):
        context = tuning_context("control_cnn", tmp_path, self.device)
        builder, domain = Builder(context), Domain(values={"x": ValueRange(min=-8, max=8)})
        build = builder.build(candidate("fp32", 8, 1, self.backend, **self.options))
        build = replace(build, programs=Programs(has_original=True, domain=domain))
        with builder.open(build, Use.SERVICE) as engine, ExitStack() as stack:
            batch = stack.enter_context(engine.resident(images(8))) if place == "resident" else None

            def run(call):
                if not batch:
                    return engine.run(call) if place == "host" else to_host(engine.run(to_gpu(call)))
                batch.write(call)
                batch.run()
                return batch.read()

            for seed, (rows, counted) in enumerate([([], 0), ([0], 1), ([], 1), ([2, 7], 2), (list(range(8)), 3)]):
                call = images(8 if batch else 11, seed)
                call["x"][rows, -1, -1, -1] = 50 * (-1) ** seed
                assert_close(run(call), original(context.model.path, call))
                assert engine.original_calls == counted

    def test_a_setting_on_the_gpu_can_change_the_shape_of_an_output(self, load):
        engine, expected = load("scalar_inputs", batch_size=1)
        call = {"x": np.random.default_rng(0).normal(size=(1, 64)).astype(np.float32)}
        call |= {"temperature": np.array(0.7, np.float32), "normalise": np.array(True)}
        for k in (np.array(3), np.array(7)):
            assert_close(to_host(engine.run(to_gpu(call | {"k": k}))), expected(call | {"k": k}))

    @pytest.mark.parametrize("tensors", [False, True])
    def test_a_sequence_keeps_its_cache_on_the_gpu(self, tmp_path, tensors, monkeypatch):
        traps.cache_axis_plus_one(path := tmp_path / "decoder.onnx")
        dims = {"past_sequence_length": (0, 8, 24), "sequence_length": (1, 1, 6)}
        dims = {axis: dict(zip(("min", "opt", "max"), sizes, strict=True)) for axis, sizes in dims.items()}
        fields = {"dims": dims, "state": {"past_*": "present_*"}, "search": {"batchSizes": [4]}}
        builder = Builder(context_for(onnx.load(path), tmp_path, describe(self.device), **fields))
        built = builder.build(candidate("fp32", 4, 1, self.backend, **self.options))
        uploaded, upload = [], exchange.upload
        monkeypatch.setattr(
            exchange, "upload", lambda array, *rest: uploaded.append(array.size) or upload(array, *rest)
        )
        cache = {name: np.zeros((3, 4, 0, 16), np.float32) for name in ("past_key", "past_value")}
        ids = tokens(3, 4)["input_ids"]
        with builder.open(built, Use.SERVICE) as engine, engine.sequence() as steps:
            uploaded[:] = []
            for length in range(4, 12):
                call = {"input_ids": ids, "attention_mask": np.ones((3, length), int)}
                right = original(path, call | cache)
                assert_close(
                    to_host(steps.run(to_gpu(call))) if tensors else steps.run(call), {"logits": right["logits"]}
                )
                cache = {"past_key": right["present_key"], "past_value": right["present_value"]}
                ids = right["logits"][:, -1:].argmax(-1)
            assert_close(to_host({name: GpuTensor(array) for name, array in steps.state.items()}), cache)
            assert 0 < max(uploaded) < 3 * 4 * 16
            call = {"input_ids": ids, "attention_mask": np.ones((3, 12), int)}
            with engine.sequence(cache) as resumed:
                assert_close(resumed.run(call), {"logits": original(path, call | cache)["logits"]})
            with workload(engine, call | cache, Io.HOST).calls() as (timed,):
                uploaded[:] = []
                assert_close(timed(), timed())
        assert 0 < max(uploaded) < 3 * 4 * 16
