"""A compiled program with its weights, loaded onto a device. It needs no compiler, and reads no pickle."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from enginetune.backends.inductor.manifest import MANIFEST_FILE, PROGRAM_FILE, WAITING_KERNELS, WEIGHTS_FILE, Manifest
from enginetune.backends.inductor.tensors import torch_type


class Runnable(Protocol):
    """A program that a session calls."""

    input_types: Mapping[str, str]
    output_names: Sequence[str]
    fixed_shapes: bool
    waiting_kernels: Collection[str]

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        """Computes into `outputs`, or into new tensors."""


class Executable:
    """The files of a build, ready to run."""

    def __init__(self, folder: Path, device: torch.device, callers: int = 1) -> None:
        self.manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
        self.input_types: Mapping[str, str] = {port.name: port.dtype for port in self.manifest.inputs}
        self.output_names: Sequence[str] = [port.name for port in self.manifest.outputs]
        self.fixed_shapes, self._device = self.manifest.fixed_shapes, device
        block = torch.from_numpy(np.fromfile(folder / WEIGHTS_FILE, np.uint8)).to(device, copy=True)
        self._weights = []
        for stored in self.manifest.tensors:
            dtype = torch_type(stored.dtype)
            part = block[stored.offset : stored.offset + math.prod(stored.shape) * dtype.itemsize]
            self._weights.append(part.view(dtype).view(stored.shape))
        # aoti_load_package would look for a compiler. With several runners it records events, which cannot be captured.
        self._program = torch._C._aoti.AOTIModelPackageLoader(
            str(folder / PROGRAM_FILE), "model", callers == 1, callers, -1
        )
        self.waiting_kernels: Collection[str] = set(self._program.get_metadata().get(WAITING_KERNELS, "").split())

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        if not self.manifest.fills_outputs:
            return copied_into(outputs, self._program.run([*inputs, *self._weights]))
        ports = self.manifest.outputs
        outputs = outputs or [
            torch.empty(port.shape, dtype=torch_type(port.dtype), device=self._device) for port in ports
        ]
        self._program.run([*inputs, *self._weights, *outputs])
        return outputs

    def refit(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            for place in self.manifest.placements[name]:
                arranged = weight.permute(place.order)
                part = [slice(size) for size in arranged.shape]
                part[:1] = [slice(place.start, place.start + size) for size in arranged.shape[:1]]
                self._weights[place.tensor][tuple(part)] = arranged


def copied_into(outputs: Sequence[Tensor] | None, results: Sequence[Tensor]) -> Sequence[Tensor]:
    return results if outputs is None else [out.copy_(result) for out, result in zip(outputs, results, strict=True)]
