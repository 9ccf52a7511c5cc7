"""The mix of calls on which a candidate is timed."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from enginetune.api.calls import Size
from enginetune.model.inputs.made_up import usual_size
from enginetune.model.prepared import Arrays, Extra, PreparedModel, Purpose, ShapePoint
from enginetune.runtime.rows import join_rows

# Without traffic: the share of calls that fill only a smaller batch, and that of the time at each end of the ranges.
_SMALLER_BATCHES = 0.25
_EACH_END = 0.1


def mix_for(model: PreparedModel, batch_size: int, batch_sizes: Sequence[int]) -> dict[Size, float]:
    """Returns each size to time, with its share of the calls.

    The first is a full batch at the usual sizes. That and the ends of the ranges are there even if their share is 0.
    """
    usual, shares = usual_size(model.info.signature, batch_size), defaultdict[Size, float](float)
    shares[usual] = 0 if model.calls.traffic else 1
    for call in model.calls.traffic:
        shares[Size(rows=call.rows or batch_size, dims=call.dims)] += call.share
    if not model.calls.is_given:
        smaller = sorted(rows for rows in batch_sizes if rows < batch_size)
        for rows in (ends := {*smaller[:1], *smaller[-1:]}):
            shares[usual.replace(rows=rows)] += _SMALLER_BATCHES / (1 - _SMALLER_BATCHES) / len(ends)
    fewest = min(size.rows for size in shares)
    for end in (size_at(model, point, fewest) for point in model.info.points if point is not ShapePoint.OPT):
        longer = math.prod(end.dims.values()) / math.prod(usual.dims.values())
        shares[end] += 0 if model.calls.traffic else _EACH_END / max(longer, 1)
    return {size: share / sum(shares.values()) for size, share in shares.items()}


def size_at(model: PreparedModel, point: ShapePoint, rows: int) -> Size:
    return Size(rows=rows, dims={axis: getattr(dim, point) for axis, dim in model.info.signature.dims.items()})


def inputs_at(model: PreparedModel, purpose: Purpose, size: Size) -> Arrays:
    """Returns the inputs of a call at one size of the mix."""
    points = [point for point in model.info.points if size_at(model, point, size.rows) == size]
    if points:
        examples = model.examples(purpose, points[0])
    else:
        pairs = zip(model.calls.traffic, model.extras(purpose, Extra.TRAFFIC), strict=True)
        examples = [example for call, example in pairs if call.dims == size.dims]
    signature = model.info.signature
    numbers = np.arange(size.rows if signature.batch_dim else 1) % len(examples)
    return join_rows([examples[number].inputs for number in numbers], signature.inputs)
