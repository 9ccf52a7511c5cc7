"""One session on one CUDA stream, with its buffers and its CUDA graph for each shape."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from enginetune.backends.base import DeviceSession, Overlapping, Preparing, Refitting
from enginetune.device.cuda import Buffer, Stream
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Arrays
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.capture import capture
from enginetune.runtime.cuda.exchange import as_it_lies, send
from enginetune.runtime.cuda.packing import Form, Layout
from enginetune.runtime.cuda.watch import Watch
from enginetune.runtime.dispatch import Shapes, shapes_of

# Further shapes still run, without a graph: each one holds memory for as long as the engine lives.
_MAX_BOUND_SHAPES = 384

# A runtime keeps helper buffers for each thread, and frees them when they grow, under any graph that points at them.
# So all captures happen on this one thread, and a shape larger than those before it ends the earlier graphs.
_binder = ThreadPoolExecutor(1, thread_name_prefix="enginetune-bind")


@dataclass(frozen=True)
class Binding:
    """A run on fixed addresses."""

    inputs: dict[str, DeviceTensor]
    outputs: dict[str, DeviceTensor]
    enqueue: Callable[[], None]
    bound: object = None
    """The session's own call. It holds what a CUDA graph of it points at."""
    past: Layout = field(default_factory=lambda: Layout({}))
    """The layout of the inputs that are a state."""
    present: Layout = field(default_factory=lambda: Layout({}))
    """The layout of the outputs that feed those inputs."""
    is_watched: bool = False
    """Whether its CUDA graph also looks for values outside their range."""


