"""Reshapes the first layers of a convolutional network, where a GPU has three channels to work with instead of 64."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, attribute, constant, operands, sole_reader, typed
from enginetune.graph.ir.shapes import Shape
from enginetune.graph.patterns.formulas import silu_after
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)
# Eight pixels make the channels a multiple of eight, which tensor cores need.
_BLOCK = (2, 4)
_MOST_CHANNELS = 4


def pool_first(model: ir.Model, given: PassInput) -> int:
    """Moves a convolution's bias and ReLU behind the max pooling that follows, where there are fewer numbers."""
    editor, count = Editor(model), 0
    for conv in editor.nodes("Conv"):
        relu = sole_reader(conv.outputs[0], "Relu")
        pool = sole_reader(relu.outputs[0], "MaxPool") if relu else None
        if pool is None or len(pool.outputs) > 1:
            continue
        result = editor.add(pool, "MaxPool", conv.outputs[0], **pool.attributes)
        typed(result, conv.outputs[0])
        if len(conv.inputs) > 2 and (bias := constant(conv.inputs[2])) is not None:
            spread = bias.reshape(-1, *[1] * len(attribute(pool, "kernel_shape")))
            result = editor.add(pool, "Add", result, editor.constant(spread, f"{operands(conv)[2].name}/pooled"))
            typed(result, conv.outputs[0])
            conv.resize_inputs(2)
        editor.replace(pool.outputs[0], editor.add(pool, "Relu", result))
        count += 1
    editor.finish()
    return count


def space_to_depth(model: ir.Model, given: PassInput) -> int:
    """Turns blocks of pixels into channels, for each convolution of stride 2 over very few channels."""
    return _space_to_depth(model, given, {})


def space_to_depth_in_steps(model: ir.Model, given: PassInput) -> int:
    """Does the same for sizes that vary too, for a back end that builds only for the multiples that the model takes."""
    return _space_to_depth(model, given, given.model.calls.multiples or {})


def _space_to_depth(model: ir.Model, given: PassInput, multiples: Mapping[str, int]) -> int:
    editor, shapes, count = Editor(model), given.shapes(model), 0
    for conv in editor.nodes("Conv"):
        source, weight = operands(conv)[0], constant(conv.inputs[1])
        sizes, pads = (shapes.of(source) or ())[2:], attribute(conv, "pads", [0] * 4)
        if weight is None or weight.ndim != 4 or len(sizes) != 2 or weight.shape[1] > _MOST_CHANNELS:
            continue
        settings = [
            attribute(conv, "group", 1),
            attribute(conv, "auto_pad", "NOTSET"),
            tuple(attribute(conv, "strides", ())),
        ]
        if settings != [1, "NOTSET", (2, 2)] or set(attribute(conv, "dilations", [1])) != {1}:
            continue
        steps = [size if isinstance(size, int) else multiples.get(str(size), 1) for size in sizes]
        is_halved = all(weight.shape[2 + axis] - pads[axis] - pads[2 + axis] in (1, 2) for axis in (0, 1))
        if not is_halved or any(step % block for step, block in zip(steps, _BLOCK, strict=True)):
            continue
        (filters, channels), (high, wide) = weight.shape[:2], _BLOCK
        reshape = functools.partial(_reshaped, editor, conv, sizes)
        kernel, pads = _block_kernel(weight, pads[:2])
        blocks = reshape(source, [-1, channels, (0, high), high, (1, wide), wide])
        blocks = editor.add(conv, "Transpose", blocks, perm=(0, 2, 4, 1, 3, 5))
        blocks = reshape(blocks, [-1, (0, high), (1, wide), channels * high * wide])
        inputs = [editor.add(conv, "Transpose", blocks, perm=CHANNELS_FIRST)]
        inputs.append(editor.constant(kernel, f"{operands(conv)[1].name}/blocks"))
        inputs += [editor.add(conv, "Tile", bias, editor.integers([wide // 2])) for bias in operands(conv)[2:]]
        result = editor.add(conv, "Conv", *inputs, pads=pads, kernel_shape=kernel.shape[2:])
        last = conv
        if gated := silu_after(conv.outputs[0]):  # Before the reshape, where the convolution's kernel can include it.
            last = gated[-1]
            result = editor.add(conv, "Mul", result, editor.add(conv, "Sigmoid", result))
        # With channels last, two neighbouring pixels and one pixel of twice the channels are the same bytes.
        result = editor.add(conv, "Transpose", result, perm=CHANNELS_LAST)
        result = reshape(result, [-1, (0, 2), (1, 2), filters])
        editor.replace(last.outputs[0], editor.add(conv, "Transpose", result, perm=CHANNELS_FIRST))
        count += 1
    editor.finish()
    return count


def _reshaped(
    editor: Editor, conv: ir.Node, image: Shape, value: ir.Value, shape: list[int | tuple[int, int]]
) -> ir.Value:
    """Reshapes a tensor. A pair in the shape stands for the image's height (0) or width (1), divided by a number."""
    if all(isinstance(size, int) for size in image):
        return editor.reshape(conv, value, [n if isinstance(n, int) else image[n[0]] // n[1] for n in shape])
    sizes = editor.add(conv, "Shape", operands(conv)[0])

    def part(axis: int, divisor: int) -> ir.Value:
        side = editor.add(conv, "Gather", sizes, editor.integers([2 + axis]))
        return editor.add(conv, "Div", side, editor.integers([divisor]))

    parts = [editor.integers([n]) if isinstance(n, int) else part(*n) for n in shape]
    return editor.add(conv, "Reshape", value, editor.add(conv, "Concat", *parts, axis=0))


def _block_kernel(weight: Array, leading_pads: list[int]) -> tuple[Array, list[int]]:
    """Returns the kernel that computes a block's two output pixels from the blocks around it, and its padding."""
    filters, channels, *taps = weight.shape
    before = [-(-pad // block) for pad, block in zip(leading_pads, _BLOCK, strict=True)]
    top, left = (count * block - pad for count, block, pad in zip(before, _BLOCK, leading_pads, strict=True))
    rows, columns = -(-(top + taps[0]) // _BLOCK[0]), -(-(left + 2 + taps[1]) // _BLOCK[1])
    rows, columns = max(rows, before[0] + 1), max(columns, before[1] + 1)
    canvas = np.zeros((2, filters, channels, rows * _BLOCK[0], columns * _BLOCK[1]), weight.dtype)
    for pixel in range(2):
        canvas[pixel, :, :, top : top + taps[0], left + 2 * pixel : left + 2 * pixel + taps[1]] = weight
    kernel = canvas.reshape(2 * filters, channels, rows, _BLOCK[0], columns, _BLOCK[1]).transpose(0, 1, 3, 5, 2, 4)
    return kernel.reshape(2 * filters, -1, rows, columns), [*before, rows - 1 - before[0], columns - 1 - before[1]]
