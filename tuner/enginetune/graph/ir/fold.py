"""Pins dimensions, and folds away what then no longer depends on the inputs."""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from enginetune.graph.ir.edit import Editor, attribute, kind, made_by, operands
from enginetune.graph.ir.shapes import Ranges, Shapes


def pin(model: ir.Model, sizes: Mapping[str, int], ranges: Ranges) -> Shapes:
    """Gives the named axes of the inputs these sizes, and folds."""
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else sizes.get(str(dim), dim) for dim in value.shape])
    shapes = fold(model, ranges)
    for value in model.graph.outputs:
        found = shapes.of(value)
        if value.shape is not None and found is not None and len(found) == len(value.shape):
            value.shape = ir.Shape(
                [new if isinstance(new, int) else old for old, new in zip(value.shape, found, strict=True)]
            )
    return shapes


def fold(model: ir.Model, ranges: Ranges) -> Shapes:
    """Replaces constant computations by their results, and drops no-ops. Returns the shapes as they then are."""
    shapes = Shapes(model, ranges)
    if fold_branches(model, shapes):
        shapes = Shapes(model, ranges)
    editor = Editor(model)
    for node in list(model.graph):
        for output in node.outputs:
            if (content := shapes.computed(output)) is not None and not output.is_graph_output():
                # A folded weight is still found under a name that begins with its own.
                weights = [value for value in operands(node) if value.const_value is not None]
                name = f"{weights[0].name}/{node.op_type}" if len(weights) == 1 and content.size > 64 else output.name
                editor.replace(output, editor.constant(content, name))
        if node.outputs[0].uses() or node.outputs[0].is_graph_output():
            _shorten(editor, shapes, node)
    editor.finish()
    return Shapes(model, ranges)


def fold_branches(model: ir.Model, shapes: Shapes) -> int:
    """Replaces each If whose condition is the same in every call by that branch. Returns how many there were."""
    count, editor, graph = 0, Editor(model), model.graph
    for node in graph:  # It also reaches the nodes of a branch, as they are put after the If.
        if (branch := shapes.branch(node)) is None:
            continue
        results, inner = list(branch.outputs), list(branch)
        branch.outputs.clear()
        for value in list(branch.initializers.values()):
            del branch.initializers[str(value.name)]
            value.name = editor.value(value.name).name
            graph.register_initializer(value)
        branch.remove(inner)
        graph.insert_after(node, inner)
        for output, result in zip(node.outputs, results, strict=True):
            editor.replace(output, result)
        count += 1
    if count:
        editor.finish()
        NameFixPass()(model)
    return count


def _shorten(editor: Editor, shapes: Shapes, node: ir.Node) -> None:
    if kind(node) not in ("Cast", "Expand", "Identity", "Reshape", "Transpose"):
        return
    source, output = operands(node)[0], node.outputs[0]
    match node.op_type:
        case "Cast":
            is_no_op = source.dtype == attribute(node, "to")
        case "Expand":
            is_no_op = shapes.same(source, output)
        case "Reshape":
            source = _simplify_reshape(editor, shapes, node)
            is_no_op = shapes.same(source, output)
        case "Transpose":
            order = attribute(node, "perm")
            if order and (earlier := made_by(source, "Transpose")) and (first := attribute(earlier, "perm")):
                source, order = operands(earlier)[0], [first[axis] for axis in order]
                node.replace_input_with(0, source)
                node.attributes["perm"] = ir.AttrInt64s("perm", order)
            is_no_op = bool(order) and list(order) == sorted(order)
        case _:
            is_no_op = not output.is_graph_output()
    if is_no_op:
        editor.replace(output, source)


def _simplify_reshape(editor: Editor, shapes: Shapes, node: ir.Node) -> ir.Value:
    """Skips earlier reshapes and writes the target as a constant, where 0 and -1 can say it. Returns the new input."""
    chain = [operands(node)[0]]
    while earlier := made_by(chain[-1], "Reshape"):
        chain.append(operands(earlier)[0])
    wanted = shapes.of(node.outputs[0])
    if wanted is None or 0 in wanted or len(node.inputs) != 2:
        return chain[0]
    for source in reversed(chain):
        have = shapes.of(source) or ()
        target = [
            n if isinstance(n, int) else 0 if have[axis : axis + 1] == (n,) else -1 for axis, n in enumerate(wanted)
        ]
        # -1 is ambiguous in an empty tensor, which a size that the data decides can bring about.
        if target.count(-1) <= 1 and all(isinstance(size, int) or size.is_positive for size in wanted):
            if source is not chain[0] or operands(node)[1].const_value is None:
                node.replace_input_with(0, source)
                node.replace_input_with(1, editor.integers(target))
                node.attributes.pop("allowzero", None)
            return source
    return chain[0]
