"""Converts a tensor on the GPU to another type, with the baseline runtime's kernel."""

import functools

import onnxruntime
from onnx import helper

from enginetune.device.tensor import DeviceTensor


def cast_on_device(source: DeviceTensor, target: DeviceTensor) -> None:
    """Returns when the conversion is done."""
    session = _cast_session(source.onnx_type, target.onnx_type)
    binding, count = session.io_binding(), source.nbytes // source.dtype.itemsize
    binding.bind_input("x", "cuda", 0, source.onnx_type, [count], source.pointer)
    binding.bind_output("y", "cuda", 0, target.onnx_type, [count], target.pointer)
    session.run_with_iobinding(binding)


@functools.cache
def _cast_session(source: int, target: int) -> onnxruntime.InferenceSession:
    x, y = (helper.make_tensor_value_info(name, kind, ["count"]) for name, kind in (("x", source), ("y", target)))
    graph = helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target)], "cast", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnxruntime.preload_dlls()
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CUDAExecutionProvider"])
