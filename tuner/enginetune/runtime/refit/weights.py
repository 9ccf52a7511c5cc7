"""Reads new weights, and checks all of them before any is applied."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import safetensors
from google.protobuf.message import DecodeError

from enginetune.api.errors import InvalidInputsError
from enginetune.api.validation import suggestion
from enginetune.device.tensor import DeviceTensor, dense_strides
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.refit.weight_map import Weight, WeightMap

Weights = Mapping[str, Any] | str | os.PathLike[str]

_SAFETENSORS_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_FLOATS = {np.dtype(kind) for kind in _SAFETENSORS_TYPES.values()}


def onnx_weights(path: Path) -> Arrays:
    values = ir.load(path).graph.initializers
    return {name: value.const_value.numpy() for name, value in values.items() if value.const_value is not None}


def checked(weights: Weights, weight_map: WeightMap) -> list[tuple[Weight, Array | DeviceTensor]]:
    known = {weight.name: weight for weight in weight_map.weights}
    given = weights if isinstance(weights, Mapping) else _read(Path(weights), known)
    if not given:
        raise InvalidInputsError(f"No refittable weight was given. This engine has {', '.join(list(known)[:5])}, ...")
    for name in given:
        if name not in known:
            raise InvalidInputsError(f"{name!r} is not a refittable weight of this engine; {suggestion(name, known)}")
    return [(known[name], _fitting(known[name], value)) for name, value in given.items()]


def _read(path: Path, known: Mapping[str, Weight]) -> Arrays:
    try:
        if path.suffix == ".onnx":  # A whole model has every weight, so only the refittable ones are meant.
            return {name: array for name, array in onnx_weights(path).items() if name in known}
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    except (OSError, ValueError, DecodeError, safetensors.SafetensorError) as error:
        raise InvalidInputsError(
            f"Cannot read weights from {path}: {error}. Give a .safetensors or .onnx file."
        ) from None
    for name, tensor in tensors.items():
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise InvalidInputsError(f"Weight {name!r} in {path} has type {tensor['dtype']}; give floating point.")
    return {n: np.frombuffer(t["data"], _SAFETENSORS_TYPES[t["dtype"]]).reshape(t["shape"]) for n, t in tensors.items()}


def _fitting(weight: Weight, value: Any) -> Array | DeviceTensor:
    tensor = _on_device(weight, value) if hasattr(value, "__cuda_array_interface__") else np.asarray(value)
    if tensor.shape != weight.shape:
        hint = " It may need transposing." if tensor.shape == weight.shape[::-1] else ""
        raise InvalidInputsError(
            f"Weight {weight.name!r} has shape {list(tensor.shape)}, not {list(weight.shape)}.{hint}"
        )
    if tensor.dtype not in _FLOATS:
        raise InvalidInputsError(f"Weight {weight.name!r} has type {tensor.dtype}; give floating point.")
    if isinstance(tensor, np.ndarray):
        largest = max(float(tensor.max()), -float(tensor.min()))
        for slot in weight.slots:
            if math.isnan(largest) or float(ml_dtypes.finfo(slot.dtype).max) < largest < math.inf:
                raise InvalidInputsError(
                    f"Weight {weight.name!r} holds {largest:g}, which the engine's {slot.dtype} cannot."
                )
    return tensor


def _on_device(weight: Weight, value: Any) -> DeviceTensor:
    interface = value.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    dense = dense_strides(shape, dtype)
    if tuple(interface.get("strides") or dense) != dense:
        raise InvalidInputsError(f"Weight {weight.name!r} is not contiguous in GPU memory. Make a contiguous copy.")
    # The interface has no word for bfloat16, and calls it two raw bytes.
    return DeviceTensor(interface["data"][0], shape, np.dtype(ml_dtypes.bfloat16) if dtype == "V2" else dtype, value)
