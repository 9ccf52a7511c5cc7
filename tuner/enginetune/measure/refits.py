"""Proves and times the refit of a candidate."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from enginetune.api.figures import RefitFigures
from enginetune.api.spec import DeviceKind, Refit
from enginetune.backends.base import Workbench
from enginetune.graph.recipe import Graph, Recipe
from enginetune.graph.rewrite import rewrite
from enginetune.measure.accuracy import AccuracyReport
from enginetune.measure.gate import Gate
from enginetune.model.prepared import Arrays, PreparedModel, Purpose
from enginetune.refit.choice import chosen_weights
from enginetune.refit.plan import RefitPlan
from enginetune.refit.trace import trace
from enginetune.refit.twin import make_twin
from enginetune.refit.weights import onnx_weights
from enginetune.runtime.engine import Engine

_REPEATS = 3


class RefitTrial:
    def __init__(self, bench: Workbench, refit: Refit, graphs: Path) -> None:
        self._bench = bench
        self._graphs = graphs
        self._names = chosen_weights(refit, bench.model.path)
        self._plans: dict[Path, RefitPlan] = {}

    @functools.cached_property
    def _twin(self) -> PreparedModel:
        return make_twin(self._bench.model, self._names, self._bench.folder / "twin")

    def plan(self, recipe: Recipe, graph: Graph) -> RefitPlan:
        if graph.path not in self._plans:
            twin_graph = rewrite(self._twin, recipe, self._graphs)
            self._plans[graph.path] = trace(self._weights(self._twin), graph.path, twin_graph.path)
        return self._plans[graph.path]

    def prove(
        self, engine: Engine, purpose: Purpose, check: Callable[[Gate], AccuracyReport]
    ) -> tuple[AccuracyReport, RefitFigures]:
        """Give the engine the twin's weights and gate it against the twin, then give it its own back."""
        weights = self._weights(self._twin)
        placed = _on_gpu(weights) if engine.device is DeviceKind.CUDA else weights
        engine.refit(placed)
        accuracy = check(Gate(self._twin, purpose))
        seconds = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            engine.refit(placed)
            seconds.append(time.perf_counter() - started)
        engine.refit(self._weights(self._bench.model))
        return accuracy, RefitFigures(weights=len(weights), time_ms=round(1000 * statistics.median(seconds), 3))

    def _weights(self, model: PreparedModel) -> Arrays:
        everything = onnx_weights(model.path)
        return {name: everything[name] for name in self._names}


def _on_gpu(weights: Arrays) -> Mapping[str, object]:
    from enginetune.device.cuda import Buffer, Stream
    from enginetune.device.transfer import upload

    stream = Stream()
    tensors = {name: Buffer.holding(array.shape, array.dtype) for name, array in weights.items()}
    for name, tensor in tensors.items():
        upload(weights[name], tensor, stream)
    stream.wait()
    return tensors
