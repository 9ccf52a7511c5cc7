"""Chooses the trials that enter the finals, and ranks them after the race."""

from collections.abc import Mapping

from enginetune.api.spec import Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.runtime.shaper import has_fixed_rows
from enginetune.tuning.measure.timing import Interval, Timing, ratio, typical
from enginetune.tuning.search.budget import confirmation_cost, failure_cost, race_cost
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Trial, cost_of, is_safe, ranked

FINALISTS = 3
# A trial's timing is rough, so one this much slower than the best may yet be faster.
_WITHIN_REACH = 1.1
# On a shared host, one trial may be timed at a moment when everything takes this much longer.
_NOISE_FACTOR = 1.75
# Two loads of the very same engine differ by up to this much, as their memory lands in other places.
TIE = 1.02
_CLEARLY, _FAR_AHEAD = 1.25, 2


def tie_break_key(candidate: Candidate) -> tuple[int, ...]:
    """Sorts the more exact before the less, then the simpler before the more involved."""
    return *_demands(candidate), len(candidate.options)


def _demands(candidate: Candidate) -> tuple[int, ...]:
    """Returns what a candidate asks of its user: to accept an error, to call in parallel, and to gather a batch.

    Without a CUDA graph it also asks for a core that launches every kernel. Others' work on the GPU hides that cost.
    """
    launches = not CUDA_GRAPH.is_set_in(candidate.options)
    return list(Precision).index(candidate.precision), candidate.concurrency, candidate.batch_size, launches


def best_baseline(trials: list[Trial], space: Space) -> Trial | None:
    """Returns the untuned model's trial at the batch size and concurrency that suited it best, within the limits."""
    return next((trial for trial in ranked(trials) if space.is_baseline(trial.candidate)), None)


def finalists(trials: list[Trial], space: Space, count: int = FINALISTS) -> list[Trial]:
    """Picks the best few, the plainest near them, an expert's pick, the best default build and the best baseline."""
    feasible = ranked(trials)
    eligible = [trial for trial in feasible if space.may_win(trial.candidate)]
    close = [trial for trial in eligible if cost_of(trial) <= _WITHIN_REACH * cost_of(eligible[0])]
    chosen = close[:count]
    if count > 1 and len(close) > count:
        level = [trial for trial in close if cost_of(trial) <= TIE**2 * cost_of(close[0])]
        chosen.append(min(level, key=lambda trial: tie_break_key(trial.candidate)))
    if count > 1:
        picks = [trial for trial in eligible if space.is_first_guess(trial.candidate)]
        chosen += [trial for trial in picks[:1] if cost_of(trial) <= _NOISE_FACTOR * cost_of(eligible[0])]
    chosen += [trial for trial in feasible if space.is_default_build(trial.candidate)][:1]
    if baseline := best_baseline(trials, space):
        chosen.append(baseline)
    return list({trial.number: trial for trial in chosen}.values())


def slow_for_one_row(trials: list[Trial], space: Space) -> list[Trial]:
    """Lists the trials that pad one row to a full batch and so lose to the untuned model there, the best first.

    One that is far ahead of every other trial on the whole mix is not listed. Its advice then names the loss.
    """
    rates = [_one_row_rate(trial) or 0 for trial in trials if space.is_baseline(trial.candidate)]
    untuned = min(filter(None, rates), default=0)

    def is_slow(trial: Trial) -> bool:
        pads = trial.candidate.batch_size > 1 and has_fixed_rows(trial.candidate)
        return pads and _CLEARLY * (_one_row_rate(trial) or untuned) < untuned

    others = [cost_of(trial) for trial in ranked(trials) if space.may_win(trial.candidate) and not is_slow(trial)]
    return [trial for trial in ranked(trials) if is_slow(trial) and others and _FAR_AHEAD * cost_of(trial) > others[0]]


def _one_row_rate(trial: Trial) -> float | None:
    sizes = trial.evaluation.timing.sizes or [trial.evaluation.timing] if trial.evaluation else []
    return next((each.throughput for each in sizes if each.rows == 1), None)


def needs_race(entrants: list[Trial], space: Space) -> bool:
    """True if a race is needed. A single challenger that leads meets the baseline in its confirmation anyway."""
    return any(not space.is_baseline(entrant.candidate) for entrant in entrants[1:])


def finals_cost(
    trials: list[Trial], space: Space, race_seconds: float, count: int = FINALISTS, *, in_doubt: bool = False
) -> float:
    """Estimates the seconds that the finals would take now."""
    entrants = finalists(trials, space, count)
    if not entrants:
        return 0.0
    race = race_cost(entrants, trials, race_seconds) if needs_race(entrants, space) else 0.0
    baseline = best_baseline(trials, space) or entrants[-1]
    best = next((trial for trial in entrants if trial is not baseline), baseline)
    # A slim lead may not hold, nor may a limit that was only just met. Then another needs a confirmation of its own.
    is_slim = best is not baseline and cost_of(baseline) <= _WITHIN_REACH * cost_of(best)
    in_doubt = in_doubt or is_slim or bool(best.candidate.keep) or (best is not baseline and not is_safe(best))
    second = confirmation_cost(baseline, baseline, trials, race_seconds) if in_doubt else 0.0
    # Any other may still fail on the unseen samples.
    failure = 0.0 if best is baseline else failure_cost(best)
    return race + confirmation_cost(best, baseline, trials, race_seconds) + max(second, failure)


def ranking(timings: Mapping[Candidate, Timing]) -> list[Candidate]:
    """Sorts the candidates, the fastest first. A tie goes to the plainer."""
    left, order = dict(timings), []
    while left:
        fastest = min(left, key=lambda candidate: typical(left[candidate].costs).value)
        tied = [each for each in left if _ties(each, fastest, ratio(left[each].costs, left[fastest].costs))]
        order.append(min(tied, key=tie_break_key))
        del left[order[-1]]
    return order


def contenders(timings: Mapping[Candidate, Timing], trial_costs: Mapping[Candidate, float]) -> list[Candidate]:
    """Returns the ranking without those far behind, which may well be slower than a trial that did not race.

    One that was clearly faster in its trial than the race's winner stays ahead, if the race was too vague to deny that.
    """
    costs = {candidate: typical(timing.costs).value for candidate, timing in timings.items()}
    order = ranking(timings)
    unrefuted = [
        each
        for each in order
        if _CLEARLY * trial_costs[each] <= trial_costs[order[0]]
        and _WITHIN_REACH * ratio(timings[each].costs, timings[order[0]].costs).low < 1
    ]
    close = [each for each in order if costs[each] <= _WITHIN_REACH * costs[order[0]]]
    return list(dict.fromkeys([*unrefuted, *close]))


def loses_somewhere(timing: Timing, baseline: Timing | None) -> bool:
    """True if a timing is clearly slower than the baseline's at some size. Both must come from one race."""
    pairs = zip(timing.sizes, baseline.sizes, strict=True) if baseline else ()
    return any(own.speedup_over(other).high < 1 / _WITHIN_REACH for own, other in pairs)


def _ties(candidate: Candidate, fastest: Candidate, gap: Interval) -> bool:
    """True if a candidate ties with the fastest. Lower demands are worth a little speed, but fewer options are not."""
    is_close, may_be_level = gap.value <= TIE, gap.low <= 1 and gap.value <= _WITHIN_REACH
    if _demands(candidate) < _demands(fastest):
        return is_close or may_be_level
    return is_close and may_be_level
