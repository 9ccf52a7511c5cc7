"""Matches a user's samples to the model's inputs."""

import math
import mmap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange
from enginetune.api.validation import suggestion
from enginetune.model.inputs.axes import describe
from enginetune.model.inputs.meaning import is_setting
from enginetune.model.inputs.synthetic import convert
from enginetune.model.prepared import Array, Arrays, arrays_digest

MOST_SAMPLES = 2048
_SMALL_BYTES = 2**16
LABEL = "\0label"
"""The key, beside a sample's inputs, of an array with a label for each of its rows."""


@dataclass(frozen=True)
class SampleMatcher:
    """Assigns the arrays of a user's samples to a model's inputs, and cuts them into rows."""

    inputs: Sequence[TensorSpec]
    batch: str | None
    dims: Mapping[str, DimRange]
    fixed: Collection[str]
    """The inputs whose values the job gives. Those values win over the samples."""

    def rows(self, found: Arrays | list[Arrays]) -> list[Arrays]:
        """Returns the distinct samples. Each array has its input's type and rank, and one row on the batch axis."""
        if isinstance(found, list):
            calls = [self._whole(self._named(call)) | _labels_of(call) for call in found]
        else:
            calls = self._unstack(self._named(found), found.get(LABEL))
        share = min(MOST_SAMPLES / sum(self._count(self._checked(call)) for call in calls), 1)
        distinct = {}
        for call in calls:
            for row in map(self._converted, self._split(call, share)):
                # Reading a small row from a mapped file would bring in far more than itself each time.
                own = {name: array.copy() if array.nbytes < _SMALL_BYTES else array for name, array in row.items()}
                distinct[arrays_digest(own)] = own
                _release(call.values())
        return list(distinct.values())

    def _whole(self, call: Arrays) -> Arrays:
        """Adds the axis of rows, which a call of one sample may leave out."""
        whole = dict(call)
        for spec in (spec for spec in self.inputs if spec.name in call and call[spec.name].ndim == len(spec.shape) - 1):
            if self.batch in spec.shape or spec.shape[0] == 1:
                whole[spec.name] = np.expand_dims(
                    call[spec.name], spec.shape.index(self.batch) if self.batch and self.batch in spec.shape else 0
                )
        return whole

    def _error(self, problem: str) -> InvalidSamplesError:
        return InvalidSamplesError(
            problem + f"\nThe model expects {', '.join(map(describe, self.inputs[:16]))}. "
            "Give one array for each input, whose first axis counts the samples."
        )

    def _named(self, arrays: Arrays) -> Arrays:
        names = [spec.name for spec in self.inputs]
        needed = [
            spec.name for spec in self.inputs if spec.name not in self.fixed and not is_setting(spec, self.inputs)
        ]
        if list(arrays) == ["arr_0"] and len(needed) == 1:
            return {needed[0]: arrays["arr_0"]}
        # Further arrays, such as labels, do no harm, unless one was meant for an input that has none.
        if missing := [name for name in needed if name not in arrays]:
            have = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in list(arrays.items())[:16])
            strays = [name for name in arrays if name not in names]
            hint = f" For {strays[0]}, {suggestion(strays[0], missing)}" if strays else ""
            raise self._error(f"The samples have no array for {', '.join(missing)}. They hold {have or 'none'}.{hint}")
        used = {name: arrays[name] for name in names if name in arrays and name not in self.fixed}
        if not used:
            raise self._error(
                "The samples have no array for an input that " + spec_field("inputs.values") + " leaves open."
            )
        return used

    def _unstack(self, arrays: Arrays, labels: Array | None) -> list[Arrays]:
        stacks = {spec.name: self._stack(spec, arrays[spec.name]) for spec in self.inputs if spec.name in arrays}
        counts = {name: len(stack) for name, stack in stacks.items()}
        batched = {spec.name for spec in self.inputs if self.batch in spec.shape}
        count = max(counts.values())
        if not count or any(size != count and (size != 1 or name in batched) for name, size in counts.items()):
            listed = ", ".join(f"{name} has {size}" for name, size in counts.items())
            raise self._error(f"The arrays need the same number of samples, and at least one, but {listed}.")
        if labels is not None:
            if not labels.ndim or not (each := len(labels) // count) or len(labels) - each * count >= each:
                raise self._error(f"There are {count} samples, and labels of the shape {list(labels.shape)}.")
            stacks[LABEL] = labels[: each * count].reshape(count, each, *labels.shape[1:])
        chosen = np.linspace(0, count - 1, min(count, MOST_SAMPLES)).round().astype(int)
        return [{name: stack[index % len(stack), ...] for name, stack in stacks.items()} for index in chosen]

    def _stack(self, spec: TensorSpec, array: Array) -> Array:
        """Returns the array with one more axis than the input has. That axis is in front, and counts calls."""
        rank = len(spec.shape)
        if array.ndim == rank + 1:
            return array
        if array.ndim == rank and self.batch in spec.shape:
            return np.expand_dims(array, spec.shape.index(self.batch) + 1)
        if array.ndim == rank > 0:
            first = spec.shape[0]
            size = self.dims[first].opt if isinstance(first, str) and first in self.dims else first
            if isinstance(size, int) and 0 < size <= len(array):
                return array[: len(array) // size * size].reshape(-1, size, *array.shape[1:])
        if array.ndim == rank or (array.ndim == 0 and spec.shape == [1]):
            return array.reshape(1, *(array.shape or spec.shape))
        raise self._error(
            f"The samples for {spec.name} have the shape {list(array.shape)}, with the wrong number of axes."
        )

    def _checked(self, call: Arrays) -> Arrays:
        sizes: dict[str, int] = {}
        for spec in (spec for spec in self.inputs if spec.name in call):
            array = call[spec.name]
            wanted = [
                sizes.setdefault(axis, size) if isinstance(axis, str) else axis
                for axis, size in zip(spec.shape, array.shape, strict=False)
            ]
            if (
                array.ndim != len(spec.shape)
                or list(array.shape) != wanted
                or (self.batch and sizes.get(self.batch) == 0)
            ):
                same_sizes = sorted(array.shape) == sorted(wanted) or array.shape[-1:] == tuple(spec.shape[1:2])
                hint = " Are its axes in another order, such as channels last?" if same_sizes and array.size else ""
                raise self._error(
                    f"A sample for {spec.name} has the shape {list(array.shape)}, which does not fit.{hint}"
                )
        return call

    def _converted(self, row: Arrays) -> Arrays:
        checked = {}
        for spec in (spec for spec in self.inputs if spec.name in row):
            if (converted := convert(array := row[spec.name], spec.dtype)) is None:
                raise self._error(
                    f"The {array.dtype} samples for {spec.name} have values that {spec.dtype} cannot hold."
                )
            checked[spec.name] = converted
        return checked | _labels_of(row)

    def _count(self, call: Arrays) -> int:
        batched = (spec for spec in self.inputs if self.batch and self.batch in spec.shape and spec.name in call)
        return next((call[spec.name].shape[spec.shape.index(self.batch or "")] for spec in batched), 1)

    def _split(self, call: Arrays, share: float) -> Iterable[Arrays]:
        """Returns this share of a call's rows, from all over it."""
        axes = {
            spec.name: spec.shape.index(self.batch) for spec in self.inputs if self.batch and self.batch in spec.shape
        }
        count = self._count(call)
        if LABEL in call and self.batch:
            axes[LABEL], labels = 0, call[LABEL]
            if count == 1 != len(labels):  # One for each token, say, without an axis of rows.
                call = call | {LABEL: labels[None]}
            elif len(labels) != count:
                raise self._error(f"A call has {count} samples, and {len(labels)} labels.")
        if count == 1:
            return [call]
        return (
            {name: array.take([row], axes[name]) if name in axes else array for name, array in call.items()}
            for row in np.sort(np.random.default_rng(count).choice(count, math.ceil(count * share), replace=False))
        )


def _release(arrays: Iterable[object]) -> None:
    """Gives back the memory that reading has taken, for those arrays that are mapped from a file."""
    for owner in arrays:
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)


def _labels_of(call: Arrays) -> Arrays:
    return {LABEL: np.atleast_1d(call[LABEL])} if LABEL in call else {}
