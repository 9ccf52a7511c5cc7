"""Compares the answers of two engines. New weights may change them, but not stop listening to the inputs."""

from collections.abc import Iterator, Sequence

import numpy as np

from enginetune.api.engine import OutputChange
from enginetune.api.signature import TensorSpec
from enginetune.catalog.rules.regression import constant_output
from enginetune.model.outputs import class_scores
from enginetune.model.prepared import Array, Arrays, arrays_digest
from enginetune.model.reference.distance import distance

_ROUNDING = 1e-6
_MOST_OUTPUTS = 4
# Where the earlier engine picked another class this often, one class for all is no accident, however rare the others.
_FEWEST_OTHERS = 5


def constant_outputs(calls: Sequence[Arrays], answers: Sequence[Arrays], *, real: bool) -> list[str]:
    """Lists the outputs that are all zero, or the same for different calls.

    On synthetic data only floats count, since a label may well be constant there.
    """
    varied = len({arrays_digest(call) for call in calls}) > 1

    def is_constant(arrays: list[Array]) -> bool:
        if not (real or arrays[0].dtype.kind == "f"):
            return False
        is_zero = arrays[0].size > 1 and not any(array.any() for array in arrays)
        return is_zero or (varied and all(distance(array, arrays[0]) <= _ROUNDING for array in arrays[1:]))

    return [name for name in answers[0] if is_constant([answer[name] for answer in answers])]


def degenerations(
    calls: Sequence[Arrays], before: Sequence[Arrays], after: Sequence[Arrays], specs: list[TensorSpec], *, real: bool
) -> Iterator[str]:
    """Yields a sentence for each way in which the later answers are degenerate and the earlier ones were not."""
    were, are = (constant_outputs(calls, answers, real=real) for answers in (before, after))
    scores = class_scores(specs)
    for name, old, new in _shared(before, after):
        if all(np.isfinite(array).all() for array in old) and not all(np.isfinite(array).all() for array in new):
            yield f"its output {name} has values that are not finite"
        elif name in are and name not in were:
            yield constant_output(name)
        elif real and name in scores and _has_collapsed(_predictions(old), _predictions(new)):
            yield f"its output {name} picks the same class for every sample"


def output_changes(before: Sequence[Arrays], after: Sequence[Arrays], specs: list[TensorSpec]) -> list[OutputChange]:
    """Lists how each output has changed, the largest difference first."""
    changes, scores = [], class_scores(specs)
    for name, old, new in _shared(before, after):
        worst = max(distance(later, earlier) for earlier, later in zip(old, new, strict=True))
        change = OutputChange(name=name, relative_difference=float(f"{worst:.3g}") if np.isfinite(worst) else None)
        if name in scores and np.isfinite(worst) and len(was := _predictions(old)):
            change = change.replace(top1_agreement=round(float(np.mean(was == _predictions(new))), 4))
        changes.append((worst, change))
    return [change for _, change in sorted(changes, key=lambda pair: -pair[0])[:_MOST_OUTPUTS]]


def _shared(before: Sequence[Arrays], after: Sequence[Arrays]) -> Iterator[tuple[str, list[Array], list[Array]]]:
    for name in (name for name in after[0] if name in before[0]):
        yield name, [answer[name] for answer in before], [answer[name] for answer in after]


def _predictions(scores: list[Array]) -> Array:
    picks = [array.argmax(-1).ravel() for array in scores if array.size and array.shape[-1] > 1]
    return np.concatenate(picks) if picks else np.zeros(0, int)


def _has_collapsed(before: Array, after: Array) -> bool:
    return len(np.unique(after)) == 1 and int(np.count_nonzero(before != after[0])) >= _FEWEST_OTHERS
