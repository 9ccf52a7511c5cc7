"""Removes the quirks of exporters from a graph without changing what it computes."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator

import onnx

_NO_NAME = re.compile(r"|\?|-1|None|\*")
_MOST_DEFAULTS = 8


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [
        graph
        for attribute in node.attribute
        for graph in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
    ]


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return list(nested(itertools.chain(model.graph.node, *(function.node for function in model.functions))))


def standard_opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def tidy(model: onnx.ModelProto, passed: Collection[str] = ()) -> list[str]:
    """Tidies the graph in place, and returns the inputs that were frozen at their defaults.

    An input that is in `passed` loses its default instead.
    """
    if not model.opset_import:
        model.opset_import.add(domain="", version=1)
    graph, inputs = model.graph, {value.name for value in model.graph.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in inputs.intersection(passed):
            del graph.initializer[index]
    defaults = [tensor.name for tensor in graph.initializer if tensor.name in inputs]
    # Old exporters list every weight among the inputs, and mean nothing by it.
    is_habit = model.ir_version < 4 or len(graph.initializer) == len(defaults) > 1
    _drop_weights_from_inputs(model)
    name_nodes(model)
    _name_axes(model)
    return [] if is_habit or len(defaults) > _MOST_DEFAULTS else defaults


def name_nodes(model: onnx.ModelProto) -> None:
    nodes = all_nodes(model)
    taken = {node.name for node in nodes}
    seen = {""}
    numbers = itertools.count()
    for node in nodes:
        if node.name in seen:
            node.name = next(name for number in numbers if (name := f"{node.op_type}_{number}") not in taken)
        seen.add(node.name)


def rename_axes(model: onnx.ModelProto, names: dict[str, str]) -> None:
    for value in itertools.chain(model.graph.input, model.graph.output, model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in names:
                axis.dim_param = names[axis.dim_param]


def _drop_weights_from_inputs(model: onnx.ModelProto) -> None:
    """Removes weights from the inputs. A runtime cannot fold a weight that a caller may override."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in weights:
            del graph.input[index]
    # Before IR version 4, every weight had to be an input.
    model.ir_version = max(model.ir_version, 4)


def _name_axes(model: onnx.ModelProto) -> None:
    graph = model.graph
    for value in itertools.chain(graph.input, graph.output, graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_value < 0 or (axis.HasField("dim_param") and _NO_NAME.fullmatch(axis.dim_param)):
                axis.Clear()
    for value in graph.input:
        for index, axis in enumerate(value.type.tensor_type.shape.dim):
            if not axis.WhichOneof("value"):
                axis.dim_param = f"{value.name}_dim{index}"
