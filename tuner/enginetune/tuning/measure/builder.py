"""Builds a candidate into files, and loads those as an engine."""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from enginetune.backends.base import BuildRequest, LoadRequest
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import DYNAMIC_BATCH
from enginetune.backends.registry import backend
from enginetune.backends.rewriting.rewriter import Rewriter
from enginetune.graph.recipe import Graph, Recipe
from enginetune.runtime.engine import Engine
from enginetune.runtime.refit.weight_map import WEIGHT_MAP_FILE, WeightMap
from enginetune.tuning.measure.refits import RefitTrial
from enginetune.tuning.measure.variants import Use, rules_for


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
