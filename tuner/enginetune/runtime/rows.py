"""Cuts and joins batches along each tensor's own batch axis."""

from collections.abc import Callable, Sequence

import numpy as np

from enginetune.api.signature import Signature, TensorSpec
from enginetune.model.prepared import Array, Arrays


def count_rows(arrays: Arrays, specs: Sequence[TensorSpec]) -> int:
    return next(int(arrays[spec.name].shape[spec.batch_axis]) for spec in specs if spec.batch_axis is not None)


def take_rows(arrays: Arrays, specs: Sequence[TensorSpec], rows: slice | Array) -> Arrays:
    """Returns some rows of every batched tensor, and the other tensors whole."""
    return {
        spec.name: arrays[spec.name]
        if spec.batch_axis is None
        else arrays[spec.name][(*[slice(None)] * spec.batch_axis, rows)]
        for spec in specs
    }


def join_rows(parts: Sequence[Arrays], specs: Sequence[TensorSpec]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    return {
        spec.name: parts[0][spec.name]
        if spec.batch_axis is None
        else np.concatenate([part[spec.name] for part in parts], spec.batch_axis)
        for spec in specs
    }


def scatter_rows(parts: Sequence[Arrays], specs: Sequence[TensorSpec], places: Array) -> Arrays:
    """Joins host arrays with a single copy. `places` says where each of their rows goes."""
    joined = {spec.name: parts[0][spec.name] for spec in specs}
    for name, axis in ((spec.name, spec.batch_axis) for spec in specs if spec.batch_axis is not None):
        shape, start = joined[name].shape, 0
        joined[name] = np.empty((*shape[:axis], len(places), *shape[axis + 1 :]), joined[name].dtype)
        for part in (each[name] for each in parts):
            if part.shape[:axis] + part.shape[axis + 1 :] != shape[:axis] + shape[axis + 1 :]:
                raise ValueError(f"the rows of {name!r} come in the shapes {list(shape)} and {list(part.shape)}")
            joined[name].swapaxes(0, axis)[places[start : start + part.shape[axis]]] = part.swapaxes(0, axis)
            start += part.shape[axis]
    return joined


def run_joined(run: Callable[[Arrays], Arrays], signature: Signature, calls: Sequence[Arrays]) -> list[Arrays]:
    """Run several calls as one batch, and give each its own rows of the outputs."""
    if len(calls) == 1:
        return [run(calls[0])]
    given = [spec for spec in signature.inputs if spec.name in calls[0]]
    outputs = run(join_rows(calls, given))
    parts, start = [], 0
    for call in calls:
        stop = start + count_rows(call, given)
        parts.append(take_rows(outputs, signature.outputs, slice(start, stop)))
        start = stop
    return parts
