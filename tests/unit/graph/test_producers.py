"""Smoothing and rotating in the weights of an earlier layer, where they cost a call nothing."""

import numpy as np
import onnx
import pytest

from tests.builders import assert_close, original
from tests.models import Net, tensor
from tests.unit.graph.networks import CPU, error, operators, recipe, rewrite, rewriter, run

WIDTH, TOKENS = 64, 6
SHAPE = ["batch", TOKENS, WIDTH]
ROWS = np.random.default_rng(0).normal(size=(102, TOKENS, WIDTH)).astype(np.float32)
INPUTS = {"x": ROWS[100:]}


def network(between, heads=2, also_returned=()):
    """A layer with one large channel, something between, and a layer that hardly needs that channel."""
    n, gains = Net("produced"), np.where(np.arange(WIDTH) == 3, 40, 1)
    n.op("MatMul", ["x", n.const("up", n.rng.normal(0, 1 / 8, (WIDTH, WIDTH)) * gains)], "product")
    n.op("Add", [n.weight("bias", WIDTH, 0.5), "product"], "wide")
    if between in ("attention", "operator"):
        sizes = n.ints("sizes", [0, 0, heads, WIDTH // heads])
        for name in ("x", "wide"):
            n.op("Transpose", [n.op("Reshape", [name, sizes], f"{name}_split")], f"{name}_heads", perm=(0, 2, 1, 3))
        if between == "operator":
            n.op("Attention", ["x_heads", "x_heads", "wide_heads"], "mixed")
        else:
            n.op("MatMul", ["x_heads", n.op("Transpose", ["x_heads"], "keys", perm=(0, 1, 3, 2))], "scores")
            n.op("MatMul", [n.op("Softmax", ["scores"], "shares", axis=-1), "wide_heads"], "mixed")
        n.op("Transpose", ["mixed"], "rows", perm=(0, 2, 1, 3))
        n.op("Reshape", ["rows", n.ints("merged", [0, 0, WIDTH])], "hidden")
    elif between in ("gate", "square"):
        n.op("Mul", [n.op("Sigmoid", ["x"], "gate") if between == "gate" else "wide", "wide"], "hidden")
    else:
        n.op(between, ["wide"], "hidden")
    n.op("MatMul", ["hidden", n.const("down", n.rng.normal(0, 1 / 8, (WIDTH, WIDTH)) / gains[:, None])], "y")
    outputs = [tensor("y", SHAPE), *(onnx.helper.make_tensor_value_info(*each) for each in also_returned)]
    return n.build([tensor("x", SHAPE)], outputs, 23 if between == "operator" else 18, 11)


def evened(model, cache, backend="onnxruntime", **options):
    """The graph in fp32, as the quantizer gets it."""
    return rewriter(model, cache, backend).lowering(recipe("int8", device=CPU, **options)).stage.path()


@pytest.mark.parametrize(
    ("between", "heads", "outliers", "options"),
    [
        ("attention", 2, "rotate", {}),
        ("attention", 2, "rotate", {"fuse_transformer": 1}),
        ("attention", 8, "smooth", {"fuse_transformer": 1}),
        ("operator", 2, "rotate", {}),
        ("Relu", 0, "smooth", {}),
        ("gate", 0, "smooth", {}),
    ],
)
def test_the_layer_before_evens_out_an_input_without_a_further_node(prepare, cache, between, heads, outliers, options):
    model = prepare(network(between, heads), samples={"x": ROWS[:100]})
    path, wanted = evened(model, cache, outliers=outliers, **options), run(model.path, INPUTS)

    def error_with(value):
        lowered = rewrite(model, recipe("int8", device=CPU, outliers=value, **options), cache)
        return error(run(lowered.path, INPUTS), wanted)

    assert operators(path) == operators(evened(model, cache, **options))
    assert error(run(path, INPUTS), wanted) < 1e-5
    assert error_with(outliers) < error_with("keep") / 2


@pytest.mark.parametrize("heads", [1, 2, 4, 16])
@pytest.mark.parametrize("options", [{}, {"fuse_transformer": 1}])
def test_no_rotation_in_the_values_weights_mixes_two_heads(prepare, cache, heads, options):
    model = prepare(network("attention", heads), samples={"x": ROWS[:100]})

    assert error(run(evened(model, cache, outliers="rotate", **options), INPUTS), run(model.path, INPUTS)) < 1e-5


@pytest.mark.parametrize(
    ("between", "returned"),
    [
        ("Relu", ("product", 1, SHAPE)),
        ("Relu", ("wide", 1, SHAPE)),
        ("Relu", ("hidden", 1, SHAPE)),
        ("attention", ("wide_split", 1, ["batch", TOKENS, 2, 32])),
        ("attention", ("wide_heads", 1, ["batch", 2, TOKENS, 32])),
        ("attention", ("mixed", 1, ["batch", 2, TOKENS, 32])),
        ("attention", ("rows", 1, ["batch", TOKENS, 2, 32])),
        ("Softplus", None),
        ("square", None),
    ],
)
def test_a_tensor_that_others_read_or_a_curve_between_gets_a_pass(prepare, cache, between, returned):
    model = prepare(network(between, also_returned=[returned] if returned else []), samples={"x": ROWS[:100]})
    path = evened(model, cache, outliers="rotate")

    assert operators(path).total() > operators(evened(model, cache)).total()
    assert_close(original(path, INPUTS), original(model.path, INPUTS))


@pytest.mark.parametrize("width", [7, 24, 96])
def test_of_two_layers_in_a_row_the_first_evens_out_for_the_second(prepare, cache, width):
    n, gains = Net("low_rank"), np.where(np.arange(width) == 3, 40, 1)
    n.op("MatMul", ["x", n.const("up", n.rng.normal(0, 1 / 8, (WIDTH, width)) * gains)], "hidden")
    n.op("MatMul", ["hidden", n.weight("down", (width, WIDTH), 1 / 8)], "y")
    model = prepare(n.build([tensor("x", SHAPE)], [tensor("y", SHAPE)]), samples={"x": ROWS[:100]})
    path = evened(model, cache, outliers="rotate")

    assert not rewrite(model, recipe("int8", device=CPU, outliers="rotate"), cache).ineffective
    assert operators(path) == operators(model.path)
    assert error(run(path, INPUTS), run(model.path, INPUTS)) < 1e-5


def mlp(gains, is_shared=False):
    """Few of its channels are active in any one row."""
    n = Net("mlp")
    n.op("MatMul", ["x", n.const("up", n.rng.normal(0, 1 / 8, (WIDTH, 256)) * gains)], "product")
    n.op("Gelu", [n.op("Add", ["product", n.const("bias", -1.5 * gains)], "wide")], "hidden")
    n.op("MatMul", ["hidden", n.const("down", n.rng.normal(0, 1 / 8, (256, WIDTH)) / gains[:, None])], "y")
    outputs = [tensor("y", SHAPE), *[tensor("wide", ["batch", TOKENS, 256])] * is_shared]
    return n.build([tensor("x", SHAPE)], outputs, 20, 11)


@pytest.mark.parametrize("options", [{}, {"fuse_transformer": 1}])
@pytest.mark.parametrize(
    ("large", "gain", "is_shared", "passes"), [(8, 8, False, 0), (8, 8, True, 1), (1, 300, False, 1)]
)
def test_after_a_gelu_the_rotation_smooths_too_unless_that_costs_accuracy(
    prepare, cache, options, large, gain, is_shared, passes
):
    model = prepare(mlp(np.where(np.arange(256) < large, gain, 1), is_shared), samples={"x": ROWS[:100]})
    path = evened(model, cache, outliers="rotate", **options)
    kept = rewrite(model, recipe("int8", device=CPU, keep=("product", "y"), outliers="rotate", **options), cache).path

    assert (operators(path)["Mul"], operators(path)["Reshape"]) == (passes, 2)
    assert not {"Mul", "Reshape"} & set(operators(kept))
    for each in (path, kept):
        assert_close(original(each, INPUTS), original(model.path, INPUTS), 1e-3)


def test_a_layer_that_a_repair_keeps_is_neither_smoothed_nor_rotated(prepare, cache):
    model = prepare(network("Softplus"), samples={"x": ROWS[:100]})
    kept = rewrite(model, recipe("int8", device=CPU, keep=("product", "y"), outliers="rotate"), cache).path

    assert {"Mul", "Reshape"} <= set(operators(evened(model, cache, outliers="rotate")))
    assert operators(kept) == operators(model.path)
    assert error(run(kept, INPUTS), run(model.path, INPUTS)) < 1e-5
