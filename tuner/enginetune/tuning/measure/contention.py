"""Tells whether other processes use this one's cores, and whether its own other threads have come to rest."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from enginetune.device.host import usable_cores

# With less than this share of the cores free, a pool's threads wait for one that has lost its core.
_ENOUGH_FREE = 0.8
_LOOK_SECONDS = 0.15


class CoreWatch:
    """A watch on how much of this process's cores is left to it, from the moment at which it is made."""

    def __init__(self) -> None:
        self._start, self._free = time.monotonic(), _free_seconds()

    def is_busy(self) -> bool:
        """Returns true if other processes have taken a notable share. It waits until it has watched long enough."""
        time.sleep(max(0, self._start + _LOOK_SECONDS - time.monotonic()))
        return _free_seconds() - self._free < _ENOUGH_FREE * usable_cores() * (time.monotonic() - self._start)


def _free_seconds() -> float:
    """Returns the time that this process's cores have spent idle or on this process."""
    cores = psutil.cpu_times(percpu=True)
    ours = (cores[number] for number in os.sched_getaffinity(0) if number < len(cores))
    return float(sum(core.idle + core.iowait for core in ours)) + time.process_time()


def has_runnable_threads() -> bool:
    """Returns true if another thread of this process wants a core. On a busy machine, it may spin without one."""
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread has ended.
            state = (task / "stat").read_bytes().rpartition(b")")[2].split()[:1]
            if state == [b"R"] and int(task.name) != threading.get_native_id():
                return True
    return False
