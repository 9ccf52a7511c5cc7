"""Builds a candidate into files, loads those as an engine, and proves its refit where the job asks for one."""

import functools
import math
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from enginetune.api.figures import RefitFigures
from enginetune.api.spec import DeviceKind, Refit
from enginetune.backends.base import BuildRequest, LoadRequest
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import DYNAMIC_BATCH
from enginetune.backends.registry import backend
from enginetune.backends.rewriting.rewriter import Rewriter
from enginetune.graph.recipe import Graph, Recipe
from enginetune.model.prepared import Arrays, PreparedModel, Purpose
from enginetune.runtime.engine import Engine
from enginetune.runtime.refit.trace import chosen_weights, make_perturbed, trace
from enginetune.runtime.refit.weight_map import WEIGHT_MAP_FILE, WeightMap
from enginetune.runtime.refit.weights import onnx_weights
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.variants import Use, rules_for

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
            self._maps[graph.path] = trace(self._weights(self._perturbed), graph.path, perturbed_graph.path)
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

    def copy_to(self, folder: Path) -> None:
        # Not linked, since ONNX refuses external weights that have a second hard link.
        shutil.copytree(self.folder, folder, copy_function=shutil.copyfile)
        if self.weight_map:
            (folder / WEIGHT_MAP_FILE).write_text(self.weight_map.to_json())


def recipe_of(context: TuningContext, candidate: Candidate) -> Recipe:
    return Recipe(
        device=context.device,
        precision=candidate.precision,
        batch_size=None if DYNAMIC_BATCH.is_set_in(candidate.options) else candidate.rows_per_run,
        options=candidate.options,
        keep=candidate.keep,
        refittable=bool(context.spec.refit),
    )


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
    return Rewriter(context.model, backend(candidate.backend).rewrites, context.folder / "graphs")


class Builder:
    """Rewrites, builds and loads candidates."""

    def __init__(self, context: TuningContext) -> None:
        self._context = context
        self.refit = RefitTrial(context, context.spec.refit) if context.spec.refit else None

    def rewrite(self, candidate: Candidate) -> Graph:
        return rewriter_for(self._context, candidate).rewrite(recipe_of(self._context, candidate))

    def build(
        self, candidate: Candidate, *, refittable: bool = True, draft: bool = False, seconds: float = math.inf
    ) -> Build:
        """Builds a candidate. The result is refittable if the job asks for that, unless `refittable` is false."""
        context, weight_map = self._context, None
        rewriter = rewriter_for(context, candidate)
        recipe = recipe_of(context, candidate).replace(refittable=bool(self.refit) and refittable)
        graph = rewriter.rewrite(recipe)
        built = candidate.without(graph.ineffective).replace(precision=graph.precision)
        if self.refit and refittable:
            weight_map = self.refit.weight_map(rewriter, recipe, graph)
        names = tuple(weight_map.slot_names) if weight_map else ()
        request = replace(request_for(context, graph, built), refittable=names, draft=draft, seconds=seconds)
        return Build(backend(built.backend).build(request), built, weight_map, draft)

    def open(self, build: Build, use: Use = Use.TRIAL) -> Engine:
        context, rules = self._context, rules_for(self._context, build.candidate, use)
        request = LoadRequest(build.folder, build.candidate, draft=build.draft, profile=use is Use.PROFILE)
        return Engine(request, context.model.info.signature, context.device.kind, build.weight_map, rules)
