"""A compiled program with its weights, loaded onto a device. It needs no compiler, and reads no pickle."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from enginetune.api.errors import OutsideDomainError
from enginetune.backends.base import fits
from enginetune.backends.inductor.manifest import MANIFEST_FILE, WAITING_KERNELS, WEIGHTS_FILE, Compiled, Manifest, Port
from enginetune.backends.inductor.tensors import torch_type


class Runnable(Protocol):
    """A program, ready for a call."""

    fixed_shapes: bool

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        """Computes into `outputs`, or into new tensors."""


class _Loaded:
    def __init__(
        self, path: Path, compiled: Compiled, ports: Sequence[Port], weights: Sequence[Tensor], callers: int
    ) -> None:
        self.spans, self.fixed_shapes = compiled.spans, compiled.fixed_shapes
        self._weights = [weights[index] for index in compiled.tensors]
        self._filled = [
            (shape, torch_type(port.dtype)) for shape, port in zip(compiled.filled or (), ports, strict=False)
        ]
        # aoti_load_package would look for a compiler. With several runners it records events, which cannot be captured.
        self._program = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", callers == 1, callers, -1)
        self.waiting_kernels = set(self._program.get_metadata().get(WAITING_KERNELS, "").split())

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        if not self._filled:
            return copied_into(outputs, self._program.run([*inputs, *self._weights]))
        outputs = outputs or [torch.empty(shape, dtype=dtype, device="cuda") for shape, dtype in self._filled]
        self._program.run([*inputs, *self._weights, *outputs])
        return outputs


class Executable:
    """The programs of a build, on one set of weights."""

    def __init__(self, folder: Path, device: torch.device, callers: int = 1) -> None:
        self.manifest = manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
        self.input_types: Mapping[str, str] = {port.name: port.dtype for port in manifest.inputs}
        self.output_names: Sequence[str] = [port.name for port in manifest.outputs]
        self.cache_plan = manifest.cache_plan
        block = torch.from_numpy(np.fromfile(folder / WEIGHTS_FILE, np.uint8)).to(device, copy=True)
        self._weights = []
        for stored in manifest.tensors:
            dtype = torch_type(stored.dtype)
            part = block[stored.offset : stored.offset + math.prod(stored.shape) * dtype.itemsize]
            self._weights.append(part.view(dtype).view(stored.shape))
        self._programs = [
            _Loaded(folder / each.file, each, manifest.outputs, self._weights, callers) for each in manifest.programs
        ]
        self.waiting_kernels: Collection[str] = {name for each in self._programs for name in each.waiting_kernels}

    def program_for(self, inputs: Sequence[Tensor]) -> Runnable:
        for program in self._programs:
            if program.spans is None or all(map(fits, (tensor.shape for tensor in inputs), program.spans)):
                return program
        raise OutsideDomainError("No program of the engine was compiled for the sizes of this call.")

    def copies_of(self, name: str, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns the target and the source of each copy that refits a weight."""
        copies = []
        for place in self.manifest.placements[name]:
            arranged = weight.permute(place.order)
            part = [slice(size) for size in arranged.shape]
            part[:1] = [slice(place.start, place.start + size) for size in arranged.shape[:1]]
            copies.append((self._weights[place.tensor][tuple(part)], arranged))
        return copies


def copied_into(outputs: Sequence[Tensor] | None, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copies by a kernel where it can, so that a CUDA graph needs no node for each copy."""
    if outputs:
        torch._foreach_copy_(list(outputs), list(results))
    return results if outputs is None else outputs
