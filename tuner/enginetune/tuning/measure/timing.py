"""Times whole calls by the wall clock, in short blocks. Nothing is timed in any other way.

Times are compared as ratios, so their confidence intervals are computed on logarithms.
"""

import gc
import math
import os
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from enginetune.api.base import Record
from enginetune.api.figures import Latency, Speedup
from enginetune.api.spec import Goal
from enginetune.tuning.measure.contention import has_runnable_threads

K = TypeVar("K")
TimedCall = Callable[[], object]

BLOCK_SECONDS = 0.02
MIN_BLOCKS = 5
MIN_ROUNDS = 7
_FEWEST_ROUNDS = 4
# Repeating stops when the 95% interval is within this share of the estimate.
TRIAL_SPREAD = 0.015
RACE_SPREAD = 0.005
# An interval this wide can hide a gain that is worth having.
VAGUE_SPREAD = 0.02
# One this wide can hide even a twofold gain, so a race that is out of time goes on while it has spare seconds.
_BLIND_SPREAD = 0.2
# A trial this many times slower than the best is not worth measuring well.
CLEAR_LOSER = 1.25
# ONNX Runtime's threads spin for about this long after a call, on the cores that the next contender needs.
SPIN_SECONDS = 0.05
_LOOK_SECONDS = 0.012  # Longer than a tick of the clock that counts other threads' time.
_MANY_CALLS = 100
_CALLS_FOR_A_MEDIAN = 7
# A call that takes longer hardly notices which came before it.
_QUICK_SECONDS = 0.05
_Z = 1.959964


@dataclass(frozen=True)
class Workload:
    """The calls to time."""

    calls: Callable[[], AbstractContextManager[Sequence[TimedCall]]]
    """Opens one call for each thread."""
    rows: int
    """The number of samples in a call."""
    share: float = 1
    """This workload's share of all calls in a mix."""
    others: Sequence["Workload"] = ()
    """The other sizes of a mix. They are timed in turns with this one."""
    decides_p99: bool = False
    """True if a limit on latency is for the whole mix."""
    follows: TimedCall | None = None
    """A call of the size that mostly comes before this one, if that is another. Some runtimes plan each change anew."""


class Timing(Record):
    """The measured speed of a workload. For a mix, the latency and the throughput are those of its first size."""

    latency_ms: Latency
    throughput: float
    calls: int
    rows: int | None = None
    """The number of samples in a call."""
    undisturbed_cost: float | None = None
    """The cost by the quickest calls, which no other process got in the way of. It takes many calls, one at a time."""
    costs: list[float] = []
    """The cost of each block: its median milliseconds a call for latency, or milliseconds a sample for throughput."""
    sizes: list["Timing"] = []
    """The timing of each size of a mix."""
    mix_cost: float | None = None
    """The mean cost of a mix: over its calls for latency, or over its samples for throughput."""
    mix_p99: float | None = None

    @property
    def p99(self) -> float:
        """The latency that objective.maxLatency limits."""
        return self.mix_p99 or self.latency_ms.p99

    @property
    def round_ms(self) -> float:
        """The time of one call at each size."""
        return sum(each.latency_ms.p50 for each in self.sizes or [self])

    def cost(self, goal: Goal) -> float:
        return self.mix_cost or self.usual_cost(goal)

    def usual_cost(self, goal: Goal) -> float:
        """Returns the cost at the first size."""
        return self.latency_ms.p50 if goal is Goal.LATENCY else 1000 / self.throughput

    def speedup_over(self, other: "Timing") -> Speedup:
        """Returns the speed-up over another timing, which must come from the same race."""
        gain = ratio(other.costs, self.costs)
        return Speedup(value=round(gain.value, 3), low=round(gain.low, 3), high=round(gain.high, 3))


