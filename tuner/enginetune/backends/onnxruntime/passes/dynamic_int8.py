"""Quantizes MatMuls to int8 with scales for the activations that are found in each run."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import CONTRIB, Editor, constant, kind, operands, sole_reader, split_constant, typed
from enginetune.graph.precision.lowering import Quantizer
from enginetune.graph.precision.probe import reduce
from enginetune.graph.precision.quantize import (
    TINY,
    by_source,
    cpu_levels,
    cpu_scale,
    input_peaks,
    quantizable,
    weight_columns,
)
from enginetune.graph.precision.rounding import LayerInputs
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

_ONE_SCALE = f"{CONTRIB}::DynamicQuantizeMatMul"
_BIAS_GELU = f"{CONTRIB}::BiasGelu"
# An outlying channel peaks at this multiple of the median channel, or more.
_OUTLYING = 1.5
_MOST_OUTLIERS = 32


class DynamicQuantizer(Quantizer):
    """Quantizes MatMuls dynamically. `balanced` treats outlying channels apart, and scales each row by itself."""

    def __init__(self, given: PassInput, *, balanced: bool, gptq: bool) -> None:
        super().__init__(given, gptq=gptq)
        self._balanced = balanced

    def candidates(self, graph: ir.Model) -> list[ir.Node]:
        return quantizable(graph, static=False)

    def quantize(self, graph: ir.Model, models: dict[ir.Node, ir.Node]) -> None:
        if not self._balanced:
            return quantize_dynamic(graph, models, None, self.inputs(models))
        peaks = input_peaks(self.model, self.stage)
        own = {str(operands(node)[0].name): peaks[str(operands(like)[0].name)] for node, like in models.items()}
        return quantize_dynamic(graph, models, own, self.inputs(models))


def quantize_dynamic(
    model: ir.Model,
    nodes: Collection[ir.Node],
    peaks: Mapping[str, Array] | None,
    inputs: Mapping[ir.Node, LayerInputs],
) -> None:
    """Scales each input by its range in that very run.

    Given the `peaks` of the inputs' channels, it keeps a few large numbers from using up the 256 levels: outlying
    channels are multiplied apart in fp32, and each row of the rest gets a scale of its own.
    """
    editor, results = Editor(model), {}
    for source, group in by_source(nodes).items():
        near, rest, apart = group[0], source, None
        outliers = _outliers(peaks[str(source.name)]) if peaks is not None else np.array([], np.int64)
        ordinary = np.isin(np.arange(len(weight_columns(near))), outliers, invert=True).astype(np.float32)
        if outliers.size:
            apart = editor.add(near, "Gather", source, editor.constant(outliers, f"{near.name}/outliers"), axis=-1)
            rest = editor.add(near, "Mul", source, editor.constant(ordinary, f"{near.name}/ordinary"))
        rows = None if peaks is None else _Rows(editor, near, rest, apart)
        for node in group:
            name, weight = operands(node)[1].name, weight_columns(node)
            scale = cpu_scale(columns := weight * ordinary[:, None])
            rounded = cpu_levels(columns, scale, inputs.get(node), ordinary)
            levels = editor.constant(rounded.astype(np.int8), f"{name}/quantized")
            scales = editor.constant(scale, f"{name}/scale")
            if rows:
                result = rows.times(node, levels, scales, weight[outliers])
            else:
                result = editor.add(node, _ONE_SCALE, rest, levels, scales)
            for bias in operands(node)[2:]:
                result = editor.add(node, "Add", result, bias)
            results[node.outputs[0]] = typed(result, source)
    editor.replace_all(results)


def separate_rows(graph: ir.Model, given: PassInput) -> int:
    """Gives each row its own scale. With one scale for a whole batch, a large row would coarsen all the others."""
    signature = given.model.info.signature
    most = max(
        given.batch_size or 1,
        signature.fixed_batch,
        *(given.ranges.get(str(s.shape[0]), (1, 1))[1] for s in signature.inputs if s.shape),
    )
    # Those of a model that came quantized are part of what it computes.
    if most == 1 or given.model.info.facts.precision != "fp32":
        return 0
    editor, results = Editor(graph), dict[ir.Value, ir.Value]()
    for source, group in by_source(list(editor.nodes(_ONE_SCALE))).items():
        rows = _Rows(editor, group[0], source, None)
        for node in group:
            _, levels, scales = operands(node)
            results[node.outputs[0]] = typed(rows.times(node, levels, scales), source)
    editor.replace_all(results)
    return len(results)


def fuse_products(graph: ir.Model, _: PassInput) -> int:
    """Adds each bias inside its product's kernel, and joins the products of one input, which is then rounded once."""
    editor = Editor(graph)
    nodes = list(filter(_is_plain, editor.nodes(_ONE_SCALE)))
    count = sum(_take_bias(editor, node) for node in nodes)
    groups = [group for group in by_source(nodes).values() if len(group) > 1]
    for group in groups:
        _join(editor, group)
    editor.finish()
    return count + len(groups)


