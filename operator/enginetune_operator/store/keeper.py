"""Looks after the bundled store's disk: knows how full it is, and gives back the space of deleted objects.

SeaweedFS frees space by copying what is left of a volume, for which a full disk has no room. So a part of the disk is
a reserve, and the gateway refuses any write that would reach into it. SeaweedFS asks for room for the whole volume,
however little is left of it. It closes a volume at 1 GiB, but only some 15 seconds late, so a fast writer makes one of
any size. The reserve therefore grows with the largest volume.
"""

import asyncio
import logging
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import aiohttp

_RESERVE_BYTES = 3 * 2**30
_RESERVE_SHARE = 0.25
# SeaweedFS itself stops writing and compacting when 1% is left. Deletions and leases, which always pass, take room too.
_SLACK_SHARE = 0.02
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

    def usage(self, writing: int = 0) -> tuple[int, int]:
        """Returns the bytes in use after `writing` more, and those that can be without the reserve."""
        disk = shutil.disk_usage(self.folder)
        return disk.used + writing, _without_reserve(disk.used + disk.free, self._largest_volume() + writing)

    @property
    def capacity(self) -> int:
        """The bytes that all tenants share. A quota is a part of this, so it does not change with the volumes."""
        disk = shutil.disk_usage(self.folder)
        size = disk.used + disk.free
        return _without_reserve(min(size, self.claimed or size))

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

    def _largest_volume(self) -> int:
        sizes: Counter[str] = Counter()
        for file in self.folder.iterdir():
            if file.suffix in (".dat", ".idx"):
                sizes[file.stem] += file.stat().st_size
        return max(sizes.values(), default=0)


def _without_reserve(size: int, largest_volume: int = 0) -> int:
    return size - int(max(min(_RESERVE_BYTES, _RESERVE_SHARE * size), largest_volume + _SLACK_SHARE * size))
