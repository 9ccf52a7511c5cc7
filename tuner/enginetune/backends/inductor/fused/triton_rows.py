"""The product of a weight with a few rows, in Triton, with the norm before it and the epilogue after it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import OVERLAPPED, Epilogue, Surroundings
from enginetune.backends.inductor.fused.layers import Groups
from enginetune.backends.inductor.fused.triton_few_bits import widened
from enginetune.backends.inductor.fused.triton_vectors import finished
from enginetune.backends.inductor.library import can_overlap

_ROWS = 16
# Lines of the weight, warps that share its depth out, bytes of a line in one step of each, all warps, and stages.
_TILES = ((16, 4, 128, 4, 3), (32, 1, 256, 4, 4), (64, 1, 256, 4, 3))
# These leave no shared memory for a norm or a gate.
_DEEP_TILES = ((16, 8, 256, 8, 3), (8, 8, 256, 8, 4))
_LONGEST_NORM_STEP = 1024
# A wide layer has enough tiles for a GPU. A small one's tiles are held in shared memory.
_WIDE_LINES, _FEWEST_WIDE_LINES, _LONGEST_HELD_DEPTH = 64, 3072, 2048
# About the cache of a GPU that overlaps launches.
_MOST_PREFETCHED_BYTES = 48 << 20
# A layer whose depth is shared out gets about so many blocks, each of which takes at least 128 inputs.
_SHARING_BLOCKS, _LEAST_SHARE, _MOST_SHARES, _FP32_STEP = 768, 128, 20, 64


def row_products(
    x: Tensor, weight: Tensor, groups: Groups[Tensor] | None, around: Surroundings
) -> dict[str, Callable[[], Tensor]]:
    """Returns the kernels that suit a layer. `weight` has a line for each output, which with `groups` has few bits."""
    if groups:
        shared = functools.partial(_in_shares, x, weight, groups, around, max(_LEAST_SHARE, groups.size))
        return {f"{OVERLAPPED}:{stages}": functools.partial(shared, stages) for stages in (3, 1)}
    depth, overlaps, run = x.shape[-1], can_overlap(x.device), functools.partial(_launch, x, weight, around)
    width, deep = len(weight) // (1 if around.gate is None else 2), triton.next_power_of_2(depth)
    kernels: dict[str, Callable[[], Tensor]] = {}
    is_plain = around.gate is None and around.scale is None
    for lines, splits, step_bytes, warps, stages in _TILES + _DEEP_TILES * is_plain:
        steps = splits, step_bytes // weight.itemsize, deep, min(deep, _LONGEST_NORM_STEP)
        kernels[f"triton:{lines}x{splits}"] = functools.partial(run, multiply_rows, lines, warps, stages, *steps)
    if overlaps and weight.dtype == torch.float32:
        kernels[OVERLAPPED] = functools.partial(_in_shares, x, weight, None, around, _FP32_STEP, 4)
    elif overlaps and width >= max(_FEWEST_WIDE_LINES, depth):
        kernels[OVERLAPPED] = lambda: _wide(around.normalized(x), weight, None, around, 128, depth, 4)
    elif overlaps and width < _FEWEST_WIDE_LINES and depth <= _LONGEST_HELD_DEPTH and around.epsilon:
        kernels[OVERLAPPED] = functools.partial(run, multiply_held, 16, 4, 1, 4, 64)
    return kernels


def _in_shares(
    x: Tensor, weight: Tensor, groups: Groups[Tensor] | None, around: Surroundings, step: int, stages: int
) -> Tensor:
    """Shares the depth out among blocks, since one would multiply in fp32, or widen few bits, slower than it reads.

    The compiler adds the shares up in the kernel that reads them.
    """
    steps, tiles = triton.cdiv(x.shape[-1], step), triton.cdiv(len(weight), _WIDE_LINES)
    share = max(triton.cdiv(steps, min(triton.cdiv(_SHARING_BLOCKS, tiles), _MOST_SHARES)) * step, _LEAST_SHARE)
    shares = _wide(around.normalized(x), weight, groups, Surroundings(Epilogue(torch.float32)), step, share, stages)
    return around.finished(functools.reduce(torch.add, shares.split(len(weight), -1)))


def _wide(
    x: Tensor, weight: Tensor, groups: Groups[Tensor] | None, around: Surroundings, step: int, share: int, stages: int
) -> Tensor:
    prefetches, shares = weight.numel() * weight.itemsize <= _MOST_PREFETCHED_BYTES, triton.cdiv(x.shape[-1], share)
    own = groups or Groups(weight, weight, 0, 0)
    rest = step, share, triton.next_power_of_2(share), prefetches, own.scales, own.zeros, own.bits, own.size
    return _launch(x.to(own.scales.dtype), weight, around, multiply_wide, _WIDE_LINES, 4, stages, *rest, shares=shares)


def _launch(
    x: Tensor,
    weight: Tensor,
    around: Surroundings,
    kernel: Any,
    lines: int,
    warps: int,
    stages: int,
    *rest: object,
    shares: int = 1,
) -> Tensor:
    """The outputs of several shares of the depth stand side by side."""
    count, width = x.shape[0], len(weight) // (1 if around.gate is None else 2)
    result = x.new_empty(*x.shape[:-1], shares * width, dtype=around.epilogue.dtype)
    precision = "tf32" if weight.itemsize == 2 else "tf32x3"
    wrap_triton(kernel)[(triton.cdiv(width, lines) * ((count + _ROWS - 1) // _ROWS), shares)](
        *(x.contiguous(), weight, *around.pointers(weight), result, count, *around.constants),
        *(width, x.shape[-1], weight.stride(0), can_overlap(x.device), precision, _ROWS, lines, *rest),
        num_warps=warps,
        num_stages=stages,
    )
    return result


@triton.jit
def _tile(count, width: tl.constexpr, gate: tl.constexpr, tile_rows: tl.constexpr, tile_lines: tl.constexpr):
    """Returns a block's rows and outputs, and the lines of the weight for those and for their gates."""
    tiles = tl.cdiv(count, tile_rows)
    rows = tl.program_id(0) % tiles * tile_rows + tl.arange(0, tile_rows)
    lines = tl.program_id(0) // tiles * tile_lines + tl.arange(0, tile_lines)
    safe = tl.minimum(lines, width - 1).to(tl.int64)
    return rows, lines, safe + width * (gate == 0), safe + width * (gate == 1)


