"""Cuts all that depends on the length of a cache out of a decoder, into a small graph for the host."""

import base64
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from enginetune.backends.caches import size_input
from enginetune.backends.inductor.caching.sizes import Samples, Term
from enginetune.backends.inductor.caching.tracing import NoCacheError
from enginetune.graph.cut import widen
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import Editor, kind, operands
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.precision.half import unrounded

# These read a size from an operand, which a compiled program would have to know ahead.
_SIZED_BY_OPERANDS = ("ConstantOfShape", "Expand", "Pad", "Range", "Reshape", "Slice", "Split", "Tile", "Trilu")
_ARITHMETIC, _PICKING = ("Add", "Sub", "Mul"), ("Gather", "Slice")
# Tables of positions and of masks stay below this. More is a part of the model itself, which the host is too slow for.
_MOST_BYTES = 1 << 26


class Sizes:
    """Makes tensors of sizes from the sizes of the call's named axes, each of which is an input for now."""

    def __init__(self, editor: Editor, samples: Samples, lengths: Collection[str]) -> None:
        self.samples, self.lengths, self._editor = samples, set(lengths), editor
        self._first = editor.model.graph[0]
        self.inputs: dict[str, ir.Value] = {}
        self._made: dict[object, ir.Value] = {}
        self._terms: dict[ir.Value, Sequence[Term]] = {}

    def detach_from_tensors(self) -> None:
        """Has no node measure a tensor, and no size that is free of the caches' lengths be worked out from them."""
        graph, dependent = self._editor.model.graph, set[ir.Value]()
        for node in list(graph):
            terms = self.samples.sizes_in(node.outputs[0]) if len(node.outputs) == 1 else None
            is_free = terms and not any(term.names & self.lengths for term in terms)
            sources = [value for value in operands(node) if value in dependent or self.samples.has_length(value)]
            if terms and (kind(node) in ("Shape", "Size") or (sources and is_free and self._is_exact(node, sources))):
                made = self.tensor(terms, is_scalar=self.samples.shapes[0].rank(node.outputs[0]) == 0)
                self._editor.replace(node.outputs[0], made)
                dependent |= set() if is_free else {made}
            elif sources:
                dependent.update(node.outputs)

    def _is_exact(self, node: ir.Node, sources: Sequence[ir.Value]) -> bool:
        """Returns whether three samples tell a node's result at every length. They do not for `length % 16 == 15`."""
        is_plain = kind(node) in _ARITHMETIC or (kind(node) in _PICKING and sources == operands(node)[:1])
        known = ((self._terms.get(value) or self.samples.sizes_in(value) or ()) for value in sources)
        return is_plain and all(any(term.names & self.lengths for term in terms) for terms in known)

    def tensor(self, terms: Sequence[Term], *, is_scalar: bool = False) -> ir.Value:
        if (key := (*terms, is_scalar)) not in self._made:
            editor, parts = self._editor, list(map(self._size, terms))
            made = editor.add(self._first, "Concat", *parts, axis=0)
            made = editor.add(self._first, "Squeeze", made) if is_scalar else made
            made.dtype, made.shape = ir.DataType.INT64, ir.Shape([] if is_scalar else [len(terms)])
            self._made[key], self._terms[made] = made, terms
        return self._made[key]

    def _size(self, term: Term) -> ir.Value:
        factors = [self._folded("Add", map(self._axis, part)) for part in term.parts]
        return self._folded("Mul", factors + [self._axis(term.factor)] * (term.factor != 1 or not factors))

    def _folded(self, operator: str, values: Iterable[ir.Value]) -> ir.Value:
        result, *rest = values
        for value in rest:
            result = self._editor.add(self._first, operator, result, value)
            result.dtype = ir.DataType.INT64
        return result

    def _axis(self, axis: str | int) -> ir.Value:
        if isinstance(axis, int):
            return self._editor.integers([axis])
        if axis not in self.inputs:
            self.inputs[axis] = ir.val(size_input(axis), ir.DataType.INT64, [1])
            self._editor.model.graph.inputs.append(self.inputs[axis])
        return self.inputs[axis]


