"""Builds, gates and times candidates. This runs in the child process."""

import functools
import logging
import math
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

from enginetune.api.figures import Latency
from enginetune.api.spec import DeviceKind, Io, Precision
from enginetune.backends.base import CUDA_GRAPH, PROFILE, STREAMS, Candidate, Profiling, Workbench
from enginetune.backends.recipes import Recipes
from enginetune.backends.registry import backend
from enginetune.device.memory import MemoryMeter
from enginetune.graph import repair
from enginetune.graph.recipe import Recipe
from enginetune.graph.rewrite import rewrite
from enginetune.measure import messages, timing
from enginetune.measure.accuracy import AccuracyReport
from enginetune.measure.failures import describe_failure, is_disk_full
from enginetune.measure.gate import Gate
from enginetune.measure.workloads import timed_path, workload
from enginetune.model.prepared import Purpose, ShapePoint
from enginetune.runtime.engine import Engine

logger = logging.getLogger(__name__)

_PROFILED_RUNS = 5
_MAX_LAYERS = 1000


class Examiner:
    def __init__(self, bench: Workbench, quiet: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """`quiet` is entered around every timing."""
        self._bench = bench
        self._quiet = quiet
        self._recipes = Recipes(bench)
        self._graphs = bench.folder / "graphs"
        self._objective = bench.spec.objective
        self._on_gpu = bench.device.kind is DeviceKind.CUDA
        self._io = self._objective.io if self._on_gpu else Io.HOST

    @functools.cached_property
    def _gate(self) -> Gate:
        return Gate(self._bench.model, Purpose.SEARCH)

    def evaluate(self, request: messages.Evaluate) -> messages.Evaluation:
        marks = [time.monotonic()]
        rewrite(self._bench.model, self._recipes.of(request.candidate), self._graphs)
        marks.append(time.monotonic())
        folder, built = self._build(request.candidate)
        inputs = self._gate.batches(ShapePoint.OPT, built.batch_size)[0].inputs
        meter = MemoryMeter(self._bench.device.kind)
        with self._open(folder, built) as engine:
            meter.loaded()
            engine.warm_up(inputs)
            marks.append(time.monotonic())
            accuracy = self._check(engine)
            marks.append(time.monotonic())
            passed = accuracy.worst(self._bench.spec.accuracy)[0] <= 1
            with self._quiet():
                measured = timing.measure(
                    workload(engine, inputs, self._io),
                    self._objective.goal,
                    # One that failed the gate is timed roughly, to tell whether it is worth repairing.
                    request.seconds if passed else request.seconds / 5,
                    to_beat=request.to_beat or math.inf,
                    max_p99_ms=self._objective.max_latency_ms,
                )
            return messages.Evaluation(
                precision=built.precision,
                accuracy=accuracy,
                timing=measured,
                memory_bytes=meter.peak(),
                rewrite_seconds=marks[1] - marks[0],
                build_seconds=marks[2] - marks[1],
                gate_seconds=marks[3] - marks[2],
                measure_seconds=time.monotonic() - marks[3],
                notes=engine.notes,
            )

    def rewrite(self, request: messages.Rewrite) -> messages.Done:
        rewrite(self._bench.model, self._recipes.of(request.candidate), self._graphs)
        return messages.Done()

    def repair(self, request: messages.Repair) -> messages.Repaired:
        candidate = request.candidate.replace(concurrency=1)

        def excess(recipe: Recipe) -> float:
            try:
                with self._open(*self._build(candidate.replace(keep=recipe.keep), recipe)) as engine:
                    return self._check(engine).worst(self._bench.spec.accuracy)[0]
            except Exception as error:
                if is_disk_full(error):
                    raise
                logger.warning("A repair attempt failed: %s", describe_failure(error))
                return math.inf

        deadline = time.monotonic() + request.seconds
        keep = repair.repair(self._bench.model, self._recipes.of(candidate), self._graphs, excess, deadline)
        return messages.Repaired(keep=keep)

    def race(self, request: messages.Race) -> messages.RaceResult:
        workloads, problems = {}, {}
        with ExitStack() as engines:
            for candidate in request.candidates:
                try:
                    engine = engines.enter_context(self._open(*self._build(candidate)))
                    workloads[candidate.key] = self._workload(engine, self._gate, ShapePoint.OPT, self._io)
                except Exception as error:
                    if is_disk_full(error):
                        raise
                    problems[candidate.key] = describe_failure(error)
            timings = timing.race(workloads, self._objective.goal, request.seconds) if workloads else {}
        return messages.RaceResult(timings=timings, problems=problems)

    def export(self, request: messages.Export) -> messages.Exported:
        folder, built = self._build(request.candidate)
        # Copied, since ONNX refuses external weights that have a second hard link.
        shutil.copytree(folder, request.folder, copy_function=shutil.copyfile)
        return messages.Exported(built=built)

    def confirm(self, request: messages.Confirm) -> messages.Confirmation:
        gate = Gate(self._bench.model, Purpose.HOLDOUT)
        meter = MemoryMeter(self._bench.device.kind)
        with ExitStack() as engines:
            engine = engines.enter_context(self._open(request.folder, request.built))
            meter.loaded()
            paths = [(timed_path(engine, io), engine.batch_size) for io in dict.fromkeys([self._io, Io.HOST])]
            if engine.signature.batch_dim and engine.batch_size > 1:
                paths.append((engine.run, 1))  # Callers may send fewer rows than were tuned.
            accuracy = gate.check(*paths, threads=engine.concurrency)
            memory = meter.peak()

            contenders = {"winner": self._workload(engine, gate, ShapePoint.OPT, self._io)}
            if request.baseline:
                baseline = engines.enter_context(self._open(*self._build(request.baseline)))
                contenders["baseline"] = self._workload(baseline, gate, ShapePoint.OPT, self._io)
            timings = timing.race(contenders, self._objective.goal, 0.75 * request.seconds)

            def latency(point: ShapePoint, io: Io) -> Latency:
                if (point, io) == (ShapePoint.OPT, self._io):
                    return timings["winner"].latency_ms
                calls = self._workload(engine, gate, point, io)
                return timing.measure(calls, self._objective.goal, request.seconds / 12).latency_ms

            return messages.Confirmation(
                accuracy=accuracy,
                timing=timings["winner"],
                baseline=timings.get("baseline"),
                memory_bytes=memory,
                host_latency_ms=latency(ShapePoint.OPT, Io.HOST) if self._on_gpu else None,
                device_latency_ms=latency(ShapePoint.OPT, Io.DEVICE) if self._on_gpu else None,
                shape_latency_ms={p: latency(p, self._io) for p in ShapePoint if p in self._bench.model.info.points},
                notes=engine.notes,
            )

    def profile(self, request: messages.Profile) -> messages.Profiled:
        folder, built = self._build(request.candidate)
        # A replayed graph hides its layers from the runtime.
        options = {name: value for name, value in built.options.items() if name not in (CUDA_GRAPH, STREAMS)}
        plain = built.replace(options=options | {PROFILE: "1"}, batch_size=built.rows_per_run, concurrency=1)
        inputs = self._gate.batches(ShapePoint.OPT, plain.batch_size)[0].inputs
        with self._open(folder, plain) as engine:
            for _ in range(_PROFILED_RUNS):
                engine.run(inputs)
            session = engine.sessions[0]
            layers = session.layer_times() if isinstance(session, Profiling) else []
        return messages.Profiled(layers=sorted(layers, key=lambda layer: -layer.ms)[:_MAX_LAYERS])

    def _build(self, candidate: Candidate, recipe: Recipe | None = None) -> tuple[Path, Candidate]:
        graph = rewrite(self._bench.model, recipe or self._recipes.of(candidate), self._graphs)
        # TF32 is a way to run an fp32 graph.
        on_tensor_cores = candidate.precision is Precision.TF32 and graph.precision is Precision.FP32
        built = candidate if on_tensor_cores else candidate.replace(precision=graph.precision)
        return backend(built.backend).build(self._bench, graph, built), built

    def _open(self, folder: Path, built: Candidate) -> Engine:
        return Engine(folder, built, self._bench.model.info.signature, self._bench.device.kind)

    def _check(self, engine: Engine) -> AccuracyReport:
        return self._gate.check((timed_path(engine, self._io), engine.batch_size), threads=engine.concurrency)

    def _workload(self, engine: Engine, gate: Gate, point: ShapePoint, io: Io) -> timing.Workload:
        return workload(engine, gate.batches(point, engine.batch_size)[0].inputs, io)
