"""Probes whether a likely batch axis can be trusted: larger batches run, and no row affects another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.model.feed import Feed
from enginetune.model.meaning import Kind
from enginetune.model.prepared import Array, Arrays, Purpose
from enginetune.model.reference import Reference, RunError

_PROBE_ROWS = 3
_MOST_PROBE_WORK = 16 * 2**30


@dataclass(frozen=True)
class Batchable:
    output_axes: dict[str, int]
    largest: int | None
    """The largest batch that is known to run, if a larger one failed."""


@dataclass(frozen=True)
class NotBatchable:
    reason: str
    mixes_rows: bool = False
    """Larger sizes do run, so the axis may be no batch at all."""


def distance(found: Array, wanted: Array) -> float:
    """The relative L2 error. Infinite unless the shapes, and the values that are not finite, are the same."""
    if found.shape != wanted.shape:
        return np.inf
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted) & np.isfinite(found)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return np.inf
    return float(np.linalg.norm(found[finite] - wanted[finite]) / max(np.linalg.norm(wanted[finite]), 1e-30))


def probe_batch(
    reference: Reference, feed: Feed, sizes: Mapping[str, int], wanted: Sequence[int], tolerance: float
) -> Batchable | NotBatchable:
    """`sizes` has one row on the batch axis, and `wanted` are the batch sizes that the job may try."""
    rows = [feed.call(Purpose.SEARCH, number, sizes) for number in range(_PROBE_ROWS)]
    try:
        alone = [reference.run(row) for row in rows]
        together = reference.run(feed.join(rows))
    except RunError as error:
        return NotBatchable(f"a batch of {_PROBE_ROWS} does not run ({error})")

    axes = {}
    for name, output in together.items():
        if (axis := _batch_axis(output, [outputs[name] for outputs in alone])) is None:
            return NotBatchable(f"the output {name} does not have one row for each row of the input", True)
        axes[name] = axis
    if name := _mixed_output(together, alone, axes, tolerance) or _moved_by_outlier(
        reference, feed, rows, alone, axes, tolerance
    ):
        return NotBatchable(f"a row of the output {name} depends on the other rows of its batch", True)

    # A model can have a limit of its own, such as a state with room for 8 rows.
    for count in sorted(
        (size for size in wanted if _PROBE_ROWS < size <= _MOST_PROBE_WORK / reference.work), reverse=True
    ):
        try:
            outputs = reference.run(feed.join([rows[index % _PROBE_ROWS] for index in range(count)]))
        except RunError:
            continue
        if not _mixed_output(outputs, [alone[index % _PROBE_ROWS] for index in range(count)], axes, tolerance):
            failed = any(count < size <= _MOST_PROBE_WORK / reference.work for size in wanted)
            return Batchable(axes, count if failed else None)
    failed = any(_PROBE_ROWS < size <= _MOST_PROBE_WORK / reference.work for size in wanted)
    return Batchable(axes, _PROBE_ROWS if failed else None)


def _batch_axis(together: Array, alone: Sequence[Array]) -> int | None:
    for axis, size in enumerate(together.shape):
        row_shape = (*together.shape[:axis], 1, *together.shape[axis + 1 :])
        if size == len(alone) and all(row.shape == row_shape for row in alone):
            return axis
    return None


def _mixed_output(together: Arrays, alone: Sequence[Arrays], axes: Mapping[str, int], tolerance: float) -> str | None:
    """An output whose first rows differ from those that the rows give alone."""
    for name, axis in axes.items():
        output = together[name]
        if output.ndim <= axis or output.shape[axis] < len(alone):
            return name
        if any(distance(output.take([row], axis), outputs[name]) > tolerance for row, outputs in enumerate(alone)):
            return name
    return None


def _moved_by_outlier(
    reference: Reference,
    feed: Feed,
    rows: Sequence[Arrays],
    alone: Sequence[Arrays],
    axes: Mapping[str, int],
    tolerance: float,
) -> str | None:
    """Similar rows hide a mean, a maximum or a branch over the whole batch. A very different row shows it."""
    names = [
        spec.name
        for spec in feed.inputs
        if feed.batch in spec.shape and spec.dtype.startswith("float") and feed.meanings[spec.name].kind is Kind.NUMBERS
    ]
    for sign in (1, -1) if names else ():
        with np.errstate(all="ignore"):
            outlier = {name: rows[1][name] + sign * 16 * (1 + np.abs(rows[1][name]).max()) for name in names}
        try:
            together = reference.run(feed.join([rows[0], rows[1] | outlier]))
        except RunError:
            continue
        if name := _mixed_output(together, alone[:1], axes, tolerance):
            return name
    return None