def _is_plain(node: ir.Node) -> bool:
    """Whether the node is as `quantize_dynamic` makes it. A model may bring its own, with other scales and zeros."""
    levels, scales, *others = map(constant, node.inputs[1:])
    if levels is None or scales is None or others:
        return False
    return levels.dtype == np.int8 and levels.ndim == 2 and scales.shape == levels.shape[1:]


def _take_bias(editor: Editor, node: ir.Node) -> bool:
    parts = split_constant(reader := sole_reader(node.outputs[0], "Add", _BIAS_GELU))
    if not (reader and parts and parts[1].shape == operands(node)[2].shape):
        return False
    node.resize_inputs(5)
    node.replace_input_with(3, editor.constant(np.zeros((), np.int8), "zero"))
    node.replace_input_with(4, parts[1])
    if kind(reader) == _BIAS_GELU:
        editor.fuse(reader, f"{CONTRIB}::Gelu", node.outputs[0])
    else:
        editor.replace(reader.outputs[0], node.outputs[0])
    return True


def _join(editor: Editor, nodes: Sequence[ir.Node]) -> None:
    """Each column has its own scale, so the results are the same."""
    first, weights = nodes[0], [[np.asarray(constant(value)) for value in operands(node)[1:]] for node in nodes]
    levels, scales = ([own[index] for own in weights] for index in (0, 1))
    biases = [own[3] if own[2:] else np.zeros_like(own[1]) for own in weights]
    joined = {"quantized": np.hstack(levels), "scale": np.hstack(scales), "zero": np.zeros((), np.int8)}
    stored = (editor.constant(array, f"{first.name}/{role}") for role, array in joined.items())
    bias = editor.constant(np.hstack(biases), f"{first.name}/bias")
    product = editor.add(first, _ONE_SCALE, first.inputs[0], *stored, bias)
    split = editor.add(first, "Split", product, editor.integers([len(each) for each in scales]), axis=-1).producer()
    assert split is not None
    split.resize_outputs(len(nodes))
    for node, part in zip(nodes, split.outputs, strict=True):
        part.name = editor.value(f"{node.name}/part").name
        editor.replace(node.outputs[0], typed(part, node.outputs[0]))


class _Rows:
    """A tensor in 8 bits, each of whose rows spans the 256 levels by itself."""

    def __init__(self, editor: Editor, near: ir.Node, value: ir.Value, apart: ir.Value | None) -> None:
        """Quantizes the rows. The channels in `apart` stay in fp32."""
        self._editor = editor
        low, high = (reduce(editor, near, operator, value, -1) for operator in ("ReduceMin", "ReduceMax"))
        self._span = editor.add(near, "Max", editor.add(near, "Sub", high, low), self._number(TINY))
        shares = editor.add(
            near, "Mul", editor.add(near, "Sub", value, low), editor.add(near, "Reciprocal", self._span)
        )
        self._step = self._number(1 / 255)
        self._levels = editor.add(
            near, "QuantizeLinear", shares, self._step, editor.constant(np.zeros((), np.uint8), "zero")
        )
        self._exact = low if apart is None else editor.add(near, "Concat", apart, low, axis=-1)

    def times(self, node: ir.Node, levels: ir.Value, scales: ir.Value, apart: Array | None = None) -> ir.Value:
        """Returns the product with an 8-bit weight. `apart` has the weight's rows for the channels in fp32."""
        editor = self._editor
        sums = typed(
            editor.add(node, f"{CONTRIB}::MatMulIntegerToFloat", self._levels, levels, self._step, scales), scales
        )
        # Each row's lowest value was taken off all its channels, so it meets the sum of each column.
        totals = np.asarray(constant(levels)).sum(0, dtype=np.float32) * np.asarray(constant(scales))
        weight = totals[None] if apart is None else np.vstack([apart, totals])
        exact = editor.add(node, "MatMul", self._exact, editor.constant(weight, f"{levels.name}/exact"))
        return editor.add(node, "Add", editor.add(node, "Mul", sums, self._span), exact)

    def _number(self, value: float) -> ir.Value:
        return self._editor.constant(np.array(value, np.float32), "number")


def _outliers(peaks: Array) -> Array:
    largest = np.argsort(-peaks, kind="stable")[: min(_MOST_OUTLIERS, len(peaks) // 16)]
    return np.sort(largest[peaks[largest] > _OUTLYING * np.median(peaks)]).astype(np.int64)
