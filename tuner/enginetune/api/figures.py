"""Records of measurements, and of the device that they were taken on."""

from typing import Literal

from enginetune.api.base import Record
from enginetune.api.spec import DeviceKind

DataKind = Literal["samples", "synthetic"]
_METRIC_NAMES = {
    "regression": "mean absolute error",
    "f1": "F1",
    "cosine": "mean cosine",
    "wer": "word error rate",
    "agreement": "agreement of next tokens",
} | {m: f"{m} agreement" for m in ("ranking", "retrieval", "detection")}


class DeviceInfo(Record):
    """A kind of device. Timings from devices that differ here are never mixed."""

    kind: DeviceKind
    """cuda or cpu."""
    name: str
    """The product name, such as NVIDIA H100 80GB HBM3."""
    compute_capability: str | None = None
    """The compute capability of a GPU, such as 9.0."""
    cores: int | None = None
    """The number of cores that the tuner could use on a CPU."""

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = (self.compute_capability or "0.0").split(".")
        return int(major), int(minor)


class Latency(Record):
    """The time of one call, in milliseconds."""

    p50: float
    """The median."""
    p99: float
    """The 99th percentile."""


class Speedup(Record):
    """A speed-up over the baseline at the same batch size and concurrency, with its interval."""

    value: float
    """The estimate."""
    low: float
    """The lower end of its 95% confidence interval."""
    high: float
    """The upper end of that interval."""


class OutputAccuracy(Record):
    """The worst sample of one output."""

    name: str
    relative_error: float = 0
    """The relative L2 error. For integers and booleans, it is the share of values that differ."""
    cosine: float | None = None
    top1_agreement: float | None = None
    problem: str | None = None
    """What is wrong beyond any figure, such as a NaN or another shape."""
    uncompared: bool | None = None
    """True if only its rank, type and finiteness were checked, as for an output that differs from run to run."""


class TaskAccuracy(Record):
    """The score of the job's task, for the original and for the engine on the same samples."""

    metric: str
    """What was scored, such as accuracy."""
    output: str
    """The output that was scored."""
    samples: int
    """How many samples. For a published engine, the search and the calibration saw none of them."""
    original: float
    """The original's score: 1 for a metric of agreement with it, and an error for regression and wer."""
    value: float
    """The engine's score."""
    drop: float
    """How much worse the engine is. It is negative if the engine did better."""
    low: float
    """The lower end of the drop's 95% confidence interval."""
    high: float
    """The upper end of that interval."""
    chance: float | None = None
    """The score of answers that ignore the inputs, such as the commonest label for every sample."""
    lead: float | None = None
    """How much better than chance the original scores, at the lower end of its 95% confidence interval."""

    def can_fail(self, max_drop: float) -> bool:
        """Returns true if an engine that loses half of the original's lead over chance would miss this limit."""
        return self.lead is not None and self.lead > 2 * max_drop

    @property
    def vouches(self) -> bool:
        """False if the original may be no better than chance, and the engine no better than the original."""
        return self.lead is None or self.lead > 0 or self.high < 0

    def __str__(self) -> str:
        name = _METRIC_NAMES.get(self.metric, self.metric)
        return (
            f"{name} {self.value:.4g} against the original's {self.original:.4g}, on {self.samples} samples: "
            f"a drop of {self.drop:.2g} (95%: {self.low:.2g} to {self.high:.2g})"
        )


class Accuracy(Record):
    """The distance from the original model in true fp32, for the worst output and sample."""

    relative_error: float | None = None
    """The L2 norm of the difference over that of the reference. Absent if every output differs from run to run."""
    cosine: float | None = None
    """The lowest cosine similarity."""
    top1_agreement: float | None = None
    """The share of predictions that agree on the largest value along the last axis."""
    data: DataKind
    """samples if the job gave real inputs, else synthetic."""
    resized: bool | None = None
    """True if no sample had a tuned size, so that only cropped or repeated copies were checked."""
    task: TaskAccuracy | None = None

    def __str__(self) -> str:
        if self.relative_error is None:
            return "no error measured, since the answers differ from run to run"
        return f"relative error {self.relative_error:.2g}, on {self.checked_on}"

    @property
    def checked_on(self) -> str:
        if self.data == "synthetic":
            return "synthetic data only"
        return "resized copies of your samples" if self.resized else "your samples"


class LayerTime(Record):
    """The time of one layer. Profiling slows a model down, so compare these only with each other."""

    name: str
    operator: str
    ms: float


class RefitFigures(Record):
    """The cost of a refittable engine: the time of a refit, and the speed that it gives up."""

    weights: int
    """How many weights can be replaced."""
    time_ms: float
    """The time to replace them all, from the device's own memory."""
    slowdown: Speedup | None = None
    """How many times faster the same configuration is when it is built for fixed weights."""


class Performance(Record):
    """The speed of one configuration."""

    batch_size: int
    """Samples in a call."""
    concurrency: int = 1
    """Calls in flight."""
    latency_ms: Latency
    """The time of a call at the usual shape. Host copies count unless objective.io is device."""
    throughput: float
    """Samples a second."""
