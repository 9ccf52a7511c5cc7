"""Computes examples whose values are unlike the samples': integers of every magnitude, spikes, and ties."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from enginetune.api.domain import ValueRange
from enginetune.api.signature import TensorSpec
from enginetune.model.inputs.flow import Flow
from enginetune.model.inputs.meaning import Kind
from enginetune.model.prepared import Array, Arrays, Example, Purpose, Rung
from enginetune.model.reference.call_setup import CallSetup
from enginetune.model.reference.examples import cost_at, is_slow
from enginetune.model.reference.session import Reference, RunError

# Floats reach this many times as far from the middle of their range as the examples do.
_REACHES, _FEW_REACHES = (1.05, 1.25, 1.6, 2.5, 4, 16, 100, 1000), (1.25, 16, 1000)
# Up to this reach a whole row is stretched too. Beyond it, a single value stands out.
_MOST_STRETCH = 16
# The ends of what bf16, fp16, int16, fp32, int32, fp64 and int64 hold exactly, and some between.
_MAGNITUDES = (2**5, 2**8, 2**11, 2**15 - 1, 65504, 2**20, 2**24, 2**31 - 1, 2**40, 2**53, 2**63 - 1024)
_FEW_MAGNITUDES = (2**8, 2**24, 2**63 - 1024)
_COST, _BYTES, _MOST_EXAMPLES = 6 * 2**30, 64 * 2**20, 1024
# About how many different values of each sign an example of ties has.
_LEVELS = (1, 4, 1, 2, 2, 3, 8, 16)
_FEWEST_ROWS, _DEVIATIONS, _ROOM_FOR_ROUNDING = 8, 3.5, 1.01
_RANKING = ("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK", "Unique")
_WEIGHTED = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")


def value_ranges(examples: Sequence[Example], specs: Iterable[TensorSpec]) -> dict[str, ValueRange]:
    """Returns the range of each input's finite values, and for floats how widely those of one row spread."""
    found: dict[str, ValueRange] = {}
    for name, array in (pair for example in examples for pair in example.inputs.items()):
        finite = np.isfinite(array)
        if (values := array if finite.all() else array[finite]).size:
            low, high = float(values.min()), float(values.max())
            before = found.get(name, ValueRange(min=low, max=high))
            only_finite = before.only_finite and values.size == array.size
            assert before.min is not None and before.max is not None  # noqa: PT018
            found[name] = ValueRange(min=min(low, before.min), max=max(high, before.max), only_finite=only_finite)
    for spec in specs:
        if np.dtype(spec.dtype).kind == "f" and spec.name in found and found[spec.name].only_finite:
            found[spec.name] = _with_spread(found[spec.name], [each.inputs[spec.name] for each in examples])
    return found


def _with_spread(values: ValueRange, arrays: Sequence[Array]) -> ValueRange:
    """Adds the spread that an ordinary row stays within, even one that is not among these."""
    rows = [array for array in arrays if array.size]
    if len(rows) < _FEWEST_ROWS:
        return values
    means = np.array([row.mean(dtype=np.float64) for row in rows])
    variances = np.array([row.var(dtype=np.float64) for row in rows])
    # Around zero the guard saves a subtraction.
    centre = float(means.mean()) if abs(means.mean()) > math.sqrt(variances.mean()) / 4 else 0.0
    spreads = np.sqrt(variances + (means - centre) ** 2)
    most = max(spreads.max() * _ROOM_FOR_ROUNDING, spreads.mean() + _DEVIATIONS * spreads.std())
    return values.replace(spread=float(most), centre=centre) if math.isfinite(most) else values


