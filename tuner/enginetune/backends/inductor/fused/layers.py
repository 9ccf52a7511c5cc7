"""Matches a MatMul or a convolution with weights, and the nodes around it that its kernel can include."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import attribute, constant, kind, made_by, operands, scalar, sole_reader, split_constant
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.patterns.formulas import silu_after
from enginetune.graph.precision.weights import FEW_BITS
from enginetune.model.prepared import Array

EIGHT_BITS = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
CHANNEL_MULTIPLE = 16
"""The number that the channels of an 8-bit layer have to be a multiple of."""
MOST_PIECES = 5
T = TypeVar("T")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class Piece(Generic[T]):
    """Some channels of an image."""

    whole: T
    start: int
    count: int


@dataclass(frozen=True)
class Groups(Generic[T]):
    """The scales and the zeros of a weight that has few bits, as MatMulNBits stores them."""

    scales: T
    zeros: T
    bits: int
    size: int
    """How many neighbouring inputs share a scale."""


@dataclass(frozen=True)
class Layer:
    """A layer that computes activation(source * weight + bias + residual). Its activations may be 8-bit."""

    nodes: tuple[ir.Node, ...]
    """The layer's nodes. The first is the MatMul or the convolution, and the last gives the result."""
    source: ir.Value
    weight: ir.Value
    order: tuple[int, ...]
    """The order of the weight's axes that has its output channels first and its input channels last."""
    dtype: ir.DataType
    """The type of the bias, and of the result before any rounding to 8 bits."""
    scales: Array | None = None
    """The factor for the sum of each output channel, in an 8-bit layer."""
    bias: ir.Value | None = None
    row_scales: ir.Value | None = None
    """A further factor for the sums of each row, which the program computes."""
    residual: ir.Value | None = None
    residual_scale: float = 1
    activation: str = ""
    result_scale: float | None = None
    """The scale of the result, if that has the source's 8-bit type."""

    is_gated: bool = False
    """Whether the result is the first half of the channels times the second, which alone gets the activation."""
    pieces: tuple[Piece[ir.Value], ...] = ()
    """Where the source's channels already lie, if a Concat or a Split would only copy them."""
    shortcut: Piece[ir.Value] | None = None
    """What is added after a convolution's activation."""
    groups: Groups[ir.Value] | None = None

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def width(self) -> int:
        return _shape(self.weight)[self.order[0]]

    @property
    def depth(self) -> int:
        """The number of input channels that each sum runs over."""
        return int(attribute(self.nodes[0], "K")) if self.groups else _shape(self.weight)[self.order[-1]]

    @property
    def is_convolution(self) -> bool:
        return self.nodes[0].op_type == "Conv"

    def then(self, *nodes: ir.Node) -> "Layer":
        return replace(self, nodes=(*self.nodes, *nodes))


def match_layer(shapes: Shapes, node: ir.Node, taken: Collection[ir.Node] = ()) -> Layer | None:
    """Returns the layer that begins at a node, if any. It leaves out the nodes in `taken`, which other steps have."""
    if (layer := _match_product(node)) is None:
        return None
    if layer.is_convolution and layer.scales is None and shapes.rank(layer.source) == 4:
        pieces = _pieces_of(shapes, layer.source)
        is_aligned = all(not (each.start | each.count) % CHANNEL_MULTIPLE for each in pieces)
        if is_aligned and 0 < len(pieces) <= MOST_PIECES and pieces[0].whole is not layer.source:
            layer = replace(layer, pieces=tuple(pieces))
    layer = _with_row_scales(shapes, layer)
    add = None if layer.bias or layer.is_convolution else sole_reader(layer.result, "Add")
    if add and (pair := split_constant(add)) and _shape(pair[1]) == (layer.width,):
        layer = replace(layer.then(add), bias=pair[1])
    # A residual without a ReLU is left to the compiler, which adds it inside the norm that usually follows.
    if (add := sole_reader(layer.result, "Add")) and add not in taken and sole_reader(add.outputs[0], "Relu"):
        others = [value for value in operands(add) if value is not layer.result]
        if len(others) == 1 and shapes.same(others[0], layer.result):
            levels = _levels(others[0]) if layer.scales is not None else None
            residual, scale = (levels[0], levels[1].item()) if levels and levels[1].size == 1 else (others[0], 1)
            layer = replace(layer.then(add), residual=residual, residual_scale=scale)
    layer = _with_activated_gate(shapes, _with_activation(layer, taken), taken)
    return _with_shortcut(shapes, _with_gate(shapes, _with_rounding(layer)), taken)


