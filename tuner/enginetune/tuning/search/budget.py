"""Estimates the seconds of trials and finals, and shares budget.time out between them."""

import functools
import math
import statistics
import time

import numpy as np

from enginetune.api.spec import Budget
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.tuning.measure.messages import Evaluation
from enginetune.tuning.measure.timing import BLOCK_SECONDS, MIN_ROUNDS, SPIN_SECONDS
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Trial

# On a restless host, the few rounds of one race cannot prove even a twofold gain. So this many more are kept in hand.
_LEAST_SPARE = 2

# No trial is quicker than its rounds through the store.
_LEAST_SECONDS = 0.05
_MAX_FITTED = 100
# What is left of a build when the one that it extends is cached.
_SHARE_OF_EXTENSION = 0.5
# Variances of the logarithm of a time: of a back end's level, of one choice's effect, of the error in an effect that
# an option declares, and between equal builds.
_LEVEL, _EFFECT, _DECLARED, _NOISE = 100.0, 0.25, 1.0, 0.03


class Clock:
    """The time that a run has used, over all its attempts."""

    def __init__(self, budget: Budget) -> None:
        self.total = budget.seconds
        self._trials = budget.trials
        self._started = time.monotonic()

    def catch_up(self, used: float) -> None:
        """Accounts for time that an earlier attempt, or another worker, is known to have used."""
        self._started = min(self._started, time.monotonic() - used)

    def set_aside(self, seconds: float) -> None:
        """Keeps part of the budget for work that follows the finals."""
        self.total -= min(seconds, self.total / 4)

    @property
    def used(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.total - self.used

    @property
    def trial_seconds(self) -> float:
        """The most that timing one trial may take."""
        return min(1.0, max(0.2, self.total / 150))

    @property
    def race_seconds(self) -> float:
        """The most that each of the two races of the finals may take. A budget of few trials is a quick look too."""
        return max(0.5, min(5.0, self.total / 30, self._trials / 6))

    def spare_seconds(self, needed: float) -> float:
        """Returns how much longer than planned a race may take, when the work that is left needs this many seconds."""
        return max(_LEAST_SPARE * self.race_seconds, min(8 * self.race_seconds, (self.left - needed) / 2))


def start_up_seconds(trials: list[Trial]) -> float:
    """Estimates the start of a process, from the time of a worker's first trial that its stages leave over."""
    overheads = [
        trial.seconds - (e.rewrite_seconds + e.build_seconds + e.check_seconds + e.measure_seconds)
        for trial in trials
        if (e := trial.evaluation)
    ]
    return max(overheads, default=2.0)


def rounds_cost(entrant: Evaluation) -> float:
    """Returns the least that an entrant adds to a race: untimed calls, a block and a wait in each round."""
    calls = (entrant.timing.latency_ms.p50 + entrant.timing.round_ms) / 1000
    return MIN_ROUNDS * (calls + 1.5 * BLOCK_SECONDS + SPIN_SECONDS)


def race_cost(entrants: list[Trial], trials: list[Trial], seconds: float) -> float:
    """Estimates the seconds that a fresh process takes to load these and race them for `seconds`."""
    evaluations = [trial.evaluation for trial in entrants if trial.evaluation]
    rounds = sum(map(rounds_cost, evaluations))
    return start_up_seconds(trials) + sum(e.load_seconds for e in evaluations) + max(seconds, rounds)


def confirmation_cost(winner: Trial, baseline: Trial, trials: list[Trial], seconds: float) -> float:
    check = winner.evaluation.check_seconds if winner.evaluation else 0
    if winner is baseline:
        return race_cost([winner], trials, seconds) + 2 * check
    # An engine with CUDA graphs has more variants to capture and to check than its trial had.
    has_graphs = CUDA_GRAPH.is_set_in(winner.candidate.options)
    variants = winner.evaluation.load_seconds + check if winner.evaluation and has_graphs else 0
    return race_cost([winner, baseline], trials, (1 + _LEAST_SPARE) * seconds) + 2 * check + variants


def failure_cost(finalist: Trial) -> float:
    """Estimates the seconds of a confirmation that ends with a failed accuracy check."""
    return finalist.evaluation.load_seconds + 2 * finalist.evaluation.check_seconds if finalist.evaluation else 0


class Costs:
    """A regression of each back end's trial times, in which every choice that needs a build is a factor."""

    def __init__(self, space: Space, trials: list[Trial]) -> None:
        self._space = space
        self._usual = statistics.median([trial.seconds for trial in trials] or [0])
        self._again: dict[Candidate, float] = {}
        self._builds: list[tuple[Candidate, float]] = []
        for trial in trials:
            if figures := trial.evaluation:
                # The stages leave out the start of a process. A trial that has none recorded is taken whole.
                rest = figures.check_seconds + figures.measure_seconds
                whole = figures.rewrite_seconds + figures.build_seconds + rest
                if (build := space.build_of(trial.candidate)) not in self._again:
                    seconds = max(whole or trial.seconds, _LEAST_SECONDS)
                    self._builds.append((build, seconds / self._share_to_build(build)))
                self._again[build] = figures.load_seconds + rest if whole else trial.seconds
        self._effects = functools.cache(self._fit)

    def seconds(self, candidate: Candidate) -> float:
        build = self._space.build_of(candidate)
        if build in self._again:
            return max(self._again[build], _LEAST_SECONDS)
        if not (effects := self._effects(build.backend)):
            return max(self._usual, _LEAST_SECONDS) * math.exp(self._declared(build))
        whole = math.exp(self._declared(build) + sum(effects.get(name, 0) * x for name, x in _features(build).items()))
        return whole * self._share_to_build(build)

    def after_build(self, candidate: Candidate) -> float:
        """Estimates the seconds that a trial takes after its build, from the latest trial at its batch size."""
        alike = [seconds for build, seconds in self._again.items() if build.batch_size == candidate.batch_size]
        return alike[-1] if alike else 0

    def _share_to_build(self, build: Candidate) -> float:
        plain = build.without([axis.name for axis in self._space.axes_of(build) if axis.option.extends_build])
        return _SHARE_OF_EXTENSION if plain in self._again else 1

    def _declared(self, build: Candidate) -> float:
        axes = self._space.axes_of(build)
        return sum(math.log(axis.option.slows_builds.get(build.options.get(axis.name, ""), 1)) for axis in axes)

    def _fit(self, backend: str) -> dict[str, float]:
        builds = [pair for pair in self._builds if pair[0].backend == backend][-_MAX_FITTED:]
        if not builds:
            return {}
        rows = [_features(build) for build, _ in builds]
        names = list(dict.fromkeys(name for row in rows for name in row))
        features = np.array([[row.get(name, 0) for name in names] for row in rows])
        surprise = np.array([math.log(seconds) - self._declared(build) for build, seconds in builds])
        declared = {f"{a.name}={value}" for a in self._space.axes_of(builds[0][0]) for value in a.option.slows_builds}
        prior = np.diag([_NOISE / (_DECLARED if name in declared else _EFFECT if name else _LEVEL) for name in names])
        return dict(zip(names, np.linalg.solve(features.T @ features + prior, features.T @ surprise), strict=True))


def _features(build: Candidate) -> dict[str, float]:
    """Returns the regression's inputs. The feature without a name is the back end's level."""
    chosen = {f"{name}={value}": 1.0 for name, value in build.options.items()}
    return {"": 1.0, str(build.precision): 1.0, "batch": math.log(build.batch_size), **chosen}
