"""The spec of a TuningJob: what to tune, for what goal, within which limits."""

import re
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.base import Choice, Record
from enginetune.api.placement import Lifecycle, Placement
from enginetune.api.units import Duration, Size, to_bytes, to_seconds

_BACKEND = "[A-Za-z][A-Za-z0-9_-]{0,62}"


class Precision(Choice):
    """A number format. They are listed from the most exact to the least, which settles a tie."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"


class BackendName(Choice):
    """The name of a back end. Any name is valid, since a newer tuner or a plug-in may bring back ends of its own."""

    ONNXRUNTIME = "onnxruntime"
    TENSORRT = "tensorrt"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if (known := super()._missing_(value)) or not (isinstance(value, str) and re.fullmatch(_BACKEND, value)):
            return known
        other = str.__new__(cls, value.lower())
        other._name_, other._value_ = value.upper(), value.lower()
        return other

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, object]:
        return {"type": "string", "pattern": f"^{_BACKEND}$"}


class DeviceKind(Choice):
    """A kind of processor: an NVIDIA GPU or a CPU."""

    CUDA = "cuda"
    CPU = "cpu"


class Goal(Choice):
    """The figure to optimize."""

    LATENCY = "latency"
    THROUGHPUT = "throughput"


class Promotion(Choice):
    """Who makes a new engine current: its regression check, or a person."""

    AUTO = "auto"
    MANUAL = "manual"


class Io(Choice):
    """The place of a call's inputs and outputs, which decides whether copies are timed."""

    HOST = "host"
    DEVICE = "device"


class SamplerName(Choice):
    """The Optuna sampler that chooses what to try."""

    GUIDED = "guided"
    TPE = "tpe"
    RANDOM = "random"


def _option_text(value: object) -> object:
    return str(int(value)) if isinstance(value, int) else str(value) if isinstance(value, float) else value


def _version_text(value: object) -> object:
    if isinstance(value, float):
        raise ValueError("needs quotes, since YAML reads 1.10 as the number 1.1")
    return str(value) if isinstance(value, int | date) and not isinstance(value, bool) else value


_ANY_SCALAR = WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})
DNS_LABEL = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"

# 1, "1" and true all mean "1".
OptionValue = Annotated[str, BeforeValidator(_option_text), _ANY_SCALAR]
InputValue = Annotated[int | float | bool | list[int | float | bool], _ANY_SCALAR]
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$", max_length=63)]
ModelVersion = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9]([-A-Za-z0-9_.+:]*[A-Za-z0-9])?$", max_length=63), BeforeValidator(_version_text)
]
Uri = Annotated[str, Field(min_length=1, max_length=4096)]
BatchSize = Annotated[int, Field(ge=1, le=65536)]
Concurrency = Annotated[int, Field(ge=1, le=64)]


class SecretRef(Record):
    """A Secret in the job's namespace. Its keys are named like environment variables, such as HF_TOKEN."""

    name: str = Field(min_length=1, max_length=253)
    """The name of the Secret."""


class ModelSource(Record):
    """The model to tune: an ONNX file, a Hugging Face checkpoint or a torch.export archive."""

    uri: Uri
    """hf://OWNER/REPO/FILE, https://, s3://, gs://, az:// or pvc://CLAIM/PATH. Outside a cluster also a path,
    relative to the job file. External weight files are fetched from beside it."""
    name: ModelName | None = None
    """Its identity in the catalog: engines of one name replace each other. Defaults to the last part of the URI that
    is no version, date or word such as model."""
    version: ModelVersion | None = None
    """Names these weights, such as "2026-52". Defaults to a version or a date in the URI."""
    sha256: str | None = Field(default=None, pattern=r"^(sha256:)?[0-9a-fA-F]{64}$")
    """Refuse the file unless it has this digest."""
    secret_ref: SecretRef | None = None
    """Credentials for the URI."""


class SamplesSource(Record):
    """Real inputs, for the accuracy check and for calibration."""

    uri: Uri
    """Texts in a .txt, .jsonl or .csv file, a folder of images, or arrays. Takes the same URIs as the model."""
    secret_ref: SecretRef | None = None
    """Credentials for the URI. Defaults to the model's."""
    columns: list[Annotated[str, Field(max_length=512)]] | None = Field(default=None, min_length=1, max_length=2)
    """The column or key that holds the text, or two for pairs. Needed only where that is not clear."""


