"""Attention over a cache at an address, in Triton.

A step has too few queries to keep a GPU busy, so its keys are shared out too, and a second kernel adds up the shares.
How they are shared out depends on no other row's keys. A step of one row has its own sizes, and may round otherwise.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from enginetune.backends.inductor.library import can_overlap

# The queries of one block of threads. Those that read one head of the cache go together.
_QUERIES = 16
# About how many blocks of threads one row's step gets, and into how many shares the keys of a larger call go at most.
_BLOCKS, _MOST_SHARES, _SHARES_OF_ANY_CALL = 128, 32, 8
_TILE_BYTES = 16384


def attend_cached(
    query: Tensor,
    table: Tensor,
    place: Tensor,
    new: Sequence[Tensor],
    *,
    scale: float,
    cap: float,
    shared: int,
    biased: int,
    alignment: int,
) -> Tensor:
    """Takes the inputs and the attributes of `neutral.CACHED_ATTENTION`."""
    rows, heads, tokens, size = query.shape
    is_one = all(isinstance(each, int) and each == 1 for each in (rows, tokens))
    most = min(triton.next_power_of_2(max(_BLOCKS // shared, 1)), _MOST_SHARES) if is_one else _SHARES_OF_ANY_CALL
    shares, wide = (most + tokens - 1) // tokens, max(16, triton.next_power_of_2(size))
    keys = max(16, min(_TILE_BYTES // (wide * query.itemsize), 64 if most == _MOST_SHARES or not is_one else 128))
    key, value = new or (query, query)
    strides = [query.stride(0), query.stride(2), query.stride(1), *key.stride()[:3], *value.stride()[:3]]
    # Each share has its sums, its top score, and the total of its weights. With more axes, the compiler could not
    # tell their order, and would fail.
    parts = query.new_empty(rows * tokens * heads * shares * (size + 4), dtype=torch.float32)
    tiles = (tokens * (heads // shared) + _QUERIES - 1) // _QUERIES
    wrap_triton(attend_to_share)[(rows * shared * tiles * shares,)](
        *(query, key, value, table, place, parts, tokens, shares, *strides),
        *(scale, table.shape[1], heads, shared, size, alignment, bool(new), bool(biased), can_overlap(query.device)),
        *(wide, _QUERIES, keys, cap),
        num_warps=4,
        num_stages=1,
    )
    result = query.new_empty(rows, tokens, heads, size)
    wrap_triton(add_shares)[(rows * tokens * heads,)](parts, result, shares, size, wide, most, num_warps=2)
    return result.transpose(1, 2)


@triton.jit
def _with_keys(asked, keys, values, bias, is_key, top, total, sums, scale: tl.constexpr, cap: tl.constexpr):
    """Adds a tile of keys to a running softmax. A very low bias swallows its score, as it does in the original."""
    scores = tl.dot(asked, tl.trans(keys), input_precision="tf32x3") * scale
    if cap > 0:
        scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)
    scores = tl.where(is_key[None, :], scores + bias, float("-inf"))
    higher = tl.maximum(top, tl.max(scores, 1))
    weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
    sums = tl.dot(weights.to(values.dtype), values, sums * fading[:, None], input_precision="tf32x3")
    return higher, total * fading + tl.sum(weights, 1), sums


@triton.jit
def attend_to_share(
    query, key, value, table, place, result, tokens, shares,
    query_row, query_token, query_head, key_row, key_token, key_head, value_row, value_token, value_head,
    scale: tl.constexpr, columns: tl.constexpr, heads: tl.constexpr, shared: tl.constexpr, size: tl.constexpr,
    alignment: tl.constexpr, appends: tl.constexpr, biased: tl.constexpr, overlaps: tl.constexpr,
    wide: tl.constexpr, tile_queries: tl.constexpr, tile_keys: tl.constexpr, cap: tl.constexpr,
):  # fmt: skip
    if overlaps:
        tl.extra.cuda.gdc_launch_dependents()
    group: tl.constexpr = heads // shared
    tiles = tl.cdiv(tokens * group, tile_queries)
    share, tile = tl.program_id(0) % shares, tl.program_id(0) // shares % tiles
    head = tl.program_id(0) // (shares * tiles) % shared
    row = (tl.program_id(0) // (shares * tiles * shared)).to(tl.int64)
    slots = tile * tile_queries + tl.arange(0, tile_queries)
    token, own_head = tl.minimum(slots // group, tokens - 1).to(tl.int64), head * group + slots % group
    deep, near = tl.arange(0, wide)[None, :], tl.arange(0, tile_keys)

    # Earlier calls wrote the table, the bias and the cache, so they can be read before the last kernel has ended.
    entry = table + row * columns + tl.load(place + 3)
    count = tl.load(entry + 1).to(tl.int32)
    address = tl.load(entry)  # It is 0 while a program is compiled or captured.
    cache = tl.multiple_of(address.to(tl.pointer_type(query.dtype.element_ty)), 16)
    cached_keys = cache + tl.load(place) // alignment * alignment + head * size + deep
    cached_values = cache + tl.load(place + 1) // alignment * alignment + head * size + deep
    width = tl.load(place + 2) // alignment * alignment
    is_biased = count < 0
    bias = result + slots[:, None]
    if biased:
        entry = table + row * columns + tl.load(place + 4)
        is_biased = tl.load(entry) != 0
        bias = tl.load(entry).to(tl.pointer_type(tl.float32))
        bias += (own_head * tl.load(entry + 1) + token * tl.load(entry + 2))[:, None]
    at = share * tile_keys + near
    inside = (at < count)[:, None] & (deep < size)
    keys = tl.load(cached_keys + at[:, None] * width, inside, 0.0)
    values = tl.load(cached_values + at[:, None] * width, inside, 0.0)
    added = tl.load(bias + at[None, :], (at < count)[None, :] & is_biased, 0.0)
    if overlaps:
        tl.extra.cuda.gdc_wait()

    asked = query + row * query_row + (token * query_token + own_head * query_head)[:, None] + deep
    asked = tl.load(asked, deep < size, 0.0)
    top = tl.full((tile_queries,), -3.4028234663852886e38, tl.float32)
    total = tl.zeros((tile_queries,), tl.float32)
    sums = tl.zeros((tile_queries, wide), tl.float32)
    for start in range(share * tile_keys, count, shares * tile_keys):
        ahead = start + shares * tile_keys + near
        inside = (ahead < count)[:, None] & (deep < size)
        next_keys = tl.load(cached_keys + ahead[:, None] * width, inside, 0.0)
        next_values = tl.load(cached_values + ahead[:, None] * width, inside, 0.0)
        next_added = tl.load(bias + ahead[None, :], (ahead < count)[None, :] & is_biased, 0.0)
        top, total, sums = _with_keys(asked, keys, values, added, start + near < count, top, total, sums, scale, cap)
        keys, values, added = next_keys, next_values, next_added
    if appends:
        key += row * key_row + head * key_head + deep
        value += row * value_row + head * value_head + deep
        tile_new: tl.constexpr = tile_keys if tile_keys < 2 * tile_queries else 2 * tile_queries
        # The last share takes the new tokens, as it has the fewest of the cache.
        for start in range(0, tokens * (share == shares - 1).to(tl.int32), tile_new):
            new = (start + tl.arange(0, tile_new)).to(tl.int64)
            is_new = (new < tokens)[:, None] & (deep < size)
            new_keys = tl.load(key + new[:, None] * key_token, is_new, 0.0)
            new_values = tl.load(value + new[:, None] * value_token, is_new, 0.0)
            own = tl.load(bias + count + new[None, :], (new < tokens)[None, :] & is_biased, 0.0)
            is_new &= (tile == start // tile_new % tiles) & (address != 0)
            tl.store(cached_keys + (count + new)[:, None] * width, new_keys, is_new)
            tl.store(cached_values + (count + new)[:, None] * width, new_values, is_new)
            top, total, sums = _with_keys(asked, new_keys, new_values, own, new < tokens, top, total, sums, scale, cap)

    is_query = slots < tokens * group
    part = result + (((row * tokens + token) * heads + own_head) * shares + share) * (size + 4)
    tl.store(part[:, None] + deep, sums, is_query[:, None] & (deep < size))
    tl.store(part + size, top, is_query)
    tl.store(part + size + 1, total, is_query)


@triton.jit
def add_shares(parts, result, shares, size: tl.constexpr, wide: tl.constexpr, most_shares: tl.constexpr):
    query = tl.program_id(0).to(tl.int64)
    share, deep = tl.arange(0, most_shares)[:, None], tl.arange(0, wide)[None, :]
    part = parts + (query * shares + share) * (size + 4)
    top = tl.load(part + size, share < shares, float("-inf"))
    totals = tl.load(part + size + 1, share < shares, 0.0)
    sums = tl.load(part + deep, (share < shares) & (deep < size), 0.0)
    weights = tl.exp(top - tl.max(top))
    total = tl.sum(weights * totals)
    # A query that sees no key at all gets zeros.
    mean = tl.sum(weights * sums, 0)[None, :] / tl.where(total == 0, 1.0, total)
    tl.store(result + query * size + deep, mean.to(result.dtype.element_ty), deep < size)