@triton.jit
def _prefetch(weight, lines, stride: tl.constexpr, deep: tl.constexpr, first=0):
    """Asks for these lines to be brought into the GPU's cache."""
    each: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth  # The numbers in a line of the cache.
    at = tl.minimum(first + tl.arange(0, (deep + each - 1) // each) * each, stride - 1)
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
    rows, lines, own, gating = _tile(count, width, gate, tile_rows, tile_lines)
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


@triton.jit
def _chunks(start, at, depth: tl.constexpr, chunk: tl.constexpr):
    parts = ()
    for index in tl.static_range((depth + chunk - 1) // chunk):
        parts += (tl.load(start + index * chunk + at, index * chunk + at < depth, 0.0),)
    return parts


@triton.jit
def _row_sums(x):
    return tl.sum(tl.sum(x, 2, keep_dims=True), 0, keep_dims=True)


@triton.jit
def multiply_held(
    x, weight, scale, shift, bias, shortcut, result, count,
    has_scale: tl.constexpr, has_shift: tl.constexpr, has_bias: tl.constexpr, has_shortcut: tl.constexpr,
    epsilon: tl.constexpr, is_centred: tl.constexpr, activation: tl.constexpr, gate: tl.constexpr,
    width: tl.constexpr, depth: tl.constexpr, stride: tl.constexpr, overlaps: tl.constexpr, precision: tl.constexpr,
    tile_rows: tl.constexpr, tile_lines: tl.constexpr, splits: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    """Reads all its weights while the kernel before it still runs, and then its rows just once."""
    chunk: tl.constexpr = splits * step
    chunks: tl.constexpr = (depth + chunk - 1) // chunk
    rows, lines, own, gating = _tile(count, width, gate, tile_rows, tile_lines)
    first = tl.arange(0, splits)[:, None, None] * step
    across, down = first + tl.arange(0, step)[None, None, :], first + tl.arange(0, step)[None, :, None]
    if overlaps:
        tl.extra.cuda.gdc_launch_dependents()
    weights = _chunks(weight + own[None, None, :] * stride, down, depth, chunk)
    if gate >= 0:
        gates = _chunks(weight + gating[None, None, :] * stride, down, depth, chunk)
    if has_scale:
        scales = _chunks(scale, across, depth, chunk)
    if has_shift:
        shifts = _chunks(shift, across, depth, chunk)
    if has_bias:
        biases, gate_biases = tl.load(bias + own[None, :]), tl.load(bias + gating[None, :])
    if overlaps:
        tl.extra.cuda.gdc_wait()

    x += tl.minimum(rows, count - 1)[None, :, None] * depth
    inputs = _chunks(x, across, depth, chunk)
    places, is_stored = rows[:, None] * width + lines[None, :], (rows < count)[:, None] & (lines < width)[None, :]
    if has_shortcut:
        added = tl.load(shortcut + places, is_stored, 0.0)
    mean = 0.0
    if is_centred:
        total = tl.zeros((splits, tile_rows, step), tl.float32)
        for index in tl.static_range(chunks):
            total += inputs[index].to(tl.float32)
        mean = _row_sums(total) / depth
    if epsilon >= 0:
        total = tl.zeros((splits, tile_rows, step), tl.float32)
        for index in tl.static_range(chunks):
            offsets = tl.where(index * chunk + across < depth, inputs[index].to(tl.float32) - mean, 0.0)
            total += offsets * offsets
        factor = tl.rsqrt(_row_sums(total) / depth + epsilon)
    sums = tl.zeros((splits, tile_rows, tile_lines), tl.float32)
    openings = sums
    for index in tl.static_range(chunks):
        part = inputs[index]
        if epsilon >= 0:
            part = (part.to(tl.float32) - mean) * factor
        if has_scale:
            part *= scales[index]
        if has_shift:
            part += shifts[index]
        part = part.to(weight.dtype.element_ty)
        sums = tl.dot(part, weights[index], sums, input_precision=precision)
        if gate >= 0:
            openings = tl.dot(part, gates[index], openings, input_precision=precision)
    sums, openings = tl.sum(sums, 0), tl.sum(openings, 0)
    if has_bias:
        sums += biases.to(tl.float32)
        openings += gate_biases.to(tl.float32)
    sums = finished(sums, openings, activation, gate)
    if has_shortcut:
        sums += added.to(tl.float32)
    tl.store(result + places, sums.to(result.dtype.element_ty), is_stored)


@triton.jit
def _weights_of(
    weight, steps, zeros, lines, first,
    depth: tl.constexpr, stride: tl.constexpr, bits: tl.constexpr, size: tl.constexpr, step: tl.constexpr,
):  # fmt: skip
    if bits == 0:
        at = first + tl.arange(0, step)[None, :]
        return tl.load(weight + lines[:, None] * stride + at, at < depth, 0.0)
    else:  # noqa: RET505, since Triton compiles what follows a return.
        return widened(weight, steps, zeros, lines, first, stride, bits, size, step)


@triton.jit
def multiply_wide(
    x, weight, scale, shift, bias, shortcut, result, count,
    has_scale: tl.constexpr, has_shift: tl.constexpr, has_bias: tl.constexpr, has_shortcut: tl.constexpr,
    epsilon: tl.constexpr, is_centred: tl.constexpr, activation: tl.constexpr, gate: tl.constexpr,
    width: tl.constexpr, depth: tl.constexpr, stride: tl.constexpr, overlaps: tl.constexpr, precision: tl.constexpr,
    tile_rows: tl.constexpr, tile_lines: tl.constexpr, step: tl.constexpr, share: tl.constexpr, deep: tl.constexpr,
    prefetches: tl.constexpr, steps, zeros, bits: tl.constexpr, size: tl.constexpr,
):  # fmt: skip
    """Takes rows after their norm, which so many blocks would each repeat. The weight is the product's left side."""
    rows, lines, own, gating = _tile(count, width, gate, tile_rows, tile_lines)
    shares: tl.constexpr = (depth + share - 1) // share
    first = 0 if shares == 1 else tl.program_id(1) * share
    if overlaps:
        tl.extra.cuda.gdc_launch_dependents()
        if prefetches:
            packed: tl.constexpr = 2 if bits == 4 else 1
            _prefetch(weight, own, stride, deep // packed, first // packed)
            if gate >= 0:
                _prefetch(weight, gating, stride, deep // packed, first // packed)
        tl.extra.cuda.gdc_wait()

    x += tl.minimum(rows, count - 1)[None, :] * depth
    places = (rows[None, :] * shares + tl.program_id(1)) * width + lines[:, None]
    is_stored = (rows < count)[None, :] & (lines < width)[:, None]
    if has_shortcut:
        added = tl.load(shortcut + places, is_stored, 0.0)
    down = first + tl.arange(0, step)[:, None]
    sums = tl.zeros((tile_lines, tile_rows), tl.float32)
    openings = sums
    for begin in range(0, share, step):
        inputs = tl.load(x + begin + down, begin + down < depth, 0.0)
        weights = _weights_of(weight, steps, zeros, own, first + begin, depth, stride, bits, size, step)
        sums = tl.dot(weights, inputs, sums, input_precision=precision)
        if gate >= 0:
            gates = _weights_of(weight, steps, zeros, gating, first + begin, depth, stride, bits, size, step)
            openings = tl.dot(gates, inputs, openings, input_precision=precision)
    if has_bias:
        sums += tl.load(bias + own)[:, None].to(tl.float32)
        openings += tl.load(bias + gating)[:, None].to(tl.float32)
    sums = finished(sums, openings, activation, gate)
    if has_shortcut:
        sums += added.to(tl.float32)
    tl.store(result + places, sums.to(result.dtype.element_ty), is_stored)
