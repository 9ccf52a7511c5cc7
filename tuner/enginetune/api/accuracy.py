"""The accuracy that a job demands: limits on the outputs, and a task whose score may not drop."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from enginetune.api.base import Choice, Record
from enginetune.api.settings import Flag


class Metric(Choice):
    """A way to score a model on samples."""

    ACCURACY = "accuracy"
    F1 = "f1"
    REGRESSION = "regression"
    COSINE = "cosine"
    RANKING = "ranking"
    RETRIEVAL = "retrieval"
    DETECTION = "detection"
    AGREEMENT = "agreement"
    WER = "wer"
    PYTHON = "python"

    @property
    def has_classes(self) -> bool:
        return self in (Metric.ACCURACY, Metric.F1)

    @property
    def needs_labels(self) -> bool:
        return self.has_classes or self is Metric.REGRESSION


class Task(Record):
    """The model's purpose, scored on the samples for both the original and the engine."""

    metric: Annotated[
        Metric,
        Flag(
            metavar="NAME",
            help="The task: accuracy, f1, regression, cosine, ranking, retrieval, detection, agreement or wer.",
        ),
    ] = Metric.ACCURACY
    """Against labels: accuracy, f1 for its mean over the classes, or regression for the mean absolute error. Against
    the original's answers: cosine for the mean similarity of embeddings, ranking, retrieval or detection.
    Generation is scored by the agreement of next tokens, and transcription by wer, the word error rate."""
    output: Annotated[str | None, Flag(keyword="task_output", metavar="NAME")] = Field(default=None, max_length=512)
    """The output that is scored. Needed only if the model has several that could be."""
    labels: Annotated[str | None, Flag(metavar="NAME")] = Field(default=None, max_length=512)
    """The column, key or array of the samples that holds the labels. Defaults to label, labels, target or class."""
    max_drop: Annotated[float | None, Flag()] = Field(default=None, ge=0)
    """How much worse than the original the engine may score: 0.005 is half a point. It takes the place of the default
    maxRelativeError for that output, if the original clearly beats chance. Without it the score is only reported."""
    top_k: int = Field(default=10, ge=1, le=1000)
    """For ranking and retrieval: how many of the best are compared."""
    scores: str | None = Field(default=None, max_length=512)
    """For detection: the output with each box's score, or its logits for each class. By default its fifth value."""
    box_format: Literal["xyxy", "cxcywh"] = "xyxy"
    """For detection: whether a box is two corners, or a centre and a size."""
    min_score: float = Field(default=0.5, ge=0, le=1)
    """For detection: the score from which a box counts."""
    function: str | None = Field(default=None, max_length=256)
    """Identifies the callable of the metric python, which only enginetune.tune can give."""

    @model_validator(mode="after")
    def _python_has_a_function(self) -> Self:
        if (self.metric is Metric.PYTHON) != (self.function is not None):
            raise ValueError("the metric python needs a callable: pass one as enginetune.tune(..., metric=function)")
        return self


class OutputLimits(Record):
    """The limits for one output. Each takes the place of the job's own."""

    check: bool = True
    """False for an output that nobody reads. It is still computed."""
    max_relative_error: float | None = Field(default=None, gt=0)
    """As for the job."""
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    """As for the job."""
    min_top1_agreement: float | None = Field(default=None, ge=0, le=1)
    """As for the job, but also for an output that does not look like the scores of classes."""


class AccuracyLimits(Record):
    """The limits on the distance of an engine's outputs from those of the original model in true fp32."""

    max_relative_error: Annotated[
        float, Flag(help="The accuracy limit, as the relative L2 error of the worst output and sample.")
    ] = Field(default=0.01, gt=0)
    """The L2 norm of the difference over that of the reference, for the worst output and sample."""
    min_cosine: Annotated[float | None, Flag()] = Field(default=None, ge=-1, le=1)
    """The lowest cosine similarity, for the worst output and sample."""
    min_top1_agreement: Annotated[float | None, Flag(help="The lowest share of equal predictions.")] = Field(
        default=None, ge=0, le=1
    )
    """The share of predictions whose largest value along the last axis is at the same place, for the outputs that are
    scores of classes."""
    outputs: Annotated[
        dict[str, OutputLimits],
        Flag(
            keyword="output_limits",
            name="--output-limit",
            metavar="OUTPUT.LIMIT=VALUE",
            help="A limit for one output, such as features.check=false.",
            example="logits.max-relative-error=0.05",
        ),
    ] = Field(default={}, max_length=256)
    """Limits for single outputs, by name."""
    task: Annotated[Task | None, Flag(help="Any field of the task, such as top-k=5.", example="top-k=5")] = None

    def for_output(self, name: str, *, is_scored: bool = False) -> OutputLimits:
        """Returns the limits for one output.

        If the task scores the output, `maxDrop` replaces the default limit on its error, but not a chosen one.
        """
        error: float | None = self.max_relative_error
        if is_scored and self.task and self.task.max_drop is not None and error == AccuracyLimits().max_relative_error:
            error = None
        shared = OutputLimits(
            max_relative_error=error, min_cosine=self.min_cosine, min_top1_agreement=self.min_top1_agreement
        )
        own = self.outputs.get(name, OutputLimits())
        return shared.replace(**{field: value for field, value in own if value is not None})