def has_eight_bit_kernel(node: ir.Node) -> bool:
    """Returns whether a MatMul or a convolution would be a layer of 8 bits, once it is quantized."""
    layer = _match_product(node)
    return layer is not None and _has_even_channels(node, layer.width, layer.depth)


def _has_even_channels(node: ir.Node, width: int, depth: int) -> bool:
    return attribute(node, "group", 1) == 1 and width % CHANNEL_MULTIPLE == depth % CHANNEL_MULTIPLE == 0


def _pieces_of(shapes: Shapes, value: ir.Value) -> list[Piece[ir.Value]]:
    """Follows an image back through what joins and splits channels. Returns none if their number is not known."""
    node, count = value.producer(), (shapes.of(value) or (0, None))[1]
    if not isinstance(count, int) or value.const_value is not None:
        return []
    if node and kind(node) == "Concat" and attribute(node, "axis") in (1, -3):
        parts, joined = [_pieces_of(shapes, each) for each in operands(node)], list[Piece[ir.Value]]()
        for piece in (piece for part in parts for piece in part):
            if joined and joined[-1].whole is piece.whole and joined[-1].start + joined[-1].count == piece.start:
                piece = replace(last := joined.pop(), count=last.count + piece.count)
            joined.append(piece)
        return joined if all(parts) else []
    if node and kind(node) == "Split" and attribute(node, "axis", 0) in (1, -3):
        start = _start_in_split(shapes, node, value, 1)
        if start is not None:
            return [Piece(operands(node)[0], start, count)]
    if node and kind(node) == "Slice":
        given = _slice_settings(node)
        if given[2:] in ([[1]], [[1], [1]]) and given[0] and given[0][0] >= 0:
            return [Piece(operands(node)[0], given[0][0], count)]
    return [Piece(value, 0, count)]


def _start_in_split(shapes: Shapes, split: ir.Node, output: ir.Value, axis: int) -> int | None:
    earlier = [(shapes.of(each) or (None, None))[axis] for each in split.outputs[: output.index()]]
    return sum(earlier) if all(isinstance(each, int) for each in earlier) else None


def _slice_settings(node: ir.Node) -> list[list[int] | None]:
    """Returns the starts, the ends, and any axes and steps. One that is no constant is None."""
    return [None if (each := constant(operand)) is None else each.tolist() for operand in node.inputs[1:]]


def _with_row_scales(shapes: Shapes, layer: Layer) -> Layer:
    """Includes the product with what each row was divided by before it was rounded."""
    rounding, product = made_by(layer.source, "QuantizeLinear"), sole_reader(layer.result, "Mul")
    division = made_by(operands(rounding)[0], "Div") if rounding else None
    if layer.is_convolution or layer.bias or not (division and product):
        return layer
    peaks = operands(division)[1]
    is_by_row = peaks in operands(product) and (shapes.of(peaks) or ())[-1:] == (1,)
    return replace(layer.then(product), row_scales=peaks) if is_by_row else layer


def _with_rounding(layer: Layer) -> Layer:
    rounding = None if layer.scales is None else sole_reader(layer.result, "QuantizeLinear")
    if rounding is None or rounding.outputs[0].dtype != layer.source.dtype or not is_symmetric(rounding):
        return layer
    scale = scalar(rounding.inputs[1])
    return layer if scale is None else replace(layer.then(rounding), result_scale=scale)


