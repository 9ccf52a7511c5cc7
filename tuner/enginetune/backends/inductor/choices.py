"""Chooses a kernel for each shape of layer, by timing those that suit it on the GPU."""

import itertools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)
K = TypeVar("K")

REFERENCE = "reference"
"""The name of a kernel that is slow but takes any shape. It runs only where no other does."""

_CALLS = 4
_REPLAYS = 12
# Kernels of one layer differ only in how they round. One that is further off than this from the first is wrong.
_MOST_ERROR = 0.03


class Choices:
    """Ranks each layer's kernels, since a program is run with real tensors first and then traced with none.

    A layer whose sizes vary is traced with fewer kernels than it ran with, so the fastest alone would not do.
    """

    def __init__(
        self,
        known: Mapping[str, list[str]] | None = None,
        *,
        measures: bool = False,
        times: dict[object, float] | None = None,
    ) -> None:
        """`times` gets the microseconds of each layer's best kernel."""
        self._times, self._time_by_shape = times, dict[str, float]()
        self.by_shape = dict(known or {})
        self.measures = measures
        self._by_layer: dict[object, list[str]] = {}

    def pick(
        self,
        layer: object,
        kernels: Mapping[str, K],
        family: str,
        describe: Callable[[], str],
        trial: Callable[[K], tuple[Callable[[], object], Tensor]],
    ) -> K:
        """Returns the best of the kernels, whose names are `family` or `family:variant`. The first must fit any shape.

        Those of the wanted family come before all others. `trial` gives a call to time, and the layer's result.
        """
        if self.measures and layer not in self._by_layer and len(kernels) > 1:
            shape = f"{describe()} {family} of {len(kernels)}"
            if shape not in self.by_shape:
                self.by_shape[shape] = _ranked(kernels, family, shape, trial)
            self._by_layer[layer] = self.by_shape[shape]
        return next(kernels[name] for name in (*self._by_layer.get(layer, ()), *kernels) if name in kernels)

    def note_time(
        self,
        layer: object,
        describe: Callable[[], str],
        call: Callable[[], Callable[[], object]],
        *,
        adds: bool = False,
    ) -> None:
        """Times a layer's best kernel, or one that `adds` to that, if times are wanted. `call` gives the call."""
        if self._times is not None:
            if (shape := describe()) not in self._time_by_shape:
                self._time_by_shape[shape] = microseconds(call())
            self._times[layer] = self._time_by_shape[shape] + adds * self._times.get(layer, 0)


def described(*parts: object) -> str:
    """Returns a key that is equal for layers on which kernels take equal times."""
    return " ".join(
        f"{part.dtype}{tuple(part.shape)}{part.stride()}" if isinstance(part, Tensor) else str(part) for part in parts
    )


def _ranked(
    kernels: Mapping[str, K], family: str, shape: str, trial: Callable[[K], tuple[Callable[[], object], Tensor]]
) -> list[str]:
    expected, times = trial(next(iter(kernels.values())))[1].float(), {}
    names = [name for name in kernels if name.partition(":")[0] == family] or [n for n in kernels if n != REFERENCE]
    # A Triton kernel is compiled in its first call. Any error shows again below.
    torch.cuda.synchronize()
    with ThreadPoolExecutor() as pool:
        for name in names:
            if name.startswith("triton"):
                pool.submit(trial, kernels[name])
    torch.cuda.synchronize()
    for name in names:
        try:
            call, result = trial(kernels[name])
            if not (result.float() - expected).norm() > _MOST_ERROR * expected.norm():
                times[name] = microseconds(call)
        except Exception as error:  # Libraries refuse shapes, and a tile can be too large for the GPU.
            torch.cuda.synchronize()  # Raises again if the GPU itself has failed.
            logger.debug("%s does not run %s: %s", name, shape, error)
    logger.debug("%s: %s", shape, {name: round(time, 1) for name, time in times.items()})
    return sorted(times, key=times.__getitem__)


def microseconds(call: Callable[[], object]) -> float:
    """Times a call as the shortest of several replays of a CUDA graph, which leaves out Python and other load."""
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    call()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for _ in range(_CALLS):
            call()
    finally:
        graph.capture_end()
    torch.cuda._sleep(400_000)  # All replays are queued before the first begins.
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(marks)) * 1000 / _CALLS