class PreprocessorSource(Record):
    """The tokenizer or the image settings with which samples become inputs."""

    uri: Uri
    """A repository or a folder in Hugging Face's layout. It is read with the model's credentials."""


class DimRange(Record):
    """The sizes that a dynamic axis takes. One number stands for all three."""

    min: int = Field(ge=0)
    """The smallest size served. It may be 0, as for a decoder's empty cache."""
    opt: int = Field(ge=1)
    """The usual size. Most calls are timed at it, unless the traffic or the samples have other sizes."""
    max: int = Field(ge=1)
    """The largest size served."""

    @model_validator(mode="before")
    @classmethod
    def _from_one_number(cls, value: object) -> object:
        return value if isinstance(value, dict | DimRange) else {"min": value, "opt": value, "max": value}

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min <= self.opt <= self.max:
            raise ValueError(f"needs min <= opt <= max, but has {self.min}, {self.opt} and {self.max}")
        return self

    @property
    def is_fixed(self) -> bool:
        return self.min == self.max


class Traffic(Record):
    """One size of call, and how common it is."""

    rows: BatchSize | None = None
    """The rows of the call. Defaults to a full batch, of whichever size is tuned."""
    dims: dict[str, Annotated[int, Field(ge=0)]] = Field(default={}, max_length=64)
    """The size of each dynamic axis. One that is left out has its usual size."""
    share: float = Field(default=1, gt=0, le=1e12)
    """Its share of the calls, or their number. Only the ratios between the entries count."""


class Inputs(Record):
    """The model's inputs: samples, the sizes of axes, and fixed values."""

    samples: SamplesSource | None = None
    """Without samples the data is synthetic, and the result says so."""
    preprocessor: PreprocessorSource | None = None
    """Defaults to the one beside the model."""
    dims: dict[str, DimRange] = Field(default={}, max_length=64)
    """A size, or {min, opt, max}, for each dynamic axis other than the batch. Read from the samples if absent."""
    values: dict[str, InputValue] = Field(default={}, max_length=64)
    """Fixed values for inputs that are settings, such as a temperature."""
    traffic: list[Traffic] | None = Field(default=None, min_length=1, max_length=32)
    """The calls to tune for. Defaults to the samples' own sizes, or else to a spread over dims and batchSizes."""
    state: dict[str, str] | None = Field(default=None, min_length=1, max_length=512)
    """Inputs such as a decoder's cache, each with the output that feeds it in the next call. A * in both names stands
    for the same text."""


class Objective(Record):
    """The goal of the search, and the limits that the winner must keep."""

    goal: Goal = Goal.LATENCY
    """latency: the shortest call, over the traffic. throughput: the most samples a second."""
    io: Io = Io.HOST
    """host: copies to and from the GPU count. device: tensors stay on the GPU."""
    max_latency: Duration | None = None
    """The longest p99 time of a call, such as 10ms."""
    max_memory: Size | None = None
    """The most memory that the loaded engine may take on its device, such as 4Gi."""

    @property
    def max_latency_ms(self) -> float | None:
        return to_seconds(self.max_latency) * 1000 if self.max_latency else None

    @property
    def max_memory_bytes(self) -> int | None:
        return to_bytes(self.max_memory) if self.max_memory else None


class Search(Record):
    """The search space. Each list defaults to all that suits the model and the device."""

    backends: list[BackendName] | None = Field(default=None, min_length=1, max_length=8)
    """The runtimes to try, such as onnxruntime, tensorrt and openvino."""
    precisions: list[Precision] | None = Field(default=None, min_length=1, max_length=8)
    """The precisions to try. Naming int8 or fp8 also allows calibrating them on synthetic data."""
    batch_sizes: list[BatchSize] | None = Field(default=None, min_length=1, max_length=32)
    """Defaults to the most rows in inputs.traffic, or else to 1 for latency and to 1, 8 and 32 for throughput."""
    concurrency: list[Concurrency] | None = Field(default=None, min_length=1, max_length=16)
    """Numbers of calls in flight. Defaults to 1 for latency, and to 1, 2 and 4 for throughput."""
    options: dict[BackendName, dict[str, Annotated[list[OptionValue], Field(min_length=1)]]] = {}
    """For each back end, the values to try for an option. Narrows or extends that back end's own space."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds the search and the synthetic data."""
    sampler: SamplerName | None = None
    """guided, the default, starts from known-good settings and learns from profiles, crashes and build times. tpe and
    random are Optuna's own, and start from the baseline alone."""


