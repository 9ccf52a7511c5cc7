"""Fuses rotary positions. On a CPU, their dozen small nodes in each layer take a tenth of a small decoder's step."""

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import CONTRIB, Editor, typed
from enginetune.graph.ir.fold import fold
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.patterns.rotary import Rotary, match_rotary
from enginetune.graph.stages import PassInput

_HEADS_AND_TOKENS = (0, 2, 1, 3)


def fuse_rotary(graph: ir.Model, given: PassInput) -> int:
    editor, shapes = Editor(graph), given.shapes(graph)
    tables: dict[object, list[ir.Value]] = {}
    results = {}
    for node in editor.nodes("Add"):
        if not (found := match_rotary(shapes, node)) or found.source.dtype != ir.DataType.FLOAT:
            continue
        rows, heads, tokens, size = shapes.of(found.source) or ()
        # The kernel also takes the layout of the projections, so these Transposes cancel the graph's own.
        flat = editor.add(node, "Transpose", found.source, perm=_HEADS_AND_TOKENS)
        flat = editor.reshape(node, flat, [0, 0, heads * size])
        if (key := (found.cos, found.sin, rows, tokens)) not in tables:
            tables[key] = _tables(editor, shapes, node, found, flat)
        turned = editor.add(node, f"{CONTRIB}::RotaryEmbedding", flat, *tables[key], num_heads=heads)
        turned = editor.reshape(node, typed(turned, found.source), [0, 0, heads, size])
        results[node.outputs[0]] = editor.add(node, "Transpose", turned, perm=_HEADS_AND_TOKENS)
    editor.replace_all(results)
    if results:
        fold(graph, given.ranges)
    return len(results)


def _tables(editor: Editor, shapes: Shapes, near: ir.Node, found: Rotary, flat: ir.Value) -> list[ir.Value]:
    """Returns the row of each token in two tables of half a head's width, and those tables."""
    half = (shapes.of(found.source) or ())[3] // 2
    sizes, one = editor.add(near, "Shape", flat, end=2), editor.integers([1])
    wanted = editor.add(near, "Gather", editor.add(near, "Concat", sizes, one, axis=0), editor.integers([0, 2, 1, 2]))
    tables = []
    for table in (found.cos, found.sin):
        first = editor.add(near, "Slice", table, *(editor.integers([number]) for number in (0, half, -1)))
        tables.append(editor.reshape(near, editor.add(near, "Expand", first, wanted), [-1, half]))
    start, step = (editor.constant(np.array(number, np.int64), "number") for number in (0, 1))
    places = editor.add(near, "Range", start, editor.add(near, "ReduceProd", sizes, keepdims=0), step)
    return [editor.add(near, "Reshape", places, sizes, allowzero=1), *tables]