class Series:
    """The blocks of one workload."""

    def __init__(self, workload: Workload, goal: Goal) -> None:
        self._workload = workload
        self._goal = goal
        self._latencies: list[float] = []
        self._throughputs: list[float] = []
        self._threads = 1
        self._shortest = math.inf
        self.costs: list[float] = []

    @property
    def count(self) -> int:
        return len(self._latencies)

    @property
    def is_quick(self) -> bool:
        return self._shortest < _QUICK_SECONDS

    def add_block(self, seconds: float = BLOCK_SECONDS, *, settle: float = 0) -> None:
        """Times calls for about `seconds`, after untimed ones for `settle`.

        A block that another process cuts into is made up. Or its one call would be mostly the wait for a core, which
        is the same for a fast engine as for a slow one.
        """
        fewest = min(int(seconds / self._shortest), _CALLS_FOR_A_MEDIAN)
        follows = self._workload.follows if self.is_quick else None
        with self._workload.calls() as calls:
            collecting = gc.isenabled()
            gc.disable()
            try:
                threads = _run_together(calls, settle, lambda call: _repeat(call, seconds, fewest, follows))
            finally:
                if collecting:
                    gc.enable()
        latencies = [latency for thread in threads for latency in thread]
        throughput = self._workload.rows * sum(len(thread) / sum(thread) for thread in threads)
        self._latencies += latencies
        self._threads, self._shortest = len(threads), min(self._shortest, *latencies)
        self._throughputs.append(throughput)
        self.costs.append(1000 * (float(np.median(latencies)) if self._goal is Goal.LATENCY else 1 / throughput))

    def timing(self) -> Timing:
        p50, p99 = np.percentile(self._latencies, [50, 99]) * 1000
        return Timing(
            latency_ms=Latency(p50=_round(p50), p99=_round(p99)),
            throughput=_round(typical(self._throughputs).value),
            calls=self.count,
            rows=self._workload.rows,
            undisturbed_cost=self._quickest() if self.count >= _MANY_CALLS and self._threads == 1 else None,
            costs=self.costs,
        )

    def _quickest(self) -> float:
        ms = 1000 * float(np.percentile(self._latencies, 2))
        return ms if self._goal is Goal.LATENCY else ms / self._workload.rows


class MixedSeries(Series):
    """The blocks of a mix. Each is shared out among the sizes, whose costs are then weighted."""

    def __init__(self, workload: Workload, goal: Goal) -> None:
        super().__init__(workload, goal)
        self._mix = [workload, *workload.others]
        self._parts = [Series(each, goal) for each in self._mix]
        self._weights = [each.share * (1 if goal is Goal.LATENCY else each.rows) for each in self._mix]

    @property
    def count(self) -> int:
        return self._parts[0].count

    def add_block(self, seconds: float = BLOCK_SECONDS, *, settle: float = 0) -> None:
        for part in self._parts:
            # A size that mostly follows itself must not be timed by its one call after the last part's.
            untimed = part._shortest if part.is_quick and not part._workload.follows else 0
            part.add_block(seconds / len(self._parts), settle=max(untimed, settle if part is self._parts[0] else 0))
        self.costs.append(float(np.average([part.costs[-1] for part in self._parts], weights=self._weights)))

    def timing(self) -> Timing:
        sizes = [part.timing() for part in self._parts]
        cost = np.average([each.usual_cost(self._goal) for each in sizes], weights=self._weights)
        p99 = self._p99() if self._workload.decides_p99 else None
        quickest = float(np.average([part._quickest() for part in self._parts], weights=self._weights))
        return sizes[0].replace(
            costs=self.costs,
            sizes=sizes,
            mix_cost=_round(cost),
            mix_p99=p99,
            undisturbed_cost=sizes[0].undisturbed_cost and quickest,
        )

    def _p99(self) -> float:
        calls = sorted(
            (latency, each.share / part.count)
            for each, part in zip(self._mix, self._parts, strict=True)
            for latency in part._latencies
        )
        reached = np.cumsum([weight for _, weight in calls])
        return _round(1000 * calls[int(np.searchsorted(reached, 0.99 * reached[-1]))][0])


def _series(workload: Workload, goal: Goal) -> Series:
    return MixedSeries(workload, goal) if workload.others else Series(workload, goal)


def measure(
    workload: Workload, goal: Goal, seconds: float, *, to_beat: float = math.inf, max_p99_ms: float | None = None
) -> Timing:
    """Warms up, then times until the interval is tight, the workload has clearly lost, or `seconds` have passed."""
    series = _series(workload, goal)
    series.add_block(settle=2 * BLOCK_SECONDS)
    deadline = time.monotonic() + seconds
    while True:
        series.add_block()
        if min(series.costs) > CLEAR_LOSER * to_beat or (time.monotonic() > deadline and len(series.costs) > 2):
            break
        if len(series.costs) >= MIN_BLOCKS and typical(series.costs).spread < TRIAL_SPREAD:
            latency = series.timing().latency_ms
            # Under a hundred calls the p99 is just the slowest one, too weak a reason to reject.
            if not (max_p99_ms and latency.p50 <= max_p99_ms < latency.p99 and series.count < 300):
                break
    result = series.timing()
    return result.replace(costs=[], sizes=[each.replace(costs=[]) for each in result.sizes])


def glance(workload: Workload, goal: Goal) -> float:
    """Returns a warm workload's cost, from the better of two blocks, as the first may find its threads asleep."""
    series = Series(workload, goal)
    series.add_block(settle=BLOCK_SECONDS / 2)
    series.add_block()
    return min(series.costs)


