"""The operator's controllers, and the kopf handlers, each of which only tells a controller what needs a look.

They are all plain event handlers, with which kopf adds no finalizer or annotation, and writes nothing.
"""

import asyncio
import functools
from collections import ChainMap
from typing import Any

import kopf
from prometheus_client import CollectorRegistry

from enginetune.api import labels
from enginetune.api.base import GROUP, VERSION
from enginetune.api.status import Phase
from enginetune_operator.engines import Survey, model_key, reconcile_labels
from enginetune_operator.kube.client import Client, open_session, to_moment
from enginetune_operator.kube.controller import Controller, Key, timed
from enginetune_operator.kube.health import WATCH_SECONDS, Health
from enginetune_operator.settings import Settings
from enginetune_operator.tenants import Tenants
from enginetune_operator.tunedmodel.gpu_types import gpu_types
from enginetune_operator.tunedmodel.reconciler import ModelReconciler
from enginetune_operator.tuningjob.manifests import JOB_ANNOTATION
from enginetune_operator.tuningjob.observed import Refusal
from enginetune_operator.tuningjob.reconciler import JobObserver, JobReconciler

_JOB_WORKERS = 16
WATCHED = ("tuningjobs", "tunedmodels", "jobs", "pods", "events", "deployments")
# A list has most likely ended when nothing more has come for this long.
_LIST_PAUSE_SECONDS = 2


class Controllers:
    """The controllers of TuningJobs, TunedModels, tenants and Engines' labels, with the client that they share."""

    def __init__(self, client: Client, settings: Settings, tenants: Tenants, metrics: CollectorRegistry) -> None:
        self.client, self.settings = client, settings
        self.observer = JobObserver(self.client, settings.policy)
        reconciler = JobReconciler(self.client, self.observer, tenants)
        self.jobs = Controller("TuningJob", timed(reconciler.reconcile, metrics), _JOB_WORKERS)
        self.engines = Controller("Engines of", functools.partial(reconcile_labels, self.client, settings.prices))
        self.survey = Survey(self.client, settings.prices, self.engines.queue.add)
        self.surveys = Controller("Listed Engines of", self.survey.reconcile)
        self.tuned = ModelReconciler(self.client, tenants, self.observer.pods)
        self.models = Controller("TunedModel", self.tuned.reconcile)
        self.tenants = Controller("Tenant of", tenants.reconcile)
        self.note_engine = tenants.note_engine
        readers = Controller("Keys to read", tenants.renew_reader_secrets)
        readers.queue.add(Key("", ""))
        self._all = (self.jobs, self.engines, self.surveys, self.models, self.tenants, readers)
        self.busy_since = ChainMap(*(each.busy_since for each in self._all))

    async def run(self) -> None:
        try:
            await asyncio.gather(*(each.run() for each in self._all))
        finally:
            await self.observer.close()
            await self.client.close()


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need the right to list CRDs and namespaces.
    settings.scanning.disabled = True
    settings.queueing.idle_timeout = 0.1
    settings.networking.connect_timeout = 10
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.chunk_size = 100
    settings.watching.label_selectors["batch", "v1", "jobs"] = labels.JOB_UID
    settings.watching.label_selectors["", "v1", "pods"] = labels.JOB_UID
    settings.watching.label_selectors["apps", "v1", "deployments"] = labels.SERVER
    settings.watching.field_selectors["", "v1", "events"] = "reason=FailedCreate,involvedObject.kind=Job"
    return settings


