"""The search's requests to the child process, and their answers."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from enginetune.api.base import Record
from enginetune.api.figures import Latency, LayerTime, RefitFigures, Speedup
from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import LayerKind
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.timing import Timing

BUILDING = "building"
"""The step of a trial that rewrites and builds. The steps of a race are named by the keys of its candidates."""


class EvaluatorRequest(Record):
    """A request to the child process."""

    @property
    def kind(self) -> str:
        """The name of the Evaluator's method that answers it."""
        return type(self).__name__.lower()


class Evaluate(EvaluatorRequest):
    """A request to build, check and time a candidate."""

    candidate: Candidate
    seconds: float
    to_beat: float | None = None
    build_seconds: float | None = None
    """The seconds after which a back end that can stop its build should do so."""
    reference: Candidate | None = None
    """The candidate to time right after this one, to tell how fast the machine is at that moment."""


class Evaluation(Record):
    """The figures of a trial. They are judged against a job's limits elsewhere, so they outlast a change of limits."""

    precision: Precision
    """The precision that was really built."""
    accuracy: AccuracyReport
    timing: Timing
    memory_bytes: int
    refit: RefitFigures | None = None
    rewrite_seconds: float = 0
    build_seconds: float = 0
    """The time of building, loading and the first call."""
    load_seconds: float = 0
    """The part of that which is paid again when what was built is kept."""
    check_seconds: float = Field(default=0, alias="gateSeconds")
    """The time of the accuracy check. Studies store it under its alias."""
    measure_seconds: float = 0
    reference_cost: float | None = None
    """The cost of the reference, timed right after it."""
    notes: list[str] = []


class Rewrite(EvaluatorRequest):
    """A request to put a candidate's graph into the cache, without touching the device."""

    candidate: Candidate


class Rewritten(Record):
    """The answer to Rewrite."""

    ineffective: tuple[str, ...] = ()
    """The options that changed nothing."""
    seconds: float = 0


class Repair(EvaluatorRequest):
    """A request to find nodes to keep in higher precision, so that a candidate passes the accuracy check."""

    candidate: Candidate
    seconds: float


class Repaired(Record):
    """The answer to Repair: the nodes to keep, or None if there are none to be found."""

    keep: tuple[str, ...] | None = None


class Race(EvaluatorRequest):
    """A request to load candidates side by side and time them in turns."""

    candidates: list[Candidate]
    seconds: float


class RaceResult(Record):
    """The answer to Race."""

    timings: dict[str, Timing]
    """The timings by the key of their candidate. A candidate that could not be loaded is missing."""
    problems: dict[str, str] = {}


class Export(EvaluatorRequest):
    """A request to build a candidate into a folder of its own."""

    candidate: Candidate
    folder: Path
    original_as_written: bool = False


class ExportResult(Record):
    """The answer to Export."""

    built: Candidate
    """The candidate, with the precision that was really built."""


class Confirm(EvaluatorRequest):
    """A request to load an exported folder, check it on unseen examples, and time it beside the baseline."""

    built: Candidate
    folder: Path
    baseline: Candidate | None = None
    seconds: float
    spare_seconds: float = 0
    """How much longer the timing may go on, on a machine that is too restless for a clear answer."""
    seconds_left: float | None = None
    """What is left of the budget. When that has gone, the timing makes do with fewer rounds."""


class Confirmation(Record):
    """The answer to Confirm: the figures that are published."""

    accuracy: AccuracyReport
    timing: Timing
    baseline: Timing | None = None
    memory_bytes: int
    host_latency_ms: Latency | None = None
    device_latency_ms: Latency | None = None
    shape_latency_ms: dict[str, Latency] = {}
    refit: RefitFigures | None = None
    notes: list[str] = []
    was_busy: bool = False
    """True if other processes used the CPU. The baseline then had the threads that suit such a machine best."""
    baseline_options: dict[str, str] = {}
    """The options that gave it those threads."""
    most_speedup: float | None = None
    """On a busy CPU: the gain in the calls that nothing disturbed, which is what a quiet one would show."""

    def speedup(self) -> Speedup | None:
        if not self.baseline:
            return None
        gain = self.timing.speedup_over(self.baseline)
        if not self.most_speedup or self.most_speedup >= gain.value:
            return gain
        share = self.most_speedup / gain.value
        return Speedup(**{name: round(share * figure, 3) for name, figure in gain})


class Profile(EvaluatorRequest):
    """A request to time each layer of a candidate."""

    candidate: Candidate


class Profiled(Record):
    """The answer to Profile."""

    layers: list[LayerTime]
    """The layers, the slowest first. The list is empty where the back end cannot tell."""


class Count(EvaluatorRequest):
    """A request to count the arithmetic of one call of the original model."""

    batch_size: int


class OperationCount(Record):
    """The answer to Count. What has no known shape is left out, so these are the least that a call does."""

    operations: dict[LayerKind, int] = {}
    """Multiplications and additions."""
    values: dict[LayerKind, int] = {}
    """The values that the layers of each kind read and write."""
    weights: int = 0
    """The number of those values that are weights, which no fusion spares."""


class Peak(EvaluatorRequest):
    """A request to measure the most that the device does in a precision."""

    precision: Precision


class Rates(Record):
    """The answer to Peak, for each second."""

    operations: float
    memory_bytes: float


class Inspect(EvaluatorRequest):
    """A request to import a back end's runtime, and ask whether it can take the device and the model."""

    backend: BackendName


class Inspection(Record):
    """The answer to Inspect."""

    state: Literal["usable", "missing", "unsupported", "broken"]
    problem: str | None = None
    """The reason why the back end is not usable, and the fix."""
    version: str | None = None
    toolchain: dict[str, str] = {}
