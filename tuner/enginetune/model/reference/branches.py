"""Computes examples for the branches that a flag picks, such as the first step of a merged decoder."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from enginetune.model.call_setup import CallSetup
from enginetune.model.inputs.flow import Flow
from enginetune.model.prepared import Example, Purpose, ShapePoint
from enginetune.model.reference.session import Reference, RunError


def other_branches(reference: Reference, setup: CallSetup, flow: Flow, purpose: Purpose) -> Iterator[Example]:
    """Yields the usual call with each flag the other way, since a caller may pass another value than the job's."""
    conditions = {node.input[0] for node in flow.nodes if node.op_type == "If"}
    usual = setup.feed.call(purpose, 0, setup.sizes(ShapePoint.OPT))
    for name, value in usual.items():
        if value.size == 1 and value.dtype.kind == "b" and conditions & flow.reach([name]):
            call = usual | {name: np.asarray(~value)}
            with suppress(RunError):  # That branch may need other sizes.
                outputs = reference.run(call)
                if not any(np.isnan(output).any() for output in outputs.values()):
                    yield Example(call, outputs)
