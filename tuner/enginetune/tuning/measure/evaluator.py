"""Builds, checks and times candidates. This runs in the child process."""

import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from enginetune.api.errors import BackendMissingError, BackendUnavailableError, UnsupportedGpuError
from enginetune.api.figures import Latency, RefitFigures
from enginetune.api.spec import DeviceKind, Io, Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH, STREAMS
from enginetune.backends.registry import BASELINE, backend, exact_options
from enginetune.backends.rewriting.repair import repair
from enginetune.device.host import memory_limit
from enginetune.device.memory import MemoryMeter
from enginetune.device.turns import turn_at
from enginetune.graph.recipe import Recipe
from enginetune.model.prepared import Purpose, ShapePoint
from enginetune.runtime.engine import Engine
from enginetune.runtime.programs import Programs
from enginetune.tuning.measure import messages, timing
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Build, Builder, recipe_of, rewriter_for
from enginetune.tuning.measure.contention import CoreWatch
from enginetune.tuning.measure.failures import BaselineError, describe_failure, kind_of
from enginetune.tuning.measure.fixed_noise import with_values
from enginetune.tuning.measure.floor import count_operations, peak_rates
from enginetune.tuning.measure.generations import GenerationCheck
from enginetune.tuning.measure.layer_times import LayerTimes
from enginetune.tuning.measure.variants import Use
from enginetune.tuning.measure.workloads import mix_for, mixed_workload, timed_path, workload

logger = logging.getLogger(__name__)

# The share of a repair's time after which it starts no further profile.
_SHARE_FOR_TIMING = 1 / 4
_MAX_LAYERS = 1000


