"""Finds the layer whose weights can divide, rotate or reorder the channels of a tensor, so that this costs no pass."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import CONTRIB, Editor, attribute, constant, kind, made_by, operands
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.patterns.formulas import match_linear
from enginetune.model.prepared import Array

Slot = tuple[ir.Node, int]
"""A node and the index of a constant input, whose last axis has the channels."""

_GELUS = ("Gelu", *(f"{CONTRIB}::{name}" for name in ("BiasGelu", "FastGelu", "Gelu")))
_SWAP_HEADS = [0, 2, 1, 3]
_ANY = 0  # Every size of a block divides it.


@dataclass(frozen=True)
class Producer:
    """A linear layer whose output channels each scale the same channel of a later tensor, and affect nothing else."""

    weights: tuple[Slot, ...]
    mixable: int
    """The size of the blocks within which channels may also be mixed. After attention that is the size of a head."""

    def transform(self, editor: Editor, factors: Array, rotation: Array) -> None:
        """Divides the layer's outputs by the factors, and multiplies each block of them by the matrix."""
        for node, index in self.weights:
            divided = constant(node.inputs[index]) / factors
            editor.set_constant(node, index, (divided.reshape(-1, len(rotation)) @ rotation).reshape(divided.shape))


def producer_of(value: ir.Value, shapes: Shapes) -> Producer | None:
    """Follows a tensor back through attention's values, a ReLU or a gate. The caller vouches for its own readers."""
    node, width = value.producer(), (shapes.of(value) or ())[-1:]
    if node is None:
        return None
    if weights := _weights_of(value):
        return Producer(weights, np.asarray(constant(weights[0][0].inputs[1])).shape[1])
    for source, mixable in _linear_operands(node, shapes):
        is_as_wide = bool(width) and (shapes.of(source) or ())[-1:] == width
        if is_as_wide and _has_one_reader(source) and (producer := producer_of(source, shapes)):
            return Producer(producer.weights, math.gcd(producer.mixable, mixable))
    return None


def weights_before_gelu(value: ir.Value) -> tuple[Slot, ...]:
    """Returns the weights whose order is that of a GELU's channels, if they serve nothing else. No factor passes it."""
    gelu = made_by(value, *_GELUS)
    if gelu is None or not _has_one_reader(source := operands(gelu)[0]) or not (weights := _weights_of(source)):
        return ()
    if len(operands(gelu)) == 1:
        return weights
    return (*weights, (gelu, 1)) if constant(gelu.inputs[1]) is not None else ()


def _weights_of(value: ir.Value) -> tuple[Slot, ...]:
    """Returns the weight and any bias of the linear layer that gives a value, unless others read it before its bias."""
    last, layer = value.producer(), match_linear(value)
    if last is None or layer is None:
        return ()
    if last is layer.matmul:
        return ((last, 1),)
    bias = last, int(constant(last.inputs[0]) is None)
    return ((layer.matmul, 1), bias) if _has_one_reader(layer.matmul.outputs[0]) else ()


def _linear_operands(node: ir.Node, shapes: Shapes) -> list[tuple[ir.Value, int]]:
    """Lists the tensors whose positive factors pass through the node, each with the size of the blocks that may mix."""
    if kind(node) in ("Relu", "LeakyRelu"):
        return [(operands(node)[0], 1)]
    if kind(node) == "Mul":
        pairs = ((value, shapes.of(other)) for value, other in itertools.permutations(operands(node)))
        return [(value, _ANY if shape is not None and shape[-1:] in ((), (1,)) else 1) for value, shape in pairs]
    if kind(node) == f"{CONTRIB}::MultiHeadAttention":
        # Its further inputs and outputs are a bias and a cache, which hold values too.
        is_bare = len(node.outputs) == 1 and not any(node.inputs[3:4]) and not any(node.inputs[6:])
        value = node.inputs[2] if is_bare and len(node.inputs) > 2 else None
        if value and isinstance(width := (shapes.of(value) or (None,))[-1], int):
            return [(value, width // attribute(node, "num_heads"))]
    return _attended(node, shapes) if kind(node) == "Reshape" else []


def _attended(merge: ir.Node, shapes: Shapes) -> list[tuple[ir.Value, int]]:
    """Matches values that are split into heads, weighed, and merged again by this Reshape."""
    mixed = _before_swap(heads := operands(merge)[0])
    product = made_by(mixed, "MatMul", "Attention")
    if product is None or len(product.outputs) > 1 or any(product.inputs[4:]):
        return []
    split = made_by(_before_swap(operands(product)[1 if product.op_type == "MatMul" else 2]), "Reshape")
    sizes = (shapes.of(heads) or ())[2:]
    if split is None or (shapes.of(split.outputs[0]) or ())[2:] != sizes or not all(isinstance(n, int) for n in sizes):
        return []
    is_whole = len(sizes) == 2 and (shapes.of(merge.outputs[0]) or ())[-1:] == (math.prod(sizes),)
    return [(operands(split)[0], int(sizes[1]))] if is_whole else []


def _before_swap(value: ir.Value) -> ir.Value | None:
    swap = made_by(value, "Transpose")
    if swap is None or list(attribute(swap, "perm", ())) != _SWAP_HEADS:
        return None
    return source if _has_one_reader(value) and _has_one_reader(source := operands(swap)[0]) else None


def _has_one_reader(value: ir.Value) -> bool:
    """True if one node reads the value's numbers, once. Others may read its shape."""
    return sum(kind(reader) != "Shape" for reader, _ in value.uses()) == 1 and not value.is_graph_output()
