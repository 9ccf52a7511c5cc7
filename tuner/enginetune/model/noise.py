"""Makes a copy of a model whose random nodes give the same values in every call, so that its answers can be compared.

The copy still runs each random node, and adds zero times its result to the fixed values. So nothing folds those into
weights, and a back end cuts and fuses the copy as it does the model.
"""

import itertools
from collections.abc import Iterator, MutableSequence

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from enginetune.model.inputs.flow import RANDOM_OPERATORS, Flow
from enginetune.model.loading.tidy import all_nodes, name_nodes, nested, standard_opset, subgraphs
from enginetune.model.prepared import Array

# The fixed values repeat after this many. It is a prime, so that no two rows of a usual size get the same ones.
_PERIOD = 4093
_SLICE_BY_INPUTS_OPSET, _ALLOW_ZERO_OPSET = 10, 14


def guard_dropouts(model: onnx.ModelProto) -> None:
    """Gives the mask of each Dropout that may be training a reader. ONNX Runtime removes one whose mask has none."""
    read = {name for node in all_nodes(model) for name in node.input} | {value.name for value in model.graph.output}
    off = _false_constants(model)
    for nodes in _node_lists(model):
        for index, node in reversed(list(enumerate(nodes))):
            if _may_train(node, off) and not read.intersection(filter(None, node.output[1:])):
                result, dropped = node.output[0], f"{node.output[0]}/dropped"
                mask = "".join(node.output[1:]) or f"{result}/mask"
                node.output[:] = [dropped, mask]
                nodes.insert(index + 1, helper.make_node("Where", [mask, dropped, dropped], [result]))
    name_nodes(model)


def with_fixed_noise(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Returns the copy, or None if the noise cannot be fixed. It reads the model's own external weights."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    try:
        copy = onnx.inliner.inline_local_functions(copy) if copy.functions else copy
        types = _element_types(onnx.shape_inference.infer_shapes(copy).graph)
    except Exception:  # Both fail on valid models that only a runtime understands, and their errors have no base.
        return None
    off, seeds = _false_constants(copy), itertools.count()

    def is_random(node: onnx.NodeProto) -> bool:
        return (node.op_type in RANDOM_OPERATORS and not node.domain) or _may_train(node, off)

    drawn = {node.output[0] for node in all_nodes(copy) if is_random(node)}
    if not drawn or not drawn <= types.keys() or _loops_until_lucky(copy, drawn):
        return None
    for nodes in _node_lists(copy):
        for index, node in reversed(list(enumerate(nodes))):
            if is_random(node):
                added = _FixedNode(node, types[node.output[0]], next(seeds), standard_opset(copy)).nodes
                for each in reversed(added):
                    nodes.insert(index + 1, each)
    name_nodes(copy)
    return copy


class _FixedNode:
    """Makes the nodes that follow a random one and take over the names of its outputs."""

    def __init__(self, node: onnx.NodeProto, element_type: int, seed: int, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._node, self._type, self._opset, self._names = node, element_type, opset, list(node.output)
        self._attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self._draws = np.random.RandomState(seed)  # Unlike NumPy's newer generators, it is the same in every release.
        node.output[:] = [name and f"{name}/drawn" for name in self._names]
        drawn = self._cast(node.output[0], TensorProto.FLOAT)
        nothing = self._add("Mul", drawn, self._constant(np.zeros((), np.float32)))
        # Sums in fp32 would round doubles, but alike on both sides of the comparison.
        self._add("Cast", self._add("Add", self._values(), nothing), to=element_type, output=self._names[0])

    def _values(self) -> str:
        """Returns the node's result for one draw, in fp32."""
        node, attribute = self._node, self._attributes.get
        if node.op_type.startswith("RandomNormal"):
            values = self._draws.normal(attribute("mean", 0), abs(attribute("scale", 1)), _PERIOD)
            return self._shaped_like(node.output[0], values)
        if node.op_type.startswith("RandomUniform"):
            values = self._draws.uniform(attribute("low", 0), attribute("high", 1), _PERIOD)
            return self._shaped_like(node.output[0], values)
        source = self._cast(node.input[0], TensorProto.FLOAT)
        if node.op_type == "Multinomial":  # The highest score after Gumbel noise is a draw from their softmax.
            scores = self._add("Reshape", source, self._integers(0, 1, -1))
            scores = self._add("Tile", scores, self._integers(1, attribute("sample_size", 1), 1))
            scores = self._add("Add", scores, self._shaped_like(scores, self._draws.gumbel(size=_PERIOD)))
            return self._cast(self._add("ArgMax", scores, axis=2, keepdims=0), TensorProto.FLOAT)
        uniform = self._shaped_like(node.output[0], self._draws.uniform(size=_PERIOD))
        if node.op_type == "Bernoulli":
            return self._cast(self._add("Less", uniform, source), TensorProto.FLOAT)
        return self._dropped(source, uniform)

    def _dropped(self, source: str, uniform: str) -> str:
        _, ratio, is_training = self._node.input
        ratio = self._cast(ratio, TensorProto.FLOAT) if ratio else self._constant(np.array(0.5, np.float32))
        ratio = self._add("Mul", ratio, self._cast(is_training, TensorProto.FLOAT))
        mask = self._add("Not", self._add("Less", uniform, ratio), output="".join(self._names[1:]))
        kept = self._add("Mul", source, self._cast(mask, TensorProto.FLOAT))
        return self._add("Div", kept, self._add("Sub", self._constant(np.ones((), np.float32)), ratio))

    def _shaped_like(self, tensor: str, values: Array) -> str:
        """Repeats the values until they fill the shape of a tensor."""
        size = self._add("Reshape", self._add("Size", tensor), self._integers(1))
        # One more than is needed, since some runtimes divide integers in fp32.
        repeats = self._add("Add", self._add("Div", size, self._integers(_PERIOD)), self._integers(2))
        repeated = self._add("Tile", self._constant(values.astype(np.float32)), repeats)
        if self._opset >= _SLICE_BY_INPUTS_OPSET:
            enough = self._add("Slice", repeated, self._integers(0), size)
        else:
            ones = self._add("ConstantOfShape", size, value=numpy_helper.from_array(np.ones(1, np.float32)))
            enough = self._add("Gather", repeated, self._add("NonZero", ones))
        if self._opset >= _ALLOW_ZERO_OPSET:
            return self._add("Reshape", enough, self._add("Shape", tensor), allowzero=1)
        return self._add("Reshape", enough, self._add("Shape", tensor))

    def _add(self, operator: str, *inputs: str, output: str = "", **attributes: object) -> str:
        output = output or f"{self._names[0]}/fixed_{len(self.nodes)}"
        self.nodes.append(node := helper.make_node(operator, inputs, [output]))
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        return output

    def _cast(self, tensor: str, element_type: int) -> str:
        return self._add("Cast", tensor, to=element_type)

    def _constant(self, array: Array) -> str:
        return self._add("Constant", value=numpy_helper.from_array(array))

    def _integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))


