"""A graph as a list of steps in ATen. Run on real tensors it computes the model, and traced it is what is compiled.

Shapes are computed on without making tensors of them, so that sizes stay symbolic for the compiler.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import statically_known_true

from enginetune.backends.inductor.choices import Choices
from enginetune.backends.inductor.executable import copied_into
from enginetune.backends.inductor.fused.layers import Layer, match_layer
from enginetune.backends.inductor.fused.steps import LayerStep, packing_key
from enginetune.backends.inductor.operators import OPERATORS
from enginetune.backends.inductor.operators.attention import AttentionStep
from enginetune.backends.inductor.options import PACK_MATMULS
from enginetune.backends.inductor.scope import NodeCall, Result, Scope
from enginetune.backends.inductor.tensors import UnsupportedError
from enginetune.backends.inductor.weights import Weights
from enginetune.backends.rewriting.declarations import USUAL_OPSET
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import attribute, kind, operands
from enginetune.graph.ir.shapes import SIZE_ARITHMETIC, Shapes
from enginetune.graph.passes.normalize import normalize
from enginetune.model.prepared import Array, PreparedModel

STEP = "enginetune_step"
"""The annotation that gives each traced operation the number of its step."""


class Step(Protocol):
    """One node, or several that one kernel computes."""

    node: ir.Node
    """The node after which the step is named."""
    reads: list[ir.Value]
    writes: list[ir.Value]

    def run(self, scope: Scope) -> Sequence[Result]: ...


class NodeStep:
    """A node that its operator's function lowers."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.reads, self.writes, self._opset = node, operands(node), list(node.outputs), opset

    def run(self, scope: Scope) -> Sequence[Result]:
        if (sizes := computed_sizes(scope, self.node)) is not None:
            return [sizes]
        if kind(self.node) not in OPERATORS:
            raise UnsupportedError("the operator is not supported")
        call = NodeCall(scope, self.node, self._opset)
        results = OPERATORS[kind(self.node)](call)
        call.finish()
        return results if isinstance(results, tuple | list) else [results]  # type: ignore[list-item]


class Program:
    """The steps that a graph's outputs need, in order."""

    def __init__(self, model: ir.Model, options: Mapping[str, str]) -> None:
        self.inputs, self.outputs = list(model.graph.inputs), list(model.graph.outputs)
        self.steps: list[Step] = []
        needed = set(self.outputs)
        for step in reversed(_steps(model, packs=not PACK_MATMULS.is_set_in(options))):
            if needed.intersection(step.writes):
                needed.update(step.reads)
                self.steps.insert(0, step)
        self._needed = needed
        self._last_reader = {value: step for step in self.steps for value in step.reads if value not in self.outputs}

    def run(self, scope: Scope, inputs: Sequence[Tensor]) -> list[Tensor]:
        scope.results.update(zip(self.inputs, inputs, strict=True))
        for number, step in enumerate(self.steps):
            try:
                with traceback.annotate({STEP: number}):
                    results = step.run(scope)
                if missing := self._needed.intersection(step.writes[len(results) :]):
                    raise UnsupportedError(f"its output {missing.pop().name!r} is not supported")
            except UnsupportedError as error:
                raise UnsupportedError(f"node {step.node.name} ({step.node.op_type}): {error}") from None
            scope.results.update(zip(step.writes, results, strict=False))
            for value in step.reads:
                if self._last_reader.get(value) is step:
                    scope.results.pop(value, None)
        return [scope.tensor(value) for value in self.outputs]


def _steps(model: ir.Model, *, packs: bool) -> list[Step]:
    shapes, opset = Shapes(model), model.opset_imports.get("", 0)
    groups: dict[object, list[Layer]] = defaultdict(list)
    covered: set[ir.Node] = set()
    # From the end, so that of two layers which meet in a residual sum the later one includes it.
    for node in reversed(model.graph):
        if layer := match_layer(shapes, node, covered):
            groups[packing_key(layer) if packs else node].insert(0, layer)
            covered.update(layer.nodes)
    # A residual is ready only at a layer's last node. Packed layers have none, and run when the first is needed.
    by_node = {group[0].nodes[-1 if len(group) == 1 else 0]: LayerStep(group, opset) for group in groups.values()}
    steps: list[Step] = []
    for node in model.graph:
        if node in by_node:
            steps.append(by_node[node])
        elif node not in covered:
            steps.append(AttentionStep(shapes, node) if kind(node) == neutral.ATTENTION else NodeStep(node, opset))
    return steps


