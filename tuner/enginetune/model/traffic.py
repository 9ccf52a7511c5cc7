"""Settles the sizes of the calls that a model is tuned for, and makes an example of each."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.signature import Ragged, Signature
from enginetune.api.spec import Traffic
from enginetune.model.inputs.axes import with_sums
from enginetune.model.prepared import Example, Purpose, ShapePoint
from enginetune.model.reference.call_setup import CallSetup
from enginetune.model.reference.examples import example_at
from enginetune.model.reference.session import Reference

# The samples at these quantiles of size stand for all, with these shares. The last decides the p99.
_CLASSES = {0.175: 0.35, 0.5: 0.3, 0.8: 0.33, 0.99: 0.02}
_QUANTILES = 128


def settle_traffic(given: Sequence[Traffic] | None, setup: CallSetup, signature: Signature) -> list[Traffic]:
    """Returns the calls to tune for. The list is empty if nothing tells of other sizes than the usual one."""
    calls = [_checked(number, call, setup, signature) for number, call in enumerate(given or ())] or _sampled(setup)
    shares: dict[tuple[int | None, tuple[tuple[str, int], ...]], float] = defaultdict(float)
    for call in calls:
        shares[call.rows, tuple(call.dims.items())] += call.share / sum(each.share for each in calls)
    return [Traffic(rows=rows, dims=dict(dims), share=share) for (rows, dims), share in shares.items()]


def traffic_examples(
    reference: Reference, setup: CallSetup, traffic: Sequence[Traffic], purpose: Purpose
) -> list[Example]:
    """Computes an example for each entry of the traffic. It has one row if rows are independent."""
    usual = setup.sizes(ShapePoint.OPT)
    return [example_at(reference, setup.feed, purpose, usual | call.dims) for call in traffic]


def sampled_lengths(setup: CallSetup, ragged: Ragged) -> list[int]:
    """Returns evenly spaced quantiles of the samples' lengths, if the samples differ in those and in no other size."""
    sizes = _sample_sizes(setup)
    if {axis for axis in setup.dims if len({each[axis] for each in sizes}) > 1} != {ragged.axis}:
        return []
    return [sizes[(2 * step + 1) * len(sizes) // (2 * _QUANTILES)][ragged.axis] for step in range(_QUANTILES)]


def _sample_sizes(setup: CallSetup) -> list[dict[str, int]]:
    """Returns the sizes of the samples that are within the ranges, the smallest first."""
    usual = setup.sizes(ShapePoint.OPT)
    served = (setup.feed.sizes_of(sample, usual) for sample in setup.feed.samples if setup.serves(sample))
    return sorted((_with_sums(each, setup) for each in served), key=lambda each: math.prod(each.values()))


def _sampled(setup: CallSetup) -> list[Traffic]:
    sizes = _sample_sizes(setup)
    if all(each == _with_sums(setup.sizes(ShapePoint.OPT), setup) for each in sizes):
        return []
    return [Traffic(dims=sizes[int(quantile * len(sizes))], share=share) for quantile, share in _CLASSES.items()]


def _checked(number: int, call: Traffic, setup: CallSetup, signature: Signature) -> Traffic:
    field, rows, dims = partial(spec_field, "inputs.traffic", number), call.rows, dict(call.dims)
    if signature.batch_dim in dims:
        raise InvalidSpecError(field("dims", signature.batch_dim) + ": that axis is the batch. Give it as rows.")
    if rows and not signature.batch_dim:
        if setup.feed.batch in setup.dims:  # Calls are run as they come, so their rows are a size like any other.
            dims[str(setup.feed.batch)] = rows
        elif rows != signature.fixed_batch:
            raise InvalidSpecError(
                field("rows") + f": the model takes {signature.fixed_batch} in each call. Leave it out."
            )
        rows = None
    sizes = _with_sums(setup.sizes(ShapePoint.OPT) | dims, setup)
    for name, size in sizes.items():
        if not (served := setup.dims[name]).min <= size <= served.max:
            raise InvalidSpecError(
                field() + f": {name} is {size}, but the engine is to serve {served.min} to {served.max}. "
                "Change that entry, or widen " + spec_field("inputs.dims", name) + "."
            )
    return Traffic(rows=rows, dims=sizes, share=call.share)


def _with_sums(sizes: Mapping[str, int], setup: CallSetup) -> dict[str, int]:
    """Returns the sizes of the setup's dims. An axis that is named as a sum of others gets that sum."""
    return with_sums({name: sizes[name] for name in setup.dims})
