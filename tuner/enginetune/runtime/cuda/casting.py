"""Converts a tensor on the GPU to another type: there if the baseline runtime can, or else through the host."""

import functools
from typing import Any

import numpy as np

from enginetune.api.errors import BackendUnavailableError
from enginetune.api.spec import DeviceKind
from enginetune.backends.registry import BASELINE, backend
from enginetune.device.discover import describe
from enginetune.device.tensor import DeviceTensor
from enginetune.runtime.cuda.array import GpuArray


def cast(source: DeviceTensor, target: DeviceTensor) -> None:
    """Converts `source` into `target`, and returns when that is done."""
    if source.nbytes and _baseline_runs_on_gpu():
        _cast_on_device(source, target)
    else:
        GpuArray.of(target)[()] = np.asarray(GpuArray.of(source)).reshape(target.shape)


@functools.cache
def _baseline_runs_on_gpu() -> bool:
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
    import onnxruntime
    from onnx import helper

    x, y = (helper.make_tensor_value_info(name, kind, ["count"]) for name, kind in (("x", source), ("y", target)))
    graph = helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target)], "cast", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnxruntime.preload_dlls()
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CUDAExecutionProvider"])
