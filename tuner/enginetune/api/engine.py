"""The record of a tuned engine, as the catalog and engine.json hold it."""

from typing import Literal

from pydantic import Field, model_validator

from enginetune.api.base import Choice, Record
from enginetune.api.domain import Domain
from enginetune.api.figures import (
    Accuracy,
    DeviceInfo,
    Latency,
    LayerTime,
    OutputAccuracy,
    Performance,
    RefitFigures,
    Speedup,
    TaskAccuracy,
)
from enginetune.api.messages import RecordWithMentions, Text
from enginetune.api.pipeline import PipelineKind
from enginetune.api.signature import CallRules, Signature, SizeResult
from enginetune.api.spec import BackendName, DimRange, Goal, Io, Precision

ENGINE_FILE = "engine.json"


class EngineSource(Record):
    """The job that made an engine."""

    namespace: str
    """The namespace of the TuningJob."""
    job: str
    """Its name."""
    target: str
    """The name of the target."""


class ModelIdentity(Record):
    """The original model."""

    name: str
    """Its identity in the catalog: the job's model.name, or else taken from its URI."""
    version: str | None = None
    """The job's model.version, or else a version or a date in its URI."""
    digest: str
    """Covers the ONNX file and its external weight files."""


class ShapeChange(Record):
    """The times of two engines at one shape."""

    shape: str
    """min, opt, max, or traffic for the job's own mix of sizes. Those of a decoder's encoder begin with encoder."""
    before_ms: float
    """The earlier engine's median time of a call, or its time for a sample when throughput is compared."""
    after_ms: float
    """The same for the later engine."""
    speedup: float
    """How many times faster the later engine is."""
    low: float | None = None
    """The lower end of the speed-up's 95% confidence interval. Recorded figures have none."""
    high: float | None = None
    """The upper end of that interval."""


class OutputChange(Record):
    """The difference between two engines in one output, on the same inputs."""

    name: str
    """The name of the output."""
    relative_difference: float | None = None
    """The L2 norm of the difference over that of the earlier output, for the worst input. Absent if their shapes or
    their values that are not finite differ."""
    top1_agreement: float | None = None
    """For the scores of classes: the share of equal predictions."""


class CheckResult(Choice):
    """The result of a regression check. Only an engine that passed becomes current by itself."""

    PASSED = "passed"
    INCONCLUSIVE = "inconclusive"
    NOT_COMPARED = "not-compared"
    REGRESSED = "regressed"

    @property
    def words(self) -> str:
        return self.value.replace("-", " ")


class Hold(Choice):
    """The reason why an engine that has not regressed is held back."""

    MANUAL = "manual"
    PINNED = "pinned"
    INCONCLUSIVE = "inconclusive"
    NOT_COMPARED = "not-compared"
    UNCHECKED = "unchecked"
    SUPERSEDED = "superseded"
    ROLLED_BACK = "rolled-back"
    NOT_ADMITTED = "not-admitted"
    UNKNOWN = "unknown"
    STATE_LOST = "state-lost"


class Comparison(Record):
    """The regression check of an engine against the one that was current when it was tuned."""

    against: str
    """The name of that engine."""
    method: Literal["side-by-side", "recorded", "none"]
    """side-by-side: timed in turns. recorded: the figures of each from its own tuning. none: not comparable."""
    why: str | None = None
    """Why they were not timed side by side."""
    goal: Goal
    """What was compared."""
    shapes: list[ShapeChange] = []
    """One entry for each shape that both serve."""
    regressed: bool = False
    """Whether the result is regressed."""
    result: CheckResult = CheckResult.PASSED
    """passed, regressed, inconclusive or not-compared."""
    problems: list[str] = []
    """What is worse besides the speed: other inputs or outputs, fewer sizes, a degenerate output, the task."""
    outputs: list[OutputChange] = []
    """The outputs that differ most. New weights may change them freely."""
    task: TaskAccuracy | None = None
    """Both engines on the job's labelled samples. The earlier one stands as the original."""

    @model_validator(mode="before")
    @classmethod
    def _with_result(cls, fields: object) -> object:
        """Fills in the result, which release 0.1.0 did not store."""
        if isinstance(fields, dict) and "result" not in fields:
            if fields.get("regressed"):
                return fields | {"result": CheckResult.REGRESSED}
            if fields.get("method") == "none":
                return fields | {"result": CheckResult.NOT_COMPARED}
        return fields


