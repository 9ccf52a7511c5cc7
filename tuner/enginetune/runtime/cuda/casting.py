"""Converts a tensor on the GPU to another type: there if the baseline runtime can, or else through the host."""

import functools

import numpy as np

from enginetune.api.errors import BackendUnavailableError
from enginetune.api.spec import DeviceKind
from enginetune.backends.registry import BASELINE, backend
from enginetune.device.discover import describe
from enginetune.device.tensor import DeviceTensor
from enginetune.runtime.cuda.array import GpuArray


def cast(source: DeviceTensor, target: DeviceTensor) -> None:
    """Returns when the conversion is done."""
    if source.nbytes and _baseline_runs_on_gpu():
        from enginetune.runtime.cuda.cast import cast_on_device

        cast_on_device(source, target)
    else:
        GpuArray.of(target)[()] = np.asarray(GpuArray.of(source)).reshape(target.shape)


@functools.cache
def _baseline_runs_on_gpu() -> bool:
    try:
        backend(BASELINE).version(describe(DeviceKind.CUDA))
    except BackendUnavailableError:
        return False
    return True