def activation_of(node: ir.Node | None) -> str:
    """Returns the activation that a node is, if a kernel can include it."""
    if node and kind(node) == neutral.GELU:
        return "gelu_tanh" if attribute(node, "approximate") == "tanh" else "gelu"
    if node and kind(node) == "Clip" and [scalar(bound) for bound in node.inputs[1:]] == [0, 6]:
        return "relu6"
    return "relu" if kind(node) == "Relu" else ""


def _with_activation(layer: Layer, taken: Collection[ir.Node]) -> Layer:
    if (node := sole_reader(layer.result, "Relu", "Clip", neutral.GELU)) and node not in taken and activation_of(node):
        return replace(layer.then(node), activation=activation_of(node))
    # After a MatMul, SiLU is usually a gate, and packing that with the MatMul which it gates saves more.
    if layer.is_convolution and (nodes := silu_after(layer.result)):
        return replace(layer.then(*nodes), activation="silu")
    return layer


def _with_shortcut(shapes: Shapes, layer: Layer, taken: Collection[ir.Node]) -> Layer:
    add = sole_reader(layer.result, "Add")
    if not (add and layer.is_convolution and layer.activation) or layer.residual or layer.scales is not None:
        return layer
    others = [value for value in operands(add) if value is not layer.result]
    if add in taken or len(others) != 1 or shapes.rank(others[0]) != 4 or not shapes.same(others[0], layer.result):
        return layer
    pieces = _pieces_of(shapes, others[0])
    return replace(layer.then(add), shortcut=pieces[0]) if len(pieces) == 1 else layer


def _with_gate(shapes: Shapes, layer: Layer) -> Layer:
    """Includes the product of the two halves of a convolution's channels, if nothing else reads them."""
    half, cutters = layer.width // 2, layer.result.consumers()
    parts = [output for node in cutters for output in node.outputs]
    if layer.activation or layer.residual or layer.scales is not None or layer.result.is_graph_output():
        return layer
    if not layer.is_convolution or shapes.rank(layer.result) != 4 or layer.width % 2 or len(parts) != 2:
        return layer
    halves = [[Piece(layer.result, start, half)] for start in (0, half)]
    product = sole_reader(parts[0], "Mul")
    if {kind(node) for node in cutters} <= {"Slice", "Split"} and product and product is sole_reader(parts[1], "Mul"):
        found = [_pieces_of(shapes, part) for part in parts]
        return replace(layer.then(*cutters, product), is_gated=True) if found in (halves, halves[::-1]) else layer
    return layer


def _with_activated_gate(shapes: Shapes, layer: Layer, taken: Collection[ir.Node]) -> Layer:
    """Includes the product of a MatMul's first half with the activation of its second, as in GEGLU."""
    cutters, half = layer.result.consumers(), layer.width // 2
    if layer.is_convolution or layer.activation or layer.residual or layer.groups or layer.result.is_graph_output():
        return layer
    parts = {_place_in_row(shapes, output): output for node in cutters for output in node.outputs}
    if layer.width % 2 or parts.keys() != {(0, half), (half, half)} or sum(len(n.outputs) for n in cutters) != 2:
        return layer
    node, product = sole_reader(parts[half, half], "Relu", "Clip", neutral.GELU), sole_reader(parts[0, half], "Mul")
    if (
        node
        and node not in taken
        and activation_of(node)
        and product
        and product is sole_reader(node.outputs[0], "Mul")
    ):
        return replace(layer.then(*cutters, node, product), activation=activation_of(node), is_gated=True)
    return layer


def _place_in_row(shapes: Shapes, value: ir.Value) -> tuple[int, int] | None:
    """Returns the start and the size of a value that a Slice or a Split cuts from the last axis."""
    node, shape = value.producer(), shapes.of(value) or (None,)
    if not (node and isinstance(count := shape[-1], int)):
        return None
    if kind(node) == "Split" and attribute(node, "axis", 0) in (-1, len(shape) - 1):
        start = _start_in_split(shapes, node, value, -1)
        return None if start is None else (start, count)
    given = _slice_settings(node)
    is_of_row = given[2:3] in ([[-1]], [[len(shape) - 1]]) and given[3:] in ([], [[1]])
    return (given[0][0], count) if kind(node) == "Slice" and is_of_row and given[0] else None


