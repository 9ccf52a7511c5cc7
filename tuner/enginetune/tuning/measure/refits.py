"""Proves and times the refit of a candidate."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from enginetune.api.figures import RefitFigures
from enginetune.api.spec import DeviceKind, Refit
from enginetune.backends.context import TuningContext
from enginetune.backends.rewriting.rewriter import Rewriter
from enginetune.graph.recipe import Graph, Recipe
from enginetune.model.prepared import Arrays, PreparedModel, Purpose
from enginetune.runtime.engine import Engine
from enginetune.runtime.refit.choice import chosen_weights
from enginetune.runtime.refit.trace import make_perturbed, trace
from enginetune.runtime.refit.weight_map import WeightMap
from enginetune.runtime.refit.weights import onnx_weights
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.accuracy_check import AccuracyCheck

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
