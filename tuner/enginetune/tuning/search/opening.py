"""The opening of a search: what is worth trying before any sampler is asked, in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from enginetune.api.spec import UNREDUCED, BackendName, Goal, Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.search.budget import Costs
from enginetune.tuning.search.profiler import Evidence
from enginetune.tuning.search.repairs import Bisection
from enginetune.tuning.search.space import BATCH, Space
from enginetune.tuning.search.trial import ACCURACY, Outcome, Trial, cost_of, misses_accuracy, ranked

_LIKELIEST_FIRST = (
    Precision.FP16,
    Precision.TF32,
    Precision.FP32,
    Precision.INT8_WEIGHTS,
    Precision.INT4_WEIGHTS,
    Precision.INT8,
    Precision.BF16,
    Precision.FP8,
)
# A build that takes this many times as long as a trial without one is first made the most of.
_SLOW_BUILD = 5
# Other settings than the first guess carry over to the next precision if they were this much faster.
_LESSON = 1.1
# A trial whose error is below this share of its limit has accuracy to spare.
_SPARE = 0.25

ApplyRepair = Callable[[Candidate], Candidate | None]
"""Gives a candidate the nodes that its precision was repaired with, or None if that is beyond repair."""


@dataclass(frozen=True)
class Opening:
    """The opening, given the trials so far. What it yields may have been tried, or be None."""

    space: Space
    goal: Goal
    trials: list[Trial]
    apply_repair: ApplyRepair
    hints: Sequence[Candidate] = ()
    evidence: Sequence[Evidence] = ()

    @property
    def baseline(self) -> Candidate:
        """The untuned model at the batch size that suits the goal best, among those at which it runs at all."""
        sizes = sorted(self.space.batch_sizes, reverse=self.goal is Goal.THROUGHPUT)
        baselines = [self.space.baseline(size, min(self.space.concurrency)) for size in sizes]
        failed = {trial.candidate for trial in self.trials if trial.outcome is Outcome.FAILED}
        return next((each for each in baselines if each not in failed), baselines[-1])

    def essentials(self) -> Iterator[Candidate | None]:
        """Yields what every sampler needs: the baseline, and what failed the accuracy check, once there is a cure."""
        yield self.baseline
        yield from self.stand_ins()
        yield from (trial.candidate for trial in self.trials if trial.outcome is Outcome.REJECTED)

    def stand_ins(self) -> Iterator[Candidate | None]:
        """Yields what may give the original's answers where the baseline does not."""
        for trial in self.trials:
            if self.space.is_baseline(trial.candidate) and misses_accuracy(trial):
                for axis in self.space.axes_of(trial.candidate):
                    if axis.mends_baseline:
                        yield self.space.changed(trial.candidate, {axis.name: axis.values[-1]})
                if not ranked(self.trials):
                    yield self.space.as_written(trial.candidate)

    def before_repairs(self) -> Iterator[Candidate | None]:
        """Yields what shows who leads. A repair can take half of the time, and is wasted on a back end that loses."""
        space = self.space
        yield from self.essentials()
        for point in map(space.point, self.hints):
            yield space.candidate(point) or space.candidate(point | {BATCH: str(self.baseline.batch_size)})
        waiting = dict.fromkeys(space.branches)
        for precision in self._precisions:
            for name in [name for name in waiting if precision in space.branches[name].precisions]:
                del waiting[name]
                yield self._first_guess(name, precision)
        yield from self._extended_builds()

    def candidates(self) -> Iterator[Candidate | None]:
        space, leaders = self.space, [trial.candidate for trial in ranked(self.trials)[:1]]
        yield from self.before_repairs()
        yield from (each.probe for each in Bisection(space, self.trials).investigations())
        yield from self._without_suspects()
        for leader in filter(self._built_slowly, (trial.candidate for trial in self._leaders().values())):
            yield from space.with_same_build(leader)
        yield from self._first_guesses()
        yield from self._with_less_accuracy()
        yield from self._other_batch_sizes()
        if self.goal is Goal.THROUGHPUT:
            yield from map(space.most_concurrent, leaders)
        yield from self._around_suspects()
        yield from self._thorough_builds()

    @property
    def _precisions(self) -> list[Precision]:
        """All precisions, the likeliest winner first. That is bf16 where there is no fp16, as on most CPUs."""
        has_fp16 = any(Precision.FP16 in branch.precisions for branch in self.space.branches.values())
        return list(dict.fromkeys((Precision.FP16 if has_fp16 else Precision.BF16, *_LIKELIEST_FIRST)))

    def _first_guesses(self) -> Iterator[Candidate | None]:
        # Once a back end's fp16 is accurate and its fastest, what is wider can wait. So can bf16, if builds are slow.
        settled = {name: best for name, best in self._leaders().items() if best.candidate.precision is Precision.FP16}
        slow = {name for name, best in settled.items() if self._built_slowly(best.candidate)}
        half = self._precisions[0]
        for precision in self._precisions:
            waiting = settled.keys() if precision in UNREDUCED else slow if precision is Precision.BF16 else set()
            yield from (self._first_guess(name, precision) for name in self.space.branches if name not in waiting)
            if precision is half:
                yield from self._default_builds(half)

    def _first_guess(self, name: BackendName, precision: Precision) -> Candidate | None:
        """Returns an expert's pick that builds quickly, with what another precision has shown to be better."""
        guess = self._quick_guess(name, precision)
        if not (guess and (lessons := self._lessons(name))):
            return guess
        tried = (trial.candidate for trial in self.trials if trial.candidate.options)
        if any((each.backend, each.precision) == (name, precision) for each in tried):
            return None
        return self.space.changed(guess, lessons)

    def _quick_guess(self, name: BackendName, precision: Precision) -> Candidate | None:
        guess = self.space.first_guess(name, precision, self.baseline.batch_size, self.baseline.concurrency)
        return guess and self.space.quick_to_build(guess)

    def _lessons(self, name: BackendName) -> dict[str, str]:
        """Returns the options by which a back end's best tuned trial has clearly beaten its first guess."""
        tuned = [trial for trial in ranked(self.trials) if trial.candidate.backend == name and trial.candidate.options]
        if not tuned or not (guess := self._quick_guess(name, (best := tuned[0].candidate).precision)):
            return {}
        beaten = [trial for trial in self.trials if trial.candidate.replace(keep=()) == guess]
        if not beaten or min(map(cost_of, beaten)) < _LESSON * cost_of(tuned[0]):
            return {}
        if (best.batch_size, best.concurrency) != (guess.batch_size, guess.concurrency):
            return {}
        axes = [axis for axis in self.space.axes_of(best) if not axis.option.slows_builds]
        return {
            a.name: best.options.get(a.name, a.values[0])
            for a in axes
            if best.options.get(a.name) != guess.options.get(a.name)
        }

    def _default_builds(self, half: Precision) -> Iterator[Candidate]:
        """Yields each back end untuned, in 16 bits if accurate. They show what tuning adds, so no list narrows them."""
        refused = {trial.candidate for trial in self.trials if trial.outcome is not Outcome.COMPLETED}
        for name, branch in self.space.branches.items():
            for precision in () if branch.slow_builds else (half, *UNREDUCED):
                build = precision in branch.precisions and self.apply_repair(
                    self.baseline.replace(backend=name, precision=precision)
                )
                if build and self.space.is_default_build(build) and build not in refused:
                    yield build
                    break

    def _with_less_accuracy(self) -> Iterator[Candidate | None]:
        """Yields the best trial without each option that buys accuracy, if it has that to spare. Each goes once."""
        for best in (trial for trial in ranked(self.trials)[:1] if trial.limits.get(ACCURACY, 0) < _SPARE):
            own, tried = best.candidate, (trial.candidate for trial in self.trials if trial.candidate.options)
            kin = [each for each in tried if (each.backend, each.precision) == (own.backend, own.precision)]
            for axis in self.space.axes_of(own):
                if axis.option.buys_accuracy and all(axis.name in each.options for each in kin):
                    yield self.space.reset(own, [axis.name])

    def _other_batch_sizes(self) -> Iterator[Candidate | None]:
        """Yields each precision at each batch size, since the narrow ones often pay only at large batches."""
        cells = {(trial.candidate.precision, trial.candidate.batch_size) for trial in self.trials}
        for trial in sorted((trial for trial in self.trials if trial.cost), key=cost_of):
            for size in self.space.batch_sizes:
                if (trial.candidate.precision, size) not in cells:
                    cells.add((trial.candidate.precision, size))
                    yield self.space.candidate(self.space.point(trial.candidate) | {BATCH: str(size)})

    def _without_suspects(self) -> Iterator[Candidate | None]:
        """Yields each profiled trial with the options of a slow kind of layer reset, as one may be the cause."""
        for each in self.evidence:
            for kind in each.suspects:
                axes = self.space.axes_of(each.candidate)
                yield self.space.reset(each.candidate, [axis.name for axis in axes if axis.option.touches is kind])

    def _around_suspects(self) -> Iterator[Candidate | None]:
        """Yields the best trial with each untried value of the options that touch a slow kind of layer."""
        for best in ranked(self.trials)[:1]:
            own = [trial.candidate for trial in self.trials if trial.candidate.backend == best.candidate.backend]
            kinds = [k for each in self.evidence if each.candidate.backend == own[0].backend for k in each.suspects]
            for axis in (axis for axis in self.space.axes_of(best.candidate) if axis.option.touches in kinds):
                seen = {each.options.get(axis.name, axis.values[0]) for each in own}
                yield from (self.space.changed(best.candidate, {axis.name: v}) for v in axis.values if v not in seen)

    def _extended_builds(self) -> Iterator[Candidate | None]:
        """Yields each back end's best plain build with a first guess that only adds to it, once for each precision."""
        for leader in sorted(self._leaders().values(), key=cost_of):
            own = [trial for trial in self.trials if trial.candidate.backend == leader.candidate.backend]
            for axis in self.space.axes_of(leader.candidate):
                if axis.option.extends_build and axis.first_guess:
                    done = {trial.candidate.precision for trial in own if axis.name in trial.candidate.options}
                    plain = [trial.candidate for trial in ranked(own) if axis.name not in trial.candidate.options]
                    if plain and plain[0].precision not in done:
                        yield self.space.changed(plain[0], {axis.name: axis.first_guess})

    def _thorough_builds(self) -> Iterator[Candidate | None]:
        """Yields each back end's best with one slow first guess at a time, since together they might never fit."""
        for name, best in self._leaders().items():
            own = [trial.candidate for trial in self.trials if trial.candidate.backend == name]
            for axis in self.space.axes_of(best.candidate):
                guess = axis.first_guess or ""
                if guess in axis.option.slows_builds and all(each.options.get(axis.name) != guess for each in own):
                    yield self.space.changed(best.candidate, {axis.name: guess})

    def _leaders(self) -> dict[BackendName, Trial]:
        return {trial.candidate.backend: trial for trial in reversed(ranked(self.trials))}

    def _built_slowly(self, candidate: Candidate) -> bool:
        if candidate.backend not in self.space.branches:
            return False
        if self.space.branches[candidate.backend].slow_builds:
            return True
        build = self.space.build_of(candidate)
        figures = [t.evaluation for t in self.trials if t.evaluation and self.space.build_of(t.candidate) == build]
        compiling = max(each.build_seconds - each.load_seconds for each in figures)
        return compiling > _SLOW_BUILD * Costs(self.space, self.trials).seconds(candidate)
