"""Settles the sizes that an engine answers. Samples only tell which are usual, so the largest of them is no limit."""

from collections.abc import Callable, Collection, Mapping

from enginetune.api.domain import Domain, ServedSizes
from enginetune.api.errors import InvalidModelError
from enginetune.model.inputs.axes import terms_of, with_sums
from enginetune.model.inputs.flow import Flow
from enginetune.model.inputs.meaning import Kind
from enginetune.model.loading.longest import longest_size
from enginetune.model.prepared import ShapePoint
from enginetune.model.reference.call_setup import CallSetup, runs
from enginetune.model.reference.examples import cost_at
from enginetune.model.reference.session import Reference
from enginetune.model.reference.tables import position_lookups

# Attention grows with the square of a length, which the estimate of a run's cost does not know.
_LONGEST_PROBED = 2048
_LONGEST_TABLE = 2**17
_MOST_PROBE_COST = 8 * 2**30
_TUNED_WITHOUT_LIMIT = 512


def served_domain(
    reference: Reference,
    setup: CallSetup,
    flow: Flow,
    given: Collection[str],
    stated: int | None,
    exported: Mapping[str, int],
) -> Domain:
    """Returns the sizes to answer, and the most of them that programs are built for.

    `given` are the axes whose range the job has set. `stated` is the longest text that the model's settings allow.
    `exported` has the largest size of an axis for which an export holds, beyond which its file answers wrongly.
    """
    sizes, names = dict(Domain.of(setup.dims).sizes), list(setup.dims)
    sums = {name: terms for name in names if (terms := terms_of(name, names))}
    for name in names:
        if name in given or name in sums or (setup.dims[name].is_fixed and not _may_change(reference, setup, name)):
            continue
        sizes[name] = sizes[name].replace(min=min(sizes[name].min, 1), max=None)
        if name in exported:
            sizes[name] = sizes[name].replace(max=max(exported[name], setup.dims[name].max))
        if name in token_axes(setup):
            limit = min(filter(None, (stated, exported.get(name))), default=None)
            own = _as_long_as_it_takes(reference, setup, flow, name, sizes[name], limit)
            # A program for one length is built to that length, and one with a cache to the lengths that add up.
            sizes[name] = own.replace(tuned_max=setup.dims[name].max) if sums or setup.dims[name].is_fixed else own
    for name, terms in sums.items():
        if name not in given and any(term in sizes and sizes[term].needs_original for term in terms):
            sizes[name] = sizes[name].replace(min=min(sizes[name].min, 1), max=None)
    return Domain(sizes=sizes, own_rows=dict(setup.own_rows))


def token_axes(setup: CallSetup) -> set[str]:
    feed = setup.feed
    last = {spec.shape[-1] for spec in feed.inputs if spec.shape and feed.meanings[spec.name].kind is Kind.INDICES}
    return {name for name in setup.dims if name in last and name != feed.batch}


def _may_change(reference: Reference, setup: CallSetup, name: str) -> bool:
    """False for an axis that the model only calls dynamic, such as an image's side before a fixed table of patches."""
    size = setup.dims[name].opt
    others = (other for other in dict.fromkeys((size // 2, size + 1, 2 * size)) if other)
    return any(runs(reference, setup.feed, with_sums(setup.small | {name: other})) for other in others)


def _as_long_as_it_takes(
    reference: Reference, setup: CallSetup, flow: Flow, name: str, sizes: ServedSizes, stated: int | None
) -> ServedSizes:
    def at(length: int) -> dict[str, int]:
        return with_sums(setup.sizes(ShapePoint.MIN) | {name: length})

    known, ceiling = setup.dims[name].max, _LONGEST_PROBED
    while ceiling > known and cost_at(reference, setup.feed, at(ceiling), setup.first) > _MOST_PROBE_COST:
        ceiling //= 2
    ceiling = max(known, min(ceiling, stated or ceiling))
    longest = longest_size(lambda length: runs(reference, setup.feed, at(length)), known, ceiling)
    if longest < ceiling:
        return sizes.replace(max=longest, tuned_max=longest)
    if not stated or stated > longest:
        stated = min(filter(None, (stated, _end_of_tables(reference, setup, flow, at, longest))), default=None)
    if stated:
        return sizes.replace(max=max(stated, known), tuned_max=longest)
    return sizes.replace(tuned_max=min(longest, max(_TUNED_WITHOUT_LIMIT, 2 * known)))


def _end_of_tables(
    reference: Reference, setup: CallSetup, flow: Flow, at: Callable[[int], dict[str, int]], known: int
) -> int | None:
    """Returns the longest text that the model's tables of positions take, if they end beyond `known`."""
    tokens = [name for name, meaning in setup.feed.meanings.items() if meaning.kind is Kind.INDICES]
    part, size = position_lookups(reference.model, flow, tokens, known - 1)
    if not size:
        return None
    try:
        lookups = reference.of_graph(part)
    except InvalidModelError:
        return None
    if not runs(lookups, setup.feed, at(known)):
        return None
    ceiling = min(size, _LONGEST_TABLE) + 1
    longest = longest_size(lambda length: runs(lookups, setup.feed, at(length)), known, ceiling)
    return longest if longest < ceiling else None
