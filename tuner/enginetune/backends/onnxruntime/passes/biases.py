"""Moves the biases of attention's projections into their weights, so that nothing runs between MatMul and attention.

A layer norm gives scale * n + bias, where n has a mean of zero. With a bias of _LEVEL * scale instead, the mean of its
output over its scale is always _LEVEL. So a MatMul can read a constant off that output, and make any bias from it.
"""

import numpy as np
import onnx_ir as ir

from enginetune.backends.onnxruntime.passes.attention import MULTI_HEAD
from enginetune.graph.ir.edit import CONTRIB, Editor, attribute, constant, is_private, kind, made_by, operands
from enginetune.graph.patterns.linear import match_linear
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

_SKIP_NORM = f"{CONTRIB}::SkipLayerNormalization"
_SCALE_INPUT = {"LayerNormalization": 1, _SKIP_NORM: 2}
_SKIP_BIAS_INPUT = 4
# Far above the rounding noise of a mean, and low enough to add only 3% to the rounding of each activation.
_LEVEL = 0.25
# The weights grow as one over the scale.
_SMALLEST_SCALE = 1e-3


def absorb_biases(model: ir.Model, _: PassInput) -> int:
    editor, count = Editor(model), 0
    biased: dict[ir.Node, tuple[ir.Value, Array]] = {}
    for attention in editor.nodes(MULTI_HEAD):
        for value in filter(None, attention.inputs[:3]):
            if made_by(value, "Add") and (found := match_linear(value)) and is_private(found.matmul.outputs[0]):
                biased[found.matmul] = value, found.bias
    for source in dict.fromkeys(operands(matmul)[0] for matmul in biased):
        if (norm := made_by(source, *_SCALE_INPUT)) and source is norm.outputs[0] and _can_change_bias(norm):
            _change_bias(editor, norm, biased)
            count += 1
    editor.finish()
    return count


def _can_change_bias(norm: ir.Node) -> bool:
    """Whether its bias is ours to choose, as everything that reads its output can make up for another."""
    at = _SCALE_INPUT[kind(norm)]
    scale = constant(norm.inputs[at])
    if scale is None or scale.ndim != 1 or np.abs(scale).min() < _SMALLEST_SCALE or _vector(norm, at + 1) is None:
        return False
    if attribute(norm, "axis", -1) not in (-1, 2) or norm.outputs[0].is_graph_output():
        return False
    return all(_makes_up(reader, index, scale.size) for reader, index in _readers(norm))


def _readers(norm: ir.Node) -> list[tuple[ir.Node, int]]:
    return [use for use in norm.outputs[0].uses() if kind(use.node) != "Shape"]


def _makes_up(reader: ir.Node, index: int, width: int) -> bool:
    if kind(reader) == _SKIP_NORM:
        return index < 2 and _vector(reader, _SKIP_BIAS_INPUT) is not None
    weight = constant(reader.inputs[1]) if kind(reader) == "MatMul" else None
    return weight is not None and weight.shape[:-1] == (width,)


def _change_bias(editor: Editor, norm: ir.Node, biased: dict[ir.Node, tuple[ir.Value, Array]]) -> None:
    at = _SCALE_INPUT[kind(norm)]
    dtype = np.asarray(constant(norm.inputs[at])).dtype
    scale, old = (np.asarray(_vector(norm, index)) for index in (at, at + 1))
    new = _LEVEL * scale
    lost, reads_one = old - new, 1 / (new * scale.size)
    editor.set_constant(norm, at + 1, new.astype(dtype))
    for reader, _ in _readers(norm):
        if kind(reader) == _SKIP_NORM:
            editor.set_constant(reader, _SKIP_BIAS_INPUT, (lost + _vector(reader, _SKIP_BIAS_INPUT)).astype(dtype))
            continue
        weight = np.asarray(constant(reader.inputs[1]), np.float32)
        bias = lost @ weight
        if reader in biased:
            total, own = biased[reader]
            bias += own
            editor.replace(total, reader.outputs[0])
        editor.set_constant(reader, 1, (weight + np.outer(reads_one, bias)).astype(dtype))


def _vector(node: ir.Node, index: int) -> Array | None:
    """A constant input with one axis, in fp32. One that is left out counts as zero."""
    if index >= len(node.inputs) or node.inputs[index] is None:
        return np.zeros(1, np.float32)
    array = constant(node.inputs[index])
    return array.astype(np.float32) if array is not None and array.ndim == 1 else None
