"""Picks the size at which an engine runs a call."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from enginetune.api.signature import Signature, Size, TensorSpec
from enginetune.model.prepared import Arrays
from enginetune.runtime.lane import Cuts

Shapes = tuple[tuple[int, ...], ...]

SHORTEST = 16
"""The length below which an axis takes no less time on a GPU."""
# Rows are padded by up to twice, or two axes by half each. Beyond that, running without a graph is quicker.
_MOST_WASTE = 2.25


@dataclass(frozen=True)
class Dispatcher:
    """Chooses the size that a call runs at, as a pure function of the call's own size."""

    rows: int | None = None
    """The only number of rows that the build takes, if it has one."""
    variants: Sequence[Size] = ()
    """The sizes that are worth padding to, since each has a CUDA graph or saves a CPU a new plan."""
    paddable: Collection[str] = ()

    def dispatch(self, call: Size) -> Size:
        """Returns the smallest variant that holds the call without much waste, or else the call's own size."""
        exact = call.replace(rows=self.rows) if self.rows else call
        if exact in self._own_sizes:  # A stored decoder may have hundreds of variants, and a new size in each call.
            return exact
        best = min((each for each in self.variants if self.holds(each, exact)), key=_exact_volume, default=exact)
        return best if volume(best) <= _MOST_WASTE * volume(exact) else exact

    @functools.cached_property
    def _own_sizes(self) -> frozenset[Size]:
        return frozenset(self.variants)

    def holds(self, variant: Size, call: Size) -> bool:
        return call.rows <= variant.rows and all(
            size == variant.dims[axis] or (size < variant.dims[axis] and axis in self.paddable)
            for axis, size in call.dims.items()
        )


def shapes_of(inputs: Arrays) -> Shapes:
    return tuple(array.shape for array in inputs.values())


def size_of(signature: Signature, shapes: Shapes) -> Size:
    """Returns the size of a call, from its shapes in the order of the signature's inputs."""
    pairs = (zip(spec.shape, shape, strict=True) for spec, shape in zip(signature.inputs, shapes, strict=True))
    sizes = {axis: size for axes in pairs for axis, size in axes}
    rows = sizes[signature.batch_dim] if signature.batch_dim else signature.fixed_batch
    return Size(rows=rows, dims={axis: sizes[axis] for axis in signature.dims})


def cuts_of(outputs: Sequence[TensorSpec], own: Size, padded: Size) -> Cuts:
    sizes = {axis: size for axis, size in own.dims.items() if size != padded.dims[axis]}
    rows = own.rows if own.rows != padded.rows else None
    cuts = {
        spec.name: tuple(rows if i == spec.batch_axis else sizes.get(str(axis)) for i, axis in enumerate(spec.shape))
        for spec in outputs
    }
    return {name: cut for name, cut in cuts.items() if any(size is not None for size in cut)}


def volume(size: Size) -> int:
    """Returns a rough measure of the time that a call of this size takes."""
    return size.rows * math.prod(max(each, SHORTEST) for each in size.dims.values())


def _exact_volume(size: Size) -> tuple[int, int]:
    return volume(size), sum(size.dims.values())
