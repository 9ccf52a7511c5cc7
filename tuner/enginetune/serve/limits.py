"""Sizes a server by its engine, and by the cores and the memory of its container."""

import math
from dataclasses import dataclass

import psutil

from enginetune.api.engine import StoredEngine
from enginetune.api.spec import DeviceKind
from enginetune.device.host import memory_limit, usable_cores
from enginetune.serve.source import ServerSettings

DEFAULT_MAX_QUEUE = 256
DEFAULT_MAX_ROWS = 2048
COPIES_OF_A_REQUEST = 6
"""The memory for requests must be this many times the largest: its body, its arrays, and their way to the runner."""
_MAX_REQUEST_BYTES = 64 * 2**20
_LEAST_MEMORY, _MOST_MEMORY = 32 * 2**20, 2**30
# A queue holds at least what the engine answers in this time, or a fast one would refuse short bursts.
_QUEUE_SECONDS, _LONGEST_QUEUE = 0.25, 4096
_MOST_FRONTS = 8
_REQUESTS_OF_A_FRONT = 2000
_MEMORY_FOR_A_FRONT = 2**30


@dataclass(frozen=True)
class Limits:
    """The limits in bytes, which are settled once the first engine is loaded."""

    memory_bytes: int
    request_bytes: int


def limits_for(settings: ServerSettings) -> Limits:
    """By default, takes a third of the memory that is left. The rest is for the engine's runs and for the next one."""
    memory = settings.memory_bytes
    if memory is None:
        free = memory_limit() - sum(map(_own_bytes, family()))
        share = min(max(free // 3, _LEAST_MEMORY), _MOST_MEMORY)
        memory = max(share // 2**20 * 2**20, COPIES_OF_A_REQUEST * (settings.max_request_bytes or 0))
    return Limits(memory, settings.max_request_bytes or min(_MAX_REQUEST_BYTES, memory // COPIES_OF_A_REQUEST))


def max_queue(settings: ServerSettings, record: StoredEngine) -> int:
    burst = min(int(record.throughput * _QUEUE_SECONDS), _LONGEST_QUEUE)
    # One batch running and one filling, on each lane.
    return settings.max_queue or max(DEFAULT_MAX_QUEUE, 2 * record.batch_size * record.concurrency, burst)


def max_rows(settings: ServerSettings, record: StoredEngine) -> int:
    return settings.max_rows or max(DEFAULT_MAX_ROWS, record.batch_size)


def count_fronts(settings: ServerSettings, record: StoredEngine) -> int:
    """A GPU leaves the cores to the fronts. An engine on the CPU gets no more of them than it can keep busy."""
    needed = math.ceil(record.throughput / _REQUESTS_OF_A_FRONT) if record.device.kind is DeviceKind.CPU else math.inf
    fitting = min(_MOST_FRONTS, usable_cores() // 2, memory_limit() // _MEMORY_FOR_A_FRONT)
    return settings.workers or max(int(min(needed, fitting)), 1)


def family(pid: int | None = None) -> list[psutil.Process]:
    """Returns the processes of the server that `pid` supervises."""
    supervisor = psutil.Process(pid)
    return [supervisor, *supervisor.children()]


def _own_bytes(process: psutil.Process) -> int:
    """Leaves out the pages of libraries, which the processes share and the kernel can drop."""
    try:
        used = process.memory_info()
        return int(used.rss - getattr(used, "shared", 0))
    except psutil.Error:
        return 0
