"""Measures the memory that an engine takes on its device."""

import ctypes
import gc
from contextlib import suppress
from pathlib import Path

import psutil

from enginetune.api.spec import DeviceKind


class MemoryMeter:
    """Measures the memory that is taken after its creation, so make it just before loading the engine."""

    def __init__(self, kind: DeviceKind) -> None:
        self._kind = kind
        gc.collect()
        with suppress(OSError, AttributeError):  # Only glibc keeps freed memory, and only it can be asked to stop.
            ctypes.CDLL(None).malloc_trim(0)
        self._start = self._in_use()
        self._has_high_water_mark = False

    def loaded(self) -> None:
        """Leave out what was only needed while loading, such as the parsed file, and watch the peak from here."""
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._has_high_water_mark = self._kind is DeviceKind.CPU

    def peak(self) -> int:
        """Returns the most bytes taken. On a GPU that is the present use, since the runtimes' arenas never shrink."""
        peak = self._in_use()
        if self._has_high_water_mark:
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            peak = max(peak, int(status["VmHWM"].split()[0]) * 1024)
        return max(0, peak - self._start)

    def _in_use(self) -> int:
        if self._kind is DeviceKind.CUDA:
            from enginetune.device import cuda

            return cuda.memory_in_use()
        return psutil.Process().memory_info().rss
