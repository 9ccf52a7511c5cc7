"""An execution context: the shapes and addresses of a run, and the call that queues it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from enginetune.api.errors import CandidateError, InvalidInputsError
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.log import failure
from enginetune.backends.tensorrt.plan import Plan
from enginetune.device.cuda import DeviceMemory
from enginetune.device.tensor import DeviceTensor

Shape = tuple[int, ...]


class Output(trt.IOutputAllocator):  # type: ignore[misc]
    """Memory that grows with an output. TensorRT asks for it during the run where the data decide the shape."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        trt.IOutputAllocator.__init__(self)
        self.shape: Shape = ()
        self._dtype = dtype
        self._memory = DeviceMemory(0)

    def tensor(self, shape: Shape) -> DeviceTensor:
        pointer = self._reserve(math.prod(shape) * self._dtype.itemsize)
        return DeviceTensor(pointer, shape, self._dtype, owner=self._memory)

    def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self._reserve(size)

    def notify_shape(self, tensor_name: str, shape: trt.Dims) -> None:
        self.shape = tuple(shape)

    def _reserve(self, size: int) -> int:
        if size > self._memory.size:
            self._memory = DeviceMemory(max(size, 2 * self._memory.size))
        return self._memory.pointer


class Context:
    """An execution context of a plan, for one of its optimization profiles and one stream."""

    def __init__(
        self, plan: Plan, scratch: DeviceMemory, stream: int, profiler: trt.IProfiler | None = None, profile: int = 0
    ) -> None:
        """Creates the context. Contexts on one stream never run at once, so they can share their scratch memory."""
        self._context = plan.new_context()
        if profile and not self._context.set_optimization_profile_async(profile, stream):
            raise failure(f"switch to optimization profile {profile}")
        self._context.set_device_memory(scratch.pointer, scratch.size)
        if profiler is not None:
            self._context.profiler = profiler
        self._plan, self._scratch, self._stream, self._profiler = plan, scratch, stream, profiler
        self._allocators: dict[str, Output] = {}

    def set_inputs(self, inputs: Mapping[str, DeviceTensor]) -> dict[str, Shape | None]:
        """Returns the shape of each output, or None where only the run will show it."""
        for name, own_name in self._plan.tensor_names.items():
            tensor = inputs[name]
            if name in self._plan.shape_inputs:
                self._set_address(own_name, self._host_address(name, tensor))
                continue
            if not self._context.set_input_shape(own_name, tensor.shape):
                raise failure(f"take input {name!r} with shape {list(tensor.shape)}")
            self._set_address(own_name, tensor.pointer)
        try:
            unset = self._context.infer_shapes()
        except RuntimeError:
            raise failure("work out the shapes for these inputs") from None
        if unset:
            raise CandidateError(f"TensorRT needs more to be known of {', '.join(unset)}")
        shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in self._plan.outputs}
        return {name: None if -1 in shape else shape for name, shape in shapes.items()}

    def set_output(self, name: str, target: DeviceTensor | Output) -> None:
        if isinstance(target, DeviceTensor):
            self._set_address(name, target.pointer)
        elif self._allocators.get(name) is not target:  # The bindings add a reference with each call, for good.
            if not self._context.set_output_allocator(name, target):
                raise failure(f"take an allocator for {name!r}")
            self._allocators[name] = target

    def enqueue(self) -> None:
        if not self._context.execute_async_v3(self._stream):
            raise failure("run the model")

    def _set_address(self, name: str, address: int) -> None:
        if not self._context.set_tensor_address(name, address):
            raise failure(f"take the address of {name!r}")

    def _host_address(self, name: str, tensor: DeviceTensor) -> int:
        if tensor.host is None:
            raise InvalidInputsError(f"Input {name!r} decides shapes, so its values must be given on the host.")
        least, most = self._plan.shape_inputs[name]
        values = tensor.host.ravel().tolist()
        if not all(low <= value <= high for low, value, high in zip(least, values, most, strict=True)):
            raise InvalidInputsError(
                f"Input {name!r} is {values}, but this engine was built for {least} to {most}. "
                f"Keep within that, or tune again with a larger shape_input_headroom."
            )
        return int(tensor.host.ctypes.data)
