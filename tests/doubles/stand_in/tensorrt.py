"""A stand-in for TensorRT's execution context, for machines on which no TensorRT can run.

A "plan" is the ONNX graph and its profiles, and a context runs it with ONNX Runtime, on the addresses and the stream
that it was given. It refuses what TensorRT's documentation forbids. The builder's part only passes the graph on.
"""

import ctypes
import functools
import json
import weakref
from enum import IntEnum
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from enginetune.device import cuda

__version__ = "11.4.0.0"

BuilderFlag = IntEnum("BuilderFlag", "TF32 REFIT_INDIVIDUAL SPARSE_WEIGHTS VERSION_COMPATIBLE")
DataType = IntEnum("DataType", "FLOAT UINT8 INT8 INT32 INT64 BOOL HALF BF16 FP8")
ExecutionContextAllocationStrategy = IntEnum("ExecutionContextAllocationStrategy", "USER_MANAGED")
HardwareCompatibilityLevel = IntEnum("HardwareCompatibilityLevel", "SAME_COMPUTE_CAPABILITY AMPERE_PLUS")
LayerInformationFormat = IntEnum("LayerInformationFormat", "JSON")
MemoryPoolType = IntEnum("MemoryPoolType", "WORKSPACE")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
ProfilingVerbosity = IntEnum("ProfilingVerbosity", "NONE DETAILED")
TacticSource = IntEnum("TacticSource", "EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS")
TensorIOMode = IntEnum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = IntEnum("TensorLocation", "DEVICE HOST")
TilingOptimizationLevel = IntEnum("TilingOptimizationLevel", "FAST MODERATE FULL")
Dims = tuple
IHostMemory = bytes
_TYPES = dict(zip((1, 2, 3, 6, 7, 9, 10, 16, 17), DataType, strict=True))
_SCRATCH_BYTES = 4096


class ILogger:
    Severity = IntEnum("Severity", "ERROR WARNING")


class IOutputAllocator: ...


class IProfiler: ...


class IProgressMonitor: ...


class ParserError:
    def __init__(self, node):
        self._node = node

    def node_name(self):
        return self._node.name

    def node_operator(self):
        return self._node.op_type


def init_libnvinfer_plugins(logger, namespace):
    global _logger
    _logger = logger


def _refuse(message):
    _logger.log(ILogger.Severity.ERROR, message)
    return False


def _on_gpu():
    return not hasattr(cuda.runtime, "launch")


def _copy(target, source, size, stream):
    assert not cuda.runtime.cudaMemcpyAsync(
        target, source, size, cuda.runtime.cudaMemcpyKind.cudaMemcpyDefault, stream
    )[0]


class ITensor:
    def __init__(self, value):
        self.name, self._kind = value.name, value.type.tensor_type.elem_type
        self.shape = tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)
        self.is_shape_tensor = self._kind == onnx.TensorProto.INT64 and not self.shape
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(self._kind)


class INetworkDefinition:
    def __init__(self):
        self._model, self._marked = None, []

    @property
    def num_inputs(self):
        return len(self._model.graph.input)

    def get_input(self, index):
        return ITensor(self._model.graph.input[index])

    def mark_weights_refittable(self, name):
        self._marked.append(name)
        return name in {weight.name for weight in self._model.graph.initializer}


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        self._network._model = onnx.load(model)
        graph = self._network._model.graph
        for value in (value for value in graph.input if value.name in {output.name for output in graph.output}):
            graph.node.insert(0, onnx.helper.make_node("Identity", [f"__{value.name}"], [value.name]))
            value.name = f"__{value.name}"
        self._errors = [ParserError(node) for node in graph.node if not self.supports_operator(node.op_type)]
        self.num_errors = len(self._errors)
        return not self._errors

    def get_error(self, index):
        return self._errors[index]

    def get_used_vc_plugin_libraries(self):
        return ["libnvinfer_vc_plugin.so"]

    def supports_operator(self, name):
        return name not in ("Det", "RoiAlign")


class IOptimizationProfile:
    def __init__(self):
        self._ranges = {}

    def set_shape(self, name, least, usual, most):
        self._ranges[name] = (least, usual, most)

    set_shape_input = set_shape


class ITimingCache:
    def __init__(self, content):
        self._entries = set(content.split())

    def combine(self, other, ignore_mismatch):
        self._entries |= other._entries

    def serialize(self):
        return b" ".join(sorted(self._entries))


