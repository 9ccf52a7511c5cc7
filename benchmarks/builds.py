"""Builds Inductor's first guess without a search, for the benchmarks that compare one build with another."""

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path

from filelock import FileLock
from torch._inductor.async_compile import shutdown_compile_workers

from enginetune.api.spec import BackendName, DeviceKind, Goal, Precision, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.inductor import choices
from enginetune.device.discover import describe
from enginetune.model.prepare import prepare_model
from enginetune.model.prepared import Arrays
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure import timing
from enginetune.tuning.measure.builder import Build, Builder
from enginetune.tuning.search.space_builder import build_space


def prepared(model: Path, batches: list[int], **fields: object) -> TuningContext:
    """Prepares a job in the model's folder."""
    spec = TuningJobSpec.model_validate(fields | {"model": {"uri": str(model)}, "search": {"batchSizes": batches}})
    (folder := model.with_name("prepared")).mkdir()
    return TuningContext(prepare_model(spec, folder), spec, describe(DeviceKind.CUDA), model.parent, print)


def first_guess(context: TuningContext, precision: str, batch: int, **options: str) -> Build:
    """The rivals take no other batch, so neither does this. `options` change the guess."""
    # Builds run side by side, and a kernel that is timed beside another seems slower than it is.
    choices.microseconds = FileLock(context.folder / "timing.lock")(choices.microseconds)
    space = build_space(context)
    guess = space.quick_to_build(space.first_guess(BackendName("inductor"), Precision(precision), batch, 1))
    try:
        return Builder(context).build(space.changed(guess, options).without(["dynamic_batch"]))
    finally:
        shutdown_compile_workers()


def side_by_side(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def race(engines: Mapping[str, Engine], call: Arrays) -> dict[str, float]:
    """Returns the median milliseconds of each engine, which take turns."""

    def workload(run: Callable[[], None]) -> timing.Workload:
        return timing.Workload(lambda: nullcontext([run]), len(next(iter(call.values()))))

    with ExitStack() as stack:
        workloads = {name: workload(stack.enter_context(each.resident(call)).run) for name, each in engines.items()}
        return {name: own.latency_ms.p50 for name, own in timing.race(workloads, Goal.LATENCY, seconds=1.5).items()}
