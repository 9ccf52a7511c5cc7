"""Chooses the next candidates: those of the opening, and then those of an Optuna sampler."""

import copy
import functools
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Self

import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from enginetune.api.spec import BackendName, Goal, Precision, SamplerName
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.search.budget import Costs
from enginetune.tuning.search.contenders import Lost, far_behind
from enginetune.tuning.search.opening import ApplyRepair, Opening
from enginetune.tuning.search.params import choices_in, frozen, params_of
from enginetune.tuning.search.profiler import Evidence
from enginetune.tuning.search.repairs import Bisection
from enginetune.tuning.search.sampler import MAX_ENUMERATED, GuidedSampler
from enginetune.tuning.search.space import BACKEND, Space
from enginetune.tuning.search.trial import Trial, is_safe, misses_accuracy, ranked

PROPOSALS = 2
"""A worker gets its first choice, and one to fall back on if another worker claims that first."""
# Optuna's own samplers repeat themselves. After this many draws, what they have missed is taken at random.
_MAX_DRAWS = 20
_BITS = {Precision.FP32: 32, Precision.TF32: 19, Precision.FP16: 16, Precision.BF16: 16}


class Proposer:
    """Ranks the candidates that have not been tried."""

    def __init__(
        self, space: Space, goal: Goal, seed: int, hints: Sequence[Candidate] = (), sampler: SamplerName | None = None
    ) -> None:
        """Takes as `hints` the winners of earlier studies of this architecture on this device."""
        self._space, self._goal, self._hints = space, goal, hints
        self._sampler = sampler or SamplerName.GUIDED
        self._random = random.Random(seed)
        self._choices = choices_in(space)

    def within(self, space: Space) -> Self:
        """Returns a proposer for a narrower space with the same axes, which continues this one's random numbers."""
        narrowed = copy.copy(self)
        narrowed._space = space
        return narrowed

    @property
    def is_guided(self) -> bool:
        return self._sampler is SamplerName.GUIDED

    def opening(
        self, trials: list[Trial], taken: set[Candidate], apply_repair: ApplyRepair, evidence: Sequence[Evidence] = ()
    ) -> list[Candidate]:
        """Lists what is worth trying whatever a sampler would say, in order."""
        opening = Opening(self._space, self._goal, trials, apply_repair, self._hints, evidence)
        candidates = opening.candidates() if self.is_guided else opening.essentials()
        return list(_usable(candidates, self._judge(trials, taken, apply_repair)))

    def before_repairs(self, trials: list[Trial], taken: set[Candidate], apply_repair: ApplyRepair) -> list[Candidate]:
        """Lists the start of the opening, for which a repair has to wait."""
        opening = Opening(self._space, self._goal, trials, apply_repair, self._hints)
        candidates = opening.before_repairs() if self.is_guided else opening.essentials()
        return list(_usable(candidates, self._judge(trials, taken, apply_repair)))

    def stand_ins(self, trials: list[Trial], taken: set[Candidate], apply_repair: ApplyRepair) -> list[Candidate]:
        """Lists what is left to try in place of a baseline whose answers are wrong."""
        candidates = Opening(self._space, self._goal, trials, apply_repair).stand_ins()
        return list(_usable(candidates, self._judge(trials, taken, apply_repair)))

    def lost(self, trials: list[Trial], apply_repair: ApplyRepair) -> Lost:
        """Returns each back end and precision that gets no more trials or repairs, as it is too far behind."""
        return far_behind(self._space, trials, apply_repair) if self.is_guided else set()

    def promising(
        self,
        trials: list[Trial],
        taken: set[Candidate],
        apply_repair: ApplyRepair,
        evidence: Sequence[Evidence] = (),
        seconds: float = math.inf,
        backends: Collection[BackendName] | None = None,
    ) -> list[Candidate]:
        """Lists the sampler's next few candidates that take at most `seconds`. It is empty if none is left."""
        costs, judge = Costs(self._space, trials), self._judge(trials, taken, apply_repair)

        def affordable(candidate: Candidate) -> Candidate | None:
            repaired = judge(candidate) if backends is None or candidate.backend in backends else None
            return repaired if repaired and costs.seconds(repaired) <= seconds else None

        # Optuna's study is made anew, as the verdict on a trial can change: one from before its precision was
        # repaired says nothing about the repaired graph.
        study = optuna.create_study(sampler=self._new_sampler(costs, affordable, evidence))
        study.add_trials(
            frozen(trial, params_of(self._space, trial.candidate, self._choices), self._choices)
            for trial in trials
            if apply_repair(trial.candidate) in (trial.candidate, None)
        )
        draws = (self._draw(study.ask()) for _ in range(_MAX_DRAWS))
        if found := list(itertools.islice(_usable(draws, affordable), PROPOSALS if self.is_guided else 1)):
            return found
        samples = (self._space.sample(self._random) for _ in range(_MAX_DRAWS))
        rest = self._space.everything(MAX_ENUMERATED) or list(filter(None, samples))
        return list(itertools.islice(_usable(self._random.sample(rest, len(rest)), affordable), 1))

    def _new_sampler(
        self, costs: Costs, usable: Callable[[Candidate], Candidate | None], evidence: Sequence[Evidence]
    ) -> BaseSampler:
        seed = self._random.randrange(2**31)
        if self._sampler is SamplerName.TPE:
            return TPESampler(seed=seed)
        if self._sampler is SamplerName.RANDOM:
            return RandomSampler(seed)
        likely = [
            f"{each.candidate.backend}.{axis.name}"
            for each in evidence
            for axis in self._space.axes_of(each.candidate)
            if axis.option.touches in each.heavy
        ]
        return GuidedSampler(
            self._space, seed, lambda c: costs.seconds(usable(c) or c), lambda c: bool(usable(c)), likely
        )

    def _draw(self, trial: optuna.Trial) -> Candidate | None:
        name = trial.suggest_categorical(BACKEND, self._choices[BACKEND])
        own = (axis for axis in self._choices if "." not in axis or axis.startswith(f"{name}."))
        return self._space.candidate({axis: str(trial.suggest_categorical(axis, self._choices[axis])) for axis in own})

    def _judge(
        self, trials: list[Trial], taken: set[Candidate], apply_repair: ApplyRepair
    ) -> Callable[[Candidate], Candidate | None]:
        """Gives a candidate as it would be tried, or None if it has been, or is sure to fail or to lose."""
        bisection, dominated = Bisection(self._space, trials), self._dominated(trials) if self.is_guided else set()
        lost = self.lost(trials, apply_repair)

        @functools.cache
        def judge(candidate: Candidate) -> Candidate | None:
            if (candidate.backend, candidate.precision) in dominated and not self._space.is_baseline(candidate):
                return None
            if (candidate.backend, candidate.precision) in lost and not self._is_for_comparison(candidate):
                return None
            repaired = apply_repair(candidate)
            return None if not repaired or repaired in taken or bisection.is_doomed(repaired) else repaired

        return judge

    def _is_for_comparison(self, candidate: Candidate) -> bool:
        """True for the baseline and a quickly built default, which the report compares the winner with."""
        is_quick = not self._space.branches[candidate.backend].slow_builds
        return self._space.is_baseline(candidate) or (is_quick and self._space.is_default_build(candidate))

    def _dominated(self, trials: list[Trial]) -> set[tuple[str, Precision]]:
        """Finds the floats that are wider than a back end's fastest, if that is well within the limits.

        It adds bf16 where that has missed the accuracy limits which fp16 meets.
        """
        floats = [trial for trial in ranked(trials) if trial.candidate.precision in _BITS]
        passed = {(trial.candidate.backend, trial.candidate.precision) for trial in floats}
        too_coarse = {
            (trial.candidate.backend, Precision.BF16)
            for trial in trials
            if trial.candidate.precision is Precision.BF16
            and misses_accuracy(trial)
            and (trial.candidate.backend, Precision.FP16) in passed
            and Precision.BF16 not in self._space.named_precisions
        }
        return (too_coarse - passed) | {
            (name, precision)
            for name, best in {trial.candidate.backend: trial for trial in reversed(floats)}.items()
            for precision, bits in _BITS.items()
            if is_safe(best)
            and bits > _BITS[best.candidate.precision]
            and precision not in self._space.named_precisions
        }


def _usable(
    candidates: Iterable[Candidate | None], judge: Callable[[Candidate], Candidate | None]
) -> Iterator[Candidate]:
    seen = set()
    for candidate in candidates:
        if candidate and (usable := judge(candidate)) and usable not in seen:
            seen.add(usable)
            yield usable