class IBuilderConfig:
    build_route = ""
    all_build_routes = json.dumps(
        {
            "tuner_options": [
                {"option": "-slice_fusion", "allowed_values": "-slice_fusion=[on|off]", "default_value": "on"},
                {"option": "-match_ragged_mha", "allowed_values": "-match_ragged_mha=[on|off]", "default_value": "on"},
                {"option": "-peep:max", "allowed_values": "-peep:max=int", "default_value": "1"},
            ]
        }
    )
    _cache, _profiles = None, ()

    def add_optimization_profile(self, profile):
        self._profiles = (*self._profiles, profile._ranges)

    def create_timing_cache(self, content):
        return ITimingCache(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache

    def set_flag(self, flag): ...

    def clear_flag(self, flag): ...

    def set_memory_pool_limit(self, pool, size): ...

    def set_tactic_sources(self, sources): ...


class Builder:
    def __init__(self, logger): ...

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if config._cache:
            config._cache.combine(ITimingCache(" ".join(n.op_type for n in network._model.graph.node).encode()), False)
        return json.dumps([config._profiles, network._marked]).encode() + b"\n" + network._model.SerializeToString()


class Runtime:
    def __init__(self, logger): ...

    def deserialize_cuda_engine(self, plan):
        header, _, graph = plan.partition(b"\n")
        return ICudaEngine(onnx.load_from_string(graph), *json.loads(header))


class IRuntimeConfig:
    def set_execution_context_allocation_strategy(self, strategy): ...


class ICudaEngine:
    device_memory_size_v2 = _SCRATCH_BYTES

    def __init__(self, model, profiles, marked):
        graph = model.graph
        self._inputs = {value.name: ITensor(value) for value in graph.input}
        self._outputs = {value.name: ITensor(value) for value in graph.output}
        self._tensors, self._profiles, self._nodes = self._inputs | self._outputs, profiles, list(graph.node)
        self.num_optimization_profiles = len(profiles)
        self._data_dependent = any(node.op_type == "NonZero" for node in graph.node)
        self._reference = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        self.num_io_tensors = len(self._tensors)
        # Refittable weights become inputs in memory of the engine's own.
        self._weights, self._sessions, stream = {}, {}, cuda.Stream()
        for weight in [weight for weight in graph.initializer if weight.name in marked]:
            array = onnx.numpy_helper.to_array(weight)
            tensor = self._weights[weight.name] = cuda.Buffer(array.nbytes).tensor(array.shape, array.dtype)
            stream.copy(tensor.pointer, array.ctypes.data, array.nbytes)
            stream.wait()
            graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, array.shape))
            graph.initializer.remove(weight)
        self._graph = model.SerializeToString()

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return _TYPES[self._tensors[name]._kind]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        on_host = name in self._inputs and self._inputs[name].is_shape_tensor
        return TensorLocation.HOST if on_host else TensorLocation.DEVICE

    def get_tensor_profile_values(self, profile, name):
        return self._profiles[profile][name]

    def get_tensor_profile_shape(self, name, profile):
        return self._profiles[profile].get(name, [self._inputs[name].shape] * 3)

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config):
        return IExecutionContext(self)

    def create_engine_inspector(self):
        layers = [{"Name": node.name, "LayerType": node.op_type} for node in self._nodes]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))

    def _session(self, stream):
        if stream not in self._sessions:
            self._sessions[stream] = self._open(stream)
        return self._sessions[stream]

    def _open(self, stream):
        """A session, and options with which it only queues its work wherever the graph allows that."""
        settings, run = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 4, 1
        if not _on_gpu():
            return onnxruntime.InferenceSession(self._graph, settings, ["CPUExecutionProvider"]), run
        _preload()
        waits = self._data_dependent or any(node.op_type in ("If", "Loop", "TopK") for node in self._nodes)
        provider = {"user_compute_stream": str(stream), "use_tf32": "0", "enable_cuda_graph": str(int(not waits))}
        if not waits:
            run.add_run_config_entry("gpu_graph_id", "-1")
            run.add_run_config_entry("disable_synchronize_execution_providers", "1")
        session = onnxruntime.InferenceSession(self._graph, settings, [("CUDAExecutionProvider", provider)])
        assert "CUDAExecutionProvider" in session.get_providers()
        return session, run


@functools.cache
def _preload():
    onnxruntime.preload_dlls()


def _run_in(context, run):
    assert context(), "a graph was replayed after its context had been freed"
    run()


