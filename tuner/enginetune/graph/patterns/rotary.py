"""Matches rotary positions: x * cos + (-second half, first half) * sin."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import attribute, constant, made_by, operands, scalar, split_constant
from enginetune.graph.ir.shapes import Shapes

# These keep a row's two halves equal, if they leave its length alone.
_KEEPING_ROWS = ("Cast", "Cos", "Expand", "Reshape", "Sin", "Slice", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Rotary:
    """A rotation of [batch, heads, tokens, head size]. Both tables have one shape, and serve all heads."""

    source: ir.Value
    cos: ir.Value
    sin: ir.Value


def match_rotary(shapes: Shapes, add: ir.Node) -> Rotary | None:
    products = [operands(node) for value in add.inputs if (node := made_by(value, "Mul"))]
    shape = shapes.of(add.outputs[0]) or ()
    if len(products) != 2 or len(shape) != 4 or not all(isinstance(size, int) for size in shape[1::2]):
        return None
    for straight, turned in itertools.permutations(products):
        for (source, cos), (swapped, sin) in itertools.product((straight, straight[::-1]), (turned, turned[::-1])):
            table = (1, 1, 1, 1, *(shapes.of(cos) or ()))[-4:]
            fits = shapes.of(source) == shape and shapes.same(cos, sin) and table[1::2] == (1, shape[3])
            if fits and _swaps(shapes, swapped, source) and _repeats(shapes, cos) and _repeats(shapes, sin):
                return Rotary(source, cos, sin)
    return None


def _swaps(shapes: Shapes, value: ir.Value, source: ir.Value) -> bool:
    """Whether a value is the source's second half, negated, and then its first half."""
    concat, size = made_by(value, "Concat"), (shapes.of(source) or ())[3]
    if not concat or len(concat.inputs) != 2 or attribute(concat, "axis") not in (3, -1) or size % 2:
        return False
    negation = made_by(concat.inputs[0], "Neg")
    parts = [_channels(part, source, size) for part in (concat.inputs[1], negation.inputs[0] if negation else None)]
    return parts == [range(size // 2), range(size // 2, size)]


def _channels(part: ir.Value | None, source: ir.Value, size: int) -> range | None:
    """Returns the channels of the source that a Slice of its last axis takes."""
    node = made_by(part, "Slice")
    numbers = [constant(value) for value in node.inputs[1:]] if node and node.inputs[0] is source else []
    given = [int(each.item()) for each in numbers if each is not None and each.size == 1]
    if len(given) < max(len(numbers), 3) or given[2] not in (3, -1):
        return None
    return range(size)[slice(*given[:2], *given[3:])]


def _repeats(shapes: Shapes, table: ir.Value) -> bool:
    """Whether the second half of each row is its first half, in every call."""
    if (values := constant(table)) is not None:
        first, second = np.split(values, 2, -1)
        return np.array_equal(first, second)
    if concat := made_by(table, "Concat"):
        is_last = attribute(concat, "axis") in (-1, (shapes.rank(table) or 0) - 1)
        return is_last and len(concat.inputs) == 2 and concat.inputs[0] is concat.inputs[1]
    if pair := split_constant(made_by(table, "Mul")):
        return scalar(pair[1]) is not None and _repeats(shapes, pair[0])
    node = made_by(table, *_KEEPING_ROWS, "Gather")
    before = (shapes.of(node.inputs[0]) or ()) if node else ()
    if not node or before[-1:] != (shapes.of(table) or ())[-1:]:
        return False
    picks_channels = node.op_type == "Gather" and attribute(node, "axis", 0) in (-1, len(before) - 1)
    return not picks_channels and _repeats(shapes, operands(node)[0])
