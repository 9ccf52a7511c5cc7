"""A sequence of an engine with a fixed cache. Its steps neither copy the caches nor look at each of them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from enginetune.api.domain import Domain
from enginetune.api.errors import OutsideDomainError
from enginetune.api.signature import CallRules, Signature
from enginetune.backends.caches import LIKELIEST, SHORTLIST
from enginetune.model.decoding.choice import Scores, Shortlist
from enginetune.model.decoding.tensors import LOGITS
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.cuda.array import GpuArray
from enginetune.runtime.cuda.cached_lane import CachedLane
from enginetune.runtime.cuda.caches import Caches, CacheView
from enginetune.runtime.cuda.exchange import Exchange
from enginetune.runtime.inputs import InputChecker, as_names, as_type
from enginetune.runtime.lane import Lane, LanePool
from enginetune.runtime.sequence import Steps, fed_state


class Stepper:
    """Runs the usual step of one engine: within its domain and its batch, and with no cache among the outputs."""

    def __init__(
        self, lane: Lane, signature: Signature, rules: CallRules, domain: Domain, assumed: Collection[str], rows: int
    ) -> None:
        assert isinstance(lane, CachedLane)
        self.layouts, self.has_shortlist, self.pieces = lane.layouts, lane.has_shortlist, lane.pieces
        self._domain, self._assumed, self._most_rows = domain, assumed, rows
        slots = [slot for layout in self.layouts for slot in layout.group.slots]
        self.cached = frozenset(slot.name for slot in slots)
        self.feeds = {name: source for name, source in rules.state.items() if name not in self.cached}
        """The rest of the state."""
        self.outputs = {spec.name for spec in signature.outputs} - {slot.present for slot in slots}
        # The first cache of each group stands for its shapes.
        self._firsts = {layout.group.slots[0].name for layout in self.layouts}
        inputs = [spec for spec in signature.inputs if spec.name in self._firsts or spec.name not in self.cached]
        self.signature = signature.replace(inputs=inputs)
        self.checker = InputChecker(self.signature, rules.index_limits, domain)
        named = ((axis, spec.name, n) for spec in inputs for n, axis in enumerate(spec.shape))
        self._axes = {axis: (name, n) for axis, name, n in named if axis in domain.sizes}

    def sequence(self, general: Steps, pool: Callable[[], LanePool], exchange: Exchange) -> Steps:
        return CachedSteps(general, self, pool, exchange)

    def views_in(self, state: object) -> Arrays:
        """Returns the caches of a state that this engine holds already, which therefore need no copy."""
        held = (Caches.shown_by(layout, state) for layout in self.layouts if isinstance(state, Mapping))
        return {name: view for each in filter(None, held) for name, view in each.views().items()}

    def step(
        self,
        pool: LanePool,
        call: dict[str, Any],
        held: list[Caches | None],
        outputs: Sequence[str],
        on_gpu: Collection[str],
        meanwhile: Callable[[], object],
    ) -> dict[str, Any]:
        """Puts the caches after the step into `held`. `call` has the tensors of each group that is not held yet."""
        own = {name: array for name, array in call.items() if name in self._firsts or name not in self.cached}
        for caches in filter(None, held):
            own[caches.layout.group.slots[0].name] = CacheView(caches, caches.layout.group.slots[0])
        arrays, rows = self.checker.check(own, [name for name in own if type(own[name]) in (CacheView, GpuArray)])
        if (
            (self.signature.batch_dim and not 0 < (rows or 0) <= self._most_rows)
            or not all(
                self._domain.sizes[str(a)].is_tuned(arrays[name].shape[n]) for a, (name, n) in self._axes.items()
            )
            or not all(np.array_equal(arrays[name], self.checker.settings[name]) for name in self._assumed)
        ):
            raise OutsideDomainError
        lane = cast(CachedLane, pool.take())
        try:
            groups = [each or self._hold(lane, number, call) for number, each in enumerate(held)]
            answer, groups[0] = lane.step(arrays, groups, outputs, on_gpu, meanwhile)
        finally:
            is_outside = lane.saw_outside()
            pool.give_back(lane)
        if is_outside:
            raise OutsideDomainError
        held[:] = groups
        return answer

    def _hold(self, lane: CachedLane, number: int, call: dict[str, Any]) -> Caches:
        layout = self.layouts[number]
        arrays = {slot.name: call[slot.name] for slot in layout.group.slots}
        on_host = {name: array for name, array in arrays.items() if type(array) is not GpuArray}
        arrays |= {name: as_type(name, array, layout.types[name]) for name, array in on_host.items()}
        if not lane.admits(layout, arrays):
            raise OutsideDomainError
        return layout.held(arrays)


class CachedSteps(Steps):
    """Leaves any other call to the engine's general way, which has the original model and the words for each fault."""

    def __init__(self, general: Steps, stepper: Stepper, pool: Callable[[], LanePool], exchange: Exchange) -> None:
        self._general, self._stepper, self._pool, self._exchange = general, stepper, pool, exchange
        self._held: list[Caches | None] = [None] * len(stepper.layouts)
        self._rest: Arrays = {}
        self._shown: Arrays | None = {}
        """The whole state, from when the caller has seen or set it until the next step."""

    @property
    def state(self) -> Arrays:
        if self._shown is None:
            self._shown = self._rest | {n: v for each in filter(None, self._held) for n, v in each.views().items()}
        return self._shown

    @state.setter
    def state(self, state: Arrays) -> None:
        self._shown, self._held, self._rest = state, [None] * len(self._held), {}

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = self._general.others if outputs is None else as_names(outputs)
        answer = self._quickly(inputs, names) if self._stepper.outputs.issuperset(names) else None
        if answer is not None:
            return answer
        self._general.state = self.state
        try:
            return self._general.run(inputs, outputs)
        finally:
            self.state, self._general.state = self._general.state, {}

    def scores(self, inputs: Mapping[str, Any], meanwhile: Callable[[], object]) -> Sequence[Scores]:
        on_gpu = [LOGITS, SHORTLIST] * self._stepper.has_shortlist
        answer = self._quickly(inputs, [LIKELIEST, *on_gpu] if on_gpu else [LOGITS], on_gpu, meanwhile)
        if answer is None:
            return super().scores(inputs, meanwhile)
        if not on_gpu:
            return list(answer[LOGITS])
        step = _SiftedStep(answer[SHORTLIST], answer[LOGITS])
        rows = enumerate(answer[LIKELIEST].tolist())
        return [Shortlist(int(token), top, floor, step, row) for row, (token, top, floor) in rows]

    def _quickly(
        self,
        inputs: Mapping[str, Any],
        names: Sequence[str],
        on_gpu: Sequence[str] = (),
        meanwhile: Callable[[], object] = bool,
    ) -> dict[str, Any] | None:
        """Returns None for a call that is not the usual step, and then leaves the state as it was."""
        stepper, held, rest = self._stepper, list(self._held), self._rest
        try:
            theirs = list(inputs.values())
            if has_tensors := self._exchange.has_tensors(inputs):
                inputs, on_gpu = self._exchange.take(inputs)[0], names
            if self._shown is not None:
                state = self._general.completed(self._shown, inputs)
                held = [Caches.shown_by(layout, state) for layout in stepper.layouts]
                shown = {slot.name for each in filter(None, held) for slot in each.layout.group.slots}
                rest = {name: array for name, array in state.items() if name not in shown}
            call, before = {**rest, **inputs}, list(held)
            given = [] if stepper.cached.isdisjoint(inputs) else self._set_aside(call, held, inputs)
            sources = list(stepper.feeds.values())
            staying = [*on_gpu, *(set(sources) - set(names))]
            answer = stepper.step(self._pool(), call, held, [*names, *sources], staying, meanwhile)
        except Exception:
            return None
        # Caches that the caller has passed for this call alone do not become its state.
        self._held = [before[n] if n in given and not self._is_fed(n) else each for n, each in enumerate(held)]
        now = {slot.name for each in filter(None, self._held) for slot in each.layout.group.slots} if rest else ()
        self._rest, self._shown = {name: array for name, array in rest.items() if name not in now}, None
        wanted = {n: self._exchange.give(n, answer[n], on_gpu=True) if has_tensors else answer[n] for n in names}
        self._rest |= fed_state(stepper.feeds, call, answer, [*theirs, *wanted.values()])
        return wanted

    def _set_aside(self, call: dict[str, Any], held: list[Caches | None], inputs: Mapping[str, Any]) -> list[int]:
        """Moves each group of which the caller passes a tensor from `held` into the call, and returns their numbers."""
        given = [n for n, each in enumerate(self._stepper.layouts) if any(s.name in inputs for s in each.group.slots)]
        for number in given:
            if caches := held[number]:
                call |= caches.views() | dict(inputs)
            held[number] = None
        return given

    def _is_fed(self, number: int) -> bool:
        return self._stepper.layouts[number].group.slots[0].name in self._general.feeds


class _SiftedStep:
    """The scores of one step, which stay on the GPU until a row needs more than its likeliest token."""

    def __init__(self, groups: GpuArray, logits: GpuArray) -> None:
        self._groups, self._logits = groups, logits

    @functools.cached_property
    def groups(self) -> Array:
        return np.asarray(self._groups)

    def scores_of(self, row: int) -> Array:
        return np.asarray(self._logits[(slice(row, row + 1),)], np.float32).ravel()
