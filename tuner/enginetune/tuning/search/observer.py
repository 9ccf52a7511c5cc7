"""The hooks through which a progress bar, a log or a metrics port follows a job."""

from enginetune.api.status import TargetStatus
from enginetune.tuning.search.trial import Trial


class Observer:
    """A follower of a job, for `enginetune.tune`. Override the methods that you need."""

    def stage(self, text: str) -> None:
        """What this worker is doing now."""

    def trial(self, trial: Trial) -> None:
        """This worker has finished a trial."""

    def progress(self, status: TargetStatus) -> None:
        """The counts and the best so far, over all workers."""
