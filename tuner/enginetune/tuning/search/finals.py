"""The finals: race the best few, then confirm the winner's own files in a fresh process."""

import functools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from enginetune.api.engine import TradeOff
from enginetune.api.errors import EnginetuneError, LimitsNotMetError, OutOfMemoryError
from enginetune.api.figures import Speedup
from enginetune.api.messages import spec_field
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import backend
from enginetune.child import ChildFailure, FailureKind
from enginetune.tuning.measure.messages import Confirm, Confirmation, Export, ExportResult, Race, RaceResult
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.search.budget import Clock, confirmation_cost
from enginetune.tuning.search.finalists import (
    FINALISTS,
    TIE,
    best_baseline,
    contenders,
    finalists,
    finals_cost,
    loses_somewhere,
    needs_race,
    slow_for_one_row,
)
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import (
    SAFE,
    Observer,
    Outcome,
    Trial,
    Violation,
    cost_of,
    is_accurate,
    misses_accuracy,
    ranked,
    resource_violation,
    trade_off,
    worst_violation,
)

_MAX_ATTEMPTS = 5
_MOST_WITHOUT_GAIN = 3
_NOTABLY = 1.1
# A smaller gain on the traffic makes up neither for calls of some size that get clearly slower, nor for an overrun.
_SLIGHT = 1.25
_LEEWAY = 0.05  # Of the budget.
_BUSY = (
    "Other processes were using the CPU, so the untuned model was timed with the threads that suit a busy machine "
    "best. Tune again on a quiet one, which may find a faster engine"
)


@dataclass(frozen=True)
class Winner:
    """A candidate that has passed its confirmation."""

    trial: Trial | None
    """The winner's trial, or None for a baseline that was first run in the finals."""
    built: Candidate
    folder: Path
    """The very files that were confirmed."""
    figures: Confirmation
    speedup: Speedup | None


