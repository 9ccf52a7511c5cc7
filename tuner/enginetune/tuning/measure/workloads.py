"""The calls that are timed and checked. They are the public methods of a loaded engine, and nothing less."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from enginetune.api.calls import Size
from enginetune.api.spec import Io
from enginetune.model.prepared import Arrays, PreparedModel, Purpose
from enginetune.runtime.engine import Engine, Inspector
from enginetune.runtime.rows import count_rows
from enginetune.runtime.sequence import Steps
from enginetune.tuning.measure.mix import inputs_at
from enginetune.tuning.measure.timing import TimedCall, Workload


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
        """A lane holds one batch, which stands for each of those that a large call is split into."""
        return run if len(batches) == 1 else lambda: [run() for _ in batches]

    @contextmanager
    def resident_calls() -> Iterator[Sequence[TimedCall]]:
        with ExitStack() as stack:
            yield [repeated(stack.enter_context(engine.resident(batches[0])).run) for _ in range(engine.concurrency)]

    return Workload(resident_calls, rows)


@contextmanager
def _steps(engine: Engine, inputs: Arrays) -> Iterator[Sequence[TimedCall]]:
    """The same step of a sequence again and again, since its callers copy no state."""
    given = {name: array for name, array in inputs.items() if name not in engine.rules.state}

    def again(steps: Steps, state: Arrays) -> object:
        steps.state = state
        return steps.run(given)

    with ExitStack() as stack:
        start = {name: inputs[name] for name in engine.rules.state}
        sequences = [stack.enter_context(engine.sequence(start)) for _ in range(engine.concurrency)]
        yield [functools.partial(again, steps, steps.state) for steps in sequences]


def mixed_workload(
    engine: Engine, model: PreparedModel, purpose: Purpose, mix: Mapping[Size, float], io: Io
) -> Workload:
    usual, *others = [replace(workload(engine, inputs_at(model, purpose, size), io), share=mix[size]) for size in mix]
    # A spread that is only made up says nothing about the slowest calls that really come.
    return replace(usual, others=others, decides_p99=bool(model.calls.traffic))


def timed_path(engine: Engine, io: Io) -> Callable[[Arrays], Arrays]:
    """The workload's call, with the way in and out that the accuracy check needs."""

    def run_resident(inputs: Arrays) -> Arrays:
        with engine.resident(inputs) as batch:
            batch.run()
            return batch.read()

    return engine.run if io is Io.HOST else run_resident
