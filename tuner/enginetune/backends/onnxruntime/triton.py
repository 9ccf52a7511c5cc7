"""Says ONNX Runtime's tuned options in the words of Triton's back end for it."""

from pathlib import Path

import onnxruntime

from enginetune.api.engine import EngineDescription
from enginetune.api.errors import BackendUnavailableError
from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.base import Translation
from enginetune.backends.onnxruntime import options
from enginetune.backends.onnxruntime.sessions import CPU, session_options
from enginetune.backends.options.shared import CUDA_GRAPH, PREFETCH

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
    options.EXACT_INT8.name: "Without it, int8 can give WRONG RESULTS on a CPU without VNNI: check the outputs",
}


def translate(engine: EngineDescription) -> Translation:
    """Translates the session's options. Those of the rewrites have already acted on the file."""
    result = Translation(weights_in_folder=True, takes_scalars=True)
    provider = options.chosen(options.PROVIDER_OPTIONS, engine.options)
    others = (*options.ATTRIBUTES, *options.CONFIG_ENTRIES, CUDA_GRAPH, PREFETCH)
    for name, value in (provider | options.chosen(others, engine.options)).items():
        if name in _PARAMETERS:
            result.parameters[_PARAMETERS[name]] = _NUMBERS.get(value, value)
        elif name in provider:
            result.provider[name] = value
        elif name == options.LEVEL.name:
            result.level = _LEVELS.get(value)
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
