"""A program's weights, arranged as its kernels read them.

They are arguments of the compiled program, and no part of it. So one program serves every version of a model's weights,
and a refit is a copy.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.manifest import StoredTensor, WeightPlacement
from enginetune.backends.inductor.tensors import from_array, to_array, type_name

_ALIGNMENT = 256


@dataclass(frozen=True)
class Arrangement:
    """Constants with their axes in a new order, joined along the first."""

    sources: tuple[ir.Value, ...]
    order: tuple[int, ...]
    padding: int = 0
    """The number of zeros at the end of the last axis."""

    def applied(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = [tensor.permute(self.order) for tensor in tensors]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return (functional.pad(whole, (0, self.padding)) if self.padding else whole).contiguous()


class Weights:
    """Makes each arrangement when it is first asked for, and keeps them in that order."""

    def __init__(self, device: torch.device, tensors: dict[Arrangement, Tensor] | None = None) -> None:
        self._device = device
        self.tensors = tensors or {}

    def get(self, arrangement: Arrangement) -> Tensor:
        if arrangement not in self.tensors:
            given = [from_array(_content(value).numpy()).to(self._device) for value in arrangement.sources]
            whole = arrangement.applied(given)
            # An axis of one element can have any stride, which a compiled program would take for a layout.
            self.tensors[arrangement] = whole.reshape(-1).view(whole.shape)
        return self.tensors[arrangement]

    def write(self, path: Path) -> list[StoredTensor]:
        """Writes the tensors in the order of their use, which is the order in which they are prefetched."""
        stored = []
        with path.open("wb") as file:
            for tensor in self.tensors.values():
                stored.append(StoredTensor(offset=file.tell(), dtype=type_name(tensor.dtype), shape=list(tensor.shape)))
                file.write(to_array(tensor).tobytes())
                file.write(bytes(-file.tell() % _ALIGNMENT))
        return stored

    def placements(self, names: Collection[str]) -> dict[str, list[WeightPlacement]]:
        found: dict[str, list[WeightPlacement]] = defaultdict(list)
        for index, arrangement in enumerate(self.tensors):
            start = 0
            for value in arrangement.sources:
                found[str(value.name)].append(WeightPlacement(tensor=index, start=start, order=list(arrangement.order)))
                start += _content(value).shape.numpy()[arrangement.order[0]] if arrangement.order else 0
        return {name: found[name] for name in names}


def _content(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value
