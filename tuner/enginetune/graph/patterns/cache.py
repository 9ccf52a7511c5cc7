"""Matches a decoder's cache: an input to which new keys or values are appended for one attention."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from enginetune.graph.ir.edit import attribute, made_by, operands
from enginetune.graph.ir.shapes import Shapes


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one layer, as [batch, heads, tokens, head size]. A head may serve several queries'."""

    past: ir.Value
    new: ir.Value
    present: ir.Value


def match_cache(shapes: Shapes, value: ir.Value, state: Mapping[str, str], *, is_swapped: bool = False) -> Cache | None:
    """Walks back from what an attention reads. `state` has the output that feeds each input of the state."""
    if is_swapped:
        swap = made_by(value, "Transpose")
        if not swap or tuple(attribute(swap, "perm", ())) != (0, 1, 3, 2):
            return None
        value = operands(swap)[0]
    concat = made_by(present := _before_repeat(shapes, value), "Concat")
    if not concat or len(concat.inputs) != 2 or attribute(concat, "axis") not in (2, -2) or shapes.rank(present) != 4:
        return None
    past, new = operands(concat)
    is_state = past.is_graph_input() and present.is_graph_output() and state.get(str(past.name)) == present.name
    return Cache(past, new, present) if is_state else None


def _before_repeat(shapes: Shapes, value: ir.Value) -> ir.Value:
    """Sees through the copies of each head that grouped queries get."""
    merge = made_by(value, "Reshape")
    expand = made_by(merge.inputs[0], "Expand") if merge else None
    widen = made_by(expand.inputs[0], "Unsqueeze", "Reshape") if expand else None
    if not (expand and widen):
        return value
    own, wide, copies, merged = (
        shapes.of(v) or () for v in (widen.inputs[0], widen.outputs[0], expand.outputs[0], value)
    )
    if (len(own), len(copies), len(merged)) != (4, 5, 4) or wide != (*own[:2], 1, *own[2:]):
        return value
    is_repeat = (copies[1], copies[4], merged[1], merged[3]) == (own[1], own[3], own[1] * copies[2], own[3])
    return operands(widen)[0] if is_repeat else value
