"""Locates the report of a failed run. It stays until the same stage of a job of that name succeeds."""

from collections.abc import Iterator
from typing import NamedTuple

from enginetune.store.objects import Store

FOLDER = "reports"


class Stage(NamedTuple):
    """The part of a job that can fail: preparing its model, or one of its targets."""

    namespace: str
    job: str
    target: str | None
    """None for the stage that prepares the model."""

    @property
    def failure_key(self) -> str:
        return f"{FOLDER}/{self.namespace}/{self.job}/{f'targets/{self.target}' if self.target else 'prepare'}.html"


def failed_stages(store: Store, namespace: str | None) -> Iterator[Stage]:
    for key in store.sizes(f"{FOLDER}/{namespace}" if namespace else FOLDER):
        match key.removesuffix(".html").split("/"):
            case [_, owner, job, "prepare"]:
                yield Stage(owner, job, None)
            case [_, owner, job, "targets", target]:
                yield Stage(owner, job, target)
