"""Finds where the keys and values of each attention lie in a decoder's inputs.

Every element of a cache gets a label, and the labels go through the nodes that only move numbers. So it does not matter
how a graph stacks its layers, orders its axes, or repeats a head for a group of queries.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import attribute, constant, kind, operands
from enginetune.graph.ir.shapes import Shapes
from enginetune.model.prepared import Array

_RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_PER_SOURCE = 2**40


class NoCacheError(Exception):
    """The graph does something with a cache that a block of lines cannot stand for."""


@dataclass(frozen=True)
class Part:
    """Some heads of a tensor. Without its axes of rows and tokens, they are one run of its elements."""

    value: ir.Value
    batch_axis: int | None
    token_axis: int
    start: int
    heads: int


@dataclass(frozen=True)
class Reading:
    """The keys or the values of one attention: those in an input, and those that the call appends to them."""

    cached: Part
    new: Part | None


def as_lines(labels: Array, batch_axis: int | None, token_axis: int) -> Array:
    """Returns a tensor as [rows, tokens, width]."""
    if batch_axis is None:
        labels, batch_axis, token_axis = labels[None], 0, token_axis + 1
    moved = np.moveaxis(labels, (batch_axis, token_axis), (0, 1))
    return moved.reshape(*moved.shape[:2], -1)


class Tracer:
    """Follows labels through a graph, for one call whose sizes are all known."""

    def __init__(self, graph: ir.Model, shapes: Shapes, appended: Mapping[str, int]) -> None:
        self._shapes, self._appended = shapes, appended
        self._sources: list[ir.Value] = []
        self._labels: dict[ir.Value, Array] = {}
        self._is_moved = {value for value in graph.graph.inputs if value.dtype in _FLOATS}
        for node in graph.graph:
            if self._moves(node):
                self._is_moved.update(node.outputs)

    def reading(self, value: ir.Value, *, is_swapped: bool = False) -> Reading | None:
        """Returns where a tensor of [rows, heads, tokens, head size] comes from, if it begins with an input's lines."""
        if value not in self._is_moved or not all(isinstance(n, int) for n in self._shapes.of(value) or (None,)):
            return None
        labels = self.labels(value).swapaxes(2, 3) if is_swapped else self.labels(value)
        count = int(np.sum(labels[0, 0, :, 0] // _PER_SOURCE == labels[0, 0, 0, 0] // _PER_SOURCE))
        cached, new = self._part(labels[:, :, :count]), self._part(labels[:, :, count:])
        if not cached or not cached.value.is_graph_input():
            return None
        if cached.value.name not in self._appended:
            return Reading(cached, None) if count == labels.shape[2] else None
        is_whole = new and new.heads == cached.heads and cached.token_axis == self._appended[str(cached.value.name)]
        return Reading(cached, new) if is_whole else None

    def lines(self, part: Part, size: int) -> Array:
        whole = as_lines(self.labels(part.value), part.batch_axis, part.token_axis)
        return whole[:, :, part.start : part.start + part.heads * size]

    def is_copy(self, value: ir.Value, source: ir.Value) -> bool:
        return value in self._is_moved and np.array_equal(self.labels(value), self.labels(source))

    def labels(self, value: ir.Value) -> Array:
        if value not in self._labels:
            shape, node = self._shapes.of(value), value.producer()
            if shape is None or not all(isinstance(size, int) for size in shape):
                raise NoCacheError
            if node and value in self._is_moved:
                self._labels[value] = self._moved(node, value, shape)
            else:
                self._labels[value] = len(self._sources) * _PER_SOURCE + np.arange(math.prod(shape)).reshape(shape)
                self._sources.append(value)
        return self._labels[value]

    def _moves(self, node: ir.Node) -> bool:
        if kind(node) == "Concat":
            return bool(self._is_moved.intersection(operands(node)))
        if kind(node) in ("Gather", "Slice") and any(self._known(each) is None for each in operands(node)[1:]):
            return False
        movers = (*_RESHAPING, "Cast", "Expand", "Gather", "Identity", "Slice", "Split", "Tile", "Transpose")
        return kind(node) in movers and node.inputs[0] in self._is_moved and node.outputs[0].dtype in _FLOATS

    def _known(self, value: ir.Value | None) -> Array | None:
        return constant(value) if value is None or value.const_value is not None else self._shapes.computed(value)

    def _moved(self, node: ir.Node, output: ir.Value, shape: tuple[int, ...]) -> Array:
        labels, axis = self.labels(operands(node)[0]), attribute(node, "axis", 0)
        match node.op_type:
            case "Concat":
                return np.concatenate([self.labels(each) for each in operands(node)], axis)
            case "Transpose":
                return labels.transpose(attribute(node, "perm"))
            case "Expand":
                return np.broadcast_to(labels, shape)
            case "Tile":
                return np.tile(labels, np.array(shape) // labels.shape)
            case "Gather":
                return np.asarray(np.take(labels, np.asarray(self._known(node.inputs[1])), axis))
            case "Split":
                start = sum((self._shapes.of(each) or ())[axis] for each in node.outputs[: output.index()])
                return np.take(labels, range(start, start + shape[axis]), axis)
            case "Slice":
                starts, ends, axes, steps = (self._known(each) for each in [*node.inputs, None, None][1:5])
                assert starts is not None
                assert ends is not None
                cuts = [slice(None)] * labels.ndim
                for n, (start, end) in enumerate(zip(starts, ends, strict=True)):
                    cuts[n if axes is None else axes[n]] = slice(start, end, None if steps is None else steps[n])
                return labels[tuple(cuts)]
        return labels.reshape(shape)

    def _part(self, labels: Array) -> Part | None:
        """Returns the part of one tensor that these labels are, with each head repeated equally often."""
        if not labels.size:
            return None
        rows, heads, tokens, size = labels.shape
        value, shared = self._sources[labels[0, 0, 0, 0] // _PER_SOURCE], len(set(labels[0, :, 0, 0].tolist()))
        own = self.labels(value)
        batch_axes = [None] if rows == 1 else [axis for axis, n in enumerate(own.shape) if n == rows]
        for batch_axis in batch_axes:
            for token_axis in (axis for axis, n in enumerate(own.shape) if n == tokens and axis != batch_axis):
                start = int(np.argmax(as_lines(own, batch_axis, token_axis)[0, 0] == labels[0, 0, 0, 0]))
                lines = self.lines(part := Part(value, batch_axis, token_axis, start, shared), size)
                if lines.shape[2] == shared * size:
                    repeated = lines.reshape(rows, tokens, shared, size).repeat(heads // shared, 2)
                    if np.array_equal(repeated.swapaxes(1, 2), labels):
                        return part
        return None