def kopf_registry(controllers: Controllers, health: Health) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    owners: dict[str, Key] = {}
    with_engines: set[str] = set()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        return open_session(health.trace())

    @kopf.on.event(GROUP, VERSION, "tuningjobs", registry=registry)
    async def tuning_job_changed(body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        unseen = body.status.get("observedGeneration") != body.metadata["generation"]
        has_succeeded = body.status.get("phase") == Phase.SUCCEEDED and not unseen
        if _is_listed(event) and has_succeeded and "ttlSecondsAfterFinished" not in body.spec:
            return
        controllers.jobs.queue.add(Key(body.metadata["namespace"], body.metadata["name"]), urgent=unseen)
        for owner in body.metadata.get("ownerReferences", []):
            if owner["kind"] == "TunedModel" and labels.is_object_name(owner["name"]):
                controllers.models.queue.add(Key(body.metadata["namespace"], owner["name"]))

    @kopf.on.event(GROUP, VERSION, "tunedmodels", registry=registry)
    async def tuned_model_changed(body: kopf.Body, **_: Any) -> None:
        controllers.models.queue.add(Key(body.metadata["namespace"], body.metadata["name"]))

    @kopf.on.event("apps", "v1", "deployments", registry=registry)
    async def servers_changed(body: kopf.Body, **_: Any) -> None:
        if labels.is_object_name(name := body.metadata.labels.get(labels.SERVER, "")):
            controllers.models.queue.add(Key(body.metadata["namespace"], name))

    @kopf.on.event("", "v1", "nodes", registry=registry)
    async def node_changed(body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        nodes, name = controllers.tuned.nodes, body.metadata["name"]
        before = nodes.pop(name, None)
        if event["type"] != "DELETED":
            nodes[name] = dict(body.metadata.labels)
        if before != nodes.get(name) and gpu_types([before or {}, nodes.get(name, {})], {}):
            for key in controllers.tuned.models:
                controllers.models.queue.add(key)

    @kopf.on.event("", "v1", "namespaces", registry=registry)
    async def namespace_changed(body: kopf.Body, **_: Any) -> None:
        if body.metadata["name"] in with_engines:
            controllers.tenants.queue.add(Key(body.metadata["name"], ""))

    @kopf.on.event(GROUP, VERSION, "engines", registry=registry)
    async def engine_changed(body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        controllers.client.note_version("engines", body.metadata["resourceVersion"])
        if labels.is_object_name(namespace := controllers.note_engine(body.metadata.labels)):
            with_engines.add(namespace)
            if _is_listed(event):
                controllers.tenants.queue.add_later(Key(namespace, ""), _LIST_PAUSE_SECONDS)
            elif event["type"] == "ADDED":
                controllers.tenants.queue.add(Key(namespace, ""))
        if key := model_key(dict(body.metadata.labels), controllers.settings.namespaces):
            if _is_listed(event) and key.name:
                controllers.surveys.queue.add_later(controllers.survey.add(key), _LIST_PAUSE_SECONDS)
            else:
                controllers.engines.queue.add(key)
            for tuned in (tuned for tuned, model in controllers.tuned.models.items() if model == key):
                controllers.models.queue.add(tuned)

    @kopf.on.event("", "v1", "pods", registry=registry)
    async def pod_changed(body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        controllers.client.note_version("pods", body.metadata["resourceVersion"])
        if (key := _owner(body)) and not (_is_listed(event) and body.status.get("phase") == "Succeeded"):
            controllers.jobs.queue.add(key)

    @kopf.on.event("batch", "v1", "jobs", registry=registry)
    async def job_changed(body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        controllers.client.note_version("jobs", body.metadata["resourceVersion"])
        if key := _owner(body):
            if _is_listed(event) and "completionTime" in body.status:
                return
            controllers.jobs.queue.add(key)
            owners[body.metadata["uid"]] = key
            if event["type"] == "DELETED":
                del owners[body.metadata["uid"]]

    @kopf.on.event("", "v1", "events", registry=registry)
    async def pod_refused(body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        job_uid, refusals = body["involvedObject"].get("uid"), controllers.observer.pod_refusals
        refusal = Refusal(403, body.get("message", ""), to_moment(body.get("lastTimestamp")))
        if job_uid in refusals and refusals[job_uid].at > refusal.at:
            return
        refusals[job_uid] = refusal
        if event["type"] == "DELETED":
            del refusals[job_uid]
        if job_uid in owners:
            controllers.jobs.queue.add(owners[job_uid])

    return registry


def _is_listed(event: kopf.RawEvent) -> bool:
    """True if the event only lists an object at the start of a watch. A succeeded job needs no look then."""
    return event["type"] is None


def _owner(body: kopf.Body) -> Key | None:
    name = body.metadata.annotations.get(JOB_ANNOTATION, "")
    # Anybody can write an annotation, and this one becomes part of a request's path.
    return Key(body.metadata["namespace"], name) if labels.is_object_name(name) else None
