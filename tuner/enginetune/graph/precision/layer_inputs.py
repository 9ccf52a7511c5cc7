"""Samples the rows that each MatMul and convolution multiplies by its weight, from the calibration examples."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginetune.api.base import fingerprint
from enginetune.graph.ir.edit import attribute, operands
from enginetune.graph.precision.probe import open_probe
from enginetune.graph.precision.quantize import quantizable
from enginetune.graph.precision.rounding import LayerInputs
from enginetune.graph.stages import GraphStage
from enginetune.model.prepared import Array, PreparedModel, Purpose

_FEWEST_ROWS, _MOST_ROWS, _DISK_BYTES = 256, 4096, 2**29
# The correlations of a wider layer would take seconds to factor, and more samples than there are.
_WIDEST = 5120


def layer_inputs(
    model: PreparedModel, stage: GraphStage, nodes: Mapping[ir.Node, ir.Node]
) -> dict[ir.Node, LayerInputs]:
    """Returns mapped rows for each node, from the node of the stage that it maps to. Grouped convolutions have none.

    A row's values are in the order of `weight_columns`.
    """
    folder = stage.cache.get(fingerprint(stage.key, "layer inputs"), lambda draft: _write(model, stage, draft))
    files = {node: folder / _key(like) for node, like in nodes.items() if _is_sampled(like)}
    return {
        node: LayerInputs(np.memmap(file, np.float32, "r").reshape(-1, _width(nodes[node])), stage.cache, str(file))
        for node, file in files.items()
        if file.stat().st_size
    }


def _write(model: PreparedModel, stage: GraphStage, folder: Path) -> None:
    graph, examples, random = stage.load(), model.examples(Purpose.CALIBRATION), np.random.default_rng(0)
    if not (layers := {_key(node): node for node in quantizable(graph, static=True) if _is_sampled(node)}):
        return
    affordable = _DISK_BYTES // (4 * sum(map(_width, layers.values())))
    count = math.ceil(min(max(affordable, _FEWEST_ROWS), _MOST_ROWS) / len(examples))
    sources = list(dict.fromkeys(operands(node)[0] for node in layers.values()))
    with open_probe(graph, [value for value in sources if not value.is_graph_output()], stage) as session:
        for example in examples:
            arrays = dict(zip(sources, session.run([value.name for value in sources], example.inputs), strict=True))
            for key, node in layers.items():
                with (folder / key).open("ab") as file:
                    _rows(node, arrays[operands(node)[0]], count, random).tofile(file)


def _rows(node: ir.Node, array: Array, count: int, random: np.random.Generator) -> Array:
    kernel, dilations = _window(node)
    if kernel:
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        padded = np.pad(array, [(0, 0), (0, 0), *((span // 2, span // 2) for span in spans)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, array.ndim)))
        steps = [1] * array.ndim + dilations
        array = np.moveaxis(windows[tuple(slice(None, None, step) for step in steps)], 1, -1)
    places = array.shape[: -1 - len(kernel)]
    total = math.prod(places)
    chosen = np.unravel_index(random.choice(total, min(count, total), replace=False), places) if places else ()
    return np.asarray(array[chosen]).reshape(-1, _width(node))


def _is_sampled(node: ir.Node) -> bool:
    return attribute(node, "group", 1) == 1 and 0 < _width(node) <= _WIDEST


def _key(node: ir.Node) -> str:
    """Returns a name that is the same for all layers that read the same rows."""
    return fingerprint(operands(node)[0].name, _window(node))


def _window(node: ir.Node) -> tuple[list[int], list[int]]:
    kernel = _weight_shape(node)[2:]
    return kernel, list(attribute(node, "dilations", [1] * len(kernel)))


def _width(node: ir.Node) -> int:
    shape = _weight_shape(node)
    return math.prod(shape[1:]) if node.op_type == "Conv" or attribute(node, "transB", 0) else shape[0]


def _weight_shape(node: ir.Node) -> list[int]:
    weight = operands(node)[1].const_value
    assert weight is not None
    return list(weight.shape.numpy())
