"""Reads and changes a graph: the few moves that every rewrite is made of."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir import neutral
from enginetune.model.prepared import Array

CONTRIB = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""


def kind(node: ir.Node | None) -> str:
    """Returns the operator, written as in ModelFacts.operators."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if kind(node) in kinds else None


def sole_reader(value: ir.Value, *kinds: str) -> ir.Node | None:
    """Returns the node that reads a value, if it is of one of these kinds and nothing else needs the value."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and kind(readers[0]) in kinds and not value.is_graph_output() else None


def is_private(value: ir.Value) -> bool:
    """True if a value may change meaning along with the one node that reads it."""
    return len(value.uses()) == 1 and not value.is_graph_output()


def constant(value: ir.Value | None) -> Array | None:
    return value.const_value.numpy() if value is not None and value.const_value is not None else None


def scalar(value: ir.Value | None) -> float | None:
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def split_constant(node: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """Returns the variable and the constant operand of a commutative node that has one of each."""
    if node is None:
        return None
    first, second = operands(node)
    if (first.const_value is None) == (second.const_value is None):
        return None
    return (first, second) if first.const_value is None else (second, first)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def typed(value: ir.Value, like: ir.Value) -> ir.Value:
    """Gives a new value the element type of another, for where ONNX cannot infer it."""
    value.type = copy.copy(like.type)
    return value


class Editor:
    """Adds nodes and constants under names that are new, and the same on every run."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._node_names = {node.name for node in model.graph.all_nodes()}
        self.value_names = set[str | None]()
        for graph in model.graphs():
            values = [*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)]
            self.value_names |= {value.name for value in values}

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def nodes(self, *kinds: str) -> Iterator[ir.Node]:
        """Yields the main graph's nodes of these kinds, as they were before any change."""
        return iter([node for node in self.model.graph if kind(node) in kinds])

    def constant(self, array: Array, name: str | None) -> ir.Value:
        tensor = ir.Tensor(np.require(array, requirements="C"), name=_fresh(name, self.value_names))
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def integers(self, numbers: Sequence[int]) -> ir.Value:
        return self.constant(np.array(numbers, np.int64), "ints_" + "_".join(map(str, numbers)))

    def set_constant(self, node: ir.Node, index: int, array: Array) -> None:
        """Gives a node a new weight, under the old name unless another node still needs that."""
        old = node.inputs[index] if index < len(node.inputs) else None
        node.resize_inputs(max(index + 1, len(node.inputs)))
        if old is not None and is_private(old):
            old.const_value = ir.Tensor(np.require(array, requirements="C"), name=old.name)
            old.dtype, old.shape = old.const_value.dtype, ir.Shape(array.shape)
        else:
            node.replace_input_with(index, self.constant(array, old.name if old else f"{node.name}/{index}"))

    def add(self, near: ir.Node, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a node that is named after a neighbour, and returns its output. Shapes works out its type."""
        domain, _, op_type = operator.rpartition("::")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        name = _fresh(f"{near.name}/{op_type}", self._node_names)
        output = self.value(name)
        assert near.graph is not None
        near.graph.insert_before(near, ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=name))
        return output

    def fuse(self, last: ir.Node, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a node that stands for several, and takes over the name and the readers of the last of them."""
        result = typed(self.add(last, operator, *inputs, **attributes), operands(last)[0])
        node = result.producer()
        assert node is not None
        node.name, last.name = last.name, node.name
        self.replace(last.outputs[0], result)
        return result

    def value(self, name: str | None) -> ir.Value:
        return ir.Value(name=_fresh(name, self.value_names))

    def reshape(self, near: ir.Node, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.add(near, "Reshape", value, self.integers(shape))

    def replace(self, old: ir.Value, new: ir.Value, *, but: ir.Node | None = None) -> None:
        """Makes everything that reads a node's output read another value. The graph's outputs keep their names."""
        for reader, index in tuple(old.uses()):
            if reader is not but:
                reader.replace_input_with(index, new)
        if not old.is_graph_output():
            return
        graph, maker = old.graph, old.producer()
        assert graph is not None
        assert maker is not None
        if new.producer() is None or new.is_graph_output() or new.graph is not graph:
            new = self.add(maker, "Identity", new)
        old.name, new.name = new.name, old.name
        new.type, new.shape = copy.copy(old.type), old.shape
        for index, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[index] = new

    def replace_all(self, results: Mapping[ir.Value, ir.Value]) -> None:
        """Replaces each value, and finishes."""
        for old, new in results.items():
            self.replace(old, new)
        self.finish()

    def finish(self) -> None:
        """Puts the nodes in order, and drops what nothing needs any more."""
        self.model.graph.sort()
        _drop_unused(self.model.graph)
        if all(node.domain != neutral.DOMAIN for node in self.model.graph):
            self.model.opset_imports.pop(neutral.DOMAIN, None)


def _fresh(wanted: str | None, taken: set[str | None]) -> str:
    name, number = wanted or "value", 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name


def _drop_unused(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(output.uses() or output.is_graph_output() for output in node.outputs):
            for body in subgraphs(node):
                _drop_unused(body)
            continue
        for inner in (inner for body in subgraphs(node) for inner in body.all_nodes()):
            inner.resize_inputs(0)
        graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output() and not value.is_graph_input():
            del graph.initializers[name]
