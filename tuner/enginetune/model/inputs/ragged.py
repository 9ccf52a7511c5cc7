"""Reads and sets the lengths of a call's rows, and says where their tokens lie once they are packed into one row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.api.signature import CallRules, Ragged, Signature, TensorSpec
from enginetune.model.inputs.calls import crop
from enginetune.model.prepared import Array, Arrays

PLACES = "packed/places"
"""The further input of a packed graph that has the row and the column of each token."""
SPANS = "packed/spans"
"""The further input of a packed graph that has the first token and the length of each row."""
TOKENS = "packed tokens"
"""The name of the axis along which tokens are packed."""
MOST_PACKED_ROWS = 1024
MOST_TOKENS = 32768


@dataclass(frozen=True)
class RaggedRows:
    """The rows of a model's calls, on the axis where each has a length of its own."""

    ragged: Ragged
    specs: Sequence[TensorSpec]
    empty: int
    """The mask's value on the padding."""

    @classmethod
    def of(cls, signature: Signature, rules: CallRules) -> "RaggedRows | None":
        return cls(rules.ragged, signature.inputs, rules.empty_values[rules.ragged.mask]) if rules.ragged else None

    def width(self, call: Arrays) -> int:
        """Returns the length to which the call's rows are padded."""
        axis = self.ragged.axis
        return next(int(call[spec.name].shape[spec.shape.index(axis)]) for spec in self.specs if axis in spec.shape)

    def is_full(self, call: Arrays) -> bool:
        """True if no row is padded at either end."""
        mask = call[self.ragged.mask]
        if mask.ndim == 1:
            return bool((mask == self.width(call)).all())
        return bool((mask[:, :: max(mask.shape[1] - 1, 1)] != self.empty).all())

    def lengths(self, call: Arrays) -> Array:
        """Returns the length of each row that is content followed by padding, and 0 for any other."""
        mask = call[self.ragged.mask]
        if mask.ndim == 1:
            return np.where((mask > 0) & (mask <= self.width(call)), mask, 0).astype(np.int64)
        content, padding = mask == 1 - self.empty, mask == self.empty
        lengths: Array = content.argmin(1)
        lengths[content[:, 0] & (lengths == 0)] = mask.shape[1]
        # No row has less content than it starts with, so the sums over all rows can vouch for each.
        if np.count_nonzero(content) == lengths.sum() == mask.size - np.count_nonzero(padding):
            return lengths
        is_plain: Array = (mask == self._mask(lengths, mask.shape[1])).all(1)
        return np.where(is_plain, lengths, 0)

    def with_lengths(self, call: Arrays, lengths: Array) -> Arrays:
        """Returns the call with all that lies beyond these lengths marked as padding."""
        mask = call[self.ragged.mask]
        marked = lengths if mask.ndim == 1 else self._mask(lengths, mask.shape[1])
        return call | {self.ragged.mask: marked.astype(mask.dtype)}

    def trimmed(self, call: Arrays, width: int) -> Arrays:
        return crop(call, self.specs, {self.ragged.axis: width})

    def moved_left(self, call: Arrays) -> Arrays:
        """Returns the call with the padding before each row's content put behind it."""
        mask, result = call[self.ragged.mask], dict(call)
        if mask.ndim == 1 or not (starts := (mask != self.empty).argmax(1)).any():
            return call
        columns = (np.arange(mask.shape[1]) + starts[:, None]) % mask.shape[1]
        for spec in (spec for spec in self.specs if spec.batch_axis is not None):
            for index in (index for index, axis in enumerate(spec.shape) if axis == self.ragged.axis):
                others = [other for other in range(1, len(spec.shape)) if other != index]
                result[spec.name] = np.take_along_axis(result[spec.name], np.expand_dims(columns, others), index)
        return result

    def _mask(self, lengths: Array, width: int) -> Array:
        columns = np.arange(width)
        return columns >= lengths[:, None] if self.empty else columns < lengths[:, None]


def packing_inputs(lengths: Array, rows: int, tokens: int) -> Arrays:
    """Returns the further inputs of a packed graph. Spare rows are empty, and spare tokens repeat the first."""
    starts, owners = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(lengths)), lengths)
    places, spans = np.zeros((tokens, 2), np.int32), np.zeros((rows, 2), np.int32)
    places[: len(owners), 0], places[: len(owners), 1] = owners, np.arange(len(owners)) - starts[owners]
    spans[: len(lengths), 0], spans[: len(lengths), 1] = starts, lengths
    return {PLACES: places, SPANS: spans}
