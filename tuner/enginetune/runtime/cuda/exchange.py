"""Takes a caller's GPU tensors into a call, gives it the outputs as such, and converts their types."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from enginetune.api.errors import BackendUnavailableError, InvalidInputsError
from enginetune.api.signature import Signature
from enginetune.api.spec import DeviceKind
from enginetune.backends.registry import BASELINE, backend
from enginetune.device.cuda import CAPTURE_LOCK, Stream
from enginetune.device.discover import describe
from enginetune.device.tensor import DeviceTensor, is_on_gpu
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.cuda.array import GpuArray, PooledBlock, free_spare_memory, own_stream
from enginetune.runtime.cuda.dlpack import GpuTensor, borrow
from enginetune.runtime.cuda.packing import ALIGNMENT, MOST_SHAPE_VALUES
from enginetune.runtime.cuda.transfer import read_back, upload


class Exchange:
    """Decides which of a call's tensors can stay on the GPU."""

    def __init__(self, signature: Signature, read_on_host: Collection[str]) -> None:
        """Takes the names of the inputs whose values are checked on the host before a call, as `read_on_host`."""
        self._inputs = {spec.name: np.dtype(spec.dtype) for spec in signature.inputs if spec.name not in read_on_host}
        self._outputs = {spec.name: np.dtype(spec.dtype) for spec in signature.outputs}

    def has_tensors(self, inputs: Mapping[str, Any]) -> bool:
        return any(type(value) is not np.ndarray and is_on_gpu(value) for value in inputs.values())

    def take(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        """Returns the inputs, and the names of those that stay on the GPU. Waits until the caller has made them."""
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
        """Returns an output for the caller, in the original model's type."""
        dtype = self._outputs[name]
        if not (on_gpu and isinstance(output, GpuArray)):
            return np.asarray(output, dtype)
        if output.dtype == dtype:
            return GpuTensor(output)
        converted = GpuArray.empty(output.shape, dtype)
        cast(output.tensor(), converted.tensor())
        return GpuTensor(converted)

    def uploaded(self, output: Array) -> Any:
        """Returns an output that was put together on the host as a lane would have left it on the GPU."""
        return GpuArray.holding(output)

    def alike(self, parts: list[Arrays], on_gpu: Collection[str]) -> list[Arrays]:
        """Returns the answers to the batches of one call, with each output in one place and of one type."""
        mixed = [name for name in on_gpu if len({(type(part[name]), part[name].dtype) for part in parts}) > 1]
        return [part | {n: self.uploaded(np.asarray(part[n], self._outputs[n])) for n in mixed} for part in parts]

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
    """Returns the array as a session's input if it needs no copy. Only our own blocks are sure to be aligned."""
    if not isinstance(array, GpuArray) or array.dtype != dtype or array.size <= MOST_SHAPE_VALUES:
        return None
    return array.tensor() if isinstance(array.owner, PooledBlock) and not array.pointer % ALIGNMENT else None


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
    """Returns whether the GPU may convert between two types. The host converts integers, to check their range."""
    return given == wanted or all(each.kind == "f" or each == ml_dtypes.bfloat16 for each in (given, wanted))


def cast(source: DeviceTensor, target: DeviceTensor) -> None:
    """Converts `source` into `target`, and returns when that is done."""
    if source.nbytes and baseline_runs_on_gpu():
        _cast_on_device(source, target)
    else:
        GpuArray.of(target)[()] = np.asarray(GpuArray.of(source)).reshape(target.shape)


@functools.cache
def baseline_runs_on_gpu() -> bool:
    try:
        backend(BASELINE).version(describe(DeviceKind.CUDA))
    except BackendUnavailableError:
        return False
    return True


def _cast_on_device(source: DeviceTensor, target: DeviceTensor) -> None:
    session = _cast_session(source.onnx_type, target.onnx_type)
    binding, count = session.io_binding(), source.nbytes // source.dtype.itemsize
    binding.bind_input("x", "cuda", 0, source.onnx_type, [count], source.pointer)
    binding.bind_output("y", "cuda", 0, target.onnx_type, [count], target.pointer)
    session.run_with_iobinding(binding)


@functools.cache
def _cast_session(source: int, target: int) -> Any:
    from onnx import helper

    x, y = (helper.make_tensor_value_info(name, kind, ["count"]) for name, kind in (("x", source), ("y", target)))
    return small_session(helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target)], "cast", [x], [y]))


def small_session(graph: Any) -> Any:
    """Returns a session of ONNX Runtime on the GPU, for a few nodes that work on weights."""
    import onnxruntime
    from onnx import helper

    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnxruntime.preload_dlls()
    with CAPTURE_LOCK:  # A new session waits for the whole device.
        return onnxruntime.InferenceSession(
            model.SerializeToString(), providers=[("CUDAExecutionProvider", {"use_tf32": 0})]
        )