def split_prelude(editor: Editor, sizes: Sizes, biases: Sequence[ir.Value], caches: Collection[str]) -> str | None:
    """Leaves the graph with the prelude's results as inputs, and returns the prelude in base 64, if there is one."""
    graph = editor.model.graph
    outputs = list(graph.outputs)
    graph.outputs.extend(biases)
    editor.finish()
    on_host = _dependent_values(graph, sizes)
    needed = _ancestors(outputs, on_host)
    handed = [value for node in graph for value in node.outputs if value in needed and value in on_host]
    # The model's own inputs have the same names in both graphs, and none with a length may reach the program.
    if any(value in on_host for value in (*outputs, *(each for each in graph.inputs if each in needed))):
        raise NoCacheError
    hosted = _ancestors([*biases, *handed], ())
    if any(value.name in caches for value in needed | hosted):
        raise NoCacheError
    prelude = _serialized(editor.model, [*biases, *handed], hosted) if biases or handed else None

    for bias in biases:
        graph.outputs.remove(bias)
    for value in handed:
        name, value.name = value.name, editor.value(value.name).name
        graph.inputs.append(given := ir.Value(name=name, type=value.type, shape=_declared(value, sizes.samples)))
        editor.replace(value, given)
    editor.finish()
    _measure_inputs(editor, sizes, caches)
    return prelude


def _dependent_values(graph: ir.Graph, sizes: Sizes) -> set[ir.Value]:
    """Returns the values that the host computes. They end where a length has become floats of a shape without it."""
    has_length = sizes.samples.has_length
    found = {*filter(has_length, graph.inputs), *(sizes.inputs[axis] for axis in sizes.lengths & sizes.inputs.keys())}
    for node in graph:
        if found.intersection(operands(node)) and (
            kind(node) in _SIZED_BY_OPERANDS
            or any(map(has_length, (*operands(node), *node.outputs)))
            or not all(value.dtype and value.dtype.is_floating_point() for value in node.outputs)
        ):
            found.update(node.outputs)
    return found


def _ancestors(values: Iterable[ir.Value], ends: Collection[ir.Value]) -> set[ir.Value]:
    found, pending = set[ir.Value](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += operands(node) if (node := value.producer()) and value not in ends else ()
    return found


def _declared(value: ir.Value, samples: Samples) -> ir.Shape:
    if value.shape is not None and samples.shapes[0].of(value) is None:
        return value.shape
    terms = samples.axes_of(value)
    if terms is None or any(
        term.parts and (term.factor, len(term.names), len(term.parts)) != (1, 1, 1) for term in terms
    ):
        raise NoCacheError
    return ir.Shape([term.names.pop() if term.parts else term.factor for term in terms])


def _serialized(model: ir.Model, outputs: Sequence[ir.Value], values: Collection[ir.Value]) -> str:
    weights = sum(value.const_value.nbytes for value in values if value.const_value is not None)
    if weights > _MOST_BYTES or any((node := v.producer()) and node.domain == neutral.DOMAIN for v in values):
        raise NoCacheError
    prelude = model.clone()
    graph, names = prelude.graph, {value.name for value in values}
    by_name = {value.name: value for node in graph for value in node.outputs}
    graph.outputs[:] = [by_name[value.name] for value in outputs]
    Editor(prelude).finish()
    graph.inputs[:] = [value for value in graph.inputs if value.name in names]
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.const_value = ir.tensor(np.array(value.const_value.numpy()), name=value.name)
    hiding = [value for value in graph.initializers.values() if value.dtype == ir.DataType.FLOAT16]
    widen(prelude)
    for value in hiding:
        assert value.const_value is not None
        value.const_value = ir.tensor(unrounded(value.const_value.numpy()), name=value.name)
    for value in (value for node in graph for value in node.outputs):
        value.shape = None
    prelude.metadata_props.clear()
    return base64.b64encode(ir.to_proto(prelude).SerializeToString()).decode()


def _measure_inputs(editor: Editor, sizes: Sizes, caches: Collection[str]) -> None:
    """Has the program take its sizes from its own inputs, and drops the inputs that it does not read."""
    graph = editor.model.graph
    inputs = [v for v in graph.inputs if v.name not in caches and not sizes.samples.has_length(v)]
    inputs.sort(key=lambda value: not value.uses())
    for axis, size in sizes.inputs.items():
        if size.uses():
            places = [(v, n) for v in inputs for n, own in enumerate(v.shape or ()) if str(own) == axis]
            if not places:
                raise NoCacheError
            measured = editor.add(graph[0], "Shape", places[0][0])
            editor.replace(size, editor.add(graph[0], "Gather", measured, editor.integers([places[0][1]])))
    editor.finish()
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    common.CommonSubexpressionEliminationPass()(editor.model)
    Shapes(editor.model)  # It gives the new values their types.
