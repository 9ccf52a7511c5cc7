"""Runs the parts of a graph in turn on one stream. Their tensors stay on the GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from enginetune.api.signature import Signature
from enginetune.backends.base import Overlapping
from enginetune.device.cuda import Buffer
from enginetune.device.tensor import DeviceTensor
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.packing import MOST_SHAPE_VALUES
from enginetune.runtime.cuda.runner import CudaRunner
from enginetune.runtime.programs import Chain, Part


class WholeChain(Chain):
    """Parts that can all be captured, so that one CUDA graph runs them and nothing is copied between them."""

    def __init__(self, parts: Sequence[Part], sessions: Sequence[Any], signature: Signature) -> None:
        super().__init__(parts, sessions, signature)
        self.notes = [note for session in sessions for note in session.notes]
        self.waiting_kernels = {name for s in sessions if isinstance(s, Overlapping) for name in s.waiting_kernels}
        self._last: dict[str, DeviceTensor] = {}

    def run(self, inputs: Mapping[str, DeviceTensor]) -> dict[str, DeviceTensor]:
        tensors = dict(inputs)
        for part, session in zip(self._parts, self._sessions, strict=True):
            part.check(tensors)
            tensors |= session.run({name: tensors[name] for name in session.input_types})
        self._last = tensors
        return {name: tensors[name] for name in self._outputs}

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        """Binds the tensors of the shapes that `run` has just had."""
        inner = self._last.keys() - inputs.keys() - outputs.keys()
        tensors = {name: Buffer.holding(self._last[name].shape, self._last[name].dtype) for name in inner}
        tensors |= {**inputs, **outputs}
        calls = [
            session.bind({name: tensors[name] for name in session.input_types}, {n: tensors[n] for n in part.outputs})
            for part, session in zip(self._parts, self._sessions, strict=True)
        ]

        def enqueue(_alive: object = tensors) -> None:
            for call in calls:
                call()

        return enqueue


class RunnerChain(Chain):
    """Parts of which some cannot be captured. Each has its own runner, and the others keep their CUDA graphs."""

    def __init__(self, parts: Sequence[Part], runners: Sequence[CudaRunner], signature: Signature) -> None:
        super().__init__(parts, [runner.session for runner in runners], signature)
        self._runners = runners
        self.notes = [note for runner in runners for note in runner.session.notes]

    def run(self, inputs: Mapping[str, DeviceTensor], *, prepares: bool = False) -> dict[str, DeviceTensor]:
        tensors = dict(inputs)
        for part, runner in zip(self._parts, self._runners, strict=True):
            part.check(tensors)
            types = runner.session.input_types
            arrays: dict[str, Any] = {name: GpuArray.of(tensors[name]) for name in types}
            # Small tensors pass through the host, and casts run on another stream.
            if any(arrays[name].size <= MOST_SHAPE_VALUES or arrays[name].dtype != types[name] for name in types):
                runner.stream.wait()
            if prepares:
                runner.prepare(arrays)
            tensors |= runner.submit(arrays)
        return {name: tensors[name] for name in self._outputs}

    def prepare(self, inputs: Mapping[str, DeviceTensor]) -> None:
        self.run(inputs, prepares=True)

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        raise AssertionError("the runner around a chain of runners binds nothing")
