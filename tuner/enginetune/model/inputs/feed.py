"""Supplies the inputs of calls, at any shape: from the job's values, else its samples, else made up."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.api.signature import TensorSpec
from enginetune.api.spec import InputValue
from enginetune.model.inputs.axes import shape_at
from enginetune.model.inputs.meaning import Kind, Meaning
from enginetune.model.inputs.synthetic import PADDED_KINDS, Padding, fixed_value, padded, synthesize
from enginetune.model.prepared import Array, Arrays, Purpose

MOST_EXAMPLES = 64
"""The most examples for one purpose and shape."""
_ENOUGH_TO_SPARE_FOR_CALIBRATION = 12


@dataclass(frozen=True)
class Feed:
    """The source of a model's inputs. The same arguments always give the same call."""

    inputs: Sequence[TensorSpec]
    batch: str | None
    meanings: Mapping[str, Meaning]
    values: Mapping[str, InputValue]
    samples: Sequence[Arrays]
    seed: int
    positive: bool = False
    """True if made-up floats stay in (0, 1), for a model that takes logarithms or roots of them."""
    shares: bool = True
    """True if an input without the batch axis is the same in all calls, so that their rows can be joined."""
    first_is_full: bool = False
    """True if the first row of a call has no padding, for a model that needs one such row."""

    @property
    def padding(self) -> dict[str, Meaning]:
        """The inputs that say where a row is padded, or might."""
        kinds = (*PADDED_KINDS, Kind.FLAGS)
        return {name: each for name, each in self.meanings.items() if each.kind in kinds and name not in self.values}

    def pool(self, purpose: Purpose) -> list[Arrays]:
        """Returns the samples that are set aside for a purpose."""
        count = len(self.samples)
        parts = 3 if count >= _ENOUGH_TO_SPARE_FOR_CALIBRATION else min(count, 2) or 1
        order = np.random.default_rng(self.seed).permutation(count)
        return [self.samples[index] for index in order[list(Purpose).index(purpose) % parts :: parts]]

    def scored(self, purpose: Purpose) -> list[Arrays]:
        """Returns the samples on which a task is scored.

        The final check also gets those that calibration leaves over.
        """
        spare = self.pool(Purpose.CALIBRATION)[MOST_EXAMPLES:] if purpose is Purpose.HOLDOUT else []
        return self.pool(purpose) + spare

    def sizes_of(self, sample: Arrays, usual: Mapping[str, int]) -> dict[str, int]:
        """Returns a sample's own sizes, and the usual ones for the axes that it lacks."""
        given = (zip(spec.shape, sample[spec.name].shape, strict=True) for spec in self.inputs if spec.name in sample)
        return {
            **usual,
            **{name: size for axes in given for name, size in axes if isinstance(name, str) and name != self.batch},
        }

    def completed(self, sample: Arrays, purpose: Purpose, number: int, sizes: Mapping[str, int]) -> Arrays:
        """Adds the inputs that a sample lacks. Rows that are joined take a shared input from the first."""
        row = {}
        for spec in self.inputs:
            if spec.name in self.values:
                row[spec.name] = fixed_value(spec, self.values[spec.name], sizes)
            elif spec.name in sample:
                row[spec.name] = np.array(sample[spec.name], order="C")
            else:
                row[spec.name] = self._made_up(spec, purpose, 0 if self.shares else number, sizes)
        return row

    def call(self, purpose: Purpose, number: int, sizes: Mapping[str, int]) -> Arrays:
        if not self.batch:
            return self._row(purpose, number, sizes)
        count = sizes[self.batch]
        rows = [self._row(purpose, number * count + i, {**sizes, self.batch: 1}) for i in range(count)]
        if self.first_is_full:
            rows[0] = padded(rows[0], self.padding, sizes, Padding.NONE)
        return self.join(rows)

    def join(self, rows: Sequence[Arrays]) -> Arrays:
        return {
            spec.name: np.concatenate([row[spec.name] for row in rows], spec.shape.index(self.batch))
            if self.batch and self.batch in spec.shape
            else rows[0][spec.name]
            for spec in self.inputs
        }

    def _row(self, purpose: Purpose, number: int, sizes: Mapping[str, int]) -> Arrays:
        pool = self.pool(purpose)
        row = {}
        for spec in self.inputs:
            own = 0 if self.batch and self.shares and self.batch not in spec.shape else number
            if spec.name in self.values:
                row[spec.name] = fixed_value(spec, self.values[spec.name], sizes)
            elif pool and spec.name in (sample := pool[own % len(pool)]) and sample[spec.name].size:
                # With a single sample, the final check would otherwise see just what the search saw.
                turn = own // len(pool) + 7 * (purpose is Purpose.HOLDOUT and len(self.samples) == 1)
                row[spec.name] = self._fitted(spec, sample[spec.name], sizes, turn)
            else:
                row[spec.name] = self._made_up(spec, purpose, own, sizes)
        return row

    def _made_up(self, spec: TensorSpec, purpose: Purpose, number: int, sizes: Mapping[str, int]) -> Array:
        key = [self.seed, list(Purpose).index(purpose), number]
        # All masks of a call agree, and every other call has no padding.
        fill = np.random.default_rng(key).uniform(0.3, 1) if number % 2 else 1
        rng = np.random.default_rng([*key, zlib.crc32(spec.name.encode())])
        return synthesize(spec, self.meanings[spec.name], sizes, rng, fill=fill, positive=self.positive)

    def _fitted(self, spec: TensorSpec, array: Array, sizes: Mapping[str, int], turn: int) -> Array:
        """Crops or repeats an array to the shape. Each further turn through the samples also shifts it along."""
        meaning = self.meanings[spec.name]
        for axis, size in enumerate(shape_at(spec, sizes)):
            if array.shape[axis] != size:
                array = array.take(range(size), axis, mode="wrap")
        if meaning.kind in (Kind.LENGTHS, Kind.INDICES):
            # What refers to a place on an axis has to stay on it when that axis is cropped.
            for name in (bound for bound in meaning.bounds if isinstance(bound, str) and bound != self.batch):
                array = np.minimum(array, sizes[name] - (meaning.kind is Kind.INDICES))
        if turn and array.ndim and meaning.kind in (Kind.NUMBERS, Kind.INDICES):
            array = np.roll(array, turn, -1)
        return np.array(array, spec.dtype, order="C")
