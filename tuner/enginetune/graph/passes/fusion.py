"""Replaces the layers that patterns match by neutral nodes, and brings attention into a form that matches."""

from collections.abc import Callable

import onnx_ir as ir

from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import Editor, attribute, constant, kind, made_by, operands, scalar, sole_reader, typed
from enginetune.graph.ir.shapes import Shape, Shapes
from enginetune.graph.patterns.attention import Attention, match_attention
from enginetune.graph.patterns.formulas import Gelu, match_gelu, match_group_norm


def fuse_attention(
    graph: ir.Model, shapes: Shapes, accepts: Callable[[Attention], bool] = lambda _: True, *, takes_caps: bool = False
) -> int:
    """Fuses each attention that the back end accepts, and returns their number. The others keep their nodes."""
    editor, count = Editor(graph), 0
    for node in editor.nodes("Softmax", "Attention"):
        if (found := match_attention(shapes, node)) and (takes_caps or not found.cap) and accepts(found):
            inputs = (found.query, found.key, found.value, *(mask.value for mask in found.masks))
            kinds = ir.AttrInt64s("masks", [mask.kind for mask in found.masks])
            settings = {"scale": found.scale, "key_is_swapped": int(found.key_is_swapped), "masks": kinds}
            fills = ir.AttrFloat32s("fills", [mask.fill for mask in found.masks])
            settings |= {"fills": fills, "guarded": int(found.guarded), "cap": found.cap}
            editor.fuse(found.last, neutral.ATTENTION, *inputs, **settings)
            count += 1
    editor.finish()
    return count


def fuse_gelu(graph: ir.Model, accepts: Callable[[Gelu], bool] = lambda _: True) -> int:
    editor, count = Editor(graph), 0
    for node in editor.nodes("Erf", "Tanh", "Gelu"):
        if (found := match_gelu(node)) and accepts(found):
            editor.fuse(found.last, neutral.GELU, found.source, approximate=found.approximate)
            count += 1
    editor.finish()
    return count


def fuse_group_norm(graph: ir.Model, shapes: Shapes) -> int:
    editor, count = Editor(graph), 0
    for node in editor.nodes("InstanceNormalization"):
        if found := match_group_norm(shapes, node):
            inputs = (found.source, *node.inputs[1:], *found.affine)
            editor.fuse(found.last, neutral.GROUP_NORM, *inputs, num_groups=found.groups, **node.attributes)
            count += 1
    editor.finish()
    return count


def merge_equal_scalars(graph: ir.Model) -> None:
    """Merges equal integer constants, and equal numbers without axes. Weights stay apart, for a refit."""
    editor, first = Editor(graph), dict[object, ir.Value]()
    for value in list(graph.graph.initializers.values()):
        array = constant(value)
        if array is None or (array.ndim and array.dtype != "int64") or value.is_graph_output():
            continue
        if (same := first.setdefault((array.dtype, array.shape, array.tobytes()), value)) is not value:
            editor.replace(value, same)
    editor.finish()


def unflatten_softmax(graph: ir.Model, shapes: Shapes) -> int:
    """Drops the Flatten and the Reshape that ONNX puts around a Softmax of the last axis as it raises an old model."""
    editor, count = Editor(graph), 0
    for node in editor.nodes("Softmax"):
        flatten, restore = made_by(node.inputs[0], "Flatten"), sole_reader(node.outputs[0], "Reshape")
        if not (flatten and restore and attribute(node, "axis", -1) in (-1, 1)):
            continue
        source, measure = operands(flatten)[0], made_by(restore.inputs[1], "Shape")
        is_restored = (measure and measure.inputs[0] is source) or shapes.same(source, restore.outputs[0])
        if is_restored and attribute(flatten, "axis", 1) in (-1, (shapes.rank(source) or 0) - 1):
            editor.replace(restore.outputs[0], typed(editor.add(restore, "Softmax", source, axis=-1), source))
            count += 1
    editor.finish()
    return count


def split_heads(graph: ir.Model, shapes: Shapes) -> int:
    """Gives attention its axis of heads back, where an exporter has merged that into the batch for `torch.bmm`.

    The nodes between the Reshape that merges the two axes and the one that splits them then run on four axes.
    """
    editor, count = Editor(graph), 0
    nodes = list(editor.nodes("Add", "Div", "MatMul", "Mul", "Reshape", "Softmax", "Transpose"))
    terms = {value: shapes.of(value) or () for node in editor.nodes("Add") for value in operands(node)}
    outlines = {node: (shapes.of(node.inputs[0]) or (), shapes.of(node.outputs[0]) or ()) for node in nodes}
    # For each merged value: the same in four axes, and the sizes of the first two.
    split: dict[ir.Value, tuple[ir.Value, Shape]] = {}
    for node, (before, after) in outlines.items():
        source, result = operands(node)[0], node.outputs[0]
        tensors = [value for value in operands(node) if scalar(value) is None or shapes.rank(value)]
        if kind(node) == "Reshape":
            if len(before) == 4 and len(after) == 3 and before[2:] == after[1:]:
                split[result] = source, before[:2]
            elif source in split and after == (*split[source][1], *before[1:]):
                editor.replace(result, split[source][0])
                count += 1
        elif kind(node) == "Add" and len(merged := [value for value in tensors if value in split]) == 1:
            # A bias for each head, as relative positions give.
            (scores, sizes), bias = split[merged[0]], next(v for v in operands(node) if v is not merged[0])
            if isinstance(sizes[1], int) and len(terms[bias]) == 3 and terms[bias][0] == terms[merged[0]][0]:
                unmerged = editor.add(node, "Add", scores, _with_heads(editor, node, bias, sizes[1]))
                split[result] = typed(unmerged, result), sizes
        elif tensors and all(value in split for value in tensors) and (settings := _in_four_axes(node)) is not None:
            leading = {split[value][1] for value in tensors}
            if len(leading) == 1:
                inputs = (split[value][0] if value in split else value for value in operands(node))
                split[result] = typed(editor.add(node, node.op_type, *inputs, **settings), result), leading.pop()
    editor.finish()
    return count


def _with_heads(editor: Editor, near: ir.Node, merged: ir.Value, heads: int) -> ir.Value:
    matrix = editor.add(near, "Gather", editor.add(near, "Shape", merged), editor.integers([1, 2]))
    shape = editor.add(near, "Concat", editor.integers([-1, heads]), matrix, axis=0)
    return typed(editor.add(near, "Reshape", merged, shape), merged)


def _in_four_axes(node: ir.Node) -> dict[str, object] | None:
    """Returns the node's attributes for unmerged tensors, or None if it computes across the merged axis."""
    if node.op_type == "Transpose":
        return {"perm": (0, 1, 3, 2)} if tuple(attribute(node, "perm", ())) == (0, 2, 1) else None
    if node.op_type == "Softmax":
        return {"axis": -1} if attribute(node, "axis") in (-1, 2) else None
    return {}
