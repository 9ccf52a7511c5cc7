"""Reconciles a TuningJob against the cluster: observes it, lets `reconcile` decide, and carries that out.

Every look is a fresh read, no older than the last event or write. The operator keeps no copy that could drift, and
its memory hardly grows with the objects in the cluster.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from http import HTTPStatus
from weakref import WeakValueDictionary

from enginetune import logs
from enginetune.api import labels
from enginetune.api.identity import without_version
from enginetune.api.protocol import METRICS_PORT, PROGRESS_PATH, Progress
from enginetune.catalog.rules.listing import Listing
from enginetune.store.tenant import Tenant
from enginetune_operator.engines import LabelEngine, label
from enginetune_operator.kube.client import ApiError, Client, Manifest, get, path_of
from enginetune_operator.kube.controller import Key
from enginetune_operator.kube.pods import PodReader
from enginetune_operator.settings import Policy, Settings
from enginetune_operator.store.secrets import give_keys, offer_reader_secret
from enginetune_operator.tenants import Tenants
from enginetune_operator.tuningjob.manifests import event_manifest
from enginetune_operator.tuningjob.observed import (
    Action,
    BatchJob,
    Decision,
    Delete,
    JobEvent,
    Observed,
    Pod,
    PublishEngine,
    Refusal,
    StartJob,
)
from enginetune_operator.tuningjob.reconcile import reconcile
from enginetune_operator.tuningjob.templates import merge

_ENDED = ("Succeeded", "Failed")
REFUSED = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)

log = logging.getLogger(__name__)


class JobObserver:
    """Reads a TuningJob and all that belongs to it from the cluster."""

    def __init__(self, client: Client, policy: Policy | None = None) -> None:
        self._client, self._policy = client, policy or Policy()
        self.pods = PodReader()
        self.pod_refusals: dict[str, Refusal] = {}
        """The refused pods, from the watch on Events. Listing those would scan the whole namespace in etcd."""

    async def observe(self, key: Key, tenant: Tenant) -> Observed | None:
        if not (document := await get(self._client, "tuningjobs", *key)):
            return None
        uid = document["metadata"]["uid"]
        selector = f"{labels.JOB_UID}={uid}"
        jobs = [BatchJob.of(job) for job in await self._client.find("jobs", key.namespace, selector)]
        jobs = [job for job in jobs if job.owner_uid == uid]
        status = document.get("status", {})
        is_new = not jobs and not status.get("observedGeneration")
        pods = [] if is_new else [Pod.of(pod) for pod in await self._client.find("pods", key.namespace, selector)]
        is_over = "completionTime" in status and status.get("observedGeneration") == document["metadata"]["generation"]
        has_result = any(pod.exit and pod.exit.report and pod.exit.report.engine for pod in pods)
        engines = await self._client.find("engines", None, selector) if has_result and not is_over else []

        job_uids = {job.uid for job in jobs}
        running = {pod.name: pod.address for pod in pods if pod.address and pod.job_uid in job_uids}
        answers = await asyncio.gather(
            *(self.pods.read(each, METRICS_PORT, PROGRESS_PATH, Progress) for each in running.values())
        )
        models = [] if is_over else _models(status, pods)
        of_models = f"{labels.MODEL} in ({','.join(models)})"
        # A name such as fraud-v2 that was taken from a URI may stand for a version of another model.
        has_kin = "name" not in document["spec"]["model"] and any(map(without_version, models))
        of_catalog = f"{labels.NAMESPACE}={key.namespace},{tenant.selector}" + ("" if has_kin else f",{of_models}")
        catalog = await self._client.find("engines", None, of_catalog) if models else []
        targets = status.get("targets", [])
        is_seen = status.get("observedGeneration") == document["metadata"]["generation"]
        is_preparing = is_seen and not models and any(job.is_active for job in jobs)
        is_tuning = (
            is_seen
            and models
            and all(
                target.get("phase") in _ENDED or any(job.name.endswith(target.get("run", "")) for job in jobs)
                for target in targets
            )
        )
        peers = [] if is_over or is_preparing or is_tuning else await self._peers(key.namespace, uid, models)
        return Observed(
            document=document,
            now=int(time.time()),
            jobs=jobs,
            pods=pods,
            engines={engine["metadata"]["name"]: engine["spec"]["digest"] for engine in engines},
            catalog=Listing.of_objects(catalog),
            peers=[BatchJob.of(job) for job in peers],
            progress={name: progress for name, progress in zip(running, answers, strict=True) if progress},
            pod_refusals={job: self.pod_refusals[job] for job in job_uids if job in self.pod_refusals},
        )

    async def _peers(self, namespace: str, uid: str, models: list[str]) -> list[Manifest]:
        """Returns other jobs' Jobs: those of the same model, and those that count towards a limit."""
        others, find = f"{labels.JOB_UID},{labels.JOB_UID}!={uid}", self._client.find
        found = await find("jobs", namespace, f"{others},{labels.MODEL} in ({','.join(models)})") if models else []
        limits = self._policy.limits_of(namespace)
        if limits.running_jobs is not None or limits.gpus is not None:
            # Thousands may have finished. A Job that is still active has no pod that succeeded, or several workers.
            found += await find("jobs", namespace, others, "status.successful=0")
            found += await find("jobs", namespace, f"{others},{labels.SHARED_SEARCH}")
        return list({job["metadata"]["uid"]: job for job in found}.values())

    async def close(self) -> None:
        await self.pods.close()


