"""Fuses a ReLU with the addition before it, for which ONNX Runtime has no 16-bit GPU kernel.

It has one for GELU, which differs from ReLU by at most 0.17, and only near zero. Convolutions, pooling and ReLU all
commute with a positive factor. So the activations are scaled up into the thousands, where 0.17 is no more than fp16's
own rounding, and BiasGelu does in one pass over memory what took two.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import (
    CONTRIB,
    Editor,
    constant,
    is_private,
    kind,
    made_by,
    operands,
    split_constant,
    subgraphs,
    typed,
)
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.passes.stem import CHANNELS_FIRST, CHANNELS_LAST
from enginetune.graph.precision.probe import Range, ranges
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

_BIAS_GELU = f"{CONTRIB}::BiasGelu"
# An input may give sixteen times the largest activation seen in calibration before fp16 overflows.
_PEAK = 4096
_LARGEST_SCALE = 2**15
_SCALE_FREE = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool", "Relu")
# The kernel gives each row its own blocks of this many numbers, so short rows leave most threads idle.
_BLOCK = 1024
_LARGE_IMAGE = 128
_SPARED = "spared"


def spare_wide_kernels(model: ir.Model, given: PassInput) -> int:
    """Marks the ReLUs after wide kernels on large images, for fuse_relu to leave alone."""
    shapes = given.shapes(model)
    scales = _scales(model, shapes, ranges(given.model, given.before))
    relus = [node for node in model.graph if kind(node) == "Relu" and node.outputs[0] in scales]
    spared = [relu for relu in relus if _hides_its_bias(shapes, made_by(relu.inputs[0], "Conv"))]
    for relu in spared:
        relu.meta[_SPARED] = True
    return len(spared)


def fuse_relu(model: ir.Model, given: PassInput) -> int:
    editor, shapes, count = Editor(model), given.shapes(model), 0
    scales = _scales(model, shapes, ranges(given.model, given.before))
    for node in list(model.graph):
        _rescale(editor, node, scales)
    for value in list(model.graph.outputs):
        if value in scales and (maker := value.producer()):
            uses, unscaled = tuple(value.uses()), _unscaled(editor, maker, value, scales[value])
            editor.replace(value, unscaled, but=unscaled.producer())
            for reader, index in uses:
                reader.replace_input_with(index, value)
    for relu in reversed(list(editor.nodes("Relu"))):
        if relu.outputs[0] in scales and _SPARED not in relu.meta and (fused := _fused(editor, shapes, relu)):
            editor.replace(relu.outputs[0], editor.add(relu, "Transpose", fused, perm=CHANNELS_FIRST))
            count += 1
    editor.finish()
    return count


def _is_plain_conv(node: ir.Node | None) -> bool:
    return node is not None and kind(node) == "Conv" and all(v.const_value is not None for v in operands(node)[1:])


def _is_scale_free(node: ir.Node | None) -> bool:
    return node is not None and kind(node) in _SCALE_FREE and len(node.outputs) == 1


def _is_image(shapes: Shapes, value: ir.Value) -> bool:
    sizes = (shapes.of(value) or ())[1:]
    return len(sizes) == 3 and all(isinstance(size, int) for size in sizes)


def _scales(model: ir.Model, shapes: Shapes, seen: Mapping[str, Range]) -> dict[ir.Value, float]:
    """A power of two for each tensor that can be scaled, shared by all that are joined by scale-free nodes."""
    regions: dict[ir.Value, set[ir.Value]] = {}
    for node in model.graph:
        if _is_scale_free(node):
            members = [value for value in (*operands(node), *node.outputs) if value.const_value is None]
            joined = set().union(*(regions.get(value, {value}) for value in members))
            regions |= dict.fromkeys(joined, joined)
    scales: dict[ir.Value, float] = {}
    for region in {id(region): region for region in regions.values()}.values():
        if not all(_is_image(shapes, value) and value.name in seen for value in region):
            continue
        makers = [value.producer() for value in region]
        peak = max(seen[str(value.name)].peak for value in region)
        is_closed = all(_is_plain_conv(node) or _is_scale_free(node) for node in makers)
        if is_closed and "Relu" in map(kind, makers) and 0 < peak < math.inf:
            scales |= dict.fromkeys(region, 2.0 ** math.floor(math.log2(min(_PEAK / peak, _LARGEST_SCALE))))
    return scales


def _rescale(editor: Editor, node: ir.Node, scales: Mapping[ir.Value, float]) -> None:
    scale = scales.get(node.outputs[0])
    if scale is None:
        inner = [each for body in subgraphs(node) for each in body.all_nodes()]
        for reader in (node, *inner):
            for index, value in enumerate(reader.inputs):
                if value is not None and value in scales:
                    reader.replace_input_with(index, _unscaled(editor, node, value, scales[value]))
        return
    for index, value in enumerate(node.inputs):
        if (array := constant(value)) is not None:
            is_kernel = node.op_type == "Conv" and index == 1
            editor.set_constant(node, index, array * (scale / scales.get(operands(node)[0], 1) if is_kernel else scale))


def _unscaled(editor: Editor, near: ir.Node, value: ir.Value, scale: float) -> ir.Value:
    return editor.add(near, "Div", value, editor.constant(np.array(scale, np.float32), f"{value.name}/scale"))


def _hides_its_bias(shapes: Shapes, conv: ir.Node | None) -> bool:
    """Whether a convolution has so much arithmetic to do that adding the bias costs it nothing."""
    if conv is None:
        return False
    taps, pixels = (math.prod((shapes.of(value) or ())[2:]) for value in (conv.inputs[1], conv.outputs[0]))
    return bool(taps > 1 and pixels >= _LARGE_IMAGE)


def _fused(editor: Editor, shapes: Shapes, relu: ir.Node) -> ir.Value | None:
    """The ReLU's result with channels last, as the convolutions around it have them on a GPU."""
    total = operands(relu)[0]
    channels, height, width = (shapes.of(total) or ())[1:]
    if not is_private(total):
        return None
    add = made_by(total, "Add")
    if add and all(shapes.same(value, total) and value.const_value is None for value in operands(add)):
        _merge_biases(editor, add)
        # Flattened, a whole tensor can stand in for the bias.
        inputs = [
            editor.reshape(relu, editor.add(relu, "Transpose", v, perm=CHANNELS_LAST), [-1]) for v in operands(add)
        ]
    elif found := _take_bias(shapes, total):
        pixels = _pixels_in_row(height * width, channels)
        rows = editor.reshape(
            relu, editor.add(relu, "Transpose", found[0], perm=CHANNELS_LAST), [-1, pixels * channels]
        )
        inputs = [rows, editor.constant(np.tile(found[2], pixels), f"{found[1]}/tiled")]
    else:
        return None
    result = editor.add(relu, _BIAS_GELU, *inputs)
    typed(result, total)
    return editor.reshape(relu, result, [-1, height, width, channels])


