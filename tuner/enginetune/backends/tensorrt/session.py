"""A plan on one CUDA stream with its execution contexts, behind the interface that the engine calls."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import numpy as np

from enginetune.api.errors import CandidateError, InvalidInputsError
from enginetune.api.figures import LayerTime
from enginetune.backends.base import LoadRequest
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.backends.tensorrt import options
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.log import failure
from enginetune.backends.tensorrt.plan import Plan, shared_plan
from enginetune.backends.tensorrt.refit import Originals, Refitter, is_refittable
from enginetune.device import cuda
from enginetune.device.cuda import DeviceMemory
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array

Shape = tuple[int, ...]
Tensors = Mapping[str, DeviceTensor]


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
        try:
            if profile:
                self._context.set_optimization_profile_async(profile, stream)
        except RuntimeError:  # Unlike the other calls, it never returns False.
            raise failure(f"switch to optimization profile {profile}") from None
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


class LayerClock(trt.IProfiler):  # type: ignore[misc]
    """A profiler that collects the time of each layer."""

    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self._times: dict[str, list[float]] = defaultdict(list)

    def report_layer_time(self, layer_name: str, ms: SupportsFloat) -> None:
        self._times[layer_name].append(float(ms))

    def medians(self, kinds: Mapping[str, str]) -> list[LayerTime]:
        return [
            LayerTime(name=name, operator=kinds.get(name) or "Layer", ms=statistics.median(times))
            for name, times in self._times.items()
        ]


class Session:
    """A plan that runs on one CUDA stream."""

    def __init__(self, plan: Plan, request: LoadRequest, stream: int) -> None:
        self.input_types: Mapping[str, np.dtype[Any]] = plan.inputs
        self.notes = [
            f"Input {name!r} decides shapes, and may be {least} to {most}"
            for name, (least, most) in plan.shape_inputs.items()
        ]
        self._plan, self._stream = plan, stream
        self._captured = CUDA_GRAPH.is_set_in(request.candidate.options)
        self._clock = LayerClock() if request.profile else None
        self._scratch = cuda.DeviceMemory(plan.engine.device_memory_size_v2)
        self._outputs = {name: Output(dtype) for name, dtype in plan.outputs.items()}
        # One for each profile, since a switch makes the next run slow.
        self._contexts = [Context(plan, self._scratch, stream, self._clock, i) for i in range(plan.profiles.count)]
        # The inputs of the binding that its context is set up for, if any.
        self._bound: Tensors | None = None

    def run(self, inputs: Tensors) -> dict[str, DeviceTensor]:
        self._bound, context = None, self._contexts[self._plan.profiles.pick(inputs)]
        shapes = context.set_inputs(inputs)
        for name, output in self._outputs.items():
            shape = shapes[name]
            context.set_output(name, output if shape is None else output.tensor(shape))
        context.enqueue()
        return {
            name: output.tensor(output.shape if (shape := shapes[name]) is None else shape)
            for name, output in self._outputs.items()
        }

    def bind(self, inputs: Tensors, outputs: Tensors) -> Callable[[], None]:
        inputs, outputs, self._bound = dict(inputs), dict(outputs), None
        profile = self._plan.profiles.pick(inputs)
        if self._plan.shape_inputs or None in self._contexts[profile].set_inputs(inputs).values():
            if self._captured:
                raise CandidateError("no CUDA graph can be captured: TensorRT needs the data to know some shapes")
            return functools.partial(self._run_into, inputs, outputs)
        if not self._captured:
            return functools.partial(self._run_bound, self._contexts[profile], inputs, outputs)
        # A CUDA graph points into its context, which therefore may never see other shapes. It goes with this call.
        context = Context(self._plan, self._scratch, self._stream, profile=profile)
        _set_up(context, inputs, outputs)
        return context.enqueue

    def layer_times(self) -> list[LayerTime]:
        return self._clock.medians(self._plan.layer_kinds()) if self._clock else []

    def _run_bound(self, context: Context, inputs: Tensors, outputs: Tensors) -> None:
        if self._bound is not inputs:
            self._bound = None
            _set_up(context, inputs, outputs)
            self._bound = inputs
        context.enqueue()

    def _run_into(self, inputs: Tensors, outputs: Tensors) -> None:
        """Runs, and copies the results. TensorRT may want more room than `outputs` have, so it cannot write there."""
        for name, result in self.run(inputs).items():
            _check_shape(name, result.shape, outputs[name])
            cuda.copy(outputs[name].pointer, result.pointer, result.nbytes, self._stream)


class RefittableSession(Session):
    """A session with a plan of its own, whose weights can be replaced."""

    def __init__(self, plan: Plan, originals: Originals, request: LoadRequest, stream: int) -> None:
        super().__init__(plan, request, stream)
        self._refitter = Refitter(plan, originals, stream)

    def refit(self, weights: Mapping[str, Array | DeviceTensor]) -> None:
        self._refitter.refit(weights)


def open_session(request: LoadRequest, stream: int) -> Session:
    folder, brings_runtime = request.folder, options.VERSION_COMPATIBLE.is_set_in(request.candidate.options)
    if is_refittable(folder):
        # A copy of its own: refitting is undefined while another stream uses the weights.
        return RefittableSession(Plan(folder, brings_runtime=brings_runtime), Originals(folder), request, stream)
    return Session(shared_plan(folder, brings_runtime=brings_runtime), request, stream)


def _set_up(context: Context, inputs: Tensors, outputs: Tensors) -> None:
    for name, shape in context.set_inputs(inputs).items():
        _check_shape(name, shape, outputs[name])
        context.set_output(name, outputs[name])


def _check_shape(name: str, shape: Shape | None, bound: DeviceTensor) -> None:
    if shape != bound.shape:
        raise CandidateError(f"the output {name!r} has shape {shape}, but was bound with shape {bound.shape}")
