"""Follows a tensor's values through a graph, to find what they decide there."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import onnx
import onnx.inliner
from onnx import numpy_helper

from enginetune.model.loading.tidy import nested, subgraphs

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_IGNORE_VALUES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}

# The inputs of each operator whose values set the shape of its output.
_SHAPE_SLOTS = {
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Unique"), (0,)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK", "Upsample"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (1,)),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


class Flow:
    """A view of a model with its functions inlined, its subgraphs opened and its shapes inferred."""

    def __init__(self, model: onnx.ModelProto) -> None:
        # Both fail on valid models that only a runtime understands. Less is known then, and the user is asked more.
        with suppress(Exception):
            model = onnx.inliner.inline_local_functions(model) if model.functions else model
        with suppress(Exception):
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        self.nodes = list(nested(model.graph.node))
        self.shapes: dict[str, list[int | str]] = {}
        self.uses: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._constants: dict[str, onnx.TensorProto] = {}
        self._feeds: dict[str, set[str]] = defaultdict(set)
        self._note_graph(model.graph)
        for node in self.nodes:
            self._note_node(node)

    def reach(self, names: Iterable[str]) -> set[str]:
        """Returns the tensors whose values depend on the values of these, themselves included."""
        reached = set(names)
        pending = list(reached)
        while pending:
            found = self._feeds[pending.pop()] - reached
            reached |= found
            pending += found
        return reached

    def shaping_node(self, names: Iterable[str]) -> onnx.NodeProto | None:
        """Finds a node at which the values of these tensors decide a shape, if there is one."""
        reached = self.reach(names)
        for node in self.nodes:
            if any(name in reached for slot, name in enumerate(node.input) if slot in self._shape_slots(node)):
                return node
        return None

    def random_values(self) -> list[str]:
        return [node.output[0] for node in self.nodes if node.op_type in RANDOM_OPERATORS]

    def hides_with_infinity(self) -> bool:
        """True if the graph holds minus infinity as a constant, or has an operator that masks with it."""
        numbers = (t for t in self._constants.values() if math.prod(t.dims) == 1 and t.data_location != t.EXTERNAL)
        floats = (numpy_helper.to_array(t) for t in numbers if t.data_type in (t.FLOAT, t.FLOAT16, t.DOUBLE))
        return any(node.op_type == "Attention" for node in self.nodes) or any(x.item() == -math.inf for x in floats)

    def integers(self, name: str) -> list[int] | None:
        """Returns the content of a small constant of an integer type."""
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return None
        array = numpy_helper.to_array(tensor)
        return [int(value) for value in array.flat] if array.dtype.kind in "iu" else None

    def _shape_slots(self, node: onnx.NodeProto) -> tuple[int, ...]:
        if node.op_type in ("If", "Loop"):
            shapes = [self.shapes.get(name, ["?"]) for name in node.output]
            # Inference makes up a name for each axis that it cannot tell.
            unknown = any(str(axis).startswith(("?", "unk__")) for shape in shapes for axis in shape)
            return (0, 1) if unknown else ()
        return _SHAPE_SLOTS.get(node.op_type, ())

    def _note_graph(self, graph: onnx.GraphProto) -> None:
        for value in (*graph.value_info, *graph.output, *graph.input):
            if value.type.tensor_type.HasField("shape"):
                self.shapes[value.name] = declared_shape(value)
        for tensor in graph.initializer:
            self.shapes[tensor.name] = list(tensor.dims)
            self._constants[tensor.name] = tensor

    def _note_node(self, node: onnx.NodeProto) -> None:
        inputs, outputs = [name for name in node.input if name], {name for name in node.output if name}
        for slot, name in enumerate(node.input):
            self.uses[name].append((node, slot))
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            self._constants[node.output[0]] = node.attribute[0].t
        for graph in subgraphs(node):
            self._note_graph(graph)
            for value in graph.output:
                self._feeds[value.name] |= outputs
            outputs |= {value.name for value in graph.input}
        if node.op_type not in _IGNORE_VALUES:
            for name in inputs:
                self._feeds[name] |= outputs


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    axes = value.type.tensor_type.shape.dim
    return [axis.dim_value if axis.HasField("dim_value") else axis.dim_param or "?" for axis in axes]
