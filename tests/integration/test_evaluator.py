"""What the child process measures, and what it makes of a failure."""

import errno

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import quantize_dynamic

from enginetune.api.errors import CandidateError, RuntimeFailedError
from enginetune.api.spec import DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.child import ChildFailure, FailureKind
from enginetune.device import cuda
from enginetune.device.discover import describe
from enginetune.model.prepared import Example, Purpose, ShapePoint, write_examples
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder, recipe_of, rewriter_for
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.failures import kind_of
from enginetune.tuning.measure.supervisor import Supervisor
from tests.builders import assert_close, candidate, context_for, spec, tuning_context
from tests.models import Net, tensor, two_stage_decoder
from tests.preparing import Preparer
from tests.unit.graph.networks import GPU


def test_memory_leaves_out_the_arrays_of_the_accuracy_check(tmp_path):
    net, output_bytes = Net("widening"), 8 * 2**20
    net.op("Conv", ["x", net.weight("w", (32, 1, 1, 1), 1)], "y")
    model = Preparer(tmp_path)(net.build([tensor("x", [1, 1, 256, 256])], [tensor("y", [1, 32, 256, 256])]))
    assert np.prod(model.info.signature.outputs[0].shape) * 4 == output_bytes

    with Supervisor(TuningContext(model, spec(), describe(DeviceKind.CPU), tmp_path)) as child:
        trial = child.ask(messages.Evaluate(candidate=candidate(), seconds=0.05), messages.Evaluation, 120)
        child.stop()
        request = messages.Confirm(built=candidate(), folder=model.path.parent, seconds=0.1)
        confirmed = child.ask(request, messages.Confirmation, 120)
    for figures in (trial, confirmed):
        assert output_bytes <= figures.memory_bytes < 8 * output_bytes


def test_a_model_that_comes_quantized_is_right_as_it_comes(tmp_path):
    net, x = Net("deep"), "x"
    for layer in range(12):
        product = net.op("MatMul", [x, net.weight(f"w{layer}", (64, 64), 0.125)], f"product{layer}")
        scale, bias = net.weight(f"g{layer}", 64, 0.1, 1), net.weight(f"b{layer}", 64, 0.1)
        x = net.op("LayerNormalization", [net.op("Add", [product, x], f"sum{layer}"), scale, bias], f"y{layer}")
    quantize_dynamic(net.build([tensor("x", [1, 256, 64])], [tensor(x, [1, 256, 64])]), tmp_path / "quantized.onnx")
    (folder := tmp_path / "job").mkdir()
    context = context_for(str(tmp_path / "quantized.onnx"), folder, describe(DeviceKind.CPU))
    exact = {"session.x64quantprecision": "1"}

    def accuracy(**options):
        return Evaluator(context).evaluate(messages.Evaluate(candidate=candidate(**options), seconds=0.01)).accuracy

    assert accuracy(**exact).outputs[0].relative_error == 0

    # These stand for the answers of another processor, which rounds some values to the next step.
    model = context.model
    examples = [Example(each.inputs, {x: 1.05 * each.outputs[x]}) for each in model.examples(Purpose.SEARCH)]
    write_examples(model.folder, model.info.signature, Purpose.SEARCH, ShapePoint.OPT, examples)
    excused = accuracy(**exact)
    assert excused.worst(context.spec.accuracy)[0] == 0
    assert "has a relative error of 0.0476" in excused.doubts(context.spec.accuracy)[0]
    assert accuracy(enable_mem_pattern="0", **exact).worst(context.spec.accuracy)[0] > 1


@pytest.mark.parametrize(
    ("error", "gpu_is_broken", "kind"),
    [
        (CandidateError("an error that merely mentions cudaErrorIllegalAddress"), False, FailureKind.REFUSED),
        (CandidateError("in words that nobody foresaw"), True, FailureKind.DEVICE),
        (RuntimeFailedError("TensorRT could not run the model"), False, FailureKind.RUNTIME),
        (RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"), False, FailureKind.RUNTIME),
        (cuda.CudaError(), False, FailureKind.DEVICE),
        (MemoryError(), False, FailureKind.MEMORY),
        (OSError(errno.ENOSPC, ""), False, FailureKind.DISK),
    ],
)
def test_a_failures_kind_does_not_depend_on_its_words(monkeypatch, error, gpu_is_broken, kind):
    monkeypatch.setattr(cuda, "is_broken", lambda: gpu_is_broken)
    assert kind_of(error, DeviceKind.CUDA) is kind


def test_a_child_is_kept_after_a_refusal_and_replaced_after_a_runtimes_error(tmp_path):
    context = tuning_context("control_cnn", tmp_path)
    (damaged := tmp_path / "damaged").mkdir()
    onnx.save(onnx.ModelProto(), damaged / "model.onnx")
    requests = [
        messages.Evaluate(candidate=candidate("fp8"), seconds=0.05),
        messages.Confirm(built=candidate(), folder=damaged, seconds=0.1),
    ]
    with Supervisor(context) as child:
        first, outcomes = child.start().pid, []
        for request in requests:
            with pytest.raises(ChildFailure) as failure:
                child.ask(request, messages.Evaluation, 120)
            outcomes.append((failure.value.kind, child.pid))
    assert outcomes == [(FailureKind.REFUSED, first), (FailureKind.RUNTIME, None)]


def test_a_repair_ends_when_the_gpu_breaks(tmp_path, monkeypatch):
    def fault(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(Builder, "open", fault)
    monkeypatch.setattr(cuda, "is_broken", lambda: True)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        Evaluator(tuning_context("fp16_overflow_nan", tmp_path, GPU)).repair(
            messages.Repair(candidate=candidate("fp16"), seconds=60)
        )


@pytest.mark.parametrize(("first_gain", "passes"), [(1, True), (5e4, False)])
def test_a_branch_that_the_job_s_flag_never_takes_is_checked_too(tmp_path, first_gain, passes):
    context = context_for(two_stage_decoder(first_gain), tmp_path, GPU, values={"cached": True})
    half = rewriter_for(context, candidate("fp16")).rewrite(recipe_of(context, candidate("fp16")))
    session = ReferenceEvaluator(onnx.load(half.path))

    def run(call):
        with np.errstate(all="ignore"):
            return dict(zip(session.output_names, session.run(None, call), strict=True))

    excess, reason = AccuracyCheck(context.model, Purpose.SEARCH).check((run, 1)).worst(context.spec.accuracy)
    assert 0 < excess <= 1 if passes else "NaN or infinity" in reason


def test_a_draft_gives_the_right_answers_without_a_compiled_program(tmp_path):
    builder = Builder(context := tuning_context("control_cnn", tmp_path))
    example = context.model.examples(Purpose.SEARCH)[0]
    with builder.open(builder.build(candidate(backend="inductor"), draft=True)) as engine:
        assert_close(engine.run(example.inputs), example.outputs)
    assert not list(tmp_path.glob("programs/*"))
