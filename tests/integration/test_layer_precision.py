"""The layers that Inductor gives few bits on a GPU. The kernels run on the CPU here, and their times are made up."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from benchmarks.transformer import Form, export
from enginetune.api.spec import DeviceKind
from enginetune.backends.inductor import build, choices
from enginetune.backends.inductor.backend import Inductor
from enginetune.backends.inductor.fused import epilogue
from enginetune.backends.inductor.fused.rounding import RoundingStep
from enginetune.backends.inductor.program import Draft
from enginetune.device.discover import describe
from enginetune.graph.ir.edit import made_by
from enginetune.graph.recipe import MODEL_FILE
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.layer_precision import saved_in_eight_bits
from tests.builders import candidate, context_for, original
from tests.doubles import host_inductor
from tests.tensorrt_releases import H100
from tests.unit.graph.networks import Encoder, sentences

RNG = np.random.default_rng(0)
ONE_LARGE_CHANNEL = np.where(np.arange(64) == 3, 60, 1).astype("f4")


def normal(*shape):
    return RNG.normal(size=shape).astype("f4")


def network(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> network {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def error_of(graph, context, x):
    [got] = Draft(graph, {}, torch.device("cpu")).run([torch.from_numpy(x)])
    expected = original(context.model.path, {"x": x})["y"]
    return np.linalg.norm(got.float().numpy() - expected) / np.linalg.norm(expected)


def quantized(graph):
    layers = [node for node in graph.graph if node.op_type in ("MatMul", "Gemm", "Conv")]
    return {tuple(node.inputs[0].shape) for each in layers if (node := made_by(each.inputs[1], "DequantizeLinear"))}


@pytest.fixture
def built(monkeypatch):
    """Builds with 8 bits twice as fast for the weights of some shapes, and returns the candidate and its graph."""
    host_inductor.install(monkeypatch)
    on_cpu = lambda _, request: build.time_layers(replace(request, device=describe(DeviceKind.CPU)))  # noqa: E731
    monkeypatch.setattr(Inductor, "time_layers", on_cpu)
    monkeypatch.setattr(epilogue, "_trial", lambda kernel: (kernel, None))

    def run(context, gains, precision="int8", **options):
        def microseconds(kernel):
            weight = kernel.args[1] if hasattr(kernel, "args") else None
            return 1 if weight is not None and weight.dtype == torch.int8 and gains(*weight.shape) else 2

        monkeypatch.setattr(choices, "microseconds", microseconds)
        result = Builder(context).build(candidate(precision, 4, 1, "inductor", **options))
        return result.candidate, ir.load(result.folder / MODEL_FILE)

    return run


@pytest.fixture
def encoder(tmp_path):
    return context_for(Encoder("causal").model(), tmp_path, H100, samples=sentences(16, 16), dims={"tokens": 16})


def test_a_layer_that_gains_nothing_stays_in_fp16_and_later_builds_agree(built, encoder):
    every = quantized(built(encoder, lambda *_: False, eight_bit_layers="all")[1])
    chosen, graph = built(encoder, lambda width, depth: depth > width)
    assert chosen.precision == "int8"
    assert set() < quantized(graph) == {(depth, width) for depth, width in every if depth > width} < every
    assert quantized(built(encoder, lambda *_: True, matmul_kernel="cublas")[1]) == quantized(graph)


def test_a_repair_is_told_the_times_that_the_build_measured(built, encoder):
    chosen = candidate("int8", 4, 1, "inductor")
    assert saved_in_eight_bits(encoder, chosen) == {}

    graph = built(encoder, lambda width, depth: depth > width)[1]
    saved = saved_in_eight_bits(encoder, chosen)
    lowered = {n.name for n in graph.graph if n.op_type == "MatMul" and made_by(n.inputs[1], "DequantizeLinear")}
    assert set() < {name for name, microseconds in saved.items() if microseconds > 0} == lowered < saved.keys()


def test_without_any_such_layer_the_engine_is_one_in_fp16(built, encoder):
    chosen, graph = built(encoder, lambda *_: False, outliers="smooth")
    assert (chosen.precision, chosen.options, quantized(graph)) == ("fp16", {}, set())


def test_a_decoders_layers_are_held_against_the_kernels_of_its_step(built, tmp_path):
    export(Form(shared=2, is_modern=True, vocabulary=144, layers=1), path := tmp_path / "decoder.onnx")
    dims = {"tokens": {"min": 1, "opt": 1, "max": 70}, "past": {"min": 0, "opt": 20, "max": 60}}
    context = context_for(onnx.load(path), tmp_path, H100, dims=dims, state={"past.*": "present.*"})
    [shape] = quantized(built(context, lambda width, _: width == 144, fixed_cache="1")[1])
    assert 144 in shape


def test_a_layer_that_stays_in_fp16_is_not_smoothed(built, tmp_path):
    model = network(
        "(float[b,4,64] x) => (float[b,4,32] y) {a = MatMul(x, up) t = Tanh(a) y = MatMul(t, down)}",
        up=normal(64, 128) / 60,
        down=normal(128, 32),
    )
    context = context_for(model, tmp_path, H100, samples={"x": (x := normal(32, 4, 64) * ONE_LARGE_CHANNEL)})
    smoothed = built(context, lambda *_: True, outliers="smooth", eight_bit_layers="all")[1]
    graph = built(context, lambda _, depth: depth == 128, outliers="smooth")[1]
    assert [any(node.op_type == "Mul" for node in each.graph) for each in (smoothed, graph)] == [True, False]
    assert error_of(graph, context, x[:4]) < 0.03


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.03), ("fp8", 0.09)])
def test_a_scale_for_each_row_suits_rows_of_any_size(built, tmp_path, precision, limit):
    model = network(
        """(float[b,64] x) => (float[b,32] y, float[b,16] z) {
            a = MatMul(x, up) r = Relu(a) y = Gemm<transB=1>(r, down, bias) z = MatMul(x, side)}""",
        up=normal(64, 128) / 8,
        down=normal(32, 128) / 11,
        bias=normal(32) / 1000,
        side=normal(64, 16),
    )
    context = context_for(model, tmp_path, H100, samples={"x": normal(16, 64)})
    x = normal(4, 64) * np.c_[[1e-3, 1, 300, 0]].astype("f4")
    errors, expected = {}, original(context.model.path, {"x": x})["y"]
    for scales in ("row", "tensor"):
        draft = Draft(
            built(context, None, precision, eight_bit_layers="all", scales=scales)[1], {}, torch.device("cpu")
        )
        got = draft.run([torch.from_numpy(x)])[0].float().numpy()
        errors[scales] = max(np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1))
        layers = [layer for step in draft._program.steps for layer in getattr(step, "layers", ())]
        assert any(isinstance(step, RoundingStep) for step in draft._program.steps) == (scales == "row")
        assert [bool(layer.row_scales) for layer in layers] == [scales == "row"] * 3
    assert errors["row"] < limit < 0.5 < errors["tensor"]


@pytest.mark.parametrize(
    ("middle", "activation"),
    [
        ("s = Sigmoid(a) g = Mul(s, a) h = Mul(b, g)", "silu"),
        ("g = Relu(b) h = Mul(g, a)", "relu"),
        ("g = Relu(a) m = ReduceMean<axes=[-1]>(b) h = Mul(g, m)", None),
    ],
)
def test_a_gate_is_computed_while_its_rows_are_rounded(built, tmp_path, middle, activation):
    model = network(
        f"(float[n,4,32] x) => (float[n,4,16] y) {{a = MatMul(x, up) b = MatMul(x, by) {middle} y = MatMul(h, down)}}",
        up=normal(32, 64) / 6,
        by=normal(32, 64) / 6,
        down=normal(64, 16),
    )
    context = context_for(model, tmp_path, H100, samples={"x": (x := normal(16, 4, 32))})
    graph = built(context, None, eight_bit_layers="all", scales="row")[1]
    steps = [step for step in Draft(graph, {}, torch.device("cpu"))._program.steps if isinstance(step, RoundingStep)]
    assert [step.rows.activation for step in steps if step.rows.gated] == [activation] * bool(activation)
    assert error_of(graph, context, x[:4]) < 0.03


def test_a_layer_without_a_kernel_of_8_bits_is_not_quantized(built, tmp_path):
    model = network(
        "(float[b,16,2,2,2] x) => (float[b,32] y) {c = Conv(x, cube) f = Flatten(c) y = MatMul(f, last)}",
        cube=normal(16, 16, 2, 2, 2),
        last=normal(16, 32),
    )
    context = context_for(model, tmp_path, H100, samples={"x": normal(16, 16, 2, 2, 2)})
    assert quantized(built(context, lambda *_: True)[1]) == {(16, 32)}


def test_weights_of_few_bits_leave_an_input_beyond_fp16_in_fp32(built, tmp_path):
    model = network(
        "(float[b,4,32] x) => (float[b,4,32] y) {a = MatMul(x, up) gated = Mul(a, a) y = MatMul(gated, down)}",
        up=normal(32, 64) * ONE_LARGE_CHANNEL,
        down=normal(64, 32) / 1000,
    )
    context = context_for(model, tmp_path, H100, samples={"x": (x := normal(16, 4, 32))})
    assert error_of(built(context, None, "int8-weights")[1], context, x[:4]) < 0.02
