"""Matches the rounding of each row to 8 bits by its own peak, where that is a pass of its own.

After a norm it is not, and the compiler fuses the two. The compiler's own pass takes twice as long as the memory does.
"""

from dataclasses import dataclass, field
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

# The kernel holds a row in registers.
_DEEPEST = 16384


@dataclass(eq=False)
class RoundingStep:
    """Computes the levels of activation(source) * factors, and the peak of each of its rows in fp32."""

    node: ir.Node
    source: ir.Value
    activation: ir.Node | None
    factors: ir.Value | None
    peaks: ir.Node
    least: float
    scale: float
    reads: list[ir.Value] = field(init=False)
    writes: list[ir.Value] = field(init=False)

    def __post_init__(self) -> None:
        self.reads, self.writes = [self.source], [self.node.outputs[0], self.peaks.outputs[0]]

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
        if (before := source.producer()) and activation_of(before):
            return cls(node, operands(before)[0], before, factors, peaks, least, scale)
        origin = source
        while view := made_by(origin, "Reshape", "Transpose"):
            origin = operands(view)[0]
        is_attended = made_by(origin, neutral.ATTENTION, neutral.PACKED_ATTENTION, neutral.CACHED_ATTENTION)
        return cls(node, source, None, factors, peaks, least, scale) if is_attended else None

    @property
    def readers_of_peaks(self) -> list[ir.Node]:
        return [node for node in self.writes[1].consumers() if node.outputs[0] is not self.node.inputs[0]]

    def run(self, scope: Scope) -> list[Tensor]:
        x, factors = scope.tensor(self.source), scope.tensor(self.factors) if self.factors else None
        activation = activation_of(self.activation)
        levels = torch.int8 if self.writes[0].dtype == ir.DataType.INT8 else torch.float8_e4m3fn
        if not x.is_cuda:
            x = ACTIVATIONS[activation](x.float()) * (1 if factors is None else factors)
            peaks = x.abs().amax(-1, keepdim=True).clamp(min=self.least)
            x = x / peaks / self.scale
            return [saturated(x if levels.is_floating_point else x.round(), levels), peaks]
        from enginetune.backends.inductor.fused.triton_rounding import rounded_rows

        def rounded() -> list[Tensor]:
            return rounded_rows(x, activation, factors, self.least, self.scale, levels)

        scope.choices.note_time(self, lambda: described("rounding", x, activation), lambda: rounded)
        return rounded()


def _least_peak(peaks: ir.Node, source: ir.Value) -> float | None:
    """Matches Max(ReduceMax(Abs(source)), least) over the last axis."""
    pair = split_constant(peaks) if len(peaks.inputs) == 2 else None
    largest = made_by(pair[0], "ReduceMax") if pair else None
    if not (pair and largest and len(largest.inputs) == 2 and attribute(largest, "keepdims", 1)):
        return None
    magnitudes, axes = made_by(largest.inputs[0], "Abs"), constant(largest.inputs[1])
    is_of_rows = magnitudes and magnitudes.inputs[0] is source and axes is not None and axes.tolist() == [-1]
    return scalar(pair[1]) if is_of_rows else None
