"""Keeps a server on the engine that its source names."""

import asyncio
import ctypes
import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from enginetune.api.errors import EnginetuneError
from enginetune.serve.served import ServedEngine
from enginetune.serve.service import Service
from enginetune.serve.source import ServedSource, ServerSettings

logger = logging.getLogger(__name__)

# A load can be a download of gigabytes, so one that fails is tried at doubling intervals, up to this.
_MAX_RETRY_SECONDS = 300
T = TypeVar("T")


class Follower:
    """Polls a source, and swaps in each engine that it names. It owns the engines, of which at most two are loaded."""

    def __init__(self, source: ServedSource, service: Service, settings: ServerSettings) -> None:
        self._source = source
        self._service = service
        self._settings = settings
        self._loaded = [service.engine]
        self._thread = ThreadPoolExecutor(1, "follow")
        self._failed: str | None = None
        self._retry_seconds = self._retry_at = 0.0

    async def run(self, poll_seconds: float) -> None:
        while True:
            await asyncio.sleep(poll_seconds)
            await self.poll()

    async def poll(self) -> None:
        """Ask the source once. Whatever fails, the engine that serves goes on."""
        metrics = self._service.metrics
        try:
            digest = await self._in_thread(self._source.current)
        except Exception as error:
            metrics.poll_errors.inc()
            return self._warn("Cannot find the current engine", error)
        if digest == self._service.engine.digest or (digest == self._failed and time.monotonic() < self._retry_at):
            return None
        try:
            engine = await self._in_thread(lambda: self._load(digest))
        except Exception as error:
            metrics.load_errors.inc()
            self._put_off(digest)
            self._warn(f"Cannot load the engine {digest}", error)
        else:
            self._failed = None
            replaced = self._service.swap(engine)
            logger.info("Serving %s in place of %s.", engine.record.name, replaced.record.name)
            if engine.signature != replaced.signature:
                logger.warning("Its inputs, outputs or sizes differ, so it may refuse requests that worked before.")
        serving = self._service.engine
        return await self._in_thread(lambda: self._close_all_but(serving))

    async def close(self) -> None:
        """Close every engine, after any poll or load that is under way."""
        await self._in_thread(lambda: self._close_all_but(None))
        self._thread.shutdown()

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(work))

    def _load(self, digest: str) -> ServedEngine:
        self._loaded.append(ServedEngine(self._source, digest, self._settings, replaces=self._service.engine))
        return self._loaded[-1]

    def _close_all_but(self, kept: ServedEngine | None) -> None:
        for engine in [engine for engine in self._loaded if engine is not kept]:
            self._loaded.remove(engine)
            try:
                engine.close()
            except Exception:
                logger.exception("Cannot close the engine %s.", engine.record.name)
        if kept:
            _return_memory()

    def _put_off(self, digest: str) -> None:
        doubled = 2 * self._retry_seconds if digest == self._failed else self._settings.poll_seconds or 0
        self._failed, self._retry_seconds = digest, min(doubled, _MAX_RETRY_SECONDS)
        self._retry_at = time.monotonic() + self._retry_seconds

    def _warn(self, problem: str, error: Exception) -> None:
        serving, is_expected = self._service.engine.record.name, isinstance(error, EnginetuneError)
        logger.warning("%s, so %s goes on serving: %s", problem, serving, error, exc_info=not is_expected)


def _return_memory() -> None:
    """Hand a closed engine's memory back to the system. The GNU C library would otherwise keep much of it."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
