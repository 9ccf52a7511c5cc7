"""A plan that is loaded onto the GPU, and its optimization profiles."""

import json
import math
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from enginetune.api.errors import CandidateError
from enginetune.backends.tensorrt import PLAN_FILE, library
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.log import LOG, failure
from enginetune.backends.tensorrt.network import name_in_model
from enginetune.device.tensor import DeviceTensor

NUMPY_TYPES: dict[trt.DataType, np.dtype[Any]] = {
    trt.DataType.BF16: np.dtype(ml_dtypes.bfloat16),
    trt.DataType.BOOL: np.dtype(np.bool_),
    trt.DataType.FLOAT: np.dtype(np.float32),
    trt.DataType.FP8: np.dtype(ml_dtypes.float8_e4m3fn),
    trt.DataType.HALF: np.dtype(np.float16),
    trt.DataType.INT8: np.dtype(np.int8),
    trt.DataType.INT32: np.dtype(np.int32),
    trt.DataType.INT64: np.dtype(np.int64),
    trt.DataType.UINT8: np.dtype(np.uint8),
}


class Plan:
    """A deserialized plan, with the types of its inputs and outputs."""

    def __init__(self, folder: Path, *, brings_runtime: bool) -> None:
        """Loads the plan. `brings_runtime` allows it to run its own host code, which a version-compatible one needs."""
        LOG.errors.clear()
        self._runtime = trt.Runtime(LOG)
        if brings_runtime:
            self._runtime.engine_host_code_allowed = True
        self.engine = self._runtime.deserialize_cuda_engine((folder / PLAN_FILE).read_bytes())
        if self.engine is None:
            raise failure("load the plan")
        self._config = self.engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kept = library.tune_runtime(self._config)

        self.inputs: dict[str, np.dtype[Any]] = {}
        self.outputs: dict[str, np.dtype[Any]] = {}
        # The least and the most that each input in host memory may hold.
        self.shape_inputs: dict[str, tuple[list[int], list[int]]] = {}
        # The plan's own name for each input.
        self.tensor_names: dict[str, str] = {}
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        outputs = [name for name in names if self.engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT]
        for name in names:
            self._describe(name, outputs)
        on_gpu = {name: own for name, own in self.tensor_names.items() if name not in self.shape_inputs}
        self.profiles = Profiles(self.engine, on_gpu)

    def new_context(self) -> trt.IExecutionContext:
        """Returns a context without scratch memory."""
        context = self.engine.create_execution_context(self._config)
        if context is None:
            raise failure("create an execution context")
        context.nvtx_verbosity = trt.ProfilingVerbosity.NONE  # The plan's details would slow down every launch.
        return context

    def layer_kinds(self) -> dict[str, str]:
        inspector = self.engine.create_engine_inspector()
        layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON)).get("Layers", [])
        return {layer.get("Name", ""): layer.get("LayerType", "") for layer in layers if isinstance(layer, dict)}

    def _describe(self, name: str, outputs: list[str]) -> None:
        dtype = self.engine.get_tensor_dtype(name)
        is_input = name not in outputs
        on_host = self.engine.get_tensor_location(name) == trt.TensorLocation.HOST
        if dtype not in NUMPY_TYPES:
            raise CandidateError(f"{name!r} has the type {dtype.name}, which NumPy cannot hold")
        if on_host and not is_input:
            raise CandidateError(f"TensorRT leaves the output {name!r} on the host; only outputs on the GPU are read")
        if not is_input:
            self.outputs[name] = NUMPY_TYPES[dtype]
            return
        original = name_in_model(name, outputs)
        self.inputs[original], self.tensor_names[original] = NUMPY_TYPES[dtype], name
        if on_host:
            least, _, most = self.engine.get_tensor_profile_values(0, name)
            self.shape_inputs[original] = (least, most)


_loaded: weakref.WeakValueDictionary[object, Plan] = weakref.WeakValueDictionary()


def shared_plan(folder: Path, *, brings_runtime: bool) -> Plan:
    """Returns the loaded plan of a folder, so that the sessions of all streams use one copy of the weights."""
    file = (folder / PLAN_FILE).stat()
    key = (folder, file.st_ino, file.st_mtime_ns, brings_runtime)
    plan = _loaded[key] = _loaded.get(key) or Plan(folder, brings_runtime=brings_runtime)
    return plan


class Profiles:
    """A plan's optimization profiles. All begin at the same sizes, and the first takes every call."""

    def __init__(self, engine: trt.ICudaEngine, names: Mapping[str, str]) -> None:
        """Reads the profiles. `names` has the plan's own name for each input that has a shape."""
        self.count: int = engine.num_optimization_profiles
        self._names = list(names)
        # For each profile, the opt and the max of every axis of every input.
        self._axes: list[list[tuple[int, int]]] = []
        for index in range(self.count if self.count > 1 else 0):
            ranges = (engine.get_tensor_profile_shape(name, index) for name in names.values())
            self._axes.append([pair for _, opt, most in ranges for pair in zip(opt, most, strict=True)])

    def pick(self, inputs: Mapping[str, DeviceTensor]) -> int:
        """Returns the profile that holds the call and whose kernels were chosen for the most similar sizes."""
        if self.count == 1:
            return 0
        sizes = [size for name in self._names for size in inputs[name].shape]

        def distance(index: int) -> float:
            return sum(
                abs(math.log((size + 1) / (opt + 1))) if size <= most else math.inf
                for size, (opt, most) in zip(sizes, self._axes[index], strict=True)
            )

        return min(range(self.count), key=distance)
