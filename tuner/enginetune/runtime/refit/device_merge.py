"""Merges adapters into weights on the GPU, where their bases then stay. Importing this needs the gpu extra."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from enginetune.device.cuda import Buffer, Stream
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.exchange import small_session
from enginetune.runtime.cuda.packing import ALIGNMENT
from enginetune.runtime.refit.lora import BaseWeights, Change
from enginetune.runtime.refit.weight_map import Weight, WeightMap
from enginetune.runtime.refit.weights import CheckedWeights


class DeviceMerger:
    """Holds the base of each weight that an adapter has changed, so that a swap copies only the adapter."""

    def __init__(self, base: BaseWeights, weight_map: WeightMap) -> None:
        self._base, self._weights = base, {weight.name: weight for weight in weight_map.weights}
        self._held: dict[str, tuple[DeviceTensor, float]] = {}
        """Each base, and the largest change that its types have room for."""
        self._staging, self._stream = Buffer(0), Stream()

    def forget(self, names: Collection[str]) -> None:
        self._held = {name: held for name, held in self._held.items() if name not in names}

    def bases(self, names: Collection[str]) -> CheckedWeights:
        missing = [name for name in names if name not in self._held]
        for name, array in self._base.read(missing).items() if missing else ():
            self._held[name] = _uploaded(self._weights[name], array)
        return [(self._weights[name], self._held[name][0]) for name in names]

    def merged(self, changes: Mapping[str, Change]) -> CheckedWeights | None:
        """Returns None if a result might not be finite. The host then merges, and checks each value."""
        bases = self.bases(changes)
        for name, change in changes.items():
            if not abs(change.scale) * len(change.down) * _peak(change.down) * _peak(change.up) < self._held[name][1]:
                return None
        given = self._staged([a for c in changes.values() for a in (c.up, c.down, np.full(1, c.scale, np.float32))])
        results = []
        for number, ((weight, base), change) in enumerate(zip(bases, changes.values(), strict=True)):
            assert isinstance(base, DeviceTensor)
            result = GpuArray.empty(base.shape, base.dtype).tensor()
            _merge(base, *given[3 * number : 3 * number + 3], result=result, is_transposed=change.is_transposed)
            results.append((weight, result))
        return results

    def _staged(self, arrays: list[Array]) -> list[DeviceTensor]:
        """Brings the arrays to the GPU in one copy."""
        offsets = np.cumsum([0, *(array.nbytes + -array.nbytes % ALIGNMENT for array in arrays)]).tolist()
        if self._staging.size < offsets[-1]:
            self._staging = Buffer(offsets[-1])
        tensors = [self._staging.tensor(a.shape, a.dtype, at) for a, at in zip(arrays, offsets, strict=False)]
        for array, tensor in zip(arrays, tensors, strict=True):
            assert tensor.host is not None
            tensor.host[...] = array
        assert tensors[0].host is not None
        self._stream.copy(self._staging.pointer, tensors[0].host.ctypes.data, offsets[-1])
        self._stream.wait()
        return tensors


def _uploaded(weight: Weight, array: Array) -> tuple[DeviceTensor, float]:
    types = {slot.dtype for slot in weight.slots}
    room = min((float(ml_dtypes.finfo(dtype).max) for dtype in types), default=np.inf) - _peak(array)
    return GpuArray.holding(np.asarray(array, types.pop() if len(types) == 1 else np.float32)).tensor(), room


def _peak(array: Array) -> float:
    """Returns the largest magnitude, or NaN. Without their signs floats sort as integers, which NumPy is quick with."""
    bits = np.ascontiguousarray(array).view(f"u{array.itemsize}")
    return float(np.max(bits & (np.iinfo(bits.dtype).max >> 1), initial=0).view(array.dtype))


def _merge(base: DeviceTensor, *parts: DeviceTensor, result: DeviceTensor, is_transposed: bool) -> None:
    up, down, scale = parts
    session = _session(base.onnx_type, up.onnx_type, down.onnx_type, is_transposed)
    shape, binding = [up.shape[0], down.shape[1]][:: -1 if is_transposed else 1], session.io_binding()
    binding.bind_input("base", "cuda", 0, base.onnx_type, shape, base.pointer)
    for name, tensor in (("up", up), ("down", down), ("scale", scale)):
        binding.bind_input(name, "cuda", 0, tensor.onnx_type, tensor.shape, tensor.pointer)
    binding.bind_output("merged", "cuda", 0, result.onnx_type, shape, result.pointer)
    session.run_with_iobinding(binding)


@functools.cache
def _session(base: int, up: int, down: int, is_transposed: bool) -> Any:
    types, swap = {"base": base, "up": up, "down": down}, int(is_transposed)
    nodes = [helper.make_node("Cast", [name], [f"wide_{name}"], to=TensorProto.FLOAT) for name in types]
    factors = ["scaled", "wide_down"][:: -1 if is_transposed else 1]
    nodes += [
        helper.make_node("Mul", ["wide_up", "scale"], ["scaled"]),
        helper.make_node("Gemm", [*factors, "wide_base"], ["sum"], transA=swap, transB=swap),
        helper.make_node("Cast", ["sum"], ["merged"], to=base),
    ]
    *inputs, merged = (helper.make_tensor_value_info(n, t, [None, None]) for n, t in (*types.items(), ("merged", base)))
    inputs.append(helper.make_tensor_value_info("scale", TensorProto.FLOAT, [1]))
    return small_session(helper.make_graph(nodes, "merge", inputs, [merged]))
