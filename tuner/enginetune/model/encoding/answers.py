"""Turns a model's scores into the probabilities or the scores that a caller gets."""

import numpy as np

from enginetune.api.pipeline import Activation
from enginetune.model.prepared import Array


def activated(scores: Array, activation: Activation) -> Array:
    """Returns float32. A softmax goes over the last axis."""
    values = np.asarray(scores, np.float32)
    if activation == "softmax":
        powers = np.exp(values - values.max(-1, keepdims=True))
        values = powers / powers.sum(-1, keepdims=True)
    elif activation == "sigmoid":
        values = np.exp(-np.logaddexp(np.float32(0), -values))
    elif activation == "tanh":
        values = np.tanh(values)
    return values
