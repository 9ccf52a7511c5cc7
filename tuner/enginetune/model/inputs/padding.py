"""Pads a call in the ways that real traffic does, by setting its masks and lengths."""

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from enginetune.model.inputs.meaning import Kind, Meaning
from enginetune.model.prepared import Arrays

PADDED_KINDS = (Kind.MASK, Kind.PADDING_MASK, Kind.LENGTHS)


class Padding(Enum):
    """The part of an axis that is padding."""

    NONE = auto()
    RIGHT = auto()
    LEFT = auto()
    ALL_BUT_ONE = auto()
    ALL = auto()


def padded(call: Arrays, meanings: Mapping[str, Meaning], sizes: Mapping[str, int], padding: Padding) -> Arrays:
    """Returns the call with its masks and lengths set for this padding. Only the inputs in `meanings` change."""
    result = dict(call)
    for name, meaning in meanings.items():
        array = call[name]
        if meaning.kind is Kind.LENGTHS:
            result[name] = np.full_like(array, max(_content(sizes[str(meaning.bounds[0])], padding), 1))
        elif meaning.kind in PADDED_KINDS:
            content = np.arange(array.shape[-1]) < _content(array.shape[-1], padding)
            content = content[::-1] if padding is Padding.LEFT else content
            result[name] = np.broadcast_to(content == (meaning.kind is Kind.MASK), array.shape).astype(array.dtype, "C")
        elif meaning.kind is Kind.FLAGS and padding is Padding.ALL:  # It may be a mask under another name.
            result[name] = np.zeros_like(array)
    return result


def _content(size: int, padding: Padding) -> int:
    return {Padding.NONE: size, Padding.ALL_BUT_ONE: 1, Padding.ALL: 0}.get(padding, (size + 1) // 2)
