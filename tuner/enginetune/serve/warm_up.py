"""Warms an engine up on made-up inputs."""

from enginetune.model.inputs.calls import ones, usual_size
from enginetune.model.prepared import Arrays
from enginetune.runtime.engine import Engine


def warm_up(engine: Engine) -> Arrays:
    """Run a full batch and a single row at the usual sizes on every lane. Returns the inputs of that row."""
    for rows in dict.fromkeys((engine.batch_size, 1)):
        inputs = ones(engine.signature, usual_size(engine.signature, rows), engine.rules.index_limits)
        engine.warm_up(inputs)
    return inputs