class CudaRunner:
    """Runs one session on one stream, and keeps its buffers and CUDA graphs."""

    def __init__(
        self,
        load: Callable[[int], DeviceSession],
        *,
        capture: bool,
        fixed_shapes: bool,
        prefetch: bool = False,
        overlap: bool = False,
        prepared_only: bool = False,
        keeps_graphs: bool = False,
        state: Mapping[str, str] | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Loads the session. `fixed_shapes` says that the shapes of the inputs decide those of the outputs.

        With `prepared_only`, a call of shapes that were not prepared runs as it is, and nothing is captured for it.
        `keeps_graphs` says that the session frees nothing that a graph points at.
        `state` names the output that feeds each input of a state.
        """
        self._state = {"in": list(state or ()), "out": list((state or {}).values())}
        self._prepared: set[Shapes] | None = set() if prepared_only else None
        self.stream = stream or Stream()
        self.session = _binder.submit(load, self.stream.handle).result()
        self._capture = capture
        self._prefetch = prefetch
        self._overlap = self.session.waiting_kernels if overlap and isinstance(self.session, Overlapping) else ()
        self._fixed_shapes, self._keeps_graphs = fixed_shapes, keeps_graphs
        self._buffers: dict[tuple[str, str | None], Buffer] = {}
        self._bindings: dict[Shapes, Binding] = {}
        self._largest: list[tuple[int, ...]] = []
        self._outputs: dict[str, DeviceTensor] = {}
        self._present: Layout | None = None
        self.watch: Watch | None = None

    def __del__(self) -> None:
        # What points into a session's memory goes before the session.
        self._bindings, self._outputs = {}, {}
        self.__dict__.pop("session", None)

    def prepare(self, inputs: Arrays) -> Binding | None:
        if isinstance(self.session, Preparing):
            self.session.prepare(self.place(inputs))
            self.stream.wait()
        binding = self.binding(inputs) if len(self._bindings) < _MAX_BOUND_SHAPES else None
        if binding and self._prepared is not None:
            self._prepared.add(shapes_of(inputs))
        return binding

    def submit(self, inputs: Arrays) -> dict[str, DeviceTensor]:
        """Queue the copies of the inputs and the run, without waiting where the back end allows.

        The outputs are in the session's types, and last until the next run.
        """
        if binding := self._binding_for_call(inputs):
            self._fill(binding, inputs)
            binding.enqueue()
        self._present = binding.present if binding else None
        tensors = binding.inputs if binding else self.place(inputs, in_place=True)
        self._outputs = binding.outputs if binding else self.session.run(tensors)
        if self.watch and not (binding and binding.is_watched):
            self.watch.queue(inputs, tensors, self.stream)
        return self._outputs

    def wait(self) -> None:
        if self.watch:
            self.watch.wait()
        self.stream.wait()

    def copy_state(self, wanted: Collection[str]) -> dict[str, GpuArray]:
        """Queue one copy of the last run's outputs that lie together, if all of those are wanted."""
        layout = self._present
        if not (layout and layout.offsets and layout.offsets.keys() <= set(wanted)):
            return {}
        start, arrays = layout.empty()
        self.stream.copy(start, self._outputs[next(iter(arrays))].pointer, layout.nbytes)
        return arrays

    def keep(self, inputs: Arrays) -> dict[str, GpuArray]:
        """Copies some inputs to the GPU, where they lie as a step would have left them."""
        types = self.session.input_types
        forms = {name: (array.shape, types.get(name, array.dtype)) for name, array in inputs.items()}
        _, kept = self._layout("in", forms).empty()
        kept |= {name: GpuArray.empty(*form) for name, form in forms.items() if name not in kept}
        for name, array in inputs.items():
            kept[name][()] = array
        return kept

    def result(self, types: Mapping[str, np.dtype[Any]]) -> Arrays:
        """Wait for the last run, and copy these outputs to the host."""
        self.stream.wait()
        return {name: np.asarray(GpuArray.of(self._outputs[name]), dtype) for name, dtype in types.items()}

    def binding(self, inputs: Arrays) -> Binding | None:
        """The binding for these shapes, if they can have one. The first call with new shapes makes it."""
        shapes = shapes_of(inputs)
        if shapes in self._bindings or not self._fixed_shapes:
            return self._bindings.get(shapes)
        self._drop_graphs_if_larger(shapes)
        binding = _binder.submit(self._bind, inputs).result()
        if len(self._bindings) < _MAX_BOUND_SHAPES:
            self._bindings[shapes] = binding
        return binding

    def place(self, inputs: Arrays, *, in_place: bool = False) -> dict[str, DeviceTensor]:
        """Queue the copies of the inputs to the GPU. With `in_place`, an earlier output is read where it is."""
        types = self.session.input_types
        lying = {name: t for name, dtype in types.items() if in_place and (t := as_it_lies(inputs[name], dtype))}
        tensors = self._tensors("in", {n: (inputs[n].shape, dtype) for n, dtype in types.items() if n not in lying})
        for name, tensor in tensors.items():
            send(inputs[name], tensor, self.stream)
        return tensors | lying

    def refit(self, weights: Mapping[str, DeviceTensor], *, moved: bool) -> None:
        """Gives the session new weights. `moved` says that some are at addresses which it has not seen."""
        assert isinstance(self.session, Refitting)
        self.session.refit(weights)
        self.stream.wait()
        if not self._keeps_graphs and (moved or not getattr(self.session, "reads_weights_in_place", False)):
            self._bindings.clear()

    def _fill(self, binding: Binding, inputs: Arrays) -> None:
        copied: Collection[str] = ()
        if start := binding.past.start_of(inputs):
            copied = binding.past.offsets
            self.stream.copy(binding.inputs[next(iter(copied))].pointer, start, binding.past.nbytes)
        for name, tensor in binding.inputs.items():
            if name not in copied:
                send(inputs[name], tensor, self.stream)

    def _binding_for_call(self, inputs: Arrays) -> Binding | None:
        if binding := self._bindings.get(shapes := shapes_of(inputs)):
            return binding
        if self._prepared is not None:  # A refit ends the graphs, and each is then made again when it is needed.
            return self.binding(inputs) if shapes in self._prepared else None
        if self._fixed_shapes:
            self._drop_graphs_if_larger(shapes)
        return self.binding(inputs) if len(self._bindings) < _MAX_BOUND_SHAPES else None

    def _drop_graphs_if_larger(self, shapes: Shapes) -> None:
        sizes = tuple(size for shape in shapes for size in shape)
        if not self._keeps_graphs and not any(all(map(operator.le, sizes, seen)) for seen in self._largest):
            self._largest.append(sizes)
            self._bindings.clear()

    def _bind(self, inputs: Arrays) -> Binding:
        tensors = self.place(inputs)
        outputs = self._tensors("out", _forms(self.session.run(tensors)))
        enqueue = bound = self.session.bind(tensors, outputs)
        watch = self.watch if self._capture and self.watch and self.watch.fits_graph(inputs, tensors) else None
        if self._capture:
            for _ in range(2):  # A runtime allocates during its first runs, and may not while being captured.
                enqueue()
            self.stream.wait()
            add_to = functools.partial(watch.add_to, tensors) if watch else None
            enqueue = capture(self.stream, enqueue, prefetch=self._prefetch, overlap=self._overlap, add_to=add_to)
            enqueue()  # A graph's first launch uploads it.
        self.stream.wait()
        past, present = self._layout("in", _forms(tensors)), self._layout("out", _forms(outputs))
        return Binding(tensors, outputs, enqueue, bound, past, present, is_watched=bool(watch))

    def _layout(self, side: str, forms: Mapping[str, Form]) -> Layout:
        return Layout({name: forms[name] for name in self._state[side] if name in forms})

    def _tensors(self, side: str, forms: Mapping[str, Form]) -> dict[str, DeviceTensor]:
        """Returns tensors in this runner's buffers. The tensors of a state share one, and each other has its own."""
        layout = self._layout(side, forms)
        return {
            name: self._buffer(side, None, layout.nbytes).tensor(shape, dtype, layout.offsets[name])
            if name in layout.offsets
            else self._buffer(side, name, math.prod(shape) * dtype.itemsize).tensor(shape, dtype)
            for name, (shape, dtype) in forms.items()
        }

    def _buffer(self, side: str, name: str | None, size: int) -> Buffer:
        """Returns the buffer that all shapes of a tensor share. Bindings made before it grew keep the old one alive."""
        buffer = self._buffers.get((side, name))
        if buffer is None or buffer.size < size:
            buffer = self._buffers[side, name] = Buffer(max(size, 2 * buffer.size if buffer else 0))
        return buffer


def _forms(tensors: Mapping[str, DeviceTensor]) -> dict[str, Form]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
