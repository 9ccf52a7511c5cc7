"""Tells how a decoder's sizes follow from those of a call, by working all of them out for three calls.

Symbolic sizes would not do, since a graph that slices by a cache's length hides which of its axes are equal.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import onnx_ir as ir

from enginetune.graph.ir.shapes import Shapes
from enginetune.model.prepared import ExampleKind, PreparedModel, Purpose

_MOST_SIZES = 8
# Small, so that every element of a cache can be followed, and unlike, so that no two axes pass for each other.
_ROWS, _TOKENS, _PAST, _OTHERS = 2, 3, 5, 11


@dataclass(frozen=True)
class Axes:
    """The meaning of a decoder's named axes."""

    rows: str | None
    tokens: str | int
    """The axis of the new tokens, or their fixed number."""
    past: str
    sums: Mapping[str, tuple[str | int, ...]]
    """The axes that always equal a sum of those two, such as a mask's."""
    appended: Mapping[str, int]
    """The inputs of the state that grow, each with the place of its axis of tokens."""
    ranges: Mapping[str, tuple[int, int]]

    @classmethod
    def of(cls, model: PreparedModel) -> Self | None:
        """Reads them from the examples. Returns None unless the caches have one length, and all grow alike."""
        signature, state = model.info.signature, model.calls.rules.state
        examples = [each for point in model.info.points for each in model.examples(Purpose.SEARCH, point)[:1]]
        examples += model.examples_of(Purpose.SEARCH, ExampleKind.TRAFFIC)
        seen, appended, growths = dict[str, list[int]](), dict[str, int](), set[tuple[str | int, tuple[int, ...]]]()
        for spec in signature.inputs:
            for axis, name in enumerate(spec.shape):
                sizes = [each.inputs[spec.name].shape[axis] for each in examples]
                seen |= {name: sizes} if isinstance(name, str) and name != signature.batch_dim else {}
                after = [each.outputs[state[spec.name]].shape[axis] for each in examples if spec.name in state]
                if after and all(new > old for new, old in zip(after, sizes, strict=True)):
                    appended[spec.name] = axis
                    growths.add((name, tuple(new - old for new, old in zip(after, sizes, strict=True))))
        if len(growths) != 1:
            return None
        [(past, growth)] = growths
        ranges = {name: (dim.min, dim.max) for name, dim in signature.dims.items()}
        named = [name for name, sizes in seen.items() if tuple(sizes) == growth and not signature.dims[name].is_fixed]
        if isinstance(past, int) or signature.dims[past].is_fixed or not (named or len(set(growth)) == 1):
            return None
        tokens, totals = named[0] if named else growth[0], list(map(sum, zip(seen[past], growth, strict=True)))
        sums: dict[str, tuple[str | int, ...]] = dict.fromkeys(named[1:], (tokens,))
        sums |= {name: (past, tokens) for name, sizes in seen.items() if sizes == totals}
        return cls(signature.batch_dim, tokens, past, sums, appended, ranges)

    def small_call(self) -> dict[str, int]:
        sizes = {name: _OTHERS + 2 * number for number, name in enumerate(self.ranges)} | {self.past: _PAST}
        if isinstance(self.tokens, str):
            sizes[self.tokens] = min(_TOKENS, self.ranges[self.tokens][1] - 1)
        return self._completed(sizes, _ROWS)

    def long_call(self, lengths: Collection[str]) -> dict[str, int]:
        """Returns the small call with these axes at their longest."""
        sizes = self.small_call() | {name: self.ranges[name][1] for name in lengths}
        room = [self.ranges[name][1] - _size(sizes, self.tokens) for name, s in self.sums.items() if self.past in s]
        return self._completed(sizes | {self.past: min([sizes[self.past], *room])}, _ROWS)

    def other_call(self) -> dict[str, int]:
        """Returns a call that differs from the small one in every axis."""
        small = self.small_call()
        sizes = {name: 2 * size + 1 for name, size in small.items()}
        return self._completed(sizes | {self.past: (small[self.past] + self.ranges[self.past][1]) // 2}, _ROWS + 1)

    def _completed(self, sizes: Mapping[str, int], rows: int) -> dict[str, int]:
        sizes = {name: min(max(sizes[name], low, 1), high) for name, (low, high) in self.ranges.items()}
        sums = {name: sum(_size(sizes, term) for term in terms) for name, terms in self.sums.items()}
        return {**sizes, **sums, **({self.rows: rows} if self.rows else {})}


class Term(NamedTuple):
    """A size: a factor times a product of sums of named axes and numbers."""

    factor: int
    parts: tuple[tuple[str | int, ...], ...] = ()

    @property
    def names(self) -> set[str]:
        return {each for part in self.parts for each in part if isinstance(each, str)}


class Samples:
    """The shapes of a graph in three calls, of which the first two differ only in the lengths of caches."""

    def __init__(self, graph: ir.Model, axes: Axes, lengths: Collection[str], small: Shapes) -> None:
        self.calls = [axes.small_call(), axes.long_call(lengths), axes.other_call()]
        self.shapes = [small, *(Shapes(graph, sizes=call) for call in self.calls[1:])]
        rows = [(axes.rows,)] if axes.rows else []
        own = [(name,) for name in axes.ranges if name not in axes.sums]
        single = [*rows, *own, (axes.past, axes.tokens)]
        self._forms = [(), *((part,) for part in single), *((row, part) for row in rows for part in own)]

    def has_length(self, value: ir.Value) -> bool:
        """Returns whether a tensor's shape depends on the length of a cache."""
        first, second = ([n if isinstance(n, int) else -1 for n in each.of(value) or ()] for each in self.shapes[:2])
        return first != second

    def axes_of(self, value: ir.Value) -> list[Term] | None:
        return self._fitted([each.of(value) for each in self.shapes])

    def sizes_in(self, value: ir.Value) -> list[Term] | None:
        """Returns the content of a tensor that holds a few sizes."""
        contents = [each.computed(value) for each in self.shapes]
        if value.dtype != ir.DataType.INT64 or any(c is None or c.ndim > 1 or c.size > _MOST_SIZES for c in contents):
            return None
        return self._fitted([content.ravel().tolist() for content in contents if content is not None]) or None

    def _fitted(self, lists: Sequence[Sequence[object] | None]) -> list[Term] | None:
        known = [[n for n in each if isinstance(n, int)] for each in lists if each is not None]
        if len(known) < len(lists) or len({len(each or ()) for each in (*known, *lists)}) > 1:
            return None
        terms = [self._term(numbers) for numbers in zip(*known, strict=True)]
        return None if None in terms else [term for term in terms if term]

    def _term(self, numbers: tuple[int, ...]) -> Term | None:
        for form in self._forms:
            units = [math.prod(sum(_size(call, each) for each in part) for part in form) for call in self.calls]
            if tuple(numbers[0] // units[0] * unit for unit in units) == numbers:
                return Term(numbers[0] // units[0], form)
        return None


def _size(sizes: Mapping[str, int], axis: str | int) -> int:
    return sizes[axis] if isinstance(axis, str) else axis
