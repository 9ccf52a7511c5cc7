"""Reads weights of 8 or 4 bits in the Triton kernels of a decoder's step. A line of a weight has `stride` bytes.

Such a weight arrives so quickly that a kernel has about four instructions for each number. Converting an integer to a
float is too slow for that, so its bits are read as one.
"""

import triton
import triton.language as tl


@triton.jit
def _scales_and_zeros(steps, zeros, line, group, count: tl.constexpr, bits: tl.constexpr):
    """A group beyond the last gets the last one's, and its inputs are zeros."""
    group = tl.minimum(group, count - 1)
    packed = tl.load(zeros + line * ((count * bits + 7) // 8) + group * bits // 8).to(tl.int32)
    return tl.load(steps + line * count + group), packed >> group * bits % 8 & (1 << bits) - 1


@triton.jit
def chunks_of(
    weight, steps, zeros, lines, stride: tl.constexpr, bits: tl.constexpr, size: tl.constexpr, deep: tl.constexpr
):
    """Returns some lines as [chunks, lines, 4] words, and each chunk's scale and zero.

    With the chunks first, Triton gives a thread the same chunks of every tensor, and moves nothing between threads.
    """
    chunk, line = tl.arange(0, deep * bits // 128)[:, None], lines[None, :]
    words = weight.to(tl.pointer_type(tl.int32)) + (line * (stride // 16) + chunk)[:, :, None] * 4 + tl.arange(0, 4)
    stored = tl.load(words, (chunk < stride // 16)[:, :, None], 0, eviction_policy="evict_first")
    step, zero = _scales_and_zeros(steps, zeros, line, chunk // (size * bits // 128), stride * 8 // bits // size, bits)
    return stored, step, zero


@triton.jit
def chunked_places(bits: tl.constexpr, deep: tl.constexpr):
    """Returns the input that each level of a line meets, as [chunks, 1, 4, levels of a word]."""
    word = tl.arange(0, deep * bits // 128)[:, None, None, None] * 4 + tl.arange(0, 4)[:, None]
    return word * (32 // bits) + tl.arange(0, 32 // bits)


@triton.jit
def _as_float(bits):
    """Below 2 ** 23, an integer reads as itself times 2 ** -149."""
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def chunks_times(stored, step, zero, row, bits: tl.constexpr):
    """Returns each line's product with a row. A level keeps its place in the word, and its input makes up for that."""
    first = tl.arange(0, 32 // bits) * bits
    shift = first // 16 * 12  # Brings the upper half of a word below 2 ** 23.
    levels = stored[:, :, :, None] >> shift & (1 << bits) - 1 << first - shift
    factors = _as_float(127 + 64 - (first - shift) << 23)
    sums = tl.sum(tl.sum(_as_float(levels) * (row * factors), 3), 2)
    sums -= _as_float(zero) * (tl.sum(tl.sum(row, 3), 2) * 2.0**64)
    return tl.sum(sums * step.to(tl.float32), 0) * 2.0 ** (149 - 64)


@triton.jit
def _plus_1024(levels):
    return (levels.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True)


@triton.jit
def widened(
    weight, steps, zeros, lines, first, stride: tl.constexpr, bits: tl.constexpr, size: tl.constexpr, deep: tl.constexpr
):
    """Returns the weights of some lines, for `deep` inputs from the `first`, in the type of the scales."""
    at, group = first // (8 // bits) + tl.arange(0, deep * bits // 8), first // size + tl.arange(0, deep // size)
    levels = tl.load(weight + lines[:, None] * stride + at[None, :], at[None, :] < stride, 0)
    step, zero = _scales_and_zeros(steps, zeros, lines[:, None], group[None, :], stride * 8 // bits // size, bits)
    if bits == 4:
        levels = tl.interleave(levels & 15, levels >> 4)
    grouped = tl.reshape(_plus_1024(levels), (lines.shape[0], deep // size, size))
    return tl.reshape((grouped - _plus_1024(zero)[:, :, None]) * step[:, :, None], (lines.shape[0], deep))
