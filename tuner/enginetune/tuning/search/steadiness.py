"""Tells from a reference, timed beside each trial, when the machine was slow, and allows for that."""

from enginetune.api.spec import Goal
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.measure.timing import Timing
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Trial, cost_of, ranked

# One block of the reference differs by about this much on a machine that nothing else uses.
_STEADY = 1.15
_WORTH_A_NOTE = 1.3
_JUST_BEHIND = 0.02
# The reference stays loaded beside every trial, and is called three times for each.
_MOST_BYTES = 2**30
_MOST_MS = 500


def reference_for(trials: list[Trial], space: Space, memory_limit: int) -> Candidate | None:
    """Returns the first baseline that ran, unless it would take time or memory that the trials need."""
    trial = _first_baseline(trials, space)
    if not (trial and (figures := trial.evaluation)) or any(each.out_of_memory for each in trials):
        return None
    is_light = figures.memory_bytes <= min(_MOST_BYTES, memory_limit / 8) and figures.timing.latency_ms.p50 <= _MOST_MS
    return trial.candidate if is_light else None


def steadied(trials: list[Trial], space: Space, goal: Goal) -> list[Trial]:
    """Lowers the cost of each trial that met a slow machine by as much as the reference's had risen.

    Some candidates suffer less from that than the reference does. So a trial can come close to the fastest, and so
    into the finals, but cannot pass it.
    """
    readings = _readings(trials, space, goal)
    usual = {worker: _usual(list(own.values())) for worker, own in readings.items()}
    fastest = min(map(cost_of, ranked(trials)), default=0)

    def steady(trial: Trial) -> Trial:
        reading = readings.get(trial.worker, {}).get(trial.number)
        if not (trial.cost and reading) or reading <= _STEADY * usual[trial.worker]:
            return trial
        corrected = trial.cost * usual[trial.worker] / reading
        return trial.replace(cost=min(trial.cost, max(corrected, fastest + _JUST_BEHIND * corrected)))

    return list(map(steady, trials))


def unsteadiness(
    trials: list[Trial], space: Space, goal: Goal, baseline: Candidate, final: Timing | None
) -> str | None:
    """Returns a note if the untuned model's speed changed much. `final` is the timing of `baseline` in the finals."""
    ratios = []
    for own in _readings(trials, space, goal).values():
        # Among many readings, one is always off.
        ratios.append(sorted(own.values())[-1 - len(own) // 5] / _usual(list(own.values())))
    if final and (own_trial := next((each.evaluation for each in trials if each.candidate == baseline), None)):
        change = final.usual_cost(goal) / own_trial.timing.usual_cost(goal)
        ratios += [change, 1 / change]
    if (ratio := max(ratios, default=1)) < _WORTH_A_NOTE:
        return None
    return (
        f"The machine was unsteady: the untuned model took up to {ratio:.1f} times as long at one moment as at "
        "another. The speed-up was timed in turns, so trust it more than the times themselves"
    )


def _first_baseline(trials: list[Trial], space: Space) -> Trial | None:
    return next((trial for trial in trials if trial.evaluation and space.is_baseline(trial.candidate)), None)


def _readings(trials: list[Trial], space: Space, goal: Goal) -> dict[int, dict[int, float]]:
    """Returns the reference's costs by worker and trial. The reference's own trial is a reading too."""
    found: dict[int, dict[int, float]] = {}
    first = _first_baseline(trials, space)
    for trial in trials:
        if first and (figures := trial.evaluation) and trial.reference in (None, first.candidate):
            reading = figures.timing.usual_cost(goal) if trial is first else figures.reference_cost
            if reading:
                found.setdefault(trial.worker, {})[trial.number] = reading
    return found


def _usual(readings: list[float]) -> float:
    """Returns the lower quartile, since other work only ever adds time."""
    return sorted(readings)[len(readings) // 4]
