"""What a tuned engine is compared with on a GPU. All take and give fp32 tensors on the device, and wait for them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from benchmarks import zoo

_WARM_UP_CALLS = 4


@dataclass(frozen=True)
class Rival:
    call: Callable[[], object]
    output: Tensor
    """Of one call, to show that it computes the same model."""


def defaults(path: Path, inputs: dict[str, Tensor]) -> Rival:
    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(str(path), providers=["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    output = torch.from_numpy(session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0])
    binding = session.io_binding()
    tensors = {name: onnxruntime.OrtValue.ortvalue_from_numpy(t.numpy(), "cuda", 0) for name, t in inputs.items()}
    for name, tensor in tensors.items():
        binding.bind_ortvalue_input(name, tensor)
    binding.bind_ortvalue_output(
        "output", result := onnxruntime.OrtValue.ortvalue_from_numpy(output.numpy(), "cuda", 0)
    )

    def call() -> object:
        session.run_with_iobinding(binding)
        return tensors, result  # Keeps their memory alive.

    return Rival(call, output)


def strongest(case: zoo.Case, inputs: dict[str, Tensor]) -> dict[str, Rival]:
    """Returns torch.compile in a graph, in each layout that can matter to the model. A race counts the faster."""
    has_images = any(isinstance(layer, torch.nn.Conv2d) for layer in case.module("sdpa").modules())
    layouts = {"channels last": True, "channels first": False} if has_images else {"one layout": True}
    return {name: torch_compile(case, inputs, channels_last=choice) for name, choice in layouts.items()}


def _attention_for(inputs: dict[str, Tensor]) -> str:
    """While it is compiled, transformers makes up a mask for a model that has none, and SDPA then computes in fp32."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("unmasked", sdpa_attention_forward)
    return "sdpa" if "attention_mask" in inputs else "unmasked"


def torch_compile(case: zoo.Case, inputs: dict[str, Tensor], *, channels_last: bool) -> Rival:
    """Frozen weights, fp16, SDPA attention and cuDNN's benchmark mode, compiled for just these sizes.

    It is captured on fixed tensors, which leaves no Python and no copies of the inputs.
    """
    torch._inductor.config.freezing = True
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # Every rival is a compilation of the one function below.
    torch.set_grad_enabled(False)
    torch._inductor.config.layout_optimization = channels_last
    layout = torch.channels_last if channels_last else torch.contiguous_format
    module = zoo.build(case, _attention_for(inputs)).cuda().half().to(memory_format=layout)
    for layer in module.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.flatten_parameters()
    tensors = [tensor.cuda() for tensor in inputs.values()]

    def narrowed(tensor: Tensor) -> Tensor:
        is_image = tensor.ndim == 4 and tensor.shape[1] <= 4
        tensor = tensor.half() if tensor.is_floating_point() else tensor
        return tensor.contiguous(memory_format=layout) if is_image else tensor

    @torch.compile(dynamic=False)
    def forward(*given: Tensor) -> Tensor:
        return module(*map(narrowed, given)).float().contiguous()

    for _ in range(_WARM_UP_CALLS):
        output = forward(*tensors).cpu()
    # Freezing folds whatever it takes for a constant, so make sure that the inputs still count.
    assert not torch.equal(output, forward(tensors[0].flip(-1), *tensors[1:]).cpu())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward(*tensors)

    def call() -> object:
        graph.replay()
        torch.cuda.current_stream().synchronize()
        return tensors, forward  # Keeps their memory alive.

    return Rival(call, output)
