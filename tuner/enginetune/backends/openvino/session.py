"""A model that OpenVINO has compiled for the CPU, behind the interface that the engine calls."""

import queue
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from enginetune.api.errors import CandidateError
from enginetune.api.figures import LayerTime
from enginetune.api.spec import Precision
from enginetune.backends.base import LoadRequest
from enginetune.backends.openvino import options
from enginetune.backends.openvino.library import DEVICE, TYPES, core, ov
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import SWITCH
from enginetune.graph.recipe import MODEL_FILE
from enginetune.model.prepared import Arrays


class OpenVinoSession:
    """A compiled model, with one infer request for each call in flight."""

    def __init__(self, request: LoadRequest) -> None:
        candidate, self._profiles = request.candidate, request.profile
        # Left alone, OpenVINO computes in bf16 wherever the CPU has it. With f32 it follows a repaired graph's types.
        arithmetic = ov.Type.f32 if candidate.keep else TYPES.get(candidate.precision, ov.Type.f32)
        settings = {"INFERENCE_PRECISION_HINT": arithmetic, "PERF_COUNT": self._profiles}
        model = core().read_model(request.folder / MODEL_FILE)
        for node in model.get_ops():
            if node.get_type_name() == "TopK" and node.get_attributes().get("sort") == "value":
                node.set_attribute("stable", True)  # ONNX gives a tie to the lower index.
        settings |= _properties(candidate)
        self._compiled = core().compile_model(model, DEVICE, settings)
        if candidate.precision is not Precision.FP32 and _confuses_kernels(self._compiled):
            self._compiled = core().compile_model(model, DEVICE, settings | {"SNIPPETS_MODE": "DISABLE"})
        if (used := self._compiled.get_property("INFERENCE_PRECISION_HINT")) != arithmetic:
            raise CandidateError(f"OpenVINO would compute in {used.get_type_name()}, not in {candidate.precision}")
        self.input_types: Mapping[str, np.dtype[Any]] = {
            parameter.get_friendly_name(): np.dtype(parameter.get_element_type().to_dtype())
            for parameter in model.get_parameters()
        }
        # A tensor has the names of all the nodes that were merged into it, the output's own among them.
        self._output_names = [output.get_names() for output in self._compiled.outputs]
        self._requests: queue.LifoQueue[ov.InferRequest] = queue.LifoQueue()
        for _ in range(candidate.concurrency):
            self._requests.put(self._compiled.create_infer_request())
        self._times: dict[tuple[str, str], list[float]] = defaultdict(list)

    def run(self, inputs: Arrays) -> Arrays:
        request = self._requests.get()
        try:
            # NumPy has two equal types for int64, and OpenVINO knows only one. ONNX Runtime gives the other.
            arrays = [inputs[name].view(dtype) for name, dtype in self.input_types.items()]
            results = request.infer(arrays, share_inputs=True).to_tuple()
            if self._profiles:
                self._note_times(request)
        finally:
            self._requests.put(request)
        return {name: result for names, result in zip(self._output_names, results, strict=True) for name in names}

    def layer_times(self) -> list[LayerTime]:
        return [
            LayerTime(name=name, operator=kind, ms=statistics.median(ms)) for (name, kind), ms in self._times.items()
        ]

    def _note_times(self, request: ov.InferRequest) -> None:
        for layer in request.profiling_info:
            if layer.status == ov.ProfilingInfo.Status.EXECUTED:
                self._times[layer.node_name, layer.node_type].append(1000 * layer.real_time.total_seconds())


def _confuses_kernels(compiled: ov.CompiledModel) -> bool:
    """True if two fused attentions of varying sizes read different types, as a decoder's own and its encoder's keys.

    OpenVINO finds such a kernel by its shapes alone. So once one of them has run at some length, the other gives
    garbage at that length, which no check of single calls can see.
    """
    kinds = {
        tuple(port.get_element_type().get_type_name() for port in node.inputs())
        for node in compiled.get_runtime_model().get_ops()
        if node.get_rt_info()["layerType"].astype(str) == "Subgraph"
        and any(port.get_partial_shape().is_dynamic for port in node.inputs())
    }
    return len(kinds) > len(set(map(len, kinds)))


def _properties(candidate: Candidate) -> dict[str, object]:
    values = {
        option: option.value_in(candidate.options)
        for option in options.PROPERTIES
        if option.is_set_in(candidate.options)
    }
    return {
        option.name.upper(): value == "1" if set(SWITCH.listed) <= set(option.takes.listed) else value
        for option, value in values.items()
    }
