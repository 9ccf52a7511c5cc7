"""A depthwise convolution in Triton. Each thread keeps a column of results, and loads each pixel once for all."""

import functools
from collections.abc import Callable
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS, Epilogue, Kernel
from enginetune.backends.inductor.fused.triton_products import activated
from enginetune.backends.inductor.operators.windows import Window

# The results in a column, and the neighbouring channels that one thread takes.
_TILES = ((4, 8), (7, 4), (8, 4), (14, 2))
_GATED_TILES = ((2, 8), (4, 8), (4, 4), (8, 4))
_THREADS = 128


def depthwise_kernels(
    pixels: Tensor, weight: Callable[[tuple[int, ...], int], Tensor], window: Window, epilogue: Epilogue
) -> dict[str, Kernel]:
    channels, (height, width) = pixels.shape[3], window.output_sizes(pixels.shape[1:3])
    sides = 1 + epilogue.is_gated
    if channels % (8 * sides) or epilogue.residual is not None or window.strides[0] != 1 or window.dilations != (1, 1):
        return {}

    def run(column: int, vector: int) -> tuple[Tensor, Epilogue]:
        taps, result = weight((1, 2, 3, 0), 0), pixels.new_empty(pixels.shape[0], height, width, channels // sides)
        bands = triton.cdiv(height, column)
        grid = (triton.cdiv(pixels.shape[0] * bands * width * (channels // sides // vector), _THREADS),)
        wrap_triton(depthwise)[grid](
            *(pixels.contiguous(), taps, taps if epilogue.bias is None else epilogue.bias, result),
            *(pixels.shape[0], bands, *pixels.shape[1:3], height, width, channels // sides // vector),
            *(*window.kernel, window.strides[1], *window.before, epilogue.bias is not None),
            *(list(ACTIVATIONS).index(epilogue.activation), column, vector, sides, _THREADS),
            num_warps=_THREADS // 32,
        )
        return result, replace(epilogue.done(), is_gated=False)

    tiles = (_GATED_TILES if epilogue.is_gated else _TILES) if window.kernel[0] > 1 else ((1, 8),)
    return {f"triton:{column}x{vector}": functools.partial(run, column, vector) for column, vector in tiles}


@triton.jit(do_not_specialize=["batch", "bands", "in_height", "in_width", "height", "width", "vectors"])
def depthwise(
    x, taps, bias, result, batch, bands, in_height, in_width, height, width, vectors,
    high: tl.constexpr, wide: tl.constexpr, across: tl.constexpr, top: tl.constexpr, left: tl.constexpr,
    has_bias: tl.constexpr, activation: tl.constexpr, column: tl.constexpr, vector: tl.constexpr, sides: tl.constexpr,
    threads: tl.constexpr,
):  # fmt: skip
    # With two sides, the result has half the channels: those of the first half times those of the second.
    thread = (tl.program_id(0) * threads + tl.arange(0, threads))[:, None]
    channels = thread % vectors * vector + tl.arange(0, vector)[None, :]
    z = thread // vectors % width
    y = thread // (vectors * width) % bands * column
    image = thread // (vectors * width * bands)
    is_real = image < batch
    corner = x + ((image.to(tl.int64) * in_height + y - top) * in_width + z * across - left) * sides * vectors * vector
    results = ()
    for side in tl.static_range(sides):
        own = channels + side * vectors * vector
        start = tl.load(bias + own).to(tl.float32) if has_bias else tl.zeros((threads, vector), tl.float32)
        results += column_sums(
            corner + own, taps + own, start, is_real, y - top, z * across - left, in_height, in_width, vectors,
            high, wide, column, sides * vector,
        )  # fmt: skip
    first = result + ((image.to(tl.int64) * height + y) * width + z) * vectors * vector + channels
    for row in tl.static_range(column):
        values = activated(results[row], activation)
        if sides == 2:
            values *= results[column + row]
        tl.store(
            first + row * width * vectors * vector, values.to(result.dtype.element_ty), is_real & (y + row < height)
        )


@triton.jit
def column_sums(
    corner, taps, start, is_real, y, z, in_height, in_width, vectors,
    high: tl.constexpr, wide: tl.constexpr, column: tl.constexpr, vector: tl.constexpr,
):  # fmt: skip
    sums = ()
    for _ in tl.static_range(column):
        sums += (start,)
    for dz in range(wide):
        is_inside = is_real & (z + dz >= 0) & (z + dz < in_width)
        rows = ()
        for dy in tl.static_range(column + high - 1):
            is_row = is_inside & (y + dy >= 0) & (y + dy < in_height)
            rows += (tl.load(corner + (dy * in_width + dz) * vectors * vector, is_row, 0.0).to(tl.float32),)
        for dy in tl.static_range(high):
            tap = tl.load(taps + (dy * wide + dz) * vectors * vector).to(tl.float32)
            more = ()
            for row in tl.static_range(column):
                more += (sums[row] + rows[row + dy] * tap,)
            sums = more
    return sums
