"""Tries a single sample on the original model, before it is known how the model is called."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from enginetune.api.spec import Inputs
from enginetune.model.inputs.axes import axis_names, shape_at, with_sums
from enginetune.model.inputs.declared import declared_inputs
from enginetune.model.inputs.synthetic import fixed_value
from enginetune.model.prepared import Arrays
from enginetune.model.reference.session import Reference, RunError


@dataclass(frozen=True)
class SampleProbe:
    """Runs samples in a session of its own, since a Reference takes the cost of its first run for the usual one."""

    model: onnx.ModelProto
    job: Inputs
    path: Path
    scratch: Path

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self.model, self.path, self.scratch)

    def runs(self, sample: Arrays) -> bool:
        """True if the model runs on a sample of one row. Inputs that it lacks get the job's values, or else ones."""
        inputs, job = declared_inputs(self.model), self.job
        sizes = {name: job.dims[name].opt if name in job.dims else 1 for name in axis_names(inputs)}
        for spec in (spec for spec in inputs if spec.name in sample):
            pairs = zip(spec.shape, sample[spec.name].shape, strict=True)
            sizes |= {axis: size for axis, size in pairs if isinstance(axis, str)}
        sizes = with_sums(sizes)
        call = {
            spec.name: np.resize(sample[spec.name], shape_at(spec, sizes)).astype(spec.dtype)
            if spec.name in sample and spec.name not in job.values
            else fixed_value(spec, job.values.get(spec.name, 1), sizes)
            for spec in inputs
        }
        try:
            self._reference.run_again(call)
        except RunError:
            return False
        return True