@dataclass(frozen=True)
class Extremes:
    """Makes ladders of examples, on each rung of which some inputs reach further beyond their range."""

    reference: Reference
    setup: CallSetup
    flow: Flow
    seen: Mapping[str, ValueRange]

    def ladders(self, left_out: Collection[str]) -> tuple[list[Rung], list[Example]]:
        """Returns the rungs that the original takes, and the example of each. A rung may come twice."""
        feed, small = self.setup.feed, self.setup.small
        call = feed.call(Purpose.HOLDOUT, 0, small)
        names = [name for name in self.seen if name not in left_out and call[name].size]
        floats = [n for n in names if call[n].dtype.kind == "f" and feed.meanings[n].kind is Kind.NUMBERS]
        integers = [name for name in names if call[name].dtype.kind in "iu" and self._is_open(name, call)]
        size = sum(array.nbytes for array in (*call.values(), *(self._outputs(call) or {}).values()))
        room = min(
            _COST / max(cost_at(self.reference, feed, small, self.setup.first), 1), _BYTES / size, _MOST_EXAMPLES
        )
        # One input at a time is best, since a huge value of one would hide what another does to the outputs.
        groups, each = [[name] for name in (*floats, *integers)], 4 * len(_REACHES)
        if len(groups) * each > room:
            groups = [group for group in (floats, integers) if group]
        is_brief = len(groups) * each > room
        sides = [(1, -1)] if is_slow(self.reference, feed, small, self.setup.first) else [(1,), (-1,)]
        rungs, examples = [], []
        for ladder, (group, signs) in enumerate((group, signs) for group in groups for signs in sides):
            for rung, inputs in self._ladder(ladder, group, signs, is_brief=is_brief):
                if outputs := self._outputs(inputs):
                    rungs.append(rung)
                    examples.append(Example(inputs, outputs))
        return rungs, examples

    def _is_open(self, name: str, call: Arrays) -> bool:
        """True for integers of which the model takes any, such as ids that it hashes, and that decide no cost."""
        flow, kinds = self.flow, (Kind.NUMBERS, Kind.INDICES, Kind.UNKNOWN)
        if self.setup.feed.meanings[name].kind not in kinds or flow.shaping_node([name]):
            return False
        reached = flow.reach([name])
        is_count = any(node.op_type == "Loop" and reached.intersection(node.input[:2]) for node in flow.nodes)
        # An operator outside the standard may use a number as an address without checking it.
        if is_count or any(node.domain == "com.microsoft" for node, _ in flow.uses[name]):
            return False
        large = np.full_like(call[name], min(2**30, np.iinfo(call[name].dtype).max))
        return self._outputs(call | {name: large}) is not None

    def _ladder(
        self, ladder: int, names: Sequence[str], signs: Sequence[int], *, is_brief: bool
    ) -> Iterator[tuple[Rung, Arrays]]:
        feed = self.setup.feed
        types = {spec.name: np.dtype(spec.dtype) for spec in feed.inputs}
        is_float = types[names[0]].kind == "f"
        steps = (_FEW_REACHES, _REACHES)[not is_brief] if is_float else (_FEW_MAGNITUDES, _MAGNITUDES)[not is_brief]
        rng, before = np.random.default_rng([feed.seed, ladder]), None
        for number, step in enumerate(steps):
            ends = {s: {name: self._end(name, types[name], s, step) for name in names} for s in signs}
            if ends == before or all(end == self._seen(n, s) for s in signs for n, end in ends[s].items()):
                continue
            before = ends
            rung = Rung(ladder=ladder, low=ends.get(-1, {}), high=ends.get(1, {}), is_top=step == steps[-1])
            for is_whole in (True,) if is_brief else (False, True):
                call = feed.call(Purpose.HOLDOUT, 2 * number + is_whole, self.setup.small)
                for name in names:
                    call[name] = array = call[name].copy()
                    if is_whole and not is_float:
                        targets = rng.choice([ends[sign][name] for sign in signs], array.shape)
                        array[...] = _integers_near(targets, rng)
                    elif is_whole and step <= _MOST_STRETCH:
                        array[...] = self._stretched(name, array, step, signs)
                    for sign in signs:
                        end = ends[sign][name]
                        array.flat[rng.integers(array.size)] = end if is_float else int(end)
                yield rung, call

    def _seen(self, name: str, sign: int) -> float:
        return (self.seen[name].max if sign > 0 else self.seen[name].min) or 0.0

    def _end(self, name: str, dtype: np.dtype[np.generic], sign: int, step: float) -> float:
        low, high = self._seen(name, -1), self._seen(name, 1)
        if dtype.kind == "f":
            middle, most = (low + high) / 2, float(np.finfo(dtype.name).max)
            end = middle + sign * step * ((high - low) / 2 or abs(middle) or 1)
            return float(np.array(min(max(end, -most), most), dtype))
        limits = np.iinfo(dtype.name)
        return max(high, min(step, limits.max)) if sign > 0 else min(low, max(-step, limits.min + (limits.min < 0)))

    def _stretched(self, name: str, array: Array, reach: float, signs: Sequence[int]) -> Array:
        middle = (self._seen(name, -1) + self._seen(name, 1)) / 2
        offsets, most = array.astype(np.float64) - middle, np.finfo(array.dtype).max
        moves = np.isfinite(array) & np.isin(np.sign(offsets), signs)
        return np.where(moves, np.clip(middle + reach * offsets, -most, most), array)

    def _outputs(self, call: Arrays) -> Arrays | None:
        try:
            outputs = self.reference.run(call)
        except RunError:
            return None
        return None if any(np.isnan(output).any() for output in outputs.values()) else outputs

    def ties(self) -> list[Example]:
        """Returns calls in which many values are equal, with only the outputs that depend on how those are ranked.

        A ranking behind a layer of weights is left out. Whether its scores tie is an accident of rounding.
        """
        feed, flow = self.setup.feed, self.flow
        inputs = [name for name, meaning in feed.meanings.items() if meaning.kind is Kind.NUMBERS]
        summed = flow.reach(name for node in flow.nodes if node.op_type in _WEIGHTED for name in node.output)
        direct = flow.reach(inputs) - summed
        ranks = [node for node in flow.nodes if node.op_type in _RANKING and direct.intersection(node.input)]
        ranked, examples = flow.reach(name for node in ranks for name in node.output), []
        is_costly = len(_LEVELS) * cost_at(self.reference, feed, self.setup.small, self.setup.first) > _COST
        for number, levels in enumerate(_LEVELS[: 2 if is_costly else None] if ranks else ()):
            call = feed.call(Purpose.SEARCH, number, self.setup.small)
            call |= {name: _coarse(call[name], levels) for name in inputs if name not in feed.values}
            if outputs := self._outputs(call):
                examples.append(Example(call, {name: array for name, array in outputs.items() if name in ranked}))
        return examples


def _integers_near(ends: Array, rng: np.random.Generator) -> Array:
    """Returns integers from half of each end up to it, with all their bits drawn."""
    sizes = np.abs(ends).astype(np.int64)
    return np.asarray(np.sign(ends).astype(np.int64) * rng.integers(-(-sizes // 2), sizes, endpoint=True))


def _coarse(array: Array, levels: int) -> Array:
    """Returns the array with few different values. Floats become multiples of a power of two, whose sums are exact."""
    if not (finite := array[np.isfinite(array)]).size:
        return array
    if array.dtype.kind != "f":
        return np.asarray(finite[: levels + 1][array.astype(np.int64) % min(levels + 1, finite.size)])
    step = 2.0 ** math.floor(math.log2(float(np.abs(finite).max()) / levels or 1))
    return np.asarray(np.round(array / step) * step + 0.0, array.dtype)
