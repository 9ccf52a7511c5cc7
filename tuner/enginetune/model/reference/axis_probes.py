"""Probes what the names of a model's axes only claim: that two are equal, or that one is a sum."""

from collections.abc import Mapping
from dataclasses import replace

from enginetune.api.spec import DimRange
from enginetune.model.inputs import axes, ties
from enginetune.model.inputs.feed import Feed
from enginetune.model.inputs.meaning import Kind
from enginetune.model.prepared import Purpose, ShapePoint
from enginetune.model.reference.session import Reference, RunError

# These describe another input, even in a model that happens to run when they do not fit it.
_DESCRIBING = (Kind.MASK, Kind.PADDING_MASK, Kind.POSITIONS)


def runs(reference: Reference, feed: Feed, sizes: Mapping[str, int]) -> bool:
    try:
        reference.run_again(feed.call(Purpose.SEARCH, 0, sizes))
    except RunError:
        return False
    return True


def free_axes(reference: Reference, feed: Feed, dims: Mapping[str, DimRange], name: str) -> list[ties.InputAxis] | None:
    """Finds axes of this name that may be both longer and shorter than the others of that name."""
    dim, group = dims[name], ties.axes_named(name, feed.inputs)
    low, high = (dim.opt, dim.max) if 1 < dim.opt < dim.max else (max(dim.min, 2), dim.max)  # 1 would be broadcast.
    is_summed = any(name == other or name in terms for other in dims if (terms := axes.terms_of(other, list(dims))))
    if low >= high or is_summed or name == feed.batch:
        return None
    usual = axes.sizes_at(dims, ShapePoint.OPT, feed.batch)
    for some in ties.subsets(group):
        sides = some, [each for each in group if each not in some]
        if all(any(feed.meanings[key].kind not in _DESCRIBING for key, _ in side) for side in sides):
            apart, own = replace(feed, inputs=ties.set_apart(feed.inputs, some)), ties.name_of(some)
            if all(runs(reference, apart, usual | {name: a, own: b}) for a, b in ((low, high), (high, low))):
                return some
    return None


def true_sum(reference: Reference, feed: Feed, dims: Mapping[str, DimRange], name: str) -> str:
    """Returns the name of a summed axis that holds at every size.

    An exporter that traced one token writes `past + 1` for what is really `past + tokens`.
    """
    terms = axes.terms_of(name, list(dims))
    others = [
        other for other in dims if other not in (name, feed.batch, *terms) and not axes.terms_of(other, list(dims))
    ]
    numbers = [term for term in terms if term.isdecimal()]
    guesses = [[other if term in numbers else term for term in terms] for other in others if len(numbers) == 1]
    for parts in [terms, *guesses] if guesses else []:
        summed = {**dims, name: axes.sum_of(parts, dims)}
        if all(runs(reference, feed, axes.sizes_at(summed, point, feed.batch)) for point in ShapePoint):
            return name if parts is terms else " + ".join(parts)
    return name
