"""Matches layers that an exporter has spelled out in arithmetic: normalizations, GELU, and linear layers."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import attribute, constant, kind, made_by, operands, scalar, sole_reader, split_constant
from enginetune.graph.ir.shapes import Shapes
from enginetune.model.prepared import Array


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
    affine: tuple[ir.Value, ...] = ()
    """The scale and the bias of each channel that follow it, if both do."""


def match_group_norm(shapes: Shapes, norm: ir.Node) -> GroupNorm | None:
    """Matches the group norm around an InstanceNormalization: each group is reshaped to one channel, and back."""
    split, merge = made_by(norm.inputs[0], "Reshape"), sole_reader(norm.outputs[0], "Reshape")
    if split is None or merge is None or not shapes.same(source := operands(split)[0], merge.outputs[0]):
        return None
    whole, grouped = shapes.of(source) or (), shapes.of(norm.inputs[0]) or ()
    if len(whole) < 3 or grouped[:1] != whole[:1] or not all(isinstance(n, int) for n in (whole[1], grouped[1])):
        return None
    if whole[1] % grouped[1]:
        return None
    scaled = split_constant(product := sole_reader(merge.outputs[0], "Mul"))
    shifted = split_constant(add := sole_reader(product.outputs[0], "Add") if product else None)
    by_channel = (whole[1], *[1] * (len(whole) - 2))
    if add and scaled and shifted and {shapes.of(scaled[1]), shapes.of(shifted[1])} <= {by_channel, (1, *by_channel)}:
        return GroupNorm(source, grouped[1], add, (scaled[1], shifted[1]))
    return GroupNorm(source, grouped[1], merge)


@dataclass(frozen=True)
class Gelu:
    """A matched GELU."""

    source: ir.Value
    approximate: str
    last: ir.Node


def match_gelu(node: ir.Node) -> Gelu | None:
    """Matches the GELU around an Erf or a Tanh, or a Gelu node."""
    if node.op_type == "Gelu":
        return Gelu(operands(node)[0], attribute(node, "approximate", "none"), node)
    found = _match_formula(node)
    return Gelu(found[0], "tanh" if node.op_type == "Tanh" else "none", found[1]) if found else None


def _match_formula(curve: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    """Returns the input and the last node of x * (1 + curve) / 2, multiplied in any order."""
    source = _erf_argument(curve) if curve.op_type == "Erf" else _tanh_argument(curve)
    add = sole_reader(curve.outputs[0], "Add")
    if source is None or add is None or not (pair := split_constant(add)) or scalar(pair[1]) != 1:
        return None
    last = add
    for _ in range(2):
        if (multiply := sole_reader(last.outputs[0], "Mul")) is None:
            return None
        last = multiply
        if _is_product(last.outputs[0], 0.5, source, add.outputs[0]):
            return source, last
    return None


def _erf_argument(curve: ir.Node) -> ir.Value | None:
    pair = split_constant(made_by(curve.inputs[0], "Div", "Mul"))
    return pair[0] if pair and _is_product(operands(curve)[0], math.sqrt(0.5), pair[0]) else None


def _tanh_argument(curve: ir.Node) -> ir.Value | None:
    pair = split_constant(made_by(curve.inputs[0], "Mul"))
    add = made_by(pair[0], "Add") if pair else None
    if add is None or not _is_product(operands(curve)[0], math.sqrt(2 / math.pi), add.outputs[0]):
        return None
    return next((x for x, cube in (operands(add), operands(add)[::-1]) if _is_product(cube, 0.044715, x, x, x)), None)


def _is_product(value: ir.Value, number: float, *factors: ir.Value) -> bool:
    found, pending, coefficient = [], [value], 1.0
    while pending:
        item = pending.pop()
        node = None if item in factors else made_by(item, "Mul", "Div", "Pow")
        if (factor := scalar(item)) is not None:
            coefficient *= factor
        elif node and node.op_type == "Mul":
            pending += operands(node)
        elif node and node.op_type == "Div" and (divisor := scalar(node.inputs[1])):
            pending, coefficient = [*pending, operands(node)[0]], coefficient / divisor
        elif node and node.op_type == "Pow" and scalar(node.inputs[1]) == 3:
            pending += operands(node)[:1] * 3
        elif item in factors:
            found.append(item)
        else:
            return False
    return sorted(map(id, found)) == sorted(map(id, factors)) and math.isclose(coefficient, number, rel_tol=1e-3)


@dataclass(frozen=True)
class Linear:
    """A matched linear layer."""

    matmul: ir.Node
    weight: Array
    bias: Array


def match_linear(value: ir.Value | None) -> Linear | None:
    """Matches the linear layer that gives a value. A layer without a bias gets zeros."""
    pair = split_constant(made_by(value, "Add"))
    matmul = made_by(pair[0] if pair else value, "MatMul")
    if value is None or matmul is None or (weight := constant(matmul.inputs[1])) is None or weight.ndim != 2:
        return None
    bias = constant(pair[1]) if pair else np.zeros(weight.shape[1], weight.dtype)
    return Linear(matmul, weight, bias) if bias is not None and bias.shape == weight.shape[1:] else None


def silu_after(value: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """Returns the Sigmoid and the Mul of value * sigmoid(value), if nothing else reads the value."""
    readers = {kind(reader): reader for reader in value.consumers()}
    if len(value.uses()) != 2 or readers.keys() != {"Sigmoid", "Mul"} or value.is_graph_output():
        return None
    is_gate = sole_reader(readers["Sigmoid"].outputs[0], "Mul") is readers["Mul"]
    return (readers["Sigmoid"], readers["Mul"]) if is_gate else None
