"""The spec of a TuningJob: what to tune, for what goal, within which limits."""

import re
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.base import Choice, Record
from enginetune.api.pipeline import PipelineKind
from enginetune.api.placement import Lifecycle, Placement
from enginetune.api.settings import CALL_SYNTAX, JSON_SYNTAX, OPTION_SYNTAX, RANGE_SYNTAX, FieldPath, Flag, settings_of
from enginetune.api.units import ByteSize, Duration, to_bytes, to_seconds

_BACKEND = "[A-Za-z][A-Za-z0-9_-]{0,62}"


class Precision(Choice):
    """A number format. They are listed from the most exact to the least, which settles a tie."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"
    INT8_WEIGHTS = "int8-weights"
    INT4_WEIGHTS = "int4-weights"

    @property
    def weight_bytes(self) -> float:
        """The bytes of one weight."""
        return {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "int4-weights": 0.5}.get(self.value, 1)


UNREDUCED = (Precision.TF32, Precision.FP32)
"""The precisions that keep a model's numbers in 32 bits, the faster first."""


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
    """hf://OWNER/REPO/FILE, https://, s3://, gs://, az://, MLflow's models:/NAME@ALIAS, configmap://NAME/FILE or
    pvc://CLAIM/PATH. Outside a cluster also a path, relative to the job file. External weight files are fetched from
    beside it."""
    name: Annotated[
        ModelName | None,
        Flag(keyword="model_name", metavar="NAME", help="The model's name in the catalog (default: from its path)."),
    ] = None
    """The model's name in the catalog. Engines of one name replace each other. Defaults to the last part of the URI
    that is no version, date or word such as model."""
    version: Annotated[ModelVersion | None, Flag(keyword="model_version")] = None
    """Names these weights, such as "2026-52". Defaults to a version or a date in the URI."""
    pipeline: Annotated[
        PipelineKind | None,
        Flag(
            metavar="KIND",
            help="embedding, reranking, classification, generation, transcription or none "
            "(default: what a checkpoint says).",
        ),
    ] = None
    """Makes the engine take texts, images or recordings, and give embeddings, scores, labels or text. Defaults to what
    a checkpoint says of itself, and for an ONNX file to none, which is tensors in and out."""
    sha256: str | None = Field(default=None, pattern=r"^(sha256:)?[0-9a-fA-F]{64}$")
    """Refuse the file unless it has this digest."""
    secret_ref: SecretRef | None = None
    """Credentials for the URI."""


class SamplesSource(Record):
    """Real inputs, for the accuracy check and for calibration."""

    uri: Annotated[Uri, Flag(keyword="samples", metavar="PATH")]
    """Texts in a .txt, .jsonl or .csv file, a folder of images or of recordings, or arrays. Takes the same URIs as
    the model."""
    secret_ref: SecretRef | None = None
    """Credentials for the URI. Defaults to the model's."""
    columns: Annotated[
        list[Annotated[str, Field(max_length=512)]] | None,
        Flag("--column", "NAME", "The column that holds the text. Twice for pairs."),
    ] = Field(default=None, min_length=1, max_length=2)
    """The column or key that holds the text, or two for pairs. Needed only where that is not clear."""


class PreprocessorSource(Record):
    """The tokenizer or the image settings with which texts or images become inputs."""

    uri: Annotated[
        Uri,
        Flag(
            keyword="preprocessor",
            metavar="URI",
            help="The tokenizer's or image settings' folder (default: the model's).",
        ),
    ]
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
    """The share of the calls that have this size, or their number. Only the ratios between the entries count."""


class Inputs(Record):
    """The model's inputs: samples, the sizes of axes, and fixed values."""

    samples: SamplesSource | None = None
    """Without samples the data is synthetic, and the result says so."""
    preprocessor: PreprocessorSource | None = None
    """Defaults to the one beside the model."""
    dims: Annotated[
        dict[str, DimRange],
        Flag(
            "--dim",
            "NAME=SIZE",
            "The size of a dynamic axis: 128, or MIN:OPT:MAX.",
            example="seq=16:128:256",
            syntax=RANGE_SYNTAX,
        ),
    ] = Field(default={}, max_length=64)
    """A size, or {min, opt, max}, for each dynamic axis other than the batch. Read from the samples if absent."""
    values: Annotated[dict[str, InputValue], Flag("--value", example="temperature=0.7", syntax=JSON_SYNTAX)] = Field(
        default={}, max_length=64
    )
    """Fixed values for inputs that are settings, such as a temperature."""
    traffic: Annotated[
        list[Traffic] | None,
        Flag(
            metavar="NAME=VALUE,...",
            help="One size of the calls to tune for, such as rows=8,seq=256,share=0.2.",
            syntax=CALL_SYNTAX,
        ),
    ] = Field(default=None, min_length=1, max_length=32)
    """The calls to tune for. Defaults to the samples' own sizes, or else to a spread over dims and batchSizes."""
    state: Annotated[dict[str, str] | None, Flag(metavar="INPUT=OUTPUT", example="past_key=present_key")] = Field(
        default=None, min_length=1, max_length=512
    )
    """Inputs such as a decoder's cache, each with the output that feeds it in the next call. A * in both names stands
    for the same text."""


