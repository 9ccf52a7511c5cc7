"""Spends less on the MatMuls that make an attention node's queries, keys and values."""

import numpy as np
import onnx_ir as ir

from enginetune.backends.onnxruntime.passes.attention import MULTI_HEAD
from enginetune.graph.ir.edit import CONTRIB, Editor, operands, sole_reader, typed
from enginetune.graph.patterns.linear import match_linear
from enginetune.graph.stages import PassInput


def pack_projections(model: ir.Model, _: PassInput) -> int:
    """Computes the queries, keys and values of self-attention in one MatMul, inside the attention node."""
    editor, count = Editor(model), 0
    for node in editor.nodes(MULTI_HEAD):
        parts = [part for value in node.inputs[:3] if (part := match_linear(value))]
        if len(parts) != 3 or not _is_plain(node) or len({(p.matmul.inputs[0], p.weight.shape) for p in parts}) != 1:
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
        if not _is_plain(node):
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


def _is_plain(node: ir.Node) -> bool:
    """Whether the node is as fuse_attention makes it. A model may bring its own, with caches and other masks."""
    return len(node.outputs) == 1 and len(node.inputs) in (3, 6) and not any(node.inputs[3:5])
