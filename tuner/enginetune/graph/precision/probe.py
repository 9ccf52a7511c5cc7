"""Runs a graph in fp32 on the CPU, to measure the ranges of its tensors."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from enginetune.api.base import fingerprint
from enginetune.graph.ir.edit import Editor, operands
from enginetune.graph.stages import GraphStage, save
from enginetune.model.prepared import Array, PreparedModel, Purpose

_MOST_EXAMPLES = 32
_AXES_AS_INPUT_OPSET = 18


@dataclass(frozen=True)
class Range:
    """The lowest and the highest number that a tensor held."""

    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)


@contextmanager
def open_probe(graph: ir.Model, watched: Sequence[ir.Value], stage: GraphStage) -> Iterator[Any]:
    """Opens a session that computes the graph exactly as written, and has the watched values as further outputs."""
    for value in watched:
        value.dtype = ir.DataType.FLOAT
        graph.graph.outputs.append(value)
    graph.graph.sort()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # This order reduces each tensor right after it is made, so that it can be freed.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory(dir=stage.cache.folder, suffix=".draft") as folder:
        yield ort.InferenceSession(save(graph, Path(folder)), options, providers=["CPUExecutionProvider"])


def reduce(editor: Editor, near: ir.Node, operator: str, value: ir.Value, axis: int) -> ir.Value:
    """Adds ReduceMax or ReduceMin, which keeps the axis."""
    if editor.opset >= _AXES_AS_INPUT_OPSET:
        return editor.add(near, operator, value, editor.integers([axis]))
    return editor.add(near, operator, value, axes=[axis])


def ranges(model: PreparedModel, stage: GraphStage) -> dict[str, Range]:
    """Returns the range of each fp32 tensor of the main graph over the calibration examples, by name."""

    def watch(editor: Editor) -> dict[str, ir.Value]:
        nodes = {value: node for node in editor.model.graph for value in (*operands(node), *node.outputs)}
        return {
            str(value.name): editor.add(node, "Concat", *_extremes(editor, node, value), axis=0)
            for value, node in nodes.items()
            if value.name and value.dtype == ir.DataType.FLOAT and value.const_value is None
        }

    return {name: Range(-low, high) for name, (low, high) in _largest(model, stage, watch, "ranges").items()}


def _extremes(editor: Editor, near: ir.Node, value: ir.Value) -> list[ir.Value]:
    flat = editor.reshape(near, value, [-1])
    return [editor.add(near, "Neg", editor.add(near, "ReduceMin", flat)), editor.add(near, "ReduceMax", flat)]


def channel_peaks(model: PreparedModel, stage: GraphStage, widths: Mapping[str, int]) -> dict[str, Array]:
    """Returns the largest magnitude at each index of the last axis, for the named tensors of these widths."""

    def watch(editor: Editor) -> dict[str, ir.Value]:
        nodes = {value: node for node in editor.model.graph for value in operands(node) if value.name in widths}
        peaks = {}
        for value, node in nodes.items():
            rows = editor.reshape(node, editor.add(node, "Abs", value), [-1, widths[str(value.name)]])
            peaks[str(value.name)] = reduce(editor, node, "ReduceMax", rows, 0)
        return peaks

    found = _largest(model, stage, watch, "channels", dict(widths)) if widths else {}
    return {name: np.array(peaks, np.float32) for name, peaks in found.items()}


def _largest(
    model: PreparedModel, stage: GraphStage, watch: Callable[[Editor], dict[str, ir.Value]], *settings: object
) -> dict[str, list[float]]:
    def write(folder: Path) -> None:
        graph = stage.load()
        watched = watch(Editor(graph))
        names = [value.name for value in watched.values()]
        with open_probe(graph, list(watched.values()), stage) as session:
            runs = [session.run(names, one.inputs) for one in model.examples(Purpose.CALIBRATION)[:_MOST_EXAMPLES]]
        largest = {name: np.fmax.reduce([run[i] for run in runs]).ravel().tolist() for i, name in enumerate(watched)}
        (folder / "largest.json").write_text(json.dumps(largest))

    folder = stage.cache.get(fingerprint(stage.key, *settings), write)
    return dict(json.loads((folder / "largest.json").read_text()))
