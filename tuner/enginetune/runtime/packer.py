"""Feeds a packed graph, which computes on the tokens of all rows as on one row, and so spends no time on padding."""

import bisect
from collections.abc import Collection, Sequence

import numpy as np

from enginetune.api.errors import OutsideDomainError
from enginetune.api.signature import CallRules, Signature, Size
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import TOKEN_BUDGET
from enginetune.model.inputs.calls import ones
from enginetune.model.inputs.ragged import MOST_PACKED_ROWS, TOKENS, RaggedRows, packing_inputs
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.dispatch import SHORTEST, cuts_of
from enginetune.runtime.lane import Lane

_USUAL_BUDGET = 8192
# The inputs, and the layers that pool a row, are still padded. A run has up to this many places for each token.
_SPREAD = 8
_WIDTHS = (32, 128, 512, 2048, 8192)


def packed_budget(candidate: Candidate) -> int:
    return int(TOKEN_BUDGET.value_in(candidate.options)) or _USUAL_BUDGET


def packed_variants(axis: str, shortest: int, longest: int, budget: int) -> list[Size]:
    """Returns the sizes that a packed engine keeps ready, the largest first.

    Each number of tokens comes with a few long rows, and with many short ones.
    """
    counts, tokens = [], max(SHORTEST, shortest)
    while tokens < budget:
        counts.append(tokens)
        power = 1 << (tokens.bit_length() - 1)  # A small run's time hardly follows its tokens.
        tokens += max(SHORTEST, power // (8 if tokens >= 1024 else 2))
    sizes = {
        (tokens, width, _most_rows(tokens, width))
        for tokens in (*counts, budget)
        for width in {max(shortest, min(width, longest, tokens)) for width in (*_WIDTHS, longest)}
    }
    # The runs of a large call are full, and their rows are of like length.
    doubling = (width for power in range(longest.bit_length()) if max(shortest, SHORTEST) <= (width := 2**power))
    sizes |= {(budget, width, min(2 * budget // width, MOST_PACKED_ROWS)) for width in doubling}
    return [
        Size(rows=rows, dims={axis: width, TOKENS: tokens})
        for tokens, width, rows in sorted(sizes, reverse=True)
        if width <= tokens
    ]


def _most_rows(tokens: int, width: int) -> int:
    return max(1, min(_SPREAD * tokens // max(width, _WIDTHS[0]), MOST_PACKED_ROWS))


class Packer:
    """Adds to a call the inputs that say where its tokens lie, and pads it to a variant."""

    def __init__(self, signature: Signature, rules: CallRules, budget: int) -> None:
        rows = RaggedRows.of(signature, rules)
        assert rows
        self.budget, self._rows, self._axis = budget, rows, rows.ragged.axis
        self._signature, self._rules = signature, rules
        self._variants = sorted((v.dims[TOKENS], v.dims[self._axis], v.rows) for v in rules.variants or ())
        self._fullest = [(width, rows) for tokens, width, rows in self._variants if tokens == budget]

    def count(self, lengths: Array) -> int:
        """Returns how many rows to run together, from the start of some that are sorted with the longest first."""
        longest = int(lengths[0])
        held = (rows for width, rows in self._fullest if width >= longest)
        fitting = lengths[: max(held, default=_most_rows(self.budget, longest))]
        return max(1, int(np.searchsorted(np.cumsum(fitting), self.budget, "right")))

    def run(
        self, lane: Lane, call: Arrays, names: Collection[str], on_gpu: Collection[str], variant: Size | None = None
    ) -> Arrays:
        inputs, rows, padded_rows = self._packed(call, variant)
        outputs = [spec for spec in self._signature.outputs if spec.name in names]
        return lane.run(inputs, names, on_gpu, cuts_of(outputs, Size(rows=rows), Size(rows=padded_rows)))

    def prepare(self, lanes: Sequence[Lane], settings: Arrays) -> None:
        """Captures every variant. A shape that is larger on any axis ends the graphs before it, so it goes twice."""
        for variant in [*(self._rules.variants or ())] * 2:
            call = settings | ones(self._signature, variant.replace(rows=1), self._rules.index_limits)
            call = self._rows.with_lengths(call, np.array([variant.dims[self._axis]]))
            for lane in lanes:
                lane.prepare(self._packed(call, variant)[0])

    def _packed(self, call: Arrays, variant: Size | None) -> tuple[Arrays, int, int]:
        lengths = self._rows.lengths(call)
        if not lengths.all():
            raise OutsideDomainError("A packed engine takes only rows of content that is followed by padding.")
        size = int(lengths.sum()), self._rows.width(call), len(lengths)
        tokens, width, rows = (
            (variant.dims[TOKENS], variant.dims[self._axis], variant.rows) if variant else self._variant(*size)
        )
        padding, inputs = self._rules.padding[self._axis], {}
        for spec in self._signature.inputs:
            array = call[spec.name]
            axes = enumerate(zip(spec.shape, array.shape, strict=True))
            shape = [rows if i == spec.batch_axis else width if axis == self._axis else own for i, (axis, own) in axes]
            inputs[spec.name] = np.full(shape, padding.get(spec.name, 0), array.dtype)
            inputs[spec.name][tuple(map(slice, array.shape))] = array
        return inputs | packing_inputs(lengths, rows, tokens), len(lengths), rows

    def _variant(self, tokens: int, width: int, rows: int) -> tuple[int, int, int]:
        larger = self._variants[bisect.bisect_left(self._variants, (tokens,)) :]
        return next((each for each in larger if each[1] >= width and each[2] >= rows), (tokens, width, rows))
