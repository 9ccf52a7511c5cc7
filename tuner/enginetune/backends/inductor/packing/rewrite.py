"""Rewrites a graph so that its transformer layers compute on packed tokens.

Each node that computes every token by itself gets a packed copy, whose axis of rows has size 1. Attention is told
where each row starts. The other nodes, such as those that pool a row, keep their padded form, and find a row's last
token in the place of its padding.
"""

import numpy as np
import onnx_ir as ir

from enginetune.backends.inductor.packing.axes import NORMS, Axis, Outline, Outlines
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import Editor, attribute, kind, operands, subgraphs, typed
from enginetune.graph.stages import PassInput
from enginetune.model.inputs.ragged import PLACES, SPANS, TOKENS, RaggedRows
from enginetune.model.prepared import Array

_LAYERS = {"Gemm", "MatMul", neutral.ATTENTION, *NORMS}
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def pack_tokens(model: ir.Model, given: PassInput) -> int:
    """Packs the layers around each attention that can be packed, and returns the number of those."""
    from enginetune.backends.inductor.packing.biases import biases_by_distance

    signature = given.model.info.signature
    rows = RaggedRows.of(signature, given.model.calls.rules)
    if not (rows and signature.batch_dim) or any(map(subgraphs, model.graph)):
        return 0
    outlines = Outlines(model, signature.batch_dim, rows.ragged.axis)
    layers = [node for node in model.graph if kind(node) == neutral.ATTENTION and _attends_to_itself(outlines, node)]
    if biases := dict(biases_by_distance(model, layers, rows, given)):
        _Packing(model, outlines, rows, signature.batch_dim).apply(biases)
    return len(biases)


def _attends_to_itself(outlines: Outlines, node: ir.Node) -> bool:
    tensors = operands(node)[:3]
    places = [[i for i, axis in enumerate(outlines.of(value) or ()) if isinstance(axis, Axis)] for value in tensors]
    is_in_order = all(outlines.varying(value) == [Axis.ROWS, Axis.TOKENS] for value in tensors)
    return is_in_order and places == [[0, 2], [0, 2 + attribute(node, "key_is_swapped")], [0, 2]]