class Result(Performance):
    """A configuration that won, and its figures."""

    backend: BackendName
    """The runtime."""
    precision: Precision
    """The precision that was really built."""
    options: dict[str, str] = {}
    """The options that differ from the back end's defaults."""
    kept_nodes: list[str] = []
    """Nodes kept in higher precision to meet the accuracy limits. A status lists the first few only."""
    kept_node_count: int = 0
    """How many such nodes there are."""
    host_latency_ms: Latency | None = None
    """On a GPU: the time of a call with pinned copies from and to the host."""
    device_latency_ms: Latency | None = None
    """On a GPU: the time of a call whose tensors stay there. A model with a state has none."""
    shape_latency_ms: dict[str, Latency] = {}
    """The time of a call at the min, opt and max shapes."""
    peak_memory_bytes: int
    """What loading and running the engine added to the memory in use on its device."""
    speedup: Speedup | None = None
    """Over the untuned model, on the same traffic, batch size and concurrency. Absent if that could not run."""
    baseline_backend: BackendName | None = None
    """What the untuned model ran on. Absent for ONNX Runtime, which it is on every GPU that it has code for."""
    accuracy: Accuracy | None = None
    """Absent for an engine that was refitted with weights alone, which no original was there to check."""
    refit: RefitFigures | None = None
    serves: Domain | None = None
    """The calls that it answers. Absent for an engine of 0.2.0 or earlier, which serves just its `shapes`."""
    pipeline: PipelineKind | None = None
    """What it does with texts or images. Absent if it takes tensors only."""


class EngineDescription(Result):
    """The description of an engine, without the place where it is stored."""

    source: EngineSource
    model: ModelIdentity
    device: DeviceInfo
    cpu_flags: list[str] | None = None
    """The instruction sets that it relies on: all of the CPU's for native code, and else those for sums of int8."""
    runtime_version: str
    """The exact version of the back end that it was tuned with."""
    goal: Goal
    """What it was tuned for."""
    io: Io
    """Whether its figures include copies to and from a GPU."""
    shapes: dict[str, DimRange] = {}
    """The range that was timed, for each dynamic axis other than the batch."""
    baseline: Performance | None = None
    """The untuned model on the same device. Absent if it could not run there."""
    constant_outputs: list[str] | None = None
    """The outputs that were the same for every input tried. Absent if nobody has looked."""
    comparison: Comparison | None = None

    @property
    def domain(self) -> Domain:
        """The calls that it answers, whichever release made it."""
        return self.serves or Domain.of(self.shapes)


class EngineSpec(EngineDescription):
    """A tuned engine in the cluster's catalog."""

    uri: str
    """The folder that holds the engine. enginetune.load takes it."""
    digest: str
    """The digest of engine.json, which in turn holds the digest of every other file."""
    interface: str | None = None
    """Stands for the names, types and fixed sizes of its inputs and outputs."""


class TradeOff(Performance):
    """A configuration that passed the accuracy check, with its figures from the search."""

    trial: int
    backend: BackendName
    precision: Precision


class Contribution(Record):
    """The gain from one setting of the winner, found by turning it back to its default."""

    setting: str
    value: str
    source: Literal["race", "trials"] | None = None
    """race: timed in turns with the winner. trials: two trials of the search. Absent: the budget had no room."""
    gain: float | None = None
    """How many times faster the winner is with it."""
    interval: Speedup | None = None
    needed: str | None = None
    """The error without it, if the other settings cannot run then."""


class Program(Record):
    """One build of a model's graph, or of a part of it."""

    backend: BackendName
    sizes: str = "any"
    """The sizes that it takes, in words."""
    part: int | None = None
    """Its place among the parts, which run in turn. Absent if it has the whole graph."""
    nodes: int | None = None
    """How many nodes the part has."""
    operators: list[str] | None = None
    """The operators for which the part was left to ONNX Runtime."""
    is_original: bool | None = None
    """True for the original model, which takes the calls that no other program does."""


class StoredEngine(EngineDescription, RecordWithMentions):
    """The content of engine.json. It is written last, so a folder that has it is whole."""

    format_version: Literal[1, 2] = 1
    """It is 2 for an engine that a release which reads only 1 would misread: one with `programs`, a decoding loop, a
    fixed cache or weights of few bits, or without `accuracy`."""
    name: str
    created: str
    """An RFC 3339 time."""
    architecture: str | None = None
    """That of the machine that tuned it, as `uname -m` gives it. Absent up to 0.2.0."""
    signature: Signature
    calls: CallRules = CallRules()
    programs: list[Program] | None = None
    """What runs where. Absent for one program that takes every call."""
    traffic: list[SizeResult] = []
    """The sizes that the speed-up covers, the usual one first. Empty if that is the only one."""
    reuse_key: str | None = Field(default=None, alias="work")
    """Stands for all that was asked of the search. A job with the same value reuses this engine."""
    front: list[TradeOff] = []
    """Those that no other beats in both p99 latency and throughput, from the lowest latency up."""
    precision_by_batch: list[TradeOff] = []
    """The best for each precision and batch size that was tried."""
    output_accuracy: list[OutputAccuracy] = []
    contributions: list[Contribution] = []
    layers: list[LayerTime] = []
    """The slowest first."""
    default_builds: list[TradeOff] = []
    """What each back end that has a builder gives without tuning, as raced in the finals."""
    advice: list[Text] = []
    """What a looser limit or a longer budget would buy, and how far it is from what the device can do."""
    notes: list[Text] = []
    files: dict[str, str]
    """The digest of each file, by its path in the folder."""
