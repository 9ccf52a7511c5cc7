"""Rounds each row to 8 bits by its own peak, in Triton, with the activation before that."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS
from enginetune.backends.inductor.fused.triton_products import activated

# The numbers that four warps load at once, and the most that they hold.
_CHUNK, _HELD = 1024, 4096


def rounded_rows(
    x: Tensor,
    activation: str,
    gated: Tensor | None,
    factors: Tensor | None,
    least: float,
    scale: float,
    levels: torch.dtype,
) -> list[Tensor]:
    """Returns the levels and the peaks. A row is read in chunks, as few depths are a power of two."""
    depth, count = int(x.shape[-1]), math.prod(x.shape[:-1])
    warps = 4 if depth <= _HELD else 8
    chunk = min(max(depth & -depth, triton.next_power_of_2(depth) // 8), _CHUNK * warps // 4)
    rows = max(_CHUNK // chunk, 1)
    result, peaks = x.new_empty(x.shape, dtype=levels), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    sources = [x.contiguous()] * 2 if gated is None else [_as_rows(each, depth) for each in (x, gated)]
    pitches = [depth if gated is None else int(each.stride(0)) for each in sources]
    wrap_triton(round_rows)[((count + rows - 1) // rows,)](
        *(*sources, sources[0] if factors is None else factors, result, peaks, count, *pitches),
        *(gated is not None, factors is not None, list(ACTIVATIONS).index(activation), least, 1 / scale),
        *(depth, rows, chunk),
        num_warps=warps,
    )
    return [result, peaks]


def _as_rows(x: Tensor, depth: int) -> Tensor:
    """A gate and what it gates are usually the halves of one tensor, and are read where they lie."""
    rows = x.reshape(-1, depth)
    return rows if rows.stride(1) == 1 else rows.contiguous()


@triton.jit
def round_rows(
    x, gated, factors, result, result_peaks, count, pitch: tl.constexpr, gated_pitch: tl.constexpr,
    is_gated: tl.constexpr, has_factors: tl.constexpr, activation: tl.constexpr,
    least: tl.constexpr, top: tl.constexpr, depth: tl.constexpr, tile_rows: tl.constexpr, chunk: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    safe, at = tl.minimum(rows, count - 1).to(tl.int64), tl.arange(0, chunk)[None, :]
    parts, largest = (), tl.zeros((tile_rows, chunk), tl.int32)
    for begin in tl.static_range(0, depth, chunk):
        part = activated(tl.load(x + safe * pitch + begin + at, begin + at < depth, 0.0).to(tl.float32), activation)
        if is_gated:
            part *= tl.load(gated + safe * gated_pitch + begin + at, begin + at < depth, 0.0)
        if has_factors:
            part *= tl.load(factors + begin + at, begin + at < depth, 0.0)
        # Without their signs floats sort as integers, and NaN comes last. So its row's answers are NaN too.
        largest = tl.maximum(largest, part.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        parts += (part,)
    peaks = tl.max(largest, 1, keep_dims=True).to(tl.float32, bitcast=True)
    peaks = tl.maximum(peaks, least, propagate_nan=tl.PropagateNan.ALL)
    tl.store(result_peaks + rows, peaks, rows < count)
    gain = top / peaks
    for begin in tl.static_range(0, depth, chunk):
        levels = parts[begin // chunk] * gain
        if result.dtype.element_ty == tl.int8:
            levels = (tl.clamp(levels, -128.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True)
        tl.store(
            result + safe * depth + begin + at,
            levels.to(result.dtype.element_ty),
            (rows < count) & (begin + at < depth),
        )
