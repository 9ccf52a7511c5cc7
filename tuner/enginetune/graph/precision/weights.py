"""Stores the weights of MatMuls in 8 or 4 bits, for decoders, whose steps wait for memory and not for arithmetic."""

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import CONTRIB, Editor, operands, typed
from enginetune.graph.precision.groups import round_in_groups
from enginetune.graph.precision.lowering import Half, Quantizer
from enginetune.graph.precision.outliers import divided, outlier_factors
from enginetune.graph.precision.quantize import by_source, input_peaks, quantizable, weight_columns
from enginetune.graph.precision.rounding import LayerInputs
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

FEW_BITS = f"{CONTRIB}::MatMulNBits"
# ONNX Runtime's kernel rounds each group of a row's inputs to int8 with its own scale, so rows stay apart.
_SUMS_IN_INT8 = 4
_FEWEST_INPUTS = 32


class WeightQuantizer(Quantizer):
    """Lowers MatMuls to MatMulNBits, and then everything to `rest`, if that is given."""

    def __init__(self, given: PassInput, bits: int, group_size: int, rest: Half | None = None, *, gptq: bool) -> None:
        super().__init__(given, gptq=gptq)
        self._bits, self._size, self._rest = bits, group_size, rest

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        return [node for node in quantizable(graph, static=False) if len(weight_columns(node)) >= _FEWEST_INPUTS]

    def quantize(self, graph: ir.Model, models: dict[ir.Node, ir.Node]) -> None:
        editor, peaks = Editor(graph), input_peaks(self.model, self.stage)
        results, inputs = {}, self.inputs(models)
        for nodes in by_source(models).values():
            factors = outlier_factors(peaks[str(operands(models[nodes[0]])[0].name)], self._bits)
            source = divided(editor, nodes, factors)
            for node in nodes:
                results[node.outputs[0]] = self._product(editor, node, source, factors, inputs.get(node))
        editor.replace_all(results)

    def _lower(self, graph: ir.Model, nodes: dict[ir.Node, ir.Node]) -> None:
        wide = self._rest.overflowing(graph) if self._rest else []
        self.quantize(graph, nodes)
        if self._rest:
            parts = (f"{name}/{part}" for name in wide for part in ("Mul", "MatMulNBits", "Add"))
            self._rest.apply(graph, {*wide, *parts})

    def _product(
        self, editor: Editor, node: ir.Node, source: ir.Value, factors: Array, inputs: LayerInputs | None
    ) -> ir.Value:
        """Adds a layer for a source that is divided by `factors`."""
        _, weight, *biases = operands(node)
        columns = weight_columns(node) * factors[:, None]
        levels, scales, zeros = round_in_groups(columns, self._bits, self._size, inputs, 1 / factors)
        parts = {"quantized": self._packed(levels), "scale": scales, "zero": self._packed(zeros)}
        constants = [editor.constant(array, f"{weight.name}/{role}") for role, array in parts.items()]
        settings = {"K": columns.shape[0], "N": columns.shape[1], "bits": self._bits, "block_size": self._size}
        result = editor.add(node, FEW_BITS, source, *constants, accuracy_level=_SUMS_IN_INT8, **settings)
        for bias in biases:
            result = editor.add(node, "Add", typed(result, source), bias)
        return typed(result, source)

    def _packed(self, levels: Array) -> Array:
        """Returns two values of 4 bits in each byte, the first in its lower half."""
        if self._bits == 8:
            return levels
        even = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, levels.shape[-1] % 2)])
        return np.asarray(even[..., ::2] | even[..., 1::2] << 4)
