"""Optuna's journal on an object store: no lock, no torn line and no database."""

import json
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from enginetune.api.errors import DamagedStateError
from enginetune.api.messages import spec_field
from enginetune.api.redact import redact
from enginetune.store import layout
from enginetune.store.objects import Store, bytes_digest

_LOOK_SECONDS = 0.1


class ObjectJournal(BaseJournalBackend):
    """A journal of numbered objects. Each is created only if absent, so all readers see them in the same order."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        self._logs: list[dict[str, Any]] = []
        self._objects = 0
        # Entries are written in order, so a listing from before the first read shows any gap among them.
        names = (PurePosixPath(key).name.removesuffix(".json") for key in store.sizes(prefix))
        self._listed = max((int(name) + 1 for name in names if name.isdecimal()), default=0)

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        self._catch_up()
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        content = _entry(logs)
        self._catch_up()
        while not self._create(self._next_key(), content):
            self._catch_up()
        self._take(content)

    def start_from(self, prefixes: Iterable[str]) -> None:
        """Starts an empty journal with a copy of the first of these journals that has entries."""
        if self._listed:
            return
        for prefix in prefixes:
            if logs := ObjectJournal(self._store, prefix).read_logs(0):
                # As one entry, so that no other writer can see or extend a part of the copy.
                self._create(self._next_key(), _entry(logs))
                return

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
        if self._objects < self._listed:
            raise self._damage("missing")

    def _take(self, content: bytes) -> None:
        if (logs := _logs_in(content)) is None:
            raise self._damage("damaged")
        self._logs += logs
        self._objects += 1

    def _damage(self, state: str) -> DamagedStateError:
        return DamagedStateError(
            f"The study's journal entry {redact(self._store.uri_of(self._next_key()))} is {state}. To keep the trials "
            "before it, stop the job, delete that entry and those with higher numbers, and run the job again. "
            "To start a new study instead, raise " + spec_field("rerun") + "."
        )

    def _next_key(self) -> str:
        return layout.JOURNAL_ENTRY.within(self._prefix, number=f"{self._objects:08d}")


def _entry(logs: list[dict[str, Any]]) -> bytes:
    # The nonce lets a retried write recognise itself, and no other writer's equal entry.
    entry = {"nonce": uuid.uuid4().hex, "logs": logs}
    return json.dumps(entry | {"checksum": _checksum(entry)}).encode()


def _logs_in(content: bytes) -> list[dict[str, Any]] | None:
    """Returns the logs of an entry, or None if it is damaged. The entries of 0.2.0 and earlier have no checksum."""
    with suppress(ValueError):
        match json.loads(content):
            case {"nonce": nonce, "logs": list(logs), **rest}:
                if rest in ({}, {"checksum": _checksum({"nonce": nonce, "logs": logs})}):
                    return logs
    return None


def _checksum(entry: dict[str, Any]) -> str:
    return bytes_digest(json.dumps(entry).encode())
