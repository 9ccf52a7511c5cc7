"""Turns a call into the runs that an engine's programs take: split, trimmed or packed, and padded to a variant."""

import functools
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from enginetune.api.domain import Domain
from enginetune.api.errors import OutsideDomainError
from enginetune.api.signature import CallRules, Signature, Size
from enginetune.api.spec import UNREDUCED, DeviceKind
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH, PACK_TOKENS, PIN_DIMENSIONS, TOKEN_BUDGET, takes_any_rows
from enginetune.backends.registry import BASELINE, backend
from enginetune.model.inputs.calls import ones, pad_axis, starts_with_content
from enginetune.model.inputs.ragged import TOKENS, RaggedRows
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.dispatch import Dispatcher, Shapes, cuts_of, shapes_of, size_of
from enginetune.runtime.inputs import InputChecker
from enginetune.runtime.lane import Lane
from enginetune.runtime.packer import Packer, packed_budget
from enginetune.runtime.regroup import RUN_COST, PaddedRun, Regrouper
from enginetune.runtime.rows import take_rows

_MAX_ROUTES = 4096

Route = tuple[Size, Size]
"""The size of a batch, and the larger size that it runs at."""


def has_fixed_rows(candidate: Candidate) -> bool:
    """Returns whether the candidate's build takes full batches only."""
    is_compiled_in = backend(candidate.backend).fixes_batch and not takes_any_rows(candidate.options)
    return is_compiled_in or PIN_DIMENSIONS.is_set_in(candidate.options) or candidate.streams > 1


def state_grows(signature: Signature, rules: CallRules) -> bool:
    """Returns whether a state has another size in every step, as a decoder's cache does."""
    outputs = {spec.name: spec.shape for spec in signature.outputs}
    fed = ((spec.shape, outputs[rules.state[spec.name]]) for spec in signature.inputs if spec.name in rules.state)
    changing = (own for before, after in fed for own, next_ in zip(before, after, strict=False) if own != next_)
    return any(axis in signature.dims and not signature.dims[str(axis)].is_fixed for axis in changing)


