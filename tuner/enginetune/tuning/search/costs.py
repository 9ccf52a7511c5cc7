"""Estimates how many seconds a candidate's trial will take, from the trials so far."""

import functools
import math
import statistics

import numpy as np

from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Trial

# No trial is quicker than its rounds through the store.
_LEAST_SECONDS = 0.05
_MAX_FITTED = 100
# Variances of the logarithm of a time: of a back end's level, of one choice's effect, of the error in an effect that
# an option declares, and between equal builds.
_LEVEL, _EFFECT, _DECLARED, _NOISE = 100.0, 0.25, 1.0, 0.03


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
                rest = figures.gate_seconds + figures.measure_seconds
                whole = figures.rewrite_seconds + figures.build_seconds + rest
                if (build := space.build_of(trial.candidate)) not in self._again:
                    self._builds.append((build, max(whole or trial.seconds, _LEAST_SECONDS)))
                self._again[build] = figures.load_seconds + rest if whole else trial.seconds
        self._effects = functools.cache(self._fit)

    def seconds(self, candidate: Candidate) -> float:
        build = self._space.build_of(candidate)
        if build in self._again:
            return max(self._again[build], _LEAST_SECONDS)
        if not (effects := self._effects(build.backend)):
            return max(self._usual, _LEAST_SECONDS) * math.exp(self._declared(build))
        return math.exp(self._declared(build) + sum(effects.get(name, 0) * x for name, x in _features(build).items()))

    def after_build(self, candidate: Candidate) -> float:
        """Estimates the seconds that a trial takes after its build, from the latest trial at its batch size."""
        alike = [seconds for build, seconds in self._again.items() if build.batch_size == candidate.batch_size]
        return alike[-1] if alike else 0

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