class IExecutionContext:
    profiler, active_optimization_profile = None, 0

    def __init__(self, engine):
        self._engine, self._scratch, self._captured, self._settled = engine, None, False, None
        self._shapes, self._addresses, self._allocators, self._inferred = {}, {}, {}, {}
        self._kept_alive = []

    def set_device_memory(self, memory, size):
        self._scratch = memory if size >= _SCRATCH_BYTES else None

    def set_optimization_profile_async(self, profile, stream):
        self.active_optimization_profile, self._shapes = profile, {}
        if profile >= self._engine.num_optimization_profiles:
            _refuse("there is no such profile")
            raise RuntimeError("Error in set optimization profile async.")
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self._engine.get_tensor_profile_shape(name, self.active_optimization_profile)
        if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
            return _refuse(f"{name} is outside the profile")
        if self._captured and shape != self._shapes[name]:
            return _refuse("a captured graph depends on the shapes of this context")
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return not memory % 16 or _refuse(f"{name} is not aligned")

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        self._kept_alive.append(allocator)
        return True

    def infer_shapes(self):
        inputs = self._engine._inputs.items()
        return [name for name, t in inputs if name not in (self._addresses if t.is_shape_tensor else self._shapes)]

    def get_tensor_shape(self, name):
        if self._engine._data_dependent:
            return (-1,) * len(self._engine._outputs[name].shape)
        state = self._state()
        if state not in self._inferred:
            inputs = zip(self._engine._inputs.items(), state, strict=True)
            feed = {n: np.array(s) if t.is_shape_tensor else np.ones(s, t._dtype) for (n, t), s in inputs}
            self._inferred[state] = dict(
                zip(self._engine._outputs, self._engine._reference.run(None, feed), strict=True)
            )
        return self._inferred[state][name].shape

    def execute_async_v3(self, stream):
        engine, capturing = self._engine, bool(cuda.runtime.cudaStreamIsCapturing(stream)[1])
        if self._scratch is None or set(engine._tensors) - {*self._addresses, *self._allocators}:
            return _refuse("memory is not set")
        if capturing and (self._settled != self._state() or self.profiler):
            return _refuse("this run cannot be captured")
        self._captured, self._settled = self._captured or capturing, self._state()
        session, options = engine._session(stream)
        binding, place = session.io_binding(), "cuda" if _on_gpu() else "cpu"
        for name, tensor in engine._inputs.items():
            where, shape = ("cpu", ()) if tensor.is_shape_tensor else (place, self._shapes[name])
            binding.bind_input(name, where, 0, tensor._kind, list(shape), self._addresses[name])
        for name, weight in engine._weights.items():
            binding.bind_input(name, place, 0, weight.dtype.type, list(weight.shape), weight.pointer)
        for name, tensor in engine._outputs.items():
            if engine._data_dependent:
                binding.bind_output(name, place)
            else:
                shape = list(self.get_tensor_shape(name))
                binding.bind_output(name, place, 0, tensor._kind, shape, self._addresses[name])
        run = functools.partial(session.run_with_iobinding, binding, options)
        if _on_gpu():
            run()
        else:
            cuda.runtime.launch(functools.partial(_run_in, weakref.ref(self), run), stream)
        if engine._data_dependent:
            self._hand_over(binding.get_outputs(), stream)
        for number, node in enumerate(engine._nodes if self.profiler else [], 1):
            self.profiler.report_layer_time(node.name, float(number))
        return True

    def _state(self):
        return tuple(
            ctypes.c_int64.from_address(self._addresses[name]).value if tensor.is_shape_tensor else self._shapes[name]
            for name, tensor in self._engine._inputs.items()
        )

    def _hand_over(self, values, stream):
        for (name, tensor), value in zip(self._engine._outputs.items(), values, strict=True):
            size, allocator = int(np.prod(value.shape())) * tensor._dtype.itemsize, self._allocators[name]
            # Like TensorRT, it asks for an upper bound.
            target = allocator.reallocate_output_async(name, 0, 2 * size, 256, stream)
            if size:
                _copy(target, value.data_ptr(), size, stream)
            allocator.notify_shape(name, tuple(value.shape()))
        cuda.runtime.cudaStreamSynchronize(stream)


class Weights:
    def __init__(self, dtype, pointer, size):
        self.dtype, self._pointer, self.size = dtype, pointer, size


class Refitter:
    """The weights of one node count as merged: to refit one, it needs them all."""

    def __init__(self, engine, logger):
        self._engine, self._given = engine, {}

    def get_weights_prototype(self, name):
        weight = self._engine._weights[name]
        return Weights(_TYPES[onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)], 0, weight.host.size)

    def set_named_weights(self, name, weights, location):
        if _on_gpu():
            kind = cuda.runtime.cudaPointerGetAttributes(weights._pointer)[1].type
            if (kind == cuda.runtime.cudaMemoryType.cudaMemoryTypeDevice) != (location == TensorLocation.DEVICE):
                return _refuse(f"{name} is not in that location")
        self._given[name] = weights
        return True

    def get_missing_weights(self):
        merged = {name for node in self._engine._nodes if self._given.keys() & set(node.input) for name in node.input}
        return sorted(merged & self._engine._weights.keys() - self._given.keys())

    def refit_cuda_engine_async(self, stream):
        if self.get_missing_weights():
            return _refuse("weights are missing")
        for name, weights in self._given.items():
            _copy(self._engine._weights[name].pointer, weights._pointer, self._engine._weights[name].nbytes, stream)
        return True
