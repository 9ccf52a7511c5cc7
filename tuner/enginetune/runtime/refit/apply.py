"""Hands checked weights to an engine's sessions, in the types of the built graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.backends.sessions import Refitting
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array
from enginetune.runtime.refit.weight_map import Slot, Weight

if TYPE_CHECKING:
    from enginetune.runtime.cuda.runner import CudaRunner

Checked = Sequence[tuple[Weight, Array | DeviceTensor]]


def refit_on_host(sessions: Sequence[object], weights: Checked) -> None:
    arrays: dict[str, Array] = {}
    for weight, value in weights:
        if isinstance(value, DeviceTensor):
            raise InvalidInputsError(
                f"Weight {weight.name!r} is on a GPU, but this engine is on the CPU. Copy it there."
            )
        # Copied, so that the caller's array may change afterwards.
        arrays |= {slot.name: np.array(value, slot.dtype, order="C").reshape(slot.shape) for slot in weight.slots}
    for session in sessions:
        assert isinstance(session, Refitting)
        session.refit(arrays)


class DeviceRefitter:
    """Keeps one buffer for each weight, from its first refit on, and shares it among all sessions."""

    def __init__(self, runners: Sequence["CudaRunner"]) -> None:
        self._runners = runners
        self._tensors: dict[str, DeviceTensor] = {}

    def refit(self, weights: Checked) -> None:
        from enginetune.device.cuda import wait_for_default_stream
        from enginetune.runtime.cuda.casting import cast
        from enginetune.runtime.cuda.transfer import upload

        stream = self._runners[0].stream
        copies = [(slot, value) for weight, value in weights for slot in weight.slots]
        # All memory is taken before any is written, so that running out of it changes nothing.
        fresh = {slot.name: _allocate(slot) for slot, _ in copies if slot.name not in self._tensors}
        self._tensors |= fresh
        wait_for_default_stream()  # Where PyTorch and CuPy queue the work that makes the weights.
        for slot, value in copies:
            target = self._tensors[slot.name]
            if not isinstance(value, DeviceTensor):
                upload(value.reshape(slot.shape), target, stream)
            elif value.dtype == target.dtype:
                stream.copy(target.pointer, value.pointer, target.nbytes)
            else:
                cast(value, target)
        stream.wait()
        for runner in self._runners:
            runner.refit({slot.name: self._tensors[slot.name] for slot, _ in copies}, moved=bool(fresh))


def _allocate(slot: Slot) -> DeviceTensor:
    from enginetune.device.cuda import Buffer

    return Buffer.holding(slot.shape, np.dtype(slot.dtype))
