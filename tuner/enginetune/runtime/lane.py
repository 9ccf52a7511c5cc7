"""A lane serves one call at a time. An engine has as many as its concurrency."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from enginetune.backends.sessions import HostSession
from enginetune.model.prepared import Arrays

Cuts = Mapping[str, tuple[int | None, ...]]
"""For an output of a padded call, how many places of each axis are its own. None stands for all."""
WHOLE: Cuts = MappingProxyType({})


class Lane(Protocol):
    """A path through an engine that serves one call at a time."""

    notes: list[str]
    sessions: Sequence[object]

    def run(self, inputs: Arrays, outputs: Collection[str], on_gpu: Collection[str] = (), cuts: Cuts = WHOLE) -> Arrays:
        """Run one batch of a shape that was tuned. The arrays in and out have the original model's types.

        A lane on a GPU also takes arrays that are there, and leaves the outputs in `on_gpu` there in its own types.
        """
        ...

    def prepare(self, inputs: Arrays) -> None:
        """Make whatever later calls of these shapes can reuse."""
        ...

    def keep(self, inputs: Arrays) -> Arrays:
        """Some inputs as a sequence holds its state: on a GPU they are there, in the lane's own types."""
        ...


class HostLane:
    """The CPU needs no buffers or streams, only the casts for a graph with narrower inputs and outputs."""

    def __init__(self, session: HostSession, output_types: Mapping[str, np.dtype[Any]]) -> None:
        self._session = session
        self._output_types = output_types
        self.notes: list[str] = []
        self.sessions: Sequence[object] = [session]

    def prepare(self, inputs: Arrays) -> None:
        """A session on a CPU keeps nothing for a shape that its first run would not make."""

    def keep(self, inputs: Arrays) -> Arrays:
        return inputs

    def run(self, inputs: Arrays, outputs: Collection[str], on_gpu: Collection[str] = (), cuts: Cuts = WHOLE) -> Arrays:
        types = self._session.input_types
        results = self._session.run({name: inputs[name].astype(dtype, copy=False) for name, dtype in types.items()})
        results |= {name: results[name][tuple(map(slice, cuts[name]))] for name in outputs if name in cuts}
        return {name: results[name].astype(self._output_types[name], copy=False) for name in outputs}
