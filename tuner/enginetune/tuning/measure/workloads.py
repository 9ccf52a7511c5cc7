"""Chooses the mix of sizes that a candidate is timed on, and makes those calls through an engine's public methods."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from enginetune.api.signature import Size
from enginetune.api.spec import DeviceKind, Io
from enginetune.model.decoding.tensors import CROSS
from enginetune.model.inputs.calls import crop, usual_size
from enginetune.model.inputs.ragged import RaggedRows
from enginetune.model.prepared import Array, Arrays, Example, ExampleKind, PreparedModel, Purpose, ShapePoint
from enginetune.runtime.dispatch import shapes_of, size_of
from enginetune.runtime.engine import Engine
from enginetune.runtime.inspector import Inspector
from enginetune.runtime.rows import count_rows, join_rows
from enginetune.runtime.sequence import Steps
from enginetune.runtime.shaper import state_grows
from enginetune.tuning.measure.timing import TimedCall, Workload

# Without traffic: the share of calls that do not fill a batch, and that of the time at each end of the ranges.
_PARTIAL_BATCHES = 0.25
_EACH_END = 0.1
# A decoder is timed on this many steps in a row, since it never meets one length twice running.
_TIMED_STEPS = 32


def mix_for(model: PreparedModel, batch_size: int, batch_sizes: Sequence[int]) -> dict[Size, float]:
    """Returns each size to time, with its share of the calls.

    The first is a full batch at the usual sizes. That and the ends of the ranges are there even if their share is 0.
    """
    usual, shares = usual_size(model.info.signature, batch_size), defaultdict[Size, float](float)
    shares[usual] = 0 if model.calls.traffic else 1
    for call in model.calls.traffic:
        shares[_mixed_size(model, batch_size) or Size(rows=call.rows or batch_size, dims=call.dims)] += call.share
    fewest = min(size.rows for size in shares)
    if not model.calls.is_given and model.info.signature.batch_dim and batch_size > 1:
        smaller = [rows for rows in batch_sizes if rows < batch_size]
        fewest = min([fewest, *smaller])
        for rows in (partial := sorted({1, max(smaller, default=batch_size // 2)})):
            size = _mixed_size(model, rows) or usual.replace(rows=rows)
            shares[size] += _PARTIAL_BATCHES / (1 - _PARTIAL_BATCHES) / len(partial)
    for end in (size_at(model, point, fewest) for point in model.info.points if point is not ShapePoint.OPT):
        longer = math.prod(end.dims.values()) / math.prod(usual.dims.values())
        shares[end] += 0 if model.calls.traffic else _EACH_END / max(longer, 1)
    return {size: share / sum(shares.values()) for size, share in shares.items()}


def _mixed_lengths(model: PreparedModel, rows: int) -> Array:
    """Returns lengths that spread as the samples' do, in no order."""
    lengths = np.array(model.calls.lengths)
    return np.random.default_rng(0).permutation(lengths[(2 * np.arange(rows) + 1) * len(lengths) // (2 * rows)])


def _mixed_size(model: PreparedModel, rows: int) -> Size | None:
    """Returns the size of a batch of samples as they come, padded to the longest, if their lengths differ."""
    if rows == 1 or not (model.calls.lengths and (ragged := model.calls.rules.ragged)):
        return None
    return Size(rows=rows, dims=model.calls.traffic[0].dims | {ragged.axis: int(_mixed_lengths(model, rows).max())})


def size_at(model: PreparedModel, point: ShapePoint, rows: int) -> Size:
    return Size(rows=rows, dims={axis: getattr(dim, point) for axis, dim in model.info.signature.dims.items()})


def inputs_at(model: PreparedModel, purpose: Purpose, size: Size) -> Arrays:
    """Returns the inputs of a call at one size of the mix."""
    signature, is_mixed = model.info.signature, size == _mixed_size(model, size.rows)
    points = [point for point in model.info.points if size_at(model, point, size.rows) == size]
    if is_mixed:
        longest = model.examples(purpose, max(model.info.points, key=list(ShapePoint).index))
        examples = [Example(crop(each.inputs, signature.inputs, size.dims), {}) for each in longest]
    elif points:
        examples = model.examples(purpose, points[0])
    else:
        pairs = zip(model.calls.traffic, model.examples_of(purpose, ExampleKind.TRAFFIC), strict=True)
        examples = [example for call, example in pairs if call.dims == size.dims]
    numbers = np.arange(size.rows if signature.batch_dim else 1) % len(examples)
    call = join_rows([examples[number].inputs for number in numbers], signature.inputs)
    if not (ragged := RaggedRows.of(signature, model.calls.rules)):
        return call
    if is_mixed:
        return ragged.with_lengths(call, _mixed_lengths(model, size.rows))
    # Dropping padding that was made up would be a gain that was made up.
    return ragged.with_lengths(call, np.full(size.rows, ragged.width(call))) if model.info.data == "synthetic" else call


def workload(engine: Engine, inputs: Arrays, io: Io) -> Workload:
    engine.warm_up(inputs)
    signature = engine.signature
    rows = count_rows(inputs, signature.inputs) if signature.batch_dim else engine.batch_size
    if io is Io.HOST and engine.rules.state:
        return Workload(functools.partial(_steps, engine, inputs), rows)
    if io is Io.HOST:
        calls = [functools.partial(engine.run, inputs)] * engine.concurrency
        return Workload(lambda: nullcontext(calls), rows)
    batches = Inspector(engine).as_run(inputs)

    def repeated(run: TimedCall) -> TimedCall:
        """Runs a lane's one batch once for each of the batches that a large call is split into."""
        return run if len(batches) == 1 else lambda: [run() for _ in batches]

    @contextmanager
    def resident_calls() -> Iterator[Sequence[TimedCall]]:
        with ExitStack() as stack:
            yield [repeated(stack.enter_context(engine.resident(batches[0])).run) for _ in range(engine.concurrency)]

    return Workload(resident_calls, rows)


@contextmanager
def _steps(engine: Engine, inputs: Arrays) -> Iterator[Sequence[TimedCall]]:
    """Yields calls that go through the same steps of a sequence again and again, as its callers copy no state."""
    held = {name for name in inputs if name in engine.rules.state or name.startswith(CROSS)}
    calls = _calls_up_to(engine, inputs, held)
    given = [{name: array for name, array in call.items() if name not in held} for call in calls]

    def stepping(steps: Steps) -> TimedCall:
        start, turns = steps.state, itertools.cycle(given)

        def step() -> object:
            if (call := next(turns)) is given[0]:
                steps.state = start
            return steps.run(call)

        return step

    with ExitStack() as stack:
        first = {name: calls[0][name] for name in held}
        yield [stepping(stack.enter_context(engine.sequence(first))) for _ in range(engine.concurrency)]


def _calls_up_to(engine: Engine, inputs: Arrays, held: Collection[str]) -> list[Arrays]:
    """Returns the steps of a generation that end in this call. A call that adds more than one token stands alone."""
    signature = engine.signature
    if not state_grows(signature, engine.rules):
        return [inputs]
    with engine.sequence({name: inputs[name] for name in held}) as steps:
        steps.run({name: array for name, array in inputs.items() if name not in held}, [])
        shapes = {name: value.shape for name, value in steps.state.items()}
    sizes = size_of(signature, shapes_of(inputs)).dims
    kept = [
        (axis, n)
        for spec in signature.inputs
        if spec.name in held
        for axis, n in zip(spec.shape, shapes[spec.name], strict=True)
    ]
    grown = {str(axis): n for axis, n in kept if n != sizes.get(str(axis), n)}
    if any(n != sizes[axis] + 1 for axis, n in grown.items()):
        return [inputs]
    # A mask is as long as the cache after the call.
    axes = {*grown, *(axis for axis, n in sizes.items() if n in grown.values() and axis not in dict(kept))}
    count = min([_TIMED_STEPS - 1, *(sizes[axis] - signature.dims[axis].min for axis in axes)])
    earlier = ({axis: n - back * (axis in axes) for axis, n in sizes.items()} for back in range(count, 0, -1))
    others = {name: array for name, array in inputs.items() if name not in held}
    specs = [spec for spec in signature.inputs if spec.name in others]
    return [
        *(crop(others, specs, own) if n else crop(inputs, signature.inputs, own) for n, own in enumerate(earlier)),
        inputs,
    ]


def mixed_workload(
    engine: Engine, model: PreparedModel, purpose: Purpose, mix: Mapping[Size, float], io: Io
) -> Workload:
    inputs = {size: inputs_at(model, purpose, size) for size in mix}

    def follows(size: Size) -> TimedCall | None:
        other = max((each for each in mix if each != size), key=mix.__getitem__, default=None)
        # A decoder's cache has another length in every step.
        repeats = not engine.rules.state and (not other or mix[size] >= 0.5 or not mix[other])
        if engine.device is not DeviceKind.CPU or repeats or not other:
            return None
        return functools.partial(engine.run, inputs[other])

    usual, *others = [
        replace(workload(engine, inputs[size], io), share=mix[size], follows=follows(size)) for size in mix
    ]
    # A spread that is only made up says nothing about the slowest calls that really come.
    return replace(usual, others=others, decides_p99=bool(model.calls.traffic))


def timed_path(engine: Engine, io: Io) -> Callable[[Arrays], Arrays]:
    """Returns the call that is timed, wrapped to take and give the arrays that the accuracy check needs."""

    def run_resident(inputs: Arrays) -> Arrays:
        with engine.resident(inputs) as batch:
            batch.run()
            return batch.read()

    return engine.run if io is Io.HOST else run_resident
