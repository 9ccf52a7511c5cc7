"""From a candidate to files, and from files to a loaded engine."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from enginetune.api.spec import Precision
from enginetune.backends.base import Candidate, Workbench
from enginetune.backends.recipes import Recipes
from enginetune.backends.registry import backend
from enginetune.graph.recipe import Graph
from enginetune.graph.rewrite import rewrite
from enginetune.measure.refits import RefitTrial
from enginetune.refit.plan import PLAN_FILE, RefitPlan
from enginetune.runtime.engine import Engine


@dataclass(frozen=True)
class Build:
    folder: Path
    candidate: Candidate
    """With the precision that was really built."""
    refit_plan: RefitPlan | None = None
    """Until the build is copied, and the plan with it."""

    def copy_to(self, folder: Path) -> None:
        # Not linked, since ONNX refuses external weights that have a second hard link.
        shutil.copytree(self.folder, folder, copy_function=shutil.copyfile)
        if self.refit_plan:
            (folder / PLAN_FILE).write_text(self.refit_plan.to_json())


class Builder:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self.recipes = Recipes(bench)
        self.graphs = bench.folder / "graphs"
        self.refit = RefitTrial(bench, bench.spec.refit, self.graphs) if bench.spec.refit else None

    def rewrite(self, candidate: Candidate) -> Graph:
        return rewrite(self._bench.model, self.recipes.of(candidate), self.graphs)

    def build(self, candidate: Candidate, *, refittable: bool = True) -> Build:
        """It is refittable if the job asks for that, unless `refittable` is false."""
        graph = self.rewrite(candidate)
        # TF32 is a way to run an fp32 graph.
        on_tensor_cores = candidate.precision is Precision.TF32 and graph.precision is Precision.FP32
        built = candidate if on_tensor_cores else candidate.replace(precision=graph.precision)
        plan = self.refit.plan(self.recipes.of(candidate), graph) if self.refit and refittable else None
        return Build(
            backend(built.backend).build(self._bench, graph, built, plan.slot_names if plan else ()), built, plan
        )

    def open(self, build: Build) -> Engine:
        signature = self._bench.model.info.signature
        return Engine(build.folder, build.candidate, signature, self._bench.device.kind, build.refit_plan)
