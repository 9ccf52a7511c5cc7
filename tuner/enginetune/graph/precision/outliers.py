"""Evens out the inputs of MatMuls before they are quantized. In fp32 the graph computes what it did before.

A few channels of a transformer's activations are far larger than the rest, and use up the levels of all. Smoothing
divides them down and multiplies their weights, as SmoothQuant does. A rotation then spreads what still stands out over
its neighbours, which also helps with values that no calibration has seen. Where it can, the weights of an earlier layer
do both, so that they cost a call nothing.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, constant, made_by, operands, split_constant, typed
from enginetune.graph.precision.layer_inputs import layer_inputs
from enginetune.graph.precision.producers import Producer, Slot, producer_of, weights_before_gelu
from enginetune.graph.precision.quantize import (
    TINY,
    as_weight,
    by_source,
    cpu_scale,
    input_peaks,
    quantizable,
    weight_columns,
)
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Array

# The exponent by which an outlier moves from the inputs into weights of so many bits. Four have less room for it.
_SHARE_MOVED = {4: 0.25, 8: 0.5}
# A rotation is a MatMul in fp32. A wider one gains little accuracy, and costs much of the time that int8 saves.
_CHANNELS_ROTATED = 32
# A step that is a pass over the input is taken only if it narrows the input's range to this share.
_NARROWED = 0.8
# A step that an earlier layer's weights take over costs no time, but it may widen the range of the weights.
_NARROWED_FOR_FREE = 0.95
# Saving a pass may multiply a layer's error by this much.
_ERROR_FOR_A_PASS = 1.15
_SMOOTHED, _ROTATED = "enginetune.smoothed", "enginetune.rotated"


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
    if not (norm and _is_only_for(source, readers) and len(arrays) == len(set(weights)) == len(weights) > 0):
        inverse = editor.constant(1 / factors, f"{readers[0].name}/smoothing")
        result = typed(editor.add(readers[0], "Mul", source, inverse), source)
        result.metadata_props[_SMOOTHED] = "1"
        return result
    for weight, array in zip(weights, arrays, strict=True):
        editor.set_constant(norm, norm.inputs.index(weight), array / factors)
    return source


def bypass_passes(graph: ir.Model, kept: Collection[ir.Node]) -> None:
    """Takes the rotation and the division out of the way of layers that are not quantized after all."""
    editor = Editor(graph)
    for source, nodes in by_source(kept).items():
        if not _is_only_for(source, nodes):
            continue
        plain, rotation, inverse = source, _hadamard(1), np.ones(1, np.float32)
        if _ROTATED in source.metadata_props:
            blocks, matrix = _inputs_of(_inputs_of(source)[0])
            plain, rotation = _inputs_of(blocks)[0], np.asarray(constant(matrix))[0]
        if _SMOOTHED in plain.metadata_props and (pair := split_constant(plain.producer())):
            plain, inverse = pair[0], np.asarray(constant(pair[1]))
        for node in nodes if plain is not source else ():
            editor.set_constant(node, 1, as_weight(node, _rotated(weight_columns(node), rotation) * inverse[:, None]))
            node.replace_input_with(0, plain)
    editor.finish()


def even_out(graph: ir.Model, given: PassInput, *, rotates: bool) -> int:
    """Smooths and rotates those inputs of MatMuls with weights that gain by it. Returns their number."""
    editor, shapes, count = Editor(graph), given.shapes(graph), 0
    peaks = input_peaks(given.model, given.before)
    groups = by_source(quantizable(graph, static=False))
    inputs = layer_inputs(given.model, given.before, {own[0]: own[0] for own in groups.values()})
    private = {source for source, nodes in groups.items() if _is_only_for(source, nodes)}
    producers = {source: producer_of(source, shapes) for source in private}
    for source, nodes in groups.items():
        near, factors, shape = nodes[0], outlier_factors(peaks[str(source.name)], 8), shapes.of(source) or ()
        evened, producer, rotation = source, producers.get(source), _hadamard(1)
        if near in inputs:
            factors, rotation = _worthwhile(inputs[near].rows, factors, producer, rotates=rotates and bool(shape))
        if (factors == 1).all() and len(rotation) == 1:
            continue
        needs_pass, matrix = _needs_pass(rotation, producer), rotation
        sortable = weights_before_gelu(source) if needs_pass and source in private else ()
        if producer:
            producer.transform(editor, factors, _hadamard(1) if needs_pass else rotation)
        elif sortable and (shared := _sort_channels(editor, sortable, nodes, inputs[near].rows, factors, rotation)):
            factors, matrix = shared
        elif (factors != 1).any():
            evened = divided(editor, nodes, factors)
        if needs_pass:
            rows = [0] * (len(shape) - 1)
            blocks = editor.reshape(near, evened, [*rows, len(factors) // len(matrix), len(matrix)])
            # With a third axis, no quantizer takes this for a layer's weight.
            turned = editor.add(near, "MatMul", blocks, editor.constant(matrix[None], "hadamard"))
            evened = editor.reshape(near, turned, [*rows, len(factors)])
            evened.metadata_props[_ROTATED] = "1"
        for node in nodes:
            editor.set_constant(node, 1, as_weight(node, _rotated(weight_columns(node) * factors[:, None], rotation)))
            node.replace_input_with(0, typed(evened, source))
        count += 1
    editor.finish()
    return count


def _sort_channels(
    editor: Editor, weights: Sequence[Slot], readers: Sequence[ir.Node], rows: Array, factors: Array, rotation: Array
) -> tuple[Array, Array] | None:
    """Deals the channels out to the blocks, from the largest down, so that the rotation's matrix can smooth them.

    Each place in a block then has channels of like size, which share a factor. Returns the factors and that matrix. If
    the layers would lose too much by that, as they do with a few huge channels, it changes nothing and returns None.
    """
    peaks, columns = np.abs(rows).max(0), np.hstack([weight_columns(node) for node in readers])
    blocks = np.argsort(-peaks, kind="stable").reshape(len(rotation), -1).T
    # A mean that leans towards the largest, which sets the range.
    order, places = blocks.ravel(), np.mean(outlier_factors(peaks, 8)[blocks] ** 4, axis=0) ** 0.25
    shared = np.tile(places, len(blocks))
    allowed = _rounding_error(rows, columns, factors, rotation) * (_ERROR_FOR_A_PASS if (factors != 1).any() else 1)
    if not _rounding_error(rows[:, order], columns[order], shared, rotation) <= allowed:
        return None
    for node, index in weights:
        editor.set_constant(node, index, np.asarray(constant(node.inputs[index]))[..., order])
    for node in readers:
        editor.set_constant(node, 1, as_weight(node, weight_columns(node)[order]))
    return shared, rotation / places[:, None]


def _rounding_error(rows: Array, columns: Array, factors: Array, rotation: Array) -> float:
    """Estimates, up to a constant factor, the error of a product once both its sides are evened out and rounded."""
    rows, columns = (rows / factors).reshape(-1, len(rotation)) @ rotation, _rotated(columns * np.c_[factors], rotation)
    of_inputs = np.ptp(rows) / 255 * np.linalg.norm(columns)
    of_weights = np.linalg.norm(cpu_scale(columns)) * np.sqrt(np.mean(rows**2) * len(columns))
    return math.hypot(of_inputs, of_weights)


def _worthwhile(rows: Array, factors: Array, producer: Producer | None, *, rotates: bool) -> tuple[Array, Array]:
    """Returns the factors, and the matrix for each block of channels. A step that would gain too little is all ones."""
    widths = (1, producer.mixable if producer else 1, rows.shape[1]) if rotates else (1,)
    matrices = map(_hadamard, sorted({math.gcd(width, _CHANNELS_ROTATED) for width in widths}))

    def cost(steps: tuple[Array, Array]) -> float:
        divisors, matrix = steps
        width = float(np.ptp((rows / divisors).reshape(-1, len(matrix)) @ matrix))
        if divisors is factors:
            width /= _NARROWED_FOR_FREE if producer else _NARROWED
        if len(matrix) > 1:
            width /= _NARROWED if _needs_pass(matrix, producer) else _NARROWED_FOR_FREE
        return width

    return min(itertools.product((np.ones_like(factors), factors), matrices), key=cost)


def _needs_pass(rotation: Array, producer: Producer | None) -> bool:
    return (producer.mixable if producer else 1) % len(rotation) != 0


def _is_only_for(source: ir.Value, readers: Sequence[ir.Node]) -> bool:
    return not source.is_graph_output() and set(source.uses()) == {(node, 0) for node in readers}


def _inputs_of(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    assert node is not None
    return operands(node)


def _rotated(columns: Array, rotation: Array) -> Array:
    return np.asarray((rotation @ columns.reshape(-1, len(rotation), columns.shape[1])).reshape(columns.shape))


def _hadamard(size: int) -> Array:
    """Returns the Hadamard matrix of a power of two, scaled so that it is its own inverse."""
    places = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(places[:, None] & places)
    return np.asarray(signs / math.sqrt(size), np.float32)
