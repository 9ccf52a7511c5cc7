"""Gives one spelling to what exporters write in many ways, pins axes, and folds what is then constant."""

import json
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from enginetune.graph.ir.edit import Editor, attribute, constant, kind, made_by, operands, sole_reader, typed
from enginetune.graph.ir.fold import fold, fold_branches, pin
from enginetune.graph.ir.shapes import REFITTABLE_KEY, Ranges, Shapes
from enginetune.graph.patterns.formulas import match_layer_norm
from enginetune.graph.stages import PassInput
from enginetune.model.prepared import Purpose

_LAYER_NORM_OPSET = 17
_LARGEST_INLINE_BYTES = 1024


def normalize(model: ir.Model, opset: int, ranges: Ranges, refittable: Sequence[str] = ()) -> int:
    """Inlines, folds, and raises the operator set to `opset` if ONNX knows how. That only prepares for other passes."""
    model.metadata_props.pop(REFITTABLE_KEY, None)
    if refittable:
        model.metadata_props[REFITTABLE_KEY] = json.dumps(refittable)
    if model.functions:
        passes.InlinePass()(model)
    model.ir_version = max(model.ir_version, 8)
    lift_constants(model)
    passes.NameFixPass()(model)
    infer_types(model)
    shapes = fold(model, ranges)
    if model.opset_imports.get("", opset) < opset:
        raise_opset(model, opset, shapes)
        shapes = fold(model, ranges)
    editor = Editor(model)
    for node in () if refittable else editor.nodes("BatchNormalization"):
        _fold_batch_norm(editor, node)
    if editor.opset >= _LAYER_NORM_OPSET:
        for node in editor.nodes("Sqrt"):
            # ONNX has the neutral node for it. As one node, it sums in fp32 at any precision.
            if norm := match_layer_norm(shapes, node):
                fused = editor.add(norm.last, "LayerNormalization", *norm.inputs, axis=-1, epsilon=norm.epsilon)
                editor.replace(norm.last.outputs[0], typed(fused, norm.inputs[0]))
    editor.finish()
    return 0


def lift_constants(model: ir.Model) -> None:
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for graph in model.graphs():
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())


def _outline(model: ir.Model) -> onnx.ModelProto:
    """Returns the model with its weights as inputs, which keeps it under the 2 GB that ONNX's own tools take."""
    graph = model.graph
    weights = [v for v in graph.initializers.values() if v.const_value and v.const_value.nbytes > _LARGEST_INLINE_BYTES]
    for weight in weights:
        del graph.initializers[str(weight.name)]
    proto = ir.serde.serialize_model(model)
    proto.graph.input.extend(ir.serde.serialize_value(weight) for weight in weights)
    for weight in weights:
        graph.register_initializer(weight)
    return proto


def infer_types(model: ir.Model) -> None:
    """Types the values that Shapes cannot: those in and after control flow. Drops stated shapes, which may be stale."""
    values = [output for node in model.graph.all_nodes() for output in node.outputs]
    for value in values:
        if not value.is_graph_output():
            value.shape = None
    inferred = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(_outline(model)))
    # Paired by place, since the two branches of an If may use one name for values of different types.
    for value, found in zip(values, (out for node in inferred.graph.all_nodes() for out in node.outputs), strict=False):
        if value.type is None and value.name == found.name:
            value.type = found.type


def raise_opset(model: ir.Model, opset: int, shapes: Shapes) -> None:
    """Converts the model to a newer operator set, with new nodes and values. It stays as it is if ONNX cannot."""
    for node in model.graph:
        # The converter wraps a softmax in reshapes unless it can see that the axis is the last.
        if kind(node) == "Softmax" and attribute(node, "axis", 1) + 1 == shapes.rank(node.inputs[0]):
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
    try:
        converted = ir.serde.deserialize_model(onnx.version_converter.convert_version(_outline(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return
    graph, count = converted.graph, len(model.graph.inputs)
    # Small weights, and those of branches, went through the converter. Any that lie in a file have lost its folder.
    tensors = (value.const_value for each in model.graphs() for value in each.initializers.values())
    if stored := next((tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)), None):
        ir.external_data.set_base_dir(graph, stored.base_dir)
    while len(graph.inputs) > count:
        weight = graph.inputs.pop()
        weight.const_value = model.graph.initializers[str(weight.name)].const_value
        graph.register_initializer(weight)
    for new, old in zip(graph.outputs, model.graph.outputs, strict=True):
        new.shape = old.shape
    model.graph = graph
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    lift_constants(model)
    passes.NameFixPass()(model)
    infer_types(model)


def _fold_batch_norm(editor: Editor, node: ir.Node) -> None:
    source, *statistics = operands(node)
    conv = made_by(source, "Conv")
    if conv is None or sole_reader(source, "BatchNormalization") is None or len(node.outputs) > 1:
        return
    arrays = [array for value in statistics + operands(conv)[1:] if (array := constant(value)) is not None]
    if len(arrays) != len(statistics) + len(operands(conv)) - 1 or any(array.dtype != np.float32 for array in arrays):
        return
    scale, offset, mean, variance, weight, *bias = arrays
    factor = scale / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
    editor.set_constant(conv, 1, weight * factor.reshape(-1, *[1] * (weight.ndim - 1)))
    editor.set_constant(conv, 2, (sum(bias) - mean) * factor + offset)
    editor.replace(node.outputs[0], source)


def assume_values(model: ir.Model, given: PassInput) -> int:
    """Folds the branches that the job's fixed values decide. A call with other values goes to the original model."""
    signature = given.model.info.signature
    if not (signature.values and given.model.info.facts.control_flow_node):
        return 0
    inputs = given.model.examples(Purpose.SEARCH)[0].inputs
    count = fold_branches(model, Shapes(model, given.ranges, {name: inputs[name] for name in signature.values}))
    fold(model, given.ranges)
    return count


def fold_constants(model: ir.Model, given: PassInput) -> int:
    """Tidies up after other passes."""
    fold(model, given.ranges)
    return 0


def pin_dimensions(graph: ir.Model, given: PassInput) -> int:
    """Fixes each axis that has one size, and the batch in the phase that knows it. Returns the axes that it fixed."""
    signature = given.model.info.signature
    sizes = {name: dim.min for name, dim in signature.dims.items() if dim.is_fixed}
    if signature.batch_dim and given.batch_size:
        sizes[signature.batch_dim] = given.batch_size
    pin(graph, sizes, given.ranges)
    return len(sizes)


def pin_image_size(graph: ir.Model, given: PassInput) -> int:
    """Prepares for passes that need to know the size of an image."""
    pin_dimensions(graph, given)
    return 0
