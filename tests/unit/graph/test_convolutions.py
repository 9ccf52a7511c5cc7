import numpy as np
import onnx
import pytest

from tests.models import tensor
from tests.odd_models import PICTURE, Builder, pictures
from tests.unit.graph.networks import error, images, operators, recipe, residual_network, rewrite, rewriter, run


def restructured(model, wanted, cache):
    """The graph before it is lowered to 16 bits, so that its error is that of the rewrites alone."""
    return rewriter(model, cache).lowering(wanted).stage


@pytest.mark.parametrize(("kernel", "pad"), [(7, 3), (5, 2), (3, 1), (4, 1), (2, 0), (1, 0)])
def test_the_stem_is_the_same_convolution_over_blocks_of_pixels(prepare, cache, kernel, pad):
    model = prepare(residual_network(kernel, pad))
    path = restructured(model, recipe("fp16", reshape_stem=1), cache).path()

    graph = onnx.load(path).graph
    stem = next(node for node in graph.node if node.op_type == "Conv")
    assert next(weight.dims[:2] for weight in graph.initializer if weight.name == stem.input[1]) == [16, 24]
    assert error(run(path, images(3)), run(model.path, images(3))) < 1e-5


def test_a_stem_that_drops_border_pixels_keeps_its_shape(prepare, cache):
    model = prepare(residual_network(7, 0))
    path = restructured(model, recipe("fp16", reshape_stem=1), cache).path()

    assert "Transpose" not in operators(path)
    assert error(run(path, images(2)), run(model.path, images(2))) < 1e-5


@pytest.mark.parametrize(("backend", "is_reshaped"), [("inductor", True), ("onnxruntime", False)])
def test_a_stem_of_any_size_is_reshaped_where_only_multiples_are_built(prepare, cache, backend, is_reshaped):
    net = Builder("halved twice")
    half = net.conv("x", 3, 8, "stem", stride=2)
    scales = net.weight("scales", 4, 0, np.array([1, 1, 2, 2]))
    net.op("Add", [half, net.op("Resize", [net.conv(half, 8, 8, "quarter", stride=2), "", scales], "doubled")], "y")
    dims = {axis: {"min": 8, "opt": 16, "max": 40} for axis in ("height", "width")}
    model = prepare(net.model([PICTURE], [tensor("y", ["batch", 8, "high", "wide"])]), dims=dims)
    graph = rewrite(model, recipe("fp16", reshape_stem=1), cache, backend)

    assert ("reshape_stem" not in graph.ineffective) == is_reshaped
    for call in (pictures(2, 12, 40), pictures(2, 36, 8)):
        assert error(run(graph.path, call), run(model.path, call)) < 3e-3