class _Packing:
    def __init__(self, model: ir.Model, outlines: Outlines, rows: RaggedRows, batch: str) -> None:
        self._model, self._outlines, self._editor = model, outlines, Editor(model)
        self._nodes = list(model.graph)
        self._packed: dict[ir.Value, ir.Value] = {}
        self._gathered: dict[tuple[ir.Value, int, int], ir.Value] = {}
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._tables: dict[bytes, ir.Value] = {}
        self._places, self._spans = (self._new_input(*each) for each in ((PLACES, TOKENS), (SPANS, batch)))
        first, axis = self._nodes[0], rows.ragged.axis
        spec = next(spec for spec in rows.specs if axis in spec.shape and spec.batch_axis is not None)
        shape = self._add(first, "Shape", next(value for value in model.graph.inputs if value.name == spec.name))
        self._sizes = {
            Axis.ROWS: self._add(first, "Gather", shape, self._editor.integers([0])),
            Axis.TOKENS: self._add(first, "Gather", shape, self._editor.integers([spec.shape.index(axis)])),
        }
        self._sizes[Axis.BOTH] = self._add(first, "Mul", *self._sizes.values())
        self._slots = self._slots_of_padded(first)

    def apply(self, biases: dict[ir.Node, Array]) -> None:
        # The activations, as against masks and positions; and those of them in whose padding anything may stand.
        activations, free = set[ir.Value](), dict[ir.Value, None]()
        for node in self._nodes:
            tensors = operands(node)[:3] if node in biases else self._outlines.tensors_of(node)
            is_lookup = kind(node) == "Gather" and operands(node)[0].const_value is not None and tensors
            if kind(node) == "Shape":
                self._fold_shape(node)
            elif kind(node) in _LAYERS or is_lookup or activations.intersection(operands(node)):
                activations.update(node.outputs)
            if node in biases:
                self._pack_attention(node, biases[node])
            elif tensors is None or not self._pack_node(node, tensors):
                continue
            is_unmasked = all(v in activations or Axis.ROWS not in self._outlines.varying(v) for v in tensors or ())
            if node in biases or (is_unmasked and any(value in free for value in tensors or ())):
                free |= dict.fromkeys(node.outputs)
        for value, shape in self._shapes.items():
            self._editor.replace(value, shape)
        for value in free:
            if Axis.BOTH not in self._outlines.varying(value):
                self._editor.replace(value, self._unpacked(value))
        self._editor.finish()

    def _new_input(self, name: str, axis: str) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(ir.DataType.INT32), shape=ir.Shape([axis, 2]))
        self._model.graph.inputs.append(value)
        return value

    def _add(self, near: ir.Node, operator: str, *inputs: ir.Value | None, **attributes: object) -> ir.Value:
        return self._editor.add(near, operator, *inputs, **attributes)

    def _number(self, number: int, dtype: type[np.integer] = np.int64) -> ir.Value:
        return self._editor.constant(np.array(number, dtype), f"int_{number}")

    def _slots_of_padded(self, near: ir.Node) -> ir.Value:
        """Returns the packed token that stands at each row and column."""
        spans = self._add(near, "Cast", self._spans, to=ir.DataType.INT64)
        starts, lengths = (self._add(near, "Gather", spans, self._editor.integers([i]), axis=1) for i in (0, 1))
        last = self._add(near, "Max", self._add(near, "Sub", lengths, self._number(1)), self._number(0))
        width = self._add(near, "Gather", self._sizes[Axis.TOKENS], self._number(0))
        columns = self._add(near, "Range", self._number(0), width, self._number(1))
        return self._add(near, "Add", starts, self._add(near, "Min", columns, last))

    def _fold_shape(self, node: ir.Node) -> None:
        """Reads a shape from the inputs, or else a packed tensor would be unpacked just for its shape."""
        outline = (self._outlines.of(operands(node)[0]) or ())[attribute(node, "start", 0) : attribute(node, "end")]
        if outline:
            sizes = [self._sizes[axis] if isinstance(axis, Axis) else self._editor.integers([axis]) for axis in outline]
            self._shapes[node.outputs[0]] = self._add(node, "Concat", *sizes, axis=0)

    def _pack_attention(self, node: ir.Node, bias: Array) -> None:
        inputs = [self._tokens_of(node, value, self._outline(value)) for value in operands(node)[:3]]
        if bias.any() and bias.tobytes() not in self._tables:
            self._tables[bias.tobytes()] = self._editor.constant(bias, f"{node.name}/distances")
        inputs += [self._spans, self._slots, self._places, self._tables.get(bias.tobytes())]
        settings = {name: node.attributes[name] for name in ("scale", "key_is_swapped") if name in node.attributes}
        self._record(node, [self._add(node, neutral.PACKED_ATTENTION, *inputs, **settings)])

    def _pack_node(self, node: ir.Node, tensors: list[ir.Value]) -> bool:
        result = self._outline(node.outputs[0])
        packed = {value: self._tokens_of(node, value, result) for value in tensors}
        if None in packed.values():
            return False
        if kind(node) in (*_RESHAPES, "Expand"):
            length = 1 if kind(node) == "Expand" else -1
            shape = [axis if isinstance(axis, int) else 1 if axis is Axis.ROWS else length for axis in result]
            operator = "Expand" if kind(node) == "Expand" else "Reshape"
            outputs = [self._add(node, operator, packed[tensors[0]], self._editor.integers(shape))]
        else:
            inputs = [packed.get(value, value) if value else None for value in node.inputs]
            outputs = [self._add(node, kind(node), *inputs, **node.attributes)]
            copy = outputs[0].producer()
            assert copy is not None
            copy.resize_outputs(len(node.outputs))
            for extra in copy.outputs[1:]:
                extra.name = self._editor.value(outputs[0].name).name
            outputs = list(copy.outputs)
        self._record(node, outputs)
        return True

    def _record(self, node: ir.Node, outputs: list[ir.Value]) -> None:
        copy = outputs[0].producer()
        assert copy is not None
        copy.name, node.name = node.name, copy.name  # A profile then names the layers as the model does.
        self._packed |= {old: typed(new, old) for old, new in zip(node.outputs, outputs, strict=True)}

    def _outline(self, value: ir.Value) -> Outline:
        return self._outlines.of(value) or ()

    def _tokens_of(self, near: ir.Node, value: ir.Value, result: Outline) -> ir.Value | None:
        """Returns a tensor's packed form, which is gathered from the padded one where it has no packed copy."""
        own = self._outline(value)
        if value in self._packed or Axis.BOTH in own:
            return self._packed.get(value)
        # A tensor that is broadcast over the rows or over the tokens lines up with the result from the last axis.
        like = own if self._outlines.has_tokens(value) else result
        rows, tokens = (like.index(axis) - len(like) for axis in (Axis.ROWS, Axis.TOKENS))
        if (value, rows, tokens) not in self._gathered:
            self._gathered[value, rows, tokens] = typed(self._gather(near, value, rows, tokens), value)
        return self._gathered[value, rows, tokens]

    def _gather(self, near: ir.Node, value: ir.Value, rows: int, tokens: int) -> ir.Value:
        varying, rank = self._outlines.varying(value), len(self._outline(value))
        if varying == [Axis.TOKENS]:
            columns = self._add(near, "Gather", self._places, self._number(1), axis=1)
            return self._add(near, "Gather", value, columns, axis=tokens)
        if (lacking := -min(rows, tokens) - rank) > 0:
            value, rank = self._add(near, "Unsqueeze", value, self._editor.integers(range(lacking))), rank + lacking
        order = _leading(rank, rows % rank, tokens % rank)
        places = self._add(near, "Cast", self._places, to=ir.DataType.INT64)
        if varying == [Axis.ROWS]:
            places = self._add(near, "Mul", places, self._editor.integers([1, 0]))
        found = self._add(near, "GatherND", self._add(near, "Transpose", value, perm=order), places)
        found = self._add(near, "Unsqueeze", found, self._editor.integers([0]))
        return self._add(near, "Transpose", found, perm=np.argsort(order).tolist())

    def _unpacked(self, value: ir.Value) -> ir.Value:
        near, outline = value.producer(), self._outline(value)
        assert near is not None
        order = _leading(len(outline), outline.index(Axis.ROWS), outline.index(Axis.TOKENS))
        row = self._add(near, "Transpose", self._packed[value], perm=order)
        padded = self._add(near, "Gather", self._add(near, "Squeeze", row, self._editor.integers([0])), self._slots)
        return typed(self._add(near, "Transpose", padded, perm=np.argsort(order).tolist()), value)


def _leading(rank: int, *first: int) -> list[int]:
    return [*first, *(axis for axis in range(rank) if axis not in first)]
