"""Chooses the sizes that an engine keeps ready. They share its session, its weights and its buffers."""

from collections import defaultdict
from enum import IntEnum, auto

from enginetune.api.signature import CallRules, Size
from enginetune.api.spec import DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.conditions import has_operator
from enginetune.backends.options.shared import CUDA_GRAPH, FIXED_PROGRAMS, PACK_TOKENS, PAD_LENGTHS
from enginetune.backends.registry import BASELINE
from enginetune.model.prepared import ExampleKind, PreparedModel, Purpose, ShapePoint
from enginetune.runtime.dispatch import SHORTEST, shapes_of, size_of, volume
from enginetune.runtime.packer import packed_budget, packed_variants
from enginetune.runtime.shaper import has_fixed_rows, state_grows
from enginetune.tuning.measure.workloads import mix_for, size_at

# Each takes a capture at load, on every lane.
_MOST_STEPS = 96
# On a CPU, padding a longer text takes more time than a new plan does.
_LONGEST_PADDED = 64
# For a program of its own, a size needs this share of the time, and this share of its samples must have it exactly.
_LEAST_TIME, _EXACT = 0.1, 0.8


class Use(IntEnum):
    """The purpose for which an engine is loaded. Each has the variants of the one before it, and more."""

    PROFILE = auto()
    """A profile gets no variants, since their runs would be counted."""
    RACE = auto()
    """A race gets the sizes that are timed."""
    TRIAL = auto()
    """A trial also gets the ends of the ranges, which the accuracy check runs."""
    SERVICE = auto()
    """An engine in service also gets steps between those."""


def rules_for(context: TuningContext, candidate: Candidate, use: Use) -> CallRules:
    model = context.model
    if PAD_LENGTHS.is_set_in(candidate.options):
        return model.calls.rules.replace(variants=_short_lengths(model, candidate))
    if context.device.kind is DeviceKind.CUDA and state_grows(model.info.signature, model.calls.rules):
        return model.calls.rules.replace(variants=[])  # No size comes twice. A fixed cache has graphs of its own.
    if context.device.kind is not DeviceKind.CUDA or not model.calls.takes_ones or use is Use.PROFILE:
        return model.calls.rules
    has_graph, ragged = CUDA_GRAPH.is_set_in(candidate.options), model.calls.rules.ragged
    if ragged and PACK_TOKENS.is_set_in(candidate.options):  # Which variant a call gets depends on all of them.
        others = size_at(model, ShapePoint.OPT, 1).dims
        packed = packed_variants(ragged.axis, *model.ranges[ragged.axis], packed_budget(candidate))
        return model.calls.rules.replace(variants=[v.replace(dims=others | v.dims) for v in packed if has_graph])
    # Without a graph, ONNX Runtime plans its convolutions anew whenever a shape changes, so full batches are quicker.
    if candidate.backend == BASELINE and candidate.options and not has_graph and has_operator(context, "Conv"):
        return model.calls.rules
    batch, is_fixed = candidate.batch_size, has_fixed_rows(candidate)
    mix = mix_for(model, batch, context.batch_sizes)
    timed = [*mix, *(size_at(model, point, batch) for point in ShapePoint if use >= Use.TRIAL)]
    # A call with more rows than a batch ends in a smaller one.
    sizes = {
        size.replace(rows=batch if is_fixed else rows)
        for size in timed
        for rows in (min(size.rows, batch), size.rows % batch or batch)
    }
    # A refit may end every graph, which later calls would capture again. And no trial has shown the steps' memory.
    if use is Use.SERVICE and has_graph and not (context.spec.refit or context.spec.objective.max_memory):
        sizes |= _steps(context, batch if is_fixed else 1, batch)
    # The largest first, since a larger shape ends the graphs before it.
    order = sorted(sizes, key=lambda size: (size.rows, sum(size.dims.values()), *size.dims.values()), reverse=True)
    return model.calls.rules.replace(variants=order)


def frequent_sizes(context: TuningContext, candidate: Candidate) -> list[Size]:
    """Returns the sizes of a run that are worth a program of their own, those that take the most time first."""
    model, rows = context.model, candidate.rows_per_run
    if not FIXED_PROGRAMS.is_set_in(candidate.options):
        return []
    mix = mix_for(model, candidate.batch_size, context.batch_sizes)
    if not model.calls.traffic:  # The ends of the ranges are timed only to stand for all other sizes.
        mix = {size_at(model, ShapePoint.OPT, candidate.batch_size): 1}
    elif not model.calls.is_given and (samples := model.examples_of(Purpose.SEARCH, ExampleKind.OWN_SIZES)):
        # A size that stands for samples of many sizes would be timed with a gain that few calls get.
        sizes = [size_of(model.info.signature, shapes_of(each.inputs)).dims for each in samples]
        mix = {size: share for size, share in mix.items() if sizes.count(size.dims) >= _EXACT * share * len(sizes)}
    times: dict[Size, float] = defaultdict(float)
    for size, share in mix.items():
        times[size.replace(rows=rows if has_fixed_rows(candidate) else min(size.rows, rows))] += share * volume(size)
    worthy = [size for size, time in times.items() if time >= _LEAST_TIME * sum(times.values()) > 0]
    return sorted(worthy, key=times.__getitem__, reverse=True)


def _steps(context: TuningContext, fewest: int, batch: int) -> set[Size]:
    """Returns sizes that step through the rows and through an axis that may be padded, the smallest first.

    Large calls gain little from a graph, but without one the first at each size waits for kernels to be loaded.
    """
    model = context.model
    usual = size_at(model, ShapePoint.OPT, batch)
    ranged = {axis: dim for axis, dim in model.info.signature.dims.items() if not dim.is_fixed}
    shapes = [usual.dims]
    if len(ranged) == 1 and ranged.keys() <= model.calls.rules.padding.keys():
        ((axis, dim),) = ranged.items()
        shapes += [usual.dims | {axis: size} for size in _ladder(max(dim.min, SHORTEST), dim.max)]
    counts = _ladder(fewest, batch) if model.info.signature.batch_dim else [batch]
    steps = {Size(rows=rows, dims=dims) for rows in counts for dims in shapes}
    return set(sorted(steps, key=lambda size: (volume(size), size.rows, *size.dims.values()))[:_MOST_STEPS])


def _short_lengths(model: PreparedModel, candidate: Candidate) -> list[Size]:
    """Returns the lengths to which a CPU pads its smallest calls."""
    signature = model.info.signature
    rows = 1 if signature.batch_dim and not has_fixed_rows(candidate) else candidate.batch_size
    usual = size_at(model, ShapePoint.OPT, rows)
    return [
        usual.replace(dims=usual.dims | {axis: length})
        for axis, dim in signature.dims.items()
        if not dim.is_fixed and dim.min <= _LONGEST_PADDED
        for length in _ladder(max(dim.min, SHORTEST), min(dim.max, _LONGEST_PADDED))
    ]


def _ladder(low: int, high: int) -> list[int]:
    """Lists the powers of two and the top. From 16 on, the sizes halfway between them are added."""
    powers = [2**exponent for exponent in range(high.bit_length())]
    sizes = [*powers, *(3 * power // 2 for power in powers if power >= SHORTEST)]
    return [*(size for size in sizes if low <= size < high), high]
