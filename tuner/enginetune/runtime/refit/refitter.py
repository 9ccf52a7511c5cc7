"""Changes a running engine's weights, for a refit or for an adapter."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from enginetune.api.spec import DeviceKind
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array
from enginetune.runtime.lane import Lane
from enginetune.runtime.refit.lora import Adapter, BaseWeights
from enginetune.runtime.refit.weight_map import WEIGHTS_FILE, WeightMap
from enginetune.runtime.refit.weights import CheckedWeights, DeviceRefitter, Weights, checked, refit_on_host

if TYPE_CHECKING:
    from enginetune.runtime.refit.device_merge import DeviceMerger

Alone = Callable[[], AbstractContextManager[Sequence[Lane]]]
"""Waits for an engine's calls, and yields all its lanes."""


class Refitter:
    """Checks a change, and returns the call that applies it. The caller holds `lock` over both."""

    def __init__(self, folder: Path, weight_map: WeightMap, device: DeviceKind) -> None:
        self.map, self.base, self.lock = weight_map, BaseWeights(folder, weight_map), threading.Lock()
        self._device, self._stored = device, folder / WEIGHTS_FILE
        self._adapted: set[str] = set()
        self._on_device: DeviceRefitter | None = None
        self._merger: DeviceMerger | None = None

    def refitting(self, weights: Weights | None) -> Callable[[Alone], None]:
        """Any adapter is unloaded, also without new weights."""
        fitting = [] if weights is None else checked(weights, self.map, self._device)
        names = [weight.name for weight, _ in fitting]

        def apply(alone: Alone) -> None:
            slots = self._apply(fitting, alone)
            self._adapted = set()
            if self._merger:
                self._merger.forget(names)
            if isinstance(weights, Path) and weights == self._stored:  # The base is read from that file.
                self.base.restore(names)
            else:
                self.base.replace(names, slots)

        return apply

    def adapting(self, adapter: Adapter) -> Callable[[Alone], None]:
        if not (adapter.changes or adapter.replaced):
            return self.refitting(None)
        merged = self._merged_on_device(adapter) or checked(self.base.merged(adapter), self.map, self._device)

        def apply(alone: Alone) -> None:
            self._apply(merged, alone)
            self._adapted = {weight.name for weight, _ in merged}

        return apply

    def _merged_on_device(self, adapter: Adapter) -> CheckedWeights | None:
        """Leaves it to the host if a weight has both a new value and factors, which add to that value."""
        if self._device is DeviceKind.CPU or adapter.changes.keys() & adapter.replaced.keys():
            return None
        from enginetune.runtime.cuda.exchange import baseline_runs_on_gpu
        from enginetune.runtime.refit import device_merge

        if not baseline_runs_on_gpu():
            return None
        self._merger = self._merger or device_merge.DeviceMerger(self.base, self.map)
        self._merger.bases(adapter.replaced)  # Unloading needs them.
        replaced = checked(adapter.replaced, self.map, self._device) if adapter.replaced else []
        return (merged := self._merger.merged(adapter.changes)) and [*replaced, *merged]

    def _apply(self, weights: CheckedWeights, alone: Alone) -> Mapping[str, Array | DeviceTensor]:
        """Also gives back their base to the weights of an adapter that are not among these."""
        if left := self._adapted - {weight.name for weight, _ in weights}:
            bases = self._merger.bases(left) if self._merger else checked(self.base.read(left), self.map, self._device)
            weights = [*bases, *weights]
        if not weights:
            return {}
        with alone() as lanes:
            if self._device is DeviceKind.CPU:
                return refit_on_host(lanes[0].sessions, weights)  # The lanes on a CPU share one session.
            from enginetune.runtime.cuda.lane import CudaLane

            runners = [runner for lane in lanes if isinstance(lane, CudaLane) for runner in lane.runners]
            self._on_device = self._on_device or DeviceRefitter(runners)
            return self._on_device.refit(weights)
