"""Inputs that need no samples. An engine holds none, since they may be private."""

from collections.abc import Mapping

import numpy as np

from enginetune.api.calls import Size
from enginetune.api.signature import Signature
from enginetune.model.inputs.axes import shape_at
from enginetune.model.prepared import Arrays


def usual_size(signature: Signature, rows: int) -> Size:
    return Size(rows=rows, dims={axis: tuned.opt for axis, tuned in signature.dims.items()})


def ones(signature: Signature, size: Size, index_limits: Mapping[str, int]) -> Arrays:
    """Returns ones for each input that the job did not fix.

    One is a valid token, mask and length, and suits roots and divisions.
    """
    sizes = size.dims | {signature.batch_dim or "": size.rows}
    return {
        spec.name: np.full(shape_at(spec, sizes), one_for(spec.name, index_limits), spec.dtype)
        for spec in signature.inputs
        if spec.name not in signature.values
    }


def one_for(name: str, index_limits: Mapping[str, int]) -> int:
    """Returns 1, or 0 for an input that indexes a table of one row."""
    return int(index_limits.get(name) != 1)
