"""ONNX Runtime as a back end, and its tuned options in the words of Triton's back end for it."""

from pathlib import Path

import onnxruntime

from enginetune.api.engine import EngineDescription
from enginetune.api.errors import BackendUnavailableError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, DeviceKind, Precision
from enginetune.backends.base import (
    Backend,
    BuildRequest,
    DeviceSession,
    HostSession,
    LoadRequest,
    Translation,
    other_answers_in_triton,
)
from enginetune.backends.onnxruntime import options
from enginetune.backends.onnxruntime.sessions import CPU, CUDA, CachingSession, CpuSession, CudaSession, session_options
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH, FIXED_CACHE, PREFETCH, TOKEN_BUDGET
from enginetune.device import host
from enginetune.device.architectures import architectures_in, check_code_for
from enginetune.graph.recipe import MODEL_FILE

# ONNX Runtime has no call that tells which GPUs it was compiled for. On any other, each kernel fails at its launch.
_CUDA_PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
# From ONNX Runtime's name of a session option to that of Triton's parameter.
_PARAMETERS = {
    "enable_cpu_mem_arena": "enable_mem_arena",
    "enable_mem_pattern": "enable_mem_pattern",
    "execution_mode": "execution_mode",
    "inter_op_num_threads": "inter_op_thread_count",
    "intra_op_num_threads": "intra_op_thread_count",
    "session.use_device_allocator_for_initializers": "session.use_device_allocator_for_initializers",
}
# Triton overwrites these options of the CUDA provider with its parameters of the same names, or else with defaults.
_PARAMETERS |= {name: name for name in ("arena_extend_strategy", "cudnn_conv_algo_search", "gpu_mem_limit")}
_NUMBERS = {"sequential": "0", "parallel": "1", "kNextPowerOfTwo": "0", "kSameAsRequested": "1"}
_NUMBERS |= {"EXHAUSTIVE": "0", "HEURISTIC": "1", "DEFAULT": "2"}
_LEVELS = {"basic": -1, "extended": 1, "disabled": 2}
_CONSEQUENCES = {
    CUDA_GRAPH.name: "Its ONNX Runtime back end keeps no buffers at fixed addresses, so small calls will be slower",
}
_WIDE_SUMS = ("avx512_vnni", "avx_vnni", "asimd")
_FOR_RIGHT_ANSWERS = (options.EXACT_INT8.name, "session.qdqisint8allowed")


class OnnxRuntime(Backend):
    """ONNX Runtime, on its CPU and CUDA providers."""

    name = BackendName.ONNXRUNTIME
    title = "ONNX Runtime"
    devices = frozenset(DeviceKind)
    packages = ("onnxruntime", "onnxruntime-gpu", "nvidia-cuda-runtime", "nvidia-cudnn-cu13")
    runtime_options = options.ALL
    rewrites_at = "enginetune.backends.onnxruntime.rewrites:REWRITES"
    refits = True
    builds_wide = True
    survives_fork = True
    options_on_a_busy_cpu = ({"session.intra_op.allow_spinning": "0"}, {"intra_op_num_threads": "1"})

    def version(self, device: DeviceInfo) -> str:
        if device.kind is DeviceKind.CUDA and CUDA not in onnxruntime.get_available_providers():
            raise BackendUnavailableError(
                "The installed ONNX Runtime has no CUDA provider. "
                "Uninstall onnxruntime and onnxruntime-gpu, then install enginetune[gpu]."
            )
        if device.kind is DeviceKind.CUDA:
            check_code_for(device, architectures_in(_CUDA_PROVIDER), f"{self.title} {onnxruntime.__version__}")
        return str(onnxruntime.__version__)

    def toolchain(self, device: DeviceInfo) -> dict[str, str]:
        known = architectures_in(_CUDA_PROVIDER) if device.kind is DeviceKind.CUDA else ()
        return {"architectures": ", ".join(known)} if known else {}

    def cpu_flags(self, device: DeviceInfo) -> list[str] | None:
        """Returns those without which sums of int8 can saturate. It runs on any CPU."""
        flags = host.cpu_flags() if device.kind is DeviceKind.CPU else []
        return [flag for flag in flags if flag in _WIDE_SUMS] or None

    def adapted(self, candidate: Candidate, engine: EngineDescription) -> Candidate:
        if engine.precision is not Precision.INT8 or set(engine.cpu_flags or ()) <= set(host.cpu_flags()):
            return candidate
        return candidate.replace(options={**candidate.options, options.EXACT_INT8.name: "1"})

    def build(self, request: BuildRequest) -> Path:
        from enginetune.backends.onnxruntime.refit import with_overridable

        # Its optimizer runs on load. A graph saved after that would be tied to this very CPU or GPU.
        return with_overridable(request) if request.refittable else super().build(request)

    def load_host(self, request: LoadRequest) -> HostSession:
        return (CachingSession if FIXED_CACHE.is_set_in(request.candidate.options) else CpuSession)(request)

    def load_device(self, request: LoadRequest, stream: int) -> DeviceSession:
        return CudaSession(request, stream)

    def for_triton(self, engine: EngineDescription) -> Translation:
        return translate(engine)

    def output_shapes_in_triton(self, folder: Path, engine: EngineDescription) -> dict[str, list[int | None]]:
        return output_shapes(folder / MODEL_FILE, engine)


def translate(engine: EngineDescription) -> Translation:
    """Translates the session's options. Those of the rewrites have already acted on the file."""
    if FIXED_CACHE.is_set_in(engine.options):
        raise other_answers_in_triton("it cannot keep a cache of a fixed size, which this engine's graph takes")
    result = Translation(weights_in_folder=True, takes_scalars=True)
    provider = options.chosen(options.PROVIDER_OPTIONS, engine.options)
    others = (*options.ATTRIBUTES, *options.CONFIG_ENTRIES, CUDA_GRAPH, PREFETCH, TOKEN_BUDGET)
    for name, value in (provider | options.chosen(others, engine.options)).items():
        if name in _PARAMETERS:
            result.parameters[_PARAMETERS[name]] = _NUMBERS.get(value, value)
        elif name in provider:
            result.provider[name] = value
        elif name == options.LEVEL.name:
            result.level = _LEVELS.get(value)
        elif name in _FOR_RIGHT_ANSWERS:
            raise other_answers_in_triton(f"it cannot set {name}, without which int8 overflows on a CPU without VNNI")
        else:
            result.cannot(name, value, _CONSEQUENCES.get(name))
    if engine.device.kind is DeviceKind.CUDA and engine.precision is Precision.FP32:
        result.provider["use_tf32"] = "0"
    return result


def output_shapes(model: Path, engine: EngineDescription) -> dict[str, list[int | None]]:
    """Returns the shapes that a session infers. They tell more than the file, as its optimizer folds constants."""
    settings = session_options(options.chosen((options.LEVEL,), engine.options))
    try:
        session = onnxruntime.InferenceSession(str(model), settings, providers=[CPU])
    except Exception as error:  # Its errors have no other base.
        raise BackendUnavailableError(f"ONNX Runtime cannot open the model on a CPU: {error}") from None
    return {
        output.name: [axis if isinstance(axis, int) else None for axis in output.shape]
        for output in session.get_outputs()
    }
