"""Tells which back ends can still win a search, and which of them have stopped gaining."""

import math
from collections.abc import Collection

from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.tuning.search.opening import ApplyRepair
from enginetune.tuning.search.repairs import Bisection
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.trial import Outcome, Trial, cost_of, ranked

MIN_PATIENCE = 12
# A trial has to beat the best by this much to count as a gain, and to keep the search going.
_GAIN = 0.99
# Other options seldom make a first guess this much faster. One that was left out for its slow build can add more.
_FAR_BEHIND, _SLOW_GUESS_GAIN = 1.7, 1.5
_TIMINGS = 3

Lost = set[tuple[BackendName, Precision]]


def far_behind(space: Space, trials: list[Trial], apply_repair: ApplyRepair) -> Lost:
    """Finds the precisions in which a back end cannot catch up with the leader, now that its first guess has run.

    An inaccurate trial counts with its own time until it is repaired, since a repair can only slow it down. A
    precision that has not been tried is trusted to gain as much as it saves in bytes.
    """
    if not (best := ranked(trials)):
        return set()
    leader = best[0].candidate.backend
    # Trials compare only at one batch size and concurrency, which every back end could change too.
    to_beat = {_load(trial.candidate): cost_of(trial) for trial in reversed(best)}
    unsettled = {each.trial.candidate.backend for each in Bisection(space, trials).investigations() if each.probe}
    lost = set()
    for name in space.branches.keys() - unsettled - {leader}:
        own = [trial for trial in trials if trial.candidate.backend == name]
        tuned = {trial.candidate.precision for trial in own if trial.cost and trial.candidate.options}
        lags = [
            (trial.candidate.precision, cost_of(trial) / to_beat.get(_load(trial.candidate), math.inf))
            for trial in own
            if trial.cost and apply_repair(trial.candidate) == trial.candidate
        ]
        # Without a first guess, a few trials say nothing of what the right options would gain.
        if not (tuned and lags and any(axis.first_guess for axis in space.branches[name].options)):
            continue
        # A slow build is not given up for one timing, which another process may have disturbed.
        if space.branches[name].slow_builds and len(lags) < _TIMINGS and _can_run_otherwise(space, own):
            continue
        limit = _FAR_BEHIND * (_SLOW_GUESS_GAIN if _has_slow_guess_left(space, own) else 1)
        for precision in space.branches[name].precisions:
            hopes = (lag if precision in tuned else lag * _share_of_bytes(precision, tried) for tried, lag in lags)
            if min(hopes) > limit and not _is_owed(space, trials, leader, precision):
                lost.add((name, precision))
    return lost


def still_gaining(space: Space, trials: list[Trial], counted: Collection[Candidate]) -> set[BackendName]:
    """Returns the back ends whose gains are not yet taken to have ended.

    That takes enough trials without a gain for a step along every axis from the best. A back end with slow builds gets
    few of the trials, so only its own count against it.
    """
    best, since = math.inf, list[BackendName]()
    for trial in trials:
        since += [trial.candidate.backend] * (trial.candidate in counted)
        if trial.outcome is Outcome.COMPLETED and cost_of(trial) < _GAIN * best:
            best, since = cost_of(trial), []
    if best == math.inf or len(since) < max(MIN_PATIENCE, sum(len(values) - 1 for values in space.axes.values())):
        return set(space.branches)
    return {
        name
        for name, branch in space.branches.items()
        if branch.slow_builds and since.count(name) < sum(len(branch.values(axis)) - 1 for axis in branch.options)
    }


def _load(candidate: Candidate) -> tuple[int, int]:
    return candidate.batch_size, candidate.concurrency


def _share_of_bytes(precision: Precision, tried: Precision) -> float:
    return min(1, precision.weight_bytes / tried.weight_bytes)


def _can_run_otherwise(space: Space, own: list[Trial]) -> bool:
    tried = {trial.candidate for trial in own}
    return any(each and each not in tried for best in ranked(own)[:1] for each in space.with_same_build(best.candidate))


def _has_slow_guess_left(space: Space, own: list[Trial]) -> bool:
    return any(
        all(trial.candidate.options.get(axis.name) != axis.first_guess for trial in own)
        for axis in space.axes_of(own[0].candidate)
        if axis.first_guess in axis.option.slows_builds
    )


def _is_owed(space: Space, trials: list[Trial], leader: BackendName, precision: Precision) -> bool:
    """True if the job names the precision, no trial has had it, and the leader cannot give it one."""
    return (
        precision in space.named_precisions
        and all(trial.candidate.precision is not precision for trial in trials)
        and not (leader in space.branches and precision in space.branches[leader].precisions)
    )
