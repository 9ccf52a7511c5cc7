"""ONNX Runtime's sessions, behind the interfaces that the engine calls."""

import functools
import json
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from enginetune.api.errors import CandidateError
from enginetune.api.figures import LayerTime
from enginetune.api.spec import Precision
from enginetune.backends.base import LoadRequest
from enginetune.backends.onnxruntime.caches import CACHES_KEY, CacheLayout, CacheMemory, with_room
from enginetune.backends.onnxruntime.options import (
    ATTRIBUTES,
    CONFIG_ENTRIES,
    EXECUTION_MODE,
    LEVEL,
    PROVIDER_OPTIONS,
    chosen,
)
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.device.tensor import DeviceTensor
from enginetune.graph.recipe import MODEL_FILE
from enginetune.model.prepared import Array, Arrays

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
# Shape arithmetic belongs on the CPU. An operator with one of these in its name does not.
_HEAVY = ("Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
_ENUMERATIONS: dict[str, dict[str, object]] = {
    LEVEL.name: {
        "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
        "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
        "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
        "disabled": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    },
    EXECUTION_MODE.name: {
        "sequential": onnxruntime.ExecutionMode.ORT_SEQUENTIAL,
        "parallel": onnxruntime.ExecutionMode.ORT_PARALLEL,
    },
}
_TRACE_SUFFIX = "_kernel_time"


def session_options(options: Mapping[str, str]) -> onnxruntime.SessionOptions:
    result = onnxruntime.SessionOptions()
    result.log_severity_level = 3
    for name, value in chosen(ATTRIBUTES, options).items():
        setattr(result, name, _ENUMERATIONS[name][value] if name in _ENUMERATIONS else int(value))
    for name, value in chosen(CONFIG_ENTRIES, options).items():
        result.add_session_config_entry(name, value)
    return result


def _dtype(onnx_type: str) -> np.dtype[Any]:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return np.dtype({"float": "float32", "double": "float64", "string": "object"}.get(name, name))


class _Session:
    def __init__(self, request: LoadRequest, options: onnxruntime.SessionOptions, providers: list[Any]) -> None:
        if request.profile:
            self._traces = tempfile.TemporaryDirectory()
            options.enable_profiling, options.profile_file_prefix = True, f"{self._traces.name}/trace"
        path = str(request.folder / MODEL_FILE)
        self._session = onnxruntime.InferenceSession(path, options, providers=providers, enable_fallback=0)
        self._session.disable_fallback()
        self._weights: dict[str, Any] = {}
        self.input_types: Mapping[str, np.dtype[Any]] = {i.name: _dtype(i.type) for i in self._session.get_inputs()}
        self._output_types = {output.name: _dtype(output.type) for output in self._session.get_outputs()}

    def refit(self, weights: Mapping[str, Any]) -> None:
        self._weights = {**self._weights, **weights}

    def layer_times(self) -> list[LayerTime]:
        with self._traces:
            return _read_trace(Path(self._session.end_profiling()))


class CpuSession(_Session):
    """A session on the CPU provider."""

    def __init__(self, request: LoadRequest) -> None:
        super().__init__(request, session_options(request.candidate.options), [CPU])
        self._names = list(self._output_types)

    def run(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._names, self._session.run(self._names, inputs | self._weights), strict=True))