@dataclass
class Finals:
    """Picks and confirms the winner of a search."""

    context: TuningContext
    space: Space
    trials: list[Trial]
    child: Supervisor
    clock: Clock
    listener: Observer
    notes: list[str] = field(default_factory=list)
    default_builds: list[TradeOff] = field(default_factory=list)
    _violations: list[tuple[Violation, Candidate]] = field(default_factory=list)
    _underestimate: float = 1
    """The factor by which a confirmation has found more latency or memory than the trial did."""
    _inexact: set[tuple[object, ...]] = field(default_factory=set)

    def run(self) -> Winner:
        if slow := slow_for_one_row(self.trials, self.space):
            if slow[0] is ranked(self.trials)[0]:
                self.notes.append(f"Left out of the finals, as one row costs it a full batch: {slow[0].candidate}")
            self.trials = [trial for trial in self.trials if trial not in slow]
        without_gain: list[Winner] = []
        for candidate in self._order():
            if without_gain and not self._led_clearly(candidate):
                continue
            if not (winner := self._confirm(candidate)):
                continue
            if winner.figures.was_busy and _BUSY not in self.notes:
                self.notes.append(_BUSY)
            if wrong := self._wrong_baseline():
                self.notes.append(f"The baseline could not win, since its answers are off: {wrong.reason}")
                return winner
            # Each further timing is another chance for luck, so it has to show more.
            if not (reason := self._why_no_gain(candidate, winner, _NOTABLY if without_gain else TIE)):
                self._mention_better_baseline(winner)
                return winner
            if calmed := self._with_calm_threads(winner, candidate):
                return calmed
            self.notes.append(reason)
            without_gain.append(winner)
            if len(without_gain) == _MOST_WITHOUT_GAIN:
                break
        if without_gain:
            return self._confirm(self._baseline(without_gain[0].built)) or without_gain[0]
        raise self._failure()

    def _wrong_baseline(self) -> Trial | None:
        """Returns a baseline's trial that missed the accuracy limits, unless the baseline met them at another size."""
        if best_baseline(self.trials, self.space):
            return None
        return next((t for t in self.trials if self.space.is_baseline(t.candidate) and misses_accuracy(t)), None)

    def _rewrites_do_harm(self) -> bool:
        """True if the baseline is off and the model as written is not, even if that is too slow to win."""
        accurate = {trial.candidate for trial in self.trials if is_accurate(trial, self.context.spec)}
        wrong = self._wrong_baseline()
        return bool(wrong and self.space.as_written(wrong.candidate) in accurate)

    def _why_no_gain(self, candidate: Candidate, winner: Winner, least: float) -> str | None:
        """Judges by the second timing, which played no part in the choice, so that luck cannot pass as a gain."""
        if not winner.speedup or candidate == self._baseline(candidate):
            return None
        if winner.speedup.low <= least:
            return f"No clear gain over the baseline from {candidate}"
        if winner.speedup.value < _SLIGHT and loses_somewhere(winner.figures.timing, winner.figures.baseline):
            return f"Dropped in the finals, as it gains little and is slower at some size: {candidate}"
        return None

    def _with_calm_threads(self, loser: Winner, candidate: Candidate) -> Winner | None:
        """Gives a clear leader the threads with which the baseline has beaten it on a busy CPU, and confirms that."""
        if not (loser.figures.baseline_options and self._led_clearly(candidate)):
            return None
        calm = self.space.changed(candidate, loser.figures.baseline_options)
        if calm is None or calm == candidate or not (winner := self._confirm(calm)):
            return None
        return None if self._why_no_gain(calm, winner, _NOTABLY) else replace(winner, trial=loser.trial)

    def _led_clearly(self, candidate: Candidate) -> bool:
        """True if its trial was so far ahead of the untuned model's best that it is worth an overrun."""
        baseline = best_baseline(self.trials, self.space)
        own = (cost_of(trial) for trial in ranked(self.trials) if trial.candidate == candidate)
        return baseline is not None and _SLIGHT * next(own) <= cost_of(baseline)

    def _mention_better_baseline(self, winner: Winner) -> None:
        """Adds a note if the untuned model did better at another batch size or concurrency than the winner's."""
        own, shown = self._baseline(winner.built), winner.figures.baseline
        best = best_baseline(self.trials, self.space)
        if not (best and best.evaluation and shown) or own in (best.candidate, winner.built):
            return
        if _NOTABLY * cost_of(best) < shown.cost(self.context.spec.objective.goal):
            timing = best.evaluation.timing
            self.notes.append(
                f"The untuned model did better at batch {best.candidate.batch_size} and concurrency "
                f"{best.candidate.concurrency} than beside the winner: {timing.latency_ms.p50:g} ms and "
                f"{timing.throughput:g} samples a second in trial {best.number}"
            )

    def _order(self) -> Iterator[Candidate]:
        spec, raced = self.context.spec, self._race()
        figures = {trial.candidate: trial.evaluation for trial in ranked(self.trials) if trial.evaluation}
        limit_ratio = {candidate: resource_violation(own, spec).excess for candidate, own in figures.items()}
        waiting = list(dict.fromkeys([*raced, *filter(self.space.may_win, limit_ratio)]))
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            # Other options will not cure a precision that failed on the unseen samples.
            waiting = [
                each for each in waiting if _arithmetic(each) not in self._inexact or self.space.is_baseline(each)
            ]
            if not waiting:
                return
            # Those as close to a limit as one that has just missed it would miss it too.
            likely = [
                each for each in waiting if limit_ratio[each] * self._underestimate <= 1 and attempt < _MAX_ATTEMPTS
            ]
            if attempt > 1 and self.clock.left < finals_cost(self.trials, self.space, self.clock.race_seconds, 1):
                # There is no time for yet another failure.
                failed = {arithmetic[1] for arithmetic in self._inexact}
                risk = {each: max(worst_violation(figures[each], spec).excess, SAFE) for each in likely}
                likely.sort(key=lambda each: (each.precision in failed, risk[each]))
                likely = [each for each in likely if self._is_worth_its_time(each)]
            chosen = likely[0] if likely else min(waiting, key=limit_ratio.__getitem__)
            waiting.remove(chosen)
            yield chosen
        yield from [each for each in waiting if self.space.is_baseline(each)][:1]

    def _is_worth_its_time(self, candidate: Candidate) -> bool:
        """False for a slight lead, which often does not hold, unless there is time to confirm the baseline too."""
        trials = {trial.candidate: trial for trial in ranked(self.trials)}
        own, baseline = trials[candidate], trials.get(self._baseline(candidate))
        if not baseline or own is baseline or cost_of(baseline) >= _SLIGHT * cost_of(own):
            return True
        both = sum(confirmation_cost(each, baseline, self.trials, self.clock.race_seconds) for each in (own, baseline))
        return both < self.clock.left + _LEEWAY * self.clock.total

    def _race(self) -> list[Candidate]:
        seconds = self.clock.race_seconds
        # When time is short, fewer enter. A lead that was timed only once may not hold.
        left = self.clock.left + _LEEWAY * self.clock.total
        cost = functools.partial(finals_cost, self.trials, self.space, seconds, in_doubt=True)
        count = next((n for n in range(FINALISTS, 1, -1) if cost(n) < left), 1)
        chosen = finalists(self.trials, self.space, count)
        if not needs_race(chosen, self.space):
            return []
        entrants = [trial.candidate for trial in chosen]
        self.listener.stage(f"Finals: racing {len(entrants)} configurations")
        self.child.renew(another_may_follow=True)
        try:
            result = self.child.ask(Race(candidates=entrants, seconds=seconds), RaceResult, self._timeout(*entrants))
        except ChildFailure as failure:
            culprit = next((each for each in entrants if each.key == failure.step), None)
            if culprit and not failure.out_of_memory and not self.space.is_baseline(culprit):
                self.notes.append(f"Dropped in the finals: {culprit}: {failure}")
                self.trials = [trial for trial in self.trials if trial.candidate != culprit]
                return self._race()
            self.notes.append(f"The finalists could not be raced side by side, so their trials ranked them: {failure}")
            return []
        limit = self.context.spec.objective.max_latency_ms or float("inf")
        timings = {entrant: result.timings[entrant.key] for entrant in entrants if entrant.key in result.timings}
        self.default_builds = [
            trade_off(trial, timings[trial.candidate])
            for trial in chosen
            if self.space.is_default_build(trial.candidate) and trial.candidate in timings
        ]
        eligible = [each for each in timings if timings[each].p99 <= limit and self.space.may_win(each)]
        order = contenders({each: timings[each] for each in eligible}, {t.candidate: cost_of(t) for t in chosen})
        return sorted(order, key=lambda each: loses_somewhere(timings[each], timings.get(self._baseline(each))))

    def _confirm(self, candidate: Candidate) -> Winner | None:
        self.listener.stage(f"Finals: checking {candidate} on unseen samples, in a fresh process")
        folder = self.context.folder / "finals" / candidate.key
        shutil.rmtree(folder, ignore_errors=True)
        is_baseline = self.space.is_baseline(candidate)
        try:
            request = Export(candidate=candidate, folder=folder, original_as_written=self._rewrites_do_harm())
            built = self.child.ask(request, ExportResult, self._timeout(candidate)).built
            figures = self._measure(built, folder, None if is_baseline else self._baseline(candidate))
        except ChildFailure as failure:
            self.notes.append(f"Dropped in the finals: {candidate}: {failure}")
            return None
        violation = worst_violation(figures, self.context.spec)
        trial = next((trial for trial in self.trials if trial.candidate == candidate), None)
        if violation.excess > 1:
            self.notes.append("Dropped in the finals, as " + violation.text + f": {candidate}")
            self._violations.append((violation, candidate))
            if figures.accuracy.worst(self.context.spec.accuracy)[0] > 1:
                self._inexact.add(_arithmetic(candidate))
            elif (
                trial
                and trial.evaluation
                and (expected := resource_violation(trial.evaluation, self.context.spec).excess)
            ):
                self._underestimate = max(self._underestimate, violation.excess / expected)
            return None
        if is_baseline:
            return Winner(
                trial, built, folder, figures.replace(baseline=figures.timing), Speedup(value=1, low=1, high=1)
            )
        return Winner(trial, built, folder, figures, figures.speedup())

    def _measure(self, built: Candidate, folder: Path, baseline: Candidate | None) -> Confirmation:
        self.child.renew(another_may_follow=baseline is not None)
        seconds = self.clock.race_seconds
        spare = self.clock.spare_seconds(finals_cost(self.trials, self.space, seconds, 1)) if baseline else 0
        request = Confirm(
            built=built,
            folder=folder,
            baseline=baseline,
            seconds=seconds,
            spare_seconds=spare,
            seconds_left=self.clock.left + _LEEWAY * self.clock.total,
        )
        try:
            return self.child.ask(request, Confirmation, self._timeout(built, built))
        except ChildFailure as failure:
            # Anything else may be the winner's own fault, which a second try must not wash away.
            known_bad = any(t.candidate == baseline and t.outcome is Outcome.FAILED for t in self.trials)
            if not baseline or not (failure.out_of_memory or known_bad or failure.kind is FailureKind.BASELINE):
                raise
            figures = self._measure(built, folder, None)
            self.notes.append(f"No speed-up is given, since the baseline could not run beside the winner: {failure}")
            return figures

    def _baseline(self, candidate: Candidate) -> Candidate:
        return self.space.baseline(candidate.batch_size, candidate.concurrency)

    def _timeout(self, *candidates: Candidate) -> float:
        slowest = max(trial.seconds for trial in self.trials if trial.evaluation)
        return sum(backend(candidate.backend).build_seconds + 10 * slowest for candidate in candidates)

    def _failure(self) -> EnginetuneError:
        spec = self.context.spec
        rejected = [trial for trial in self.trials if trial.outcome is Outcome.REJECTED]
        violations = self._violations + [
            (worst_violation(t.evaluation, spec), t.candidate) for t in rejected if t.evaluation
        ]
        if violations:
            violation, candidate = min(violations, key=lambda pair: pair[0])
            return LimitsNotMetError(
                f"None of {len(self.trials)} configurations met the limits. The nearest miss was {candidate}: "
                + violation.text
                + ". Loosen that limit, or widen the search or its budget."
            )
        failed = [trial for trial in self.trials if trial.outcome is Outcome.FAILED]
        if failed and failed[0].out_of_memory:
            return OutOfMemoryError(
                f"Nothing could be run: {failed[0].candidate} {failed[0].reason}. "
                "Raise the target's resources.limits.memory, or lower " + spec_field("search.batchSizes") + "."
            )
        cause = self.notes[-1] if self.notes else f"{failed[0].candidate}: {failed[0].reason}" if failed else ""
        return EnginetuneError(f"No configuration could be run on {self.context.device.name}. " + cause)


def _arithmetic(candidate: Candidate) -> tuple[object, ...]:
    return candidate.backend, candidate.precision, candidate.keep
