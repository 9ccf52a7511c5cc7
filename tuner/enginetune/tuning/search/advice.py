"""Says what to do next: what a longer budget or a looser limit would buy, and how much is left to gain at all."""

import math
from dataclasses import dataclass

from enginetune.api.messages import spec_field
from enginetune.api.signature import SizeResult
from enginetune.api.spec import Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.measure.messages import OperationCount, Rates
from enginetune.tuning.measure.timing import Timing
from enginetune.tuning.search.loop import Stop, StopReason
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Outcome, Trial, cost_of, ranked

_NOTABLY = 1.1
# An output that is off by this much is another answer, which no limit should let through.
_WRONG = 0.5


@dataclass(frozen=True)
class Floor:
    """The distance of an engine from the least time that the device allows in its precision."""

    precision: Precision
    is_reached: bool
    sentence: str


def without_contradiction(
    budget: str | None, limit: str | None, floor: Floor | None, stop: Stop, trials: list[Trial]
) -> list[str]:
    """Returns the advice on the budget, the limits and the floor. At the floor, only narrower numbers can gain."""
    if floor and floor.is_reached:
        if limit and (miss := _fastest_miss(trials)) and miss.candidate.precision is floor.precision:
            floor = None  # A trial has beaten it.
        elif all(each.precision.weight_bytes >= floor.precision.weight_bytes for each in stop.left_out):
            budget = None
    return list(filter(None, [budget, limit, floor.sentence if floor else None]))


def longer_budget(stop: Stop, trials: list[Trial], space: Space) -> str | None:
    left_out = stop.left_out
    match stop.reason:
        case StopReason.OUT_OF_TIME:
            limit, amount = spec_field("budget.time"), _duration(sum(left_out.values()))
        case StopReason.OUT_OF_TRIALS:
            limit, amount = spec_field("budget.trials"), str(len(left_out))
        case _:
            return None
    more = "Raise " + limit + (f" by at least {amount}" if left_out else "")
    if all(space.is_baseline(trial.candidate) for trial in trials):
        return "Nothing but the untuned model was tried. " + more
    if left_out:
        first = next(iter(left_out))
        count = "1 likely configuration was" if len(left_out) == 1 else f"{len(left_out)} likely configurations were"
        return f"{count} not tried, such as {first.backend} in {first.precision} at batch {first.batch_size}. " + more
    best, earlier = ranked(trials)[:1], ranked(trials[: len(trials) * 2 // 3])[:1]
    if best and earlier and (gain := cost_of(earlier[0]) / cost_of(best[0])) >= _NOTABLY:
        return f"The last third of the trials still gained {gain:.1f}x. " + more
    return None


def looser_limit(trials: list[Trial], winner: Trial | None) -> str | None:
    if not (winner and (fastest := _fastest_miss(trials))):
        return None
    if (gain := min(map(cost_of, [winner, *ranked(trials)])) / cost_of(fastest)) < _NOTABLY:
        return None
    what = f"{fastest.candidate.backend} in {fastest.candidate.precision}"
    return f"A looser limit would buy about {gain:.1f}x, with {what} (trial {fastest.number}): " + str(fastest.reason)


def slower_sizes(traffic: list[SizeResult]) -> str | None:
    losses = {each.speedup.value: each for each in traffic if each.speedup and each.speedup.high < 1 / _NOTABLY}
    if not losses:
        return None
    worst = losses[min(losses)]
    return (
        f"At {worst.size} it has only {min(losses):.2f}x the untuned model's speed. "
        "If such calls matter, give them a larger share in " + spec_field("inputs.traffic")
    )


def distance_from_floor(built: Candidate, timing: Timing, counted: OperationCount, rates: Rates) -> Floor:
    """Says how far a call is from the least time that the device allows.

    Calls that run side by side share the device, so the time of one is taken from the throughput.
    """
    taken = timing.latency_ms.p50 if built.concurrency == 1 else 1000 * built.batch_size / timing.throughput
    arithmetic = 1000 * sum(counted.operations.values()) / rates.operations
    memory = 1000 * counted.weights * built.precision.weight_bytes / rates.memory_bytes
    # A call that beats the memory has its weights in a cache.
    is_read = arithmetic < memory < taken
    ratio = taken / (memory if is_read else arithmetic)
    where = f"takes {ratio:.1f} times the device's floor" if ratio >= _NOTABLY else "is at the device's floor"
    if is_read:
        need = f"reading its weights needs {_ms(memory)} at the {rates.memory_bytes / 1e9:,.0f} GB/s"
    else:
        need = f"its arithmetic needs {_ms(arithmetic)} at the {rates.operations / 1e9:,.0f} GFLOP/s"
    return Floor(built.precision, ratio < _NOTABLY, f"A call {where} for {built.precision}: {need} measured here")


def _fastest_miss(trials: list[Trial]) -> Trial | None:
    return min((t for t in trials if t.outcome is Outcome.REJECTED and _is_near(t)), key=cost_of, default=None)


def _is_near(trial: Trial) -> bool:
    outputs = trial.evaluation.accuracy.outputs if trial.evaluation else []
    return all(not output.problem and output.relative_error < _WRONG for output in outputs)


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds)}s" if seconds < 120 else f"{math.ceil(seconds / 60)}m"


def _ms(value: float) -> str:
    return f"{float(f'{value:.2g}'):g} ms"
