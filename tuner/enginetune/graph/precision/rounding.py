"""Rounds a weight so that its later values make up for the errors of the earlier ones, as GPTQ does."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginetune.api.base import fingerprint
from enginetune.graph.cache import StepCache
from enginetune.model.prepared import Array

# Without VNNI, x86 adds neighbouring products in 16 bits, which saturates if their weights sum to more than this.
_MOST_OF_A_PAIR = 128
_BLOCK = 64
# Few samples show correlations that are only chance. So the damping grows with the inputs for each sample.
_DAMPING, _DAMPING_OF_FEW = 0.01, 1.0


@dataclass(frozen=True)
class Levels:
    """The values that a weight may take: whole multiples of `steps`, from `low` to `high` times.

    Each array is [groups of inputs, outputs], or broadcasts to that.
    """

    steps: Array
    low: Array | int = -127
    high: Array | int = 127
    group_size: int | None = None
    """The inputs that share a step, if not all do."""
    limits_pairs: bool = False
    """Whether the kernel may add neighbouring products in 16 bits."""


@dataclass(frozen=True)
class LayerInputs:
    """Some of the rows that a layer multiplies by its weight."""

    rows: Array
    cache: StepCache
    key: str

    def rounded(self, columns: Array, levels: Levels, factors: Array | int = 1) -> Array:
        """Returns a weight's levels, for inputs that are multiplied by `factors`. A repair asks for them many times."""

        def write(folder: Path) -> None:
            np.save(folder / "levels.npy", compensated(columns, levels, self.rows * factors).astype(np.int16))

        digest = hashlib.sha256()
        for part in (columns, levels.steps, levels.low, levels.high, factors):
            digest.update(np.ascontiguousarray(part).data)
        key = fingerprint(self.key, digest.hexdigest(), levels.group_size, levels.limits_pairs)
        return np.asarray(np.load(self.cache.get(key, write) / "levels.npy"))


def compensated(columns: Array, levels: Levels, inputs: Array) -> Array:
    """Returns the levels whose product with these rows of inputs is closest to that of the weight.

    The inputs' mean counts too, so this also takes off the bias that rounding gives an output.
    """
    feedback, result, gaps = _feedback(inputs), np.empty_like(columns, order="C"), np.empty_like(columns, order="C")
    steps, lows, highs = np.broadcast_arrays(np.atleast_2d(levels.steps), levels.low, levels.high)
    for start in range(0, len(columns), _BLOCK):
        block = columns[start : start + _BLOCK] + feedback[start : start + _BLOCK, :start] @ gaps[:start]
        for row, wanted in enumerate(block, start):
            group = row // (levels.group_size or len(columns))
            level = np.rint((wanted + feedback[row, start:row] @ gaps[start:row]) / steps[group])
            if levels.limits_pairs and row % 2:
                level = np.clip(level, -_MOST_OF_A_PAIR - result[row - 1], _MOST_OF_A_PAIR - result[row - 1])
            result[row] = np.clip(level, lows[group], highs[group])
            gaps[row] = columns[row] - result[row] * steps[group]
    return result


def _feedback(inputs: Array) -> Array:
    """Returns, for each input, how much of the error in each earlier input's weight its own weight should take over."""
    rows = inputs[np.isfinite(inputs).all(1)]
    rows = rows / (np.abs(rows).max(initial=0) or 1)
    gram = rows.T @ rows
    damping = _DAMPING + _DAMPING_OF_FEW * len(gram) / max(len(rows), 1)
    gram[np.diag_indices_from(gram)] += damping * (np.trace(gram) / len(gram) or 1)
    upper = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / upper.diagonal()).T)
