"""Evens out the inputs of MatMuls before they are quantized. In fp32 the graph computes what it did before.

A few channels of a transformer's activations are far larger than the rest, and use up the levels of all. Smoothing
divides them down and multiplies their weights, as SmoothQuant does. A rotation then spreads what still stands out over
its neighbours, which also helps with values that no calibration has seen.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, constant, made_by, operands, split_constant, typed
from enginetune.graph.precision.layer_inputs import layer_inputs
from enginetune.graph.precision.quantize import TINY, as_weight, by_source, input_peaks, quantizable, weight_columns
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

# The exponent by which an outlier moves from the inputs into weights of so many bits. Four have less room for it.
_SHARE_MOVED = {4: 0.25, 8: 0.5}
# A rotation is a MatMul in fp32. A wider one gains little accuracy, and costs much of the time that int8 saves.
_CHANNELS_ROTATED = 32
# Each step is a pass over the input, and is taken only if it narrows the input's range to this share.
_NARROWED = 0.7
_SMOOTHED = "enginetune.smoothed"


def outlier_factors(peaks: Array, bits: int) -> Array:
    """Returns the factor by which each input channel is divided, and its weights multiplied.

    An outlying channel then no longer uses up the levels of its neighbours, and its weights are rounded more finely.
    """
    ratios = peaks / max(float(np.median(peaks)), TINY)
    return np.asarray(np.clip(np.nan_to_num(ratios, nan=1), 1, 1e4) ** _SHARE_MOVED[bits], np.float32)


def divided(editor: Editor, readers: Sequence[ir.Node], factors: Array) -> ir.Value:
    """Returns the layers' input over the factors. A norm that only they read divides its own weights, for nothing."""
    source, weights = operands(readers[0])[0], []
    if norm := made_by(source, "LayerNormalization", "RMSNormalization"):
        weights = operands(norm)[1:]
    elif pair := split_constant(norm := made_by(source, "Mul")):
        weights = [pair[1]]
    arrays = [array for each in weights if (array := constant(each)) is not None and array.shape == factors.shape]
    is_theirs = not source.is_graph_output() and set(source.uses()) == {(node, 0) for node in readers}
    if not (norm and is_theirs and len(arrays) == len(set(weights)) == len(weights) > 0):
        inverse = editor.constant(1 / factors, f"{readers[0].name}/smoothing")
        result = typed(editor.add(readers[0], "Mul", source, inverse), source)
        result.metadata_props[_SMOOTHED] = "1"
        return result
    for weight, array in zip(weights, arrays, strict=True):
        editor.set_constant(norm, norm.inputs.index(weight), array / factors)
    return source


def unsmooth(graph: ir.Model, kept: Collection[ir.Node]) -> None:
    """Takes the division out of the way of layers that are not quantized after all, as it is a pass of its own."""
    editor = Editor(graph)
    for source, nodes in by_source(kept).items():
        pair = split_constant(source.producer()) if _SMOOTHED in source.metadata_props else None
        if pair and set(source.uses()) == {(node, 0) for node in nodes}:
            for node in nodes:
                editor.set_constant(node, 1, as_weight(node, weight_columns(node) * np.c_[constant(pair[1])]))
                node.replace_input_with(0, pair[0])
    editor.finish()


def even_out(graph: ir.Model, given: PassInput, *, rotates: bool) -> int:
    """Smooths and rotates those inputs of MatMuls with weights that gain by it. Returns their number."""
    editor, shapes, count = Editor(graph), given.shapes(graph), 0
    peaks = input_peaks(given.model, given.before)
    groups = by_source(quantizable(graph, static=False))
    inputs = layer_inputs(given.model, given.before, {own[0]: own[0] for own in groups.values()})
    for source, nodes in groups.items():
        near, factors, shape = nodes[0], outlier_factors(peaks[str(source.name)], 8), shapes.of(source) or ()
        rotation = _hadamard(1)
        if near in inputs:
            factors, rotation = _worthwhile(inputs[near].rows, factors, rotates=rotates and bool(shape))
        if (factors == 1).all() and len(rotation) == 1:
            continue
        evened = source if (factors == 1).all() else divided(editor, nodes, factors)
        if len(rotation) > 1:
            rows = [0] * (len(shape) - 1)
            blocks = editor.reshape(near, evened, [*rows, len(factors) // len(rotation), len(rotation)])
            # With a third axis, no quantizer takes this for a layer's weight.
            turned = editor.add(near, "MatMul", blocks, editor.constant(rotation[None], "hadamard"))
            evened = editor.reshape(near, turned, [*rows, len(factors)])
        for node in nodes:
            columns = weight_columns(node) * factors[:, None]
            columns = (rotation @ columns.reshape(-1, len(rotation), columns.shape[1])).reshape(columns.shape)
            editor.set_constant(node, 1, as_weight(node, columns))
            node.replace_input_with(0, typed(evened, source))
        count += 1
    editor.finish()
    return count


def _worthwhile(rows: Array, factors: Array, *, rotates: bool) -> tuple[Array, Array]:
    """Returns the factors, and the matrix for each block of channels. A step that would gain too little is all ones."""
    matrices = [_hadamard(1), _hadamard(math.gcd(rows.shape[1], _CHANNELS_ROTATED))][: 1 + rotates]

    def cost(steps: tuple[Array, Array]) -> float:
        divisors, matrix = steps
        width = np.ptp((rows / divisors).reshape(-1, len(matrix)) @ matrix)
        return float(width / _NARROWED ** ((divisors is factors) + (len(matrix) > 1)))

    return min(itertools.product((np.ones_like(factors), factors), matrices), key=cost)


def _hadamard(size: int) -> Array:
    """Returns the Hadamard matrix of a power of two, scaled so that it is its own inverse."""
    places = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(places[:, None] & places)
    return np.asarray(signs / math.sqrt(size), np.float32)
