"""Finds the longest input that a model takes, by running it.

A config cannot be trusted with that: RoBERTa's says 514 where the model takes 512, and an ONNX file may have none.
"""

from collections.abc import Callable


def longest_size(runs: Callable[[int], bool], known: int, ceiling: int) -> int:
    """Returns the largest size up to `ceiling` at which a model runs. It is `ceiling` if no limit is found.

    The model runs at the size `known`. No run is tried at more than twice a size that has worked, since a model may
    build a mask of the size's square before it fails.
    """
    while known < ceiling:
        size = min(1 << known.bit_length(), ceiling)
        if not runs(size):
            # Most limits are a power of two, which one more run shows.
            return last_true(runs, known + 1, size) if known + 1 < size and runs(known + 1) else known
        known = size
    return ceiling


def last_true(holds: Callable[[int], bool], true_at: int, false_at: int) -> int:
    """Bisects between two sizes, in either order, and returns the one next to the change at which `holds` is true."""
    while abs(false_at - true_at) > 1:
        middle = (true_at + false_at) // 2
        true_at, false_at = (middle, false_at) if holds(middle) else (true_at, middle)
    return true_at
