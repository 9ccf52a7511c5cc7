"""A stand-in for Inductor on a GPU: its uncompiled program on the memory of HostCuda.

The Triton kernels of a fixed cache are replaced by PyTorch's own operations. tests/gpu runs the real ones.
"""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from enginetune.backends.inductor.backend import Inductor
from enginetune.backends.inductor.caching import blocks
from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS
from enginetune.backends.inductor.fused.steps import _dequantized
from enginetune.backends.inductor.program import Draft
from enginetune.backends.inductor.tensors import to_device, torch_type
from enginetune.device import cuda
from enginetune.graph.recipe import MODEL_FILE


def tensor_at(address, shape, dtype):
    if not (size := int(np.prod(shape)) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=dtype).view(shape)


def from_device(tensor):
    return tensor_at(tensor.pointer, tensor.shape, torch_type(tensor.dtype))


def attend_cached(query, table, place, new, *, scale, cap, shared, biased, alignment):
    (_, heads, tokens, size), (*starts, width, group, column) = query.shape, place.tolist()
    assert not any(number % alignment for number in (*starts, width, size))
    result = torch.zeros_like(query)
    for row, entry in enumerate(table.tolist()):
        address, count = entry[group : group + 2]
        if not address:
            continue
        lines = tensor_at(address, (count + tokens * bool(new), width), query.dtype)
        parts = [lines[:, start : start + shared * size].unflatten(1, (shared, size)) for start in starts]
        for part, fresh in zip(parts, new, strict=False):
            part[count:] = fresh[row]
        keys, values = (part.transpose(0, 1).repeat_interleave(heads // shared, 0).float() for part in parts)
        scores = query[row].float() @ keys.mT * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        if biased and entry[column]:
            strides = (*entry[column + 1 : column + 3], 1)
            extent = 1 + int(np.dot(np.array(scores.shape) - 1, strides))
            scores += tensor_at(entry[column], (extent,), torch.float32).as_strided(scores.shape, strides)
        result[row] = scores.softmax(-1).nan_to_num() @ values
    return result


def vector_product(x, weight, groups, around):
    x, epilogue = x.float() - x.float().mean(-1, keepdim=True) * around.is_centred, around.epilogue
    x = x if around.epsilon is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + around.epsilon)
    x = x * (1 if around.scale is None else around.scale) + (0 if around.shift is None else around.shift)
    weight = (_dequantized(weight, groups) if groups else weight)[:, : x.shape[-1]]
    y = ACTIVATIONS[epilogue.activation](x @ weight.float().T + (0 if epilogue.bias is None else epilogue.bias))
    if around.gate is not None:
        y = functional.silu(y.chunk(2, -1)[around.gate]) * y.chunk(2, -1)[1 - around.gate]
    return (y if around.shortcut is None else y + around.shortcut).to(epilogue.dtype)


def row_products(x, weight, groups, around):
    return {"plain": lambda: vector_product(x, weight, groups, around)}


class HostInductorSession:
    copy_caches = staticmethod(blocks.copy_caches)

    def __init__(self, request, stream):
        self._model = ir.load(request.folder / MODEL_FILE)
        self._draft = Draft(self._model, request.candidate.options, torch.device("cpu"))
        self._stream, self.cache_plan, self.notes = stream, self._draft.cache_plan, []
        self.input_types = {name: np.dtype(dtype) for name, dtype in self._draft.input_types.items()}

    def run(self, inputs):
        cuda.runtime.cudaStreamSynchronize(self._stream)
        results = self._draft.run([from_device(inputs[name]) for name in self.input_types])
        return dict(zip(self._draft.output_names, map(to_device, results), strict=True))

    def refit(self, weights):
        for value in self._model.graph.initializers.values():
            if value.name in weights:
                value.const_value = ir.tensor(from_device(weights[value.name]).numpy().copy(), name=value.name)
        self._draft._weights.tensors.clear()

    def bind(self, inputs, outputs):
        sources = [from_device(inputs[name]) for name in self.input_types]
        targets = [from_device(outputs[name]) for name in self._draft.output_names]
        return lambda: cuda.runtime.launch(lambda: self._draft.run(sources, targets), self._stream)


def install(monkeypatch):
    monkeypatch.setattr(Inductor, "build", lambda _, request: request.graph.path.parent)
    monkeypatch.setattr(Inductor, "load_device", lambda _, *given: HostInductorSession(*given))
    monkeypatch.setattr(blocks, "from_device", from_device)
    kernels = SimpleNamespace(attend_cached=attend_cached, vector_product=vector_product, row_products=row_products)
    for module in ("caching.triton_attention", "fused.triton_rows", "fused.triton_vectors"):
        monkeypatch.setitem(sys.modules, f"enginetune.backends.inductor.{module}", kernels)
