"""Matches the rounding of each row to 8 bits by its own peak, where that is a pass of its own.

After a norm it is not, and the compiler fuses the two. The compiler's own pass takes twice as long as the memory does.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir
import torch
from torch import Tensor

from enginetune.backends.inductor.choices import described
from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS
from enginetune.backends.inductor.fused.layers import EIGHT_BITS, activation_of, is_symmetric
from enginetune.backends.inductor.operators.elementwise import saturated
from enginetune.backends.inductor.scope import Scope
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import attribute, constant, is_private, made_by, operands, scalar, split_constant
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.patterns.formulas import silu_after

# The kernel holds a row in registers.
_DEEPEST = 16384


@dataclass(frozen=True)
class _Rows:
    """The rows activation(source) * gated * factors."""

    source: ir.Value
    activation: str = ""
    node: ir.Node | None = None
    """The activation's node, if the layer before it would otherwise include that."""
    gated: ir.Value | None = None
    factors: ir.Value | None = None


class RoundingStep:
    """Computes the levels of some rows, and the peak of each in fp32."""

    def __init__(self, node: ir.Node, rows: _Rows, peaks: ir.Node, least: float, scale: float) -> None:
        self.node, self.rows, self.peaks, self._least, self._scale = node, rows, peaks, least, scale
        self.reads = [each for each in (rows.source, rows.gated) if each]
        self.writes = [node.outputs[0], peaks.outputs[0]]

    @classmethod
    def match(cls, shapes: Shapes, node: ir.Node) -> Self | None:
        """Takes a QuantizeLinear."""
        division, scale = made_by(node.inputs[0], "Div"), scalar(node.inputs[1])
        if not (division and scale and node.outputs[0].dtype in EIGHT_BITS and is_symmetric(node)):
            return None
        source, peaks = operands(division)[0], made_by(division.inputs[1], "Max")
        depth, factors = (shapes.of(source) or (None,))[-1], None
        if not (peaks and (least := _least_peak(peaks, source)) and isinstance(depth, int) and depth <= _DEEPEST):
            return None
        if not is_private(division.outputs[0]) or peaks.outputs[0].is_graph_output():
            return None
        if (pair := split_constant(made_by(source, "Mul"))) and pair[1].shape == (depth,):
            source, factors = pair
        rows = _activated(source) or _gated(shapes, source) or _attended(source)
        return cls(node, replace(rows, factors=factors), peaks, least, scale) if rows else None

    @property
    def readers_of_peaks(self) -> list[ir.Node]:
        return [node for node in self.writes[1].consumers() if node.outputs[0] is not self.node.inputs[0]]

    def run(self, scope: Scope) -> list[Tensor]:
        x, activation = scope.tensor(self.rows.source), self.rows.activation
        gated, factors = (scope.tensor(each) if each else None for each in (self.rows.gated, self.rows.factors))
        levels = torch.int8 if self.writes[0].dtype == ir.DataType.INT8 else torch.float8_e4m3fn
        if not x.is_cuda:
            x = ACTIVATIONS[activation](x.float())
            for each in (gated, factors):
                x = x if each is None else x * each
            peaks = x.abs().amax(-1, keepdim=True).clamp(min=self._least)
            x = x / peaks / self._scale
            return [saturated(x if levels.is_floating_point else x.round(), levels), peaks]
        from enginetune.backends.inductor.fused.triton_rounding import rounded_rows

        def rounded() -> list[Tensor]:
            return rounded_rows(x, activation, gated, factors, self._least, self._scale, levels)

        scope.choices.note_time(self, lambda: described("rounding", x, activation, gated), lambda: rounded)
        return rounded()


def _activated(value: ir.Value) -> _Rows | None:
    if (node := value.producer()) and activation_of(node):
        return _Rows(operands(node)[0], activation_of(node), node)
    silus = ((each, silu_after(each)) for each in (operands(node) if node else ()))
    return next((_Rows(each, "silu") for each, silu in silus if silu and silu[1] is node), None)


def _gated(shapes: Shapes, value: ir.Value) -> _Rows | None:
    parts = operands(product) if (product := made_by(value, "Mul")) else []
    for gate, gated in itertools.permutations(parts, 2):
        if (rows := _activated(gate)) and gated.const_value is None and shapes.same(gate, gated):
            return replace(rows, gated=gated)
    return None


def is_rounded_apart(levels: ir.Value) -> bool:
    """Returns whether some levels with one scale take a pass of their own, as no kernel before them can round."""
    rounding = made_by(levels, "QuantizeLinear")
    return bool(rounding and _attended(operands(rounding)[0]))


def _attended(value: ir.Value) -> _Rows | None:
    origin = value
    while view := made_by(origin, "Reshape", "Transpose"):
        origin = operands(view)[0]
    attentions = neutral.ATTENTION, neutral.PACKED_ATTENTION, neutral.CACHED_ATTENTION
    return _Rows(value) if made_by(origin, *attentions) else None


def _least_peak(peaks: ir.Node, source: ir.Value) -> float | None:
    """Matches Max(ReduceMax(Abs(source)), least) over the last axis."""
    pair = split_constant(peaks) if len(peaks.inputs) == 2 else None
    largest = made_by(pair[0], "ReduceMax") if pair else None
    if not (pair and largest and len(largest.inputs) == 2 and attribute(largest, "keepdims", 1)):
        return None
    magnitudes, axes = made_by(largest.inputs[0], "Abs"), constant(largest.inputs[1])
    is_of_rows = magnitudes and magnitudes.inputs[0] is source and axes is not None and axes.tolist() == [-1]
    return scalar(pair[1]) if is_of_rows else None
