"""Cuts a graph into parts that run in turn: those that a back end compiles, and those with the nodes it lacks."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import attribute, kind, made_by, operands, subgraphs
from enginetune.graph.ir.shapes import Shapes
from enginetune.model.inputs.flow import RANDOM_OPERATORS

_HEAVY = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# Without a heavy node, fewer than this gain less by being compiled than a further part costs.
_FEWEST_NODES = 12
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class GraphPart:
    """Nodes that run together. They read the graph's inputs, and the outputs of earlier parts."""

    is_compiled: bool
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    lacking: list[str]
    """The operators of those of its nodes that the back end lacks."""


class Cut:
    """A graph in as few parts as the nodes that a back end lacks allow.

    No part hands sizes to another, since they would arrive as data. Each part works out anew the sizes that it needs.
    """

    def __init__(self, model: ir.Model, lacking: Collection[str]) -> None:
        self.model, self.shapes = model, Shapes(model)
        self._lacking = {node for node in model.graph if node.name in lacking}
        self._rest = set(self._lacking)
        self._repeated = self._repeated_nodes()
        self.data_dependent = self._data_dependent_values()
        """The values whose shapes may depend on the data."""
        self.parts = self._parts()
        while light := [part for part in self.parts if part.is_compiled and self._is_light(part)]:
            self._rest.update(node for part in light for node in part.nodes)
            self.parts = self._parts()

    def extracted(self, part: GraphPart, *, in_fp32: bool = False) -> ir.Model:
        """Returns a part as a model of its own. Its inputs still need their shapes."""
        graph = ir.convenience.extract(self.model.graph, part.inputs, part.outputs)
        for output in graph.outputs:
            output.shape = None
        if all(node.domain != neutral.DOMAIN for node in graph):
            graph.opset_imports.pop(neutral.DOMAIN, None)
        model = ir.Model(graph, ir_version=self.model.ir_version)
        if in_fp32:
            widen(model)
        return model

    def _repeated_nodes(self) -> set[ir.Node]:
        """Finds the nodes that every part which needs them runs itself: those that give sizes, or no tensors."""
        repeated: set[ir.Node] = set()
        sizes: set[ir.Node | None] = set()
        for node in self.model.graph:
            is_settled = all(value.const_value is not None or value.producer() in sizes for value in _reads(node))
            if node not in self._rest and ((is_settled and not draws_noise(node)) or kind(node) in ("Shape", "Size")):
                sizes.add(node)
            is_sequence = any(isinstance(value.type, ir.SequenceType | ir.OptionalType) for value in node.outputs)
            if (node in sizes or is_sequence) and not any(value.is_graph_output() for value in node.outputs):
                repeated.add(node)
        return repeated

    def _data_dependent_values(self) -> set[ir.Value]:
        found: set[ir.Value] = set()
        for node in self.model.graph:
            reads = _reads(node)
            given = {symbol for value in reads for symbol in self._symbols(value)}
            for value in node.outputs:
                is_unknown = self.shapes.of(value) is None
                is_new = node in self._rest and (is_unknown or not self._symbols(value) <= given)
                if is_new or (found.intersection(reads) and (is_unknown or self._symbols(value))):
                    found.add(value)
            if node in self._repeated and found.intersection(reads):
                found.update(node.outputs)
        return found

    def _symbols(self, value: ir.Value) -> set[object]:
        return {s for size in self.shapes.of(value) or () if not isinstance(size, int) for s in size.free_symbols}

    def _sources(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        """Returns the tensors that these nodes read, directly or through nodes that are repeated."""
        found: dict[ir.Value, None] = {}
        pending, seen = list(nodes), set()
        for node in pending:
            for value in _reads(node):
                if (maker := value.producer()) not in self._repeated:
                    found.update({value: None} if value.const_value is None else {})
                elif maker and maker not in seen:
                    seen.add(maker)
                    pending.append(maker)
        return list(found)

    def _parts(self) -> list[GraphPart]:
        """Each node joins the first part that can have it. Parts with even numbers are compiled."""
        numbers: dict[ir.Node | None, int] = defaultdict(int)
        groups: dict[int, list[ir.Node]] = defaultdict(list)
        for node in self.model.graph:
            numbers[node] = max((numbers[value.producer()] for value in _reads(node)), default=0)
            if node not in self._repeated:
                numbers[node] += (numbers[node] + (node in self._rest)) % 2
                groups[numbers[node]].append(node)
        parts: list[GraphPart] = []
        needed = set(self.model.graph.outputs)
        for number, nodes in sorted(groups.items(), reverse=True):
            made = {value: None for node in nodes for value in node.outputs}
            inputs = [value for value in self._sources(nodes) if value not in made]
            lacking = sorted({kind(node) for node in self._lacking.intersection(nodes)})
            parts.insert(0, GraphPart(not number % 2, nodes, inputs, [v for v in made if v in needed], lacking))
            needed.update(inputs)
        return parts

    def _is_light(self, part: GraphPart) -> bool:
        if any(node.op_type in _HEAVY or node.domain == neutral.DOMAIN for node in part.nodes):
            return False
        return len(part.nodes) < _FEWEST_NODES or bool(self.data_dependent.intersection(part.inputs))


def draws_noise(node: ir.Node) -> bool:
    """True for a random operator, a Dropout that may be training, and a branch or a loop with one of those."""
    if kind(node) == "Dropout" and len(node.inputs) > 2 and (flag := node.inputs[2]) is not None:
        while copy := made_by(flag, "Identity"):
            flag = operands(copy)[0]
        return (is_training := ir.convenience.get_const_tensor(flag)) is None or bool(is_training.numpy().any())
    return kind(node) in RANDOM_OPERATORS or any(draws_noise(each) for body in subgraphs(node) for each in body)


def _reads(node: ir.Node) -> list[ir.Value]:
    """Returns a node's inputs, and the values of its own graph that its branches or its body read."""
    inner = (value for body in subgraphs(node) for each in body.all_nodes() for value in operands(each))
    return [*operands(node), *(value for value in inner if value.graph is node.graph)]


def widen(model: ir.Model) -> None:
    """Turns all 16-bit floats into fp32, for a runtime that has no kernels for them."""
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)):
            if value.dtype in _HALVES:
                value.type = ir.TensorType(ir.DataType.FLOAT)
                if value.const_value is not None:
                    value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
        for node in graph:
            if kind(node) == "Cast" and attribute(node, "to") in _HALVES:
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
            if kind(node) == "ConstantOfShape" and (fill := attribute(node, "value")) and fill.dtype in _HALVES:
                node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.numpy().astype(np.float32)))
