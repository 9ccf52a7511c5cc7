"""What a tuned engine is compared with on a GPU. All take and give the original model's types."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks import torch_models

Call = Callable[[], object]


def defaults(name: str, path: Path, inputs: dict[str, np.ndarray], *, resident: bool) -> Call:
    session = _session(path, {}, {})
    return _bound(name, session, inputs) if resident else lambda: session.run(None, inputs)


def write_hand_recipe(name: str, path: Path, target: Path) -> None:
    """fp16 inside fp32 inputs and outputs, after ONNX Runtime's own fusions for a transformer."""
    model = torch_models.MODELS[name]
    if model.layers:
        graph = optimize_model(str(path), "bert", num_heads=model.heads, hidden_size=model.hidden, opt_level=0)
        graph.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    else:
        graph = OnnxModel(onnx.load(path))
    graph.convert_float_to_float16(keep_io_types=True, use_symbolic_shape_infer=False)
    graph.topological_sort()
    onnx.save(graph.model, target)


def hand_recipe(name: str, path: Path, inputs: dict[str, np.ndarray]) -> Call:
    options = {"enable_cuda_graph": "1"}
    if not torch_models.MODELS[name].layers:
        options |= {"prefer_nhwc": "1", "fuse_conv_bias": "1"}
    # Pinned, or the shape arithmetic that the fusions leave would run on the CPU and rule out a CUDA graph.
    pinned = {"batch": len(next(iter(inputs.values()))), **torch_models.dims(name)}
    return _bound(name, _session(path, options, pinned), inputs)


def torch_compile(name: str, batch: int) -> Call:
    """CUDA graphs, frozen weights, fp16, channels last, SDPA attention and cuDNN's benchmark mode."""
    torch._inductor.config.freezing = True
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    module = torch_models.build(name, "sdpa").cuda().half().to(memory_format=torch.channels_last)
    inputs = [tensor.cuda() for tensor in torch_models.example(name, batch).values()]

    @torch.compile(mode="reduce-overhead")
    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        cast = [t.half().contiguous(memory_format=torch.channels_last) if t.is_floating_point() else t for t in tensors]
        return module(*cast).float()

    def call() -> None:
        forward(*inputs)
        torch.cuda.synchronize()

    for _ in range(4):
        call()
    # Freezing folds whatever it takes for a constant, so make sure that the inputs still count.
    first = forward(*inputs).clone()
    assert not torch.equal(first, forward(inputs[0].flip(-1), *inputs[1:]))
    return call


def _session(path: Path, options: dict[str, str], pinned: dict[str, int]) -> onnxruntime.InferenceSession:
    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(3)
    settings = onnxruntime.SessionOptions()
    for axis, size in pinned.items():
        settings.add_free_dimension_override_by_name(axis, size)
    session = onnxruntime.InferenceSession(str(path), settings, providers=[("CUDAExecutionProvider", options)])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    return session


def _bound(name: str, session: onnxruntime.InferenceSession, inputs: dict[str, np.ndarray]) -> Call:
    first = next(iter(inputs.values()))
    width = torch_models.MODELS[name].hidden
    shape = [*first.shape, width] if width else [len(first), 1000]
    tensors = {key: onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for key, array in inputs.items()}
    result = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, "cuda", 0)
    binding = session.io_binding()
    for key, tensor in tensors.items():
        binding.bind_ortvalue_input(key, tensor)
    binding.bind_ortvalue_output("output", result)

    def call() -> object:
        session.run_with_iobinding(binding)
        return tensors, result  # Keeps their memory alive.

    for _ in range(4):
        call()
    return call
