"""A lane on a GPU. It can share a batch out among streams, so that one part's copies overlap another's compute."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.api.signature import Signature
from enginetune.device.cuda import Buffer, Stream
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Arrays
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.runner import Binding, CudaRunner
from enginetune.runtime.cuda.transfer import Collect, Downloads, collect, download, upload
from enginetune.runtime.cuda.watch import Watch
from enginetune.runtime.guard import Bounds
from enginetune.runtime.lane import WHOLE, Cuts
from enginetune.runtime.rows import count_rows, take_rows


class CudaLane:
    """A lane with one runner for each stream that its batch is split over."""

    def __init__(self, runners: list[CudaRunner], signature: Signature, bounds: Bounds | None = None) -> None:
        self.runners = runners
        self._watches = [Watch(bounds, runner.session.input_types) for runner in runners] if bounds else []
        for runner, watch in zip(runners, self._watches, strict=False):
            runner.watch = watch
        self.sessions: Sequence[object] = [runner.session for runner in runners]
        self.notes = runners[0].session.notes
        self.output_types: Mapping[str, np.dtype[Any]] = {s.name: np.dtype(s.dtype) for s in signature.outputs}
        self._signature = signature
        self._downloads: defaultdict[str, Downloads] = defaultdict(Downloads)

    def saw_outside(self) -> bool:
        saw = False
        for watch in self._watches:
            saw |= watch.take_flag()
        return saw

    def prepare(self, inputs: Arrays) -> None:
        for runner, part in zip(self.runners, self.parts(inputs), strict=True):
            binding = runner.prepare(part)
            for name, tensor in binding.outputs.items() if binding else ():
                self._downloads[name].reserve(tensor.nbytes * len(self.runners))

    def run(self, inputs: Arrays, outputs: Collection[str], on_gpu: Collection[str] = (), cuts: Cuts = WHOLE) -> Arrays:
        return self._run(inputs, outputs, on_gpu, cuts)

    def _run(
        self,
        inputs: Arrays,
        outputs: Collection[str],
        on_gpu: Collection[str],
        cuts: Cuts,
        meanwhile: Callable[[], object] | None = None,
    ) -> Arrays:
        """Runs one batch. Each part of an output is copied once, straight into the answer and without padding."""
        targets: dict[str, GpuArray] = {}
        collects: dict[str, Collect] = {}
        try:
            for index, (runner, part) in enumerate(zip(self.runners, self.parts(inputs), strict=True)):
                results = runner.submit(part)
                state = runner.copy_state(on_gpu) if on_gpu and len(self.runners) == 1 and not cuts else {}
                targets |= state
                for name in outputs:
                    if name in state:
                        continue
                    source = GpuArray.of(results[name])
                    if not index:
                        shape = _answer_shape(source.shape, len(self.runners), cuts.get(name))
                        if name in on_gpu:
                            targets[name] = GpuArray.empty(shape, source.dtype)
                        else:
                            targets[name], collects[name] = self._downloads[name].target(shape, source.dtype)
                    _queue_part(source, index, targets[name], runner.stream)
            if meanwhile:
                meanwhile()
        finally:
            for runner in self.runners:  # Also after an error: the next call writes to the same pinned memory.
                runner.wait()
        answer: dict[str, Any] = targets
        return answer | {name: arrived(self.output_types[name]) for name, arrived in collects.items()}

    def keep(self, inputs: Arrays) -> dict[str, Any]:
        return self.runners[0].keep(inputs)

    def parts(self, inputs: Arrays) -> list[Arrays]:
        if len(self.runners) == 1:
            return [inputs]
        specs = self._signature.inputs
        rows = count_rows(inputs, specs) // len(self.runners)
        return [take_rows(inputs, specs, slice(i * rows, (i + 1) * rows)) for i in range(len(self.runners))]


class Resident:
    """One batch whose tensors stay on the GPU. Write into `inputs`, call `run`, and read `outputs`.

    Finish writing before `run`: it uses streams of its own. The tensors have the types of the tuned graph.
    """

    def __init__(self, lane: CudaLane, inputs: Arrays, answer: Callable[[Arrays], Arrays]) -> None:
        """`answer` is the engine's way for a call whose values the lane's program may not be right for."""
        self._lane, self._given, self._answer = lane, inputs, answer
        self._first = lane.runners[0]
        bindings = [runner.binding(part) for runner, part in zip(lane.runners, lane.parts(inputs), strict=True)]
        self._bindings = [binding for binding in bindings if binding]
        self.inputs: dict[str, DeviceTensor]
        self.outputs: dict[str, DeviceTensor] = {}
        if len(bindings) > 1:
            self.inputs = self._whole(self._bindings[0].inputs)
            self.outputs = self._whole(self._bindings[0].outputs)
        elif self._bindings:
            self.inputs, self.outputs = self._bindings[0].inputs, self._bindings[0].outputs
        else:
            self.inputs = self._first.place(inputs)
            self._first.stream.wait()
        self.write(inputs)

    def run(self) -> None:
        """Compute `outputs` from `inputs`, and wait until that is done."""
        if len(self._bindings) > 1:
            for index, binding in enumerate(self._bindings):
                self._enqueue_part(index, binding)
        elif self._bindings:
            self._bindings[0].enqueue()
        else:
            self.outputs = self._first.session.run(self.inputs)
        if (watch := self._first.watch) and not (self._bindings and self._bindings[0].is_watched):
            watch.queue(self.inputs, self.inputs, self._first.stream)
        for runner in self._lane.runners:
            runner.wait()
        if watch and self._lane.saw_outside():
            self._answer_again()

    def _answer_again(self) -> None:
        given = self._given
        now = {name: np.asarray(GpuArray.of(tensor), given[name].dtype) for name, tensor in self.inputs.items()}
        for name, array in self._answer(given | now).items():
            if array.shape != (target := self.outputs[name]).shape:
                raise InvalidInputsError(
                    f"These values give {name!r} another shape than it has here. Call run instead."
                )
            GpuArray.of(target)[()] = array

    def write(self, inputs: Arrays) -> None:
        """Copy host arrays of the same shapes into `inputs`."""
        for name, tensor in self.inputs.items():
            upload(inputs[name], tensor, self._first.stream)
        self._first.stream.wait()

    def read(self) -> Arrays:
        """Copy `outputs` to the host, in the original model's types."""
        staged = {n: t if t.host is not None else Buffer.holding(t.shape, t.dtype) for n, t in self.outputs.items()}
        for name, tensor in self.outputs.items():
            download(tensor, staged[name], self._first.stream)
        self._first.stream.wait()
        types = self._lane.output_types
        return {name: collect(staged[name], dtype) for name, dtype in types.items() if name in staged}

    def _whole(self, parts: dict[str, DeviceTensor]) -> dict[str, DeviceTensor]:
        """Returns tensors for the whole batch."""
        tensors = {}
        for name, part in parts.items():
            shape = (part.shape[0] * len(self._bindings), *part.shape[1:])
            tensors[name] = Buffer.holding(shape, part.dtype)
        return tensors

    def _enqueue_part(self, index: int, binding: Binding) -> None:
        # Copied, not viewed: a part's offset need not have the alignment that kernels count on.
        stream = self._lane.runners[index].stream
        for name, part in binding.inputs.items():
            stream.copy(part.pointer, self.inputs[name].pointer + index * part.nbytes, part.nbytes)
        binding.enqueue()
        for name, part in binding.outputs.items():
            stream.copy(self.outputs[name].pointer + index * part.nbytes, part.pointer, part.nbytes)


