"""Chains of changes to a model, with the result of each link cached."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx_ir as ir

from enginetune.api.base import fingerprint
from enginetune.api.spec import DeviceKind
from enginetune.graph.cache import StepCache
from enginetune.graph.ir.shapes import Ranges, Shapes
from enginetune.graph.recipe import MODEL_FILE, WEIGHTS_FILE
from enginetune.model.prepared import PreparedModel

_LARGEST_INLINE_BYTES = 1024


@dataclass(frozen=True)
class GraphStage:
    """A model at some point of its rewriting. Nothing is built until its path is asked for."""

    cache: StepCache
    key: str
    path: Callable[[], Path]

    @classmethod
    def original(cls, model: PreparedModel, cache: Path) -> Self:
        # The folder stands for the examples, on which calibration depends.
        key = fingerprint(model.info, str(model.folder))
        return cls(StepCache(cache, model.info.facts.weight_bytes), key, lambda: model.path)

    def then(self, change: Callable[[ir.Model], object], *settings: object) -> "GraphStage":
        """Returns the stage after a change.

        The settings name the change, and hold everything that decides its result.
        """
        key = fingerprint(self.key, *settings)

        def write(folder: Path) -> None:
            graph = self.load()
            change(graph)
            save(graph, folder)

        return GraphStage(self.cache, key, lambda: self.cache.get(key, write) / MODEL_FILE)

    def load(self) -> ir.Model:
        return ir.load(self.path())


def save(model: ir.Model, folder: Path) -> Path:
    """Saves a model with its weights in a file of their own.

    That file has no 2 GB limit, and the next stage maps it instead of parsing it.
    """
    ir.save(model, folder / MODEL_FILE, external_data=WEIGHTS_FILE, size_threshold_bytes=_LARGEST_INLINE_BYTES)
    weights = folder / WEIGHTS_FILE
    if weights.exists() and not weights.stat().st_size:
        weights.unlink()
    return folder / MODEL_FILE


@dataclass(frozen=True)
class PassInput:
    """The input of a pass besides the graph. Its cache key is made of the same, so that cannot miss anything."""

    model: PreparedModel
    device: DeviceKind
    before: GraphStage
    """The graph as the phase found it, for calibration."""
    values: Mapping[str, str]
    """The values of the pass's own options, other than switches."""
    batch_size: int | None = None

    @property
    def ranges(self) -> Ranges:
        return self.model.ranges

    def shapes(self, graph: ir.Model) -> Shapes:
        return Shapes(graph, self.ranges)
