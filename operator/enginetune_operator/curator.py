"""Keeps the label `current` on the one engine of each slot that the catalog's rule picks."""

import logging
from collections.abc import Sequence

from enginetune.api import labels
from enginetune.api.catalog import CURRENT, current_names
from enginetune_operator.actions import LabelEngine
from enginetune_operator.client import Client, path_of
from enginetune_operator.observed import Manifest, entries_of
from enginetune_operator.workqueue import Key, WorkQueue

_RETRY_SECONDS = 5

log = logging.getLogger(__name__)


def relabelling(engines: Sequence[Manifest]) -> list[LabelEngine]:
    """Removals come first, so that no slot ever shows two current engines."""
    wanted = current_names(entries_of(engines))
    marked = {engine["metadata"]["name"] for engine in engines if engine["metadata"]["labels"].get(CURRENT) == "true"}
    return [
        *(LabelEngine(name, {CURRENT: None}) for name in sorted(marked - wanted)),
        *(LabelEngine(name, {CURRENT: "true"}) for name in sorted(wanted - marked)),
    ]


class Curator:
    def __init__(self, client: Client, namespaces: Sequence[str]) -> None:
        self._client = client
        self._namespaces = namespaces
        self._queue = WorkQueue()

    def notice(self, engine_labels: Manifest) -> None:
        """An Engine has come, gone or changed."""
        namespace, model = engine_labels.get(labels.NAMESPACE), engine_labels.get(labels.MODEL)
        if namespace and model is not None and (not self._namespaces or namespace in self._namespaces):
            self._queue.add(Key(namespace, model))

    async def run(self) -> None:
        while True:
            async with self._queue.take() as key:
                try:
                    selector = f"{labels.NAMESPACE}={key.namespace},{labels.MODEL}={key.name}"
                    for action in relabelling(await self._client.find("engines", None, selector)):
                        await self.label(action)
                except Exception as error:
                    log.warning("The engines of %s/%s: %r", *key, error)
                    self._queue.add_later(key, _RETRY_SECONDS)

    async def label(self, action: LabelEngine) -> None:
        await self._client.call("PATCH", path_of("engines", None, action.name), {"metadata": {"labels": action.labels}})
