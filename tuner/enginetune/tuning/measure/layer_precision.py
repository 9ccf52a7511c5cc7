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
    option = EIGHT_BIT_LAYERS
    is_asked = option.name in backend(candidate.backend).options and not option.is_set_in(candidate.options)
    if not (is_asked and candidate.precision in (option.precisions or ())):
        return set()
    # Only these options change what the layers multiply. The others might take a fast kernel from the first to ask.
    deciding = (FIXED_CACHE.name, PACK_TOKENS.name, SCALES.name)
    options = {name: value for name, value in candidate.options.items() if name in deciding}
    narrow = candidate.replace(options=options | {ROUNDING.name: "nearest"}, keep=(), batch_size=candidate.rows_per_run)
    folder = context.shared(candidate.backend)
    key = "layers-" + fingerprint(context.model.info, narrow.precision, narrow.batch_size, options)
    if not (known := shared_cache.read(folder, key, ".json")):
        try:
            slower = _not_faster(timed(narrow), timed(in_fp16(narrow)))
        except LackingNodesError:  # The parts of a graph are not timed.
            slower = set()
        shared_cache.write(folder, key, ".json", json.dumps(sorted(slower)).encode())
        known = shared_cache.read(folder, key, ".json")  # Of two that were written at once, all take the first.
    return set(json.loads(next(iter(known.values()))))


def in_fp16(candidate: Candidate) -> Candidate:
    known = backend(candidate.backend).options
    unfit = [name for name in candidate.options if Precision.FP16 not in (known[name].precisions or Precision)]
    return candidate.without(unfit).replace(precision=Precision.FP16, keep=())


def _not_faster(narrow: Sequence[TimedLayers], wide: Sequence[TimedLayers]) -> set[str]:
    """Takes the layers of one model in 8 bits and in fp16. One that has no time in fp16 needs no kernel of its own."""
    times = {node: each.microseconds / len(each.nodes) for each in wide for node in each.nodes}
    slow = (
        each
        for each in narrow
        if each.is_quantized and _LEAST_GAIN * each.microseconds > sum(times.get(node, 0) for node in each.nodes)
    )
    return {node for each in slow for node in each.nodes}
