"""Settles what a job's task scores, and computes its examples."""

import itertools

import numpy as np

from enginetune.api.accuracy import Metric, Task
from enginetune.api.errors import InvalidSamplesError, InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.signature import Signature
from enginetune.model.inputs.axes import describe
from enginetune.model.inputs.samples import LABEL
from enginetune.model.outputs import class_scores
from enginetune.model.prepared import Example, Purpose
from enginetune.model.reference.further_examples import FurtherExamples

_MOST_EXAMPLES = 1000
_MOST_BYTES = 768 * 2**20
_FEWEST_EXAMPLES = 2


def settle_task(task: Task, signature: Signature, further: FurtherExamples) -> Task:
    """Returns the task with its output named."""
    samples = further.setup.feed.samples
    if task.metric in (Metric.AGREEMENT, Metric.WER):
        raise InvalidSpecError(
            spec_field("accuracy.task.metric") + f": {task.metric} is for a checkpoint that generates or transcribes. "
            "Choose another metric."
        )
    if not samples:
        raise InvalidSpecError(
            spec_field("accuracy.task") + " is scored on real inputs. Give " + spec_field("inputs.samples") + "."
        )
    if task.metric.needs_labels and LABEL not in samples[0]:
        raise InvalidSamplesError(
            f"The metric {task.metric} needs labels, and the samples have none. Add a column, key or array called "
            "label, or name yours in "
            + spec_field("accuracy.task.labels")
            + ". Images take theirs from folders. Without labels, set "
            + spec_field("accuracy.task.metric")
            + " to cosine, ranking, retrieval or detection."
        )
    specs = {spec.name: spec for spec in signature.outputs}
    likely = list(specs)
    if task.metric.has_classes and len(specs) > 1:
        likely = class_scores(signature.outputs)
    elif task.metric is Metric.DETECTION and len(specs) > 1:
        likely = [name for name in specs if "box" in name.lower()]
    if not (task.output or len(likely) == 1):
        raise InvalidSpecError(
            "Name the output to score in " + spec_field("accuracy.task.output") + f": one of {', '.join(specs)}."
        )
    task = task.replace(output=task.output or likely[0])
    if task.metric is Metric.DETECTION:
        width = further.setup.first.outputs[str(task.output)].shape[-1:]
        if width not in ((4,), (5,), (6,)) or (width == (4,) and len(specs) > 1 and not task.scores):
            raise InvalidSpecError(
                "Detection needs boxes of four values with their scores in "
                + spec_field("accuracy.task.scores")
                + ", or of four "
                f"values, a score and perhaps a class, and has {describe(specs[str(task.output)])}. For another form, "
                "pass a function as the metric in Python."
            )
    return task


def task_examples(task: Task, further: FurtherExamples, purpose: Purpose) -> list[Example]:
    """Computes the task's examples, which hold only the outputs that are scored."""
    examples, size = [], 0
    for example in itertools.islice(further.as_given(further.setup.feed.scored(purpose), purpose), _MOST_EXAMPLES):
        outputs = {name: example.outputs[name] for name in (task.output, task.scores) if name}
        examples.append(Example(example.inputs, outputs, example.labels))
        _check_labels(task, examples[-1])
        if (size := size + sum(array.nbytes for array in (*example.inputs.values(), *outputs.values()))) > _MOST_BYTES:
            break
    if len(examples) < _FEWEST_EXAMPLES:
        raise InvalidSamplesError(
            "Too few samples are within "
            + spec_field("inputs.dims")
            + " to score the task. Give at least 12, or widen the ranges."
        )
    return examples


def _check_labels(task: Task, example: Example) -> None:
    labels, output = example.labels, example.outputs[str(task.output)]
    if labels is None or not task.metric.needs_labels:
        return
    if labels.dtype.kind not in "biuf":
        name = next((text for text in map(str, labels.flat) if not _is_number(text)), str(labels.flat[0]))
        raise InvalidSamplesError(
            f"The label {name[:80]!r} is neither a number nor the name of one of the model's classes. Give numbers "
            "from 0, or names from id2label in its config.json. For a label on each token, give a list."
        )
    if not np.isfinite(labels).all():
        raise InvalidSamplesError("A label is NaN or infinite. Correct it, or remove its sample.")
    has_classes = task.metric.has_classes and output.dtype.kind == "f" and output.size > labels.size
    classes = output.shape[-1] if has_classes else 1
    # The rows that only fill a fixed batch have no labels.
    answers, rows = output.size // classes, len(output) if output.ndim else 1
    if answers != labels.size and (answers * len(labels) != labels.size * rows or len(labels) > rows):
        raise InvalidSamplesError(
            f"Labels of the shape {list(labels.shape)} do not fit the output {task.output} {list(output.shape)}. "
            "Give one for each answer, and -100 for a token that has none, or check "
            + spec_field("accuracy.task.output")
            + " and "
            + spec_field("accuracy.task.metric")
            + "."
        )
    if task.metric.has_classes and output.dtype.kind == "f":
        count = max(classes, 2)
        if (wrong := labels[(labels != np.round(labels)) | (labels >= count)]).size:
            fix = "If the labels count from 1, subtract 1. Otherwise correct" if wrong.flat[0] == count else "Correct"
            raise InvalidSamplesError(
                f"The label {wrong.flat[0]:g} is not among the classes of the output {task.output}, which are 0 to "
                f"{count - 1}. {fix} it, or set " + spec_field("accuracy.task.metric") + " to regression."
            )


def _is_number(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdecimal()
