"""Reconciles a TuningJob against the cluster: observes it, lets `reconcile` decide, and carries that out."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from http import HTTPStatus
from weakref import WeakValueDictionary

from enginetune import logs
from enginetune.api import labels
from enginetune_operator.engines.labeller import LabelEngine, label
from enginetune_operator.kube.client import ApiError, Client, Manifest, path_of
from enginetune_operator.kube.queue import Key
from enginetune_operator.settings import Settings
from enginetune_operator.store.keys import Tenant
from enginetune_operator.store.secrets import reader_secret, secret_data
from enginetune_operator.tuningjob.actions import Action, Decision, Delete, PublishEngine, StartJob
from enginetune_operator.tuningjob.manifests import event_manifest
from enginetune_operator.tuningjob.observed import Observed, Refusal
from enginetune_operator.tuningjob.observer import Observer
from enginetune_operator.tuningjob.reconcile import reconcile

REFUSED = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)

log = logging.getLogger(__name__)


class JobReconciler:
    """The side of reconciling that talks to the API server."""

    def __init__(self, client: Client, observer: Observer, settings: Settings) -> None:
        self._client, self._observer, self._settings = client, observer, settings
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def reconcile(self, key: Key) -> float | None:
        logs.about(namespace=key.namespace, job=key.name)
        async with AsyncExitStack() as locks:
            return await self._converge(key, locks)

    async def _converge(self, key: Key, locks: AsyncExitStack) -> float | None:
        alone = False
        refusals: dict[str, Refusal] = {}
        while observed := await self._observer.observe(key):
            decision = reconcile(replace(observed, refusals=refusals), self._settings)
            if not alone and any(map(_depends_on_other_jobs, decision.actions)):
                await locks.enter_async_context(self._turns.setdefault(key.namespace, asyncio.Lock()))
                alone = True
                continue
            refused: dict[str, Refusal] = {}
            for action in decision.actions:
                refused |= await self._carry_out(action, observed)
            if not refused:
                await self._record(decision, observed)
                return decision.recheck
            # That status took for granted that the actions succeed. The next decision will not ask for these again.
            refusals = refusals | refused
        return None

    async def _record(self, decision: Decision, observed: Observed) -> None:
        namespace, name = observed.metadata["namespace"], observed.metadata["name"]
        if decision.status:
            # The document's resourceVersion makes this fail if the spec has changed, so no result lands on a newer one.
            document = observed.document | {"status": decision.status.to_wire()}
            await self._client.call("PUT", f"{path_of('tuningjobs', namespace, name)}/status", document)
        for event in decision.events:
            log.info("%s/%s: %s: %s", namespace, name, event.reason, event.message)
            # An Event is a courtesy. A quota on them, or a namespace that is going away, must not hold up a job.
            with suppress(ApiError):
                manifest = event_manifest(event, observed.metadata, observed.now)
                await self._client.call("POST", path_of("events", namespace), manifest)

    async def _carry_out(self, action: Action, observed: Observed) -> dict[str, Refusal]:
        """Returns the refusal of an object, if there was one, by the object's name."""
        match action:
            case Delete():
                await self._delete(action, observed.metadata)
                return {}
            case LabelEngine():
                await label(self._client, action)
                return {}
            case StartJob():
                name, refused = action.job["metadata"]["name"], set(REFUSED)
                creation: Awaitable[object] = start(
                    self._client, action, observed.metadata["namespace"], self._settings
                )
            case PublishEngine():
                name, refused = action.engine["metadata"]["name"], {*REFUSED, HTTPStatus.CONFLICT}
                creation = _create(self._client, "engines", None, action.engine)
        try:
            await creation
        except ApiError as error:
            if error.code not in refused:
                raise
            return {name: Refusal(error.code, error.message)}
        return {}

    async def _delete(self, action: Delete, owner: Manifest) -> None:
        preconditions = {"uid": action.uid}
        if action.plural == "tuningjobs":
            # A job that was just edited has not expired.
            preconditions["resourceVersion"] = owner["resourceVersion"]
        options = {"propagationPolicy": "Background", "preconditions": preconditions}
        await self._client.call("DELETE", path_of(action.plural, owner["namespace"], action.name), options)


async def start(client: Client, action: StartJob, namespace: str, settings: Settings) -> None:
    if action.store_secret:
        try:
            data = secret_data(settings, Tenant(namespace, writes=True))
            await _create(client, "secrets", namespace, action.store_secret | {"data": data})
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT:
                raise
        else:
            await _offer_reader_secret(client, namespace, settings)
    await _create(client, "jobs", namespace, action.job)


async def _offer_reader_secret(client: Client, namespace: str, settings: Settings) -> None:
    """No job needs it, so none waits for it."""
    if not settings.reader_secret:
        return
    try:
        await _create(client, "secrets", namespace, reader_secret(settings, namespace))
    except ApiError as error:
        if error.code != HTTPStatus.CONFLICT:
            log.warning("Servers in %s get no keys to the store: %s", namespace, error.message)


async def _create(client: Client, plural: str, namespace: str | None, manifest: Manifest) -> None:
    # Strictly, so that a misspelt field in a pod template is an error and is not dropped.
    created = await client.call("POST", path_of(plural, namespace), manifest, fieldValidation="Strict")
    client.note_version(plural, created["metadata"]["resourceVersion"])


def _depends_on_other_jobs(action: Action) -> bool:
    """Two jobs must not both be judged against the engine from before them, nor both take the same turn."""
    if isinstance(action, StartJob):
        return labels.TARGET in action.job["metadata"]["labels"]
    return isinstance(action, PublishEngine | LabelEngine)
