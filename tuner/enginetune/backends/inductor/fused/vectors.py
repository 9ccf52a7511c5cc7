"""Matches a layer of a decoder with the norm before it, and the gate or the shortcut after it.

In a step such a layer is over in less time than a launch takes, so one kernel computes all of that.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import onnx_ir as ir
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from enginetune.backends.inductor.choices import described
from enginetune.backends.inductor.fused.epilogue import OVERLAPPED, Surroundings
from enginetune.backends.inductor.fused.steps import LayerStep
from enginetune.backends.inductor.scope import Result, Scope
from enginetune.graph.ir.edit import attribute, constant, kind, made_by, operands, scalar, sole_reader, split_constant
from enginetune.graph.ir.shapes import Shapes
from enginetune.graph.patterns.formulas import match_layer_norm, silu_after

if TYPE_CHECKING:
    from enginetune.backends.inductor.program import Step

# A kernel holds a whole line of the weight in registers.
_DEEPEST = 16384
MOST_ROWS = 64
"""An estimate of where reading the weights anew for each 16 rows takes longer than the launches that it saves."""
_MOST_ROWS_OF_FEW_BITS = 32


@dataclass(frozen=True)
class Norm:
    """A layer norm, or without `is_centred` a root mean square norm, over the last axis."""

    source: ir.Value
    scale: ir.Value
    bias: ir.Value | None
    epsilon: float | None
    """None for just the product with the scale, which a quantizer puts before a layer that follows no norm."""
    is_centred: bool


@dataclass(frozen=True)
class _Chain:
    layers: LayerStep
    norm: Norm | None
    gate: int | None = None
    """Which of two layers goes through a SiLU, to be multiplied with the other."""
    shortcut: ir.Value | None = None


class VectorStep:
    """The last step of such a chain. In a step it computes the whole chain, and the compiler drops the others."""

    def __init__(self, usual: "Step", chain: _Chain) -> None:
        self._usual, self._chain, self.node, self.writes = usual, chain, usual.node, usual.writes
        self._source = chain.norm.source if chain.norm else chain.layers.layers[0].source
        self.reads = [*usual.reads, self._source]

    def run(self, scope: Scope) -> Sequence[Result]:
        chain, x = self._chain, scope.tensor(self._source)
        norm, layers = chain.norm, chain.layers.layers
        shortcut = scope.tensor(chain.shortcut) if chain.shortcut else None
        if not _has_rows(x, _MOST_ROWS_OF_FEW_BITS if layers[0].groups else MOST_ROWS) or not (
            shortcut is None or statically_known_true(sym_eq(shortcut.shape, (*x.shape[:-1], layers[0].width)))
        ):
            return self._usual.run(scope)
        around = Surroundings(
            chain.layers.epilogue(scope, x),
            scale=scope.tensor(norm.scale) if norm else None,
            shift=scope.tensor(norm.bias) if norm and norm.bias else None,
            epsilon=norm.epsilon if norm else None,
            is_centred=bool(norm and norm.is_centred),
            gate=chain.gate,
            shortcut=None if shortcut is None else shortcut.contiguous(),
        )
        result = self._product(scope, x, chain.layers.weight(scope), around)
        return list(result.split([layer.width for layer in layers], -1)) if self.writes[1:] else [result]

    def _product(self, scope: Scope, x: Tensor, weight: Tensor, around: Surroundings) -> Tensor:
        from enginetune.backends.inductor.fused.triton_rows import row_products
        from enginetune.backends.inductor.fused.triton_vectors import vector_product

        def facts() -> str:
            return described("rows", x, weight, around.gate, around.epsilon is None, around.is_centred)

        best: Callable[[], Tensor]
        groups = self._chain.layers.groups(scope)
        if _has_rows(x, 1):
            best = functools.partial(vector_product, x, weight, groups, around)
        else:
            best = scope.choices.pick(
                self, row_products(x, weight, groups, around), OVERLAPPED, facts, lambda run: (run, run())
            )
        scope.choices.note_time(self._chain.layers, facts, lambda: best)
        return best()


def with_vector_steps(steps: Sequence["Step"], shapes: Shapes) -> list["Step"]:
    chains: dict[ir.Node, _Chain] = {}
    for step in steps:
        if isinstance(step, LayerStep) and _suits(step):
            last, chain = _ending(_Chain(step, _norm_before(shapes, step.layers[0].source, step.layers[0].depth)))
            # Two layers may meet in one sum, as in a block with attention and feed-forward side by side.
            chains |= {last: chain} if last not in chains else {step.node: replace(chain, shortcut=None)}
    return [VectorStep(step, chains[step.node]) if step.node in chains else step for step in steps]


def _has_rows(x: Tensor, most: int) -> bool:
    """Returns whether a tensor has one token in each of at most so many rows, in every call of the program."""
    is_step = x.ndim > 1 and all(isinstance(size, int) and size == 1 for size in x.shape[1:-1])
    return is_step and statically_known_true(x.shape[0] <= most)


def _suits(step: LayerStep) -> bool:
    first = step.layers[0]
    is_plain = not (first.is_convolution or first.residual or first.is_gated)
    return is_plain and first.scales is None and first.depth <= _DEEPEST


def _ending(chain: _Chain) -> tuple[ir.Node, _Chain]:
    """Returns the last node that the kernel can include, and the chain up to it."""
    layers = chain.layers.layers
    if len(layers) == 1 and (add := sole_reader(layers[0].result, "Add")):
        others = [value for value in operands(add) if value is not layers[0].result and value.const_value is None]
        return (add, replace(chain, shortcut=others[0])) if others else (chain.layers.node, chain)
    if len(layers) == 2 and layers[0].width == layers[1].width:
        for gate in (0, 1):
            product = sole_reader(silu[1].outputs[0], "Mul") if (silu := silu_after(layers[gate].result)) else None
            if product and product is sole_reader(layers[1 - gate].result, "Mul"):
                return product, replace(chain, gate=gate)
    return chain.layers.node, chain


def _uncast(value: ir.Value) -> ir.Value:
    while (cast := made_by(value, "Cast")) and (own := operands(cast)[0].dtype) and own.is_floating_point():
        value = operands(cast)[0]
    return value


def _norm_before(shapes: Shapes, value: ir.Value, depth: int) -> Norm | None:
    node = _uncast(value).producer()
    if node and kind(node) in ("LayerNormalization", "RMSNormalization"):
        source, scale, *bias = operands(node)
        is_last = attribute(node, "axis", -1) in (-1, (shapes.rank(source) or 0) - 1)
        epsilon, is_centred = attribute(node, "epsilon", 1e-5), node.op_type == "LayerNormalization"
        norm = Norm(_uncast(source), scale, bias[0] if bias else None, epsilon, is_centred) if is_last else None
    else:
        norm = _spelled_norm(shapes, _uncast(value))
    if not norm and (scaled := split_constant(made_by(value, "Mul"))) and (shapes.of(scaled[0]) or ())[-1:] == (depth,):
        norm = Norm(scaled[0], scaled[1], None, None, is_centred=False)
    weights = [constant(each) for each in (norm.scale, norm.bias) if each] if norm else []
    return norm if all(each is not None and each.shape == (depth,) for each in weights) else None


def _spelled_norm(shapes: Shapes, value: ir.Value) -> Norm | None:
    """Matches a layer norm in arithmetic, or scale * x / sqrt(mean(x * x) + epsilon)."""
    shifted = split_constant(made_by(value, "Add"))
    if not (scaled := split_constant(made_by(shifted[0] if shifted else value, "Mul"))):
        return None
    if not (divide := made_by(_uncast(scaled[0]), "Div", "Mul")):
        return None
    pairs = [operands(divide), operands(divide)[::-1]] if divide.op_type == "Mul" else [operands(divide)]
    for x, factor in pairs:
        if root := made_by(_uncast(factor) if divide.op_type == "Div" else _inverted(_uncast(factor)), "Sqrt"):
            if (found := match_layer_norm(shapes, root)) and found.last.outputs[0] is value:
                source, scale, *bias = found.inputs
                return Norm(_uncast(source), scale, bias[0] if bias else None, found.epsilon, is_centred=True)
            if not shifted and (epsilon := _mean_square_of(shapes, root, _uncast(x))) is not None:
                return Norm(_uncast(x), scaled[1], None, epsilon, is_centred=False)
    return None


def _inverted(value: ir.Value) -> ir.Value | None:
    node = made_by(value, "Reciprocal", "Div")
    return _uncast(operands(node)[-1]) if node and (len(node.inputs) == 1 or scalar(node.inputs[0]) == 1) else None


def _mean_square_of(shapes: Shapes, root: ir.Node, x: ir.Value) -> float | None:
    """Returns the epsilon, if a Sqrt reads the mean square of `x` over its last axis plus that."""
    padded = split_constant(made_by(_uncast(operands(root)[0]), "Add"))
    mean = made_by(_uncast(padded[0]), "ReduceMean") if padded else None
    square = made_by(_uncast(operands(mean)[0]), "Pow", "Mul") if mean else None
    if not (padded and mean and square and attribute(mean, "keepdims", 1)):
        return None
    axes = constant(mean.inputs[1]) if len(mean.inputs) > 1 else attribute(mean, "axes")
    first, second = map(_uncast, operands(square))
    is_square = first is x and (scalar(second) == 2 if square.op_type == "Pow" else second is x)
    is_last = axes is not None and list(axes) in ([-1], [(shapes.rank(x) or 0) - 1])
    return scalar(padded[1]) if is_square and is_last else None
