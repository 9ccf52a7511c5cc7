"""Optuna's journal on an object store: no lock, no torn line and no database."""

import bisect
import json
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from enginetune.api.errors import DamagedStateError
from enginetune.api.messages import redact, spec_field
from enginetune.store import layout
from enginetune.store.objects import Store, bytes_digest

_LOOK_SECONDS = 0.1


class ObjectJournal(BaseJournalBackend):
    """A journal of numbered objects. Each is created only if absent, so all readers see them in the same order."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        self._logs: list[dict[str, Any]] = []
        self._ends: list[int] = []
        """The number of logs up to the end of each entry."""
        self._is_checksummed = True
        # Entries are written in order, so a listing from before the first read shows any gap among them.
        entries = filter(None, (layout.JOURNAL_ENTRY.parse_within(prefix, key) for key in store.sizes(prefix)))
        self._listed = max((int(parts["number"]) + 1 for parts in entries), default=0)

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        self._catch_up()
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        content = _entry(logs)
        self._catch_up()
        while not self._create(self._next_key(), content):
            self._catch_up()
        self._take(content)

    def start_from(self, prefixes: Iterable[str], check: Callable[[str], None]) -> None:
        """Starts an empty journal with a copy of the first of these journals that has entries, after `check`."""
        if self._listed:
            return
        for prefix in prefixes:
            if logs := ObjectJournal(self._store, prefix).read_logs(0):
                check(prefix)
                # As one entry, so that no other writer can see or extend a part of the copy.
                self._create(self._next_key(), _entry(logs))
                return

    def check(self, read: Callable[[JournalStorage], object]) -> None:
        """Raises DamagedStateError for the first entry that makes `read` fail.

        The entries of 0.2.0 and earlier have no checksum, so only their use can show a flipped bit.
        """

        def fails(end: int) -> bool:
            try:
                read(JournalStorage(_Replay(self._logs[:end])))
            except Exception:
                return True
            return False

        self._catch_up()
        if not self._is_checksummed and fails(self._ends[-1]):
            raise self._damage(bisect.bisect(self._ends, False, key=fails), "damaged")

    def _create(self, key: str, content: bytes) -> bool:
        if self._store.folder:
            return self._store.create(key, content)
        # SeaweedFS keeps the loser of a race waiting for 2 s. Entries never change, so a look tells it sooner.
        writer = ThreadPoolExecutor(1)
        write = writer.submit(self._store.create, key, content)
        writer.shutdown(wait=False)
        while not wait([write], _LOOK_SECONDS).done:
            if (stored := self._store.get(key)) is not None:
                return stored == content
        return write.result()

    def _catch_up(self) -> None:
        while (content := self._store.get(self._next_key())) is not None:
            self._take(content)
        if len(self._ends) < self._listed:
            raise self._damage(len(self._ends), "missing")

    def _take(self, content: bytes) -> None:
        if (entry := _parse(content)) is None:
            raise self._damage(len(self._ends), "damaged")
        self._logs += entry["logs"]
        self._ends.append(len(self._logs))
        self._is_checksummed &= "checksum" in entry

    def _damage(self, number: int, state: str) -> DamagedStateError:
        return DamagedStateError(
            f"The study's journal entry {redact(self._store.uri_of(self._key(number)))} is {state}. To keep the trials "
            "before it, stop the job, delete that entry and those with higher numbers, and run the job again. "
            "To start a new study instead, raise " + spec_field("rerun") + "."
        )

    def _next_key(self) -> str:
        return self._key(len(self._ends))

    def _key(self, number: int) -> str:
        return layout.JOURNAL_ENTRY.within(self._prefix, number=f"{number:08d}")


class _Replay(BaseJournalBackend):
    """A journal in memory."""

    def __init__(self, logs: list[dict[str, Any]]) -> None:
        self._logs = logs

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._logs += logs


def _entry(logs: list[dict[str, Any]]) -> bytes:
    # The nonce lets a retried write recognise itself, and no other writer's equal entry.
    entry = {"nonce": uuid.uuid4().hex, "logs": logs}
    return json.dumps(entry | {"checksum": _checksum(entry)}).encode()


def _parse(content: bytes) -> dict[str, Any] | None:
    """Returns an entry, or None if it is damaged. The entries of 0.2.0 and earlier have no checksum."""
    with suppress(ValueError):
        entry: dict[str, Any] = json.loads(content)
        match entry:
            case {"nonce": nonce, "logs": list(logs), **rest}:
                if rest in ({}, {"checksum": _checksum({"nonce": nonce, "logs": logs})}):
                    return entry
    return None


def _checksum(entry: dict[str, Any]) -> str:
    return bytes_digest(json.dumps(entry).encode())
