"""Asks the child where a trial's time goes, and what the device could do at best."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field

from enginetune.api.figures import LayerTime
from enginetune.api.spec import DeviceKind
from enginetune.child import ChildFailure
from enginetune.tuning.measure.messages import Count, Profile, Profiled, Work
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.search.budget import start_up_seconds
from enginetune.tuning.search.evidence import Evidence, read_profile
from enginetune.tuning.search.trial import Trial

logger = logging.getLogger(__name__)

SMALL_MODEL_BYTES = 2**20
"""With fewer weights, a call's time is the runtime's own, and says nothing about its layers."""


@dataclass(frozen=True)
class Profiler:
    """Nothing depends on a profile, so a failure only leaves it out."""

    child: Supervisor
    _work: dict[int, Work] = field(default_factory=dict)

    def seconds(self, trial: Trial, trials: list[Trial]) -> float:
        """An estimate of what a profile takes."""
        figures = trial.evaluation
        # Five calls are profiled, and the other five stand for counting the work.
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

    def work(self, batch_size: int, timeout: float) -> Work:
        if batch_size not in self._work:
            try:
                self._work[batch_size] = self.child.ask(Count(batch_size=batch_size), Work, timeout)
            except ChildFailure as failure:
                mention("The model's arithmetic could not be counted", failure)
        return self._work.get(batch_size, Work())

    def evidence(self, trial: Trial, trials: list[Trial], seconds: float) -> Evidence | None:
        """None if that would take longer than `seconds`."""
        if self.seconds(trial, trials) > seconds:
            return None
        work = self.work(trial.candidate.rows_per_run, seconds)
        return read_profile(trial.candidate, self.layers(trial, seconds), work)


def mention(what: str, failure: ChildFailure) -> None:
    if not failure.timed_out:  # That is only the budget ending.
        logger.warning("%s: %s", what, failure)
