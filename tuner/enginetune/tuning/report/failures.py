"""Locates the report of a failed run. It stays until the same part of a job of that name succeeds."""

from collections.abc import Iterator
from typing import NamedTuple

from enginetune.api.errors import DamagedStateError
from enginetune.api.messages import redact
from enginetune.store import layout
from enginetune.store.objects import Store, bytes_digest

_SEAL = b"<!-- sha256:"


class JobPart(NamedTuple):
    """The part of a job that can fail: preparing its model, or one of its targets."""

    namespace: str
    job: str
    target: str | None
    """The target's name, or None for the part that prepares the model."""

    @property
    def failure_key(self) -> str:
        form = layout.TARGET_FAILURE if self.target else layout.PREPARE_FAILURE
        return form(**self._asdict())


def sealed(page: bytes) -> bytes:
    """Returns a failure's report as it is stored: after a comment that holds its digest."""
    return f"<!-- {bytes_digest(page)} -->\n".encode() + page


def read_failure(store: Store, part: JobPart) -> bytes | None:
    """Returns the report of a part's failure, if there is one. Those of 0.2.0 and earlier have no digest."""
    content = store.get(part.failure_key)
    if content is None or not _SEAL.startswith(content[: len(_SEAL)]):
        return content
    if sealed(page := content.partition(b"\n")[2]) != content:
        raise DamagedStateError(
            f"The report of a failure, {redact(store.uri_of(part.failure_key))}, is damaged. "
            "Run the job again for a new one, or delete the file."
        )
    return page


def failed_parts(store: Store, namespace: str | None) -> Iterator[JobPart]:
    for key in store.sizes(layout.PREPARE_FAILURE.listing(namespace=namespace)):
        if found := layout.PREPARE_FAILURE.parse(key) or layout.TARGET_FAILURE.parse(key):
            yield JobPart(found["namespace"], found["job"], found.get("target"))
