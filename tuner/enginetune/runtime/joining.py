"""Runs the calls of several callers as one."""

import functools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from enginetune.api.signature import Size, TensorSpec
from enginetune.model.inputs.calls import crop
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.dispatch import Shapes, shapes_of, size_of
from enginetune.runtime.engine import Engine
from enginetune.runtime.inspector import Inspector
from enginetune.runtime.regroup import RUN_COST
from enginetune.runtime.rows import take_rows

_MOST_SHAPES = 4096


class Joiner:
    """Says which checked calls may share a run of an engine, and runs them together.

    Calls with equal keys may share a run, which is full once their costs add up to `capacity`. The unit is a token for
    an engine that packs them, and else a row.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._signature, self._rules = engine, engine.signature, engine.rules
        self._settings = [spec.name for spec in engine.signature.inputs if spec.batch_axis is None]
        self._size = functools.lru_cache(_MOST_SHAPES)(functools.partial(size_of, engine.signature))
        self._keys = functools.lru_cache(_MOST_SHAPES)(self._keys_for)
        self._shaper = shaper = Inspector(engine).shaper
        self._packed_axis = engine.rules.ragged.axis if engine.rules.ragged and shaper.packer else None
        self.capacity = shaper.packer.budget if shaper.packer else engine.batch_size

    def key(self, call: Arrays) -> Hashable | None:
        """Returns what the calls of a run must agree on, or None for a call that has to run alone."""
        exact, padded = self._keys(shapes_of(call))
        key = padded if exact != padded and self._starts_with_content(call) else exact
        return (key, *(call[name].tobytes() for name in self._settings)) if self._settings and key is not None else key

    def cost(self, call: Arrays) -> int:
        """Returns the part of a run that a call takes, in the unit of `capacity`."""
        size = self._size(shapes_of(call))
        return size.rows * size.dims[self._packed_axis] if self._packed_axis else size.rows

    def run(self, calls: Sequence[Arrays], outputs: Sequence[str] | None = None) -> list[Arrays]:
        """Runs calls that have one key, and gives each the answer that it would get alone."""
        if len(calls) == 1:
            return [self._engine.run(calls[0], outputs)]
        sizes, answers = [self._size(shapes_of(call)) for call in calls], dict[int, Arrays]()
        specs = [spec for spec in self._signature.outputs if outputs is None or spec.name in outputs]
        is_plain = all(spec.batch_axis == 0 and self._rules.padding.keys().isdisjoint(spec.shape) for spec in specs)
        for group in self._groups(sizes):
            joined = {
                spec.name: self._joined(spec, [calls[n][spec.name] for n in group]) for spec in self._signature.inputs
            }
            answer, start = self._engine.run(joined, outputs), 0
            for number in group:
                rows = slice(start, start := start + sizes[number].rows)
                if is_plain:
                    answers[number] = {name: array[rows] for name, array in answer.items()}
                else:
                    own = {axis: sizes[number].dims[axis] for axis in self._rules.padding}
                    answers[number] = crop(take_rows(answer, specs, rows), specs, own)
        return [answers[number] for number in range(len(calls))]

    def _keys_for(self, shapes: Shapes) -> tuple[Hashable | None, Hashable | None]:
        """Returns the key of a call that may not be padded, and that of one that may."""
        signature, size, served = self._signature, self._size(shapes), self._engine.domain.sizes
        pairs = zip(signature.inputs, shapes, strict=True)
        is_even = all(shape[spec.batch_axis] == size.rows for spec, shape in pairs if spec.batch_axis is not None)
        # Where values decide an output's shape, a neighbour could change it.
        if signature.batch_dim is None or signature.data_dependent_shapes or not is_even:
            return None, None
        free = {axis for axis in self._rules.padding if served[axis].is_tuned(size.dims[axis])}
        return tuple(size.dims.values()), tuple(None if axis in free else own for axis, own in size.dims.items())

    def _starts_with_content(self, call: Arrays) -> bool:
        """As `starts_with_content`, but with no arithmetic on arrays, since a server asks for every request."""
        for name, empty in self._rules.empty_values.items():
            if empty in (call[name][..., 0] if call[name].ndim > 1 else call[name]).ravel().tolist():
                return False
        return True

    def _groups(self, sizes: Sequence[Size]) -> Iterator[Sequence[int]]:
        """Yields the calls of each run. Where the engine cannot drop padding itself, they are of like length."""
        axes = list(self._rules.padding)
        if not axes or self._shaper.drops_padding:
            yield range(len(sizes))
            return
        lengths = [size.dims[axes[0]] for size in sizes]
        group, padding = list[int](), 0
        for number in sorted(range(len(sizes)), key=lengths.__getitem__, reverse=True):
            padding += sizes[number].rows * (lengths[group[0]] - lengths[number]) if group else 0
            if padding > RUN_COST[self._engine.device]:
                yield group
                group, padding = [], 0
            group.append(number)
        yield group

    def _joined(self, spec: TensorSpec, arrays: Sequence[Array]) -> Array:
        axis = spec.batch_axis
        fills = [values[spec.name] for values in self._rules.padding.values() if spec.name in values]
        if axis is None or not fills:
            return arrays[0] if axis is None else np.concatenate(arrays, axis)
        arrays = [array.swapaxes(0, axis) for array in arrays] if axis else arrays
        counts, *others = zip(*(array.shape for array in arrays), strict=True)
        result, start = np.full((sum(counts), *map(max, others)), fills[0], arrays[0].dtype), 0
        for array in arrays:
            result[slice(start, start := start + len(array)), *map(slice, array.shape[1:])] = array
        return result.swapaxes(0, axis)
