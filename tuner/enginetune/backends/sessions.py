"""The interfaces of a loaded model, which the engine calls."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from enginetune.api.figures import LayerTime
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array, Arrays


class HostSession(Protocol):
    """A loaded model on the CPU. Safe to call from several threads."""

    input_types: Mapping[str, np.dtype[Any]]

    def run(self, inputs: Arrays) -> Arrays: ...


class DeviceSession(Protocol):
    """A loaded model that queues its work on one CUDA stream. One thread uses it at a time."""

    input_types: Mapping[str, np.dtype[Any]]
    notes: list[str]
    """What a user should know of how the model runs, such as operators that are left on the CPU."""

    def run(self, inputs: Mapping[str, DeviceTensor]) -> dict[str, DeviceTensor]:
        """Queue one run into outputs of the session's own, which last until its next run."""

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        """Returns a call that queues one run on these tensors. With CUDA_GRAPH on, it must not wait for the stream.

        The engine keeps the call for as long as any graph that was captured from it.
        """


@runtime_checkable
class Overlapping(Protocol):
    """An optional capability of a session on a GPU, which OVERLAP needs."""

    waiting_kernels: Collection[str]
    """The names of the kernels that touch no memory before `griddepcontrol.wait`."""


@runtime_checkable
class Profiling(Protocol):
    """An optional capability of a session whose request asked for a profile."""

    def layer_times(self) -> list[LayerTime]:
        """The typical time of each layer in the runs so far."""


@runtime_checkable
class Refitting(Protocol):
    """An optional capability of a session that was built from a graph with refittable weights."""

    def refit(self, weights: Mapping[str, Array | DeviceTensor]) -> None:
        """Replace some of those weights, named, shaped and typed as in that graph. The caller has checked all that.

        A session on a GPU gets DeviceTensors, which stay valid and unchanged until the next refit of the same name,
        and queues the work on its stream. Calls are bound and captured again afterwards,
        unless the session's `reads_weights_in_place` is true and no address is new.
        """
