"""Builds a candidate into files, loads those as an engine, and proves its refit where the job asks for one."""

import functools
import logging
import math
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

from enginetune.api.domain import Domain
from enginetune.api.engine import Program
from enginetune.api.errors import CandidateError, LackingNodesError
from enginetune.api.figures import RefitFigures
from enginetune.api.spec import DeviceKind, Refit
from enginetune.backends.base import BuildRequest, LoadRequest, TimedLayers
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import FIXED_CACHE, FIXED_PROGRAMS, PACK_TOKENS, takes_any_rows
from enginetune.backends.registry import BASELINE, backend
from enginetune.backends.rewriting.rewriter import Rewriter
from enginetune.graph.cache import StepCache
from enginetune.graph.recipe import MODEL_FILE, Graph, Recipe
from enginetune.model.inputs.declared import untie
from enginetune.model.loading.parameters import parameters_of
from enginetune.model.prepared import Arrays, PreparedModel, Purpose, ShapePoint
from enginetune.runtime.engine import Engine
from enginetune.runtime.programs import ORIGINAL_FOLDER, PROGRAMS_FILE, Programs
from enginetune.runtime.refit.trace import chosen_weights, make_perturbed, trace
from enginetune.runtime.refit.weight_map import BASE_FILE, WeightMap
from enginetune.runtime.refit.weights import onnx_weights
from enginetune.runtime.shaper import has_fixed_rows
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.domain import DomainFinder
from enginetune.tuning.measure.fixed_noise import fixed_noise_context
from enginetune.tuning.measure.layer_precision import in_fp16, slower_in_eight_bits
from enginetune.tuning.measure.parts import build_in_parts, programs_of
from enginetune.tuning.measure.variants import Use, frequent_sizes, rules_for
from enginetune.tuning.measure.workloads import inputs_at, size_at

logger = logging.getLogger(__name__)

_REPEATS = 3


class RefitTrial:
    """Traces, checks and times the refit of a job's candidates, with a model whose weights are perturbed."""

    def __init__(self, context: TuningContext, refit: Refit) -> None:
        self._context = context
        self._names = chosen_weights(refit, context.model.path)
        self._maps: dict[Path, WeightMap] = {}

    @functools.cached_property
    def _perturbed(self) -> PreparedModel:
        return make_perturbed(self._context.model, self._names, self._context.folder / "perturbed")

    def weight_map(self, rewriter: Rewriter, recipe: Recipe, graph: Graph) -> WeightMap:
        if graph.path not in self._maps:
            perturbed_graph = replace(rewriter, model=self._perturbed).rewrite(recipe)
            weights = trace(self._weights(self._perturbed), graph.path, perturbed_graph.path).weights
            named = parameters_of(onnx.load(self._context.model.path, load_external_data=False))
            self._maps[graph.path] = WeightMap(
                weights=weights, parameters=[p for p in named if p.weight in self._names]
            )
        return self._maps[graph.path]

    def prove(
        self, engine: Engine, purpose: Purpose, check: Callable[[AccuracyCheck], AccuracyReport]
    ) -> tuple[AccuracyReport, RefitFigures]:
        """Checks the engine with the perturbed model's weights against that model, then restores its own weights."""
        weights = self._weights(self._perturbed)
        placed = on_gpu(weights) if engine.device is DeviceKind.CUDA else weights
        engine.refit(placed)
        accuracy = check(AccuracyCheck(self._perturbed, purpose))
        seconds = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            engine.refit(placed)
            seconds.append(time.perf_counter() - started)
        engine.refit(self._weights(self._context.model))
        return accuracy, RefitFigures(weights=len(weights), time_ms=round(1000 * statistics.median(seconds), 3))

    def _weights(self, model: PreparedModel) -> Arrays:
        everything = onnx_weights(model.path)
        return {name: everything[name] for name in self._names}


