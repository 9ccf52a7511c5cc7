"""Runs beside the bundled store: shows how full its disk is, and gives back the space of deleted objects.

SeaweedFS frees space by copying what is left of a volume, for which a full disk has no room. So a file holds some
space in reserve, and makes way for that copy.
"""

import argparse
import asyncio
import logging
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from enginetune import logs

RESERVE_FILE = "enginetune-reserve"
# A volume is closed at 1 GiB, but goes on growing for the seconds that the master takes to notice.
_RESERVE_BYTES = 3 * 2**30
_RESERVE_SHARE = 0.25
# Left free even on a full disk, since deleting an object is a write too.
_SLACK_BYTES = 8 * 2**20
_GARBAGE_SHARE = 0.1
# SeaweedFS compacts nothing while it takes its disk for full, and looks at that once a minute.
_READ_ONLY_SECONDS = 75
_PAUSE_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Keeper:
    """Looks after the folder of one SeaweedFS server."""

    folder: Path
    master: str
    volume_server: str

    def usage(self) -> tuple[int, int]:
        """Returns the bytes that are in use, and those that can be. The reserve counts as neither."""
        disk, held = shutil.disk_usage(self.folder), self._held()
        return disk.used - held, disk.used + disk.free - self._wanted()

    async def tend(self, session: aiohttp.ClientSession) -> None:
        try:
            if await self._wasteful_volumes(session):
                await self._compact(session)
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("The store does not answer: %r", error)
        self._hold(min(self._wanted(), self._held() + shutil.disk_usage(self.folder).free - _SLACK_BYTES))

    async def _compact(self, session: aiohttp.ClientSession) -> None:
        self._hold(0)
        for _ in range(_READ_ONLY_SECONDS // _PAUSE_SECONDS):
            if not any(volume["ReadOnly"] for volume in await self._wasteful_volumes(session)):
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        before = self.usage()[0]
        async with session.get(f"{self.master}/vol/vacuum", params={"garbageThreshold": str(_GARBAGE_SHARE)}) as answer:
            answer.raise_for_status()
        log.info("Compacting freed %d MiB.", max(0, before - self.usage()[0]) >> 20)

    async def _wasteful_volumes(self, session: aiohttp.ClientSession) -> list[dict[str, int]]:
        async with session.get(f"{self.volume_server}/status") as answer:
            volumes = (await answer.json())["Volumes"] or []
        return [volume for volume in volumes if volume["DeletedByteCount"] > _GARBAGE_SHARE * volume["Size"]]

    def _wanted(self) -> int:
        return min(_RESERVE_BYTES, int(_RESERVE_SHARE * shutil.disk_usage(self.folder).total))

    def _held(self) -> int:
        path = self.folder / RESERVE_FILE
        return path.stat().st_size if path.exists() else 0

    def _hold(self, size: int) -> None:
        try:
            with (self.folder / RESERVE_FILE).open("ab") as file:
                if size > file.tell():
                    os.posix_fallocate(file.fileno(), 0, size)
                file.truncate(max(size, 0))
        except OSError as error:
            log.warning("No space can be held in reserve: %s", error.strerror)


def metrics_of(keeper: Keeper) -> CollectorRegistry:
    registry = CollectorRegistry()
    used = Gauge("enginetune_store_used_bytes", "The space in use on the bundled store's disk.", registry=registry)
    size = Gauge("enginetune_store_size_bytes", "The space that it can use in all.", registry=registry)
    used.set_function(lambda: keeper.usage()[0])
    size.set_function(lambda: keeper.usage()[1])
    return registry


async def _keep(keeper: Keeper, interval: float) -> None:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3600)) as session:
        while True:
            await keeper.tend(session)
            await asyncio.sleep(interval)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, required=True, help="of the metrics")
    parser.add_argument("--interval", type=float, default=60, help="the seconds between two looks")
    options = parser.parse_args()
    logs.for_pod()
    keeper = Keeper(options.folder, "http://127.0.0.1:9333", "http://127.0.0.1:8080")
    start_http_server(options.port, registry=metrics_of(keeper))
    # The first process of a container ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    asyncio.run(_keep(keeper, options.interval))


if __name__ == "__main__":
    main()
