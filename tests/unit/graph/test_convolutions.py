import onnx
import pytest

from tests.unit.graph.networks import error, images, operators, recipe, residual_network, rewriter, run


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