class Relayed(Resident):
    """The resident batch of an engine whose host works out where its tokens lie, so that each run reads its inputs."""

    def __init__(self, lane: CudaLane, inputs: Arrays, answer: Callable[[Arrays], Arrays]) -> None:
        self._lane, self._given, self._answer, self._first = lane, inputs, answer, lane.runners[0]
        self.inputs = {name: Buffer.holding(array.shape, array.dtype) for name, array in inputs.items()}
        self.outputs = {name: Buffer.holding(array.shape, array.dtype) for name, array in answer(inputs).items()}
        self.write(inputs)

    def run(self) -> None:
        self._answer_again()


def _answer_shape(part: tuple[int, ...], parts: int, cut: tuple[int | None, ...] | None) -> tuple[int, ...]:
    """Returns the shape of the joined parts. A batch is split only if it is every tensor's first axis."""
    whole = part if parts == 1 else (part[0] * parts, *part[1:])
    if cut is None:
        return whole
    return tuple(size if most is None else min(size, most) for size, most in zip_longest(whole, cut[: len(whole)]))


def _queue_part(source: GpuArray, index: int, answer: GpuArray, stream: Stream) -> None:
    if source.shape != answer.shape:
        rows = source.shape[0]
        if index * rows >= answer.shape[0]:
            return
        answer = answer[(slice(index * rows, (index + 1) * rows),)]
        source = source[tuple(map(slice, answer.shape))]
    elif index:  # The first part held all that was asked for.
        return
    answer.queue_copy(source, stream)
