"""Decides which rejected precisions to repair, and hands each repair on to the candidates that can use it."""

from collections.abc import Mapping, Sequence

from enginetune.api.base import fingerprint
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import BASELINE, backend
from enginetune.tuning.measure.builder import recipe_of, rewriter_for
from enginetune.tuning.search.trial import Trial, cost_of, is_accurate, ranked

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

    def due(self, trials: list[Trial], found: Found, worker: int) -> Trial | None:
        """Finds an inaccurate trial of this worker that is worth repairing. A repair can only slow it down."""
        best = min(map(cost_of, ranked(trials)), default=float("inf"))
        named = self._spec.search.precisions or []
        for trial in sorted(trials, key=cost_of):
            precision = trial.candidate.precision
            if (
                trial.worker == worker
                and trial.evaluation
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
