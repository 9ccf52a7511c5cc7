"""Probes whether a likely batch axis can be trusted: larger batches run, and no row affects another."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.model.inputs.feed import Feed
from enginetune.model.inputs.meaning import Kind
from enginetune.model.inputs.synthetic import PADDED_KINDS, Padding, padded
from enginetune.model.prepared import Array, Arrays, Purpose
from enginetune.model.reference.distance import distance
from enginetune.model.reference.session import Reference, RunError

_PROBE_ROWS = 3
_MOST_PROBE_COST = 8 * 2**30


@dataclass(frozen=True)
class Batchable:
    """The finding that a model's rows are independent."""

    output_axes: dict[str, int]
    largest: int | None
    """The largest batch that is known to run, if a larger one failed."""


@dataclass(frozen=True)
class NotBatchable:
    """The finding that a model's batch axis cannot be trusted, with the reason."""

    reason: str
    only_one_runs: bool = False


def needs_a_full_row(
    reference: Reference, feed: Feed, sizes: Mapping[str, int], tolerance: float, *, may_trim: bool
) -> bool:
    """True if a padded row runs rightly only beside one that fills the axis.

    That is so when a mask is as wide as the longest length. `sizes` has one row on the batch axis, and `may_trim` says
    that values are known to shape the outputs.
    """
    masks = {name: meaning for name, meaning in feed.padding.items() if meaning.kind in PADDED_KINDS}
    if not masks:
        return False
    full, short = (
        padded(feed.call(Purpose.SEARCH, number, sizes), masks, sizes, padding)
        for number, padding in enumerate((Padding.NONE, Padding.RIGHT))
    )
    try:
        first, together = reference.run(full), reference.run(feed.join([full, short]))
    except RunError:
        return False
    axes = {name: axis for name in together if (axis := _batch_axis(together[name], [first[name]] * 2)) is not None}
    if len(axes) < len(together) or _mixed_output(together, [first], axes, tolerance):
        return False
    try:
        second = reference.run(short)
    except RunError:
        return True
    return not may_trim and _mixed_output(together, [first, second], axes, tolerance) is not None


def probe_batch(
    reference: Reference, feed: Feed, sizes: Mapping[str, int], wanted: Sequence[int], tolerance: float
) -> Batchable | NotBatchable:
    """Tests whether larger batches run and their rows are independent.

    `sizes` has one row on the batch axis, and `wanted` are the batch sizes that the job may try.
    """
    rows = [feed.call(Purpose.SEARCH, number, sizes) for number in range(_PROBE_ROWS)]
    try:
        alone = [reference.run(row) for row in rows]
        together = reference.run(feed.join(rows))
    except RunError as error:
        cause = textwrap.shorten(str(error), 100, placeholder=" ...")
        return NotBatchable(f"a batch of {_PROBE_ROWS} does not run ({cause})", only_one_runs=True)

    axes = {}
    for name, output in together.items():
        if (axis := _batch_axis(output, [outputs[name] for outputs in alone])) is None:
            return NotBatchable(f"the output {name} does not have one row for each row of the input")
        axes[name] = axis
    mixed = _mixed_output(together, alone, axes, tolerance)
    if mixed := mixed or _moved_by_outlier(reference, feed, rows, alone, axes, tolerance):
        return NotBatchable(f"a row of the output {mixed} depends on the other rows of its batch")

    def works(count: int) -> bool:
        order = [index % _PROBE_ROWS for index in range(count)]
        try:
            outputs = reference.run(feed.join([rows[index] for index in order]))
        except RunError:
            return False
        return not _mixed_output(outputs, [alone[index] for index in order], axes, tolerance)

    # A model can have a limit of its own, such as a state with room for 8 rows.
    counts = sorted(
        {size for size in wanted if _PROBE_ROWS < size <= _MOST_PROBE_COST / reference.bytes_written}, reverse=True
    )
    largest = next(filter(works, counts), _PROBE_ROWS)
    return Batchable(axes, largest if counts and largest < counts[0] else None)


def _batch_axis(together: Array, alone: Sequence[Array]) -> int | None:
    for axis, size in enumerate(together.shape):
        row_shape = (*together.shape[:axis], 1, *together.shape[axis + 1 :])
        if size == len(alone) and all(row.shape == row_shape for row in alone):
            return axis
    return None


def _mixed_output(together: Arrays, alone: Sequence[Arrays], axes: Mapping[str, int], tolerance: float) -> str | None:
    """Finds an output whose first rows differ from those that the rows give alone."""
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
    """Finds an output that changes beside a very different row.

    Similar rows would hide a mean, a maximum or a branch over the whole batch.
    """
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
