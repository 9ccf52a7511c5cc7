"""Tells which tenant a namespace is, and keeps the Engines of its name's earlier tenants out of its catalog."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Self

from enginetune.api import labels
from enginetune.api.base import GROUP, fingerprint
from enginetune.api.catalog import CURRENT, PromotionState
from enginetune.store.tenant import TABLE, Tenant
from enginetune_operator.engines import LabelEngine, label
from enginetune_operator.kube.client import Client, Manifest, get, path_of
from enginetune_operator.kube.controller import Key
from enginetune_operator.settings import Settings
from enginetune_operator.store.secrets import offer_reader_secret

_RENEWED = f"{GROUP}/renewed"
"""An annotation of the table. It stands for what every namespace's keys to read were last made from."""

log = logging.getLogger(__name__)


class Tenants:
    """The tenants of a cluster. The table is read once, so `enginetune catalog adopt` restarts the operator."""

    def __init__(self, client: Client, settings: Settings, table: Mapping[str, str]) -> None:
        self._client, self._settings, self._table = client, settings, table
        self._seen: defaultdict[str, set[tuple[Tenant, bool]]] = defaultdict(set)
        """For each namespace's name, whose Engines there have been, and whether they were set aside."""

    @classmethod
    async def load(cls, client: Client, settings: Settings) -> Self:
        """Reads the table. At the first start, each namespace that is there keeps what is stored under its name."""
        if not (table := await get(client, "configmaps", settings.namespace, TABLE)):
            # If an earlier installation's table is lost, the Engines still show who has a folder of their own.
            with_folder = await client.find("engines", None, labels.TENANT)
            known = {Tenant.of_engine(engine["metadata"]["labels"]) for engine in with_folder}
            namespaces = (each["metadata"] for each in await client.find("namespaces", None, ""))
            present = {each["uid"]: each["name"] for each in namespaces if Tenant.of_namespace(each, {}) not in known}
            manifest = {"metadata": {"name": TABLE}, "data": present}
            table = await client.call("POST", path_of("configmaps", settings.namespace), manifest)
        tenants = cls(client, settings, table.get("data", {}))
        # A job must not find the catalog without the Engines that its namespace has just adopted.
        former = await client.find("engines", None, labels.FORMER_NAMESPACE)
        for namespace in {tenants.note_engine(engine["metadata"]["labels"]) for engine in former}:
            await tenants.reconcile(Key(namespace, ""))
        return tenants

    def note_engine(self, marks: Mapping[str, str]) -> str:
        """Takes note of an Engine's labels, and returns the name of its namespace."""
        tenant = Tenant.of_engine(marks)
        self._seen[tenant.namespace].add((tenant, labels.FORMER_NAMESPACE in marks))
        return tenant.namespace

    async def settings_in(self, namespace: str) -> Settings | None:
        """Returns the settings for a namespace, or None if it is gone. A cache could hand out an old tenant's keys."""
        found = await get(self._client, "namespaces", None, namespace)
        return self._settings.for_tenant(Tenant.of_namespace(found["metadata"], self._table)) if found else None

    async def renew_reader_secrets(self, _: Key) -> None:
        """Passes on new keys and adoptions, both of which come with a start of the operator."""
        settings, path = self._settings, path_of("configmaps", self._settings.namespace, TABLE)
        state = fingerprint(settings.keys_digest, self._table, settings.namespaces, settings.store_uri, settings.pods)
        notes = (await self._client.call("GET", path))["metadata"].get("annotations", {})
        if not settings.gateway or notes.get(_RENEWED) == state:
            return
        renewed = []
        for namespace in await self._client.find("namespaces", None, ""):
            name = namespace["metadata"]["name"]
            if settings.serves(name) and (own := await self.settings_in(name)):
                renewed.append(await offer_reader_secret(self._client, own, create=False))
        if all(renewed):
            await self._client.call("PATCH", path, {"metadata": {"annotations": {_RENEWED: state}}})

    async def reconcile(self, key: Key) -> None:
        """Moves Engines out of a namespace's catalog, or back into it. While nobody has the name, they stay."""
        if not (self._settings.serves(key.namespace) and (settings := await self.settings_in(key.namespace))):
            return
        tenant, find = settings.tenant, self._client.find
        if all((owner == tenant) != is_set_aside for owner, is_set_aside in self._seen[key.namespace]):
            return  # The API server would look at every Engine for each list.
        others = f"{labels.TENANT}!={tenant.id}" if tenant.id else labels.TENANT
        leaving = await find("engines", None, f"{labels.NAMESPACE}={key.namespace},{others}")
        returning = await find("engines", None, f"{labels.FORMER_NAMESPACE}={key.namespace},{tenant.selector}")
        # The current engine leaves last and returns first, so that no other is current in between.
        for engine in sorted(leaving, key=_seniority):
            marks = {labels.NAMESPACE: None, labels.FORMER_NAMESPACE: key.namespace, CURRENT: None}
            await label(self._client, LabelEngine(engine["metadata"]["name"], marks))
        for engine in sorted(returning, key=_seniority, reverse=True):
            marks = {labels.NAMESPACE: key.namespace, labels.FORMER_NAMESPACE: None}
            await label(self._client, LabelEngine(engine["metadata"]["name"], marks))
        if leaving or returning:
            log.info("%s: %d Engines of other tenants set aside, %d taken in.", tenant, len(leaving), len(returning))


def _seniority(engine: Manifest) -> tuple[bool, bool, int]:
    state = PromotionState.of_labels(engine["metadata"]["labels"])
    return state.pinned, not state.held_back, state.revision
