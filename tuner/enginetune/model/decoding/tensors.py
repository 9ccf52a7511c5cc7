"""The tensors of an exported decoder, and how the caches of several rows are laid out in one batch."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from enginetune.api.signature import TensorSpec
from enginetune.model.prepared import Arrays

IDS, MASK, POSITIONS, SOURCE_MASK, FEATURES = "input_ids", "attention_mask", "position_ids", "source_mask", "features"
LOGITS = "logits"
"""The scores for the token after each row's last."""
PAST, PRESENT, CROSS = "past.", "present.", "cross."
"""The prefixes of the keys and values: the cache before and after a call, and those that the encoder gives."""
BATCH_AXIS, TOKENS_AXIS, PAST_AXIS, SOURCE_AXIS = "batch", "tokens", "past", "source"
SEEN_AXIS = f"{PAST_AXIS} + {TOKENS_AXIS}"


class CachedRow(NamedTuple):
    """One row of a batch's state, with its lengths before padding."""

    state: Arrays
    row: int
    length: int
    source_length: int


@runtime_checkable
class Joinable(Protocol):
    """A cache in a state whose rows can be put together without a copy."""

    def joined(self, rows: Sequence[tuple[Any, int, int]]) -> Arrays:
        """Returns this cache and all of its length, for some rows: each with its tensor, its number and its length.

        The padding that the result shows has to be masked.
        """


def state_feeds(inputs: Iterable[TensorSpec]) -> dict[str, str]:
    return {spec.name: PRESENT + spec.name.removeprefix(PAST) for spec in inputs if spec.name.startswith(PAST)}


def first_state(inputs: Sequence[TensorSpec], encoded: Arrays) -> Arrays:
    """Returns the state of one row before its first token: an empty cache, and the encoder's outputs."""
    caches = (spec for spec in inputs if spec.name.startswith(PAST))
    state = {spec.name: np.zeros((1, int(spec.shape[1]), 0, int(spec.shape[3])), spec.dtype) for spec in caches}
    if any(spec.name == SOURCE_MASK for spec in inputs):
        state[SOURCE_MASK] = np.ones((1, source_length(encoded)), np.int64)
    return state | encoded


def source_length(encoded: Arrays) -> int:
    return next((array.shape[2] for array in encoded.values()), 0)


def step_inputs(tokens: Sequence[Sequence[int]], lengths: Sequence[int], *, with_positions: bool) -> Arrays:
    """Returns the inputs for as many new tokens in each row, after caches of these lengths."""
    ids, seen = np.array(tokens, np.int64), np.array(lengths, np.int64)[:, None]
    width = max(lengths)
    inputs = {IDS: ids, MASK: (np.arange(width + ids.shape[1]) >= width - seen).astype(np.int64)}
    return inputs | ({POSITIONS: seen + np.arange(ids.shape[1])} if with_positions else {})


def with_two_tokens(step: Arrays) -> Arrays:
    """Returns the inputs of a step with its token twice, at the same position."""
    own = {name: step[name] for name in (IDS, MASK, POSITIONS) if name in step}
    return step | {name: np.pad(array, [(0, 0), (0, 1)], "edge") for name, array in own.items()}


def joined_state(rows: Sequence[CachedRow]) -> Arrays:
    """Returns the state of these rows as one batch. Caches are padded on the left, and sources on the right."""
    width, source_width = max(row.length for row in rows), max(row.source_length for row in rows)
    joined: Arrays = {}
    for name, like in rows[0].state.items():
        is_cache = name.startswith(PAST)
        if (
            name not in joined
            and isinstance(like, Joinable)
            and all(type(row.state[name]) is type(like) for row in rows)
        ):
            joined |= like.joined([(r.state[name], r.row, r.length if is_cache else r.source_length) for r in rows])
        if name == SOURCE_MASK:
            joined[name] = np.array([np.arange(source_width) < row.source_length for row in rows], np.int64)
        elif name not in joined:
            shape = (len(rows), like.shape[1], width if is_cache else source_width, like.shape[3])
            joined[name] = np.zeros(shape, like.dtype)
            on_host = {key: np.asarray(cache) for key, cache in {id(r.state): r.state[name] for r in rows}.items()}
            for place, row in zip(joined[name], rows, strict=True):
                own = slice(-row.length, None) if is_cache else slice(row.source_length)
                place[:, own] = on_host[id(row.state)][row.row, :, own]
    return joined


def bytes_per_token(inputs: Iterable[TensorSpec], prefix: str) -> int:
    """Returns the bytes that one token takes in the tensors of this prefix."""
    specs = (spec for spec in inputs if spec.name.startswith(prefix))
    return sum(int(spec.shape[1]) * int(spec.shape[3]) * np.dtype(spec.dtype).itemsize for spec in specs)
