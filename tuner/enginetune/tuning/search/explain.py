"""Measures why the winner is fast: what each of its settings adds, and where its time goes."""

from dataclasses import dataclass

from enginetune.api.engine import Contribution
from enginetune.api.figures import LayerTime
from enginetune.api.spec import Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import backend
from enginetune.child import ChildFailure
from enginetune.tuning.measure.floor import MEASURABLE
from enginetune.tuning.measure.messages import OperationCount, Peak, Race, RaceResult, Rates
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.search.budget import Clock, race_cost, rounds_cost, start_up_seconds
from enginetune.tuning.search.profiler import Profiler, mention
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Trial

PRECISION = "precision"
# Side by side, each takes its own memory. They race the winner in groups of this many.
_GROUP = 4
_FLOOR_SECONDS = 3


def reversals(winner: Candidate, space: Space) -> dict[str, Candidate]:
    """Returns, for each setting, the winner without that setting and without those that depend on it."""
    found = {}
    options = space.branches[winner.backend].options if winner.backend in space.branches else ()
    for name in winner.options:
        dropped = {name}
        for option in options:
            if dropped & option.needs.keys():
                dropped.add(option.name)
        found[name] = winner.replace(options={k: v for k, v in winner.options.items() if k not in dropped})
    if winner.precision not in (space.untuned_precision, Precision.FP32):
        plain = space.untuned_precision
        dropped = {option.name for option in options if not option.applies_in(plain)}
        kept = {name: value for name, value in winner.options.items() if name not in dropped}
        found = {PRECISION: winner.replace(precision=plain, keep=(), options=kept)} | found
    return found


@dataclass(frozen=True)
class Explainer:
    """Measures the winner in the time that the search and the finals left over, and leaves out what does not fit."""

    space: Space
    trials: list[Trial]
    child: Supervisor
    clock: Clock

    def layers(self, winner: Trial) -> list[LayerTime]:
        profiler = Profiler(self.child)
        fits = profiler.seconds(winner, self.trials) <= self._time_left()
        return profiler.layers(winner, self._time_left()) if fits else []

    def floor(self, built: Candidate, profiler: Profiler) -> tuple[OperationCount, Rates] | None:
        """Returns the arithmetic of one call, and the device's rates in its precision."""
        if backend(built.backend).skips_weights(built) or built.precision not in MEASURABLE[self.child.device.kind]:
            return None
        if self._time_left() < start_up_seconds(self.trials) + _FLOOR_SECONDS:
            return None
        counted = profiler.count(built.batch_size, self._time_left())
        try:
            rates = any(counted.operations.values()) and self.child.ask(
                Peak(precision=built.precision), Rates, self._time_left()
            )
        except ChildFailure as failure:
            mention("The device's rates could not be measured", failure)
            return None
        return (counted, rates) if rates else None

    def contributions(self, winner: Trial) -> list[Contribution]:
        others = reversals(winner.candidate, self.space)
        values = {PRECISION: winner.candidate.precision.value, **winner.candidate.options}
        found = {name: self._from_trials(name, values[name], winner, other) for name, other in others.items()}
        # In case the time runs out: first what the job insisted on, then what no trial speaks for.
        waiting = sorted(others, key=lambda name: (self.space.may_win(others[name]), found[name].source is not None))
        while waiting and (size := self._group_size(winner)):
            group, waiting = waiting[:size], waiting[size:]
            request = Race(candidates=[winner.candidate, *(others[name] for name in group)], seconds=self._seconds)
            try:
                result = self.child.ask(request, RaceResult, self._time_left())
            except ChildFailure as failure:
                mention("The winner's settings could not be raced", failure)
                break
            ours = result.timings.get(winner.candidate.key)
            for name in group:
                if ours and (theirs := result.timings.get(others[name].key)):
                    speedup = ours.speedup_over(theirs)
                    found[name] = Contribution(
                        setting=name, value=values[name], source="race", gain=speedup.value, interval=speedup
                    )
                elif problem := result.problems.get(others[name].key):
                    found[name] = Contribution(setting=name, value=values[name], source="race", needed=problem)
        return list(found.values())

    @property
    def _seconds(self) -> float:
        return self.clock.race_seconds / 2

    def _group_size(self, winner: Trial) -> int:
        """Returns how many more candidates there is time to race. Each is taken to cost what the winner did."""
        figures = winner.evaluation
        each = figures.rewrite_seconds + figures.build_seconds + rounds_cost(figures) if figures else 0
        spare = self._time_left() - race_cost([winner], self.trials, self._seconds)
        return max(0, min(_GROUP, int(spare / (each + 0.1))))

    def _from_trials(self, name: str, value: str, winner: Trial, other: Candidate) -> Contribution:
        trial = next((trial for trial in self.trials if trial.candidate == other), None)
        if trial is None or not winner.cost:
            return Contribution(setting=name, value=value)
        gain = round(trial.cost / winner.cost, 3) if trial.cost else None
        return Contribution(setting=name, value=value, source="trials", gain=gain, needed=trial.error)

    def _time_left(self) -> float:
        return self.clock.left + 0.03 * self.clock.total
