"""Computes the examples beyond the three shapes: samples at their own sizes, edge cases, branches and extreme rows."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.model.inputs.flow import Flow
from enginetune.model.inputs.meaning import Kind, Meaning
from enginetune.model.inputs.samples import LABEL
from enginetune.model.inputs.synthetic import Padding, padded
from enginetune.model.prepared import Array, Arrays, Example, ExampleKind, Purpose, ShapePoint, arrays_digest
from enginetune.model.reference.call_setup import CallSetup
from enginetune.model.reference.distance import distance
from enginetune.model.reference.examples import affordable
from enginetune.model.reference.session import Reference, RunError

_MOST_OWN = {Purpose.SEARCH: 16, Purpose.HOLDOUT: 48}
_ROWS_BESIDE_THE_LONGEST = 3
_LARGER = 100
_FLOAT_ROUNDING = 5e-3


@dataclass(frozen=True)
class FurtherExamples:
    """Makes the further examples of a model that has been seen to run."""

    reference: Reference
    setup: CallSetup
    hides_with_infinity: bool
    """True if the graph hides keys behind minus infinity, so that a fully masked row has a defined answer.

    Behind a finite number, that row's values are an accident of rounding, which no other precision repeats.
    """

    def of(self, purpose: Purpose) -> dict[ExampleKind, list[Example]]:
        found: dict[ExampleKind, list[Example]] = defaultdict(list)
        for call, is_exact in self._edges(purpose):
            with suppress(RunError):  # The model need not take them.
                outputs = self.reference.run(call)
                if not any(np.isnan(output).any() for output in outputs.values()):
                    found[ExampleKind.EDGES if is_exact else ExampleKind.FINITE].append(Example(call, outputs))
        usual, feed = self.setup.sizes(ShapePoint.OPT), self.setup.feed
        resized = [s for s in feed.pool(purpose) if feed.first_is_full or feed.sizes_of(s, usual) != usual]
        count = max(2, min(_MOST_OWN[purpose], affordable(self.reference, self.setup.first)))
        found[ExampleKind.OWN_SIZES] = list(itertools.islice(self.as_given(resized, purpose), count))
        found[ExampleKind.NEIGHBOURS] = [Example(row, {}) for row in self._neighbours(purpose)]
        return found

    def as_given(self, samples: Sequence[Arrays], purpose: Purpose) -> Iterator[Example]:
        """Yields the samples within the tuned ranges, with their labels. They are neither cropped nor repeated."""
        feed, usual = self.setup.feed, self.setup.sizes(ShapePoint.OPT)
        for number, (rows, real) in enumerate(self._calls([sample for sample in samples if self.setup.serves(sample)])):
            sizes = feed.sizes_of(rows[0], usual) | ({feed.batch: 1} if feed.batch else {})
            call = feed.join([feed.completed(row, purpose, number, sizes) for row in rows])
            try:
                outputs = self.reference.run(call)
            except RunError as error:
                shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in call.items())
                raise InvalidSamplesError(f"The original model fails on a sample of {shapes}: {error}.") from None
            if not any(np.isnan(output).any() for output in outputs.values()):
                labels = np.concatenate([row[LABEL] for row in rows[:real]]) if LABEL in rows[0] else None
                yield Example(call, outputs, labels)

    def _calls(self, samples: Sequence[Arrays]) -> Iterator[tuple[list[Arrays], int]]:
        """Yields the rows of each call, and how many of them are real samples and not there to fill it."""
        feed, dims = self.setup.feed, self.setup.dims
        if feed.batch not in dims or (dims[feed.batch].max == 1):
            yield from (([sample], 1) for sample in samples)
            return
        dim, spare = dims[feed.batch], int(feed.first_is_full)
        step = max(dim.min, min(dim.max, _ROWS_BESIDE_THE_LONGEST + 1 if spare else dim.opt)) - spare
        every = _by_shape(feed.samples)
        for shape, group in _by_shape(samples).items():
            longest = [max(every[shape], key=self._content)] * spare
            for start in range(0, len(group), step):
                rows = group[start : start + step]
                yield [*rows, *rows[:1] * (step - len(rows)), *longest], len(rows)

    def _content(self, sample: Arrays) -> float:
        signs = {Kind.LENGTHS: 1, Kind.MASK: 1, Kind.PADDING_MASK: -1}
        masks = self.setup.feed.padding.items()
        return sum(signs.get(meaning.kind, 0) * float(sample[key].sum()) for key, meaning in masks if key in sample)

    def _edges(self, purpose: Purpose) -> Iterator[tuple[Arrays, bool]]:
        """Yields each edge case, and whether its values are compared.

        Where there are samples, reduced precisions are not held to a padding that those lack.
        """
        feed, sizes = self.setup.feed, self.setup.sizes(ShapePoint.OPT)
        usual = feed.call(purpose, 0, sizes)
        seen, masks = {arrays_digest(usual)}, feed.padding
        has_lengths = any(meaning.kind is Kind.LENGTHS for meaning in masks.values())
        ways = [(masks, way) for way in (Padding.RIGHT, Padding.ALL_BUT_ONE, *[Padding.LEFT] * (not has_lengths))]
        ways += [({name: meaning}, Padding.ALL) for name, meaning in masks.items() if meaning.kind is not Kind.LENGTHS]
        for chosen, way in ways:
            call = self._padded(usual, chosen, way)
            if arrays_digest(call) not in seen:
                seen.add(arrays_digest(call))
                yield call, self.hides_with_infinity if way is Padding.ALL else not feed.samples
        for name in self.setup.untied:
            for size in {self.setup.dims[name].min, self.setup.dims[name].max} - {sizes[name]}:
                yield feed.call(purpose, 0, sizes | {name: size}), True

    def _padded(self, call: Arrays, meanings: Mapping[str, Meaning], way: Padding) -> Arrays:
        return padded(call, meanings, self.setup.sizes(ShapePoint.OPT), way)

    def _neighbours(self, purpose: Purpose) -> Iterator[Arrays]:
        """Yields rows that are far off or not finite, and that leave the row beside them alone in the original."""
        feed, batching = self.setup.feed, self.setup.batching
        if not batching:
            return
        usual, small = self.setup.sizes(ShapePoint.OPT), self.setup.small
        if not (extreme := self._extreme_rows(purpose, small)):
            return
        row = feed.call(purpose, 0, small)
        alone = self.reference.run(row)
        for neighbour, at_usual_sizes in zip(extreme, self._extreme_rows(purpose, usual), strict=True):
            with suppress(RunError):
                outputs = self.reference.run(feed.join([row, neighbour]))
                own = {name: outputs[name].take([0], axis) for name, axis in batching.output_axes.items()}
                if all(distance(own[name], alone[name]) < _FLOAT_ROUNDING for name in own):
                    yield at_usual_sizes

    def _extreme_rows(self, purpose: Purpose, sizes: Mapping[str, int]) -> list[Arrays]:
        feed = self.setup.feed
        other = feed.call(purpose, 1, sizes)
        batched = {spec.name for spec in feed.inputs if feed.batch in spec.shape}
        floats = [n for n in sorted(batched) if other[n].dtype.kind == "f" and feed.meanings[n].kind is Kind.NUMBERS]
        changes = (_far_larger, lambda array: _with_first(array, np.inf), lambda array: _with_first(array, np.nan))
        extreme = [other | {name: change(other[name]) for name in floats} for change in changes if floats]
        if masks := {name: meaning for name, meaning in feed.padding.items() if name in batched}:
            extreme.append(padded(other, masks, sizes, Padding.ALL))
        return extreme


def _by_shape(samples: Iterable[Arrays]) -> dict[object, list[Arrays]]:
    groups: dict[object, list[Arrays]] = defaultdict(list)
    for sample in samples:
        groups[tuple(array.shape for array in sample.values())].append(sample)
    return groups


def _far_larger(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array * _LARGER


def _with_first(array: Array, value: float) -> Array:
    changed = array.copy()
    changed.flat[:1] = value
    return changed


def other_branches(reference: Reference, setup: CallSetup, flow: Flow, purpose: Purpose) -> Iterator[Example]:
    """Yields the usual call with each flag the other way, since a caller may pass another value than the job's."""
    conditions = {node.input[0] for node in flow.nodes if node.op_type == "If"}
    usual = setup.feed.call(purpose, 0, setup.sizes(ShapePoint.OPT))
    for name, value in usual.items():
        if value.size == 1 and value.dtype.kind == "b" and conditions & flow.reach([name]):
            call = usual | {name: np.asarray(~value)}
            with suppress(RunError):  # That branch may need other sizes.
                outputs = reference.run(call)
                if not any(np.isnan(output).any() for output in outputs.values()):
                    yield Example(call, outputs)
