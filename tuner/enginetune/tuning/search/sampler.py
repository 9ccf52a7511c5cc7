"""The guided sampler: an Optuna sampler that picks the most expected gain for each second that a trial takes."""

import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial

from enginetune.backends.options.candidate import Candidate
from enginetune.model.prepared import Array
from enginetune.tuning.search.params import candidate_of, choices_in, distributions_of, params_of
from enginetune.tuning.search.space import BACKEND, BATCH, CONCURRENCY, PRECISION, Space

MAX_ENUMERATED = 2000
_BASICS = {BACKEND, PRECISION, BATCH, CONCURRENCY}
_MAX_FITTED = 100
_PARENTS = 3
_CROSSINGS = 6
_RANDOM_DRAWS = 40
# How much an axis is taken to matter, until the trials tell.
_WEIGHT_OF_BASICS, _WEIGHT_OF_LIKELY, _WEIGHT_OF_OTHERS = 0.5, 0.25, 0.08
# The Gaussian process: its noise, the factor by which a weight is varied, and the width of a weight's prior.
_NOISE = 0.02
_STEP = 3.0
_PRIOR_WIDTH = 1.3


class GuidedSampler(BaseSampler):
    """Samples from a search space, for a study that minimizes. It repeats no trial while there are others to try."""

    def __init__(
        self,
        space: Space,
        seed: int,
        seconds: Callable[[Candidate], float] = lambda _: 1,
        allows: Callable[[Candidate], bool] = lambda _: True,
        likely: Collection[str] = (),
    ) -> None:
        """Takes as `seconds` an estimate of a trial's time, and as `likely` the axes that are known to matter."""
        self._space, self._seconds, self._allows = space, seconds, allows
        self._choices = choices_in(space)
        self._random, self._fallback = random.Random(seed), RandomSampler(seed)
        likely = {*likely, *space.first_guesses}
        self._weights = np.array(
            [
                _WEIGHT_OF_BASICS if axis in _BASICS else _WEIGHT_OF_LIKELY if axis in likely else _WEIGHT_OF_OTHERS
                for axis in self._choices
            ]
        )
        self._ranking: tuple[int, list[Candidate]] = (-1, [])

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return distributions_of(dict.fromkeys(self._choices, ""), self._choices)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        others = (each for each in study.get_trials(deepcopy=False) if each.params.keys() >= _BASICS)
        trials = [(candidate_of(self._space, each.params), each) for each in others if each.number != trial.number]
        taken = {candidate for candidate, _ in trials}
        finished = [pair for pair in trials if pair[1].state.is_finished()]
        if self._ranking[0] != len(finished):
            self._ranking = len(finished), self._rank(finished, taken)
        best = next((candidate for candidate in self._ranking[1] if candidate not in taken), None)
        return params_of(self._space, best, self._choices) if best else {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._fallback.sample_independent(study, trial, param_name, param_distribution)

    def _rank(self, trials: list[tuple[Candidate, FrozenTrial]], taken: set[Candidate]) -> list[Candidate]:
        def untried(candidates: Iterable[Candidate | None]) -> list[Candidate]:
            return [each for each in dict.fromkeys(candidates) if each and each not in taken and self._allows(each)]

        timed = sorted((pair for pair in trials if pair[1].value), key=lambda pair: pair[1].value or 0)[:_MAX_FITTED]
        parents = [candidate for candidate, trial in timed if _is_feasible(trial)] or [pair[0] for pair in timed]
        pool = untried(self._pool(parents[:_PARENTS])) or untried(self._space.everything(MAX_ENUMERATED) or [])
        if len(pool) < 2 or len(timed) < 2:
            return sorted(pool, key=self._seconds)
        return [pool[index] for index in np.argsort(-self._promise(pool, trials[-_MAX_FITTED:], timed), kind="stable")]

    def _pool(self, parents: list[Candidate]) -> Iterator[Candidate | None]:
        for parent in parents:
            yield from self._space.neighbours(parent)
        # A cross joins the good choices of several trials, which no single step from one reaches.
        points = [self._space.point(parent) for parent in parents]
        for _ in range(_CROSSINGS if len(points) > 1 else 0):
            yield self._space.candidate({a: self._random.choice(points).get(a, v) for a, v in points[0].items()})
        yield from (self._space.sample(self._random) for _ in range(_RANDOM_DRAWS))

    def _promise(
        self,
        pool: list[Candidate],
        trials: list[tuple[Candidate, FrozenTrial]],
        timed: list[tuple[Candidate, FrozenTrial]],
    ) -> Array:
        untried = self._encode(pool)
        tried, measured = (self._encode(candidate for candidate, _ in pairs) for pairs in (trials, timed))
        costs = np.array([trial.value for _, trial in timed])
        # Far behind is all the same, so large gaps are squeezed to let small ones near the best show.
        behind = np.log1p(np.log(costs / costs[0]) / 0.25)
        within = [gap for gap, (_, trial) in zip(behind, timed, strict=True) if _is_feasible(trial)]
        speed = predict(measured, behind, untried, self._weights, least_spread=0.1)
        passed = np.array([float(_is_feasible(trial)) for _, trial in trials])
        chance = np.clip(predict(tried, passed, untried, self._weights, least_spread=0.3).mean, 0.03, 1)
        gain = speed.expected_gain(min(within)) if within else speed.deviation
        promise: Array = gain * chance**2 / np.array([self._seconds(candidate) for candidate in pool])
        return promise

    def _encode(self, candidates: Iterable[Candidate]) -> Array:
        points = map(self._space.point, candidates)
        return np.array([[v.index(p[a]) if p.get(a) in v else -1 for a, v in self._choices.items()] for p in points])


def _is_feasible(trial: FrozenTrial) -> bool:
    return trial.value is not None and all(value <= 0 for value in trial.constraints.values())


@dataclass(frozen=True)
class Prediction:
    """The predicted mean and deviation for each candidate."""

    mean: Array
    deviation: Array

    def expected_gain(self, best: float) -> Array:
        """Returns how far below `best` each candidate is expected to land, counting a miss as zero."""
        z = (best - self.mean) / self.deviation
        below = 0.5 * np.array([math.erfc(-value / math.sqrt(2)) for value in z])
        gain: Array = self.deviation * (z * below + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        return gain


def predict(tried: Array, values: Array, untried: Array, weights: Array, *, least_spread: float) -> Prediction:
    """Predicts a figure of untried candidates from tried ones, by a Gaussian process over categorical choices.

    Rows are candidates, and columns the index of their choice on each axis.

    `weights` guesses how much each axis matters. Most options turn out not to matter at all, so the weights are
    refitted: that is what lets a few dozen trials cover thousands of candidates.
    """
    centre, scale = float(values.mean()), max(float(values.std()), least_spread)
    targets = (values - centre) / scale
    differs = (tried[:, None, :] != tried[None, :, :]).astype(float)
    weights = _refit(differs, targets, weights)
    inverse = np.linalg.inv(_kernel(differs @ weights, weights) + _NOISE * np.eye(len(tried)))
    cross = _kernel((untried[:, None, :] != tried[None, :, :]) @ weights, weights)
    variance = _kernel(np.zeros(1), weights) - ((cross @ inverse) * cross).sum(axis=1)
    return Prediction(centre + scale * (cross @ inverse @ targets), scale * np.sqrt(np.maximum(variance, 1e-6)))


def _kernel(distance: Array, weights: Array) -> Array:
    # Options mostly add up, which the linear part says; the other lets them depend on each other.
    kernel: Array = np.exp(-distance) + (weights.sum() - distance)
    return kernel


def _refit(differs: Array, targets: Array, guess: Array) -> Array:
    def score(weights: Array) -> float:
        lower = np.linalg.cholesky(_kernel(differs @ weights, weights) + _NOISE * np.eye(len(targets)))
        misfit = np.square(np.linalg.solve(lower, targets)).sum()
        surprise = np.square(np.log(weights / guess) / _PRIOR_WIDTH).sum()
        return float(misfit + 2 * np.log(lower.diagonal()).sum() + surprise)

    weights, best = guess, score(guess)
    for axis in np.tile(np.flatnonzero(differs.any(axis=(0, 1))), 2):
        for factor in (1 / _STEP, _STEP):
            changed = weights.copy()
            changed[axis] *= factor
            if (value := score(changed)) < best:
                weights, best = changed, value
                break
    return weights
