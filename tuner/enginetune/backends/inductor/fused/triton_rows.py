"""The product of a weight with a few rows, in Triton, with the norm before it and the epilogue after it."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import Surroundings
from enginetune.backends.inductor.fused.triton_vectors import finished
from enginetune.backends.inductor.library import can_overlap

_ROWS = 16
# Lines of the weight, warps that share its depth out, bytes of a line in one step of each, all warps, and stages.
_TILES = ((16, 1, 256, 2, 3), (16, 4, 128, 4, 3), (16, 8, 128, 8, 3), (32, 1, 256, 4, 4), (64, 1, 256, 4, 3))
_LONGEST_NORM_STEP = 1024


def row_products(x: Tensor, weight: Tensor, around: Surroundings) -> dict[str, Callable[[], Tensor]]:
    """Returns a kernel for each size of tile. `weight` has a line for each output."""
    depth, epilogue = x.shape[-1], around.epilogue
    width, deep = len(weight) // (1 if around.gate is None else 2), triton.next_power_of_2(depth)
    precision = "tf32x3" if weight.dtype == torch.float32 else "tf32"

    def run(lines: int, splits: int, step_bytes: int, warps: int, stages: int) -> Tensor:
        result = x.new_empty(*x.shape[:-1], width, dtype=epilogue.dtype)
        wrap_triton(multiply_rows)[(triton.cdiv(width, lines) * ((x.shape[0] + _ROWS - 1) // _ROWS),)](
            *(x.contiguous(), weight, *around.pointers(weight), result, x.shape[0], *around.constants),
            *(width, depth, weight.stride(0), can_overlap(x.device), precision),
            *(_ROWS, lines, splits, step_bytes // weight.itemsize, deep, min(deep, _LONGEST_NORM_STEP)),
            num_warps=warps,
            num_stages=stages,
        )
        return result

    return {"triton:{}x{}".format(*tile): functools.partial(run, *tile) for tile in _TILES}


@triton.jit
def _prefetch(weight, lines, stride: tl.constexpr, deep: tl.constexpr):
    """Asks for these lines to be brought into the GPU's cache."""
    each: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth  # The numbers in a line of the cache.
    at = tl.minimum(tl.arange(0, (deep + each - 1) // each) * each, stride - 1)
    places = (weight + lines[:, None] * stride + at[None, :]).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [places], tl.int32, False, 1)


@triton.jit
def multiply_rows(
    x, weight, scale, shift, bias, shortcut, result, count,
    has_scale: tl.constexpr, has_shift: tl.constexpr, has_bias: tl.constexpr, has_shortcut: tl.constexpr,
    epsilon: tl.constexpr, is_centred: tl.constexpr, activation: tl.constexpr, gate: tl.constexpr,
    width: tl.constexpr, depth: tl.constexpr, stride: tl.constexpr, overlaps: tl.constexpr, precision: tl.constexpr,
    tile_rows: tl.constexpr, tile_lines: tl.constexpr, splits: tl.constexpr, step: tl.constexpr,
    deep: tl.constexpr, norm_step: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(count, tile_rows)
    rows = tl.program_id(0) % tiles * tile_rows + tl.arange(0, tile_rows)
    lines = tl.program_id(0) // tiles * tile_lines + tl.arange(0, tile_lines)
    safe = tl.minimum(lines, width - 1).to(tl.int64)
    own, gating = safe + width * (gate == 0), safe + width * (gate == 1)
    if overlaps:  # No kernel writes weights, so they are on their way while the kernel before this one still runs.
        tl.extra.cuda.gdc_launch_dependents()
        _prefetch(weight, own, stride, deep)
        if gate >= 0:
            _prefetch(weight, gating, stride, deep)
        tl.extra.cuda.gdc_wait()

    x += tl.minimum(rows, count - 1)[:, None] * depth
    places, is_stored = rows[:, None] * width + lines[None, :], (rows < count)[:, None] & (lines < width)[None, :]
    if has_shortcut:
        added = tl.load(shortcut + places, is_stored, 0.0)
    mean, factor = tl.zeros((tile_rows, 1), tl.float32), tl.zeros((tile_rows, 1), tl.float32)
    if is_centred:
        for start in tl.static_range(0, depth, norm_step):
            at = start + tl.arange(0, norm_step)[None, :]
            mean += tl.sum(tl.load(x + at, at < depth, 0.0).to(tl.float32), 1)[:, None] / depth
    if epsilon >= 0:
        for start in tl.static_range(0, depth, norm_step):
            at = start + tl.arange(0, norm_step)[None, :]
            offsets = tl.where(at < depth, tl.load(x + at, at < depth, 0.0).to(tl.float32) - mean, 0.0)
            factor += tl.sum(offsets * offsets, 1)[:, None]
        factor = tl.rsqrt(factor / depth + epsilon)

    # So few sums would leave most warps idle. With `splits`, each warp takes a part of the depth.
    if splits == 1:
        across, down = tl.arange(0, step)[None, :], tl.arange(0, step)[:, None]
        sums = tl.zeros((tile_rows, tile_lines), tl.float32)
    else:
        first = tl.arange(0, splits)[:, None, None] * step
        across, down = first + tl.arange(0, step)[None, None, :], first + tl.arange(0, step)[None, :, None]
        sums = tl.zeros((splits, tile_rows, tile_lines), tl.float32)
    openings = sums
    for begin in range(0, depth, splits * step):
        is_inside = begin + across < depth
        inputs = tl.load(x + begin + across, is_inside, 0.0)
        if epsilon >= 0:
            inputs = (inputs.to(tl.float32) - mean) * factor
        if has_scale:
            inputs *= tl.load(scale + begin + across, is_inside, 0.0)
        if has_shift:
            inputs += tl.load(shift + begin + across, is_inside, 0.0)
        inputs = inputs.to(weight.dtype.element_ty)
        weights = tl.load(weight + own[None, :] * stride + begin + down, begin + down < depth, 0.0)
        sums = tl.dot(inputs, weights, sums, input_precision=precision)
        if gate >= 0:
            gates = tl.load(weight + gating[None, :] * stride + begin + down, begin + down < depth, 0.0)
            openings = tl.dot(inputs, gates, openings, input_precision=precision)
    if splits > 1:
        sums, openings = tl.sum(sums, 0), tl.sum(openings, 0)

    if has_bias:
        sums += tl.load(bias + own)[None, :].to(tl.float32)
        openings += tl.load(bias + gating)[None, :].to(tl.float32)
    sums = finished(sums, openings, activation, gate)
    if has_shortcut:
        sums += added.to(tl.float32)
    tl.store(result + places, sums.to(result.dtype.element_ty), is_stored)
