"""A depthwise convolution in Triton. Each thread keeps a column of results, and loads each pixel once for all."""

import functools
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS, Epilogue, Kernel
from enginetune.backends.inductor.fused.triton_products import activated
from enginetune.backends.inductor.operators.windows import Window

# The results in a column, and the neighbouring channels that one thread takes.
_TILES = ((4, 8), (7, 4), (8, 4), (14, 2))
_THREADS = 128


def depthwise_kernels(
    pixels: Tensor, weight: Callable[[tuple[int, ...], int], Tensor], window: Window, epilogue: Epilogue
) -> dict[str, Kernel]:
    channels, (height, width) = pixels.shape[3], window.output_sizes(pixels.shape[1:3])
    if channels % 8 or epilogue.residual is not None or window.strides[0] != 1 or window.dilations != (1, 1):
        return {}

    def run(column: int, vector: int) -> tuple[Tensor, Epilogue]:
        taps, result = weight((1, 2, 3, 0), 0), pixels.new_empty(pixels.shape[0], height, width, channels)
        bands = triton.cdiv(height, column)
        grid = (triton.cdiv(pixels.shape[0] * bands * width * (channels // vector), _THREADS),)
        wrap_triton(depthwise)[grid](
            *(pixels.contiguous(), taps, taps if epilogue.bias is None else epilogue.bias, result),
            *(pixels.shape[0], bands, *pixels.shape[1:3], height, width, channels // vector),
            *(*window.kernel, window.strides[1], *window.before, epilogue.bias is not None),
            *(list(ACTIVATIONS).index(epilogue.activation), column, vector, _THREADS),
            num_warps=_THREADS // 32,
        )
        return result, epilogue.done()

    tiles = _TILES if window.kernel[0] > 1 else ((1, 8),)
    return {f"triton:{column}x{vector}": functools.partial(run, column, vector) for column, vector in tiles}


@triton.jit(do_not_specialize=["batch", "bands", "in_height", "in_width", "height", "width", "vectors"])
def depthwise(
    x, taps, bias, result, batch, bands, in_height, in_width, height, width, vectors,
    high: tl.constexpr, wide: tl.constexpr, across: tl.constexpr, top: tl.constexpr, left: tl.constexpr,
    has_bias: tl.constexpr, activation: tl.constexpr, column: tl.constexpr, vector: tl.constexpr, threads: tl.constexpr,
):  # fmt: skip
    thread = (tl.program_id(0) * threads + tl.arange(0, threads))[:, None]
    channels = thread % vectors * vector + tl.arange(0, vector)[None, :]
    z = thread // vectors % width
    y = thread // (vectors * width) % bands * column
    image = thread // (vectors * width * bands)
    is_real = image < batch
    start = tl.load(bias + channels).to(tl.float32) if has_bias else tl.zeros((threads, vector), tl.float32)
    sums = ()
    for _ in tl.static_range(column):
        sums += (start,)
    corner = (
        x + ((image.to(tl.int64) * in_height + y - top) * in_width + z * across - left) * vectors * vector + channels
    )
    for dz in range(wide):
        is_inside = is_real & (z * across - left + dz >= 0) & (z * across - left + dz < in_width)
        rows = ()
        for dy in tl.static_range(column + high - 1):
            is_row = is_inside & (y - top + dy >= 0) & (y - top + dy < in_height)
            rows += (tl.load(corner + (dy * in_width + dz) * vectors * vector, is_row, 0.0).to(tl.float32),)
        for dy in tl.static_range(high):
            tap = tl.load(taps + (dy * wide + dz) * vectors * vector + channels).to(tl.float32)
            more = ()
            for row in tl.static_range(column):
                more += (sums[row] + rows[row + dy] * tap,)
            sums = more
    first = result + ((image.to(tl.int64) * height + y) * width + z) * vectors * vector + channels
    for row in tl.static_range(column):
        values = activated(sums[row], activation).to(result.dtype.element_ty)
        tl.store(first + row * width * vectors * vector, values, is_real & (y + row < height))
