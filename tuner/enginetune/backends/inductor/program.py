"""A graph as a list of steps in ATen. Run on real tensors it computes the model, and traced it is what is compiled."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import traceback

from enginetune.api.errors import LackingNodesError
from enginetune.backends.caches import PLAN_KEY, CachePlan
from enginetune.backends.inductor.caching.steps import CachedAttentionStep, ShortlistStep
from enginetune.backends.inductor.choices import Choices
from enginetune.backends.inductor.executable import copied_into
from enginetune.backends.inductor.fused.layers import Layer, match_layer
from enginetune.backends.inductor.fused.rounding import RoundingStep
from enginetune.backends.inductor.fused.steps import LayerStep, packing_key
from enginetune.backends.inductor.fused.tables import TablesStep
from enginetune.backends.inductor.fused.vectors import with_vector_steps
from enginetune.backends.inductor.operators import OPERATORS
from enginetune.backends.inductor.operators.attention import AttentionStep, PackedAttentionStep
from enginetune.backends.inductor.options import PACK_MATMULS
from enginetune.backends.inductor.scope import NodeCall, Result, Scope
from enginetune.backends.inductor.sizes import computed_sizes
from enginetune.backends.inductor.tensors import UnsupportedError
from enginetune.backends.inductor.weights import Weights
from enginetune.graph.ir import neutral
from enginetune.graph.ir.edit import kind, operands
from enginetune.graph.ir.shapes import Shapes

STEP = "enginetune_step"
"""The annotation that gives each traced operation the number of its step."""
_NEUTRAL: dict[str, Callable[[Shapes, ir.Node], "Step"]] = {
    neutral.ATTENTION: AttentionStep,
    neutral.PACKED_ATTENTION: PackedAttentionStep,
    neutral.CACHED_ATTENTION: CachedAttentionStep,
    neutral.SHORTLIST: ShortlistStep,
}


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
        call = NodeCall(scope, self.node, self._opset)
        results = OPERATORS[kind(self.node)](call)
        call.finish()
        return results if isinstance(results, tuple | list) else [results]  # type: ignore[list-item]


class Program:
    """The steps that a graph's outputs need, in order."""

    def __init__(self, model: ir.Model, options: Mapping[str, str]) -> None:
        self.inputs, self.outputs = list(model.graph.inputs), list(model.graph.outputs)
        self.input_types = {str(value.name): np.dtype(value.dtype.numpy()) for value in self.inputs if value.dtype}
        plan = model.metadata_props.get(PLAN_KEY)
        self.cache_plan = CachePlan.model_validate_json(plan) if plan else None
        self.steps: list[Step] = []
        needed = set(self.outputs)
        for step in reversed(_steps(model, packs=not PACK_MATMULS.is_set_in(options))):
            if needed.intersection(step.writes):
                needed.update(step.reads)
                self.steps.insert(0, step)
        if lacking := [s.node for s in self.steps if isinstance(s, NodeStep) and kind(s.node) not in OPERATORS]:
            named = ", ".join(
                f"{name} (node {node})" for name, node in {kind(n): n.name for n in lacking[::-1]}.items()
            )
            raise LackingNodesError(f"Inductor has no lowering for {named}", [str(node.name) for node in lacking])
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
                node = step.node
                raise LackingNodesError(f"node {node.name} ({node.op_type}): {error}", [str(node.name)]) from None
            scope.results.update(zip(step.writes, results, strict=False))
            for value in step.reads:
                if self._last_reader.get(value) is step and isinstance(scope.results.get(value), Tensor):
                    scope.results.pop(value, None)
        return [scope.tensor(value) for value in self.outputs]


def _steps(model: ir.Model, *, packs: bool) -> list[Step]:
    shapes, opset = Shapes(model), model.opset_imports.get("", 0)
    groups: dict[object, list[Layer]] = defaultdict(list)
    matches = (RoundingStep.match(shapes, node) for node in model.graph if kind(node) == "QuantizeLinear")
    roundings = {step.node: step for step in matches if step}
    activations = {step.rows.node for step in roundings.values() if step.rows.node}
    covered = set(activations)
    # From the end, so that of two layers which meet in a residual sum the later one includes it.
    for node in reversed(model.graph):
        if layer := match_layer(shapes, node, covered):
            groups[packing_key(layer) if packs else node].insert(0, layer)
            covered.update(layer.nodes)
    # A residual is ready only at a layer's last node. Packed layers have none, and run when the first is needed.
    by_node: dict[ir.Node, Step] = {g[0].nodes[-1 if len(g) == 1 else 0]: LayerStep(g, opset) for g in groups.values()}
    # Only layers take the peaks in fp32. An activation keeps a step of its own for any other reader.
    fitting = [step for step in roundings.values() if covered.issuperset(step.readers_of_peaks)]
    by_node |= {step.node: step for step in fitting}
    covered = covered - activations | {step.peaks for step in fitting}
    steps: list[Step] = []
    for node in model.graph:
        if node in by_node:
            steps.append(by_node[node])
        elif tables := TablesStep.match(shapes, node):
            steps.append(tables)
        elif step := _NEUTRAL.get(kind(node)):
            steps.append(step(shapes, node))
        elif node not in covered:
            steps.append(NodeStep(node, opset))
    return with_vector_steps(steps, shapes) if PLAN_KEY in model.metadata_props else steps


class Draft:
    """A program that runs uncompiled, for the many graphs that a repair tries.

    A draft rounds after every node, and a compiled program after every kernel. So a draft's error is the larger.
    """

    fixed_shapes = False
    waiting_kernels: Collection[str] = ()

    def __init__(self, model: ir.Model, options: Mapping[str, str], device: torch.device) -> None:
        self._program, self._options, self._device = Program(model, options), options, device
        self._weights, self.cache_plan = Weights(device), self._program.cache_plan
        self.input_types: Mapping[str, str] = {name: dtype.name for name, dtype in self._program.input_types.items()}
        self.output_names: Sequence[str] = [str(value.name) for value in self._program.outputs]

    def program_for(self, _: Sequence[Tensor]) -> "Draft":
        return self

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        scope = Scope(self._device, self._weights, Choices(), self._options)
        return copied_into(outputs, self._program.run(scope, inputs))
