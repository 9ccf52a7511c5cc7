"""The neutral nodes: layers that ONNX spells with many nodes, as one node that belongs to no runtime.

They exist only while a graph is rewritten. A back end that asks for one lowers it in its own way.
"""

from enum import IntEnum

DOMAIN = "enginetune"

ATTENTION = f"{DOMAIN}::Attention"
"""softmax(scale * query @ key.T + masks) @ value, on [batch, heads, tokens, head size].

Inputs: query, key, value and any number of masks. Attributes: `scale` (absent: one over the root of the head size),
`key_is_swapped` (its last two axes are already transposed), `masks` and `fills`, with a MaskKind and the score of a
hidden key for each mask, `guarded` (a row whose scores are all minus infinity gives zeros), and for a back end that
asks for it `cap` (the scaled scores go through cap * tanh(score / cap)).
"""
PACKED_ATTENTION = f"{DOMAIN}::PackedAttention"
"""The same within each row, on [1, heads, the tokens of all rows, head size].

Inputs: query, key and value; each row's first token and length; the token at each row and column; each token's row and
column; and optionally a bias for each head and distance. Attributes: `scale` and `key_is_swapped`.
"""
CACHED_ATTENTION = f"{DOMAIN}::CachedAttention"
"""The same over a cache that lies at an address, and over any new tokens, which it also appends to that cache.

Inputs: the query; the table of `backends.caches`; five integers, which are the offsets of keys and of values in a line,
the line's width, and the table's columns for the group and for the bias; and optionally the new keys and values, as
[batch, tokens, heads of the cache, head size]. Attributes: `scale`, `cap` (or 0), `shared` (the cache's heads),
`biased`, and `alignment` (a divisor of the offsets and of the width).
"""
SHORTLIST = f"{DOMAIN}::Shortlist"
"""Sifts [batch, vocabulary] scores, which it puts into groups.

Its outputs are [batch, 2, groups], with each group's top score and its token, and [batch, 3], with the likeliest token,
its score, and the highest score that the first output lacks.
"""
GELU = f"{DOMAIN}::Gelu"
"""A GELU, whose attribute `approximate` is "none" or "tanh"."""
GROUP_NORM = f"{DOMAIN}::GroupNorm"
"""A group norm of a source, with a scale and a bias for each group, and perhaps then another two for each channel.
Attributes: `num_groups` and `epsilon`."""


class MaskKind(IntEnum):
    """The meaning of an attention node's mask."""

    ADDED = 0
    VISIBLE_WHERE_TRUE = 1
    VISIBLE_WHERE_FALSE = 2
