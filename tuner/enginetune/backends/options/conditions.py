"""Conditions under which an option or a precision applies to a model, a device and a job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from enginetune.api.messages import spec_field
from enginetune.api.spec import DeviceKind, Goal, Precision
from enginetune.backends.context import TuningContext

MATMULS = ("MatMul", "Gemm")
# From this batch size on, a GPU is busy with arithmetic and not with waiting for launches.
_LARGE_BATCH = 16


@dataclass(frozen=True)
class Requirement:
    """A test of the tuning context, in words for the manual and for a job's notes."""

    text: str
    """The condition in words, as in "a GPU"."""
    why_not: Callable[[TuningContext], str | None]
    """Returns why the condition does not hold, or None if it does."""
    announces: str | None = None
    """The name by which a note reports what was skipped. Without it, only a job that asks for that is told why."""


def condition(text: str, holds: Callable[[TuningContext], object], announces: str | None = None) -> Requirement:
    return Requirement(text, lambda context: None if holds(context) else f"it needs {text}", announces)


def first_unmet(conditions: Iterable[Requirement], context: TuningContext) -> tuple[Requirement, str] | None:
    """The first condition that does not hold, and the reason. Later ones are not tested."""
    return next(((each, reason) for each in conditions if (reason := each.why_not(context))), None)


def has_operator(context: TuningContext, *operators: str) -> bool:
    return any(operator in context.model.info.facts.operators for operator in operators)


def has_samples(context: TuningContext) -> bool:
    return context.model.info.data != "synthetic"


def is_convolutional(context: TuningContext) -> bool:
    counts = context.model.info.facts.operators
    return counts.get("Conv", 0) > sum(counts.get(name, 0) for name in MATMULS)


def is_on_gpu(context: TuningContext) -> bool:
    return context.device.kind is DeviceKind.CUDA


def runs_in_bulk(context: TuningContext) -> bool:
    """Whether the job asks for large batches."""
    batches = context.spec.asked_batch_sizes
    return max(batches) >= _LARGE_BATCH if batches else context.spec.objective.goal is Goal.THROUGHPUT


def compute_capability(major: int, minor: int) -> Requirement:
    return condition(f"compute capability {major}.{minor}", lambda context: context.device.capability >= (major, minor))


def calibration(precision: Precision, announces: str) -> Requirement:
    """Returns a condition that needs real samples, unless the job names the precision: made-up ranges say little."""

    def why_not(context: TuningContext) -> str | None:
        if has_samples(context) or precision in (context.spec.search.precisions or []):
            return None
        return (
            "it would be calibrated on synthetic data. Give "
            + spec_field("inputs.samples")
            + f", or name {precision} in "
            + spec_field("search.precisions")
        )

    return Requirement("samples", why_not, announces)


def _why_not_capturable(context: TuningContext) -> str | None:
    info = context.model.info
    if info.facts.control_flow_node:
        return f"node {info.facts.control_flow_node} is control flow"
    if info.signature.data_dependent_shapes:
        return "the shape of an output depends on the data"
    return _why_not_repeatable(context)


def _why_not_repeatable(context: TuningContext) -> str | None:
    return "they would replay the same random numbers" if context.model.info.facts.unrepeatable_outputs else None


GPU = condition("a GPU", is_on_gpu)
CPU = condition("a CPU", lambda context: not is_on_gpu(context))
STATE = condition("a state", lambda context: context.model.calls.rules.state)
MEMORY_LIMIT = condition("a limit on memory", lambda context: context.spec.objective.max_memory)
CONVOLUTION = condition("a convolution", lambda context: has_operator(context, "Conv"))
WEIGHTED_LAYERS = condition("a convolution or a MatMul", lambda context: has_operator(context, "Conv", *MATMULS))
REPEATABLE = Requirement("no random operator", _why_not_repeatable, "CUDA graphs")
CAPTURABLE = Requirement("no control flow, random operator or data-dependent shape", _why_not_capturable, "CUDA graphs")
