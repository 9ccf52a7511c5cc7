"""Matches attention, as both of PyTorch's exporters and ONNX's own operator write it.

Whatever the graph adds to the scores is kept as it is, so every kind of mask keeps its meaning: padding on either side,
causal masks, windows and position biases.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from enginetune.graph.ir.edit import attribute, is_private, made_by, operands, scalar, sole_reader, split_constant
from enginetune.graph.ir.neutral import MaskKind
from enginetune.graph.ir.shapes import Shapes


@dataclass(frozen=True)
class MatchedMask:
    """A mask: a tensor to add to the scores, or a condition under which a score is visible or hidden."""

    value: ir.Value
    kind: MaskKind = MaskKind.ADDED
    fill: float = -math.inf
    """The score of a key that a condition hides."""


@dataclass(frozen=True)
class Attention:
    """A matched attention. Its tensors are [batch, heads, tokens, head size]; the key may have the last two swapped."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    key_is_swapped: bool
    scale: float | None
    masks: tuple[MatchedMask, ...]
    last: ir.Node
    guarded: bool = True
    """True if a row whose scores are all minus infinity gives zeros."""
    cap: float | None = None
    """The scaled scores go through cap * tanh(score / cap) before any mask, as in Gemma 2."""


def match_attention(shapes: Shapes, node: ir.Node) -> Attention | None:
    """Matches the attention around a Softmax, or an Attention node. Its tensors must all have four known axes."""
    found = _match_softmax(shapes, node) if node.op_type == "Softmax" else _match_operator(node)
    if found is None or any(shapes.rank(tensor) != 4 for tensor in (found.query, found.key, found.value)):
        return None
    return found if all(shapes.rank(mask.value) in (0, 1, 2, 3, 4) for mask in found.masks) else None


def _match_operator(node: ir.Node) -> Attention | None:
    inputs = operands(node)
    special = any(attribute(node, name, 0) for name in ("is_causal", "softcap")) or any(
        "window" in n for n in node.attributes
    )
    if special or any(node.inputs[4:]) or any(output.name for output in node.outputs[1:]):
        return None
    masks = tuple(
        MatchedMask(mask, MaskKind.VISIBLE_WHERE_TRUE if mask.dtype == ir.DataType.BOOL else MaskKind.ADDED)
        for mask in inputs[3:]
    )
    return Attention(inputs[0], inputs[1], inputs[2], False, attribute(node, "scale"), masks, node)


def _match_softmax(shapes: Shapes, softmax: ir.Node) -> Attention | None:
    weights = _past_nan_guard(softmax.outputs[0])
    last = sole_reader(weights, "MatMul")
    scores = _match_scores(operands(softmax)[0])
    if last is None or last.inputs[0] is not weights or scores is None or attribute(softmax, "axis") not in (-1, 3):
        return None
    matmul, scale, cap, masks = scores
    (query, query_scale), (key, key_scale) = (_unscaled(value) for value in operands(matmul))
    scale *= query_scale * key_scale
    unswapped = _before_swap(shapes, key)
    if scale <= 0 or shapes.rank(weights) != 4:
        return None
    guarded = weights is not softmax.outputs[0]
    return Attention(query, unswapped or key, operands(last)[1], unswapped is None, scale, masks, last, guarded, cap)


def _past_nan_guard(weights: ir.Value) -> ir.Value:
    """Skips Where(IsNaN(weights), 0, weights), which PyTorch adds for rows with no visible key."""
    readers = {reader.op_type: reader for reader in weights.consumers()}
    if len(weights.uses()) != 2 or set(readers) != {"IsNaN", "Where"} or weights.is_graph_output():
        return weights
    test, zero, other = readers["Where"].inputs
    is_guard = test is readers["IsNaN"].outputs[0] and scalar(zero) == 0 and other is weights
    return readers["Where"].outputs[0] if is_guard else weights


def _match_scores(value: ir.Value) -> tuple[ir.Node, float, float | None, tuple[MatchedMask, ...]] | None:
    """Walks back over masks, then over any cap and scaling, to the MatMul of queries and keys."""
    if not is_private(value):
        return None
    choices = []
    if add := made_by(value, "Add"):
        first, second = operands(add)
        choices = [(first, _added_mask(second)), (second, _added_mask(first))]
    elif where := made_by(value, "Where"):
        choices = _fillings(where)
    for scores, mask in choices:
        if found := _match_scores(scores):
            return *found[:3], (*found[3], mask)
    (value, scale), cap = _unscaled(value), None
    if (tanh := made_by(value, "Tanh")) and is_private(value) and scale > 0:
        (value, inner), cap = _unscaled(operands(tanh)[0]), scale
        scale *= inner
    matmul = made_by(value, "MatMul")
    return (matmul, scale, cap, ()) if matmul and is_private(value) else None


def _fillings(where: ir.Node) -> list[tuple[ir.Value, MatchedMask]]:
    """Lists what a node lets through and when, if it hides scores behind a very low number."""
    condition, first, second = operands(where)
    readings = [(first, second, MaskKind.VISIBLE_WHERE_TRUE), (second, first, MaskKind.VISIBLE_WHERE_FALSE)]
    # Converting a graph to fp16 brings such numbers within its range.
    low = -3e4 if first.dtype == ir.DataType.FLOAT16 else -1e9
    found = [(kept, MatchedMask(condition, when, scalar(fill) or 0)) for kept, fill, when in readings]
    return [(kept, mask) for kept, mask in found if mask.fill <= low]


def _added_mask(value: ir.Value) -> MatchedMask:
    """Describes an added mask by its condition if possible, since each layer may turn that into numbers anew."""
    fillings = _fillings(where) if (where := made_by(value, "Where")) else []
    return next((mask for kept, mask in fillings if scalar(kept) == 0), MatchedMask(value))


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    scale = 1.0
    while node := made_by(value, "Mul", "Div"):
        pair = split_constant(node)
        if pair is None or not (factor := scalar(pair[1])) or (node.op_type == "Div" and node.inputs[0] is not pair[0]):
            break
        value, scale = pair[0], scale * factor if node.op_type == "Mul" else scale / factor
    return value, scale


def _before_swap(shapes: Shapes, key: ir.Value) -> ir.Value | None:
    """Sees through a swap of the last two axes that is done with batch and heads merged."""
    split = made_by(key, "Reshape")
    swap = made_by(split.inputs[0], "Transpose") if split else None
    merge = made_by(swap.inputs[0], "Reshape") if swap else None
    if swap is None or merge is None or tuple(attribute(swap, "perm", ())) != (0, 2, 1):
        return None
    before, merged, after = (shapes.of(value) or () for value in (merge.inputs[0], merge.outputs[0], key))
    swapped = len(before) == 4 and merged[1:] == before[2:] and after == (*before[:2], before[3], before[2])
    return merge.inputs[0] if swapped else None
