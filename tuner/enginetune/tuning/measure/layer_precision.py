"""Finds the layers that 8 bits do not speed up. They stay in fp16, which also leaves their error to the others."""

from collections.abc import Sequence

from enginetune.backends.base import TimedLayers

# A layer has to gain this much, to pay for rounding its input too.
_LEAST_GAIN = 1.1


def not_faster(narrow: Sequence[TimedLayers], wide: Sequence[TimedLayers]) -> set[str]:
    """Takes the layers of one model in 8 bits and in fp16. One that has no time in fp16 needs no kernel of its own."""
    times = {node: each.microseconds / len(each.nodes) for each in wide for node in each.nodes}
    slow = (
        each
        for each in narrow
        if each.is_quantized and _LEAST_GAIN * each.microseconds > sum(times.get(node, 0) for node in each.nodes)
    )
    return {node for each in slow for node in each.nodes}
