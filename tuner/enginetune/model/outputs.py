"""Finds a model's class scores, and checks the size of its outputs and those that a job's limits name."""

import math
import re
from collections.abc import Mapping, Sequence

import onnx

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.units import format_bytes
from enginetune.api.validation import suggestion
from enginetune.model.inputs.axes import shape_at
from enginetune.model.inputs.declared import declared_inputs
from enginetune.model.inputs.flow import Flow
from enginetune.model.limits import MAX_TENSOR_BYTES

_SCORES = re.compile(r"logit|prob|score|class|label", re.IGNORECASE)
_NO_SCORES = re.compile(r"box|coord|keypoint|feat|hidden|embed|pooler|present|state|map", re.IGNORECASE)


def class_scores(outputs: Sequence[TensorSpec]) -> list[str]:
    """Lists the outputs in which the index of the largest value is an answer, unlike in boxes or features."""

    def is_scores(spec: TensorSpec) -> bool:
        if not spec.dtype.startswith("float") or not 1 <= len(spec.shape) <= 3 or _NO_SCORES.search(spec.name):
            return False
        is_box = spec.shape[-1] == 4 and len(spec.shape) + len(outputs) > 3
        return bool(_SCORES.search(spec.name)) or (not is_box and (len(outputs) == 1 or len(spec.shape) <= 2))

    return [spec.name for spec in outputs if is_scores(spec)]


def check_output_sizes(model: onnx.ModelProto, flow: Flow, sizes: Mapping[str, int]) -> None:
    """Refuses an output that is too large at these sizes, before it is computed. Not every size can be foreseen."""
    shapes = {value.name: flow.shapes.get(value.name, ["?"]) for value in model.graph.output}
    if any(isinstance(axis, str) and axis not in sizes for shape in shapes.values() for axis in shape):
        shapes |= _inferred_shapes(model, sizes)
    for value in (value for value in model.graph.output if value.type.tensor_type.elem_type):
        shape = [axis if isinstance(axis, int) else sizes.get(axis, 1) for axis in shapes[value.name]]
        size = math.prod(shape) * onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).itemsize
        if size > MAX_TENSOR_BYTES:
            raise InvalidSpecError(
                f"The output {value.name} would take {format_bytes(min(size, 2**80))} at the shape {shape}, and the "
                f"limit for a tensor is {format_bytes(MAX_TENSOR_BYTES)}. Lower " + spec_field("inputs.dims") + "."
            )


def _inferred_shapes(model: onnx.ModelProto, sizes: Mapping[str, int]) -> dict[str, list[int | str]]:
    """Returns the shapes of those outputs that follow from the sizes of the inputs, as that of a Resize does."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    fixed.graph.ClearField("value_info")
    for value in fixed.graph.output:
        value.type.tensor_type.ClearField("shape")
    specs = {spec.name: spec for spec in declared_inputs(model)}
    for value in (value for value in fixed.graph.input if value.name in specs):
        for dim, size in zip(value.type.tensor_type.shape.dim, shape_at(specs[value.name], sizes), strict=False):
            dim.dim_value = size
    shapes = Flow(fixed).shapes
    found = {value.name: shapes.get(value.name, ["?"]) for value in model.graph.output}
    return {name: shape for name, shape in found.items() if all(isinstance(axis, int) for axis in shape)}


def check_output_names(limits: AccuracyLimits, outputs: Sequence[str]) -> None:
    named = {spec_field("accuracy.outputs", name): name for name in limits.outputs}
    if task := limits.task:
        named |= {
            spec_field("accuracy.task", key): name for key in ("output", "scores") if (name := getattr(task, key))
        }
    for field, name in named.items():
        if name not in outputs:
            raise InvalidSpecError(field + f": the model has no output {name!r}; {suggestion(name, outputs)}")
    if not any(limits.for_output(name).check for name in outputs):
        raise InvalidSpecError(
            spec_field("accuracy.outputs") + ": no output is left to check. Keep those that you read."
        )