class Objective(Record):
    """The goal of the search, and the limits that the winner must keep."""

    goal: Annotated[Goal, Flag(help="What to optimize.")] = Goal.LATENCY
    """latency: the shortest call, over the traffic. throughput: the most samples a second."""
    io: Annotated[Io, Flag(help="Whether copies to and from the GPU count, or tensors stay on it.")] = Io.HOST
    """host: copies to and from the GPU count. device: tensors stay on the GPU."""
    max_latency: Annotated[Duration | None, Flag(metavar="DURATION")] = None
    """The longest p99 time of a call, such as 10ms."""
    max_memory: Annotated[ByteSize | None, Flag(metavar="SIZE")] = None
    """The most memory that the loaded engine may take on its device, such as 4Gi."""

    @property
    def max_latency_ms(self) -> float | None:
        return to_seconds(self.max_latency) * 1000 if self.max_latency else None

    @property
    def max_memory_bytes(self) -> int | None:
        return to_bytes(self.max_memory) if self.max_memory else None


class Search(Record):
    """The search space. Each list defaults to all that suits the model and the device."""

    backends: Annotated[
        list[BackendName] | None,
        Flag("--backend", help="Back ends to try, such as onnxruntime,openvino (default: all that are installed)."),
    ] = Field(default=None, min_length=1, max_length=8)
    """The runtimes to try, such as onnxruntime, tensorrt and openvino."""
    precisions: Annotated[list[Precision] | None, Flag("--precision", help="Precisions to try, such as fp32,fp16.")] = (
        Field(default=None, min_length=1, max_length=8)
    )
    """The precisions to try. Naming int8 or fp8 also allows calibrating them on synthetic data."""
    batch_sizes: Annotated[list[BatchSize] | None, Flag("--batch-size", help="Batch sizes to try, such as 1,8,32.")] = (
        Field(default=None, min_length=1, max_length=32)
    )
    """Defaults to the most rows in inputs.traffic, or else to 1 for latency and to 1, 8 and 32 for throughput."""
    concurrency: Annotated[list[Concurrency] | None, Flag()] = Field(default=None, min_length=1, max_length=16)
    """Numbers of calls in flight. Defaults to 1 for latency, and to 1, 2 and 4 for throughput."""
    options: Annotated[
        dict[BackendName, dict[str, Annotated[list[OptionValue], Field(min_length=1)]]],
        Flag("--option", "BACKEND.NAME=LIST", example="onnxruntime.enable_cuda_graph=0,1", syntax=OPTION_SYNTAX),
    ] = {}
    """For each back end, the values to try for an option. Narrows or extends that back end's own space."""
    seed: Annotated[int, Flag()] = Field(default=0, ge=0, lt=2**31)
    """Seeds the search and the synthetic data."""
    sampler: Annotated[SamplerName | None, Flag(help="What chooses the trials (default guided).")] = None
    """guided, the default, starts from known-good settings and learns from profiles, crashes and build times. tpe and
    random are Optuna's own, and start from the baseline alone."""


class Refit(Record):
    """Makes the engine take new weights after it is built, such as those of a merged LoRA."""

    weights: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=512)]],
        Flag(keyword="refit", metavar="PATTERN", help="Weights to make refittable: names, or '*' for all."),
    ] = Field(default=["*"], min_length=1, max_length=64)
    """Names of the model's weights, or else of the nodes that read them, where * and ? are wildcards. Fewer refittable
    weights cost less latency."""
    max_time: Duration | None = None
    """The longest that replacing all of them may take, such as 200ms."""

    @property
    def max_time_ms(self) -> float | None:
        return to_seconds(self.max_time) * 1000 if self.max_time else None


class Budget(Record):
    """The search of each target ends at the first limit reached, or earlier when the gains have ended."""

    trials: Annotated[int, Flag(metavar="COUNT")] = Field(default=60, ge=1, le=100_000)
    """The most configurations to try, over all workers."""
    time: Annotated[Duration, Flag(metavar="DURATION")] = "20m"
    """The most time for the search and the finals of each target. Fetching and preparing the model come on top."""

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
    rerun: Annotated[int, Flag(help="Raise it to tune a finished job from scratch.")] = Field(default=0, ge=0, lt=2**31)
    """A job that is identical to a finished one gets that job's engine. Raise this to tune once more from scratch."""
    promotion: Annotated[
        Promotion,
        Flag("--no-promote", help="Publish and check the engine, but do not make it current.", sets=Promotion.MANUAL),
    ] = Promotion.AUTO
    """auto: an engine that passes the regression check becomes current. manual: it is published and checked, and waits
    for `enginetune catalog promote`."""

    @property
    def asked_batch_sizes(self) -> list[int]:
        """The batch sizes that the job lists, or else the most rows in its traffic. Empty if it has neither."""
        rows = [call.rows for call in self.inputs.traffic or [] if call.rows]
        return self.search.batch_sizes or sorted(rows)[-1:]

    @model_validator(mode="after")
    def _distinct_targets(self) -> Self:
        names = [target.name for target in self.targets or []]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"two targets are named {twice[0]!r}; give each its own name")
        return self


SETTINGS = settings_of(TuningJobSpec)
"""The table behind the flags of `tune` and `validate`, the keywords in Python, and the manual's page of fields."""


def section_of(path: FieldPath) -> str:
    """Returns the heading under which a field stands in the help and in the manual."""
    return path[0].removesuffix("[]").capitalize() if len(path) > 1 else "Job"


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
