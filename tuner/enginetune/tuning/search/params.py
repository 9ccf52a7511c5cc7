"""Candidates and trials as Optuna sees them: params, a value and constraints."""

from collections.abc import Mapping
from datetime import datetime, timedelta

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.search.space import BACKEND, BATCH, CONCURRENCY, PRECISION, Point, Space
from enginetune.tuning.search.trial import Outcome, Trial

optuna.logging.set_verbosity(optuna.logging.WARNING)

Choices = Mapping[str, tuple[str, ...]]


def choices_in(space: Space) -> dict[str, tuple[str, ...]]:
    """Returns the space's axes with the values of the untuned model, which is tried whatever the job lists."""
    untuned = space.point(space.baseline(space.batch_sizes[0], space.concurrency[0]))
    untuned |= {f"{name}.{o.name}": o.values[0] for name, branch in space.branches.items() for o in branch.options}
    return {axis: tuple(dict.fromkeys([untuned[axis], *values])) for axis, values in space.axes.items()}


def params_of(space: Space, candidate: Candidate, choices: Choices) -> dict[str, str]:
    """Returns a candidate's params, which hold only the options of its own back end."""
    point = space.point(candidate)
    return {axis: value if value in choices[axis] else choices[axis][0] for axis, value in point.items()}


def candidate_of(space: Space, params: Point) -> Candidate:
    """Returns exactly the candidate that the params name, whether or not that is in the space."""
    plain = Candidate(
        backend=BackendName(params[BACKEND]),
        precision=Precision(params[PRECISION]),
        batch_size=int(params[BATCH]),
        concurrency=int(params[CONCURRENCY]),
    )
    values = {axis.name: (params.get(f"{plain.backend}.{axis.name}"), axis.values[0]) for axis in space.axes_of(plain)}
    return plain.replace(options={name: value for name, (value, usual) in values.items() if value and value != usual})


def distributions_of(params: Point, choices: Choices) -> dict[str, BaseDistribution]:
    return {axis: CategoricalDistribution(choices[axis]) for axis in params}


def constraints_of(trial: Trial) -> dict[str, float]:
    """Returns Optuna's constraints, where up to 0 passes. The first release stored only a trial's verdict."""
    if trial.evaluation and not trial.limits:
        return {"limits": float(trial.outcome is Outcome.REJECTED)}
    return {name: excess - 1 for name, excess in trial.limits.items()}


def frozen(trial: Trial, params: Point, choices: Choices, started: datetime | None = None) -> FrozenTrial:
    """Returns the trial as Optuna holds it. `started` is when the search began."""
    result = optuna.trial.create_trial(
        state=TrialState.FAIL if trial.cost is None else TrialState.COMPLETE,
        value=trial.cost,
        params=dict(params),
        distributions=distributions_of(params, choices),
        constraints=constraints_of(trial),
    )
    result.datetime_complete = (started or datetime.now()) + timedelta(seconds=trial.clock)
    result.datetime_start = result.datetime_complete - timedelta(seconds=trial.seconds)
    return result
