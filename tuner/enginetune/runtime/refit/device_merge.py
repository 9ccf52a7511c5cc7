"""Merges adapters into weights on the GPU, where their bases then stay. Importing this needs the gpu extra."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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

# ONNX Runtime keeps the memory for three copies of so many in fp32.
_BATCH_VALUES = 1 << 23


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
        self.bases(changes)
        batches = list(self._batches(changes))
        parts = {name: (c.up, c.down, np.full((1, 1), c.scale, np.float32)) for name, c in changes.items()}
        try:  # The GPU copies while the host goes on.
            stacks = [self._stacked([self._held[name][0] for name in names]) for names in batches]
            staged = self._staged([[parts[name][part] for name in names] for names in batches for part in range(3)])
            given = [staged[start : start + 3] for start in range(0, len(staged), 3)]
            if not all(map(self._has_room, batches, given)):
                return None
        finally:
            self._stream.wait()
        merged = []
        for names, stack, own in zip(batches, stacks, given, strict=True):
            _merge(stack, *own, is_transposed=changes[names[0]].is_transposed)
            merged += [(self._weights[name], part) for name, part in zip(names, _unstacked(stack), strict=True)]
        return merged

    def _has_room(self, names: Sequence[str], given: Sequence[DeviceTensor]) -> bool:
        rank, peaks = given[1].shape[1], zip(*(_peaks(np.asarray(each.host)) for each in given), strict=True)
        return all(rank * math.prod(own) < self._held[name][1] for name, own in zip(names, peaks, strict=True))

    def _batches(self, changes: Mapping[str, Change]) -> Iterator[list[str]]:
        """Yields names that one run can merge, since a run takes the host longer than a weight takes the GPU."""
        alike = defaultdict[object, list[str]](list)
        for name, (down, up, _, is_transposed) in changes.items():
            alike[*((each.shape, each.dtype) for each in (self._held[name][0], down, up)), is_transposed].append(name)
        for names in alike.values():
            size = max(_BATCH_VALUES // math.prod(self._weights[names[0]].shape), 1)
            yield from (names[start : start + size] for start in range(0, len(names), size))

    def _staged(self, groups: Sequence[Sequence[Array]]) -> list[DeviceTensor]:
        """Stacks each group of arrays, and queues one copy of them all to the GPU."""
        sizes = [len(group) * group[0].nbytes for group in groups]
        offsets = np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)]).tolist()
        if self._staging.size < offsets[-1]:
            self._staging = Buffer(offsets[-1])
        tensors = [
            self._staging.tensor((len(group), *group[0].shape), group[0].dtype, offset)
            for group, offset in zip(groups, offsets, strict=False)
        ]
        for group, tensor in zip(groups, tensors, strict=True):
            np.stack(group, out=tensor.host)
        assert tensors[0].host is not None
        self._stream.copy(self._staging.pointer, tensors[0].host.ctypes.data, offsets[-1])
        return tensors

    def _stacked(self, bases: Sequence[DeviceTensor]) -> DeviceTensor:
        stack = GpuArray.empty((len(bases), *bases[0].shape), bases[0].dtype).tensor()
        for number, base in enumerate(bases):
            self._stream.copy(stack.pointer + number * base.nbytes, base.pointer, base.nbytes)
        return stack


def _unstacked(stack: DeviceTensor) -> list[DeviceTensor]:
    starts = range(stack.pointer, stack.pointer + stack.nbytes, stack.nbytes // stack.shape[0])
    return [DeviceTensor(start, stack.shape[1:], stack.dtype, owner=stack) for start in starts]


def _uploaded(weight: Weight, array: Array) -> tuple[DeviceTensor, float]:
    types = {slot.dtype for slot in weight.slots}
    room = min((float(ml_dtypes.finfo(dtype).max) for dtype in types), default=np.inf) - _peaks(array[None])[0]
    return GpuArray.holding(np.asarray(array, types.pop() if len(types) == 1 else np.float32)).tensor(), room


def _peaks(stack: Array) -> list[float]:
    """Returns each array's largest magnitude, or NaN. Floats of one sign sort as integers, which is quick."""
    rows = np.ascontiguousarray(stack).reshape(len(stack), -1)
    ends = [rows.view(f"{kind}{rows.itemsize}").max(1, initial=0).view(rows.dtype) for kind in "iu"]
    return list(map(float, np.abs(np.array(ends, float)).max(0)))


def _merge(stack: DeviceTensor, *parts: DeviceTensor, is_transposed: bool) -> None:
    """Adds each weight's change to it in place."""
    up, down, scale = parts
    session = _session(stack.onnx_type, up.onnx_type, down.onnx_type, is_transposed)
    sides, binding = [up.shape[1], down.shape[2]][:: -1 if is_transposed else 1], session.io_binding()
    binding.bind_input("base", "cuda", 0, stack.onnx_type, [stack.shape[0], *sides], stack.pointer)
    for name, tensor in (("up", up), ("down", down), ("scale", scale)):
        binding.bind_input(name, "cuda", 0, tensor.onnx_type, tensor.shape, tensor.pointer)
    binding.bind_output("merged", "cuda", 0, stack.onnx_type, [stack.shape[0], *sides], stack.pointer)
    session.run_with_iobinding(binding)


@functools.cache
def _session(base: int, up: int, down: int, is_transposed: bool) -> Any:
    types, factors = {"base": base, "up": up, "down": down}, ["scaled", "wide_down"]
    nodes = [helper.make_node("Cast", [name], [f"wide_{name}"], to=TensorProto.FLOAT) for name in types]
    nodes.append(helper.make_node("Mul", ["wide_up", "scale"], ["scaled"]))
    if is_transposed:
        nodes += [helper.make_node("Transpose", [name], [f"{name}_transposed"], perm=[0, 2, 1]) for name in factors]
        factors = [f"{name}_transposed" for name in reversed(factors)]
    nodes += [
        helper.make_node("MatMul", factors, ["change"]),
        helper.make_node("Add", ["wide_base", "change"], ["sum"]),
        helper.make_node("Cast", ["sum"], ["merged"], to=base),
    ]
    types |= {"scale": TensorProto.FLOAT, "merged": base}
    *inputs, merged = (helper.make_tensor_value_info(name, kind, [None] * 3) for name, kind in types.items())
    return small_session(helper.make_graph(nodes, "merge", inputs, [merged]))
