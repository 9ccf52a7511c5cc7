"""Finds the layers that 8 bits do not speed up. They stay in fp16, which also leaves their error to the others."""

import json
from collections.abc import Callable, Sequence

from enginetune.api.base import fingerprint
from enginetune.api.errors import LackingNodesError
from enginetune.api.spec import Precision
from enginetune.backends import shared_cache
from enginetune.backends.base import TimedLayers
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import EIGHT_BIT_LAYERS, FIXED_CACHE, PACK_TOKENS
from enginetune.backends.registry import backend
from enginetune.backends.rewriting.quantization import ROUNDING, SCALES

# A layer has to gain this much, to pay for rounding its input too.
_LEAST_GAIN = 1.1


def slower_in_eight_bits(
    context: TuningContext, candidate: Candidate, timed: Callable[[Candidate], Sequence[TimedLayers]]
) -> set[str]:
    """Returns the nodes that a candidate leaves in fp16.

    They are measured once and shared, so that a trial, its repair and the finals all build the same graph.
    """
    if not (narrow := _as_timed(candidate)):
        return set()
    folder, key = context.shared(candidate.backend), _key(context, narrow)
    if not (known := shared_cache.read(folder, f"layers-{key}", ".json")):
        try:
            pairs = _beside_fp16(timed(narrow), timed(in_fp16(narrow)))
        except LackingNodesError:  # The parts of a graph are not timed.
            pairs = []
        slower = {node for each, wide in pairs if _LEAST_GAIN * each.microseconds > wide for node in each.nodes}
        saved = {node: (wide - each.microseconds) / len(each.nodes) for each, wide in pairs for node in each.nodes}
        shared_cache.write(folder, f"savings-{key}", ".json", json.dumps(saved).encode())
        shared_cache.write(folder, f"layers-{key}", ".json", json.dumps(sorted(slower)).encode())
        # Of two that were written at once, all take the first.
        known = shared_cache.read(folder, f"layers-{key}", ".json")
    return set(json.loads(next(iter(known.values()))))


def saved_in_eight_bits(context: TuningContext, candidate: Candidate) -> dict[str, float]:
    """Returns the microseconds that each layer saves over fp16, if a build of the candidate has measured them."""
    if not (narrow := _as_timed(candidate)):
        return {}
    known = shared_cache.read(context.shared(candidate.backend), f"savings-{_key(context, narrow)}", ".json")
    return dict(json.loads(next(iter(known.values()), b"{}")))


def in_fp16(candidate: Candidate) -> Candidate:
    known = backend(candidate.backend).options
    unfit = [name for name in candidate.options if Precision.FP16 not in (known[name].precisions or Precision)]
    return candidate.without(unfit).replace(precision=Precision.FP16, keep=())


def _as_timed(candidate: Candidate) -> Candidate | None:
    """Returns the candidate whose layers are timed for this one, or None if it gives all its layers one precision."""
    option = EIGHT_BIT_LAYERS
    is_asked = option.name in backend(candidate.backend).options and not option.is_set_in(candidate.options)
    if not (is_asked and candidate.precision in (option.precisions or ())):
        return None
    # Only these options change what the layers multiply. The others might take a fast kernel from the first to ask.
    deciding = (FIXED_CACHE.name, PACK_TOKENS.name, SCALES.name)
    options = {name: value for name, value in candidate.options.items() if name in deciding}
    return candidate.replace(options=options | {ROUNDING.name: "nearest"}, keep=(), batch_size=candidate.rows_per_run)


def _key(context: TuningContext, narrow: Candidate) -> str:
    return fingerprint(context.model.info, narrow.precision, narrow.batch_size, narrow.without([ROUNDING.name]).options)


def _beside_fp16(narrow: Sequence[TimedLayers], wide: Sequence[TimedLayers]) -> list[tuple[TimedLayers, float]]:
    """Pairs each kernel in 8 bits with its layers' time in fp16. A layer without such a time needs no kernel there."""
    times = {node: each.microseconds / len(each.nodes) for each in wide for node in each.nodes}
    return [(each, sum(times.get(node, 0) for node in each.nodes)) for each in narrow if each.is_quantized]
