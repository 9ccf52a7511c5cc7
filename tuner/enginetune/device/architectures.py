"""Finds the GPU architectures that a library has code for, and whether that code runs on a GPU.

They are named as by nvcc: sm_90 is machine code, sm_90a is machine code for that very GPU, and compute_90 is PTX.
"""

import functools
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from enginetune.api.errors import UnsupportedGpuError
from enginetune.api.figures import DeviceInfo

_NAME = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
_SECTION = struct.Struct("<I20xQQ")  # Of a 64-bit ELF file: name, offset and size.
_FATBIN = struct.Struct("<I2xHQ")  # Magic, the size of this header, and that of its images.
_IMAGE = struct.Struct("<H2xIQ12xI8xQ")  # Kind, the size of this header, that of the code, architecture and flags.
_FATBIN_MAGIC = 0xBA55ED50
_KINDS = {1: "compute", 2: "sm"}
_ONE_GPU_ONLY = 1 << 20


def runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Returns whether a GPU runs this code. Machine code runs within its major version, and PTX on any later GPU."""
    if not (parts := _NAME.fullmatch(architecture)):
        return False
    built = int(parts[2]), int(parts[3])
    if parts[4] == "a":
        return capability == built
    return capability >= built and (capability[0] == built[0] or (parts[1], parts[4]) == ("compute", ""))


def check_code_for(device: DeviceInfo, architectures: Sequence[str], runtime: str) -> None:
    """Raises UnsupportedGpuError if no architecture runs on the GPU. An empty list means that they are not known."""
    if architectures and not any(runs_on(each, device.capability) for each in architectures):
        raise UnsupportedGpuError(
            f"{runtime} has no code for {device.name} (compute capability {device.compute_capability}), only for "
            f"{', '.join(architectures)}. Use such a GPU, or a build of it for this one."
        )


@functools.cache
def architectures_in(library: Path) -> tuple[str, ...]:
    """Returns the architectures of a shared library's kernels, oldest first, or none if they cannot be read."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            found = {image for start, end in _fatbin_sections(content) for image in _images(content, start, end)}
    except (OSError, ValueError, IndexError, struct.error):
        return ()
    return tuple(f"{kind}_{number}{suffix}" for number, kind, suffix in sorted(found))


def _fatbin_sections(content: mmap.mmap) -> list[tuple[int, int]]:
    (table,), (step, count, names) = struct.unpack_from("<Q", content, 0x28), struct.unpack_from("<HHH", content, 0x3A)
    sections = [_SECTION.unpack_from(content, table + index * step) for index in range(count)]
    wanted, strings = b".nv_fatbin\0", sections[names][1]
    return [
        (start, start + size)
        for name, start, size in sections
        if content[strings + name : strings + name + len(wanted)] == wanted
    ]


def _images(content: mmap.mmap, place: int, end: int) -> Iterator[tuple[int, str, str]]:
    """Yields the images in a section, which has one for each source file and architecture, in fat binaries."""
    while place < end:
        magic, header, size = _FATBIN.unpack_from(content, place)
        if magic != _FATBIN_MAGIC or not header:
            raise ValueError("not a fat binary")
        place, last = place + header, place + header + size
        while place < last:
            kind, header, size, number, flags = _IMAGE.unpack_from(content, place)
            if not header:
                raise ValueError("not an image")
            if kind in _KINDS:
                yield number, _KINDS[kind], "a" if flags & _ONE_GPU_ONLY else ""
            place += header + size