def _match_few_bits(node: ir.Node) -> Layer | None:
    """Matches the layers of our own quantizer. ONNX Runtime runs those that a model brings in any other form."""
    (source, *parts), bits, size = operands(node), attribute(node, "bits", 4), attribute(node, "block_size")
    count, width = -(-attribute(node, "K") // size), attribute(node, "N")
    shapes = [(width, count, size * bits // 8), (width, count), (width, -(-count * bits // 8))]
    if (
        list(map(_shape, parts)) != shapes
        or bits not in (4, 8)
        or size * bits % 128
        or parts[2].dtype != ir.DataType.UINT8
    ):
        return None
    assert source.dtype is not None
    return Layer((node,), source, parts[0], (0, 1, 2), source.dtype, groups=Groups(parts[1], parts[2], bits, size))


def _match_product(node: ir.Node) -> Layer | None:
    if kind(node) == FEW_BITS:
        return _match_few_bits(node)
    if kind(node) not in ("Conv", "Gemm", "MatMul") or (dtype := node.outputs[0].dtype) not in _FLOATS:
        return None
    source, weight, *bias = operands(node)
    narrow_source, narrow_weight, scales = _levels(source), _levels(weight), None
    rank = len(_shape(narrow_weight[0] if narrow_weight else weight))
    if node.op_type == "Conv":
        order = (0, *range(2, rank), 1) if rank in (3, 4) else None
    elif rank == 2 and (attribute(node, "transA", 0), attribute(node, "alpha", 1), attribute(node, "beta", 1)) == (
        0,
        1,
        1,
    ):
        order = (0, 1) if attribute(node, "transB", 0) else (1, 0)
    else:
        order = None
    if order is None:
        return None
    if narrow_source and narrow_weight and _runs_in_eight_bits(node, order, narrow_source, narrow_weight):
        source, weight = narrow_source[0], narrow_weight[0]
        scales = np.broadcast_to(narrow_source[1].ravel() * narrow_weight[1].ravel(), _shape(weight)[order[0]])
    if weight.const_value is None or any(_shape(each) != (_shape(weight)[order[0]],) for each in bias):
        return None
    assert dtype is not None
    return Layer((node,), source, weight, order, dtype, scales, bias[0] if bias else None)


def _runs_in_eight_bits(
    node: ir.Node, order: tuple[int, ...], source: tuple[ir.Value, Array], weight: tuple[ir.Value, Array]
) -> bool:
    shape, scaled_axis = _shape(weight[0]), attribute(operands(node)[1].producer() or node, "axis", 1)
    return (
        source[0].dtype == weight[0].dtype
        and source[1].size == 1
        and (weight[1].size == 1 or scaled_axis % len(shape) == order[0])
        and _has_even_channels(node, shape[order[0]], shape[order[-1]])
    )


def _levels(value: ir.Value) -> tuple[ir.Value, Array] | None:
    """The 8-bit tensor and the scale of a value that is dequantized."""
    node = made_by(value, "DequantizeLinear")
    if node is None or operands(node)[0].dtype not in EIGHT_BITS or not is_symmetric(node):
        return None
    return None if (scale := constant(node.inputs[1])) is None else (operands(node)[0], scale.astype(np.float32))


def is_symmetric(node: ir.Node) -> bool:
    zeros = [constant(value) for value in operands(node)[2:]]
    is_plain = not attribute(node, "block_size", 0) and attribute(node, "saturate", 1)
    return bool(is_plain) and all(zero is not None and not zero.astype(np.float32).any() for zero in zeros)


def _shape(value: ir.Value) -> tuple[int, ...]:
    return () if value.const_value is None else tuple(value.const_value.shape.numpy())