def _take_bias(shapes: Shapes, total: ir.Value) -> tuple[ir.Value, str | None, Array] | None:
    """The tensor without its bias, and the bias's name and numbers. cuDNN's best kernels add no bias."""
    if (conv := made_by(total, "Conv")) and len(operands(conv)) == 3:
        bias = operands(conv)[2]
        conv.resize_inputs(2)
        return total, bias.name, np.asarray(constant(bias))
    pair = split_constant(made_by(total, "Add"))
    if pair and shapes.same(pair[0], total) and shapes.of(pair[1]) == ((shapes.of(total) or ())[1], 1, 1):
        return pair[0], pair[1].name, np.ravel(np.asarray(constant(pair[1])))
    return None


def _merge_biases(editor: Editor, add: ir.Node) -> None:
    """Where two convolutions are summed, the smaller one adds the bias of both."""
    convs = [conv for v in operands(add) if is_private(v) and (conv := made_by(v, "Conv")) and len(operands(conv)) == 3]
    if len(convs) == 2:
        small, large = sorted(convs, key=lambda conv: np.size(np.asarray(constant(conv.inputs[1]))))
        editor.set_constant(small, 2, np.add(*(np.asarray(constant(conv.inputs[2])) for conv in convs)))
        large.resize_inputs(2)


def _pixels_in_row(pixels: int, channels: int) -> int:
    divisors = (count for count in range(1, pixels + 1) if pixels % count == 0)
    return next((n for n in divisors if n * channels % _BLOCK == 0 or n * channels >= 4 * _BLOCK), pixels)