class Refit(Record):
    """Makes the engine take new weights after it is built, such as those of a merged LoRA."""

    weights: list[Annotated[str, Field(min_length=1, max_length=512)]] = Field(
        default=["*"], min_length=1, max_length=64
    )
    """Names of the model's weights, or else of the nodes that read them, where * and ? are wildcards. Fewer refittable
    weights cost less latency."""
    max_time: Duration | None = None
    """The longest that replacing all of them may take, such as 200ms."""

    @property
    def max_time_ms(self) -> float | None:
        return to_seconds(self.max_time) * 1000 if self.max_time else None


class Budget(Record):
    """The search of each target ends at the first limit reached, or earlier when the gains have ended."""

    trials: int = Field(default=60, ge=1, le=100_000)
    """The most configurations to try, over all workers."""
    time: Duration = "20m"
    """The most time to take, finals included."""

    @property
    def seconds(self) -> float:
        return to_seconds(self.time)


class Target(Placement):
    """A kind of hardware. Each target gets an engine of its own."""

    name: str = Field(pattern=DNS_LABEL, max_length=32)
    """Names the target in the status and in the engine's name."""
    device: DeviceKind = DeviceKind.CUDA
    """cuda requests one nvidia.com/gpu for each worker; cpu requests none."""
    workers: int = Field(default=1, ge=1, le=64)
    """The number of pods that share the search."""


class Storage(Record):
    """An object store for the study and the engines, in place of the cluster's default."""

    uri: Uri
    """s3://, gs:// or az://, with a bucket and an optional prefix."""
    secret_ref: SecretRef | None = None
    """Credentials and endpoint for the URI."""


class TuningJobSpec(Lifecycle):
    """The spec of a job: what to tune, for what goal, and on which hardware."""

    model: ModelSource
    inputs: Inputs = Inputs()
    objective: Objective = Objective()
    accuracy: AccuracyLimits = AccuracyLimits()
    search: Search = Search()
    refit: Refit | None = None
    budget: Budget = Budget()
    targets: list[Target] | None = Field(default=None, min_length=1, max_length=8)
    """Defaults to one GPU in a cluster, and to the best device present on a single machine."""
    storage: Storage | None = None
    rerun: int = Field(default=0, ge=0, lt=2**31)
    """A job that is identical to a finished one gets that job's engine. Raise this to tune once more from scratch."""
    promotion: Promotion = Promotion.AUTO
    """auto: an engine that passes the regression check becomes current. manual: it is published and checked, and waits
    for `enginetune catalog promote`."""

    @property
    def asked_batch_sizes(self) -> list[int]:
        """Those that the job lists, or else the largest call of its traffic. Empty if it leaves them open."""
        rows = [call.rows for call in self.inputs.traffic or [] if call.rows]
        return self.search.batch_sizes or sorted(rows)[-1:]

    @model_validator(mode="after")
    def _distinct_targets(self) -> Self:
        names = [target.name for target in self.targets or []]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"two targets are named {twice[0]!r}; give each its own name")
        return self


class JobMetadata(Record):
    """The part of a Kubernetes object's metadata that tuning uses."""

    name: str = Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)
    namespace: str = Field(default="default", pattern=DNS_LABEL, max_length=63)


class TuningJob(Record):
    """A request to find the fastest correct way to run an ONNX model."""

    api_version: Literal["enginetune.dev/v1alpha1"] = "enginetune.dev/v1alpha1"
    kind: Literal["TuningJob"] = "TuningJob"
    metadata: JobMetadata
    spec: TuningJobSpec
