"""Says what to do next: what a longer budget or a looser limit would buy, and how much is left to gain at all."""

import math
from dataclasses import dataclass

from enginetune.api.messages import spec_field
from enginetune.api.signature import SizeResult
from enginetune.api.spec import Precision, TuningJobSpec
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.measure.messages import OperationCount, Rates
from enginetune.tuning.measure.timing import Timing
from enginetune.tuning.search.loop import Stop, StopReason
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Outcome, Trial, cost_of, ranked
from enginetune.tuning.search.worth import admitting, offers

_NOTABLY = 1.1


@dataclass(frozen=True)
class Floor:
    """The distance of an engine from the least time that the device allows in its precision."""

    precision: Precision
    is_reached: bool
    sentence: str


def without_contradiction(
    budget: str | None, limit: str | None, floor: Floor | None, stop: Stop, trials: list[Trial], spec: TuningJobSpec
) -> list[str]:
    """Returns the advice on the budget, the limits and the floor. At the floor, only narrower numbers can gain."""
    if floor and floor.is_reached:
        if limit and (miss := _fastest_miss(trials, spec)) and miss.candidate.precision is floor.precision:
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


def looser_limit(trials: list[Trial], winner: Trial | None, spec: TuningJobSpec) -> str | None:
    if not (winner and (fastest := _fastest_miss(trials, spec)) and fastest.evaluation):
        return None
    if (gain := min(map(cost_of, [winner, *ranked(trials)])) / cost_of(fastest)) < _NOTABLY:
        return None
    what = f"{fastest.candidate.backend} in {fastest.candidate.precision}"
    # The remedy comes first, because a status cuts the end off a long reason.
    needs = admitting(fastest.evaluation.accuracy, spec.accuracy)
    limit = "A looser limit (" + needs + ")" if needs else "A looser limit"
    return limit + f" would buy about {gain:.1f}x, with {what} (trial {fastest.number}): " + str(fastest.reason)


def few_bits(trials: list[Trial], spec: TuningJobSpec) -> str | None:
    """Says what each precision of 8 bits or fewer gains at each batch size, be it accurate enough or not."""
    gains: dict[Precision, dict[int, str]] = {}
    for offer in offers(trials, spec):
        if offer.precision.weight_bytes <= 1 and offer.gain and offer.needs is not None:
            size = offer.trial.candidate.batch_size
            gain = f"{offer.gain:.1f}x the speed of {offer.wider} at batch {size}"
            gains.setdefault(offer.precision, {}).setdefault(size, gain + " (outside the limits)" * bool(offer.needs))
    parts = [f"{precision} had {', '.join(own.values())}" for precision, own in gains.items()]
    return "In the trials, " + "; ".join(parts) if parts else None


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


def _fastest_miss(trials: list[Trial], spec: TuningJobSpec) -> Trial | None:
    """Returns the fastest rejected trial that other limits would admit."""
    rejected = (t for t in sorted(trials, key=cost_of) if t.outcome is Outcome.REJECTED)
    return next(
        (t for t in rejected if t.evaluation and admitting(t.evaluation.accuracy, spec.accuracy) is not None), None
    )


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds)}s" if seconds < 120 else f"{math.ceil(seconds / 60)}m"


def _ms(value: float) -> str:
    return f"{float(f'{value:.2g}'):g} ms"
