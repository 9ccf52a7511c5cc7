"""Inductor's programs behind the interfaces that the engine calls."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401  It gives NumPy the names of bf16 and fp8.
import numpy as np
import torch
from torch import Tensor

from enginetune.api.figures import LayerTime
from enginetune.backends.base import LoadRequest
from enginetune.backends.inductor.caching.blocks import copy_caches
from enginetune.backends.inductor.executable import Executable, Runnable
from enginetune.backends.inductor.layer_times import StepClock
from enginetune.backends.inductor.library import gpu_settings
from enginetune.backends.inductor.tensors import from_array, from_device, to_array, to_device
from enginetune.device.tensor import DeviceTensor
from enginetune.graph.recipe import MODEL_FILE
from enginetune.model.prepared import Arrays

if TYPE_CHECKING:
    from enginetune.backends.inductor.program import Draft


class _Session:
    def __init__(self, request: LoadRequest, device: torch.device, callers: int) -> None:
        self._program: Executable | Draft
        if request.draft:
            import onnx_ir as ir

            from enginetune.backends.inductor import program

            self._program = program.Draft(ir.load(request.folder / MODEL_FILE), request.candidate.options, device)
        else:
            self._program = Executable(request.folder, device, callers)
        self.input_types: Mapping[str, np.dtype[Any]] = {n: np.dtype(t) for n, t in self._program.input_types.items()}
        self._clock = (
            StepClock(self._executable.manifest.steps, on_gpu=device.type == "cuda") if request.profile else None
        )
        self._timing = self._clock.timing if self._clock else contextlib.nullcontext

    @property
    def _executable(self) -> Executable:
        assert isinstance(self._program, Executable)
        return self._program

    def layer_times(self) -> list[LayerTime]:
        return self._clock.medians() if self._clock else []


class InductorCpuSession(_Session):
    """A program on the CPU, with a runner for each call in flight."""

    def __init__(self, request: LoadRequest) -> None:
        super().__init__(request, torch.device("cpu"), request.candidate.concurrency)

    def run(self, inputs: Arrays) -> Arrays:
        tensors = [from_array(inputs[name]) for name in self.input_types]
        with self._timing():
            results = self._program.program_for(tensors).run(tensors)
        return dict(zip(self._program.output_names, map(to_array, results), strict=True))

    def refit(self, weights: Mapping[str, Any]) -> None:
        for name, array in weights.items():
            for target, source in self._executable.copies_of(name, from_array(array)):
                target.copy_(source)


class InductorCudaSession(_Session):
    """A program that queues its work on a given stream."""

    reads_weights_in_place = True
    copy_caches = staticmethod(copy_caches)

    def __init__(self, request: LoadRequest, stream: int) -> None:
        self.notes: list[str] = []
        self._copies: dict[tuple[str, DeviceTensor], list[tuple[Tensor, Tensor]]] = {}
        """A weight comes in the same buffer each time, and its views take longer to make than to copy."""
        self._precision, self._stream = request.candidate.precision, torch.cuda.ExternalStream(stream)
        # PyTorch does not know of the engine's CUDA graphs, and could give away memory that they still point at.
        self._pool = torch.cuda.MemPool()
        with torch.cuda.stream(self._stream), torch.cuda.use_mem_pool(self._pool):
            super().__init__(request, torch.device("cuda"), 1)
        self.waiting_kernels, self.cache_plan = self._program.waiting_kernels, self._program.cache_plan

    def __del__(self) -> None:
        # A pool frees only the memory that no tensor holds when it goes.
        self._copies.clear()
        self.__dict__.pop("_program", None)

    def run(self, inputs: Mapping[str, DeviceTensor]) -> dict[str, DeviceTensor]:
        sources = [from_device(inputs[name]) for name in self.input_types]
        with self._queueing(program := self._program.program_for(sources)), self._timing():
            results = program.run(sources)
            return dict(zip(self._program.output_names, map(to_device, results), strict=True))

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        sources = [from_device(inputs[name]) for name in self.input_types]
        targets = [from_device(outputs[name]) for name in self._program.output_names]
        program = self._program.program_for(sources)

        def enqueue() -> None:
            with self._queueing(program), self._timing():
                program.run(sources, targets)

        return enqueue

    def refit(self, weights: Mapping[str, Any]) -> None:
        with self._queueing():
            for name, tensor in weights.items():
                if (name, tensor) not in self._copies:
                    self._copies[name, tensor] = self._executable.copies_of(name, from_device(tensor))
                for target, source in self._copies[name, tensor]:
                    target.copy_(source)

    @contextlib.contextmanager
    def _queueing(self, program: Runnable | None = None) -> Iterator[None]:
        with (
            gpu_settings(self._precision, fixed_shapes=bool(program and program.fixed_shapes)),
            torch.cuda.stream(self._stream),
            torch.cuda.use_mem_pool(self._pool),
        ):
            yield
