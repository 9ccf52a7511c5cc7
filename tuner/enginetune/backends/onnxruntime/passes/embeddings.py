"""Adds and normalizes position and token-type embeddings in one kernel, once pinned shapes have made them constant."""

import functools

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import CONTRIB, Editor, attribute, constant, is_private, made_by, operands, typed
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array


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
