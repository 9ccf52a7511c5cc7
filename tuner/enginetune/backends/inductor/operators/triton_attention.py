"""Attention in Triton, with a running softmax. It takes masks at no further pass, which makes it win on short texts."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

if TYPE_CHECKING:
    from enginetune.backends.inductor.operators.attention import KernelMask

# Queries, keys, warps and stages.
_TILES = ((64, 64, 4, 3), (128, 64, 8, 3))
_NARROWEST_TILE, _WIDEST_HEAD = 16, 256
_VECTOR = 8


def tiled_attentions(
    query: Tensor, key: Tensor, value: Tensor, mask: "KernelMask | None", scale: float
) -> dict[str, Callable[[], Tensor]]:
    strides = [stride for x in (query, key, value) for stride in _strides(x)]
    # Any tensor will do for one that the kernel does not read.
    bias = mask.bias.expand(-1, -1, -1, key.shape[2]).contiguous() if mask else query
    states = query
    if mask:
        states = mask.has_scores.int() + (2 if mask.has_result is None else 2 * mask.has_result.int())
        states = states.contiguous()
    sizes, places = (query.shape[0], query.shape[2], key.shape[2]), [*_strides(bias), 0, *_strides(states)]
    return _kernels(query, key, value, bias, states, sizes, strides, places, scale, biased=bool(mask), packed=False)


def packed_attentions(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, width: int, table: Tensor | None, scale: float
) -> dict[str, Callable[[], Tensor]]:
    """Returns the kernels for packed rows of up to `width` tokens. `table` has a bias for each head and distance."""
    strides = [stride for x in (query, key, value) for stride in (x.stride(2), _strides(x)[1], x.stride(2))]
    # Each later query begins one entry earlier in the table.
    places = [0, 0, 0, 0] if table is None else [0, table.shape[1] * (len(table) > 1), -1, table.shape[1] // 2]
    bias, sizes = query if table is None else table, (spans.shape[0], width, width)
    return _kernels(
        query, key, value, bias, spans, sizes, strides, [*places, 0, 0, 0], scale, biased=table is not None, packed=True
    )


def _kernels(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    states: Tensor,
    sizes: tuple[int, int, int],
    strides: list[int],
    places: list[int],
    scale: float,
    *,
    biased: bool,
    packed: bool,
) -> dict[str, Callable[[], Tensor]]:
    (batch, queries, keys), (_, heads, _, depth), (_, shared, _, width) = sizes, query.shape, value.shape
    if max(depth, width) > _WIDEST_HEAD or any(isinstance(stride, int) and stride % _VECTOR for stride in strides):
        return {}

    def run(tile_queries: int, tile_keys: int, warps: int, stages: int) -> Tensor:
        result = query.new_empty(query.shape[0], query.shape[2], heads, width)
        wrap_triton(attention)[(batch * heads * triton.cdiv(queries, tile_queries),)](
            *(query, key, value, bias, states, result, heads, heads // shared, queries, keys),
            *(stride // _VECTOR for stride in strides),
            *places,
            *(scale * math.log2(math.e), biased, packed),
            not packed and isinstance(keys, int) and keys % tile_keys == 0,
            *(depth, width, *_tiles_of(depth), *_tiles_of(width), tile_queries, tile_keys),
            num_warps=warps,
            num_stages=stages,
        )
        return result.transpose(1, 2)

    return {f"triton:{tile[0]}x{tile[1]}": functools.partial(run, *tile) for tile in _TILES}


def _tiles_of(size: int) -> tuple[int, int]:
    """Returns two powers of two that cover a head, such as 32 and 16 for 40. The second is 0 if it saves nothing."""
    half = max(_NARROWEST_TILE, triton.next_power_of_2(size)) // 2
    rest = max(_NARROWEST_TILE, triton.next_power_of_2(max(size - half, 1)))
    return (half, rest) if rest < half else (2 * half, 0)


def _strides(x: Tensor) -> list[int]:
    """Returns the strides of all axes but the last, with 0 for an axis that is broadcast."""
    return [0 if isinstance(x.shape[axis], int) and x.shape[axis] == 1 else x.stride(axis) for axis in range(3)]


@triton.jit
def attention(
    query, key, value, bias, states, result, heads, group, most_queries, most_keys,
    query_batch, query_head, query_row, key_batch, key_head, key_row, value_batch, value_head, value_row,
    bias_batch, bias_head, bias_row, bias_start, state_batch, state_head, state_row,
    scale: tl.constexpr, biased: tl.constexpr, packed: tl.constexpr, whole_tiles: tl.constexpr,
    depth: tl.constexpr, width: tl.constexpr, tile_depth: tl.constexpr, rest_depth: tl.constexpr,
    tile_width: tl.constexpr, rest_width: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(most_queries, tile_queries)
    first = tl.program_id(0) % tiles * tile_queries
    rows = first + tl.arange(0, tile_queries)
    head = tl.program_id(0) // tiles % heads
    batch = (tl.program_id(0) // (tiles * heads)).to(tl.int64)
    if packed:  # `states` then has each row's first token, which stands for its place in the batch, and its length.
        queries = tl.load(states + 2 * batch + 1)
        if first >= queries:
            return
        keys = queries
        batch = tl.load(states + 2 * batch).to(tl.int64)
        written = batch
    else:
        queries = most_queries
        keys = most_keys
        written = batch * queries
    safe_rows = tl.minimum(rows, queries - 1).to(tl.int64)[:, None]
    deep, wide, near = tl.arange(0, tile_depth)[None, :], tl.arange(0, tile_width)[None, :], tl.arange(0, tile_keys)
    # Strides come divided by eight, which tells the compiler that rows are aligned.
    query += 8 * (batch * query_batch + head * query_head + safe_rows * query_row)
    key += 8 * (batch * key_batch + head // group * key_head + near[:, None] * key_row)
    value += 8 * (batch * value_batch + head // group * value_head + near[:, None] * value_row)
    asked = tl.load(query + deep, deep < depth, 0.0)
    if rest_depth:
        deeper = tile_depth + tl.arange(0, rest_depth)[None, :]
        rest_asked = tl.load(query + deeper, deeper < depth, 0.0)
    if biased:
        bias += bias_start + batch * bias_batch + head * bias_head + safe_rows * bias_row + near[None, :]
    if biased and not packed:
        state = tl.load(states + batch * state_batch + head * state_head + tl.minimum(rows, queries - 1) * state_row)
        asked *= (state % 2).to(asked.dtype)[:, None]
        if rest_depth:
            rest_asked *= (state % 2).to(asked.dtype)[:, None]

    top = tl.full((tile_queries,), -1e30, tl.float32)
    total = tl.zeros((tile_queries,), tl.float32)
    sums = tl.zeros((tile_queries, tile_width), tl.float32)
    if rest_width:
        wider = tile_width + tl.arange(0, rest_width)[None, :]
        rest_sums = tl.zeros((tile_queries, rest_width), tl.float32)
    # Where it can wait, the scale makes one instruction with the subtraction of the top score.
    late: tl.constexpr = 1.0 if biased or scale <= 0 else scale
    for start in range(0, keys, tile_keys):
        is_key = near < (tile_keys if whole_tiles else keys - start)
        scores = tl.dot(asked, tl.trans(tl.load(key + deep, is_key[:, None] & (deep < depth), 0.0)))
        if rest_depth:
            rest_keys = tl.load(key + deeper, is_key[:, None] & (deeper < depth), 0.0)
            scores = tl.dot(rest_asked, tl.trans(rest_keys), scores)
        scores *= scale / late
        if biased:
            scores += tl.load(bias + start, is_key[None, :], 0.0).to(tl.float32) * 1.4426950408889634
        if not whole_tiles:
            scores = tl.where(is_key[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * late)
        shares, fading = tl.exp2(scores * late - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * fading + tl.sum(shares, 1)
        shares = shares.to(value.dtype.element_ty)
        sums = tl.dot(shares, tl.load(value + wide, is_key[:, None] & (wide < width), 0.0), sums * fading[:, None])
        if rest_width:
            values = tl.load(value + wider, is_key[:, None] & (wider < width), 0.0)
            rest_sums = tl.dot(shares, values, rest_sums * fading[:, None])
        key += 8 * tile_keys * key_row
        value += 8 * tile_keys * value_row
    factor = 1 / total
    if biased and not packed:
        factor *= state // 2
    result += ((written + rows[:, None]) * heads + head) * width
    tl.store(result + wide, sums * factor[:, None], (rows[:, None] < queries) & (wide < width))
    if rest_width:
        tl.store(result + wider, rest_sums * factor[:, None], (rows[:, None] < queries) & (wider < width))
