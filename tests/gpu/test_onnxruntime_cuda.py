"""The back-end contract for ONNX Runtime on CUDA, and what only a GPU can get wrong."""

import subprocess
import sys

import numpy as np
import psutil
import pytest

import enginetune
from enginetune.api.signature import CallRules
from enginetune.api.spec import BackendName, DeviceKind, Precision
from enginetune.backends.base import LoadRequest
from enginetune.device.cuda import Buffer, Stream
from enginetune.device.discover import describe
from enginetune.runtime.cuda import exchange
from enginetune.runtime.cuda import lane as cuda_lane
from enginetune.runtime.cuda.transfer import upload
from enginetune.runtime.engine import Engine
from enginetune.runtime.inspector import Inspector
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.measure.variants import Use
from enginetune.tuning.search.space_builder import build_space
from tests.backend_contract import images
from tests.builders import assert_close, candidate, context_for, job, original, tuning_context
from tests.gpu_contract import GpuContract, to_gpu, to_host
from tests.models import Net, tensor, two_stage_decoder, write_model


class TestDefaults(GpuContract):
    def test_a_call_is_ordered_on_the_callers_stream(self, load):
        import torch

        engine, expected = load("control_cnn")
        calls, copies = [images(4, seed) for seed in range(8)], []
        with torch.cuda.stream(torch.cuda.Stream()):
            for source in [to_gpu(call)["x"] for call in calls]:
                torch.cuda._sleep(10**7)
                outputs = engine.run({"x": source.clone()})
                torch.cuda._sleep(10**8)
                copies.append({name: torch.from_dlpack(output).clone() for name, output in outputs.items()})
                del outputs
                with torch.cuda.stream(torch.cuda.default_stream()):  # This would take the memory that was dropped.
                    engine.run({"x": torch.zeros_like(source)})
            for call, copy in zip(calls, copies, strict=True):
                assert_close(to_host(copy), expected(call))

    def test_resident_tensors_can_be_written_in_place(self, load):
        engine, expected = load("control_cnn")
        with engine.resident(images(4, seed=1)) as batch:
            batch.run()
            assert_close(batch.read(), expected(images(4, seed=1)))
            stream, other = Stream(), images(4, seed=2)["x"]
            source = Buffer(other.nbytes).tensor(other.shape, other.dtype)
            upload(other, source, stream)
            stream.copy(batch.inputs["x"].__cuda_array_interface__["data"][0], source.pointer, other.nbytes)
            stream.wait()
            batch.run()
            assert_close(batch.read(), expected({"x": other}))

    def test_a_batch_that_is_staged_in_pieces_arrives_whole(self, load):
        engine, expected = load("control_cnn", batch_size=700)
        assert_close(engine.run(images(700)), expected(images(700)))


class TestCaptured(TestDefaults):
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1", "prefer_nhwc": "1"}


class TestTwoStreams(TestDefaults):
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1", "batch_streams": "2"}


@pytest.mark.parametrize("io", ["host", "device"])
def test_a_graph_that_replays_its_first_answer_fails_the_gate(tmp_path, monkeypatch, io):
    context = tuning_context("control_cnn", tmp_path, DeviceKind.CUDA, objective={"io": io})
    filled = set()

    def upload_once(array, tensor, stream):
        if tensor.pointer not in filled:
            filled.add(tensor.pointer)
            upload(array, tensor, stream)

    for module in (exchange, cuda_lane):
        monkeypatch.setattr(module, "upload", upload_once)
    result = Evaluator(context).evaluate(messages.Evaluate(candidate=candidate(enable_cuda_graph="1"), seconds=0.1))
    assert "is the same for different inputs" in result.accuracy.worst(context.spec.accuracy)[1]


def test_a_session_that_waits_for_its_stream_when_it_is_freed_finds_it(tmp_path, gpu):
    """A Concat of unequal parts leaves pinned memory with the stream, as the shifted windows of a Swin do."""
    n = Net("uneven")
    n.op("Concat", [n.dense("x", 8, width, f"part{width}") for width in (3, 5, 7)], "y", axis=1)
    builder = Builder(context_for(n.build([tensor("x", ["batch", 8])], [tensor("y", ["batch", 15])]), tmp_path, gpu))
    engine, call = builder.open(builder.build(candidate(enable_cuda_graph="1"))), {"x": np.ones((4, 8), np.float32)}
    assert engine.run(call)["y"].shape == (4, 15)
    session, stream = Inspector(engine).session, engine._lanes[0].runners[0].stream.handle
    engine.close()
    del session
    assert stream in map(int, Stream.spare)


def test_calls_without_a_graph_hold_no_pinned_memory(tmp_path, gpu):
    """Each Concat of many unequal parts stages its tables in pinned memory: over 100 kB a call in all."""
    n = Net("uneven")
    parts = [n.dense("x", 8, width, f"part{width}") for width in (3, 5, 7)]
    joined = [n.op("Concat", parts * (100 + number), f"joined{number}", axis=1) for number in range(8)]
    n.op("Concat", joined, "y", axis=1)
    model = n.build([tensor("x", ["batch", 8])], [tensor("y", ["batch", None])])
    builder = Builder(context := context_for(model, tmp_path, gpu))
    call = {"x": np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)}
    build = builder.build(candidate("fp32", 4, enable_cuda_graph="1"))
    request, signature = LoadRequest(build.folder, build.candidate), context.model.info.signature
    # It has no variants, since ONNX Runtime cannot capture so wide a Concat.
    with Engine(request, signature, gpu.kind, rules=CallRules(variants=[])) as engine:

        def resident_bytes_after(calls):
            for _ in range(calls):
                engine.run({"x": np.ones((2, 8), np.float32)})
            return psutil.Process().memory_info().rss

        before = resident_bytes_after(50)
        assert resident_bytes_after(2000) - before < 32 * 2**20
        assert_close(engine.run(call), original(context.model.path, call))


