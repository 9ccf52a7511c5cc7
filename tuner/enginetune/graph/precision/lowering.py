"""The ways to lower a graph to a reduced precision that any back end can declare."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import onnx_ir as ir

from enginetune.api.spec import DeviceKind
from enginetune.graph.ir.edit import operands
from enginetune.graph.precision.half import STANDARD_OPERATORS, computes, convertible, to_half
from enginetune.graph.precision.layer_inputs import layer_inputs
from enginetune.graph.precision.outliers import bypass_passes
from enginetune.graph.precision.probe import ranges
from enginetune.graph.precision.quantize import quantizable, quantize_static
from enginetune.graph.precision.rounding import LayerInputs
from enginetune.graph.stages import PassInput

# Half of fp16's range, since unseen inputs reach further than the calibration's.
_NEAR_OVERFLOW = 32752
# Anything beyond this stands for "minus infinity" in a mask, and may saturate.
_SENTINEL = 1e29


class Lowering(ABC):
    """Lowers the graph of one stage to a precision. A repair asks it which nodes that concerns."""

    def __init__(self, given: PassInput) -> None:
        self.model, self.stage = given.model, given.before

    @abstractmethod
    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        """Lists the nodes that would compute in the lower precision."""

    @abstractmethod
    def apply(self, graph: ir.Model, keep: Collection[str]) -> int:
        """Lowers all but the kept nodes, and returns how many now compute in the lower precision."""

    def overflowing(self, graph: ir.Model) -> list[str]:
        """Lists the nodes that read or write numbers too large for the lower precision."""
        return []


class Half(Lowering):
    """Converts nodes to fp16 or bf16. `operators` are those for which the back end has kernels of that type."""

    def __init__(self, given: PassInput, dtype: ir.DataType, operators: Collection[str] = STANDARD_OPERATORS) -> None:
        super().__init__(given)
        self.dtype, self._operators = dtype, operators

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        return [node for node in convertible(graph, self.dtype, self._operators) if computes(node)]

    def apply(self, graph: ir.Model, keep: Collection[str]) -> int:
        return to_half(graph, self.dtype, keep, self._operators)

    def overflowing(self, graph: ir.Model) -> list[str]:
        if self.dtype != ir.DataType.FLOAT16:
            return []
        large = {n for n, seen in ranges(self.model, self.stage).items() if _NEAR_OVERFLOW < seen.peak < _SENTINEL}
        return [str(n.name) for n in self.candidates(graph) if any(v.name in large for v in (*operands(n), *n.outputs))]


class Quantizer(Lowering):
    """Computes MatMuls, and perhaps convolutions, in 8 bits. With `gptq`, weights are rounded for their inputs."""

    def __init__(self, given: PassInput, *, gptq: bool = False) -> None:
        super().__init__(given)
        self._gptq = gptq

    def inputs(self, models: dict[ir.Node, ir.Node]) -> dict[ir.Node, LayerInputs]:
        """Returns rows of inputs for each node whose weight is to be rounded for them."""
        return layer_inputs(self.model, self.stage, models) if self._gptq else {}

    @abstractmethod
    def quantize(self, graph: ir.Model, models: dict[ir.Node, ir.Node]) -> None:
        """Quantizes each node with the calibration of the node of the stage that it maps to, usually itself."""

    def apply(self, graph: ir.Model, keep: Collection[str]) -> int:
        candidates = self.candidates(graph)
        nodes = {node: node for node in candidates if node.name not in keep}
        if kept := [node for node in candidates if node not in nodes]:
            bypass_passes(graph, kept)
        if nodes:
            self._lower(graph, nodes)
        return len(nodes)

    def _lower(self, graph: ir.Model, nodes: dict[ir.Node, ir.Node]) -> None:
        self.quantize(graph, nodes)


class StaticQuantizer(Quantizer):
    """Adds Q/DQ nodes: for a CPU in int8, or for a GPU in `dtype` with the rest in `rest`."""

    def __init__(
        self,
        given: PassInput,
        dtype: ir.DataType = ir.DataType.INT8,
        rest: Half | None = None,
        *,
        per_channel: bool = True,
        per_row: bool = False,
        gptq: bool = False,
    ) -> None:
        super().__init__(given, gptq=gptq)
        self._scales = {"per_channel": per_channel, "per_row": per_row}
        self._dtype, self._rest, self._on_cpu = dtype, rest, given.device is DeviceKind.CPU

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        return quantizable(graph, static=True)

    def quantize(self, graph: ir.Model, models: dict[ir.Node, ir.Node], rest: Half | None = None) -> None:
        seen = ranges(self.model, self.stage)
        seen |= {str(node.outputs[0].name): seen[str(like.outputs[0].name)] for node, like in models.items()}
        input_ranges = {node: seen[str(operands(like)[0].name)] for node, like in models.items()}
        inputs, cpu_ranges = self.inputs(models), seen if self._on_cpu else None
        if rest:
            rest.apply(graph, rest.overflowing(graph))
        quantize_static(graph, input_ranges, self._dtype, cpu_ranges, inputs, **self._scales)

    def _lower(self, graph: ir.Model, nodes: dict[ir.Node, ir.Node]) -> None:
        self.quantize(graph, nodes, self._rest)
