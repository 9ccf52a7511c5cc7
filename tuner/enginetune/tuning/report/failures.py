"""Locates the report of a failed run. It stays until the same stage of a job of that name succeeds."""

from collections.abc import Iterator
from typing import NamedTuple

from enginetune.store import layout
from enginetune.store.objects import Store


class Stage(NamedTuple):
    """The part of a job that can fail: preparing its model, or one of its targets."""

    namespace: str
    job: str
    target: str | None
    """The target's name, or None for the stage that prepares the model."""

    @property
    def failure_key(self) -> str:
        form = layout.TARGET_FAILURE if self.target else layout.PREPARE_FAILURE
        return form(**self._asdict())


def failed_stages(store: Store, namespace: str | None) -> Iterator[Stage]:
    for key in store.sizes(layout.PREPARE_FAILURE.listing(namespace=namespace)):
        if parts := layout.PREPARE_FAILURE.parse(key) or layout.TARGET_FAILURE.parse(key):
            yield Stage(parts["namespace"], parts["job"], parts.get("target"))
