"""A lane for a decoder with a fixed cache. One CUDA graph for each number of rows serves all its steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from enginetune.api.errors import OutsideDomainError
from enginetune.api.signature import Signature
from enginetune.backends.caches import LIKELIEST, TABLE, CachedSession
from enginetune.model.prepared import Arrays
from enginetune.runtime.cuda.caches import Caches, Layout
from enginetune.runtime.cuda.lane import CudaLane
from enginetune.runtime.cuda.prelude import Prelude
from enginetune.runtime.cuda.runner import CudaRunner
from enginetune.runtime.guard import Bounds, is_within
from enginetune.runtime.lane import WHOLE, Cuts

# Each takes a capture at load. More rows run without a graph.
_MOST_CAPTURED_ROWS = 128


def layouts_of(session: object, signature: Signature) -> list[Layout]:
    plan = cast(CachedSession, session).cache_plan
    types = {spec.name: np.dtype(spec.dtype) for spec in signature.inputs}
    tokens = signature.dims[plan.tokens].max if isinstance(plan.tokens, str) else plan.tokens
    longest = signature.dims[plan.past].max + tokens
    kind = type(cast(CachedSession, session))
    return [
        Layout(group, kind, np.dtype(plan.dtype), types, None if number else longest)
        for number, group in enumerate(plan.groups)
    ]


class CachedLane(CudaLane):
    """Takes and gives whole caches, as every lane does. `step` leaves them where they are."""

    def __init__(
        self, runner: CudaRunner, signature: Signature, layouts: Sequence[Layout], bounds: Bounds | None
    ) -> None:
        super().__init__([runner], signature, bounds)
        self.layouts, self._plan = layouts, cast(CachedSession, runner.session).cache_plan
        self.has_shortlist, self.pieces = self._plan.has_shortlist, self._plan.pieces
        self.output_types = {**self.output_types, LIKELIEST: np.dtype(np.float32)}
        self._prelude = Prelude(self._plan, signature)
        cached = {slot.name for layout in layouts for slot in layout.group.slots}
        unwatched = {n: ends for n, ends in (bounds or {}).items() if n not in runner.session.input_types}
        self._cache_bounds = {name: ends for name, ends in unwatched.items() if name in cached}
        self._host_bounds = {name: ends for name, ends in unwatched.items() if name in self._prelude.reads}
        self._saw_outside = False
        named = ((axis, spec.name, n) for spec in signature.inputs[::-1] for n, axis in enumerate(spec.shape))
        firsts = {layout.group.slots[0].name for layout in layouts}
        self._axes = {a: (name, n) for a, name, n in named if isinstance(a, str) and name not in cached - firsts}

    def capture_steps(self, batch_size: int) -> None:
        plan, signature, runner = self._plan, self._signature, self.runners[0]
        sizes = {axis: dim.min or 1 if axis == plan.tokens else dim.opt for axis, dim in signature.dims.items()}
        batch, most = signature.batch_dim or "", min(batch_size, _MOST_CAPTURED_ROWS) if signature.batch_dim else 1
        steps = [{batch: rows} for rows in range(most, 0, -1)]
        for own in (*steps, *({batch: 1, str(plan.tokens): count} for count in plan.pieces[::-1])):
            binding = runner.prepare(plan.blank_call(sizes | own, runner.session.input_types))
            for name, tensor in binding.outputs.items() if binding else ():
                self._downloads[name].reserve(tensor.nbytes)

    def prepare(self, inputs: Arrays) -> None:
        """Does nothing, as every step has its graph."""

    def saw_outside(self) -> bool:
        saw, self._saw_outside = self._saw_outside, False
        return super().saw_outside() or saw

    def keep(self, inputs: Arrays) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for layout in self.layouts:
            if self._has_all(layout, inputs) and self.admits(layout, inputs):
                try:
                    kept |= layout.held(inputs).views()
                except ValueError:
                    continue  # The first call says what is wrong.
        on_gpu = self.runners[0].session.input_types.keys() - self._prelude.reads.keys()
        kept |= super().keep({name: array for name, array in inputs.items() if name in on_gpu})
        return kept | {name: array.copy() for name, array in inputs.items() if name not in kept}

    def admits(self, layout: Layout, inputs: Mapping[str, Any]) -> bool:
        """Returns whether a group's values are within the ranges that were checked."""
        names = (slot.name for slot in layout.group.slots if slot.name in self._cache_bounds)
        return all(is_within(np.asarray(inputs[name]), *self._cache_bounds[name]) for name in names)

    def run(self, inputs: Arrays, outputs: Collection[str], on_gpu: Collection[str] = (), cuts: Cuts = WHOLE) -> Arrays:
        self._saw_outside |= not all(self.admits(layout, inputs) for layout in self.layouts)
        caches = [layout.held(inputs) for layout in self.layouts]
        presents = {slot.present for layout in self.layouts for slot in layout.group.slots}
        answer, caches[0] = self.step(inputs, caches, [name for name in outputs if name not in presents], on_gpu)
        for each in caches:
            slots = [slot for slot in each.layout.group.slots if slot.present in outputs]
            for slot, array in zip(slots, each.read(slots), strict=True):
                name = str(slot.present)
                answer[name] = array if name in on_gpu else np.asarray(array, self.output_types[name])
        return answer

    def step(
        self,
        inputs: Arrays,
        caches: Sequence[Caches],
        outputs: Collection[str],
        on_gpu: Collection[str],
        meanwhile: Callable[[], object] | None = None,
    ) -> tuple[dict[str, Any], Caches]:
        """Returns outputs other than caches, and the grown caches. Of each group, `inputs` needs the first.

        A step of a sequence has `meanwhile`, which is called while the GPU computes.
        """
        runner = self.runners[0]
        sizes = {axis: inputs[name].shape[place] for axis, (name, place) in self._axes.items()}
        if not (count := self._plan.new_tokens(sizes)):
            raise OutsideDomainError("No program of the engine takes a call without tokens.")
        try:
            call = inputs | self._prelude.inputs_for(inputs, sizes, caches, runner.stream)
            grown = caches[0].extended(count, runner.stream)
        except BaseException:
            runner.stream.wait()
            raise
        call[TABLE][:, 0] = [row.block.memory.pointer for row in grown.rows]
        for name, ends in self._host_bounds.items():
            self._saw_outside |= not is_within(np.asarray(inputs[name]), *ends)

        def while_computing() -> None:
            if meanwhile:
                self._prelude.anticipate(sizes)
                meanwhile()

        own = {name: call[name] for name in runner.session.input_types}
        empty = {n: np.empty(shape, self.output_types[n]) for n, shape in self._plan.empty.items() if n in outputs}
        computed = [name for name in outputs if name not in empty]
        return self._run(own, computed, on_gpu, WHOLE, while_computing) | empty, grown

    @staticmethod
    def _has_all(layout: Layout, inputs: Arrays) -> bool:
        return all(slot.name in inputs and inputs[slot.name].ndim == len(slot.shape) for slot in layout.group.slots)
