"""Runs the original at sizes all over the ranges, and keeps the shape and a sample of the values of each output.

Runtimes differ where a size leaves a remainder: in a last window, in a rounded scale, in the end of a tile.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from enginetune.api.domain import Domain
from enginetune.api.spec import DimRange
from enginetune.model.inputs.axes import terms_of, with_sums
from enginetune.model.inputs.calls import resized
from enginetune.model.inputs.meaning import Kind
from enginetune.model.prepared import Array, Example, Outline, ShapePoint, Sweep, SweptSize
from enginetune.model.reference.call_setup import CallSetup
from enginetune.model.reference.distance import norm
from enginetune.model.reference.examples import cost_at
from enginetune.model.reference.session import Reference, RunError

_MOST_SIZES, _MOST_OUTPUTS = 160, 2048
# The bytes that the nodes may write at all sizes together, and at one.
_COST, _COST_OF_ONE = 12 * 2**30, 2 * 2**30
_KEPT_VALUES = 4096
_SPECIAL = (2, 10, 8, 3, 32, 7, 4, 5, 16, 64, 128, 256)


def sampled(output: Array) -> Array:
    """Returns a small output's values, or those of a large one at places that depend only on its size."""
    return output.ravel() if output.size <= _KEPT_VALUES else output.take(_places(output.size))


@functools.lru_cache(256)
def _places(size: int) -> Array:
    return np.sort(np.random.default_rng(size).integers(0, size, _KEPT_VALUES))


def sweep_sizes(
    reference: Reference, setup: CallSetup, source: Example, served: Domain, multiples: Mapping[str, int]
) -> tuple[Sweep, list[Example]]:
    """Returns the sizes, the most telling first, and the original's answer at each. Calls are cut from `source`."""
    feed, spent = setup.feed, 0.0
    pointers = {
        name: (axis, int(meaning.kind is Kind.INDICES))
        for name, meaning in feed.meanings.items()
        for axis in meaning.bounds
        if meaning.kind in (Kind.LENGTHS, Kind.INDICES) and isinstance(axis, str) and axis in setup.dims
    }
    sizes, examples = list[SweptSize](), list[Example]()

    def add(dims: dict[str, int], *, is_beyond: bool) -> None:
        try:
            outputs = reference.run_again(resized(source.inputs, feed.inputs, dims, pointers))
        except RunError:
            return
        if not any(np.isnan(output).any() for output in outputs.values()):
            outlines = {name: _outline(output) for name, output in outputs.items()}
            sizes.append(SweptSize(dims=dims, outputs=outlines, is_beyond=is_beyond))
            examples.append(Example({}, {name: sampled(output) for name, output in outputs.items()}))

    most = min(_MOST_SIZES, max(_MOST_OUTPUTS // len(source.outputs), 16))
    for dims in itertools.islice(_within(reference, setup, multiples), most):
        if (spent := spent + _cost(reference, setup, dims)) > _COST:
            break
        add(dims, is_beyond=False)
    for dims in _beyond(setup, served):
        add(dims, is_beyond=True)
    return Sweep(sizes=sizes, pointers=pointers), examples


def _outline(output: Array) -> Outline:
    finite = np.isfinite(output)
    size = norm(output if finite.all() else output[finite]) / math.sqrt(finite.sum() or 1)
    return Outline(shape=list(output.shape), size=min(size, 1e300), is_finite=bool(finite.all()))


def _cost(reference: Reference, setup: CallSetup, dims: Mapping[str, int]) -> float:
    return cost_at(reference, setup.feed, {**setup.small, **dims}, setup.first)


def _within(reference: Reference, setup: CallSetup, multiples: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yields sizes in which the axes take turns to lead. The others are drawn, or at their smallest if that is slow."""
    dims, rng = setup.dims, np.random.default_rng(setup.feed.seed)
    ranged = [name for name, dim in dims.items() if not dim.is_fixed and not terms_of(name, list(dims))]
    orders = {name: _in_order(dims[name], multiples.get(name, 1), rng) for name in ranged}
    seen = [{name: getattr(dim, point) for name, dim in dims.items()} for point in ShapePoint]
    for number in range(4 * _MOST_SIZES):
        for name, order in orders.items():
            drawn = {other: own[rng.integers(len(own))] for other, own in orders.items()}
            for others in (drawn, {other: dims[other].min or 1 for other in orders}):
                sizes = with_sums(seen[0] | others | {name: order[number % len(order)]})
                if _cost(reference, setup, sizes) <= _COST_OF_ONE / (4 if others is drawn else 1):
                    if sizes not in seen and all(dims[n].min <= size <= dims[n].max for n, size in sizes.items()):
                        seen.append(sizes)
                        yield sizes
                    break


def _in_order(dim: DimRange, step: int, rng: np.random.Generator) -> list[int]:
    """Lists sizes of one axis: those beside the usual one and the ends, beside multiples, and then seeded draws."""
    low, usual, high = -(-dim.min // step), dim.opt // step, dim.max // step
    found = [usual + 1, low + 1, usual - 1, low + 2, high - 1, low + 3]
    # Small sizes are drawn more often. They cost less, and leave the same remainders.
    draws = np.exp(rng.uniform(math.log(low + 1), math.log(high + 2), 4 * _MOST_SIZES)).astype(int) - 1
    for multiple, draw in zip(_SPECIAL, draws.tolist(), strict=False):
        near = max(round(draw / multiple), -(-low // multiple), 1) * multiple
        found += [near, near + 1, near - 1]
    found += [*draws.tolist(), *range(low, min(high, low + _MOST_SIZES) + 1)]
    return [step * size for size in dict.fromkeys(found) if low <= size <= high]


def _beyond(setup: CallSetup, served: Domain) -> Iterator[dict[str, int]]:
    """Yields lengths between the longest sample and the longest that programs are built for, the shortest first."""
    usual = {name: dim.opt for name, dim in setup.dims.items()}
    for name, dim in setup.dims.items():
        if (longest := served.sizes[name].tuned_max or 0) > dim.max:
            steps = {
                dim.max + 1,
                dim.max + 2,
                *(round(size) | 1 for size in np.geomspace(dim.max, longest, 5)),
                longest,
            }
            yield from (usual | {name: size} for size in sorted(steps) if dim.max < size <= longest)