def on_gpu(weights: Arrays) -> Mapping[str, object]:
    """Returns copies of the weights as DLPack tensors on the GPU, as a caller who trains there would give them."""
    from enginetune.device.cuda import Buffer, Stream
    from enginetune.runtime.cuda.array import GpuArray
    from enginetune.runtime.cuda.dlpack import GpuTensor
    from enginetune.runtime.cuda.transfer import upload

    stream = Stream()
    tensors = {name: Buffer.holding(array.shape, array.dtype) for name, array in weights.items()}
    for name, tensor in tensors.items():
        upload(weights[name], tensor, stream)
    stream.wait()
    return {name: GpuTensor(GpuArray.of(tensor)) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Build:
    """The files that a back end has built for a candidate."""

    folder: Path
    candidate: Candidate
    """The candidate, with the precision that was really built and without options that changed nothing."""
    weight_map: WeightMap | None = None
    """The map for refits. It is None once the build has been copied, as the folder then holds it."""
    draft: bool = False
    programs: Programs | None = None
    """What programs.json is to hold. Like `original`, it is None once the build has been copied."""
    original: Path | None = None
    """The folder of the original model."""

    def copy_to(self, folder: Path) -> None:
        # Not linked, since ONNX refuses external weights that have a second hard link.
        shutil.copytree(self.folder, folder, copy_function=shutil.copyfile)
        if self.weight_map:
            self.weight_map.write(folder)
            if self.candidate.backend != BASELINE and self.weight_map.parameters and self.original:
                weights = onnx_weights(self.original / MODEL_FILE)
                named = {each.weight: np.ascontiguousarray(weights[each.weight]) for each in self.weight_map.parameters}
                safetensors.numpy.save_file(named, folder / BASE_FILE)
        if not (programs := self.programs):
            return
        if programs.summary or programs.domain:
            (folder / PROGRAMS_FILE).write_text(programs.to_json())
        if programs.has_original and self.original and not programs.graph_is_original:
            shutil.copytree(self.original, folder / ORIGINAL_FOLDER, copy_function=shutil.copyfile)
            if programs.domain and programs.domain.own_rows:
                _set_rows_apart(folder / ORIGINAL_FOLDER / MODEL_FILE, programs.domain.own_rows)


def _set_rows_apart(path: Path, own_rows: Mapping[str, str]) -> None:
    """Gives every dynamic axis of these inputs its own name, since a runtime takes axes of one name for equal."""
    model = onnx.load(path, load_external_data=False)
    for value in (value for value in model.graph.input if value.name in own_rows):
        for index, axis in enumerate(value.type.tensor_type.shape.dim):
            if axis.dim_param:
                untie(model, [(value.name, index)])
    path.write_bytes(model.SerializeToString())


def recipe_of(context: TuningContext, candidate: Candidate) -> Recipe:
    return Recipe(
        device=context.device,
        precision=candidate.precision,
        batch_size=None if takes_any_rows(candidate.options) else candidate.rows_per_run,
        options=candidate.options,
        keep=candidate.keep,
        refittable=_refittable(tuple(refit.weights), context.model.path) if (refit := context.spec.refit) else (),
    )


@functools.cache
def _refittable(patterns: tuple[str, ...], model: Path) -> tuple[str, ...]:
    """A search makes a recipe for every trial that it looks at, and this reads the whole graph."""
    return tuple(chosen_weights(Refit(weights=list(patterns)), model))


def request_for(context: TuningContext, graph: Graph, candidate: Candidate) -> BuildRequest:
    return BuildRequest(
        model=context.model,
        device=context.device,
        graph=graph,
        candidate=candidate,
        folder=context.folder,
        shared=context.shared(candidate.backend),
        report=context.report,
    )


def rewriter_for(context: TuningContext, candidate: Candidate) -> Rewriter:
    return Rewriter(context.model, backend(candidate.backend).rewrites, context.graphs)


class Builder:
    """Rewrites, builds and loads candidates."""

    def __init__(self, context: TuningContext) -> None:
        self._context = context
        self.refit = RefitTrial(context, context.spec.refit) if context.spec.refit else None
        self._graphs = StepCache(context.graphs, context.model.info.facts.weight_bytes)
        self._checks: dict[Purpose, AccuracyCheck] = {}
        self._lacking: dict[tuple[str, Path], set[str]] = {}
        """The nodes that a back end has been found to lack, by that back end and the path of their graph."""

    def rewrite(self, candidate: Candidate) -> Graph:
        self._graphs.make_room()
        return rewriter_for(self._context, candidate).rewrite(recipe_of(self._context, candidate))

    def build(
        self, candidate: Candidate, *, refittable: bool = True, draft: bool = False, seconds: float = math.inf
    ) -> Build:
        """Builds a candidate. The result is refittable if the job asks for that, unless `refittable` is false."""
        self._graphs.make_room()
        context, weight_map = self._context, None
        rewriter = rewriter_for(context, candidate)
        recipe = recipe_of(context, candidate)
        recipe = recipe if refittable else recipe.replace(refittable=())
        if slower := slower_in_eight_bits(context, candidate, self._timed_layers):
            recipe = recipe.replace(keep=tuple(sorted({*recipe.keep, *slower})))
        graph = rewriter.rewrite(recipe)
        if slower and graph.precision is not candidate.precision:
            return self.build(in_fp16(candidate), refittable=refittable, draft=draft, seconds=seconds)
        built = candidate.without(graph.ineffective).replace(precision=graph.precision)
        if self.refit and refittable:
            weight_map = self.refit.weight_map(rewriter, recipe, graph)
        names = tuple(weight_map.slot_names) if weight_map else ()
        sizes = frequent_sizes(context, built)[: int(FIXED_PROGRAMS.value_in(built.options))]
        frequent = [inputs_at(context.model, Purpose.SEARCH, size) for size in sizes]
        request = request_for(context, graph, built)
        folder, programs = self._programs(
            replace(request, refittable=names, frequent=frequent, draft=draft, seconds=seconds)
        )
        if graph.assumes_values:
            programs = programs.replace(has_original=True, assumed=list(context.model.info.signature.values))
        if PACK_TOKENS.is_set_in(built.options):  # For rows that are empty or have gaps.
            programs = programs.replace(has_original=True)
        build = Build(folder, built, weight_map, draft, programs, context.model.path.parent)
        return self._serving(build, self._widest(build))

    @functools.cached_property
    def _of_fixed_noise(self) -> "Builder | None":
        context = fixed_noise_context(self._context)
        return Builder(context) if context else None

    def with_fixed_noise(self, built: Candidate, seconds: float = math.inf) -> "tuple[Builder, Build] | None":
        """Builds the same candidate from the model's copy with fixed noise. Returns the copy's builder, and the build.

        There is none if the model has no such copy, or if the copy does not come out as that candidate.
        """
        if not (builder := self._of_fixed_noise):
            return None
        try:
            build = builder.build(built, seconds=seconds)
        except CandidateError as error:
            logger.warning("%s cannot be built with fixed noise: %s", built, error)
            return None
        return (builder, build) if build.candidate == built else None

    def check_for(self, purpose: Purpose) -> AccuracyCheck:
        """Returns the check that this builder's engines have to pass."""
        if purpose not in self._checks:
            self._checks[purpose] = AccuracyCheck(self._context.model, purpose, self._context.spec.accuracy)
        return self._checks[purpose]

    def checked(self, build: Build, check: AccuracyCheck) -> Build:
        """Returns the build with the domain for which it has been found right, as it is to be published."""
        model, widest = self._context.model, self._widest(build)
        is_wider = widest != self._tuned_only(widest)
        if self._is_original(build) or not (model.calls.rungs or is_wider):
            return build
        domain = self._narrowed(build, check, widest)
        if fixed := self.with_fixed_noise(build.candidate):
            builder, copy = fixed
            found = builder._narrowed(copy, builder.check_for(Purpose.SEARCH), domain)
            domain = found.replace(values=domain.values | found.values)
        return self._serving(build, domain)

    def _narrowed(self, build: Build, check: AccuracyCheck, domain: Domain) -> Domain:
        model = self._context.model
        with self.open(build) as engine:
            finder = DomainFinder(model, engine, build.candidate.precision, check, self._context.spec.accuracy)
            # New weights would move the range of floats that a precision holds.
            return finder.narrowed(domain, with_floats=not build.weight_map)

    def _timed_layers(self, candidate: Candidate) -> list[TimedLayers]:
        graph = self.rewrite(candidate)
        request = request_for(self._context, graph, candidate.without(graph.ineffective))
        return backend(candidate.backend).time_layers(request)

    def _is_original(self, build: Build) -> bool:
        return build.candidate.backend == BASELINE and build.folder == build.original

    def _tuned_only(self, domain: Domain) -> Domain:
        dims = self._context.model.info.signature.dims
        return domain.replace(sizes={name: own.replace(tuned_max=dims[name].max) for name, own in domain.sizes.items()})

    def _widest(self, build: Build) -> Domain:
        """Returns the most that a build may take, before any check."""
        served = self._context.model.served
        if self._is_original(build):
            sizes = {name: own.replace(tuned_min=own.min, tuned_max=own.max) for name, own in served.sizes.items()}
            return served.replace(sizes=sizes)
        is_wide = backend(build.candidate.backend).builds_wide and not (build.programs and build.programs.parts)
        return served if is_wide else self._tuned_only(served)

    def _serving(self, build: Build, domain: Domain) -> Build:
        """Returns the build with this domain, and with the original model if any call is left to that."""
        programs = build.programs or Programs()
        if build.weight_map:  # A refit does not reach the original, so that cannot answer anything.
            sizes = {name: own.replace(min=own.tuned_min, max=own.tuned_max) for name, own in domain.sizes.items()}
            domain = Domain(sizes=sizes, values=domain.values)
        elif domain.needs_original:
            programs = programs.replace(has_original=True)
        if programs.has_original:
            tuned = [each for each in programs.summary if not each.is_original]
            original = Program(backend=BASELINE, sizes="any other", is_original=True)
            programs = programs.replace(
                summary=[*(tuned or [Program(backend=build.candidate.backend)]), original],
                graph_is_original=build.folder == build.original and not domain.own_rows,
            )
        is_plain = domain == Domain.of(self._context.model.info.signature.dims)
        return replace(build, programs=programs.replace(domain=None if is_plain else domain))

    def open(self, build: Build, use: Use = Use.TRIAL) -> Engine:
        context, rules = self._context, rules_for(self._context, build.candidate, use)
        request = LoadRequest(build.folder, build.candidate, draft=build.draft, profile=use is Use.PROFILE)
        return Engine(
            request,
            context.model.info.signature,
            context.device.kind,
            build.weight_map,
            rules,
            programs=build.programs,
            original=build.original,
        )

    def _programs(self, request: BuildRequest) -> tuple[Path, Programs]:
        """Builds the graph whole if the back end can, and else in parts."""
        key = request.candidate.backend, request.graph.path
        if key not in self._lacking:
            try:
                folder = backend(request.candidate.backend).build(request)
                return folder, programs_of(request, folder)
            except LackingNodesError as error:
                # A refit has to reach every weight, and ONNX Runtime cannot run a part that has neutral nodes.
                if request.refittable or any(
                    o.is_set_in(request.candidate.options) for o in (PACK_TOKENS, FIXED_CACHE)
                ):
                    raise
                self._lacking[key] = set(error.nodes)
        folder = build_in_parts(request, self._spanning_calls(request.candidate), self._lacking[key])
        return folder, Programs.read(folder)

    def _spanning_calls(self, candidate: Candidate) -> list[Arrays]:
        """Returns a batch at the usual sizes, and those at the ends of all that the candidate's build has to take."""
        model, rows = self._context.model, candidate.rows_per_run
        points = [ShapePoint.OPT, *(point for point in model.info.points if point is not ShapePoint.OPT)]
        counts = (rows,) if has_fixed_rows(candidate) else dict.fromkeys((rows, 1))
        return [inputs_at(model, Purpose.SEARCH, size_at(model, point, count)) for count in counts for point in points]
