import numpy as np
import onnx
import pytest

from enginetune.backends.rewriting.rewriter import Rewriter
from enginetune.graph.precision.quantize import cpu_scale
from enginetune.graph.precision.rounding import Levels, compensated
from tests.builders import assert_close, original
from tests.models import Net, tensor
from tests.stored_keys import STORED_REWRITES
from tests.unit.graph.networks import CPU, error, layers, operators, recipe, rewrite, rewriter, run, spiky


def correlated(*shape, seed=0):
    """Rows whose channels, on the last axis, mostly follow four causes."""
    causes, random = np.random.default_rng(7).normal(size=(4, shape[-1])), np.random.default_rng(seed)
    return (random.normal(size=(*shape[:-1], 4)) @ causes + 0.1 * random.normal(size=shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("width", "shape"), [(64, ["batch", 5]), (96, ["batch", 2, 3]), (24, ["batch"]), (7, ["batch"])]
)
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_evening_out_changes_no_answer_in_fp32(prepare, cache, backend, width, shape):
    model = prepare(layers(width, shape), samples={"x": spiky(200, *shape[1:], width)})
    every = [node.name for node in onnx.load(model.path).graph.node]
    wanted = recipe("int8", device=CPU, keep=every, outliers="rotate")
    evened, kept = rewriter(model, cache, backend).lowering(wanted).stage.path(), rewrite(model, wanted, cache, backend)
    inputs = {"x": spiky(3, *shape[1:], width, seed=1)}

    assert operators(kept.path)["Mul"] < operators(evened)["Mul"] == 2
    assert all(error(run(path, inputs), run(model.path, inputs)) < 1e-5 for path in (evened, kept.path))


@pytest.mark.parametrize("quantization", ["dynamic", "static"])
def test_smoothing_and_then_a_rotation_each_lower_the_error(prepare, cache, quantization):
    n = Net("dense")
    weight = np.random.default_rng(0).normal(size=(64, 32))
    weight[3] /= 30
    n.op("Add", [n.op("MatMul", ["x", n.const("w", weight)], "product"), n.weight("b", (32,), 5)], "y")
    graph = n.build([tensor("x", ["batch", 16, 64])], [tensor("y", ["batch", 16, 32])])
    model, inputs = prepare(graph, samples={"x": spiky(200, 16, 64)}), {"x": spiky(1, 16, 64, seed=1)}

    def error_with(outliers):
        wanted = recipe("int8", device=CPU, batch_size=1, quantization=quantization, outliers=outliers)
        path = rewrite(model, wanted, cache).path
        assert operators(path)["Add"] == (quantization == "static")
        return error(run(path, inputs), run(model.path, inputs))

    assert 1.3 * error_with("rotate") < error_with("smooth") < error_with("keep") / 1.3


def test_the_products_of_one_input_become_one_and_give_the_same_numbers(prepare, cache):
    n, widths = Net("forked"), {"biased": 7, "bare": 64, "returned": 1}
    for name, width in widths.items():
        n.op("MatMul", ["x", n.weight(f"{name}_weight", (48, width), 1)], name)
    n.op("Add", [n.weight("bias", (7,), 5), "biased"], "shifted")
    n.op("Concat", ["shifted", "bare", "returned"], "all", axis=-1)
    n.op("MatMul", ["all", n.weight("last", (72, 5), 1)], "y")
    outputs = [tensor("y", ["batch", 9, 5]), tensor("returned", ["batch", 9, 1])]
    model, inputs = prepare(n.build([tensor("x", ["batch", 9, 48])], outputs)), {"x": spiky(1, 9, 48)}
    wanted = recipe("int8", device=CPU, batch_size=1)
    joined, apart = rewrite(model, wanted, cache).path, Rewriter(model, STORED_REWRITES, cache).rewrite(wanted).path

    assert (operators(apart)["DynamicQuantizeMatMul"], operators(joined)["DynamicQuantizeMatMul"]) == (4, 2)
    assert_close(original(joined, inputs), original(apart, inputs), 1e-6)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("norm", ["LayerNormalization", "Mul"])
@pytest.mark.parametrize(("precision", "options"), [("int8", {"outliers": "smooth"}), ("int8-weights", {})])
def test_a_norm_smooths_for_its_layers_unless_another_node_reads_it(
    prepare, cache, precision, options, norm, is_shared
):
    n = Net("normed")
    weights = [n.const("gain", np.where(np.arange(64) == 3, 30.0, 1.0)), n.weight("shift", (64,), 1)]
    n.op(norm, ["x", *weights[: 1 if norm == "Mul" else 2]], "normed")
    products = [n.op("MatMul", ["normed", n.weight(name, (64, 64), 0.1)], f"{name}x") for name in "vw"]
    n.op("Sum", products + ["normed"] * is_shared, "y")
    rows = np.random.default_rng(0).normal(size=(201, 4, 64)).astype(np.float32)
    model = prepare(n.build([tensor("x", ["batch", 4, 64])], [tensor("y", ["batch", 4, 64])]), samples={"x": rows[1:]})
    path = rewrite(model, recipe(precision, device=CPU, batch_size=1, **options), cache).path

    assert operators(path)["Mul"] == (norm == "Mul") + is_shared
    assert error(run(path, {"x": rows[:1]}), run(model.path, {"x": rows[:1]})) < 0.03


def test_an_input_without_outliers_is_left_alone(prepare, cache):
    even = np.random.default_rng(0).uniform(-1, 1, (200, 5, 64)).astype(np.float32)
    model = prepare(layers(64, ["batch", 5]), samples={"x": even})

    assert rewrite(model, recipe("int8", device=CPU, outliers="rotate"), cache).ineffective == ("outliers",)


def transposed():
    n = Net("gemm")
    n.op("Gemm", [n.op("Reshape", ["x", n.ints("rows", [-1, 80])], "flat"), n.weight("w", (24, 80), 1)], "z", transB=1)
    n.op("Reshape", ["z", n.ints("back", [-1, 32, 24])], "y")
    return n.build([tensor("x", ["batch", 32, 80])], [tensor("y", ["batch", 32, 24])])


def test_gptq_halves_the_error_of_four_bits_on_unseen_rows(prepare, cache):
    model, inputs = prepare(transposed(), samples={"x": correlated(200, 32, 80)}), {"x": correlated(2, 32, 80, seed=1)}

    def error_with(**options):
        path = rewrite(model, recipe("int4-weights", device=CPU, **options), cache).path
        return error(run(path, inputs), run(model.path, inputs))

    assert error_with() < error_with(rounding="nearest") / 2


@pytest.mark.parametrize(("kernel", "attributes"), [((3, 2), {"dilations": [1, 2], "strides": [2, 1]}), ((5,), {})])
def test_gptq_lowers_the_error_of_a_convolutions_weight(prepare, cache, kernel, attributes):
    n, sizes = Net("convolution"), [12] * len(kernel)
    n.op("Conv", ["x", n.weight("w", (6, 16, *kernel), 1)], "y", **attributes)
    graph = n.build([tensor("x", ["batch", 16, *sizes])], [tensor("y", ["batch", 6, *"hw"[: len(kernel)]])])
    samples, inputs = ({"x": np.moveaxis(correlated(count, *sizes, 16, seed=count), -1, 1)} for count in (200, 4))
    model = prepare(graph, samples=samples)

    def error_with(rounding):
        rounded = onnx.load(rewrite(model, recipe("int8", device=CPU, rounding=rounding), cache).path).graph
        parts = {each.name: onnx.numpy_helper.to_array(each) for each in rounded.initializer}
        weight = (parts["w/quantized"].T * parts["w/scale"]).T
        graph.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w"))
        onnx.save(graph, cache / "rounded.onnx")
        return error(run(cache / "rounded.onnx", inputs), run(model.path, inputs))

    assert error_with("gptq") < error_with("nearest") / 1.5


def test_gptq_keeps_neighbouring_weights_from_saturating():
    columns = np.random.default_rng(0).uniform(0.98, 1, (130, 2000)).astype(np.float32)
    scale, rows = cpu_scale(columns), correlated(5000, 130)

    def largest_pair(limits_pairs):
        levels = compensated(columns, Levels(scale, limits_pairs=limits_pairs), rows)
        return (levels[::2] + levels[1::2]).max()

    assert largest_pair(True) == 128 < largest_pair(False)


@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e30])
def test_gptq_stays_near_the_weight_whatever_its_inputs(value):
    columns = np.random.default_rng(0).normal(size=(70, 5)).astype(np.float32)
    levels = compensated(columns, Levels(scale := cpu_scale(columns)), np.full((3, 70), value, np.float32))

    assert np.abs(levels - columns / scale).max() < 1
