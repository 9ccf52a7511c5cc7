"""Fuses a transformer's GELUs, residuals and layer norms into ONNX Runtime's own operators."""

import onnx_ir as ir

from enginetune.api.spec import DeviceKind
from enginetune.backends.onnxruntime.passes.attention import FUSED_TYPES
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import (
    CONTRIB,
    Editor,
    attribute,
    is_private,
    kind,
    made_by,
    operands,
    split_constant,
    typed,
)
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.passes import fusion
from enginetune.graph.stages import PassInput


def fuse_gelus_and_norms(graph: ir.Model, given: PassInput) -> int:
    count = fusion.fuse_gelu(graph, lambda found: found.source.dtype in FUSED_TYPES)
    editor, shapes = Editor(graph), given.shapes(graph)
    # From the end, so that a match never meets a value that is newer than the shapes.
    for node in reversed(list(editor.nodes(neutral.GELU, "LayerNormalization"))):
        if kind(node) == neutral.GELU:
            _lower_gelu(editor, shapes, node)
        elif operands(node)[0].dtype in FUSED_TYPES:
            count += _keep_skip_apart(node) if given.device is DeviceKind.CPU else _fuse_skip(editor, shapes, node)
    editor.finish()
    return count


def _without_bias(shapes: Shapes, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    pair = split_constant(made_by(value, "Add"))
    shape = shapes.of(value)
    return pair if pair and shape and shapes.of(pair[1]) == shape[-1:] and shapes.same(pair[0], value) else None


def _keep_skip_apart(norm: ir.Node) -> bool:
    """Turns a residual Add into a Sum, which is not fused. On a CPU the fused kernel takes twice as long."""
    if add := made_by(norm.inputs[0], "Add"):
        add.op_type = "Sum"
    return add is not None


def _fuse_skip(editor: Editor, shapes: Shapes, norm: ir.Node) -> bool:
    total, scale, *bias = operands(norm)
    add, shape = made_by(total, "Add"), shapes.of(total) or ()
    if add is None or len(shape) != 3 or attribute(norm, "axis", -1) not in (-1, 2) or len(norm.outputs) > 1:
        return False
    first, second = operands(add)
    if not (shapes.same(first, total) and shapes.same(second, total)):
        return False
    if any(value.const_value is None or shapes.of(value) != shape[2:] for value in (scale, *bias)):
        return False
    inputs: list[ir.Value | None] = [first, second, scale, *bias]
    for branch, skip in ((first, second), (second, first)):
        if is_private(branch) and (pair := _without_bias(shapes, branch)):
            inputs = [pair[0], skip, scale, bias[0] if bias else None, pair[1]]
    fused = editor.add(norm, f"{CONTRIB}::SkipLayerNormalization", *inputs, epsilon=attribute(norm, "epsilon", 1e-5))
    editor.replace(norm.outputs[0], typed(fused, total))
    if not is_private(total):
        # Where the norm comes before each block, the sum goes on as the residual. It is the fourth output.
        node = fused.producer()
        assert node is not None
        node.resize_outputs(4)
        node.outputs[1].name = node.outputs[2].name = ""
        node.outputs[3].name = editor.value(f"{node.name}/sum").name
        editor.replace(total, typed(node.outputs[3], total))
    return True


def _lower_gelu(editor: Editor, shapes: Shapes, node: ir.Node) -> None:
    source = operands(node)[0]
    inputs = _without_bias(shapes, source) or (source,)
    exact = "BiasGelu" if len(inputs) == 2 else "Gelu"
    operator = "FastGelu" if attribute(node, "approximate") == "tanh" else exact
    editor.replace(node.outputs[0], typed(editor.add(node, f"{CONTRIB}::{operator}", *inputs), source))
