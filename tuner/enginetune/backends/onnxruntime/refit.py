"""ONNX Runtime's part in a refit. A weight that is also an input is never folded, and a run may override it."""

import functools
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from enginetune.api.base import fingerprint
from enginetune.device.tensor import DeviceTensor
from enginetune.graph.cache import StepCache

_FIRST_IR_WITH_OVERRIDES = 4


def with_overridable(path: Path, names: Collection[str], cache: StepCache) -> Path:
    """A copy of the model's folder, in which the named weights are inputs too."""

    def write(folder: Path) -> None:
        shutil.copytree(path.parent, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        model = onnx.load(path, load_external_data=False)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERRIDES)
        for tensor in model.graph.initializer:
            if tensor.name in names:
                model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        (folder / path.name).write_bytes(model.SerializeToString())

    return cache.get(fingerprint("overridable", str(path), sorted(names)), write)


def onnx_type(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def cast_on_device(source: DeviceTensor, target: DeviceTensor) -> None:
    """Convert a tensor without its leaving the GPU, and wait for that. Any back end's refit uses this."""
    session = _cast_session(onnx_type(source.dtype), onnx_type(target.dtype))
    binding, count = session.io_binding(), source.nbytes // source.dtype.itemsize
    binding.bind_input("x", "cuda", 0, onnx_type(source.dtype), [count], source.pointer)
    binding.bind_output("y", "cuda", 0, onnx_type(target.dtype), [count], target.pointer)
    session.run_with_iobinding(binding)


@functools.cache
def _cast_session(source: int, target: int) -> onnxruntime.InferenceSession:
    x, y = (helper.make_tensor_value_info(name, kind, ["count"]) for name, kind in (("x", source), ("y", target)))
    graph = helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target)], "cast", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnxruntime.preload_dlls()
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CUDAExecutionProvider"])
