"""What Inductor's lowering makes of whole networks. They run as drafts on the CPU, without compiling."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch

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
