"""Fuses a transformer's GELUs, norms and embeddings into ONNX Runtime's operators, and packs its projections."""

import functools

import numpy as np
import onnx_ir as ir

from enginetune.api.spec import DeviceKind
from enginetune.backends.onnxruntime.passes.attention import FUSED_TYPES, MULTI_HEAD, is_plain_attention
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import (
    CONTRIB,
    Editor,
    attribute,
    constant,
    is_private,
    kind,
    made_by,
    operands,
    sole_reader,
    split_constant,
    typed,
)
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.passes import fusion
from enginetune.graph.patterns.formulas import match_linear
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array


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


def fuse_constant_embeddings(model: ir.Model, given: PassInput) -> int:
    editor, shapes, count = Editor(model), given.shapes(model), 0
    for norm in editor.nodes("LayerNormalization"):
        total, *weights = operands(norm)
        shape = tuple(shapes.of(total) or ())
        if len(shape) != 3 or not all(isinstance(size, int) for size in shape[1:]) or len(norm.outputs) > 1:
            continue
        if total.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or attribute(norm, "axis", -1) not in (-1, 2):
            continue
        terms = [(term, _same_in_every_row(term)) for term in _terms(total)]
        fixed = [row for _, row in terms if row is not None]
        varying = [term for term, row in terms if row is None]
        if not fixed or not varying or not all(shapes.same(term, total) for term in varying):
            continue
        if any(weight.const_value is None or shapes.of(weight) != shape[2:] for weight in weights):
            continue
        rows = np.broadcast_to(sum(row.astype(np.float32) for row in fixed), (1, *shape[1:]))
        skip = editor.constant(rows.astype(total.dtype.numpy()), f"{norm.name}/embeddings")
        summed = functools.reduce(functools.partial(editor.add, norm, "Add"), varying)
        epsilon = attribute(norm, "epsilon", 1e-5)
        fused = editor.add(norm, f"{CONTRIB}::SkipLayerNormalization", summed, skip, *weights, epsilon=epsilon)
        editor.replace(norm.outputs[0], typed(fused, total))
        count += 1
    editor.finish()
    return count


def _terms(value: ir.Value) -> list[ir.Value]:
    add = made_by(value, "Add") if is_private(value) else None
    return [term for operand in operands(add) for term in _terms(operand)] if add else [value]


def _same_in_every_row(value: ir.Value) -> Array | None:
    """Returns one row of a constant term. Folding skips a look-up whose result would be as large as the batch."""
    cast = made_by(value, "Cast")
    gather = made_by(cast.inputs[0] if cast else value, "Gather")
    if gather and attribute(gather, "axis", 0) == 0:
        table, indices = map(constant, gather.inputs)
        if table is None or indices is None or (table.ndim, indices.ndim) != (2, 2) or (indices != indices[:1]).any():
            return None
        row: Array = table[indices[:1]]
        return row
    array = constant(value)
    if array is None or array.ndim < 3:
        return array
    return array[:1] if (array == array[:1]).all() else None


def pack_projections(model: ir.Model, _: PassInput) -> int:
    """Computes the queries, keys and values of self-attention in one MatMul, inside the attention node."""
    editor, count = Editor(model), 0
    for node in editor.nodes(MULTI_HEAD):
        parts = [part for value in node.inputs[:3] if (part := match_linear(value))]
        if (
            len(parts) != 3
            or not is_plain_attention(node)
            or len({(p.matmul.inputs[0], p.weight.shape) for p in parts}) != 1
        ):
            continue
        name = operands(parts[0].matmul)[1].name
        weight = editor.constant(np.concatenate([part.weight for part in parts], axis=1), f"{name}/packed")
        bias = editor.constant(np.concatenate([part.bias for part in parts]), f"{name}/packed_bias")
        extras = [None, None, *node.inputs[5:]] if node.inputs[5:] else []
        settings = {name: attr.value for name, attr in node.attributes.items()}
        fused = editor.add(node, f"{CONTRIB}::Attention", parts[0].matmul.inputs[0], weight, bias, *extras, **settings)
        editor.replace(node.outputs[0], typed(fused, node.outputs[0]))
        count += 1
    editor.finish()
    return count


def drop_projection_biases(model: ir.Model, _: PassInput) -> int:
    """Saves two passes over memory: softmax ignores the keys' bias, and the values' can join the next layer's."""
    editor, count = Editor(model), 0
    for node in editor.nodes(MULTI_HEAD):
        if not is_plain_attention(node):
            continue
        if key := match_linear(node.inputs[1]):
            count += node.inputs[1] is not key.matmul.outputs[0]
            node.replace_input_with(1, key.matmul.outputs[0])
        value, matmul = match_linear(node.inputs[2]), sole_reader(node.outputs[0], "MatMul")
        add = sole_reader(matmul.outputs[0], "Add") if matmul else None
        if value and add and (following := match_linear(add.outputs[0])):
            index = 1 if add.inputs[0] is following.matmul.outputs[0] else 0
            editor.set_constant(add, index, following.bias + value.bias @ following.weight)
            node.replace_input_with(2, value.matmul.outputs[0])
            count += 1
    editor.finish()
    return count


def divide_by_roots(graph: ir.Model, _: PassInput) -> int:
    """Spells an RMS norm with a division, which is the only form that ONNX Runtime fuses by itself."""
    editor, count = Editor(graph), 0
    for node in editor.nodes("Reciprocal"):
        if made_by(root := node.inputs[0], "Sqrt") and (product := sole_reader(node.outputs[0], "Mul")):
            for source in (value for value in operands(product) if value is not node.outputs[0]):
                editor.fuse(product, "Div", source, root)
                count += 1
    editor.finish()
    return count
