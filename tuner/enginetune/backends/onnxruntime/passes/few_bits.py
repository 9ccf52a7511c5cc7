"""Stores the weights of MatMuls in 8 or 4 bits, for decoders, whose steps wait for memory and not for arithmetic."""

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import CONTRIB, Editor, operands, typed
from enginetune.graph.precision.groups import round_in_groups
from enginetune.graph.precision.lowering import Quantizer
from enginetune.graph.precision.outliers import outlier_factors
from enginetune.graph.precision.probe import channel_peaks
from enginetune.graph.precision.quantize import input_widths, quantizable, weight_columns
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

# The kernel rounds each group of a row's inputs to int8 with a scale of its own, so rows stay independent.
_SUMS_IN_INT8 = 4


class WeightQuantizer(Quantizer):
    """Lowers MatMuls to MatMulNBits."""

    def __init__(self, given: PassInput, bits: int, group_size: int, *, gptq: bool) -> None:
        super().__init__(given, gptq=gptq)
        self._bits, self._size = bits, group_size

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        return [node for node in quantizable(graph, static=False) if len(weight_columns(node)) >= self._size]

    def quantize(self, graph: ir.Model, models: dict[ir.Node, ir.Node]) -> None:
        editor, peaks = Editor(graph), channel_peaks(self.model, self.stage, input_widths(self.stage.load()))
        evened: dict[ir.Value, tuple[ir.Value, Array]] = {}
        results, inputs = {}, self.inputs(models)
        for node, like in models.items():
            source, weight, *biases = operands(node)
            if source not in evened:
                factors = outlier_factors(peaks[str(operands(like)[0].name)], self._bits)
                inverse = editor.constant(1 / factors, f"{node.name}/outliers")
                evened[source] = typed(editor.add(node, "Mul", source, inverse), source), factors
            source, factors = evened[source]
            columns = weight_columns(node) * factors[:, None]
            levels, scales, zeros = round_in_groups(columns, self._bits, self._size, inputs.get(node), 1 / factors)
            parts = {"quantized": self._packed(levels), "scale": scales, "zero": self._packed(zeros)}
            constants = [editor.constant(array, f"{weight.name}/{role}") for role, array in parts.items()]
            settings = {"K": columns.shape[0], "N": columns.shape[1], "bits": self._bits, "block_size": self._size}
            result = editor.add(
                node, f"{CONTRIB}::MatMulNBits", source, *constants, accuracy_level=_SUMS_IN_INT8, **settings
            )
            for bias in biases:
                result = editor.add(node, "Add", typed(result, source), bias)
            results[node.outputs[0]] = typed(result, source)
        editor.replace_all(results)

    def _packed(self, levels: Array) -> Array:
        """Returns two values of 4 bits in each byte, the first in its lower half."""
        if self._bits == 8:
            return levels
        even = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, levels.shape[-1] % 2)])
        return np.asarray(even[..., ::2] | even[..., 1::2] << 4)
