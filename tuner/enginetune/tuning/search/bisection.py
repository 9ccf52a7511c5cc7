"""Finds the options that make a candidate fail, so that the search keeps the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.measure.messages import BUILDING
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Outcome, Trial


@dataclass
class Investigation:
    """The state of the search for the cause of a failed trial."""

    trial: Trial
    culprits: list[str] = field(default_factory=list)
    """The options without which the candidate runs. It is empty if the candidate fails with no options too."""
    probe: Candidate | None = None
    """The candidate to try next, or None once the cause is known."""


class _UntriedError(Exception):
    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate


class Bisection:
    """Works each investigation out from the trials alone, so any worker can take the next step."""

    def __init__(self, space: Space, trials: list[Trial]) -> None:
        self._space, self._trials = space, trials
        self._ran = {trial.candidate.replace(keep=()): trial.outcome is not Outcome.FAILED for trial in trials}
        self._broken = {space.build_of(trial.candidate) for trial in trials if trial.step == BUILDING}

    def is_doomed(self, candidate: Candidate) -> bool:
        """True if the candidate needs a build that has failed."""
        return bool(self._broken) and self._space.build_of(candidate) in self._broken

    def investigations(self) -> Iterator[Investigation]:
        """Yields one for each back end and precision whose first tuned trial failed. Later trials are single steps."""
        tuned = [trial for trial in reversed(self._trials) if trial.candidate.options]
        firsts = {(trial.candidate.backend, trial.candidate.precision): trial for trial in tuned}
        for trial in sorted(firsts.values(), key=lambda trial: trial.number):
            if trial.outcome is Outcome.FAILED:
                investigation = Investigation(trial)
                try:
                    self._blame(trial.candidate.replace(keep=()), investigation.culprits)
                except _UntriedError as untried:
                    investigation.probe = untried.candidate
                yield investigation

    def notes(self) -> list[str]:
        found = []
        for investigation in self.investigations():
            if investigation.culprits and not investigation.probe:
                failed = investigation.trial.candidate
                options = " and ".join(f"{name}={failed.options[name]}" for name in investigation.culprits)
                found.append(
                    f"{failed.backend} in {failed.precision} ran without {options}: {investigation.trial.reason}"
                )
        return found

    def _blame(self, failed: Candidate, culprits: list[str]) -> None:
        # The latest first, so that an option goes before those that it needs.
        axes = [axis for axis in reversed(self._space.axes_of(failed)) if axis.name in failed.options]
        for name in (axis.name for axis in axes if axis.option.fragile):
            if self._runs_without(failed, [name]):
                return culprits.append(name)
        names = [axis.name for axis in axes]
        if not self._runs_without(failed, names):
            return culprits.clear()
        fails, runs = 0, len(names)
        while runs - fails > 1:
            middle = (fails + runs) // 2
            fails, runs = (fails, middle) if self._runs_without(failed, names[:middle]) else (middle, runs)
        culprits.append(name := names[runs - 1])
        if not self._runs_without(failed, [name]) and (rest := self._space.reset(failed, [name])) not in (None, failed):
            assert rest
            self._blame(rest, culprits)
        return None

    def _runs_without(self, failed: Candidate, names: list[str]) -> bool:
        other = self._space.reset(failed, names)
        if other is None or self.is_doomed(other):
            return False
        if other not in self._ran:
            raise _UntriedError(other)
        return self._ran[other]
