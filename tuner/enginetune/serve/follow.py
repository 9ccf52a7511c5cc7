"""Keeps a server on the engine that its source names."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from enginetune.api.errors import EnginetuneError
from enginetune.api.messages import redact
from enginetune.api.protocol import MAX_MESSAGE_LENGTH
from enginetune.api.serving import Setback
from enginetune.runtime.stored import LocalEngine
from enginetune.serve.control import Following
from enginetune.serve.source import ServedSource, ServerSettings
from enginetune.serve.supervisor import RefusedEngineError, Supervisor

logger = logging.getLogger(__name__)

# A load can be a download of gigabytes, so one that fails is tried at doubling intervals, up to this.
_MAX_RETRY_SECONDS = 300
T = TypeVar("T")


class Follower:
    """Polls a source, and swaps in each engine that it names. It owns the engines' files and leases."""

    def __init__(
        self, source: ServedSource, supervisor: Supervisor, settings: ServerSettings, first: ExitStack
    ) -> None:
        """`first` holds the files of the engine that serves now."""
        self._source = source
        self._supervisor = supervisor
        self._settings = settings
        self._files = {supervisor.serving.stored.digest: first}
        self._thread = ThreadPoolExecutor(1, "follow")
        self._failed: str | None = None
        self._setback: Setback | None = None
        """Why the engine that failed last does not serve."""
        self._retry_seconds = self._retry_at = 0.0

    async def run(self, poll_seconds: float) -> None:
        while True:
            await asyncio.sleep(poll_seconds)
            await self.poll()

    async def poll(self) -> None:
        """Ask the source once. Whatever fails, the engine that serves goes on."""
        supervisor = self._supervisor
        try:
            digest = await self._in_thread(self._source.current)
        except Exception as error:
            supervisor.board.poll_errors[0] += 1
            return self._warn("Cannot find the current engine", error)
        is_asked_for = self._source.is_asked_for() or not self._settings.proves
        if digest != self._failed or (is_asked_for and self._setback and self._setback.is_refusal):
            self._failed = self._setback = None
        supervisor.report(Following(digest, self._setback))
        is_put_off = self._setback and (self._setback.is_refusal or time.monotonic() < self._retry_at)
        if digest == supervisor.serving.stored.digest or is_put_off:
            return None
        try:
            stored = await self._in_thread(lambda: self._fetch(digest))
            # A roll-back may well be slower, or answer differently.
            is_earlier = stored.record.created < supervisor.serving.stored.record.created
            replaced = await supervisor.swap(stored, prove=not (is_asked_for or is_earlier))
        except RefusedEngineError as error:
            supervisor.board.refusals[0] += 1
            self._failed, self._setback = digest, Setback(is_refusal=True, message=str(error))
            logger.warning("%s goes on serving in place of %s, as %s.", self._serving, stored.record.name, error)
        except Exception as error:
            supervisor.board.load_errors[0] += 1
            self._put_off(digest)
            self._setback = Setback(is_refusal=False, message=redact("".join(str(error)))[:MAX_MESSAGE_LENGTH])
            self._warn(f"Cannot load the engine {digest}", error)
        else:
            self._failed = self._setback = None
            logger.info("Serving %s in place of %s.", stored.record.name, replaced.stored.record.name)
            if stored.record.signature != replaced.stored.record.signature:
                logger.warning("Its inputs, outputs or sizes differ, so it may refuse requests that worked before.")
            await supervisor.finished(replaced)
        supervisor.report(Following(digest, self._setback))
        serving = supervisor.serving.stored.digest
        return await self._in_thread(lambda: self._release_all_but(serving))

    async def close(self) -> None:
        """Release every engine, after any poll or download that is under way."""
        await self._in_thread(lambda: self._release_all_but(None))
        self._thread.shutdown()

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(work))

    def _fetch(self, digest: str) -> LocalEngine:
        self._files[digest] = ExitStack()
        return self._files[digest].enter_context(self._source.fetch(digest))

    def _release_all_but(self, kept: str | None) -> None:
        for digest in self._files.keys() - {kept}:
            try:
                self._files.pop(digest).close()
            except Exception:
                logger.exception("Cannot release the engine %s.", digest)

    def _put_off(self, digest: str) -> None:
        doubled = 2 * self._retry_seconds if digest == self._failed else self._settings.poll_seconds or 0
        self._failed, self._retry_seconds = digest, min(doubled, _MAX_RETRY_SECONDS)
        self._retry_at = time.monotonic() + self._retry_seconds

    def _warn(self, problem: str, error: Exception) -> None:
        is_expected = isinstance(error, EnginetuneError)
        logger.warning("%s, so %s goes on serving: %s", problem, self._serving, error, exc_info=not is_expected)

    @property
    def _serving(self) -> str:
        return self._supervisor.serving.stored.record.name
