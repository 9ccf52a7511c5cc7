"""A MatMul and a convolution in Triton that include the whole epilogue, in 16 or 8 bits."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS, Epilogue, Kernel
from enginetune.backends.inductor.fused.layers import MOST_PIECES, Piece
from enginetune.backends.inductor.operators.windows import Window

# Rows, columns, warps and stages. Each is compiled for each kind of epilogue, in about a second.
_TILES = ((128, 128, 8, 3), (64, 128, 4, 4), (128, 64, 4, 4))
_NARROW_TILES = ((128, 32, 4, 3),)
_LARGE_TILES = ((128, 256, 8, 3),)
# These fit widths such as 320 without waste. Their columns are the sum of two powers of two.
_UNEVEN_TILES = ((128, 160, 4, 3), (64, 160, 4, 4))
_GATED_TILES = ((128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3))
_MOST_GATED_SUMS = 128 * 64  # A gate doubles the registers that a tile takes.
_STEP_BYTES, _LEAST_STEP_BYTES = 128, 32
# Up to here an output has too few tiles to keep a large GPU evenly busy.
_MOST_SHARED_OUTPUTS = 3 << 20


def tiled_products(rows: Tensor, weight: Tensor, epilogue: Epilogue) -> dict[str, Kernel]:
    one = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    return _windowed(Piece(rows, 0, rows.shape[1]), weight, one, (1, 1, 1, 1), [rows.shape[0], len(weight)], epilogue)


def tiled_convolutions(source: Piece[Tensor], weight: Tensor, window: Window, epilogue: Epilogue) -> dict[str, Kernel]:
    """Returns a convolution kernel for each tile size. The input and the weight have their channels last."""
    batch, *before, _ = source.whole.shape
    after = window.output_sizes(before)
    kernels = functools.partial(_windowed, source, weight, window, (*before, *after), [batch, *after, len(weight)])
    found, outputs = kernels(epilogue), math.prod([batch, *after, len(weight)])
    if epilogue.scales is not None and isinstance(outputs, int) and outputs <= _MOST_SHARED_OUTPUTS:
        for shares in sorted({window.kernel[0], math.prod(window.kernel)} - {1}):
            partial = kernels(Epilogue(torch.float32), shares)
            found |= {f"{n}/{shares}": functools.partial(_summed, k, epilogue) for n, k in partial.items()}
    return found


def _summed(kernel: Kernel, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    """Adds up the sums over each share of a window. The compiler does that in the pass for the epilogue."""
    return kernel()[0].sum(0), epilogue


def joined_products(pieces: Sequence[Piece[Tensor]], weight: Tensor, epilogue: Epilogue) -> dict[str, Kernel]:
    """Returns the kernels of a 1x1 convolution over several images, which it reads where they are."""

    def arguments(step: int) -> list[object]:
        places = [each for p in pieces for each in (p.whole.contiguous(), p.whole.shape[3], p.start, p.count)]
        places += [weight, 0, 0, 0] * (MOST_PIECES - len(pieces))
        return [*places, weight.shape[1], len(pieces), all(piece.count % step == 0 for piece in pieces)]

    shape = [*pieces[0].whole.shape[:3], len(weight)]
    return _variants(joined, arguments, weight, epilogue, shape, min(piece.count for piece in pieces))


def _windowed(
    source: Piece[Tensor],
    weight: Tensor,
    window: Window,
    sizes: Sequence[int],
    shape: list[int],
    epilogue: Epilogue,
    shares: int = 1,
) -> dict[str, Kernel]:
    def arguments(step: int) -> list[object]:
        place = source.whole.contiguous(), source.whole.shape[-1], source.start, source.count
        geometry = *window.kernel, *window.strides, *window.dilations, *window.before
        by_row = (weight, False) if epilogue.row_scales is None else (epilogue.row_scales.contiguous(), True)
        return [*place, *sizes, *by_row, *geometry, source.count % step == 0, epilogue.is_gated, shares]

    return _variants(product, arguments, weight, epilogue, shape, source.count, shares)


def _variants(
    kernel: Any,
    arguments: Callable[[int], list[object]],
    weight: Tensor,
    epilogue: Epilogue,
    shape: list[int],
    channels: int,
    shares: int = 1,
) -> dict[str, Kernel]:
    """`arguments` gives those of the kernel that describe its input, for a step through the channels.

    With several `shares`, the result has a first axis for the sums over each share of the window.
    """
    gates = epilogue.is_gated and kernel is product
    width, size = len(weight) // (1 + gates), weight.element_size()
    step = min(_STEP_BYTES // size, max(_LEAST_STEP_BYTES // size, triton.next_power_of_2(channels)))
    if size == 1 and channels % step == _STEP_BYTES // 2:
        step //= 2
    is_uneven = kernel is product and size == 1 and width % 160 == 0 and not gates

    added = epilogue.shortcut if epilogue.residual is None else Piece(epilogue.residual, 0, width)
    place = (added.whole.shape[-1], added.start) if added else (width, 0)

    def run(rows: int, columns: int, warps: int, stages: int) -> tuple[Tensor, Epilogue]:
        result = weight.new_empty(
            [*[shares] * (shares > 1), *shape[:-1], width], dtype=epilogue.levels or epilogue.dtype
        )
        count, parts = math.prod(shape[:-1]), (epilogue.scales, epilogue.bias, added.whole if added else None)
        grid, first = (triton.cdiv(count, rows) * triton.cdiv(width, columns), shares), 1 << (columns.bit_length() - 1)
        wrap_triton(kernel)[grid](
            *(weight, *(weight if each is None else each.contiguous() for each in parts), result, count, width, *place),
            *arguments(step),
            *(each is not None for each in (*parts[:2], epilogue.residual, epilogue.shortcut)),
            *(list(ACTIVATIONS).index(epilogue.activation), rows, first, step),
            *[first if gates else columns - first] * (kernel is product),
            num_warps=warps,
            num_stages=max(2, min(stages + (step * size < _STEP_BYTES), weight.numel() // (len(weight) * step))),
        )
        return result, replace(epilogue.done(), is_gated=epilogue.is_gated and not gates, shortcut=None)

    is_large = size == 1 and width % 256 == 0
    tiles = [
        tile
        for tile in _TILES + _NARROW_TILES * (width <= 32) + _LARGE_TILES * is_large + _UNEVEN_TILES * is_uneven
        if tile[1] < 2 * max(width, 32) and not (gates and tile[0] * tile[1] > _MOST_GATED_SUMS)
    ]
    tiles = list(_GATED_TILES) if gates and epilogue.activation else tiles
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
    weight, scales, bias, residual, result, count, width, residual_pitch, residual_start,
    x, pitch, first_channel, channels, in_height, in_width, out_height, out_width, row_scales,
    has_row_scales: tl.constexpr,
    high: tl.constexpr, wide: tl.constexpr, down: tl.constexpr, across: tl.constexpr,
    gap_down: tl.constexpr, gap_across: tl.constexpr, top: tl.constexpr, left: tl.constexpr, whole_steps: tl.constexpr,
    is_gated: tl.constexpr, shares: tl.constexpr,
    has_scales: tl.constexpr, has_bias: tl.constexpr, has_residual: tl.constexpr, has_shortcut: tl.constexpr,
    activation: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr, step: tl.constexpr,
    more_columns: tl.constexpr,
):  # fmt: skip
    """A block may have `more_columns` in sums of their own: the gates of its columns, or else those that follow."""
    span: tl.constexpr = tile_columns if is_gated else tile_columns + more_columns
    tiles_across = tl.cdiv(width, span)
    rows = tl.program_id(0) // tiles_across * tile_rows + tl.arange(0, tile_rows)
    columns = tl.program_id(0) % tiles_across * span + tl.arange(0, tile_columns)
    # Rows and columns past the end compute the first ones again, and are not stored.
    safe_rows, safe_columns = rows % count, columns % width
    if high * wide * down * across + top + left > 1:
        y = safe_rows // out_width % out_height * down - top
        z = safe_rows % out_width * across - left
        first = (safe_rows // (out_width * out_height) * in_height + y) * in_width + z
    else:
        first = safe_rows
    inner = tl.arange(0, step)
    sources = x + first.to(tl.int64)[:, None] * pitch + (first_channel + inner)[None, :]
    weights = weight + safe_columns.to(tl.int64)[None, :] * (high * wide * channels) + inner[:, None]
    sums = tl.zeros((tile_rows, tile_columns), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    if more_columns:
        others = tl.program_id(0) % tiles_across * span + (span - more_columns) + tl.arange(0, more_columns)
        lines = others % width + width * is_gated
        more_weights = weight + lines.to(tl.int64)[None, :] * (high * wide * channels) + inner[:, None]
        more_sums = tl.zeros((tile_rows, more_columns), sums.dtype)
    steps = tl.cdiv(channels, step)
    share = high * wide // shares * steps
    for turn in range(share):
        index = turn + tl.program_id(1) * share if shares > 1 else turn
        if high * wide * down * across + top + left > 1:
            tap, start = index // steps, index % steps * step
            dy, dz = tap // wide * gap_down, tap % wide * gap_across
            inside = ((y + dy >= 0) & (y + dy < in_height) & (z + dz >= 0) & (z + dz < in_width))[:, None]
            if not whole_steps:
                inside = inside & (start + inner < channels)[None, :]
            left_tile = tl.load(sources + ((dy * in_width + dz) * pitch + start), inside, 0.0)
            offset = tap * channels + start
        else:
            start = index * step
            offset = start
            if whole_steps:
                left_tile = tl.load(sources + start)
            else:
                left_tile = tl.load(sources + start, (start + inner < channels)[None, :], 0.0)
        is_inside = (start + inner < channels)[:, None]
        right_tile = tl.load(weights + offset) if whole_steps else tl.load(weights + offset, is_inside, 0.0)
        sums = tl.dot(left_tile, right_tile, sums, out_dtype=sums.dtype)
        if more_columns:
            more = tl.load(more_weights + offset) if whole_steps else tl.load(more_weights + offset, is_inside, 0.0)
            more_sums = tl.dot(left_tile, more, more_sums, out_dtype=sums.dtype)
    if has_row_scales:
        by_row = tl.load(row_scales + safe_rows)[:, None]
        sums = sums.to(tl.float32) * by_row
        if more_columns:
            more_sums = more_sums.to(tl.float32) * by_row
    if shares > 1:
        result += tl.program_id(1) * count * width
    if is_gated:
        gates = activated(biased(more_sums, scales, bias, lines, has_scales, has_bias), activation)
        values = biased(sums, scales, bias, safe_columns, has_scales, has_bias) * gates
        store(values, scales + width, result, rows, columns, count, width)
    else:
        finish(
            sums, scales, bias, residual, result, rows, columns, count, width, residual_pitch, residual_start,
            has_scales, has_bias, has_residual, has_shortcut, activation,
        )  # fmt: skip
        if more_columns:
            finish(
                more_sums, scales, bias, residual, result, rows, others, count, width, residual_pitch, residual_start,
                has_scales, has_bias, has_residual, has_shortcut, activation,
            )  # fmt: skip


@triton.jit
def joined(
    weight, scales, bias, residual, result, count, width, residual_pitch, residual_start,
    x0, pitch0, start0, channels0, x1, pitch1, start1, channels1, x2, pitch2, start2, channels2,
    x3, pitch3, start3, channels3, x4, pitch4, start4, channels4, depth,
    pieces: tl.constexpr, whole_steps: tl.constexpr,
    has_scales: tl.constexpr, has_bias: tl.constexpr, has_residual: tl.constexpr, has_shortcut: tl.constexpr,
    activation: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    tiles_across = tl.cdiv(width, tile_columns)
    rows = tl.program_id(0) // tiles_across * tile_rows + tl.arange(0, tile_rows)
    columns = tl.program_id(0) % tiles_across * tile_columns + tl.arange(0, tile_columns)
    pixels = (rows % count).to(tl.int64)[:, None]
    weights = weight + (columns % width).to(tl.int64)[None, :] * depth
    sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    sums = add_piece(sums, x0 + pixels * pitch0 + start0, weights, channels0, whole_steps, step)
    weights += channels0
    sums = add_piece(sums, x1 + pixels * pitch1 + start1, weights, channels1, whole_steps, step)
    weights += channels1
    if pieces > 2:
        sums = add_piece(sums, x2 + pixels * pitch2 + start2, weights, channels2, whole_steps, step)
        weights += channels2
    if pieces > 3:
        sums = add_piece(sums, x3 + pixels * pitch3 + start3, weights, channels3, whole_steps, step)
        weights += channels3
    if pieces > 4:
        sums = add_piece(sums, x4 + pixels * pitch4 + start4, weights, channels4, whole_steps, step)
    finish(
        sums, scales, bias, residual, result, rows, columns, count, width, residual_pitch, residual_start,
        has_scales, has_bias, has_residual, has_shortcut, activation,
    )  # fmt: skip


@triton.jit
def add_piece(sums, sources, weights, channels, whole_steps: tl.constexpr, step: tl.constexpr):
    for start in range(0, channels, step):
        inner = start + tl.arange(0, step)
        if whole_steps:
            left_tile, right_tile = tl.load(sources + inner[None, :]), tl.load(weights + inner[:, None])
        else:
            left_tile = tl.load(sources + inner[None, :], (inner < channels)[None, :], 0.0)
            right_tile = tl.load(weights + inner[:, None], (inner < channels)[:, None], 0.0)
        sums = tl.dot(left_tile, right_tile, sums)
    return sums


@triton.jit
def finish(
    sums, scales, bias, residual, result, rows, columns, count, width, residual_pitch, residual_start,
    has_scales: tl.constexpr, has_bias: tl.constexpr, has_residual: tl.constexpr, has_shortcut: tl.constexpr,
    activation: tl.constexpr,
):  # fmt: skip
    values = biased(sums, scales, bias, columns % width, has_scales, has_bias)
    # Conversions to and from int8 are slow. The last bits of 12582912.0 plus a small number are that number, rounded.
    if has_residual or has_shortcut:
        places = rows.to(tl.int64)[:, None] * residual_pitch + (residual_start + columns)[None, :]
        added = tl.load(residual + places, (rows < count)[:, None] & (columns < width)[None, :], 0.0)
    if has_residual:
        if added.dtype == tl.int8:
            added = (added.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        added = added.to(tl.float32)
        if has_scales:
            added *= tl.load(scales + width)
        values += added
    values = activated(values, activation)
    if has_shortcut:
        values += added.to(tl.float32)
    store(values, scales, result, rows, columns, count, width)


@triton.jit
def biased(sums, scales, bias, lines, has_scales: tl.constexpr, has_bias: tl.constexpr):
    values = sums.to(tl.float32)
    if has_scales:
        values *= tl.load(scales + lines)[None, :]
    if has_bias:
        values += tl.load(bias + lines).to(tl.float32)[None, :]
    return values


@triton.jit
def store(values, scales, result, rows, columns, count, width):
    if result.dtype.element_ty == tl.int8:
        values = tl.clamp(values * tl.load(scales + width + 1), -128.0, 127.0) + 12582912.0
        values = values.to(tl.int32, bitcast=True)
    elif result.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values * tl.load(scales + width + 1), -448.0, 448.0)
    places = result + rows.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(places, values.to(result.dtype.element_ty), (rows < count)[:, None] & (columns < width)[None, :])
