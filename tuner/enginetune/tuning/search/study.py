"""The Optuna study that all workers of a target share, and how they keep out of each other's way."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.trial import FrozenTrial, TrialState

from enginetune.api.base import fingerprint
from enginetune.api.spec import TuningJobSpec
from enginetune.backends.options.candidate import Candidate
from enginetune.store.journal import ObjectJournal
from enginetune.store.objects import Store
from enginetune.tuning.search.params import choices_in, constraints_of, distributions_of, params_of
from enginetune.tuning.search.profiler import Evidence
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.steadiness import steadied
from enginetune.tuning.search.trial import Attempt, Outcome, Trial, comparable, judge

STUDY_NAME = "search"
# A trial that ends without an attempt counts for nothing, and says why under this attribute. Studies store the
# two marks after which a candidate is tried again.
_WITHDRAWN = "withdrawn"
_DIED, _INTERRUPTED = "its worker died", "interrupted"
# Once may be a preemption. Twice on one candidate is taken to be that candidate's doing.
_MAX_DEATHS = 2
# Attributes of the study.
_FIRST = "first trial that counts"
_REPAIR = "repair "
_INEFFECTIVE = "idle "
_EVIDENCE = "profile "


@dataclass(frozen=True)
class Claim:
    """A trial in flight."""

    number: int
    worker: int
    candidate: Candidate
    counts: bool = True
    """True if the trial uses up budget.trials. A trial from when the job searched another space does not."""


@dataclass(frozen=True)
class Snapshot:
    """The study at one moment, as far as it lies within the job's space."""

    space: Space
    """The job's space, without the options that have proved ineffective so far."""
    trials: list[Trial]
    in_flight: list[Claim]
    interrupted: list[Candidate]
    """The candidates whose trials were begun but not finished, and that have not been tried since."""
    repairs: dict[str, Any]
    counted: set[Candidate]
    """The finished and running trials that use up budget.trials."""
    clock: float
    """The seconds of this run's budget that are known to be used."""
    evidence: list[Evidence] = field(default_factory=list)

    @property
    def taken(self) -> set[Candidate]:
        return {trial.candidate for trial in self.trials} | {claim.candidate for claim in self.in_flight}


