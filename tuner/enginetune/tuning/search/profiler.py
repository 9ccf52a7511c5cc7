"""Profiles a trial, and finds the kinds of layer whose options are worth trying first."""

import logging
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

from enginetune.api.base import Record
from enginetune.api.figures import LayerTime
from enginetune.api.spec import DeviceKind
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import LayerKind, layer_kind
from enginetune.child import ChildFailure
from enginetune.tuning.measure.messages import Count, OperationCount, Profile, Profiled
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.search.budget import start_up_seconds
from enginetune.tuning.search.trial import Trial

logger = logging.getLogger(__name__)

SMALL_MODEL_BYTES = 2**20
"""The least weights for which a profile is taken. Below that, a call's time is mostly the runtime's own."""


# Below this share of the time, even a perfect kernel would gain little.
_WORTHWHILE = 0.2
# A kind is suspect if its share of the time is this many times its share of the operations.
_UNEXPLAINED = 3
# So is one that has a layer with this many times the time of the model's average layer.
_OUTSIZED = 10


class Evidence(Record):
    """The kinds of layer that stand out in the profile of one trial."""

    candidate: Candidate
    suspects: list[LayerKind] = []
    """The kinds that take far longer than they should, the slowest first."""
    heavy: list[LayerKind] = []
    """The kinds that take much of the time, for whatever reason."""


def read_profile(candidate: Candidate, layers: list[LayerTime], counted: OperationCount) -> Evidence:
    total = sum(layer.ms for layer in layers)
    times: dict[LayerKind, list[float]] = {}
    for layer in layers:
        if total and (kind := layer_kind(layer.operator)):
            times.setdefault(kind, []).append(layer.ms / total)
    heavy = [kind for kind in sorted(times, key=lambda kind: -sum(times[kind])) if sum(times[kind]) >= _WORTHWHILE]

    def is_suspect(kind: LayerKind) -> bool:
        explained = max(_share(counted.operations, kind), _share(counted.values, kind))
        is_outsized = max(times[kind]) >= max(_WORTHWHILE, _OUTSIZED / len(layers))
        return is_outsized or sum(times[kind]) > _UNEXPLAINED * explained

    return Evidence(candidate=candidate, suspects=list(filter(is_suspect, heavy)), heavy=heavy)


def _share(amounts: dict[LayerKind, int], kind: LayerKind) -> float:
    """Returns the share of one kind, or 1 where nothing could be counted."""
    return amounts.get(kind, 0) / total if (total := Counter(amounts).total()) else 1


@dataclass(frozen=True)
class Profiler:
    """Asks the child where a trial's time goes. Nothing depends on a profile, so a failure only leaves it out."""

    child: Supervisor
    _counts: dict[int, OperationCount] = field(default_factory=dict)

    def seconds(self, trial: Trial, trials: list[Trial]) -> float:
        """Estimates the seconds that a profile takes."""
        figures = trial.evaluation
        # Five calls are profiled, and the other five stand for counting the operations.
        own = figures.load_seconds + 10 * figures.timing.latency_ms.p50 / 1000 if figures else 0
        return start_up_seconds(trials) + own + 1

    def layers(self, trial: Trial, timeout: float) -> list[LayerTime]:
        on_gpu = self.child.device.kind is DeviceKind.CUDA
        try:
            # A trace is taken on the host, which sees what a kernel takes only if it waits for each one.
            with self.child.variables(CUDA_LAUNCH_BLOCKING="1") if on_gpu else nullcontext():
                return self.child.ask(Profile(candidate=trial.candidate), Profiled, timeout).layers
        except ChildFailure as failure:
            mention(f"{trial.candidate} could not be profiled", failure)
            return []

    def count(self, batch_size: int, timeout: float) -> OperationCount:
        if batch_size not in self._counts:
            try:
                self._counts[batch_size] = self.child.ask(Count(batch_size=batch_size), OperationCount, timeout)
            except ChildFailure as failure:
                mention("The model's arithmetic could not be counted", failure)
        return self._counts.get(batch_size, OperationCount())

    def evidence(self, trial: Trial, trials: list[Trial], seconds: float) -> Evidence | None:
        """Profiles a trial and reads the profile, unless that would take longer than `seconds`."""
        if self.seconds(trial, trials) > seconds:
            return None
        counted = self.count(trial.candidate.rows_per_run, seconds)
        return read_profile(trial.candidate, self.layers(trial, seconds), counted)


def mention(what: str, failure: ChildFailure) -> None:
    if not failure.timed_out:  # That is only the budget ending.
        logger.warning("%s: %s", what, failure)
