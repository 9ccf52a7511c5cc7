"""Reads new weights, checks all of them, and then hands them to an engine's sessions in the built graph's types."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import safetensors
from google.protobuf.message import DecodeError

from enginetune.api.errors import InvalidInputsError
from enginetune.api.spec import DeviceKind
from enginetune.api.validation import suggestion
from enginetune.backends.base import Refitting
from enginetune.device.tensor import DeviceTensor, is_on_gpu
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.refit.weight_map import ParameterIndex, Weight, WeightMap, WeightSlot

if TYPE_CHECKING:
    from enginetune.runtime.cuda.runner import CudaRunner

Weights = Mapping[str, Any] | str | os.PathLike[str]
CheckedWeights = Sequence[tuple[Weight, Array | DeviceTensor]]

_SAFETENSORS_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_FLOATS = {np.dtype(kind) for kind in _SAFETENSORS_TYPES.values()}


def onnx_weights(path: Path) -> Arrays:
    values = ir.load(path).graph.initializers
    return {name: value.const_value.numpy() for name, value in values.items() if value.const_value is not None}


def checked(weights: Weights, weight_map: WeightMap, device: DeviceKind = DeviceKind.CPU) -> CheckedWeights:
    """Pairs each given weight with its new values. Raises InvalidInputsError unless all fit an engine on `device`."""
    known = {weight.name: weight for weight in weight_map.weights}
    given = weights if isinstance(weights, Mapping) else read_weights(Path(weights), known)
    if not given:
        raise InvalidInputsError(f"No refittable weight was given. This engine has {', '.join(list(known)[:5])}, ...")
    if given.keys() - known.keys():
        given = by_onnx_names(given, weight_map)
    if device is DeviceKind.CUDA and any(map(is_on_gpu, given.values())):
        from enginetune.device.cuda import wait_for_all_streams

        wait_for_all_streams()  # DLPack orders only the caller's current stream, and another may be writing them.
    return [(known[name], _fitting(known[name], value, device)) for name, value in given.items()]


def by_onnx_names(given: Mapping[str, Any], weight_map: WeightMap) -> dict[str, Any]:
    """Returns the weights as the ONNX model has them. Each may have its name there, or that of a checkpoint."""
    known, index, found = [weight.name for weight in weight_map.weights], ParameterIndex(weight_map.parameters), {}
    for name, value in given.items():
        parameters = index.find(name) if isinstance(name, str) else []
        if not (parameters or name in known):
            names = [each.name for each in weight_map.parameters] + known
            raise InvalidInputsError(f"{name!r} is not a refittable weight of this engine; {suggestion(name, names)}")
        if name in known:
            found[name] = value
        else:
            found |= {each.weight: _transposed(value) if each.is_transposed else value for each in parameters}
    return found


def _transposed(value: Any) -> Any:
    flipped = value.T if hasattr(value, "T") else np.transpose(value)
    return flipped.contiguous() if hasattr(flipped, "contiguous") else flipped


def read_weights(path: Path, known: Collection[str]) -> Arrays:
    try:
        if path.suffix == ".onnx":  # A whole model has every weight, so only the refittable ones are meant.
            return {name: array for name, array in onnx_weights(path).items() if name in known}
        return read_safetensors(path)
    except (OSError, ValueError, DecodeError, safetensors.SafetensorError) as error:
        if isinstance(error, InvalidInputsError):
            raise
        raise InvalidInputsError(
            f"Cannot read weights from {path}: {error}. Give a .safetensors or .onnx file."
        ) from None


def read_safetensors(path: Path) -> Arrays:
    if path.is_dir():
        raise InvalidInputsError(f"{path} is a folder. Give the .safetensors file itself.")
    with safetensors.safe_open(path, "numpy") as file:
        for name in (names := file.keys()):
            kind = file.get_slice(name).get_dtype()
            is_count = name.endswith(".alpha") and kind in ("I32", "I64")  # kohya saves it as it was typed.
            if kind not in _SAFETENSORS_TYPES and not is_count:
                raise InvalidInputsError(f"Weight {name!r} in {path} has type {kind}; give fp16, bf16 or fp32.")
        return {name: file.get_tensor(name) for name in names}


def _fitting(weight: Weight, value: Any, device: DeviceKind) -> Array | DeviceTensor:
    tensor = _as_tensor(weight.name, value, device)
    if tensor.shape != weight.shape:
        hint = " It may need transposing." if tensor.shape == weight.shape[::-1] else ""
        raise InvalidInputsError(
            f"Weight {weight.name!r} has shape {list(tensor.shape)}, not {list(weight.shape)}.{hint}"
        )
    if tensor.dtype not in _FLOATS:
        raise InvalidInputsError(f"Weight {weight.name!r} has type {tensor.dtype}; give floating point.")
    if isinstance(tensor, np.ndarray):
        largest = _largest_magnitude(tensor)
        for slot in weight.slots:
            if not largest <= float(ml_dtypes.finfo(slot.dtype).max):
                raise InvalidInputsError(
                    f"Weight {weight.name!r} holds {largest:g}, which the engine's {slot.dtype} cannot."
                )
    return tensor


def _as_tensor(name: str, value: Any, device: DeviceKind) -> Array | DeviceTensor:
    if getattr(value, "requires_grad", False):  # PyTorch shares no tensor that autograd tracks.
        value = value.detach()
    if is_on_gpu(value):
        if device is not DeviceKind.CUDA:
            raise InvalidInputsError(f"Weight {name!r} is on a GPU, but this engine is on the CPU. Copy it there.")
        from enginetune.runtime.cuda.exchange import read_weight

        return read_weight(name, value)
    try:
        # PyTorch gives NumPy no bf16, and fp32 holds it exactly.
        return np.asarray(value.float() if str(getattr(value, "dtype", "")) == "torch.bfloat16" else value)
    except (TypeError, ValueError) as error:
        raise InvalidInputsError(f"Weight {name!r} cannot be read as a host array: {error}") from None


def _largest_magnitude(array: Array) -> float:
    """Returns NaN if the array holds one. Infinities are left out: a mask may hold them, and every type has them."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return _largest_magnitude(array[~np.isinf(array)]) if largest == math.inf else largest