class Study:
    """One worker's view of the shared study: it claims, finishes and reads trials."""

    def __init__(self, store: Store, prefix: str, space: Space, spec: TuningJobSpec, run: str, worker: int) -> None:
        """Opens the study. `run` tells this spec's trials from those of the job's earlier specs, which are reused."""
        self._storage = JournalStorage(ObjectJournal(store, prefix))
        self._study = optuna.create_study(
            study_name=STUDY_NAME, storage=self._storage, direction="minimize", load_if_exists=True
        )
        self._id = self._storage.get_study_id_from_name(STUDY_NAME)
        self._choices = choices_in(space)
        self._space, self._spec, self._run, self._worker = space, spec, run, worker
        self._space_key = fingerprint(space.axes)
        self._claims: dict[int, Claim | None] = {}
        self._judged: dict[int, Trial] = {}

    def snapshot(self) -> Snapshot:
        trials, in_flight, interrupted, clock = [], [], [], 0.0
        # The trials first: what makes one of them belong to the space was recorded before it.
        everything = self._storage.get_all_trials(self._id, deepcopy=False)
        attributes = self._storage.get_study_user_attrs(self._id)
        ineffective = frozenset(tuple(fact) for name, fact in attributes.items() if name.startswith(_INEFFECTIVE))
        self._space = replace(self._space, ineffective=ineffective)
        for frozen in everything[attributes.get(_FIRST, 0) :]:
            if not (claim := self._claim_of(frozen)):
                continue
            ours = frozen.user_attrs["run"] == self._run
            # The attempt is written before the state, so it alone says that a trial has finished.
            if "attempt" in frozen.user_attrs:
                trial = self._trial_of(frozen, claim)
                if ours:
                    clock = max(clock, trial.clock)
                # A changed spec may have cured a failure, by giving more memory or another image.
                if ours or trial.evaluation:
                    trials.append(trial)
            elif frozen.state is TrialState.RUNNING and ours:
                in_flight.append(claim)
            elif frozen.user_attrs.get(_WITHDRAWN) in (_DIED, _INTERRUPTED):
                interrupted.append(claim.candidate)
        # A repair that failed is marked with its run. Another run, with more time perhaps, may try again.
        repairs = {
            name.removeprefix(_REPAIR): None if keep == self._run else keep
            for name, keep in attributes.items()
            if name.startswith(_REPAIR) and (keep == self._run or not isinstance(keep, str))
        }
        claims = [*(self._claims[trial.number] for trial in trials), *in_flight]
        counted = {claim.candidate for claim in claims if claim and claim.counts}
        profiles = (Evidence.model_validate(value) for name, value in attributes.items() if name.startswith(_EVIDENCE))
        evidence = [each for each in profiles if self._space.holds(each.candidate)]
        trials = steadied(comparable(trials, goal := self._spec.objective.goal), self._space, goal)
        snapshot = Snapshot(self._space, trials, in_flight, [], repairs, counted, clock, evidence)
        taken = snapshot.taken
        # An option of an interrupted trial may since have proved ineffective.
        spelled = (self._space.respelled(candidate).replace(keep=candidate.keep) for candidate in interrupted)
        return replace(snapshot, interrupted=[candidate for candidate in spelled if candidate not in taken])

    def recover(self) -> None:
        """Settles the trial that this worker's predecessor had in flight."""
        snapshot = self.snapshot()
        frozen = self._storage.get_all_trials(self._id, deepcopy=False)
        died = [self._claim_of(trial) for trial in frozen if trial.user_attrs.get(_WITHDRAWN) == _DIED]
        for claim in snapshot.in_flight:
            if claim.worker != self._worker:
                continue
            if sum(1 for other in died if other and other.candidate == claim.candidate) + 1 < _MAX_DEATHS:
                self.withdraw(claim, _DIED)
            else:
                self.finish(claim, Attempt(error="its worker died twice while running it", clock=snapshot.clock))

    def claim(self, candidate: Candidate, limit: int) -> Claim | None:
        """Begins a trial, unless another worker was first with this candidate or with the last of `limit` trials.

        The journal gives all workers one order of trials, so they agree on who was first.
        """
        params = params_of(self._space, candidate, self._choices)
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=params,
            distributions=distributions_of(params, self._choices),
            user_attrs={
                "candidate": candidate.to_wire(),
                "worker": self._worker,
                "run": self._run,
                "space": self._space_key,
            },
        )
        template.datetime_start = datetime.now()
        number = self._storage.get_trial(self._storage.create_new_trial(self._id, template)).number
        claim = Claim(number, self._worker, candidate)
        snapshot = self.snapshot()
        others: list[Trial | Claim] = [*snapshot.trials, *snapshot.in_flight]
        earlier = [other.candidate for other in others if other.number < number]
        if candidate in earlier or len(snapshot.counted.intersection(earlier)) >= limit:
            self.withdraw(claim, "another worker was first")
            return None
        return claim

    def finish(self, claim: Claim, attempt: Attempt) -> Trial:
        trial = judge(claim.number, claim.worker, claim.candidate, attempt, self._spec)
        self._end(claim, "attempt", attempt.to_wire(), trial)
        return trial

    def withdraw(self, claim: Claim, why: str = _INTERRUPTED) -> None:
        self._end(claim, _WITHDRAWN, why, None)

    def record_repair(self, family: str, keep: tuple[str, ...] | None) -> None:
        self._storage.set_study_user_attr(self._id, _REPAIR + family, self._run if keep is None else keep)

    def record_ineffective(self, candidate: Candidate, options: Iterable[str]) -> None:
        """Takes options whose passes changed nothing out of the space, for the candidate's back end and precision."""
        for name in options:
            fact = [candidate.backend.value, candidate.precision.value, name]
            self._storage.set_study_user_attr(self._id, _INEFFECTIVE + " ".join(fact), fact)

    def record_evidence(self, evidence: Evidence) -> None:
        self._storage.set_study_user_attr(self._id, _EVIDENCE + evidence.candidate.backend, evidence.to_wire())

    def start_over(self) -> None:
        """Discounts all trials so far. When nothing ran, the fault is the machine's, and must not outlive the cure."""
        self._storage.set_study_user_attr(self._id, _FIRST, self._storage.get_n_trials(self._id))

    def _end(self, claim: Claim, name: str, value: object, trial: Trial | None) -> None:
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._id, claim.number)
        try:
            self._storage.set_trial_user_attr(trial_id, name, value)
            if trial is None or trial.cost is None:
                self._storage.set_trial_state_values(trial_id, TrialState.FAIL)
                return
            for limit, excess in constraints_of(trial).items():
                optuna.Trial(self._study, trial_id).set_constraint(limit, excess)
            self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, [trial.cost])
        except optuna.exceptions.UpdateFinishedTrialError:
            pass  # This worker's replacement started before it had gone, and has settled the trial.

    def _claim_of(self, frozen: FrozenTrial) -> Claim | None:
        if frozen.number not in self._claims:
            candidate = Candidate.model_validate(frozen.user_attrs["candidate"])
            # Within one run, the space differs only if an upgrade of enginetune has added options.
            counts = frozen.user_attrs["space"] == self._space_key or frozen.user_attrs["run"] == self._run
            claim = Claim(frozen.number, frozen.user_attrs["worker"], candidate, counts)
            self._claims[frozen.number] = claim if self._space.holds(candidate) else None
        return self._claims[frozen.number]

    def _trial_of(self, frozen: FrozenTrial, claim: Claim) -> Trial:
        if claim.number not in self._judged:
            attempt = Attempt.model_validate(frozen.user_attrs["attempt"])
            self._judged[claim.number] = judge(claim.number, claim.worker, claim.candidate, attempt, self._spec)
        return self._judged[claim.number]


