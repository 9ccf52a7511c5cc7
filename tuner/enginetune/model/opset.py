"""Brings a copy of a model with an old opset up to one that all back ends read."""

from pathlib import Path

import onnx
import onnx.version_converter

from enginetune.api.errors import InvalidModelError
from enginetune.model.loading.tidy import name_nodes, standard_opset
from enginetune.model.noise import with_fixed_noise
from enginetune.model.prepared import Example
from enginetune.model.reference.distance import distance
from enginetune.model.reference.session import Reference, RunError

OLDEST_RUN = 7
"""ONNX Runtime has no kernels for older opsets."""
OLDEST_KEPT = 11
TARGET = 13


def is_older(model: onnx.ModelProto, opset: int) -> bool:
    return 0 < standard_opset(model) < opset


def converted(model: onnx.ModelProto) -> onnx.ModelProto:
    # The converter follows the old rule that weights are inputs too.
    source = onnx.ModelProto.FromString(model.SerializeToString())
    source.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
    )
    try:
        copy = onnx.version_converter.convert_version(source, TARGET)
    except Exception as error:  # The converter's errors have no common base.
        cause = " ".join(str(error).split()).split("failed: ")[-1][:300]
        raise InvalidModelError(
            f"The model has opset {standard_opset(model)}, which cannot be converted to opset {TARGET}: {cause}. "
            "Export it with a newer opset."
        ) from None
    for field in ("input", "output"):
        copy.graph.ClearField(field)
        getattr(copy.graph, field).extend(getattr(model.graph, field))
    # The shapes that it inferred hold made-up names of axes.
    copy.graph.ClearField("value_info")
    copy.ir_version = max(copy.ir_version, 7)
    name_nodes(copy)
    return copy


def converted_if_faithful(
    model: onnx.ModelProto, examples: list[Example], path: Path, scratch: Path, *, has_fixed_noise: bool = False
) -> onnx.ModelProto | None:
    """Returns a converted copy if that gives the examples' outputs. The converter gets some operators wrong."""
    try:
        copy = converted(model)
        reference = Reference((has_fixed_noise and with_fixed_noise(copy)) or copy, path, scratch)
        answers = [(reference.run(example.inputs), example.outputs) for example in examples]
    except (InvalidModelError, RunError):
        return None
    same = all(distance(found[name], wanted[name]) <= 1e-5 for found, wanted in answers for name in wanted)
    return copy if same else None
