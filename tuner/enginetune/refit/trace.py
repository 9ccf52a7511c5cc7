"""Follows weights through the rewrites, by rewriting the twin as well and looking at what differs.

No rewrite has to keep books, and one that mixes a weight into something else cannot go unnoticed.
"""

from pathlib import Path

import numpy as np
import onnx

from enginetune.api.errors import CandidateError
from enginetune.model.prepared import Array, Arrays
from enginetune.refit.plan import RefitPlan, Slot, Weight
from enginetune.refit.weights import onnx_weights

_ADVICE = "so it could not be refitted; name fewer weights in spec.refit.weights to allow this"


def trace(twin_weights: Arrays, graph: Path, twin_graph: Path) -> RefitPlan:
    ours, theirs = onnx_weights(graph), onnx_weights(twin_graph)
    nodes = [list(onnx.load(path, load_external_data=False).graph.node) for path in (graph, twin_graph)]
    if nodes[0] != nodes[1] or ours.keys() != theirs.keys():
        raise CandidateError(f"the rewritten graph depends on the values of a refittable weight, {_ADVICE}")
    slots: dict[str, list[Slot]] = {name: [] for name in twin_weights}
    for name, changed in theirs.items():
        if changed.tobytes() == ours[name].tobytes():
            continue
        likeliest_first = sorted(twin_weights, key=lambda source: not name.startswith(source))
        source = next((source for source in likeliest_first if _is_cast_of(changed, twin_weights[source])), None)
        if source is None:
            raise CandidateError(f"a rewrite computed {name} from a refittable weight, {_ADVICE}")
        slots[source].append(Slot(name=name, dtype=changed.dtype.name, shape=changed.shape))
    return RefitPlan(
        weights=[
            Weight(name=name, dtype=array.dtype.name, shape=array.shape, slots=slots[name])
            for name, array in twin_weights.items()
        ]
    )


def _is_cast_of(copy: Array, source: Array) -> bool:
    if copy.size != source.size or copy.dtype.kind in "iu":
        return False
    expected = source.astype(copy.dtype).astype(np.float32).ravel()
    # A conversion may round the smallest values away from zero.
    return bool(np.allclose(copy.astype(np.float32).ravel(), expected, rtol=0, atol=1e-6))
