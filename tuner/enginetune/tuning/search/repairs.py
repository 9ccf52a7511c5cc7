"""Saves what it can of a failed candidate: finds the options at fault, and repairs a rejected precision."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from enginetune.api.base import fingerprint
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import BASELINE, backend
from enginetune.tuning.measure.builder import recipe_of, rewriter_for
from enginetune.tuning.measure.messages import BUILDING
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Outcome, Trial, cost_of, is_accurate, ranked

# By family: the nodes to keep, or None where no repair was found.
Found = Mapping[str, Sequence[str] | None]


class Repairs:
    """The search's rules for repairs, under one job's limits."""

    def __init__(self, context: TuningContext) -> None:
        self._context, self._spec = context, context.spec

    def family(self, candidate: Candidate) -> str:
        """Returns a key that is equal for the candidates that one repair serves. Studies store it."""
        options = rewriter_for(self._context, candidate).options_before_lowering(recipe_of(self._context, candidate))
        graph = fingerprint(self._context.device, candidate.backend != BASELINE, candidate.precision, options)
        return fingerprint(candidate.backend, graph, self._spec.accuracy)

    def apply_repair(self, candidate: Candidate, found: Found) -> Candidate | None:
        if not found or not _is_lowered(candidate):
            return candidate
        keep = found.get(self.family(candidate), ())
        return None if keep is None else candidate.replace(keep=tuple(keep))

    def due(
        self, trials: list[Trial], found: Found, worker: int, lost: Collection[tuple[str, str]] = ()
    ) -> Trial | None:
        """Finds an inaccurate trial of this worker that is worth repairing. A repair can only slow it down.

        `lost` holds each back end and precision that is too far behind, even if the job names that precision.
        """
        best = min(map(cost_of, ranked(trials)), default=float("inf"))
        named = self._spec.search.precisions or []
        for trial in sorted(trials, key=cost_of):
            precision = trial.candidate.precision
            if (
                trial.worker == worker
                and trial.evaluation
                and (trial.candidate.backend, precision) not in lost
                and _is_lowered(trial.candidate)
                and not is_accurate(trial, self._spec)
                and self.family(trial.candidate) not in found
                and (precision in named or (cost_of(trial) < best and not self._is_futile(trial, trials)))
            ):
                return trial
        return None

    def _is_futile(self, trial: Trial, trials: list[Trial]) -> bool:
        """True if a similar graph with about as little error was repaired, and lost all its lead by that."""
        kin = [other for other in trials if other.evaluation and _kind(other) == _kind(trial)]
        repaired = [other for other in kin if other.candidate.keep]
        if not repaired or any(_leads(other, trials) for other in repaired):
            return False
        before = {other.candidate.replace(keep=()) for other in repaired}
        return any(self._excess(other) <= 2 * self._excess(trial) for other in kin if other.candidate in before)

    def _excess(self, trial: Trial) -> float:
        assert trial.evaluation
        return trial.evaluation.accuracy.worst(self._spec.accuracy)[0]


def _kind(trial: Trial) -> tuple[object, ...]:
    return trial.candidate.backend, trial.candidate.precision, trial.candidate.batch_size


def _leads(trial: Trial, trials: list[Trial]) -> bool:
    """True if the trial is the fastest at its concurrency. A higher concurrency would speed it up too."""
    rivals = [other for other in ranked(trials) if other.candidate.concurrency == trial.candidate.concurrency]
    return not rivals or cost_of(trial) <= cost_of(rivals[0])


def _is_lowered(candidate: Candidate) -> bool:
    """True if the graph decides the precision, and not a switch of the runtime. Only then can nodes be kept."""
    support = backend(candidate.backend).rewrites.support(candidate.precision)
    return support is not None and support.lowering is not None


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
