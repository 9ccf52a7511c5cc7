"""Works out how much time each node saves in a lower precision, which is what a repair pays for keeping it."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from enginetune.api.figures import LayerTime
from enginetune.graph.ir.edit import operands, sole_reader, split_constant
from enginetune.graph.ir.shapes import Shapes

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ACTIVATIONS = ("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Tanh")
# What ONNX Runtime appends to the name of a node or of its output, when it replaces that node.
_RENAMED = re.compile(r"(_token_\d+|_nchwc|_quant)+$")
# A layer that seems to save nothing may have been timed at a busy moment. It is taken to save this share of what its
# multiplications promise, which also lets the errors order such layers.
_LEAST_SHARE = 0.1


def saved_in_profiles(
    graph: ir.Model, nodes: Sequence[ir.Node], lowered: Sequence[LayerTime], kept: Sequence[LayerTime]
) -> dict[str, float]:
    """Returns the milliseconds that each layer saves, from the profiles of a graph with all and with none lowered.

    Layers of equal shapes get their median, which a busy moment does not move. One that a profile lacks is left out.
    """
    shapes, layers = Shapes(graph), [node for node in nodes if node.op_type in _LAYERS]
    narrow, wide = (_by_layer(layers, profile) for profile in (lowered, kept))
    # The products of one input share the rounding of it, and often one kernel.
    groups: dict[object, list[ir.Node]] = defaultdict(list)
    for node in layers:
        groups[node.inputs[0] if node.op_type in ("Gemm", "MatMul") else node].append(node)
    alike: dict[object, list[list[ir.Node]]] = defaultdict(list)
    for group in groups.values():
        if narrow.keys() & group and wide.keys() & group:
            alike[tuple(_form(shapes, node) for node in group)].append(group)
    saved: dict[str, float] = {}
    for equals in alike.values():
        ms = statistics.median(sum(wide.get(node, 0) - narrow.get(node, 0) for node in group) for group in equals)
        for group in equals:
            work = [_multiplications(shapes, node) for node in group]
            saved |= {str(node.name): ms * own / sum(work) for node, own in zip(group, work, strict=True)}
    return saved


def costs_of_keeping(graph: ir.Model, nodes: Sequence[ir.Node], saved: Mapping[str, float]) -> dict[str, float]:
    """Returns a positive cost for each node: the time that it saves, in any one unit.

    A layer that was not measured saves as much for each multiplication as the others do. Keeping a layer's bias or
    activation splits that layer's kernel, and so costs as much as the layer. Any other node costs the median.
    """
    shapes = Shapes(graph)
    work = {node: _multiplications(shapes, node) for node in nodes if node.op_type in _LAYERS}
    measured = {node: max(saved[str(node.name)], 0) for node in work if node.name in saved}
    if not any(measured.values()):
        measured = {}
    rate = sum(measured.values()) / sum(map(work.__getitem__, measured)) if measured else 1
    costs = {
        part: max(measured.get(layer, rate * own), _LEAST_SHARE * rate * own)
        for layer, own in work.items()
        for part in _with_epilogue(layer)
    }
    usual = statistics.median(costs.values()) if costs else 1
    return {str(node.name): costs.get(node, usual) for node in nodes}


def _by_layer(layers: Sequence[ir.Node], profile: Sequence[LayerTime]) -> dict[ir.Node, float]:
    """Adds up each layer's kernels. A runtime names a kernel after one of the nodes in it, or after that one's output.

    The nodes that a rewrite adds for a layer have its name, then a slash and their own.
    """
    parts = [(part, layer) for layer in layers for part in _with_epilogue(layer)]
    owners = {part.outputs[0].name: layer for part, layer in parts} | {part.name: layer for part, layer in parts}
    times: dict[ir.Node, float] = defaultdict(float)
    for kernel in profile:
        name = kernel.name if kernel.name in owners else _RENAMED.sub("", kernel.name)
        while name and name not in owners:
            name = name.rpartition("/")[0]
        if name:
            times[owners[name]] += kernel.ms
    return dict(times)


def _with_epilogue(layer: ir.Node) -> list[ir.Node]:
    """Lists a layer with the bias and the activation that a runtime may compute in its kernel."""
    parts = [layer]
    if (bias := sole_reader(layer.outputs[0], "Add")) and split_constant(bias):
        parts.append(bias)
    if activation := sole_reader(parts[-1].outputs[0], *_ACTIVATIONS):
        parts.append(activation)
    return parts


def _form(shapes: Shapes, node: ir.Node) -> object:
    """Returns a key that is equal for layers that do the same work. A shape that is unknown equals no other."""
    sizes = [shapes.of(value) for value in (*operands(node)[:2], node.outputs[0])]
    return node if None in sizes else (node.op_type, *sizes)


def _multiplications(shapes: Shapes, node: ir.Node) -> int:
    """Estimates the multiplications of a MatMul or a convolution, for one row."""
    pixels = (shapes.of(node.outputs[0]) or ())[2:] if node.op_type == "Conv" else ()
    sizes = (*(shapes.of(operands(node)[1]) or ()), *pixels)
    return max(1, math.prod(size for size in sizes if isinstance(size, int)))
