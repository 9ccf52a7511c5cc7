"""Replaces the layers that patterns match by neutral nodes."""

from collections.abc import Callable

import onnx_ir as ir

from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import Editor, constant
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.patterns.attention import Attention, match_attention
from enginetune.graph.patterns.gelu import Gelu, match_gelu
from enginetune.graph.patterns.norms import match_group_norm


def fuse_attention(graph: ir.Model, shapes: Shapes, accepts: Callable[[Attention], bool] = lambda _: True) -> int:
    """Fuses each attention that the back end accepts, and returns their number. The others keep their nodes."""
    editor, count = Editor(graph), 0
    for node in editor.nodes("Softmax", "Attention"):
        if (found := match_attention(shapes, node)) and accepts(found):
            inputs = (found.query, found.key, found.value, *(mask.value for mask in found.masks))
            kinds = ir.AttrInt64s("masks", [mask.kind for mask in found.masks])
            settings = {"scale": found.scale, "key_is_swapped": int(found.key_is_swapped), "masks": kinds}
            fills = ir.AttrFloat32s("fills", [mask.fill for mask in found.masks])
            editor.fuse(found.last, neutral.ATTENTION, *inputs, fills=fills, guarded=int(found.guarded), **settings)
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
            inputs = (found.source, *node.inputs[1:])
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