def _may_train(node: onnx.NodeProto, false_constants: set[str]) -> bool:
    return node.op_type == "Dropout" and not node.domain and "".join(node.input[2:]) not in {"", *false_constants}


def _false_constants(model: onnx.ModelProto) -> set[str]:
    nodes = all_nodes(model)
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
    flags = {
        name: each for name, each in tensors.items() if each.data_type == TensorProto.BOOL and not each.external_data
    }
    found = {name for name, flag in flags.items() if not numpy_helper.to_array(flag).any()}
    for node in nodes:  # An exporter that finds a constant twice passes the first one on.
        found.update(node.output if node.op_type == "Identity" and node.input[0] in found else ())
    return found


def _node_lists(model: onnx.ModelProto) -> Iterator[MutableSequence[onnx.NodeProto]]:
    """Yields the nodes of each graph and function, the inner ones first."""
    yield from reversed([graph.node for node in all_nodes(model) for graph in subgraphs(node)])
    yield from (function.node for function in model.functions)
    yield model.graph.node


def _element_types(graph: onnx.GraphProto) -> dict[str, int]:
    graphs = [graph, *(inner for node in nested(graph.node) for inner in subgraphs(node))]
    values = (value for each in graphs for value in (*each.value_info, *each.output))
    return {value.name: value.type.tensor_type.elem_type for value in values if value.type.tensor_type.elem_type}


def _loops_until_lucky(model: onnx.ModelProto, drawn: set[str]) -> bool:
    """True if a Loop's own noise may decide when it ends. With the same values in each round, it might never end."""
    flow = Flow(model)
    for body in (subgraphs(node)[0] for node in flow.nodes if node.op_type == "Loop"):
        own = drawn.intersection(name for node in nested(body.node) for name in node.output)
        if own and body.output[0].name in flow.reach([*own, *(value.name for value in body.input[2:])]):
            return True
    return False
