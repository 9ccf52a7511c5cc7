"""Looks after the bundled store's disk: knows how full it is, and gives back the space of deleted objects.

SeaweedFS frees space by copying what is left of a volume, for which a full disk has no room. So a part of the disk is
a reserve, and the gateway refuses any write that would reach into it.
"""

import asyncio
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import aiohttp

# A volume is closed at 1 GiB, but goes on growing for the seconds that the master takes to notice.
_RESERVE_BYTES = 3 * 2**30
_LARGEST_RESERVE_SHARE = 0.25
# SeaweedFS itself stops writing and compacting when 1% is left.
_SMALLEST_RESERVE_SHARE = 0.02
_RESERVE_FILE = "enginetune-reserve"
"""Release 0.2.0 held the reserve in this file."""
_GARBAGE_SHARE = 0.1
_DELETION_SECONDS = 2
"""How long SeaweedFS takes to pass a deletion on to its volumes."""

log = logging.getLogger(__name__)


@dataclass
class Keeper:
    """Looks after the folder of one SeaweedFS server."""

    folder: Path
    master: str
    volume_server: str
    session: aiohttp.ClientSession
    claimed: int | None = None
    """The size of the volume's claim. Some storage classes give a folder on a larger disk."""

    def __post_init__(self) -> None:
        (self.folder / _RESERVE_FILE).unlink(missing_ok=True)

    def usage(self) -> tuple[int, int]:
        """Returns the bytes of the disk that are in use, and those that can be without the reserve."""
        disk = shutil.disk_usage(self.folder)
        return disk.used, _without_reserve(disk.used + disk.free)

    @property
    def capacity(self) -> int:
        """The bytes that all tenants share."""
        size = self.usage()[1]
        return min(size, _without_reserve(self.claimed)) if self.claimed else size

    async def compact(self) -> None:
        """Gives back the space of what has been deleted so far."""
        await asyncio.sleep(_DELETION_SECONDS)
        async with self.session.get(f"{self.volume_server}/status") as answer:
            volumes = (await answer.json())["Volumes"] or []
        if not any(volume["DeletedByteCount"] > _GARBAGE_SHARE * volume["Size"] for volume in volumes):
            return
        before, threshold = self.usage()[0], {"garbageThreshold": str(_GARBAGE_SHARE)}
        async with self.session.get(f"{self.master}/vol/vacuum", params=threshold) as answer:
            answer.raise_for_status()
        log.info("Compacting freed %d MiB.", max(0, before - self.usage()[0]) >> 20)


def _without_reserve(size: int) -> int:
    return size - int(max(min(_RESERVE_BYTES, _LARGEST_RESERVE_SHARE * size), _SMALLEST_RESERVE_SHARE * size))