def race(
    workloads: Mapping[K, Workload], goal: Goal, seconds: float, *, spare: float = 0, most: float = math.inf
) -> dict[K, Timing]:
    """Times workloads in turns, in a new order each round, until their ratios are tight or `seconds` have passed.

    It takes up to `spare` seconds more while a ratio is vague. Only the width of an interval decides that, never its
    value, so that going on cannot fish for a gain. After `most` seconds, the fewest rounds that give an interval do.
    """
    deadline, latest = time.monotonic() + seconds, time.monotonic() + max(most, seconds)
    series = {key: _series(workload, goal) for key, workload in workloads.items()}
    first, *others = order = list(series.values())
    block = min(0.1, max(BLOCK_SECONDS, seconds / (30 * len(order))))
    shuffler = random.Random(0)
    while True:
        shuffler.shuffle(order)
        for contender in order:
            with _leaving_quiet() if others else nullcontext():
                contender.add_block(block, settle=block / 2)  # The untimed calls refill the caches.
        rounds = len(first.costs)
        late = rounds >= MIN_ROUNDS and time.monotonic() > deadline
        is_over = rounds >= _FEWEST_ROUNDS and time.monotonic() > latest
        if (late or is_over) and time.monotonic() > deadline + spare:
            break
        # Only a few looks at the tight limit, since every look is another chance to stop on a fluke.
        if is_over or late or rounds % 10 == 0:
            intervals = [ratio(other.costs, first.costs) for other in others] or [typical(first.costs)]
            widest = _BLIND_SPREAD if is_over else VAGUE_SPREAD if late else RACE_SPREAD
            if all(interval.spread < widest for interval in intervals):
                break
    return {key: contender.timing() for key, contender in series.items()}


@contextmanager
def _leaving_quiet() -> Iterator[None]:
    """Waits after the block for this process's other threads to come to rest, if they ran meanwhile."""

    def others_seconds() -> float:
        return time.process_time() - time.thread_time()

    before = others_seconds()
    yield
    deadline = time.monotonic() + 5 * SPIN_SECONDS
    while time.monotonic() < deadline:
        if (used := others_seconds()) - before <= _LOOK_SECONDS / 4 and not has_runnable_threads():
            return
        before = used
        _repeat(os.sched_yield, _LOOK_SECONDS)  # A core that has slept comes back slower, or in another place.


def _run_together(
    calls: Sequence[TimedCall], settle: float, timed: Callable[[TimedCall], list[float]]
) -> list[list[float]]:
    """Returns the seconds of each timed call, for each thread. All threads stay busy while any is timed."""
    if len(calls) == 1:
        if settle:
            _repeat(calls[0], settle)
        return [timed(calls[0])]
    start, finished = threading.Barrier(len(calls)), []

    def work(call: TimedCall) -> list[float]:
        try:
            start.wait()
            _repeat(call, settle)
            latencies = timed(call)
        finally:
            finished.append(call)
        while len(finished) < len(calls):
            call()
        return latencies

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(work, calls))


def _repeat(call: TimedCall, seconds: float, fewest: int = 1, follows: TimedCall | None = None) -> list[float]:
    latencies = []
    now = time.perf_counter()
    end = now + seconds
    while True:
        if follows:
            follows()
            now = time.perf_counter()
        call()
        before, now = now, time.perf_counter()
        latencies.append(now - before)
        if now >= end and len(latencies) >= fewest:
            return latencies


def _round(value: float) -> float:
    return float(f"{value:.4g}")


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """Half the interval's width, as a share of the value."""
        return math.sqrt(self.high / self.low) - 1 if self.low else math.inf


def typical(values: Sequence[float]) -> Interval:
    """Returns the 20% trimmed geometric mean and its 95% interval, after Yuen.

    Trimming keeps a block that another process disturbed from moving the estimate or widening the interval.
    """
    logs = sorted(map(math.log, values))
    cut = len(logs) // 5
    kept = logs[cut : len(logs) - cut]
    mean = statistics.fmean(kept)
    if len(kept) < 3:
        return Interval(math.exp(mean), 0.0, math.inf)
    winsorized = [min(max(value, kept[0]), kept[-1]) for value in logs]
    error = math.sqrt((len(logs) - 1) * statistics.variance(winsorized) / (len(kept) * (len(kept) - 1)))
    margin = _student(len(kept) - 1) * error
    return Interval(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """Returns the ratio of two series from the same rounds.

    Pairing them cancels drift, such as of a clock or a load.
    """
    return typical([a / b for a, b in zip(numerators, denominators, strict=True)])


def _student(freedom: int) -> float:
    """Returns the 97.5% quantile of Student's t: exact for 2 degrees of freedom, else its Cornish-Fisher series."""
    if freedom == 2:
        return 4.302653
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / freedom + second / freedom**2 + third / freedom**3
