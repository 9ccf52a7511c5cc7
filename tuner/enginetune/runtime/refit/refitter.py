"""Changes a running engine's weights, for a refit or for an adapter."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from enginetune.api.spec import DeviceKind
from enginetune.model.prepared import Arrays
from enginetune.runtime.lane import Lane
from enginetune.runtime.refit.lora import BaseWeights
from enginetune.runtime.refit.weight_map import WEIGHTS_FILE, WeightMap
from enginetune.runtime.refit.weights import CheckedWeights, DeviceRefitter, Weights, checked, refit_on_host

Alone = Callable[[], AbstractContextManager[Sequence[Lane]]]
"""Waits for an engine's calls, and yields all its lanes."""


class Refitter:
    """Checks all weights before it applies any."""

    def __init__(self, folder: Path, weight_map: WeightMap, device: DeviceKind) -> None:
        self._map, self._device, self._base = weight_map, device, BaseWeights(folder, weight_map)
        self._stored = folder / WEIGHTS_FILE
        self._adapted: set[str] = set()
        self._on_device: DeviceRefitter | None = None
        self._lock = threading.Lock()

    def refit(self, weights: Weights, alone: Alone) -> None:
        fitting = checked(weights, self._map, self._device)
        names = [weight.name for weight, _ in fitting]
        with self._lock:
            slots = self._apply(fitting, alone)
            self._adapted = set()
            if not (isinstance(weights, Path) and weights == self._stored):  # The base is read from that file.
                self._base.replace(names, slots)

    def load_lora(self, path: Path, scale: float, alone: Alone) -> None:
        with self._lock:
            merged = self._base.merged(path, scale)
            self._apply(checked(merged, self._map, self._device), alone)
            self._adapted = set(merged)

    def unload_lora(self, alone: Alone) -> None:
        with self._lock:
            if self._adapted:
                self._apply([], alone)
            self._adapted = set()

    def _apply(self, weights: CheckedWeights, alone: Alone) -> Arrays:
        """Also gives back their base to the weights of an adapter that are not among these."""
        if left := self._adapted - {weight.name for weight, _ in weights}:
            weights = [*checked(self._base.read(left), self._map, self._device), *weights]
        with alone() as lanes:
            if self._device is DeviceKind.CPU:
                return refit_on_host(lanes[0].sessions, weights)  # The lanes on a CPU share one session.
            from enginetune.runtime.cuda.lane import CudaLane

            runners = [runner for lane in lanes if isinstance(lane, CudaLane) for runner in lane.runners]
            self._on_device = self._on_device or DeviceRefitter(runners)
            self._on_device.refit(weights)
            return {}