class Evaluator:
    """Answers the search's requests, with a method for each kind."""

    def __init__(
        self,
        context: TuningContext,
        quiet: Callable[[], AbstractContextManager[None]] = nullcontext,
        begin: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Makes the evaluator. It measures inside `quiet`, and tells `begin` of each step that may crash."""
        self._begin = begin
        self._reference: tuple[Candidate, timing.Workload | None] | None = None
        self._context = context
        self._quiet = quiet
        self._builder = Builder(context)
        self._layer_times = LayerTimes(context, self._builder, quiet)
        self._generations = functools.cache(functools.partial(GenerationCheck, context.model))
        self._objective = context.spec.objective
        self._on_gpu = context.device.kind is DeviceKind.CUDA
        self._io = self._objective.io if self._on_gpu else Io.HOST

    @property
    def _search_check(self) -> AccuracyCheck:
        return self._builder.check_for(Purpose.SEARCH)

    def evaluate(self, request: messages.Evaluate) -> messages.Evaluation:
        marks = [time.monotonic()]
        self._begin(messages.BUILDING)
        self._builder.rewrite(request.candidate)
        marks.append(time.monotonic())
        seconds = math.inf if request.build_seconds is None else request.build_seconds - (marks[1] - marks[0])
        build = self._builder.build(request.candidate, seconds=seconds)
        self._begin("")
        built = time.monotonic()
        with self._quiet():  # A GPU's memory is counted for all processes, and loading may time kernels.
            engine, memory = self._open_and_meter(build, self._search_check)
        with engine:
            marks.append(time.monotonic())
            accuracy, refit = self._check(engine, self._builder, Purpose.SEARCH, build.candidate)
            accuracy = self._excused(accuracy, build.candidate)
            marks.append(time.monotonic())
            reference = self._loaded_reference(request.reference)
            with self._alone():
                timing_started, notes = time.monotonic(), engine.notes
                measured = timing.measure(
                    self._mixed(engine, Purpose.SEARCH),
                    self._objective.goal,
                    # One that failed the accuracy check is timed roughly, to tell whether it is worth repairing.
                    request.seconds if self._excess(accuracy) <= 1 else request.seconds / 5,
                    to_beat=request.to_beat or math.inf,
                    max_p99_ms=self._objective.max_latency_ms,
                )
                engine.close()  # Its threads would spin beside the reference.
                reference_cost = timing.glance(reference, self._objective.goal) if reference else None
        timed = time.monotonic()
        # A second build is not worth its time for a clear loser. Should that win after all, the finals compare it.
        if measured.cost(self._objective.goal) <= timing.CLEAR_LOSER * (request.to_beat or math.inf):
            accuracy = self._with_random_outputs(accuracy, Purpose.SEARCH, build, seconds - (built - marks[1]))
        return messages.Evaluation(
            precision=build.candidate.precision,
            accuracy=accuracy,
            timing=measured,
            memory_bytes=memory,
            refit=refit,
            rewrite_seconds=marks[1] - marks[0],
            build_seconds=marks[2] - marks[1],
            load_seconds=marks[2] - built,
            check_seconds=marks[3] - marks[2] + time.monotonic() - timed,
            measure_seconds=timed - timing_started,
            reference_cost=reference_cost,
            notes=notes,
        )

    def rewrite(self, request: messages.Rewrite) -> messages.Rewritten:
        started = time.monotonic()
        ineffective = self._builder.rewrite(request.candidate).ineffective
        return messages.Rewritten(ineffective=ineffective, seconds=time.monotonic() - started)

    def repair(self, request: messages.Repair) -> messages.Repaired:
        candidate = request.candidate.replace(concurrency=1)
        if draft := backend(candidate.backend).drafts and not self._builder.refit:
            candidate = candidate.without((CUDA_GRAPH.name, STREAMS.name))

        def excess(recipe: Recipe) -> float:
            try:
                with self._builder.open(
                    self._builder.build(candidate.replace(keep=recipe.keep), draft=draft)
                ) as engine:
                    return self._excess(self._check(engine, self._builder, Purpose.SEARCH, candidate)[0])
            except Exception as error:
                if kind_of(error, self._context.device.kind).spoils_the_rest:
                    raise
                logger.warning("A repair attempt failed: %s", describe_failure(error))
                return math.inf

        recipe, deadline = recipe_of(self._context, candidate), time.monotonic() + request.seconds
        limits, outputs = self._context.spec.accuracy, self._context.model.info.signature.outputs
        # An output weighs by how little error it may have. One that a task judges counts as if it had the job's limit.
        own = (limits.for_output(spec.name) for spec in outputs)
        weights = [limits.max_relative_error / (each.max_relative_error or 1) if each.check else 0 for each in own]
        saved = functools.partial(
            self._layer_times.saved, candidate, time.monotonic() + _SHARE_FOR_TIMING * request.seconds
        )
        rewriter = rewriter_for(self._context, candidate)
        return messages.Repaired(keep=repair(rewriter, recipe, excess, deadline, weights, saved))

    def race(self, request: messages.Race) -> messages.RaceResult:
        workloads, problems = {}, {}
        with ExitStack() as engines:
            for candidate in request.candidates:
                self._begin(candidate.key)
                try:
                    engine = engines.enter_context(self._builder.open(self._builder.build(candidate), Use.RACE))
                    workloads[candidate.key] = self._mixed(engine, Purpose.SEARCH)
                except Exception as error:
                    if kind_of(error, self._context.device.kind).spoils_the_rest:
                        raise
                    problems[candidate.key] = describe_failure(error)
            self._begin("")
            engines.enter_context(self._alone())
            timings = timing.race(workloads, self._objective.goal, request.seconds) if workloads else {}
        return messages.RaceResult(timings=timings, problems=problems)

    def export(self, request: messages.Export) -> messages.ExportResult:
        build = self._builder.checked(self._builder.build(request.candidate), self._search_check)
        if build.programs and request.original_as_written:
            build = replace(build, programs=build.programs.replace(original_as_written=True))
        build.copy_to(request.folder)
        return messages.ExportResult(built=build.candidate)

    def confirm(self, request: messages.Confirm) -> messages.Confirmation:
        deadline = math.inf if request.seconds_left is None else time.monotonic() + request.seconds_left
        builder, winner = self._builder, Build(request.folder, request.built)
        check = builder.check_for(Purpose.HOLDOUT)
        engine, memory = self._open_and_meter(winner, check, Use.SERVICE)
        with ExitStack() as engines:
            engines.enter_context(engine)
            accuracy, refit = self._check(engine, builder, Purpose.HOLDOUT, request.built)
            accuracy = self._with_random_outputs(self._excused(accuracy, request.built), Purpose.HOLDOUT, winner)
            if self._excess(accuracy) > 1:  # It is dropped, and the time is needed for the next.
                rough = timing.measure(self._workload(engine, check, ShapePoint.OPT, self._io), self._objective.goal, 0)
                return messages.Confirmation(accuracy=accuracy, timing=rough, memory_bytes=memory)

            def rival(build: Build) -> timing.Workload:
                return self._mixed(engines.enter_context(builder.open(build, Use.RACE)), Purpose.HOLDOUT)

            workloads = {"winner": self._mixed(engine, Purpose.HOLDOUT)}
            if refit:
                workloads["fixed weights"] = rival(builder.build(request.built, refittable=False))
            try:
                workloads |= {"baseline": rival(builder.build(request.baseline))} if request.baseline else {}
            except Exception as error:
                raise BaselineError(f"the baseline failed: {describe_failure(error)}") from error
            engines.enter_context(self._alone())

            def race() -> dict[str, timing.Timing]:
                seconds, most = 0.75 * request.seconds, deadline - time.monotonic()
                return timing.race(workloads, self._objective.goal, seconds, spare=request.spare_seconds, most=most)

            calmer, watch = self._calmer(request.baseline, memory), CoreWatch()
            timings = {} if calmer and watch.is_busy() else race()
            if is_busy := bool(calmer) and (not timings or watch.is_busy()):
                workloads |= {each.key: rival(builder.build(each)) for each in calmer}
                timings = race()
            rivals = {"baseline": dict[str, str]()} | {each.key: each.options for each in calmer}
            untuned = {key: timings[key] for key in rivals if key in timings}
            fastest = min(untuned, key=lambda key: timing.typical(untuned[key].costs).value, default="baseline")
            quickest = min(filter(None, (each.undisturbed_cost for each in untuned.values())), default=None)
            own = timings["winner"].undisturbed_cost if is_busy else None

            def latency(point: ShapePoint, io: Io) -> Latency:
                if (point, io) == (ShapePoint.OPT, self._io):
                    return timings["winner"].latency_ms
                calls = self._workload(engine, check, point, io)
                return timing.measure(calls, self._objective.goal, request.seconds / 12).latency_ms

            # A resident call moves the whole state, which a sequence never does, so the two do not compare.
            has_copies = self._on_gpu and not engine.rules.state
            return messages.Confirmation(
                accuracy=accuracy,
                timing=timings["winner"],
                baseline=untuned.get(fastest),
                baseline_options=rivals[fastest],
                most_speedup=quickest / own if quickest and own else None,
                memory_bytes=memory,
                refit=refit and refit.replace(slowdown=timings["fixed weights"].speedup_over(timings["winner"])),
                host_latency_ms=latency(ShapePoint.OPT, Io.HOST) if self._on_gpu else None,
                device_latency_ms=latency(ShapePoint.OPT, Io.DEVICE) if has_copies else None,
                shape_latency_ms={p: latency(p, self._io) for p in ShapePoint if p in self._context.model.info.points},
                was_busy=is_busy,
                notes=engine.notes,
            )

    def _calmer(self, baseline: Candidate | None, memory: int) -> list[Candidate]:
        """Returns the baseline with threads that do not spin, in as many ways as fit in memory.

        On a busy CPU, merely not spinning is up to three times as fast. That gain is gone on a quiet one.
        """
        if not baseline or self._on_gpu:
            return []
        room = max(1, int(memory_limit() / 2 / max(memory, self._context.model.info.facts.weight_bytes, 1)) - 2)
        return [baseline.replace(options=dict(each)) for each in backend(baseline.backend).options_on_a_busy_cpu[:room]]

    def profile(self, request: messages.Profile) -> messages.Profiled:
        layers = self._layer_times.of(self._builder.build(request.candidate))
        return messages.Profiled(layers=sorted(layers, key=lambda layer: -layer.ms)[:_MAX_LAYERS])

    def inspect(self, request: messages.Inspect) -> messages.Inspection:
        runtime, device = backend(request.backend), self._context.device
        try:
            version, toolchain = runtime.version(device), runtime.toolchain(device)
            runtime.check(self._context)
        except BackendMissingError as error:
            return messages.Inspection(state="missing", problem=str(error))
        except UnsupportedGpuError as error:
            return messages.Inspection(state="unsupported", problem=str(error))
        except BackendUnavailableError as error:
            return messages.Inspection(state="broken", problem=str(error))
        return messages.Inspection(state="usable", version=version, toolchain=toolchain)

    def count(self, request: messages.Count) -> messages.OperationCount:
        return count_operations(self._context.model, request.batch_size)

    def peak(self, request: messages.Peak) -> messages.Rates:
        with turn_at(self._context.device.kind):
            return peak_rates(self._context.device.kind, request.precision, self._context.folder)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with turn_at(self._context.device.kind), self._quiet():
            yield

    def _loaded_reference(self, candidate: Candidate | None) -> timing.Workload | None:
        """Returns the reference, which stays loaded between trials. A failure to load it is not the trial's fault."""
        if candidate is None:
            self._reference = None
        elif self._reference is None or self._reference[0] != candidate:
            self._reference = candidate, None
            try:
                engine = self._builder.open(self._builder.build(candidate), Use.RACE)
                self._reference = candidate, self._workload(engine, self._search_check, ShapePoint.OPT, self._io)
            except Exception as error:
                if kind_of(error, self._context.device.kind).spoils_the_rest:
                    raise
                logger.warning("The reference could not be loaded: %s", describe_failure(error))
        return self._reference[1] if self._reference else None

    def _open_and_meter(self, build: Build, check: AccuracyCheck, use: Use = Use.TRIAL) -> tuple[Engine, int]:
        """Loads an engine and calls it at each shape. Returns it, and the bytes it took without the check's arrays."""
        calls = [check.batches(point, build.candidate.batch_size)[0].inputs for point in check.points]
        backend(build.candidate.backend).version(self._context.device)  # Its library is not the engine's memory.
        meter = MemoryMeter(self._context.device.kind)
        with ExitStack() as on_failure:
            engine = on_failure.enter_context(self._builder.open(build, use))
            meter.loaded()
            run = timed_path(engine, self._io)
            with ThreadPoolExecutor(engine.concurrency) as pool:
                for inputs in calls:
                    # The outputs are dropped at once, as a caller would drop them.
                    list(pool.map(lambda call: bool(run(call)), [inputs] * engine.concurrency))
            on_failure.pop_all()
        # Weights are mapped, and take memory once they are read. Other calls than these will read the rest.
        is_partly_read = backend(build.candidate.backend).skips_weights(build.candidate)
        mapped = sum(file.stat().st_size for file in build.folder.iterdir() if file.is_file()) if is_partly_read else 0
        return engine, max(meter.peak(), mapped)

    def _check(
        self, engine: Engine, builder: Builder, purpose: Purpose, built: Candidate
    ) -> tuple[AccuracyReport, RefitFigures | None]:
        is_exact = built.precision is Precision.FP32
        paths = [(timed_path(engine, self._io), engine.batch_size)]
        if purpose is Purpose.HOLDOUT:  # Every other way in which a user can call it.
            paths += [(engine.run, engine.batch_size)] if self._io is Io.DEVICE else []
            paths += [(engine.run, 1)] if engine.signature.batch_dim and engine.batch_size > 1 else []
        variants_of = engine if purpose is Purpose.HOLDOUT else None

        def compare(against: AccuracyCheck) -> AccuracyReport:
            return against.check(
                *paths, threads=engine.concurrency, any_rows=engine.run, variants_of=variants_of, is_exact=is_exact
            )

        accuracy = compare(builder.check_for(purpose))
        if self._context.model.decoder:
            accuracy = self._generations(purpose).added_to(accuracy, engine)
        if not builder.refit:
            return accuracy, None
        refitted, figures = builder.refit.prove(engine, purpose, compare)
        return max(accuracy, refitted, key=self._excess), figures

    def _with_random_outputs(
        self, accuracy: AccuracyReport, purpose: Purpose, build: Build, seconds: float = math.inf
    ) -> AccuracyReport:
        """Adds the errors of the outputs that differ from run to run, from the same candidate with fixed noise."""
        if self._excess(accuracy) > 1 or not (fixed := self._builder.with_fixed_noise(build.candidate, seconds)):
            return accuracy
        builder, copy = fixed
        if copy.programs and (build.programs or Programs.read(build.folder)).original_as_written:
            copy = replace(copy, programs=copy.programs.replace(original_as_written=True))
        with self._quiet():
            engine = builder.open(copy)
        with engine:
            values = self._check(engine, builder, purpose, build.candidate)[0]
        return self._excused(with_values(accuracy, values), build.candidate)

    def _excused(self, accuracy: AccuracyReport, candidate: Candidate) -> AccuracyReport:
        """Lifts the limits from a quantized model that runs as it came, with exact sums.

        Another processor than the one that prepared it rounds some values to the next step, which is no error.
        """
        is_untuned = candidate.backend == BASELINE and candidate.options == ({} if self._on_gpu else exact_options())
        is_quantized = self._context.model.info.facts.precision in (Precision.INT8, Precision.FP8)
        if is_untuned and is_quantized and not self._builder.refit and 1 < self._excess(accuracy) < math.inf:
            return accuracy.replace(is_original=True)
        return accuracy

    def _excess(self, accuracy: AccuracyReport) -> float:
        return accuracy.worst(self._context.spec.accuracy)[0]

    def _mixed(self, engine: Engine, purpose: Purpose) -> timing.Workload:
        model = self._context.model
        mix = mix_for(model, engine.batch_size, self._context.batch_sizes)
        if purpose is Purpose.SEARCH:  # The others do not change the cost, so only the winner is timed at them.
            mix = {size: share for number, (size, share) in enumerate(mix.items()) if share or not number}
        return mixed_workload(engine, model, purpose, mix, self._io)

    def _workload(self, engine: Engine, check: AccuracyCheck, point: ShapePoint, io: Io) -> timing.Workload:
        return workload(engine, check.batches(point, engine.batch_size)[0].inputs, io)