def check_study(store: Store, prefix: str) -> None:
    """Raises DamagedStateError unless all that a stored study holds can be read."""

    def read(storage: JournalStorage) -> None:
        study = storage.get_study_id_from_name(STUDY_NAME)
        for name, value in storage.get_study_user_attrs(study).items():
            if name.startswith(_EVIDENCE):
                Evidence.model_validate(value)
        for trial in storage.get_all_trials(study, deepcopy=False):
            if missing := {"candidate", "run", "space", "worker"} - trial.user_attrs.keys():
                raise KeyError(*missing)
            Candidate.model_validate(trial.user_attrs["candidate"])
            if "attempt" in trial.user_attrs:
                Attempt.model_validate(trial.user_attrs["attempt"])

    ObjectJournal(store, prefix).check(read)


def last_run(store: Store, prefix: str) -> tuple[str, datetime, list[Trial]] | None:
    """Returns the name, the end and the trials of a stored study's latest run, as they were judged at the time.

    The first release stored no verdict, so there a trial that ran counts as within the limits.
    """
    check_study(store, prefix)
    storage = JournalStorage(ObjectJournal(store, prefix))
    stored = storage.get_all_trials(storage.get_study_id_from_name(STUDY_NAME), deepcopy=False)
    if not (finished := [each for each in stored if "attempt" in each.user_attrs and each.datetime_complete]):
        return None
    trials = []
    for each in finished:
        attempt = Attempt.model_validate(each.user_attrs["attempt"])
        missed = [name for name, excess in each.constraints.items() if excess > 0]
        trials.append(
            Trial(
                number=each.number,
                worker=each.user_attrs["worker"],
                candidate=Candidate.model_validate(each.user_attrs["candidate"]),
                outcome=Outcome.FAILED if each.value is None else Outcome.REJECTED if missed else Outcome.COMPLETED,
                reason=f"outside {' and '.join(missed)}" if missed else attempt.error,
                cost=each.value,
                limits={name: excess + 1 for name, excess in each.constraints.items()},
                **dict(attempt),
            )
        )
    assert finished[-1].datetime_complete
    return finished[-1].user_attrs["run"], finished[-1].datetime_complete, trials
