"""Describes the CPU, and finds the cores and the memory that this process may use, which a container limits."""

import math
import os
import platform
import re
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# The flags for instructions that a compiler emits, on x86 and then on Arm. The others, such as those of security
# fixes, differ between two virtual machines on the same CPU.
_INSTRUCTION_SETS = re.compile(
    r"(sse|avx|amx|apx|fma|bmi).*|ssse3|pni|f16c|abm|popcnt|movbe|adx|cx16|lahf_lm|gfni|vaes|v?pclmulqdq|xop|tbm"
    r"|(asimd|sve|lrcpc|flagm).*|fp|fphp|bf16|i8mm|atomics|ilrcpc|uscat|fcma|jscvt|frint|crc32|sha3|mops|cssc"
)


def cpu_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cpu_flags() -> list[str]:
    """Returns the architecture and the instruction sets of this CPU. Its name stands in for sets that are unlisted."""
    line = re.search(r"^(?:flags|Features)\s*:(.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    flags = sorted(filter(_INSTRUCTION_SETS.fullmatch, line[1].split())) if line else [cpu_name()]
    if "sve" in flags:  # A program is compiled for one width of these vectors.
        flags.append(f"{_read(Path('/proc/sys/abi/sve_default_vector_length'))}-byte sve")
    return [platform.machine(), *flags]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _read(_CGROUP / "cpu.max").split() or [
        _read(_CGROUP / "cpu/cpu.cfs_quota_us"),
        _read(_CGROUP / "cpu/cpu.cfs_period_us"),
    ]
    if quota[0].isdigit():
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def memory_limit() -> int:
    limit = _read(_CGROUP / "memory.max") or _read(_CGROUP / "memory/memory.limit_in_bytes")
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
