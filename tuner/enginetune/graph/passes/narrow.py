"""Gives a graph that computes in fp16 inputs and outputs of that type."""

import onnx_ir as ir

from enginetune.graph.ir.edit import (
    Editor,
    attribute,
    kind,
    made_by,
    operands,
)
from enginetune.graph.stages import PassInput


def narrow_io(model: ir.Model, _: PassInput) -> int:
    """Moves the casts at the graph's edges out of it, so that half as many bytes travel to and from the device."""
    editor, count = Editor(model), 0
    for value in model.graph.inputs:
        casts = value.consumers()
        types = {attribute(cast, "to") if kind(cast) == "Cast" else None for cast in casts}
        if value.dtype == ir.DataType.FLOAT and types == {ir.DataType.FLOAT16} and not value.is_graph_output():
            value.type = ir.TensorType(ir.DataType.FLOAT16)
            for cast in casts:
                editor.replace(cast.outputs[0], value)
            count += 1
    for index, value in enumerate(model.graph.outputs):
        source = operands(widening)[0] if (widening := made_by(value, "Cast")) else None
        is_free = source is not None and source.producer() is not None and not source.is_graph_output()
        if source and is_free and (source.dtype, value.dtype) == (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            name, value.name = value.name, editor.value(value.name).name
            source.name, source.shape = name, value.shape
            model.graph.outputs[index] = source
            count += 1
    editor.finish()
    return count
