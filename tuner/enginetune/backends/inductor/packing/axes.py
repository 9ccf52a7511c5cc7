"""Finds where each tensor has its rows and its tokens, and which nodes compute every token by itself."""

import math
from enum import Enum, auto
from typing import TypeAlias

import onnx_ir as ir

from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import attribute, constant, kind, operands
from enginetune.graph.ir.shapes import Shapes


class Axis(Enum):
    """An axis whose size varies from call to call."""

    ROWS = auto()
    TOKENS = auto()
    BOTH = auto()
    """Rows and tokens as one axis, as a Gemm needs them."""


Outline: TypeAlias = tuple[int | Axis, ...]

# Shapes are worked out for two calls, since exporters compute sizes in more ways than symbols can follow.
_CALLS = ((2, 5), (3, 7))
_AXES = {(2, 3): Axis.ROWS, (5, 7): Axis.TOKENS, (10, 21): Axis.BOTH}

ELEMENTWISE = {
    *("Abs", "Add", "And", "Cast", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Gelu", "Greater"),
    *("GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual"),
    *("Log", "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sin"),
    *("Softplus", "Sqrt", "Sub", "Swish", "Tanh", "Where", neutral.GELU),
}
NORMS = {"LayerNormalization", "RMSNormalization"}
_REDUCTIONS = {"ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_QUANTIZERS = {"DequantizeLinear", "QuantizeLinear"}


class Outlines:
    """The outline of each tensor whose every axis is fixed, or is the rows, the tokens or both."""

    def __init__(self, model: ir.Model, rows: str, tokens: str) -> None:
        self._calls = [Shapes(model, sizes={rows: count, tokens: length}) for count, length in _CALLS]

    def of(self, value: ir.Value) -> Outline | None:
        first, second = (shapes.of(value) for shapes in self._calls)
        if first is None or second is None or len(first) != len(second):
            return None
        axes = [a if a == b and isinstance(a, int) else _AXES.get((a, b)) for a, b in zip(first, second, strict=True)]
        return None if None in axes else tuple(axis for axis in axes if axis is not None)

    def varying(self, value: ir.Value) -> list[Axis]:
        return [axis for axis in self.of(value) or () if isinstance(axis, Axis)]

    def has_tokens(self, value: ir.Value) -> bool:
        """True if the tensor has one entry for each token of each row."""
        return self.varying(value) in ([Axis.ROWS, Axis.TOKENS], [Axis.TOKENS, Axis.ROWS], [Axis.BOTH])

    def tensors_of(self, node: ir.Node) -> list[ir.Value] | None:
        """Returns the inputs that have rows or tokens, if the node computes every token by itself."""
        if not all(map(self.has_tokens, node.outputs)) or any(self.of(value) is None for value in operands(node)):
            return None
        varying, operator = [value for value in operands(node) if self.varying(value)], kind(node)
        if operator in ELEMENTWISE:
            return varying if all(len(set(axes := self.varying(v))) == len(axes) for v in varying) else None
        if not varying or not all(map(self.has_tokens, varying)):
            return None
        if operator == "Concat":
            return varying if self._are_fixed(varying[0], [attribute(node, "axis")]) else None
        if operator == "Gather" and varying == operands(node)[1:]:
            return varying
        return varying if varying == operands(node)[:1] and self._keeps_tokens_apart(node) else None

    def _keeps_tokens_apart(self, node: ir.Node) -> bool:
        source, *others = operands(node)
        before, after, operator = self.of(source) or (), self.of(node.outputs[0]) or (), kind(node)
        if operator in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
            return _in_memory(before) == _in_memory(after)
        if operator in ("Expand", "Transpose"):
            return self.varying(source) == self.varying(node.outputs[0]) or operator == "Transpose"
        if any(value.const_value is None and kind(value.producer()) not in _QUANTIZERS for value in others):
            return False
        if operator in ("Gemm", "MatMul"):
            is_matrix = len(self.of(others[0]) or ()) == 2 and not attribute(node, "transA", 0)
            return is_matrix and self._are_fixed(source, [-1])
        if operator in NORMS:
            return self._are_fixed(source, list(range(attribute(node, "axis", -1) % len(before), len(before))))
        if operator in _REDUCTIONS or operator == "Slice":
            given = constant([*node.inputs, None, None, None][3 if operator == "Slice" else 1])
            axes = attribute(node, "axes") if given is None else given.tolist()
            return bool(axes) and self._are_fixed(source, axes)
        if operator in ("Gather", "Softmax", "Split"):
            return self._are_fixed(source, [attribute(node, "axis", -1 if operator == "Softmax" else 0)])
        return operator in _QUANTIZERS

    def _are_fixed(self, value: ir.Value, axes: list[int]) -> bool:
        outline = self.of(value) or ()
        return all(isinstance(outline[axis], int) for axis in axes)


def _in_memory(outline: Outline) -> list[int | Axis]:
    """Returns the varying axes, with the number of elements before, between and after them."""
    spelled: list[int | Axis] = [1]
    for axis in outline:
        if isinstance(axis, int):
            spelled[-1] = math.prod(size for size in (spelled[-1], axis) if isinstance(size, int))
        else:
            spelled += [Axis.ROWS, 1, Axis.TOKENS, 1] if axis is Axis.BOTH else [axis, 1]
    return spelled
