"""Takes a caller's GPU tensors into a call, and gives it the outputs as such."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.api.signature import Signature
from enginetune.device.cuda import Stream
from enginetune.device.tensor import DeviceTensor, is_on_gpu
from enginetune.model.prepared import Array
from enginetune.runtime.cuda.array import GpuArray, free_spare_memory, own_stream
from enginetune.runtime.cuda.casting import cast
from enginetune.runtime.cuda.dlpack import GpuTensor, borrow
from enginetune.runtime.cuda.lending import Loan
from enginetune.runtime.cuda.packing import ALIGNMENT, MOST_SHAPE_VALUES
from enginetune.runtime.cuda.transfer import read_back, upload


class Exchange:
    """Decides which of a call's tensors can stay on the GPU."""

    def __init__(self, signature: Signature, read_on_host: Collection[str]) -> None:
        """`read_on_host` names the inputs whose values are checked before a call."""
        self._inputs = {spec.name: np.dtype(spec.dtype) for spec in signature.inputs if spec.name not in read_on_host}
        self._outputs = {spec.name: np.dtype(spec.dtype) for spec in signature.outputs}

    def has_tensors(self, inputs: Mapping[str, Any]) -> bool:
        return any(type(value) is not np.ndarray and is_on_gpu(value) for value in inputs.values())

    def take(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        """The inputs, and the names of those that stay on the GPU. Waits for the caller's work that makes them."""
        taken, staying, leaving = {}, set(), {}
        for name, value in inputs.items():
            taken[name] = array = value if type(value) in (np.ndarray, GpuArray) else _borrowed("Input", name, value)
            if type(array) is GpuArray:
                if name in self._inputs and _casts(array.dtype, self._inputs[name]):
                    staying.add(name)
                else:
                    leaving[name] = array
        return taken | read_back(leaving), staying

    def give(self, name: str, output: Array | GpuArray, *, on_gpu: bool) -> Array | GpuTensor:
        """In the original model's type."""
        dtype = self._outputs[name]
        if not (on_gpu and isinstance(output, GpuArray)):
            return np.asarray(output, dtype)
        if output.dtype == dtype:
            return GpuTensor(output)
        converted = GpuArray.empty(output.shape, dtype)
        cast(output.tensor(), converted.tensor())
        return GpuTensor(converted)

    def close(self) -> None:
        free_spare_memory()


def send(array: Array | GpuArray, tensor: DeviceTensor, stream: Stream) -> None:
    """Fill a session's input, in the session's type, before the stream's next work."""
    if not isinstance(array, GpuArray):
        upload(array, tensor, stream)
    elif array.size <= MOST_SHAPE_VALUES:
        upload(np.asarray(array), tensor, stream)
    elif array.dtype == tensor.dtype:
        GpuArray.of(tensor).queue_copy(array, stream)
    else:
        cast(array.tensor(), tensor)


def as_it_lies(array: Array | GpuArray, dtype: np.dtype[Any]) -> DeviceTensor | None:
    """A session's input that needs no copy. Only our own blocks are sure to have the alignment that kernels need."""
    if not isinstance(array, GpuArray) or array.dtype != dtype or array.size <= MOST_SHAPE_VALUES:
        return None
    return array.tensor() if isinstance(array.owner, Loan) and not array.pointer % ALIGNMENT else None


def read_weight(name: str, value: Any) -> DeviceTensor:
    """Returns a caller's GPU tensor in contiguous memory, once the work on its current stream has ended."""
    array: GpuArray = _borrowed("Weight", name, value)
    own_stream().wait()
    return array.tensor()


def _borrowed(noun: str, name: str, value: Any) -> Any:
    try:
        return borrow(value) if is_on_gpu(value) else value
    except (BufferError, RuntimeError) as error:
        raise InvalidInputsError(f"{noun} {name!r} cannot be read on the GPU: {error}") from None


@functools.cache
def _casts(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether the GPU may convert it. That an integer fits another type is checked on the host."""
    return given == wanted or all(each.kind == "f" or each == ml_dtypes.bfloat16 for each in (given, wanted))
