"""One worker's part of a search: propose, claim, evaluate, record, until there is a reason to stop."""

import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

from enginetune.api.errors import EnginetuneError
from enginetune.api.messages import spec_field
from enginetune.api.spec import TuningJobSpec
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import BASELINE, backend
from enginetune.child import ChildFailure
from enginetune.device.host import memory_limit
from enginetune.tuning.measure.messages import BUILDING, Evaluate, Evaluation, Repair, Repaired, Rewrite, Rewritten
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.search.budget import Clock, Costs
from enginetune.tuning.search.contenders import MIN_PATIENCE, still_gaining
from enginetune.tuning.search.finalists import FINALISTS, finals_cost
from enginetune.tuning.search.profiler import Evidence
from enginetune.tuning.search.proposer import PROPOSALS, Proposer
from enginetune.tuning.search.repairs import Repairs
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.steadiness import reference_for
from enginetune.tuning.search.study import Claim, Snapshot, Study
from enginetune.tuning.search.trial import Attempt, Observer, Trial, ranked

logger = logging.getLogger(__name__)

_MIN_REPAIR_SECONDS = 3
_FAILURE_LIMIT = 6
# The shares of the time left that a profile may take, and of the budget that a build gets to stop itself in.
_SHARE_FOR_PROFILE, _SHARE_FOR_STOPPING = 0.25, 0.03


class StopReason(Enum):
    """The reason why a search ended. A value completes the sentence "The search ended because"."""

    OUT_OF_TRIALS = spec_field("budget.trials") + " was reached"
    OUT_OF_TIME = spec_field("budget.time") + " was reached"
    NO_MORE_GAINS = "the gains had ended"
    EXHAUSTED = "every configuration was tried"
    NOTHING_RUNS = "no configuration could be run"


@dataclass(frozen=True)
class Stop:
    """The end of one worker's search."""

    reason: StopReason
    left_out: Mapping[Candidate, float] = field(default_factory=dict)
    """The candidates that the opening still held, and the seconds that each would take."""