def refit_on_host(sessions: Sequence[object], weights: CheckedWeights) -> Arrays:
    """Returns the arrays that the sessions now hold, by the names of their slots."""
    arrays: dict[str, Array] = {}
    for weight, value in weights:
        # Copied, so that the caller's array may change afterwards.
        arrays |= {slot.name: np.array(value, slot.dtype, order="C").reshape(slot.shape) for slot in weight.slots}
    for session in sessions:
        assert isinstance(session, Refitting)
        session.refit(arrays)
    return arrays


class DeviceRefitter:
    """Keeps one buffer for each weight, from its first refit on, and shares it among all sessions."""

    def __init__(self, runners: Sequence["CudaRunner"]) -> None:
        self._runners = runners
        self._tensors: dict[str, DeviceTensor] = {}

    def refit(self, weights: CheckedWeights) -> Mapping[str, DeviceTensor]:
        """Returns the buffers, by the names of their slots."""
        from enginetune.runtime.cuda.exchange import cast
        from enginetune.runtime.cuda.transfer import upload

        stream = self._runners[0].stream
        copies = [(slot, value) for weight, value in weights for slot in weight.slots]
        # All memory is taken before any is written, so that running out of it changes nothing.
        fresh = {slot.name: _allocate(slot) for slot, _ in copies if slot.name not in self._tensors}
        self._tensors |= fresh
        for slot, value in copies:
            target = self._tensors[slot.name]
            if not isinstance(value, DeviceTensor):
                upload(value.reshape(slot.shape), target, stream)
            elif value.dtype == target.dtype:
                stream.copy(target.pointer, value.pointer, target.nbytes)
            else:
                cast(value, target)
        stream.wait()
        for runner in self._runners:
            runner.refit({slot.name: self._tensors[slot.name] for slot, _ in copies}, moved=bool(fresh))
        return self._tensors


def _allocate(slot: WeightSlot) -> DeviceTensor:
    from enginetune.device.cuda import Buffer

    return Buffer.holding(slot.shape, np.dtype(slot.dtype))
