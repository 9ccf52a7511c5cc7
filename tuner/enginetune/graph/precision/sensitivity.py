"""Simulates on the CPU how much each node, alone in a lower precision, disturbs a model's outputs.

Each node gets a copy in the lower precision, and a switch that chooses which of the two feeds the rest of the graph.
"""

import math
import statistics
import time
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, constant, kind
from enginetune.graph.precision.half import rounded
from enginetune.graph.precision.lowering import Half, Lowering, Quantizer
from enginetune.graph.precision.probe import open_probe
from enginetune.model.prepared import Array, Purpose
from enginetune.model.reference.scales import Scales

_EXAMPLES = 2
_MOST_SWITCHED = 64


def node_errors(
    lowering: Lowering, names: list[str], deadline: float, weights: Sequence[float] = ()
) -> dict[str, float]:
    """Returns the relative error of the outputs for each of the named nodes that is in the main graph.

    One run gives each node's error in its own output. The worst are then followed to the model's outputs, one run each,
    until the deadline. For the others that is estimated.
    """
    graph, wanted = lowering.stage.load(), set(names)
    nodes = [node for node in graph.graph if node.name in wanted and node.outputs[0].dtype == ir.DataType.FLOAT]
    if not nodes:
        return {}
    every = lowering.model.examples(Purpose.CALIBRATION)
    count, examples = len(graph.graph.outputs), every[:_EXAMPLES]
    switches, own_errors = _add_lowered_copies(lowering, graph, nodes)
    with open_probe(graph, own_errors, lowering.stage) as session:
        outputs = [output.name for output in session.get_outputs()]

        def run(switched: int | None, fetched: list[str]) -> list[list[Array]]:
            setting = {switches.name: np.arange(len(nodes)) == switched}
            return [session.run(fetched, example.inputs | setting) for example in examples]

        exact = run(None, outputs)
        own = np.nan_to_num(np.max([results[count:] for results in exact], axis=0), nan=math.inf, posinf=math.inf)
        followed: dict[int, float] = {}
        weighed = [(i, weight) for i, weight in enumerate(weights or [1] * count) if weight]
        scales = [Scales([each.outputs[name] for each in every]) for name in every[0].outputs]
        for index in np.argsort(-own, kind="stable")[:_MOST_SWITCHED].tolist():
            if time.monotonic() > deadline:
                break
            runs = zip(run(index, outputs[:count]), exact, strict=True)
            followed[index] = max(
                weight * _error(got[i], want[i], scales[i]) for got, want in runs for i, weight in weighed
            )
    ratios = [error / own[i] for i, error in followed.items() if 0 < own[i] < math.inf and error < math.inf]
    reach = (statistics.median(ratios) if ratios else 1) or 1
    return {str(node.name): float(followed.get(index, own[index] * reach)) for index, node in enumerate(nodes)}


def _error(got: Array, want: Array, scales: Scales) -> float:
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind != "f":
        return float(np.mean(got != want)) if want.size else 0
    finite = np.isfinite(want)
    with np.errstate(all="ignore"):
        error = np.linalg.norm(got[finite] - want[finite]) / (np.linalg.norm(want[finite]) + 1e-30)
    return max(float(error), scales.error(got, want)) if np.isfinite(error) else math.inf


def _add_lowered_copies(lowering: Lowering, graph: ir.Model, nodes: list[ir.Node]) -> tuple[ir.Value, list[ir.Value]]:
    """Returns the input that holds the switches, and each copy's relative error."""
    editor = Editor(graph)
    switches = ir.val(editor.value("switches").name, ir.DataType.BOOL, [len(nodes)])
    graph.graph.inputs.append(switches)
    half = lowering.dtype if isinstance(lowering, Half) else None
    copies = {_lowered_copy(editor, node, half): node for node in nodes}
    # Outputs for now, so that the copies outlast the clean-up after quantizing, and their results can be found.
    count = len(graph.graph.outputs)
    for lowered in copies:
        result = _through(editor, lowered, lowered.outputs[0], half)
        result.dtype = ir.DataType.FLOAT
        graph.graph.outputs.append(result)
    if isinstance(lowering, Quantizer):
        lowering.quantize(graph, copies)
    results = [graph.graph.outputs.pop() for _ in range(len(graph.graph.outputs) - count)][::-1]
    editor, errors = Editor(graph), []
    for index, (node, result) in enumerate(zip(nodes, results, strict=True)):
        exact = node.outputs[0]
        switch = editor.add(node, "Gather", switches, editor.constant(np.array(index), "switch"))
        chosen = editor.add(node, "Where", switch, result, exact)
        editor.replace(exact, chosen, but=chosen.producer())
        gap, size = (
            editor.add(node, "ReduceL2", v, keepdims=0) for v in (editor.add(node, "Sub", result, exact), exact)
        )
        tiny = editor.constant(np.array(1e-30, np.float32), "tiny")
        errors.append(editor.add(node, "Div", gap, editor.add(node, "Add", size, tiny)))
    return switches, errors


def _lowered_copy(editor: Editor, node: ir.Node, half: ir.DataType | None) -> ir.Node:
    inputs = [_through(editor, node, v, half) if v and v.dtype == ir.DataType.FLOAT else v for v in node.inputs]
    output = editor.add(node, kind(node), *inputs, **node.attributes)
    output.dtype = ir.DataType.FLOAT
    lowered = output.producer()
    assert lowered is not None
    return lowered


def _through(editor: Editor, near: ir.Node, value: ir.Value, half: ir.DataType | None) -> ir.Value:
    """Returns a copy of a value, rounded to `half` if that is given. The CPU would compute a 16-bit node in fp32."""
    if (array := constant(value)) is not None:
        return editor.constant(rounded(array, half).astype(np.float32), value.name) if half else value
    if half is None:
        copy = editor.add(near, "Identity", value)
    else:
        copy = editor.add(near, "Cast", editor.add(near, "Cast", value, to=half), to=ir.DataType.FLOAT)
    copy.dtype = ir.DataType.FLOAT
    return copy
