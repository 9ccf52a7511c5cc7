"""What Inductor's lowering makes of whole networks. They run as drafts on the CPU, without compiling."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx import helper

from enginetune.backends.inductor.program import Draft, Program
from enginetune.backends.inductor.tensors import from_array, to_array
from tests.models import Net, tensor
from tests.unit.graph.networks import Encoder, error, images, recipe, residual_network, rewrite, run, sentences


def lowered(model, tmp_path, precision="fp32"):
    return ir.load(rewrite(model, recipe(precision, batch_size=4), tmp_path, "inductor").path)


def answer(graph, inputs):
    draft = Draft(graph, {}, torch.device("cpu"))
    return to_array(draft.run([from_array(inputs[name]) for name in draft.input_types])[0])


def steps(graph):
    return Counter(step.node.op_type for step in Program(graph, {}).steps)


@pytest.mark.parametrize("style", ["eager", "sdpa", "operator", "bmm", "relative", "causal"])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("fp16", 0.01)])
def test_attention_is_one_step_and_keeps_a_fully_masked_row(prepare, tmp_path, style, precision, limit):
    model = prepare(Encoder(style).model(), samples=sentences(16, 16), dims={"tokens": 16})
    graph, inputs = lowered(model, tmp_path, precision), sentences(4, 16)
    inputs["mask"][2] = 0
    assert (steps(graph)["Attention"], steps(graph)["Softmax"]) == (2, 0)
    assert steps(graph)["MatMul"] == 2 * 4  # Query, key and value are one.
    assert error(answer(graph, inputs), run(model.path, inputs)) < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("int8", 0.05)])
def test_convolutions_include_their_residuals_and_activations(prepare, tmp_path, precision, limit):
    model = prepare(residual_network(), samples=images(32))
    graph = lowered(model, tmp_path, precision)
    assert not {"Add", "Relu", "BatchNormalization"} & steps(graph).keys()
    assert error(answer(graph, images(4)), run(model.path, images(4))) < limit


@pytest.mark.parametrize("side", [4, 64])
def test_a_group_norm_keeps_its_digits_far_from_zero(side):
    n = Net("norm")
    n.op("GroupNormalization", ["x", n.const("scale", [1] * 8), n.const("bias", [0] * 8)], "y", num_groups=2)
    shape = [2, 8, side, side]
    graph = ir.serde.deserialize_model(n.build([tensor("x", shape)], [tensor("y", shape)], 21))
    x = np.random.default_rng(0).normal(1000, 1, shape).astype(np.float32)
    groups = x.astype(np.float64).reshape(2, 2, -1)
    expected = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    assert error(answer(graph, {"x": x}), expected.reshape(shape)) < 1e-3


@pytest.mark.parametrize(("shape", "is_fused"), [((8, 1, 1), True), ((1, 8, 1, 1), True), ((8,), False)])
def test_a_group_norm_includes_the_scale_and_the_bias_of_each_channel(prepare, tmp_path, shape, is_fused):
    n, random = Net("norm"), np.random.default_rng(0)
    n.op("Reshape", ["x", n.const("grouped", [0, 2, -1], np.int64)], "groups")
    n.op("InstanceNormalization", ["groups", n.const("scale", [2, 3]), n.const("bias", [1, -1])], "normal")
    n.op("Reshape", ["normal", n.const("whole", [0, 8, 8, 8], np.int64)], "image")
    n.op("Mul", ["image", n.const("gamma", random.normal(size=shape))], "scaled")
    n.op("Add", ["scaled", n.const("beta", random.normal(size=shape))], "y")
    model = prepare(n.build([tensor("x", ["batch", 8, 8, 8])], [tensor("y", ["batch", 8, 8, 8])]))
    graph, inputs = lowered(model, tmp_path), {"x": random.normal(size=(4, 8, 8, 8)).astype(np.float32)}
    assert (steps(graph)["GroupNorm"], steps(graph)["Mul"]) == (1, not is_fused)
    assert error(answer(graph, inputs), run(model.path, inputs)) < 1e-5


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("int8", 0.06)])
@pytest.mark.parametrize(("cut", "gate"), [("Split", 1), ("Slice", 1), ("Slice", 0)])
def test_a_matmul_includes_the_gate_that_its_second_half_is(prepare, tmp_path, cut, gate, precision, limit):
    n, random, halves = Net("geglu"), np.random.default_rng(0), ["first", "second"]
    n.op("MatMul", ["x", n.const("up", random.normal(size=(16, 64)) / 4)], "sums")
    n.op("Add", ["sums", n.const("bias", random.normal(size=64))], "both")
    if cut == "Split":
        n.nodes.append(helper.make_node("Split", ["both"], halves, axis=-1, num_outputs=2))
    for place, name in enumerate(halves if cut == "Slice" else ()):
        bounds = {"start": 32 * place, "end": 32 * place + 32, "axis": -1}
        n.op("Slice", ["both", *(n.const(f"{name} {key}", [each], np.int64) for key, each in bounds.items())], name)
    n.op("Mul", [halves[1 - gate], n.op("Gelu", [halves[gate]], "gates")], "gated")
    n.op("MatMul", ["gated", n.const("down", random.normal(size=(32, 16)))], "y")
    samples = {"x": random.normal(size=(64, 5, 16)).astype(np.float32)}
    model = prepare(n.build([tensor("x", ["batch", 5, 16])], [tensor("y", ["batch", 5, 16])], 20), samples=samples)
    graph, inputs = lowered(model, tmp_path, precision), {"x": samples["x"][:4]}
    assert steps(graph)["Gelu"] == 1 - gate
    assert error(answer(graph, inputs), run(model.path, inputs)) < limit
