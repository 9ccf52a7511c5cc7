"""The status of a TuningJob. `enginetune tune --json` prints the same record."""

from enum import StrEnum
from typing import Literal

from enginetune.api.base import Record
from enginetune.api.engine import Comparison, EngineSpec, Hold, Result
from enginetune.api.errors import EngineNotFoundError
from enginetune.api.figures import DataKind, Performance
from enginetune.api.messages import Text

# These keep a status small whatever the model and the number of trials.
MAX_KEPT_NODES = 8
MAX_NOTES = 8
MAX_NOTE_LENGTH = 240


class Phase(StrEnum):
    """The stage that a job or a target has reached."""

    PENDING = "Pending"
    PREPARING = "Preparing"
    TUNING = "Tuning"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(Record):
    """One aspect of a job's state, as kstatus and `kubectl wait` read it."""

    type: str
    """Ready, Reconciling, Stalled or Regressed."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """The cause, in one word."""
    message: Text = ""
    """The cause and the fix, in a sentence."""
    last_transition_time: str
    """When the status last changed."""
    observed_generation: int | None = None
    """The generation of the spec that it is about."""


class StoreCheck(Record):
    """The engines of one model's weights that had all their files in the store, at one moment."""

    time: str
    """When the store was listed."""
    whole: list[str] = []
    """The first characters of each such engine's digest."""

    @staticmethod
    def short(digest: str) -> str:
        return digest.removeprefix("sha256:")[:8]

    def vouches_for(self, digest: str, created: str) -> bool:
        """Returns true if the engine was whole at the check, or has been written since."""
        return self.short(digest) in self.whole or created >= self.time


class ModelStatus(Record):
    """The findings of preparing the model."""

    digest: str
    """The digest of the ONNX file and its external weight files."""
    name: str | None = None
    """The model's name in the catalog. It is model.name, or else taken from the URI."""
    version: str | None = None
    """The model's version. It is model.version, or else a version or a date in the URI."""
    inputs_digest: str | None = None
    """A digest of the shapes and the values that the model is tuned on."""
    data: DataKind | None = None
    """samples if the job gave real inputs, else synthetic."""
    notes: list[Text] = []
    """What was found or changed on the way."""
    stored: StoreCheck | None = None


class TrialCounts(Record):
    """Finished trials, by outcome."""

    completed: int = 0
    """Measured, and within every limit."""
    rejected: int = 0
    """Outside a limit on accuracy, latency or memory."""
    failed: int = 0
    """Could not be built or run."""

    @property
    def total(self) -> int:
        return self.completed + self.rejected + self.failed


class Leader(Performance):
    """The best trial so far. The finals have not confirmed it."""

    backend: str
    """The runtime."""
    precision: str
    """The precision that was built."""


class Best(Result):
    """The engine that a target published."""

    engine: str
    """The engine's name in the catalog."""
    uri: str
    """The folder that holds it. enginetune.load takes it."""
    digest: str
    """The digest of its engine.json."""

    @classmethod
    def of(cls, name: str, engine: EngineSpec) -> "Best":
        result = {field: getattr(engine, field) for field in Result.model_fields}
        return cls(engine=name, uri=engine.uri, digest=engine.digest, **result)


class TargetStatus(Record):
    """The progress and the result of one target."""

    name: str
    """The name of the target."""
    phase: Phase | None = None
    """How far this target is."""
    reason: str | None = None
    """Why it failed or waits, in one word."""
    message: Text | None = None
    """The cause and the fix, in a sentence."""
    trials: TrialCounts = TrialCounts()
    best_so_far: Leader | None = None
    baseline: Performance | None = None
    """The untuned model on the same device, at the winner's batch size and concurrency."""
    best: Best | None = None
    comparison: Comparison | None = None
    held: Hold | None = None
    """Why the engine did not become current, if it did not and has not regressed: manual, pinned, inconclusive,
    not-compared, unchecked, superseded, rolled-back, not-admitted, unknown or state-lost."""
    reused_from: str | None = None
    """The identical job that had published the engine, if nothing was tuned."""
    advice: list[Text] | None = None
    """What a longer budget or a looser limit would buy, and how far the engine is from what the device can do."""
    notes: list[Text] = []
    """What was left out of the search and why, and other things worth knowing."""
    run: str | None = None
    """A digest of the part of the spec that this entry is about. In a cluster, the target's pods have it as a label."""


class PrepareStatus(Record):
    """The state of the pod that fetches and checks the model, in a cluster."""

    phase: Phase
    """The phase of the pod."""
    reason: str | None = None
    """Why it failed or waits, in one word."""
    message: Text | None = None
    """The cause and the fix, in a sentence."""
    run: str
    """A digest of the spec that this entry is about. The pod has it as a label."""


class Summary(Record):
    """The columns of `kubectl get`: the trials of all targets, and the figures of the first that has any."""

    trials: int = 0
    """Finished trials."""
    backend: str | None = None
    """The runtime of the winner, or of the best trial so far."""
    precision: str | None = None
    """The precision of the same configuration."""
    latency: str | None = None
    """The median time of a call in the same configuration."""
    speedup: str | None = None
    """The winner's gain over the baseline."""


class TuningJobStatus(Record):
    """The status of a job: how far it is, and what it found."""

    phase: Phase = Phase.PENDING
    """Pending, Preparing, Tuning, Suspended, Succeeded or Failed."""
    observed_generation: int | None = None
    """The generation of the spec that this status is about."""
    conditions: list[Condition] = []
    """Ready, Reconciling and Stalled. Also Regressed, once an engine has met the regression check."""
    model: ModelStatus | None = None
    targets: list[TargetStatus] = []
    """One entry for each target."""
    summary: Summary | None = None
    prepare: PrepareStatus | None = None
    completion_time: str | None = None
    """The time at which the job succeeded or failed in a cluster."""
    gpu_seconds: int | None = None
    """The time for which the job's pods have held GPUs, summed over the GPUs and over all changes of the spec."""
    metered_until: str | None = None
    """The time up to which gpuSeconds counts."""

    @property
    def best(self) -> Best:
        """The engine of the first target that has published one."""
        if found := next((target.best for target in self.targets if target.best), None):
            return found
        raise EngineNotFoundError("No target of this job has published an engine.")


class TargetOutcome(Record):
    """The result of tuning one target: its status, and the entry for the catalog."""

    status: TargetStatus
    engine: EngineSpec


def brief(notes: list[str]) -> list[str]:
    """Returns the notes, cut down to what a status may hold."""
    short = [note if len(note) <= MAX_NOTE_LENGTH else note[: MAX_NOTE_LENGTH - 3] + "..." for note in notes]
    if len(short) > MAX_NOTES:
        return [*short[: MAX_NOTES - 1], f"... and {len(short) - MAX_NOTES + 1} more notes"]
    return short