class CachingSession(CpuSession):
    """A session on the CPU provider for a graph that writes its caches in place. Its callers see the original's."""

    def __init__(self, request: LoadRequest) -> None:
        super().__init__(request)
        self._layout = CacheLayout.model_validate_json(self._session.get_modelmeta().custom_metadata_map[CACHES_KEY])
        self.input_types = {name: dtype for name, dtype in self.input_types.items() if name != self._layout.length}
        self._names = [name for name in self._names if name not in self._layout.feeds.values()]

    def keep(self, inputs: Arrays) -> Arrays:
        return with_room(self._layout, inputs)

    def run(self, inputs: Arrays) -> Arrays:
        layout, (name, axis) = self._layout, self._layout.tokens
        caches = [inputs[name] for name in layout.feeds]
        past, tokens = caches[0].shape[2], inputs[name].shape[axis]
        memory, views = CacheMemory.holding(caches, past + tokens)
        others = {name: array for name, array in inputs.items() if name not in layout.feeds}
        others[layout.length] = np.array([past], np.int64)
        if len(caches[0]) > 1 and tokens > 1 and past:
            answer = self._row_by_row(others, memory.wholes())
        else:
            memory.binding = memory.binding or self._binding(memory.wholes())
            answer = self._run_bound(memory.binding, others)
        return answer | dict(zip(layout.feeds.values(), views, strict=True))

    def _row_by_row(self, inputs: Arrays, caches: list[Array]) -> Arrays:
        """The kernel adds several tokens to a filled cache only for one row."""
        axes, answers = self._layout.batch_axes, []
        for row in range(len(caches[0])):
            own = {name: array.take([row], axes[name]) if name in axes else array for name, array in inputs.items()}
            answers.append(self._run_bound(self._binding([cache[row : row + 1] for cache in caches]), own))
        joined = {
            name: np.concatenate([each[name] for each in answers], axes[name]) for name in axes.keys() & answers[0]
        }
        return answers[0] | joined

    def _binding(self, caches: list[Array]) -> Any:
        """Binds each cache as an input and as its output. The other outputs come first among the results."""
        binding = self._session.io_binding()
        for name in self._names:
            binding.bind_output(name)
        for (name, output), cache in zip(self._layout.feeds.items(), caches, strict=True):
            binding.bind_input(name, "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
            binding.bind_output(output, "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
        return binding

    def _run_bound(self, binding: Any, inputs: Arrays) -> Arrays:
        inputs = {name: np.require(array, requirements="C") for name, array in inputs.items()}
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name, array in self._weights.items():  # The call above knows no inputs that have a default.
            binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        for name in self._names:  # Or the results of the last run would have to fit again.
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        results = binding.get_outputs_as_ortvaluevector()
        return {name: np.array(results[number].numpy()) for number, name in enumerate(self._names)}


class CudaSession(_Session):
    """A session on the CUDA provider, which queues its work on a given stream."""

    reads_weights_in_place = True

    def __init__(self, request: LoadRequest, stream: int) -> None:
        from enginetune.device.cuda import CAPTURE_LOCK

        _find_cuda_libraries()
        candidate = request.candidate
        options = session_options(candidate.options)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        provider = chosen((*PROVIDER_OPTIONS, CUDA_GRAPH), candidate.options) | {
            "user_compute_stream": str(stream),
            "use_tf32": "0" if candidate.precision is Precision.FP32 else "1",
        }
        with CAPTURE_LOCK:  # A new session waits for the whole device, and the original is loaded beside running calls.
            super().__init__(request, options, [(CUDA, provider), CPU])
        self.notes, self._stream = self._check_placement(), stream
        self._read_on_host = self._inputs_read_on_host(request.folder / MODEL_FILE)
        if self._read_on_host and CUDA_GRAPH.is_set_in(candidate.options):
            raise CandidateError(
                f"no CUDA graph can be captured: ONNX Runtime reads the input {self._read_on_host[0]!r} on the CPU"
            )
        self._run_options, self._bound_options = onnxruntime.RunOptions(), onnxruntime.RunOptions()
        if CUDA_GRAPH.is_set_in(candidate.options):
            # The provider option makes ONNX Runtime refuse a graph that cannot be captured. The capture itself is
            # left to the engine, because ONNX Runtime would capture anew on every thread that calls it.
            for each in (self._run_options, self._bound_options):
                each.add_run_config_entry("gpu_graph_id", "-1")
            # Only a run that waits for the stream frees the pinned memory that kernels such as Concat have staged.
            # So all wait but those that are captured, whose memory ONNX Runtime keeps apart for the graph.
            self._bound_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run(self, inputs: Mapping[str, DeviceTensor]) -> dict[str, DeviceTensor]:
        binding = self._binding(inputs)
        for name in self._output_types:
            binding.bind_output(name, "cuda")
        self._session.run_with_iobinding(binding, self._run_options)
        return {
            name: DeviceTensor(value.data_ptr(), tuple(value.shape()), dtype, owner=(value, binding))
            for (name, dtype), value in zip(self._output_types.items(), binding.get_outputs(), strict=True)
        }

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        def bound() -> Callable[[], None]:
            binding = self._binding(inputs)
            for name, tensor in outputs.items():
                binding.bind_output(name, "cuda", 0, tensor.onnx_type, list(tensor.shape), tensor.pointer)
            return functools.partial(self._session.run_with_iobinding, binding, self._bound_options)

        return (lambda: bound()()) if self._read_on_host else bound()

    def _inputs_read_on_host(self, path: Path) -> list[str]:
        """Returns the inputs that a binding copies to the CPU: once, when they are bound, and not in stream order."""
        places = zip(self._session.get_inputs(), self._session.get_input_memory_infos(), strict=True)
        if not (names := [value.name for value, memory in places if memory.name in ("Cpu", "CudaPinned")]):
            return []
        import onnx

        from enginetune.model.loading.tidy import all_nodes

        nodes = all_nodes(onnx.load(path, load_external_data=False))
        read = {name for node in nodes if node.op_type not in ("Shape", "Size") for name in node.input}
        return [name for name in names if name in read]

    def _binding(self, inputs: Mapping[str, DeviceTensor]) -> Any:
        if self._read_on_host:
            from enginetune.device.cuda import wait_for

            wait_for(self._stream)
        binding = self._session.io_binding()
        for name, tensor in {**inputs, **self._weights}.items():
            binding.bind_input(name, "cuda", 0, tensor.onnx_type, list(tensor.shape), tensor.pointer)
        return binding

    def _check_placement(self) -> list[str]:
        """Refuses a model or a heavy node that silently fell back to the CPU, and returns a note on light ones."""
        if CUDA not in self._session.get_providers():
            raise CandidateError(
                "ONNX Runtime fell back to the CPU, because its CUDA provider did not load. "
                "Install enginetune[gpu], which brings CUDA 13 and cuDNN 9."
            )
        on_cpu = [
            node
            for part in self._session.get_provider_graph_assignment_info()
            if part.ep_name != CUDA
            for node in part.get_nodes()
        ]
        for node in on_cpu:
            if any(word in node.op_type for word in _HEAVY):
                raise CandidateError(f"node {node.name} ({node.op_type}) fell back to the CPU: it has no CUDA kernel")
        counts = Counter(node.op_type for node in on_cpu)
        return [f"{len(on_cpu)} light nodes run on the CPU: {', '.join(sorted(counts))}"] if on_cpu else []


@functools.cache
def _find_cuda_libraries() -> None:
    onnxruntime.preload_dlls()


def _read_trace(path: Path) -> list[LayerTime]:
    """Returns each node's median time. On a GPU that is only its launch, unless CUDA_LAUNCH_BLOCKING is set."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in json.loads(path.read_text()):
        if event.get("cat") == "Node" and event["name"].endswith(_TRACE_SUFFIX):
            times[event["name"].removesuffix(_TRACE_SUFFIX), event["args"].get("op_name", "")].append(event["dur"])
    return [LayerTime(name=name, operator=kind, ms=statistics.median(us) / 1000) for (name, kind), us in times.items()]