@dataclass
class SearchLoop:
    """One worker's search loop."""

    spec: TuningJobSpec
    study: Study
    proposer: Proposer
    repairs: Repairs
    child: Supervisor
    clock: Clock
    worker: int
    listener: Observer
    on_snapshot: Callable[[Snapshot], None] = lambda _: None
    after_trial: Callable[[], None] = lambda: None
    examine: Callable[[Trial, list[Trial], float], Evidence | None] = lambda *_: None
    """The callback that profiles one of the trials, if that takes at most so many seconds."""

    def run(self) -> Stop:
        self.study.recover()
        while True:
            snapshot = self.study.snapshot()
            self.clock.catch_up(snapshot.clock)
            self.on_snapshot(snapshot)
            if stop := self._step(snapshot):
                return stop

    def wait_for_others(self) -> Snapshot:
        """Returns the study, once the other workers have finished their trials or seem to be gone."""
        snapshot = self.study.snapshot()
        slowest = max((trial.seconds for trial in snapshot.trials), default=60)
        # The trials so far say nothing of how long another back end takes to build.
        others = {claim.candidate.backend for claim in snapshot.in_flight} - {BASELINE}
        longest_wait = 3 * slowest + 20 + sum(backend(name).build_seconds for name in others)
        deadline = time.monotonic() + min(longest_wait, max(self._seconds_left(snapshot), 2 * slowest))
        while snapshot.in_flight and time.monotonic() < deadline:
            time.sleep(0.25)
            snapshot = self.study.snapshot()
        self.on_snapshot(snapshot)
        if not any(trial.evaluation for trial in snapshot.trials):
            self.study.start_over()
        return snapshot

    def _step(self, snapshot: Snapshot) -> Stop | None:
        proposer = self.proposer.within(snapshot.space)
        trials, taken, evidence = snapshot.trials, snapshot.taken, snapshot.evidence
        apply_repair = functools.partial(self.repairs.apply_repair, found=snapshot.repairs)
        opening = [*snapshot.interrupted, *proposer.opening(trials, taken, apply_repair, evidence)]
        costs = Costs(snapshot.space, trials)
        left_out = {candidate: costs.seconds(candidate) for candidate in opening}
        if len(snapshot.counted) >= self.spec.budget.trials:
            return Stop(StopReason.OUT_OF_TRIALS, left_out)
        if len(trials) >= _FAILURE_LIMIT and not any(trial.evaluation for trial in trials):
            return Stop(StopReason.NOTHING_RUNS)
        # Like the baseline, these run whatever the time, so that there is something to publish.
        for candidate in () if ranked(trials) else proposer.stand_ins(trials, taken, apply_repair):
            if claim := self.study.claim(candidate, self.spec.budget.trials):
                return self._evaluate(claim, snapshot, costs.after_build(candidate), left_out)
        left = self._seconds_left(snapshot) if trials else math.inf
        if left <= 0:
            return Stop(StopReason.OUT_OF_TIME, left_out)
        broken = self.repairs.due(trials, snapshot.repairs, self.worker, proposer.lost(trials, apply_repair))
        if (
            broken
            and left > 2 * _MIN_REPAIR_SECONDS
            and all(costs.seconds(each) > left for each in proposer.before_repairs(trials, taken, apply_repair))
        ):
            self._repair(broken.candidate, left / 2)
            return None
        if (unread := self._to_profile(snapshot)) and (
            found := self.examine(unread, trials, _SHARE_FOR_PROFILE * left)
        ):
            self.study.record_evidence(found)
            return None

        upcoming = [each for each in opening if costs.seconds(each) <= left]
        gaining = still_gaining(snapshot.space, trials, snapshot.counted)
        promising = functools.partial(proposer.promising, trials, taken, apply_repair, evidence, backends=gaining)
        if not upcoming and gaining:
            upcoming = promising(left)
        if not upcoming:
            if opening or (gaining and promising()):
                return Stop(StopReason.OUT_OF_TIME, left_out)
            return Stop(StopReason.EXHAUSTED if gaining == set(snapshot.space.branches) else StopReason.NO_MORE_GAINS)
        # Workers that finish together would all reach for the first, so a loser goes on down the list.
        for candidate in upcoming[:PROPOSALS]:
            if claim := self.study.claim(candidate, self.spec.budget.trials):
                return self._evaluate(claim, snapshot, costs.after_build(candidate), left_out)
        return None

    def _to_profile(self, snapshot: Snapshot) -> Trial | None:
        """Returns this worker's last trial if it is a back end's first tuned one, and a profile could guide it."""
        own = [trial for trial in snapshot.trials if trial.worker == self.worker][-1:]
        if not (self.proposer.is_guided and own and own[0].evaluation and own[0].candidate.options):
            return None
        candidate = own[0].candidate
        if any(each.candidate.backend == candidate.backend for each in snapshot.evidence):
            return None
        return own[0] if any(axis.option.touches for axis in snapshot.space.axes_of(candidate)) else None

    def _evaluate(
        self, claim: Claim, snapshot: Snapshot, after_build: float, left_out: dict[Candidate, float]
    ) -> Stop | None:
        self.listener.stage(f"Trying {claim.candidate}")
        best = ranked(snapshot.trials)[:1]
        slowest = max((trial.seconds for trial in snapshot.trials if trial.evaluation), default=None)
        hung = backend(claim.candidate.backend).build_seconds + (5 * slowest if slowest else self.clock.total)
        # Until there is something to publish, a trial may run past the budget.
        allowed = min(hung, self._seconds_left(snapshot)) if best else hung
        started, rewritten = time.monotonic(), None
        try:
            rewritten = self._rewrite(claim.candidate, snapshot.space, allowed)
            if rewritten.ineffective:
                self.study.record_ineffective(claim.candidate, rewritten.ineffective)
                self.study.withdraw(claim, "some of its options change nothing")
                return None
            seconds = allowed - (time.monotonic() - started)
            request = Evaluate(
                candidate=claim.candidate,
                seconds=self.clock.trial_seconds,
                to_beat=best[0].cost if best else None,
                build_seconds=seconds - after_build,
                reference=reference_for(snapshot.trials, snapshot.space, memory_limit()),
            )
            figures = self.child.ask(request, Evaluation, seconds + _SHARE_FOR_STOPPING * self.clock.total)
            figures = figures.replace(rewrite_seconds=figures.rewrite_seconds + rewritten.seconds)
            attempt = Attempt(evaluation=figures, on_traffic=True, reference=request.reference)
        except ChildFailure as failure:
            if failure.timed_out and allowed < hung:
                self.after_trial()  # What the build had timed or compiled serves the next run.
                self.study.withdraw(claim, "out of time")
                needed = max(left_out.get(claim.candidate, 0), 2 * allowed)
                return Stop(StopReason.OUT_OF_TIME, left_out | {claim.candidate: needed})
            step = failure.step if rewritten else BUILDING
            attempt = Attempt(error=str(failure), log=failure.log, out_of_memory=failure.out_of_memory, step=step)
        except BaseException:
            with suppress(EnginetuneError):  # Without the mark, the next attempt still finds the trial unfinished.
                self.study.withdraw(claim)
            raise
        self.after_trial()
        attempt = attempt.replace(seconds=time.monotonic() - started, clock=self.clock.used)
        self.listener.trial(self.study.finish(claim, attempt))
        return None

    def _rewrite(self, candidate: Candidate, space: Space, seconds: float) -> Rewritten:
        if not space.rewrites_graph(candidate):
            return Rewritten()
        return self.child.ask(Rewrite(candidate=candidate), Rewritten, seconds)

    def _repair(self, candidate: Candidate, seconds: float) -> None:
        self.listener.stage(f"Repairing {candidate.precision}: looking for nodes to keep in higher precision")
        try:
            keep = self.child.ask(Repair(candidate=candidate, seconds=seconds), Repaired, 1.5 * seconds).keep
        except ChildFailure as failure:
            logger.warning("Repairing %s failed: %s", candidate, failure)
            keep = None
        self.study.record_repair(self.repairs.family(candidate), keep)

    def _seconds_left(self, snapshot: Snapshot) -> float:
        # On a short budget, the first few trials are worth more than a race among them.
        count = FINALISTS if len(snapshot.trials) >= MIN_PATIENCE else 1
        return self.clock.left - finals_cost(snapshot.trials, snapshot.space, self.clock.race_seconds, count)