class Shaper:
    """Decides the sizes at which one engine runs its calls."""

    def __init__(
        self, candidate: Candidate, signature: Signature, rules: CallRules, domain: Domain, device: DeviceKind
    ) -> None:
        self._signature, self._rules, self._batch_size = signature, rules, candidate.batch_size
        options, is_packed = candidate.options, PACK_TOKENS.is_set_in(candidate.options)
        self.packer = Packer(signature, rules, packed_budget(candidate)) if is_packed else None
        # Without variants, a new number of rows would cost a GPU a capture, which takes longer than spare rows do.
        pads_rows = has_fixed_rows(candidate) or (device is DeviceKind.CUDA and rules.variants is None)
        fixed_rows = self._batch_size if pads_rows and signature.batch_dim else None
        graphs = rules.variants or [] if CUDA_GRAPH.is_set_in(options) or device is DeviceKind.CPU else []
        self.dispatcher = Dispatcher() if is_packed else Dispatcher(fixed_rows, graphs, rules.padding)
        self._routes = functools.lru_cache(_MAX_ROUTES)(functools.partial(_route, self.dispatcher, signature, domain))
        self._regrouper = None
        self._budget = int(TOKEN_BUDGET.value_in(options)) or math.inf
        if ragged := RaggedRows.of(signature, rules):
            limits = (self._budget, RUN_COST[device]) if fixed_rows is None else ()
            run = self.packer or PaddedRun(self._batch_size, *limits)
            self._regrouper = Regrouper(ragged, domain.sizes[ragged.ragged.axis], self._batch_size, run.count)
        # The baseline stands for what a user has without tuning, so it runs a batch as it comes.
        is_baseline = candidate.backend == BASELINE and candidate.precision in UNREDUCED
        self.drops_padding = bool(ragged and (options or not is_baseline))

    def split(self, call: Arrays, rows: int | None) -> tuple[Sequence[Arrays], Array | None]:
        """Returns the batches of a call, and the place in it of each of their rows, unless those are in order."""
        if rows is None or (rows <= self._batch_size and not self.drops_padding):
            return [call], None
        if regrouper := self._regrouper:
            ragged = regrouper.rows
            if self.packer:
                return regrouper.split({name: np.asarray(array) for name, array in call.items()})
            is_on_host = all(type(array) is np.ndarray for array in call.values())
            if is_on_host and (rows * ragged.width(call) > self._budget or not ragged.is_full(call)):
                return regrouper.split(call)
        return self._sliced(call, rows), None

    def run(
        self, lane: Lane, batch: Arrays, names: Collection[str], on_gpu: Collection[str], variant: Size | None = None
    ) -> Arrays:
        """Runs a batch on the smallest variant that holds it, or on the one that is given."""
        route = (size_of(self._signature, shapes_of(batch)), variant) if variant else self.route(batch)
        if self.packer:
            return self.packer.run(lane, batch, names, on_gpu, variant)
        if not route:
            return lane.run(batch, names, on_gpu)
        outputs = [spec for spec in self._signature.outputs if spec.name in names]
        return lane.run(self._padded(batch, *route), names, on_gpu, cuts_of(outputs, *route))

    def route(self, batch: Arrays) -> Route | None:
        """Returns how a batch is padded, if it is. Raises OutsideDomainError if no program takes its size."""
        route = self._routes(shapes := shapes_of(batch), may_pad=True)
        if route and route[0].dims != route[1].dims and not starts_with_content(batch, self._rules.empty_values):
            return self._routes(shapes, may_pad=False)
        return route

    def as_run(self, call: Arrays, rows: int | None) -> list[Arrays]:
        """Returns a call as it would run with its padding left on: split at the batch size, and padded to variants."""
        batches = [call] if rows is None else self._sliced(call, rows)
        with suppress(OutsideDomainError):
            batches = [self._padded(each, *route) if (route := self.route(each)) else each for each in batches]
        return batches

    def rows_in(self, variant: Size, size: Size) -> int:
        """Returns how many examples of this size fill a variant, which is 0 if it holds none."""
        if not Dispatcher(paddable=self._rules.padding).holds(variant, size):
            return 0
        if self.packer and self._rules.ragged:
            return min(variant.rows, variant.dims[TOKENS] // size.dims[self._rules.ragged.axis])
        return variant.rows if self._signature.batch_dim else 1

    def prepare(self, lanes: Sequence[Lane], checker: InputChecker) -> None:
        """Makes each lane ready for every variant."""
        if self.packer:
            self.packer.prepare(lanes, checker.settings)
            return
        for variant in self._rules.variants or []:
            arrays, _ = checker.check(ones(self._signature, variant, self._rules.index_limits))
            for lane in lanes:
                with suppress(OutsideDomainError):
                    lane.prepare(arrays)

    def prepare_for(self, lane: Lane, batch: Arrays) -> None:
        """Makes a lane ready for the size at which it would run a batch. A packed engine has all its variants."""
        route = self.route(batch)
        # A graph for one length of a cache would speed up only the step that is timed.
        if not (self.packer or state_grows(self._signature, self._rules)):
            lane.prepare(self._padded(batch, *route) if route else batch)

    def _sliced(self, call: Arrays, rows: int) -> list[Arrays]:
        if rows <= self._batch_size:
            return [call]
        starts = range(0, rows, self._batch_size)
        return [take_rows(call, self._signature.inputs, slice(start, start + self._batch_size)) for start in starts]

    def _padded(self, batch: Arrays, own: Size, target: Size) -> Arrays:
        for axis, size in target.dims.items():
            if size != own.dims[axis]:
                batch = pad_axis(batch, self._signature.inputs, axis, size, self._rules.padding[axis])
        if target.rows == own.rows:
            return batch
        # Real rows are repeated: zeros could be invalid, or could change a quantizer's range.
        return take_rows(batch, self._signature.inputs, np.arange(target.rows) % own.rows)


def _route(
    dispatcher: Dispatcher, signature: Signature, domain: Domain, shapes: Shapes, *, may_pad: bool
) -> Route | None:
    own = size_of(signature, shapes)
    rows = {shape[s.batch_axis] for s, shape in zip(signature.inputs, shapes, strict=True) if s.batch_axis is not None}
    if len(rows) > 1 or not all(domain.sizes[axis].is_tuned(size) for axis, size in own.dims.items()):
        raise OutsideDomainError(f"No program of the engine was checked for {own}.")
    target = (dispatcher if may_pad else replace(dispatcher, paddable=())).dispatch(own)
    return None if target == own else (own, target)
