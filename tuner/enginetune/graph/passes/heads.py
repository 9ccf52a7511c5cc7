"""Gives attention its axis of heads back, where an exporter has merged that into the batch for `torch.bmm`."""

import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, attribute, kind, operands, scalar, typed
from enginetune.graph.ir.shapes import Shape, Shapes


def split_heads(graph: ir.Model, shapes: Shapes) -> int:
    """Gives attention its axis of heads back, where an exporter has merged that into the batch for `torch.bmm`.

    The nodes between the Reshape that merges the two axes and the one that splits them then run on four axes.
    """
    editor, count = Editor(graph), 0
    nodes = list(editor.nodes("Div", "MatMul", "Mul", "Reshape", "Softmax", "Transpose"))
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
        elif tensors and all(value in split for value in tensors) and (settings := _in_four_axes(node)) is not None:
            leading = {split[value][1] for value in tensors}
            if len(leading) == 1:
                inputs = (split[value][0] if value in split else value for value in operands(node))
                split[result] = typed(editor.add(node, node.op_type, *inputs, **settings), result), leading.pop()
    editor.finish()
    return count


def _in_four_axes(node: ir.Node) -> dict[str, object] | None:
    """Returns the node's attributes for unmerged tensors, or None if it computes across the merged axis."""
    if node.op_type == "Transpose":
        return {"perm": (0, 1, 3, 2)} if tuple(attribute(node, "perm", ())) == (0, 2, 1) else None
    if node.op_type == "Softmax":
        return {"axis": -1} if attribute(node, "axis") in (-1, 2) else None
    return {}
