"""Keeps a graph with ranged dimensions fit for capture as a CUDA graph.

ONNX Runtime does arithmetic on sizes on the CPU. If a GPU node then reads such a number as data, as the index
arithmetic of attention masks does, it has to be copied, and a graph with a copy in it cannot be captured.
"""

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, kind, operands, subgraphs
from enginetune.graph.stages import PassInput

# From this position on, the inputs of these operators are read on the CPU.
_FIRST_HOST_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "TopK"), 1),
    **dict.fromkeys(("Trilu", "Unsqueeze"), 1),
}


def make_sizes_on_device(model: ir.Model, given: PassInput) -> int:
    """Has the GPU make each such number itself, as a range of length one."""
    editor, shapes, count = Editor(model), given.shapes(model), 0
    on_host: set[ir.Value] = set()

    def on_device(value: ir.Value | None) -> ir.Value | None:
        if value is None or value not in on_host or (maker := value.producer()) is None:
            return value
        shape = shapes.of(value)
        if value.dtype == ir.DataType.INT64 and shape is not None and set(shape) <= {1}:
            number, one = editor.reshape(maker, value, []), editor.constant(np.array(1, np.int64), "one")
            made = editor.add(maker, "Range", number, editor.add(maker, "Add", number, one), one)
            return editor.reshape(maker, made, shape)
        if kind(maker) == "Shape" or len(maker.outputs) > 1:
            return value
        return editor.add(maker, kind(maker), *map(on_device, maker.inputs), **maker.attributes)

    for node in list(model.graph):
        first = _FIRST_HOST_INPUT.get(kind(node), len(node.inputs))
        data = [value for value in node.inputs[:first] if value is not None and value.const_value is None]
        stays = data and on_host.issuperset(data) and on_host.issuperset(v for v in operands(node) if v.producer())
        if stays or kind(node) in ("Shape", "Size"):
            on_host.update(node.outputs)
        elif not subgraphs(node):
            for index, value in enumerate(node.inputs[:first]):
                node.replace_input_with(index, on_device(value))
                count += node.inputs[index] is not value
    editor.finish()
    return count
