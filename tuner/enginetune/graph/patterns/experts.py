"""Matches a mixture of gated experts in the form in which a checkpoint's is exported: all run, and most are zeroed."""

from dataclasses import dataclass

import onnx_ir as ir

from enginetune.graph.ir.edit import attribute, constant, made_by, operands, scalar
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.patterns.formulas import silu_after
from enginetune.model.prepared import Array

# These give no negative number unless they are given one.
_COMBINING = ("Add", "Clip", "Div", "Mul")
_CHOOSING = ("Cast", "Gather", "GatherElements", "ReduceSum", "Reshape", "Squeeze", "TopK", "Unsqueeze")


@dataclass(frozen=True)
class Experts:
    """The sum over the experts of share * down(silu(gate(source)) * up(source))."""

    source: ir.Value
    """[tokens, width]"""
    shares: ir.Value
    """[tokens, experts, 1]. None is negative."""
    chosen: int
    """The most experts that have a share of one token."""
    gate_and_up: Array
    """[experts, 2, inner width, width]"""
    down: Array
    """[width, experts, inner width]"""


def match_experts(shapes: Shapes, last: ir.Node) -> Experts | None:
    """Walks back from the product that adds the experts up."""
    flatten = made_by(last.inputs[0], "Reshape")
    if (down := _weight(last)) is None or not flatten or not (zeroing := made_by(flatten.inputs[0], "Where")):
        return None
    test, weighted = made_by(zeroing.inputs[0], "Equal"), made_by(zeroing.inputs[2], "Mul")
    if not (test and weighted and scalar(test.inputs[1]) == scalar(zeroing.inputs[1]) == 0):
        return None
    inner, shares = operands(weighted)
    if shares is not test.inputs[0] or not (first := _product_before_gate(inner)):
        return None
    source, up, shape = operands(first)[0], _weight(first), shapes.of(inner) or ()
    if up is None or len(shape) != 3 or not all(isinstance(size, int) for size in shape[1:]):
        return None
    (tokens, count, width), outer = shape, up.shape[1]
    if (shapes.of(source), shapes.of(shares)) != ((tokens, outer), (tokens, count, 1)):
        return None
    if len(up) != 2 * count * width or down.shape != (outer, count * width) or not (chosen := _chosen(shapes, shares)):
        return None
    up, down = up.reshape(count, 2, width, outer), down.reshape(outer, count, width)
    return Experts(source, shares, min(chosen, count), up, down)


def _weight(gemm: ir.Node) -> Array | None:
    """Returns [outputs, inputs] of a linear layer without a bias."""
    settings = attribute(gemm, "alpha", 1), attribute(gemm, "transA", 0), attribute(gemm, "transB", 0)
    return constant(gemm.inputs[1]) if len(operands(gemm)) == 2 and settings == (1, 0, 1) else None


def _product_before_gate(inner: ir.Value) -> ir.Node | None:
    """Returns the layer of whose halves a value is silu(first) * second."""
    gated = made_by(inner, "Mul")
    split = made_by(gated.inputs[1], "Split") if gated else None
    if not (gated and split) or split.outputs[1:] != (gated.inputs[1],) or attribute(split, "axis") not in (2, -1):
        return None
    silu, unflatten = silu_after(split.outputs[0]), made_by(split.inputs[0], "Reshape")
    is_gated = silu and silu[1].outputs[0] is gated.inputs[0]
    return made_by(unflatten.inputs[0], "Gemm") if unflatten and is_gated else None


def _chosen(shapes: Shapes, shares: ir.Value) -> int | None:
    """Returns how many weights each token deals out to experts, each to at most one."""
    total = made_by(shares, "ReduceSum")
    dealt = made_by(total.inputs[0], "Where") if total and scalar([*total.inputs, None][1]) == 2 else None
    is_own = made_by(dealt.inputs[0], "Equal") if dealt else None
    if not (dealt and is_own) or scalar(dealt.inputs[2]) != 0 or not _is_never_negative(dealt.inputs[1]):
        return None
    picks, numbers = shapes.of(is_own.inputs[0]) or (), constant(is_own.inputs[1])
    tokens, count, _ = shapes.of(shares) or ()
    if numbers is None or numbers.tolist() != [[number] for number in range(count)] or picks[:-1] != (tokens, 1):
        return None
    return picks[2] if isinstance(picks[2], int) and shapes.of(dealt.inputs[1]) == picks else None


def _is_never_negative(value: ir.Value | None) -> bool:
    if (own := constant(value)) is not None:
        return bool((own >= 0).all())
    if node := made_by(value, *_COMBINING, *_CHOOSING):
        return all(map(_is_never_negative, operands(node) if node.op_type in _COMBINING else node.inputs[:1]))
    return bool(made_by(value, "Sigmoid", "Softmax"))