def _models(status: Manifest, pods: list[Pod]) -> list[str]:
    """Returns the job's model as a label. There are several while the spec changes."""
    reports = [pod.exit.report for pod in pods if pod.exit and pod.exit.report]
    names = {status.get("model", {}).get("name")}
    names |= {report.model.name for report in reports if report.model}
    names |= {report.engine.model.name for report in reports if report.engine}
    return sorted({labels.label_value(name) for name in names if name})


class JobReconciler:
    """The side of reconciling that talks to the API server."""

    def __init__(self, client: Client, observer: JobObserver, tenants: Tenants) -> None:
        self._client, self._observer, self._tenants = client, observer, tenants
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def reconcile(self, key: Key) -> float | None:
        logs.about(namespace=key.namespace, job=key.name)
        if not (settings := await self._tenants.settings_in(key.namespace)):
            return None
        async with AsyncExitStack() as locks:
            return await self._converge(key, settings, locks)

    async def _converge(self, key: Key, settings: Settings, locks: AsyncExitStack) -> float | None:
        alone = False
        refusals: dict[str, Refusal] = {}
        while observed := await self._observer.observe(key, settings.tenant):
            decision = reconcile(replace(observed, refusals=refusals), settings)
            if not alone and any(_depends_on_other_jobs(action, settings) for action in decision.actions):
                await locks.enter_async_context(self._turns.setdefault(key.namespace, asyncio.Lock()))
                alone = True
                continue
            refused: dict[str, Refusal] = {}
            for action in decision.actions:
                refused |= await self._carry_out(action, observed, settings)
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
        await tell(self._client, decision.events, "TuningJob", observed.metadata, observed.now)

    async def _carry_out(self, action: Action, observed: Observed, settings: Settings) -> dict[str, Refusal]:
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
                creation: Awaitable[object] = start(self._client, action, settings)
            case PublishEngine():
                name, refused = action.engine["metadata"]["name"], {*REFUSED, HTTPStatus.CONFLICT}
                engine = merge(action.engine, {"metadata": {"labels": settings.tenant.labels}})
                creation = _create(self._client, "engines", None, engine)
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


async def tell(client: Client, events: Iterable[JobEvent], kind: str, owner: Manifest, now: int) -> None:
    for event in events:
        log.info("%s/%s: %s: %s", owner["namespace"], owner["name"], event.reason, event.message)
        # An Event is a courtesy. A quota on them, or a namespace that is going away, must not hold up a job.
        with suppress(ApiError):
            await client.call("POST", path_of("events", owner["namespace"]), event_manifest(event, kind, owner, now))


async def start(client: Client, action: StartJob, settings: Settings) -> None:
    if action.store_secret and await give_keys(client, action.store_secret, settings, writes=True):
        await offer_reader_secret(client, settings, create=True)
    await _create(client, "jobs", settings.tenant.namespace, action.job)


async def _create(client: Client, plural: str, namespace: str | None, manifest: Manifest) -> None:
    # Strictly, so that a misspelt field in a pod template is an error and is not dropped.
    created = await client.call("POST", path_of(plural, namespace), manifest, fieldValidation="Strict")
    client.note_version(plural, created["metadata"]["resourceVersion"])


def _depends_on_other_jobs(action: Action, settings: Settings) -> bool:
    """True if jobs must take turns at it: two must not be judged against one engine, nor take one free place."""
    if isinstance(action, StartJob):
        limits = settings.policy.limits_of(settings.tenant.namespace)
        return labels.TARGET in action.job["metadata"]["labels"] or (limits.running_jobs, limits.gpus) != (None, None)
    return isinstance(action, PublishEngine | LabelEngine)
