"""Finds a model's class scores, and checks the outputs that a job's limits name."""

import re
from collections.abc import Sequence

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.validation import suggestion

_SCORES = re.compile(r"logit|prob|score|class|label", re.IGNORECASE)
_NO_SCORES = re.compile(r"box|coord|keypoint|feat|hidden|embed|pooler|present|state|map", re.IGNORECASE)


def class_scores(outputs: Sequence[TensorSpec]) -> list[str]:
    """Lists the outputs in which the index of the largest value is an answer, unlike in boxes or features."""

    def is_scores(spec: TensorSpec) -> bool:
        if not spec.dtype.startswith("float") or not 1 <= len(spec.shape) <= 3 or _NO_SCORES.search(spec.name):
            return False
        is_box = spec.shape[-1] == 4 and len(spec.shape) + len(outputs) > 3
        return bool(_SCORES.search(spec.name)) or (not is_box and (len(outputs) == 1 or len(spec.shape) <= 2))

    return [spec.name for spec in outputs if is_scores(spec)]


def check_output_names(limits: AccuracyLimits, outputs: Sequence[str]) -> None:
    named = {spec_field("accuracy.outputs", name): name for name in limits.outputs}
    if task := limits.task:
        named |= {
            spec_field("accuracy.task", key): name for key in ("output", "scores") if (name := getattr(task, key))
        }
    for field, name in named.items():
        if name not in outputs:
            raise InvalidSpecError(field + f": the model has no output {name!r}; {suggestion(name, outputs)}")
    if not any(limits.for_output(name).check for name in outputs):
        raise InvalidSpecError(
            spec_field("accuracy.outputs") + ": no output is left to check. Keep those that you read."
        )
