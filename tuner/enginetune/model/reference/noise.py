"""Finds what can be checked of a model whose answers differ from run to run."""

import itertools
from collections.abc import Sequence

import numpy as np

from enginetune.api.errors import InvalidModelError
from enginetune.model.noise import with_fixed_noise
from enginetune.model.prepared import Arrays, Purpose, ShapePoint
from enginetune.model.reference.call_setup import CallSetup
from enginetune.model.reference.distance import distance
from enginetune.model.reference.examples import SAME_ANSWER, unrepeatable_outputs
from enginetune.model.reference.session import Reference, RunError

_RUNS = 6


def fixed_reference(reference: Reference, setup: CallSetup) -> Reference | None:
    """Returns a session for the model's copy with fixed noise, if there is one that runs and repeats its answers."""
    if not (copy := with_fixed_noise(reference.model)):
        return None
    call = setup.first.inputs
    try:
        fixed = reference.of_graph(copy)
        fixed.run(setup.feed.call(Purpose.SEARCH, 0, setup.sizes(ShapePoint.MIN)))  # Its noise may be empty there.
        if unrepeatable_outputs(fixed, call, ()) or any(np.isnan(each).any() for each in fixed.run(call).values()):
            return None
    except (InvalidModelError, RunError):
        return None
    # The cost decides how many examples are made, and their inputs name the study.
    fixed.model, fixed.bytes_written = reference.model, reference.bytes_written
    return fixed


def fresh_outputs(reference: Reference, call: Arrays, names: Sequence[str]) -> list[str]:
    """Lists those of the outputs that change in nearly every run of a call, so that an engine's have to change too."""
    pairs = itertools.pairwise(reference.run_again(call) for _ in range(_RUNS))
    repeats = [
        {name for name in names if distance(after[name], before[name]) <= SAME_ANSWER} for before, after in pairs
    ]
    return [name for name in names if sum(name in each for each in repeats) <= 1]
