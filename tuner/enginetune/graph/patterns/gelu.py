"""Matches GELU, in its exact form and in its approximation by tanh."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from enginetune.graph.ir.edit import (
    attribute,
    made_by,
    operands,
    scalar,
    sole_reader,
    split_constant,
)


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
