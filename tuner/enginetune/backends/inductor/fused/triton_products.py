"""A MatMul and a convolution in Triton that include the whole epilogue, in 16 or 8 bits."""

import functools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS, Epilogue, Kernel
from enginetune.backends.inductor.operators.windows import Window

# Rows, columns, warps and stages. Each is compiled for each kind of epilogue, in about a second.
_TILES = ((128, 128, 8, 3), (64, 128, 4, 4), (128, 64, 4, 4))
_NARROW_TILES = ((128, 32, 4, 3),)
_LARGE_TILES = ((128, 256, 8, 3),)
_STEP_BYTES = 128


def tiled_products(rows: Tensor, weight: Tensor, epilogue: Epilogue) -> dict[str, Kernel]:
    one = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    return _variants(rows, weight, one, epilogue, (1, 1, 1, 1), [rows.shape[0], len(weight)])


def tiled_convolutions(pixels: Tensor, weight: Tensor, window: Window, epilogue: Epilogue) -> dict[str, Kernel]:
    """Returns a convolution kernel for each tile size. The input and the weight have their channels last."""
    after = window.output_sizes(pixels.shape[1:3])
    return _variants(
        pixels, weight, window, epilogue, (*pixels.shape[1:3], *after), [pixels.shape[0], *after, len(weight)]
    )


def _variants(
    x: Tensor, weight: Tensor, window: Window, epilogue: Epilogue, sizes: Sequence[int], shape: list[int]
) -> dict[str, Kernel]:
    width, channels = len(weight), weight.shape[-1]
    step = min(_STEP_BYTES // x.element_size(), max(32, triton.next_power_of_2(channels)))

    def run(rows: int, columns: int, warps: int, stages: int) -> tuple[Tensor, Epilogue]:
        result = x.new_empty(shape, dtype=epilogue.levels or epilogue.dtype)
        count = result.numel() // width
        optional = [
            weight if each is None else each.contiguous()
            for each in (epilogue.scales, epilogue.bias, epilogue.residual)
        ]
        grid = (triton.cdiv(count, rows) * triton.cdiv(width, columns),)
        wrap_triton(product)[grid](
            *(x.contiguous(), weight, *optional, result, count, width, channels, *sizes),
            *(*window.kernel, *window.strides, *window.dilations, *window.before),
            *(epilogue.scales is not None, epilogue.bias is not None, epilogue.residual is not None),
            *(list(ACTIVATIONS).index(epilogue.activation), channels % step == 0, rows, columns, step),
            num_warps=warps,
            num_stages=max(2, min(stages, weight.numel() // (width * step))),
        )
        return result, epilogue.done()

    is_large = x.element_size() == 1 and width % 256 == 0
    tiles = [
        tile
        for tile in _TILES + _NARROW_TILES * (width <= 32) + _LARGE_TILES * is_large
        if tile[1] < 2 * max(width, 32)
    ]
    return {f"triton:{tile[0]}x{tile[1]}": functools.partial(run, *tile) for tile in tiles}


@triton.jit
def activated(x, activation: tl.constexpr):
    if activation == 1:
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif activation == 2 or activation == 3:  # Both in the tanh form, as cuBLASLt computes them.
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif activation == 4:
        x = tl.clamp(x, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL)
    elif activation == 5:
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def product(
    x, weight, scales, bias, residual, result, count, width, channels, in_height, in_width, out_height, out_width,
    high: tl.constexpr, wide: tl.constexpr, down: tl.constexpr, across: tl.constexpr,
    gap_down: tl.constexpr, gap_across: tl.constexpr, top: tl.constexpr, left: tl.constexpr,
    has_scales: tl.constexpr, has_bias: tl.constexpr, has_residual: tl.constexpr, activation: tl.constexpr,
    whole_steps: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    tiles_across = tl.cdiv(width, tile_columns)
    rows = tl.program_id(0) // tiles_across * tile_rows + tl.arange(0, tile_rows)
    columns = tl.program_id(0) % tiles_across * tile_columns + tl.arange(0, tile_columns)
    # Rows and columns past the end compute the first ones again, and are not stored.
    safe_rows, safe_columns = rows % count, columns % width
    if high * wide * down * across + top + left > 1:
        y = safe_rows // out_width % out_height * down - top
        z = safe_rows % out_width * across - left
        first = (safe_rows // (out_width * out_height) * in_height + y) * in_width + z
    else:
        first = safe_rows
    inner = tl.arange(0, step)
    sources = x + first.to(tl.int64)[:, None] * channels + inner[None, :]
    weights = weight + safe_columns.to(tl.int64)[None, :] * (high * wide * channels) + inner[:, None]
    sums = tl.zeros((tile_rows, tile_columns), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    steps = tl.cdiv(channels, step)
    for index in range(high * wide * steps):
        if high * wide * down * across + top + left > 1:
            tap, start = index // steps, index % steps * step
            dy, dz = tap // wide * gap_down, tap % wide * gap_across
            inside = ((y + dy >= 0) & (y + dy < in_height) & (z + dz >= 0) & (z + dz < in_width))[:, None]
            if not whole_steps:
                inside = inside & (start + inner < channels)[None, :]
            left_tile = tl.load(sources + ((dy * in_width + dz) * channels + start), inside, 0.0)
            offset = tap * channels + start
        else:
            start = index * step
            offset = start
            if whole_steps:
                left_tile = tl.load(sources + start)
            else:
                left_tile = tl.load(sources + start, (start + inner < channels)[None, :], 0.0)
        if whole_steps:
            right_tile = tl.load(weights + offset)
        else:
            right_tile = tl.load(weights + offset, (start + inner < channels)[:, None], 0.0)
        sums = tl.dot(left_tile, right_tile, sums, out_dtype=sums.dtype)

    values = sums.to(tl.float32)
    offsets = rows.to(tl.int64)[:, None] * width + columns[None, :]
    stored = (rows < count)[:, None] & (columns < width)[None, :]
    if has_scales:
        values *= tl.load(scales + safe_columns)[None, :]
    if has_bias:
        values += tl.load(bias + safe_columns).to(tl.float32)[None, :]
    # Conversions to and from int8 are slow. The last bits of 12582912.0 plus a small number are that number, rounded.
    if has_residual:
        added = tl.load(residual + offsets, stored, 0.0)
        if added.dtype == tl.int8:
            added = (added.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        added = added.to(tl.float32)
        if has_scales:
            added *= tl.load(scales + width)
        values += added
    values = activated(values, activation)
    if result.dtype.element_ty == tl.int8:
        values = tl.clamp(values * tl.load(scales + width + 1), -128.0, 127.0) + 12582912.0
        values = values.to(tl.int32, bitcast=True)
    elif result.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values * tl.load(scales + width + 1), -448.0, 448.0)
    tl.store(result + offsets, values.to(result.dtype.element_ty), stored)
