"""The product of a weight with one row, in Triton, with the norm before it and the epilogue after it."""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.fused.epilogue import Surroundings
from enginetune.backends.inductor.fused.layers import Groups
from enginetune.backends.inductor.fused.triton_few_bits import chunked_places, chunks_of, chunks_times
from enginetune.backends.inductor.fused.triton_products import activated
from enginetune.backends.inductor.library import can_overlap

# A block of threads holds up to this many weights, and fewer if that leaves too few blocks for a GPU.
_TILE, _FEWEST_BLOCKS = 16384, 128
_WEIGHTS_PER_WARP = 2048
# With few bits, a thread shares the work on its inputs among about so many lines.
_FEW_BITS_LINES, _FEW_BITS_TILE, _FEW_BITS_PER_WARP = 8, 65536, 8192


def vector_product(x: Tensor, weight: Tensor, groups: Groups[Tensor] | None, around: Surroundings) -> Tensor:
    """`weight` has a line for each output, which with `groups` has few bits."""
    depth, epilogue, halves = x.shape[-1], around.epilogue, 1 if around.gate is None else 2
    bits, size = (groups.bits, groups.size) if groups else (0, 0)
    width, deep = len(weight) // halves, max(triton.next_power_of_2(depth), size)
    tile = min(_FEW_BITS_LINES * deep, _FEW_BITS_TILE) if groups else _TILE
    lines = max(1, min(tile // (halves * deep), triton.next_power_of_2(width // _FEWEST_BLOCKS + 1) // 2))
    result = x.new_empty(*x.shape[:-1], width, dtype=epilogue.dtype)
    wrap_triton(multiply_vector)[(triton.cdiv(width, lines),)](
        *(x.contiguous(), weight, *((groups.scales, groups.zeros) if groups else (weight, weight))),
        *(*around.pointers(weight), result, *around.constants),
        *(width, depth, weight.stride(0), bits, size, can_overlap(x.device), lines, deep),
        num_warps=_warps(lines * halves * deep, deep * bits // 8),
    )
    return result


def _warps(weights: int, packed_bytes: int) -> int:
    """Of a line of few bits, each thread gets at least one chunk of 16 bytes."""
    if packed_bytes:
        return max(min(max(weights // _FEW_BITS_PER_WARP, 2), packed_bytes // (16 * 32)), 1)
    return min(max(weights // _WEIGHTS_PER_WARP, 4), 16)


@triton.jit
def _lines_of(
    weight, steps, zeros, lines, stride: tl.constexpr, bits: tl.constexpr, size: tl.constexpr, deep: tl.constexpr
):
    """Returns some lines of a weight as they are stored, and for few bits the scale and the zero of each group."""
    if bits == 0:
        at = tl.arange(0, deep)[None, :]
        stored = tl.load(weight + lines[:, None] * stride + at, at < stride, 0.0, eviction_policy="evict_first")
        return stored, stored, stored
    else:  # noqa: RET505, since Triton compiles what follows a return.
        return chunks_of(weight, steps, zeros, lines, stride, bits, size, deep)


@triton.jit
def _times(stored, step, zero, row, bits: tl.constexpr):
    return tl.sum(stored.to(tl.float32) * row, 1) if bits == 0 else chunks_times(stored, step, zero, row, bits)


@triton.jit
def finished(sums, opening, activation: tl.constexpr, gate: tl.constexpr):
    # The exact GELU costs nothing on so few numbers.
    sums = 0.5 * sums * (1 + tl.erf(sums * 0.7071067811865476)) if activation == 2 else activated(sums, activation)
    if gate >= 0:
        sums *= opening * tl.sigmoid(opening)
    return sums


@triton.jit
def multiply_vector(
    x, weight, steps, zeros, scale, shift, bias, shortcut, result,
    has_scale: tl.constexpr, has_shift: tl.constexpr, has_bias: tl.constexpr, has_shortcut: tl.constexpr,
    epsilon: tl.constexpr, is_centred: tl.constexpr, activation: tl.constexpr, gate: tl.constexpr,
    width: tl.constexpr, depth: tl.constexpr, stride: tl.constexpr, bits: tl.constexpr, size: tl.constexpr,
    overlaps: tl.constexpr, tile_lines: tl.constexpr, tile_depth: tl.constexpr,
):  # fmt: skip
    if overlaps:
        tl.extra.cuda.gdc_launch_dependents()
    lines = tl.program_id(0) * tile_lines + tl.arange(0, tile_lines)
    deep = tl.arange(0, tile_depth)[None, :] if bits == 0 else chunked_places(bits, tile_depth)
    safe = tl.minimum(lines, width - 1).to(tl.int64)
    own = safe + width * (gate == 0)
    # No kernel writes weights, so they are on their way while the kernel before this one still runs.
    stored, step, zero = _lines_of(weight, steps, zeros, own, stride, bits, size, tile_depth)
    if gate >= 0:
        gates, gate_step, gate_zero = _lines_of(
            weight, steps, zeros, safe + width * gate, stride, bits, size, tile_depth
        )
    if has_scale:
        scales = tl.load(scale + deep, deep < depth, 0.0)
    if has_shift:
        shifts = tl.load(shift + deep, deep < depth, 0.0)
    if has_bias:
        biases = tl.load(bias + own)
    if overlaps:
        tl.extra.cuda.gdc_wait()

    row = tl.load(x + deep, deep < depth, 0.0).to(tl.float32)
    if has_shortcut:
        added = tl.load(shortcut + safe)
    if is_centred:
        row = tl.where(deep < depth, row - tl.sum(row) / depth, 0.0)
    if epsilon >= 0:
        row *= tl.rsqrt(tl.sum(row * row) / depth + epsilon)
    if has_scale:
        row *= scales.to(tl.float32)
    if has_shift:
        row += shifts.to(tl.float32)
    sums = _times(stored, step, zero, row, bits)
    if has_bias:
        sums += biases.to(tl.float32)
    opening = sums
    if gate >= 0:
        opening = _times(gates, gate_step, gate_zero, row, bits)
        if has_bias:
            opening += tl.load(bias + safe + width * gate).to(tl.float32)
    sums = finished(sums, opening, activation, gate)
    if has_shortcut:
        sums += added.to(tl.float32)
    tl.store(result + lines, sums.to(result.dtype.element_ty), lines < width)