def why_not_lowered(model: PreparedModel) -> str | None:
    """Returns why the model's operators cannot be lowered, or None. The first trial checks attributes and types."""
    signature = model.info.signature
    if signature.data_dependent_shapes:
        return "Inductor needs shapes that do not depend on the data, and that of an output does."
    if not model.info.facts.operators.keys() - OPERATORS.keys() - {"Constant"}:
        return None
    # Functions are inlined, old operators are replaced, and much is folded away.
    graph = ir.load(model.path)
    normalize(graph, USUAL_OPSET, {name: dim.max for name, dim in signature.dims.items()})
    lacking = {kind(node): node.name for node in reversed(graph.graph) if kind(node) not in OPERATORS}
    named = ", ".join(f"{operator} (node {name})" for operator, name in sorted(lacking.items()))
    return f"Inductor has no lowering for {named}." if lacking else None


class Draft:
    """A program that runs uncompiled, for the many graphs that a repair tries.

    A draft rounds after every node, and a compiled program after every kernel. So a draft's error is the larger.
    """

    fixed_shapes = False
    waiting_kernels: Collection[str] = ()

    def __init__(self, model: ir.Model, options: Mapping[str, str], device: torch.device) -> None:
        self._program, self._options, self._device = Program(model, options), options, device
        self._weights = Weights(device)
        self.input_types: Mapping[str, str] = {
            str(value.name): np.dtype(value.dtype.numpy()).name for value in self._program.inputs if value.dtype
        }
        self.output_names: Sequence[str] = [str(value.name) for value in self._program.outputs]

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        scope = Scope(self._device, self._weights, Choices(), self._options)
        return copied_into(outputs, self._program.run(scope, inputs))


def _elementwise(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda _, *arrays: functools.reduce(np.frompyfunc(function, 2, 1), arrays)


def _comparison(holds: Callable[[Any, Any], Any], fails: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def settled(first: Any, second: Any) -> bool:
        if not (answer := statically_known_true(holds(first, second))) and not statically_known_true(
            fails(first, second)
        ):
            raise ValueError("it depends on the sizes")
        return answer

    return lambda node, *arrays: np.asarray(_elementwise(settled)(node, *arrays), bool)


def _divide(first: Any, second: Any) -> Any:
    """Divides towards zero as ONNX does, where Python would round down."""
    if statically_known_true(first < 0) or statically_known_true(second < 0):
        raise ValueError("not a size")
    return first // second


def _product(node: ir.Node, sizes: Array, *_: Array) -> Array:
    (_length,) = sizes.shape
    return np.array([math.prod(sizes)], object).reshape([1] * attribute(node, "keepdims", 1))


_ARITHMETIC: dict[str, Callable[..., Any]] = SIZE_ARITHMETIC | {
    "Div": _elementwise(_divide),
    "Equal": _comparison(operator.eq, operator.ne),
    "Greater": _comparison(operator.gt, operator.le),
    "Less": _comparison(operator.lt, operator.ge),
    "Max": _elementwise(torch.sym_max),
    "Min": _elementwise(torch.sym_min),
    "Mod": _elementwise(lambda first, second: first - second * _divide(first, second)),
    "Neg": lambda _, sizes: -sizes,
    "ReduceProd": _product,
    "Transpose": lambda node, sizes: sizes.transpose(attribute(node, "perm")),
}


def computed_sizes(scope: Scope, node: ir.Node) -> Array | None:
    """Returns the node's output if it is arithmetic on sizes, or None if it has to be computed on tensors."""
    if kind(node) not in _ARITHMETIC or all(value.const_value is not None for value in operands(node)):
        return None
    arrays = [None if value is None else scope.known(value) for value in node.inputs]
    if sum(array is not None and array.dtype.kind in "Oib" for array in arrays) < len(operands(node)):
        return None
    try:
        result = _ARITHMETIC[node.op_type](node, *arrays)
    except (TypeError, ValueError):
        return None
    return result if isinstance(result, np.ndarray) else np.array(result, object)
