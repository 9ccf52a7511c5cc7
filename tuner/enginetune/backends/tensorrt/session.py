"""A plan on one CUDA stream, behind the interface that the engine calls."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import numpy as np

from enginetune.api.errors import CandidateError
from enginetune.api.figures import LayerTime
from enginetune.backends.base import LoadRequest
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.backends.tensorrt import options
from enginetune.backends.tensorrt.context import Context, Output, Shape
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.plan import Plan, shared_plan
from enginetune.backends.tensorrt.refit import Originals, Refitter, is_refittable
from enginetune.device import cuda
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array

Tensors = Mapping[str, DeviceTensor]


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