def test_an_input_that_is_read_on_the_cpu_is_read_anew_in_each_call(tmp_path, gpu):
    n = Net("determinant")  # Det has no CUDA kernel.
    n.op("Mul", [n.op("Det", ["squares"], "det"), "x"], "y")
    model = n.build([tensor("squares", [4, 2, 2]), tensor("x", [4])], [tensor("y", [4])])
    builder, random = Builder(context := context_for(model, tmp_path, gpu)), np.random.default_rng(0)
    with builder.open(builder.build(candidate())) as engine:
        for _ in range(3):
            call = {
                "squares": random.standard_normal((4, 2, 2), np.float32),
                "x": random.standard_normal(4, np.float32),
            }
            assert_close(engine.run(call), original(context.model.path, call))


@pytest.mark.parametrize("kernel", [2, 4])
def test_the_first_guess_runs_a_transposed_convolution(tmp_path, gpu, kernel):
    n = Net("upsampler")
    wide = n.op("Conv", ["x", n.weight("w", (32, 3, 3, 3), 0.2), n.weight("b", 32, 0.1)], "wide", pads=[1] * 4)
    weights = [n.weight("up_w", (32, 16, kernel, kernel), 0.1), n.weight("up_b", 16, 0.1)]
    n.op("ConvTranspose", [wide, *weights], "y", strides=[2, 2], pads=[kernel // 2 - 1] * 4)
    model = n.build([tensor("x", ["batch", 3, 32, 32])], [tensor("y", ["batch", 16, 64, 64])])
    builder = Builder(context := context_for(model, tmp_path, gpu))
    guess = build_space(context).first_guess(BackendName.ONNXRUNTIME, Precision.FP16, 1, 1)
    with builder.open(builder.build(guess)) as engine:
        assert_close(engine.run(images(1)), original(context.model.path, images(1)), tolerance=0.01)


def test_fp16_that_overflows_is_rejected_and_passes_once_repaired(tmp_path):
    context = tuning_context("fp16_overflow_nan", tmp_path, DeviceKind.CUDA)
    evaluator, plain = Evaluator(context), candidate("fp16")

    def verdict(chosen):
        result = evaluator.evaluate(messages.Evaluate(candidate=chosen, seconds=0.1))
        return result.precision, result.accuracy.worst(context.spec.accuracy)[0] <= 1

    assert verdict(plain) == ("fp16", False)
    keep = evaluator.repair(messages.Repair(candidate=plain, seconds=60)).keep
    assert {"norm_square", "norm_var"} <= set(keep)
    assert verdict(plain.replace(keep=keep)) == ("fp16", True)


def test_a_tuned_engine_loads_and_gives_the_originals_outputs(tmp_path, gpu):
    model = write_model("control_cnn", tmp_path)
    tuning = job(model, objective={"goal": "throughput"}, budget={"trials": 8, "time": "40s"})
    best = enginetune.tune(tuning, output=tmp_path / "out").targets[0].best
    assert best.host_latency_ms
    assert best.device_latency_ms
    with enginetune.load(best.uri) as engine:
        assert engine.record.device == gpu
        outputs = engine.run(images(5))
    assert_close(outputs, original(model, images(5)), tolerance=0.01)
    assert outputs["y"].dtype == np.float32


def test_a_profile_names_the_layers(tmp_path):
    context = tuning_context("control_cnn", tmp_path, DeviceKind.CUDA)
    request = messages.Profile(candidate=candidate(batch_size=4, enable_cuda_graph="1", batch_streams="2"))
    with Supervisor(context) as child, child.variables(CUDA_LAUNCH_BLOCKING="1"):
        layers = child.ask(request, messages.Profiled, 120).layers
    assert sum("Conv" in layer.operator for layer in layers) == 2


def test_a_fault_on_the_gpu_is_told_from_a_mere_error():
    script = """
import ctypes
from enginetune.api.errors import CandidateError
from enginetune.api.spec import DeviceKind
from enginetune.runtime.cuda import driver
from enginetune.runtime.cuda import capture
from enginetune.device import cuda
from enginetune.tuning.measure.failures import kind_of

stream = cuda.Stream()
cuda.runtime.cudaMalloc(2**50)
print(kind_of(CandidateError(), DeviceKind.CUDA))
(graph,) = driver.call(driver.driver.cuGraphCreate, 0)
zeroing = driver.compiled(capture._PLAIN, capture._NAME)
driver.add_kernel(graph, [], zeroing, (1, 1), ctypes.c_uint64(8), ctypes.c_uint32(1))
driver.driver.cuGraphLaunch(driver.call(driver.driver.cuGraphInstantiate, graph, 0)[0], stream.handle)
print(kind_of(CandidateError(), DeviceKind.CUDA))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["refused", "device"]


def test_a_merged_decoder_takes_its_first_step_at_the_sizes_of_a_later_one(tmp_path):
    fields = {"values": {"cached": True}, "state": {"past": "present"}}
    builder = Builder(context := context_for(two_stage_decoder(), tmp_path, describe(DeviceKind.CUDA), **fields))
    rng = np.random.default_rng(0)
    known = {"heard": rng.normal(size=(12, 8)).astype("f4"), "past": np.zeros((12, 8), "f4")}
    with builder.open(builder.build(candidate()), Use.SERVICE) as engine, engine.sequence(known) as steps:
        for cached in (False, True, True):
            call = {"x": rng.normal(size=(1, 8)).astype("f4"), "cached": np.array([cached])}
            expected = original(context.model.path, call | known)
            assert_close(steps.run(call), {"y": expected["y"]})
            known |= {} if cached else {"past": expected["present"]}
