"""Matches normalization layers that an exporter has spelled out in arithmetic."""

from dataclasses import dataclass

import onnx_ir as ir

from enginetune.graph.ir.edit import (
    attribute,
    constant,
    made_by,
    operands,
    scalar,
    sole_reader,
    split_constant,
)
from enginetune.graph.ir.shapes import Shapes


@dataclass(frozen=True)
class LayerNorm:
    """A matched layer norm."""

    inputs: tuple[ir.Value, ...]
    """The norm's source, its scale, and its bias if it has one."""
    epsilon: float
    last: ir.Node


def match_layer_norm(shapes: Shapes, root: ir.Node) -> LayerNorm | None:
    """Matches the layer norm around a Sqrt: (x - mean) / sqrt(variance + epsilon) * scale + bias, on the last axis."""

    def averaged(value: ir.Value) -> ir.Value | None:
        mean = made_by(value, "ReduceMean")
        if mean is None or not attribute(mean, "keepdims", 1):
            return None
        given = constant(mean.inputs[1]) if len(mean.inputs) > 1 else attribute(mean, "axes")
        last = ([-1], [(shapes.rank(mean.inputs[0]) or 0) - 1])
        return mean.inputs[0] if given is not None and list(given) in last else None

    padded = split_constant(made_by(root.inputs[0], "Add"))
    divide = sole_reader(root.outputs[0], "Div")
    if padded is None or divide is None or (epsilon := scalar(padded[1])) is None:
        return None
    centred = operands(divide)[0]
    square, subtract = made_by(averaged(padded[0]), "Pow", "Mul"), made_by(centred, "Sub")
    if square is None or subtract is None or square.inputs[0] is not centred:
        return None
    is_square = scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is centred
    source, mean = operands(subtract)
    width = (shapes.of(source) or ())[-1:]
    multiply = sole_reader(divide.outputs[0], "Mul")
    scale = split_constant(multiply)
    if (
        not is_square
        or averaged(mean) is not source
        or not multiply
        or not scale
        or not width
        or shapes.of(scale[1]) != width
    ):
        return None
    last, inputs = multiply, [source, scale[1]]
    add = sole_reader(multiply.outputs[0], "Add")
    if add and (bias := split_constant(add)) and shapes.of(bias[1]) == width:
        last, inputs = add, [*inputs, bias[1]]
    return LayerNorm(tuple(inputs), epsilon, last)


@dataclass(frozen=True)
class GroupNorm:
    """A matched group norm."""

    source: ir.Value
    groups: int
    last: ir.Node


def match_group_norm(shapes: Shapes, norm: ir.Node) -> GroupNorm | None:
    """Matches the group norm around an InstanceNormalization: each group is reshaped to one channel, and back."""
    split, merge = made_by(norm.inputs[0], "Reshape"), sole_reader(norm.outputs[0], "Reshape")
    if split is None or merge is None or not shapes.same(source := operands(split)[0], merge.outputs[0]):
        return None
    whole, grouped = shapes.of(source) or (), shapes.of(norm.inputs[0]) or ()
    if len(whole) < 3 or grouped[:1] != whole[:1] or not all(isinstance(n, int) for n in (whole[1], grouped[1])):
        return None
    return GroupNorm(source, grouped[1], merge) if whole[1] % grouped[1] == 0 else None
