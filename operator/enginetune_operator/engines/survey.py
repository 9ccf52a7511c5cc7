"""Finds the models whose labels need a change, among all that a watch lists at its start.

The API server looks at every Engine to answer a list, so one list for each model would take longer than all else.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice

from enginetune.api import labels
from enginetune_operator.engines.labeller import relabelling, repricing
from enginetune_operator.kube.client import Client, Manifest
from enginetune_operator.kube.queue import Key

_MODELS_IN_A_LIST = 50


class Survey:
    """Reconciles namespaces. It writes nothing, and hands each model that needs a change to `look_at`."""

    def __init__(self, client: Client, prices: Mapping[str, float], look_at: Callable[[Key], None]) -> None:
        self._client, self._prices, self._look_at = client, prices, look_at
        self._waiting: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, model: Key) -> Key:
        """Returns the key to reconcile for it."""
        self._waiting[model.namespace].add(model.name)
        return Key(model.namespace, "")

    async def reconcile(self, key: Key) -> float | None:
        waiting = self._waiting[key.namespace]
        if not (models := sorted(islice(waiting, _MODELS_IN_A_LIST))):
            return None
        waiting.difference_update(models)
        try:
            selector = f"{labels.NAMESPACE}={key.namespace},{labels.MODEL} in ({','.join(models)})"
            engines = await self._client.find("engines", None, selector)
        except BaseException:
            waiting.update(models)
            raise
        by_model: defaultdict[str, list[Manifest]] = defaultdict(list)
        for engine in engines:
            by_model[engine["metadata"]["labels"][labels.MODEL]].append(engine)
        for model, own in by_model.items():
            if relabelling(own) or repricing(own, self._prices):
                self._look_at(Key(key.namespace, model))
        return 0 if waiting else None
