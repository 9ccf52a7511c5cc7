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
    for group in _cgroups("cpu"):
        quota = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def memory_limit() -> int:
    limits = [_read(group / name) for group in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroups(controller: str) -> list[Path]:
    """Returns the folders whose limits may apply: the roots that a container sees, and those down to this process."""
    folders = [_CGROUP, _CGROUP / controller]
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = _CGROUP / (controllers and controller), Path(path.lstrip("/"))
            folders += [root / each for each in (own, *own.parents)]
    return folders


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
