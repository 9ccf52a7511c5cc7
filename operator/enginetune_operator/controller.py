"""The loop around the reconciler: observe, decide, carry out."""

import asyncio
import base64
import logging
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from http import HTTPStatus

import aiohttp

from enginetune.api.redact import redact
from enginetune_operator.actions import Action, Delete, LabelEngine, Plan, PublishEngine, StartJob
from enginetune_operator.client import ApiError, Client, path_of
from enginetune_operator.curator import Curator
from enginetune_operator.manifests import event_manifest
from enginetune_operator.observed import Manifest, Observed, Refusal
from enginetune_operator.observer import Observer
from enginetune_operator.reconcile import reconcile
from enginetune_operator.settings import Settings
from enginetune_operator.workqueue import Key, WorkQueue

_WORKERS = 16
_LONGEST_BACKOFF = 30
_REFUSED = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
# Somebody else changed or removed the object since it was read.
_OVERTAKEN = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.client = Client()
        self._failures: Counter[Key] = Counter()
        self.observer = Observer(self.client)
        self.curator = Curator(self.client, settings.namespaces)
        self._admitting = asyncio.Lock()
        self.queue = WorkQueue()
        self.busy_since: dict[Key, float] = {}

    async def run(self) -> None:
        try:
            await asyncio.gather(self.curator.run(), *(self._work() for _ in range(_WORKERS)))
        finally:
            await self.observer.close()
            await self.client.close()

    async def _work(self) -> None:
        while True:
            async with self.queue.take() as key:
                self.busy_since[key] = time.monotonic()
                self.queue.add_later(key, await self._attempt(key))
                del self.busy_since[key]

    async def _attempt(self, key: Key) -> float | None:
        """Returns in how many seconds to look again. One job's trouble never stops the others."""
        try:
            recheck = await self._reconcile(key)
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            overtaken = isinstance(error, ApiError) and error.code in _OVERTAKEN
            log.log(logging.DEBUG if overtaken else logging.WARNING, "%s/%s: %s", *key, redact(repr(error)))
        except Exception:
            log.exception("%s/%s: reconciling failed", *key)
        else:
            del self._failures[key]
            return recheck
        self._failures[key] += 1
        return float(min(0.1 * 2 ** min(self._failures[key], 10), _LONGEST_BACKOFF))

    async def _reconcile(self, key: Key) -> float | None:
        async with AsyncExitStack() as locks:
            return await self._converge(key, locks)

    async def _converge(self, key: Key, locks: AsyncExitStack) -> float | None:
        alone = False
        refusals: dict[str, Refusal] = {}
        while observed := await self.observer.observe(key):
            plan = reconcile(replace(observed, refusals=refusals), self._settings)
            if not alone and any(isinstance(action, PublishEngine | LabelEngine) for action in plan.actions):
                # Two jobs that finish together must not both be judged against the engine from before them.
                await locks.enter_async_context(self._admitting)
                alone = True
                continue
            refused: dict[str, Refusal] = {}
            for action in plan.actions:
                refused |= await self._carry_out(action, observed)
            if not refused:
                await self._record(plan, observed)
                return plan.recheck
            # The plan's status took for granted that its actions succeed. The next plan will not ask for these again.
            refusals = refusals | refused
        return None

    async def _record(self, plan: Plan, observed: Observed) -> None:
        namespace, name = observed.metadata["namespace"], observed.metadata["name"]
        if plan.status:
            # The document's resourceVersion makes this fail if the spec has changed, so no result lands on a newer one.
            document = observed.document | {"status": plan.status.to_wire()}
            await self.client.call("PUT", f"{path_of('tuningjobs', namespace, name)}/status", document)
        for event in plan.events:
            log.info("%s/%s: %s: %s", namespace, name, event.reason, event.message)
            # An Event is a courtesy. A quota on them, or a namespace that is going away, must not hold up a job.
            with suppress(ApiError):
                manifest = event_manifest(event, observed.metadata, observed.now)
                await self.client.call("POST", path_of("events", namespace), manifest)

    async def _carry_out(self, action: Action, observed: Observed) -> dict[str, Refusal]:
        """Returns the refusal of an object, if there was one, by the object's name."""
        match action:
            case Delete():
                await self._delete(action, observed.metadata)
                return {}
            case LabelEngine():
                await self.curator.label(action)
                return {}
            case StartJob():
                name, refused = action.job["metadata"]["name"], set(_REFUSED)
                creation: Awaitable[object] = self._start(action, observed.metadata["namespace"])
            case PublishEngine():
                name, refused = action.engine["metadata"]["name"], {*_REFUSED, HTTPStatus.CONFLICT}
                creation = self._create("engines", None, action.engine)
        try:
            await creation
        except ApiError as error:
            if error.code not in refused:
                raise
            return {name: Refusal(error.code, error.message)}
        return {}

    async def _create(self, plural: str, namespace: str | None, manifest: Manifest) -> Manifest:
        # Strictly, so that a misspelt field in a pod template is an error and is not dropped.
        return await self.client.call("POST", path_of(plural, namespace), manifest, fieldValidation="Strict")

    async def _start(self, action: StartJob, namespace: str) -> None:
        if action.store_secret and (folder := self._settings.store_credentials):
            files = [path for path in folder.iterdir() if path.is_file()]
            data = {path.name: base64.b64encode(path.read_bytes()).decode() for path in files}
            try:
                await self._create("secrets", namespace, action.store_secret | {"data": data})
            except ApiError as error:
                if error.code != HTTPStatus.CONFLICT:
                    raise
        job = await self._create("jobs", namespace, action.job)
        self.client.note_version("jobs", job["metadata"]["resourceVersion"])

    async def _delete(self, action: Delete, owner: Manifest) -> None:
        preconditions = {"uid": action.uid}
        if action.plural == "tuningjobs":
            # A job that was just edited has not expired.
            preconditions["resourceVersion"] = owner["resourceVersion"]
        options = {"propagationPolicy": "Background", "preconditions": preconditions}
        await self.client.call("DELETE", path_of(action.plural, owner["namespace"], action.name), options)
