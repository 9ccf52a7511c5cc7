"""Infers each tensor's type and shape before a run, and its content where no input decides that.

A size is a number or an expression in the model's named axes. ONNX's own inference loses track of those as soon as
a shape is computed in the graph, which exporters do before nearly every Reshape.
"""

import functools
import json
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
import sympy
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import CONTRIB, attribute, constant, kind, operands, subgraphs, typed
from enginetune.model.prepared import Array

Size: TypeAlias = Any
"""An int, or a SymPy expression."""
Shape: TypeAlias = tuple[Size, ...]
Ranges: TypeAlias = Mapping[str, tuple[int, int]]
"""The smallest and the largest size of named axes."""

REFITTABLE_KEY = "enginetune.refittable"
"""Where a graph's metadata lists the weights that a refit replaces. Nothing is computed from them ahead of a run."""

_COPYING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Computing a constant pays unless it is much larger than what it is made from.
_LARGEST_NEW_CONSTANT = 2**20
_LARGEST_SHAPE = 64
_MOST_COMBINATIONS = 2**22
_NEVER_CONSTANT = {
    *("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("DequantizeLinear", "QuantizeLinear"),
}
_INT8_PRODUCTS = {f"{CONTRIB}::DynamicQuantizeMatMul", f"{CONTRIB}::MatMulIntegerToFloat"}
_SHAPED_LIKE_FIRST_INPUT = {
    *(f"{CONTRIB}::{name}" for name in ("BiasGelu", "FastGelu", "Gelu", "RotaryEmbedding", "SkipLayerNormalization")),
    *(f"{CONTRIB}::{name}" for name in ("GroupQueryAttention", "MoE", "MultiHeadAttention")),
}


class Shapes:
    """Analyses a model's main graph, and fills in the element types that its values lack."""

    def __init__(
        self,
        model: ir.Model,
        ranges: Ranges | None = None,
        given: Mapping[str, Array] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        """`ranges` settle comparisons of sizes and slices such as table[:length].

        `given` has the values of some inputs, and `sizes` those of some named axes.
        """
        self._model = model
        self._ranges = ranges or {}
        self._refittable = set(json.loads(model.metadata_props.get(REFITTABLE_KEY, "[]")))
        self._sizes: dict[str, Size] = dict(sizes or {})
        self._shapes: dict[ir.Value, Shape] = {}
        self._contents: dict[ir.Value, Array] = {}
        for value in model.graph.inputs:
            if value.shape is not None:
                self._shapes[value] = tuple(d if isinstance(d, int) else self._size(d.value) for d in value.shape)
            if given and value.name in given:
                self._record(value, given[str(value.name)])
        for node in model.graph:
            self._visit(node)

    def branch(self, node: ir.Node) -> ir.Graph | None:
        """Returns the branch that an If takes in every call, if there is one."""
        condition = self._content(node.inputs[0]) if kind(node) == "If" else None
        if condition is None or condition.dtype == object:
            return None
        return node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()

    def of(self, value: ir.Value | None) -> Shape | None:
        if value is not None and value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self._shapes.get(value) if value is not None else None

    def rank(self, value: ir.Value | None) -> int | None:
        shape = self.of(value)
        return None if shape is None else len(shape)

    def same(self, first: ir.Value, second: ir.Value) -> bool:
        return self.of(first) is not None and self.of(first) == self.of(second)

    def computed(self, value: ir.Value) -> Array | None:
        """Returns the content of a node's output, if it is the same on every run."""
        content = self._contents.get(value)
        return content if content is not None and content.dtype != object else None

    def _content(self, value: ir.Value | None) -> Array | None:
        return self._contents[value] if value in self._contents else constant(value)

    def _size(self, name: str | None) -> Size:
        name = name or f"?{len(self._sizes)}"
        if name not in self._sizes:
            # Unlike an input's axis, a size that the data decides can be zero.
            sign = {"nonnegative": True} if name.startswith("?") else {"positive": True}
            self._sizes[name] = sympy.Symbol(name, integer=True, **sign)
        return self._sizes[name]

    def _visit(self, node: ir.Node) -> None:
        if kind(node) == "If":
            return self._visit_branches(node)
        if node.domain or subgraphs(node):
            return self._visit_opaque(node)
        self._infer(node)
        if not node.inputs or node.inputs[0] is None:
            return None
        if (shape := self._symbolic_shape(node)) is not None:
            self._shapes[node.outputs[0]] = tuple(_plain(size) for size in shape)
        elif node.op_type == "Slice":
            self._keep_unsliced(node)
        if node.op_type in ("Shape", "Size") and (shape := self.of(node.inputs[0])) is not None:
            part = shape[attribute(node, "start", 0) : attribute(node, "end")]
            self._record(node.outputs[0], np.array(part if node.op_type == "Shape" else math.prod(shape), object))
        elif self._is_constant(node):
            self._evaluate(node)
        return None

    def _is_constant(self, node: ir.Node) -> bool:
        changing = () if node.op_type in _COPYING else self._refittable  # A refit finds the copies of a weight.
        return all(
            v in self._contents or (v.const_value is not None and v.name not in changing) for v in operands(node)
        )

    def _keep_unsliced(self, node: ir.Node) -> None:
        """ONNX forgets every size of a Slice whose bounds it does not know."""
        before, after, axes = (
            self.of(node.inputs[0]),
            self.of(node.outputs[0]),
            self._content([*node.inputs, None, None, None][3]),
        )
        if before and after and axes is not None and axes.dtype != object:
            sliced = {axis % len(before) for axis in axes.ravel().tolist()}
            self._shapes[node.outputs[0]] = tuple((after if n in sliced else before)[n] for n in range(len(before)))

    def _visit_branches(self, node: ir.Node) -> None:
        """An output has the sizes on which the branches that can be taken agree."""
        branches = [taken] if (taken := self.branch(node)) is not None else subgraphs(node)
        for inner in (inner for branch in branches for inner in branch):
            self._visit(inner)
        for output, *results in zip(node.outputs, *(branch.outputs for branch in branches), strict=True):
            if output.type is None:
                typed(output, results[0])
            shapes = [shape for result in results if (shape := self.of(result)) is not None]
            if len(shapes) == len(results) and len(set(map(len, shapes))) == 1:
                axes = zip(*shapes, strict=True)
                self._shapes[output] = tuple(sizes[0] if len(set(sizes)) == 1 else self._size(None) for sizes in axes)
            if taken is not None and (content := self._content(results[0])) is not None:
                self._contents[output] = content

    def _holds(self, comparison: Callable[[Any, Any], Any], first: Size, second: Size) -> bool:
        """Returns how two sizes compare in every call. Raises TypeError if that depends on the call."""
        difference = sympy.sympify(first - second)
        symbols = list(difference.free_symbols)
        spans = [self._ranges.get(symbol.name) for symbol in symbols]
        sizes = [np.arange(span[0], span[1] + 1) for span in spans if span]
        if len(sizes) < len(symbols) or math.prod(map(len, sizes)) > _MOST_COMBINATIONS:
            return bool(sympy.Eq(difference, 0) if comparison is operator.eq else comparison(difference, 0))
        answers = np.unique(comparison(sympy.lambdify(symbols, difference, "numpy")(*np.ix_(*sizes)), 0))
        if len(answers) > 1:
            raise TypeError("it depends on the sizes")
        return bool(answers[0])

    def _visit_opaque(self, node: ir.Node) -> None:
        if node.outputs[0].type is None and kind(node) in _typed_like_first_input():
            typed(node.outputs[0], operands(node)[0])
        shape = self.of(node.inputs[0]) if node.inputs else None
        if shape is None:
            return
        if node.domain == neutral.DOMAIN:
            # Attention's rows are as wide as its values.
            like = self.of(node.inputs[2]) if kind(node) in (neutral.ATTENTION, neutral.PACKED_ATTENTION) else shape
            if like is not None and kind(node) != neutral.SHORTLIST:
                self._shapes[node.outputs[0]] = (*shape[:-1], *like[-1:])
        elif kind(node) in _SHAPED_LIKE_FIRST_INPUT and len(node.outputs) in (1, 3, 4):
            # Only these three inputs tell that an attention node's values are as wide as its queries.
            if node.op_type != "MultiHeadAttention" or (self.of([*node.inputs, None, None][2]) or ())[2:] == shape[2:]:
                self._shapes[node.outputs[0]] = shape
            if node.op_type == "SkipLayerNormalization":
                self._shapes[node.outputs[-1]] = shape
        elif kind(node) == f"{CONTRIB}::Attention" and (weight := self.of(node.inputs[1])):
            self._shapes[node.outputs[0]] = (*shape[:-1], attribute(node, "qkv_hidden_sizes", [weight[1] // 3])[-1])
        elif kind(node) in _INT8_PRODUCTS and (weight := self.of(node.inputs[1])) and len(weight) == 2:
            self._shapes[node.outputs[0]] = (*shape[:-1], weight[-1])
        elif kind(node) == f"{CONTRIB}::MatMulNBits":
            self._shapes[node.outputs[0]] = (*shape[:-1], attribute(node, "N"))

    def _infer(self, node: ir.Node) -> None:
        types, data = {}, {}
        for value in operands(node):
            if not isinstance(value.type, ir.TensorType):
                return
            shape = self.of(value)
            dims = None if shape is None else [self._dimension(size) for size in shape]
            types[str(value.name)] = onnx.helper.make_tensor_type_proto(value.type.dtype, dims)
            small = dims is not None and _is_static(dims) and math.prod(dims) <= _LARGEST_SHAPE
            if small and (content := self._content(value)) is not None and content.dtype != object:
                data[str(value.name)] = onnx.numpy_helper.from_array(content)
        try:
            schema = onnx.defs.get_schema(node.op_type, self._model.opset_imports[""])
            opsets = [onnx.helper.make_opsetid("", self._model.opset_imports[""])]
            proto = ir.serde.serialize_node(node)
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return
        for output in node.outputs:
            tensor = found.get(str(output.name), onnx.TypeProto()).tensor_type
            if tensor.elem_type and output.type is None:
                output.dtype = ir.DataType(tensor.elem_type)
            if tensor.HasField("shape"):
                self._shapes[output] = tuple(
                    dim.dim_value if dim.HasField("dim_value") else self._size(dim.dim_param)
                    for dim in tensor.shape.dim
                )

    def _dimension(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        name = size.name if size.is_Symbol else f"={size}"
        self._sizes[name] = size
        return name

    def _symbolic_shape(self, node: ir.Node) -> Shape | None:
        """Returns the output's shape, for the operators that read it from an input."""
        if node.op_type not in ("ConstantOfShape", "Expand", "Flatten", "Range", "Reshape", "Slice"):
            return None
        shape = self.of(node.inputs[0])
        if node.op_type == "Flatten" and shape is not None:
            axis = attribute(node, "axis", 1)
            return math.prod(shape[:axis]), math.prod(shape[axis:])
        first = 0 if node.op_type in ("ConstantOfShape", "Range") else 1
        contents = [self._content(value) for value in node.inputs[first:]]
        given: list[Any] = [content.tolist() for content in contents if content is not None]
        if not given or len(given) < len(contents):
            return None
        match node.op_type:
            case "ConstantOfShape":
                return tuple(given[0])
            case "Range" if given[0] == 0 and given[2] == 1 and _is_size(given[1]):
                return (given[1],)
            case "Expand" if shape is not None:
                return self._broadcast(shape, tuple(given[0]))
            case "Reshape" if shape is not None:
                return self._reshaped(shape, given[0], bool(attribute(node, "allowzero", 0)))
            case "Slice" if shape is not None and len(given) >= 3 and given[3:] in ([], [[1]]) and given[0] == [0]:
                [end], [axis] = given[1:3]
                if not isinstance(end, int) and self._fits(end, shape[axis]):
                    return tuple(end if index == axis % len(shape) else size for index, size in enumerate(shape))
        return None

    def _reshaped(self, shape: Shape, target: list[Size], allow_zero: bool) -> Shape:
        """A size that may turn out to be 0 or -1 then means something else, unless it is the axis's own."""
        sizes = [shape[axis] if size == 0 and not allow_zero else size for axis, size in enumerate(target)]
        pairs = ((size, shape[axis : axis + 1]) for axis, size in enumerate(sizes))
        sizes = [n if isinstance(n, int) or n.is_positive or (n,) == own else self._size(None) for n, own in pairs]
        if -1 in sizes:
            rest = sympy.sympify(math.prod(shape)) / math.prod(size for size in sizes if size != -1)
            sizes[sizes.index(-1)] = rest if rest.is_integer else self._size(None)
        return tuple(sizes)

    def _fits(self, size: Size, room: Size) -> bool:
        return bool(size == room or (isinstance(room, int) and self._ranges.get(str(size), (0, math.inf))[1] <= room))

    def _broadcast(self, first: Shape, second: Shape) -> Shape:
        rank = max(len(first), len(second))
        pairs = zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True)
        return tuple(a if b in (1, a) else b if a == 1 else self._size(None) for a, b in pairs)

    def _evaluate(self, node: ir.Node) -> None:
        shapes = [self.of(output) for output in node.outputs]
        room = max(_LARGEST_NEW_CONSTANT, sum(math.prod(self.of(value) or ()) for value in operands(node)))
        if node.op_type in _NEVER_CONSTANT or any(
            s is None or not _is_static(s) or math.prod(s) > room for s in shapes
        ):
            return
        contents = [self._content(value) for value in node.inputs]
        try:
            if any(content is not None and content.dtype == object for content in contents):
                if comparison := _COMPARISONS.get(node.op_type):
                    results = [np.vectorize(functools.partial(self._holds, comparison), [bool])(*contents)]
                else:
                    results = [SIZE_ARITHMETIC[node.op_type](node, *contents)]
            else:
                # A graph, not a lone node, since the evaluator heeds the operator set only for graphs.
                feeds = {str(v.name): c for v, c in zip(node.inputs, contents, strict=True) if v is not None}
                outputs = [onnx.ValueInfoProto(name=output.name) for output in node.outputs]
                graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "constant", [], outputs)
                with np.errstate(all="ignore"):
                    results = list(
                        ReferenceEvaluator(graph, opsets={"": self._model.opset_imports[""]}).run(None, feeds)
                    )
        except Exception:
            return  # What cannot be worked out here is left to the runtime.
        for output, result, shape in zip(node.outputs, results, shapes, strict=True):
            if np.shape(result) == shape:
                self._record(output, np.asarray(result))

    def _record(self, value: ir.Value, content: Array) -> None:
        if value.dtype is None or value.dtype == ir.DataType.STRING:
            return
        self._shapes[value] = content.shape
        if content.dtype == object:
            content = np.array([_plain(item) for item in content.flat], object).reshape(content.shape)
            if not _is_static(content.flat):
                self._contents[value] = content
                return
        self._contents[value] = content.astype(value.dtype.numpy(), copy=False)


@functools.cache
def _typed_like_first_input() -> set[str]:
    return {
        f"{CONTRIB}::{schema.name}"
        for schema in get_all_operator_schema()
        if schema.domain == CONTRIB and schema.inputs and schema.inputs[0].typeStr == schema.outputs[0].typeStr
    }


def _plain(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer | np.integer) else size


def _is_static(sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _is_size(number: Size) -> bool:
    return bool(sympy.sympify(number).is_integer and sympy.sympify(number).is_nonnegative)


def _axes(node: ir.Node, given: Array | None) -> tuple[int, ...] | None:
    axes = attribute(node, "axes") if given is None else given.tolist()
    return None if axes is None else tuple(axes)


def _slice(_: ir.Node, sizes: Array, start: Array, end: Array, axis: Any = None, step: Any = None) -> Array:
    (_length,) = sizes.shape
    return sizes[int(start[0]) : int(end[0]) : 1 if step is None else int(step[0])]


def _cast(node: ir.Node, sizes: Array) -> Array:
    if attribute(node, "to") not in (ir.DataType.INT64, ir.DataType.INT32):
        raise TypeError("no longer a size")
    return sizes


def _rounded_down(function: Callable[[Size, int], Size]) -> Callable[..., Any]:
    """Extends a division to sizes. It needs a size that is not negative, as ONNX rounds towards zero."""

    def one(size: Size, divisor: Size) -> Size:
        if not (_is_size(size) and isinstance(divisor, int | np.integer) and divisor > 0):
            raise TypeError("not a size")
        return function(sympy.sympify(size), int(divisor))

    return lambda _, sizes, divisors: np.frompyfunc(one, 2, 1)(sizes, divisors)


_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Div": _rounded_down(operator.floordiv),
    "Gather": lambda node, sizes, at: np.asarray(np.take(sizes, at, attribute(node, "axis", 0)), object),
    "Identity": lambda _, sizes: sizes,
    "Mod": _rounded_down(operator.mod),
    "Mul": lambda _, a, b: a * b,
    "Reshape": lambda _, sizes, shape: sizes.reshape(shape),
    "Slice": _slice,
    "Squeeze": lambda node, sizes, axes=None: np.squeeze(sizes, _axes(node, axes)),
    "Sub": lambda _, a, b: a - b,
    "Unsqueeze": lambda node, sizes, axes=None: np.expand_dims(sizes, _axes(node, axes) or ()),
    "Where": lambda _, condition, a, b: np.where(condition, a, b),
}
"""The operators that graphs compute sizes with, on arrays of objects."""
