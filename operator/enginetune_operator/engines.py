"""Keeps the labels that follow from others: which engine of each slot is current, and what each costs to run."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from itertools import islice

from enginetune.api import labels
from enginetune.api.catalog import COST, CURRENT, Entry
from enginetune.catalog.rules.listing import Listing
from enginetune_operator.kube.client import Client, Manifest, path_of
from enginetune_operator.kube.controller import Key

_MODELS_IN_A_LIST = 50


@dataclass(frozen=True)
class LabelEngine:
    """An action that changes the labels of an Engine."""

    name: str
    labels: Mapping[str, str | None]
    """The new value of each label, or None to remove it."""


def relabelling(engines: Sequence[Manifest]) -> list[LabelEngine]:
    """Returns the changes that mark the current engines. Removals come first, so that no slot ever shows two."""
    listing = Listing.of_objects(engines)
    wanted, known = listing.currents, {entry.name for entry in listing.entries if not listing.damage_in(entry.slot)}
    marked = {engine["metadata"]["name"] for engine in engines if engine["metadata"]["labels"].get(CURRENT) == "true"}
    marked &= known  # Where a slot's state is unknown, its label stays where it is.
    return [
        *(LabelEngine(name, {CURRENT: None}) for name in sorted(marked - wanted)),
        *(LabelEngine(name, {CURRENT: "true"}) for name in sorted(wanted - marked)),
    ]


def repricing(engines: Sequence[Manifest], prices: Mapping[str, float]) -> list[LabelEngine]:
    """Returns the changes that give each engine its cost for a million samples, at its tuned throughput."""
    shown = {engine["metadata"]["name"]: engine["metadata"]["labels"].get(COST) for engine in engines}
    if not (prices or any(shown.values())):
        return []
    costs = {entry.name: _cost(entry, prices) for entry in Listing.of_objects(engines).entries}
    return [LabelEngine(name, {COST: cost}) for name, cost in costs.items() if cost != shown[name]]


def _cost(entry: Entry, prices: Mapping[str, float]) -> str | None:
    device = labels.label_value(entry.spec.device.name).lower()
    # The longest pattern says the most, as that of a MIG profile does beside its GPU's.
    fitting = [pattern for pattern in prices if fnmatchcase(device, pattern.lower().replace(" ", "-"))]
    if not (fitting and entry.spec.throughput > 0):
        return None
    cost = prices[max(fitting, key=len)] * 1e6 / (3600 * entry.spec.throughput)
    return f"{Decimal(f'{cost:.3g}'):f}"[:63]


def model_key(engine_labels: Manifest, namespaces: Sequence[str]) -> Key | None:
    """Returns the namespace and the model of an Engine, if this operator looks after that namespace."""
    namespace, model = engine_labels.get(labels.NAMESPACE), engine_labels.get(labels.MODEL)
    is_ours = namespace and model is not None and (not namespaces or namespace in namespaces)
    return Key(str(namespace), str(model)) if is_ours else None


async def reconcile_labels(client: Client, prices: Mapping[str, float], key: Key) -> None:
    selector = f"{labels.NAMESPACE}={key.namespace},{labels.MODEL}={key.name}"
    engines = await client.find("engines", None, selector)
    for action in (*relabelling(engines), *repricing(engines, prices)):
        await label(client, action)


async def label(client: Client, action: LabelEngine) -> None:
    engine = await client.call("PATCH", path_of("engines", None, action.name), {"metadata": {"labels": action.labels}})
    client.note_version("engines", engine["metadata"]["resourceVersion"])


class Survey:
    """Finds the models whose labels need a change, among all that a watch lists at its start, for `look_at`.

    The API server looks at every Engine to answer a list, so one list for each model would take longer than all else.
    """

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
