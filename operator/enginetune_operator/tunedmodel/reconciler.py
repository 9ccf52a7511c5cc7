"""Reconciles a TunedModel against the cluster: observes it, lets `reconcile` decide, and carries that out."""

import asyncio
import logging
import time
from dataclasses import replace

from enginetune import logs
from enginetune.api import labels
from enginetune.api.serving import HTTP_PORT, STATUS_PATH, ServerReport
from enginetune.catalog.rules.listing import Listing
from enginetune.store.tenant import Tenant
from enginetune_operator.engines import LabelEngine, label
from enginetune_operator.kube.client import ApiError, Client, Manifest, get, path_of
from enginetune_operator.kube.controller import Key
from enginetune_operator.kube.pods import PodReader
from enginetune_operator.settings import Settings
from enginetune_operator.store.secrets import give_keys
from enginetune_operator.tenants import Tenants
from enginetune_operator.tunedmodel import jobs
from enginetune_operator.tunedmodel.gpu_types import Labels
from enginetune_operator.tunedmodel.observed import (
    Apply,
    CreateTuningJob,
    GiveKeys,
    ModelAction,
    ObservedModel,
    Patch,
    ServerPod,
    Servers,
)
from enginetune_operator.tunedmodel.reconcile import model_name, reconcile, refused
from enginetune_operator.tunedmodel.server_manifests import KINDS, name_of, selector_text
from enginetune_operator.tunedmodel.traffic import Windows
from enginetune_operator.tuningjob.observed import BatchJob, Delete, Pod, StartJob
from enginetune_operator.tuningjob.reconciler import REFUSED, start, tell

log = logging.getLogger(__name__)


class ModelReconciler:
    """The side of reconciling that talks to the API server. One worker runs it, so upgrades are counted exactly."""

    def __init__(self, client: Client, tenants: Tenants, pods: PodReader) -> None:
        self._client, self._tenants, self._pods = client, tenants, pods
        self._windows: dict[Key, Windows] = {}
        self.nodes: dict[str, Labels] = {}
        """The labels of each node by its name, as the watch last saw them."""
        self.models: dict[Key, Key] = {}
        """The namespace of each TunedModel, and its model's label in the catalog."""

    async def reconcile(self, key: Key) -> float | None:
        logs.about(namespace=key.namespace, job=key.name)
        settings = await self._tenants.settings_in(key.namespace)
        if not (settings and (observed := await self._observe(key, settings.tenant))):
            self.models.pop(key, None)
            self._windows.pop(key, None)
            return None
        observed = self._with_windows(key, observed, settings)
        decision = reconcile(observed, settings)
        if any(target.reason == jobs.AWAITING_UPGRADE for target in (decision.status or observed.status).targets):
            decision = reconcile(replace(observed, other_upgrades=await self._upgrades(observed, settings)), settings)
        try:
            for action in decision.actions:
                await self._carry_out(action, settings)
        except ApiError as error:
            if error.code not in REFUSED:
                raise
            decision = refused(observed, error.message)
        if decision.status:
            document = observed.document | {"status": decision.status.to_wire()}
            await self._client.call("PUT", f"{path_of('tunedmodels', *key)}/status", document)
        await tell(self._client, decision.events, "TunedModel", observed.metadata, observed.now)
        return decision.recheck

    async def _observe(self, key: Key, tenant: Tenant) -> ObservedModel | None:
        if not (document := await get(self._client, "tunedmodels", *key)):
            return None
        observed, find = ObservedModel(document, int(time.time()), list(self.nodes.values())), self._client.find
        uid, model = document["metadata"]["uid"], labels.label_value(model_name(observed))
        self.models[key] = Key(key.namespace, model)
        # The jobs before the engines, so that a job that has succeeded is never seen without its engine.
        owned = await find("tuningjobs", key.namespace, f"{labels.TUNED_MODEL_UID}={uid}")
        engines = await find(
            "engines", None, f"{labels.NAMESPACE}={key.namespace},{tenant.selector},{labels.MODEL}={model}"
        )
        looks = [BatchJob.of(job) for job in await find("jobs", key.namespace, f"{labels.JOB_UID}={uid}")]
        pods = await find("pods", key.namespace, f"{labels.JOB_UID}={uid}") if looks else []
        has_servers = "serving" in document["spec"] or observed.status.selector
        return replace(
            observed,
            tuning_jobs=[job for job in owned if "deletionTimestamp" not in job["metadata"]],
            catalog=Listing.of_objects(engines),
            looks=[job for job in looks if job.owner_uid == uid],
            pods=[Pod.of(pod) for pod in pods],
            servers=await self._servers(observed.metadata) if has_servers else Servers(),
        )

    async def _servers(self, owner: Manifest) -> Servers:
        async def with_report(pod: Manifest) -> ServerPod:
            if not ServerPod(pod).is_ready:
                return ServerPod(pod)
            return ServerPod(pod, await self._pods.read(pod["status"]["podIP"], HTTP_PORT, STATUS_PATH, ServerReport))

        namespace = owner["namespace"]
        found = {plural: await get(self._client, plural, namespace, name_of(plural, owner)) for plural in KINDS}
        selector = selector_text(owner)
        pods = await asyncio.gather(*map(with_report, await self._client.find("pods", namespace, selector, fresh=True)))
        return Servers({plural: each for plural, each in found.items() if each}, pods)

    def _with_windows(self, key: Key, observed: ObservedModel, settings: Settings) -> ObservedModel:
        if not observed.document["spec"].get("serving", {}).get("learnTraffic"):
            self._windows.pop(key, None)
            return observed
        windows = self._windows.setdefault(key, Windows(settings.learn_traffic, observed.now))
        windows.add({pod.name: pod.report for pod in observed.servers.pods if pod.report}, observed.now)
        return replace(observed, windows=list(windows.closed))

    async def _upgrades(self, observed: ObservedModel, settings: Settings) -> int:
        scopes: list[str | None] = [*settings.namespaces] or [None]
        found = [job for scope in scopes for job in await self._client.find("tuningjobs", scope, labels.UPGRADE)]
        owners = {job["metadata"]["labels"].get(labels.TUNED_MODEL_UID) for job in found if jobs.is_tuning(job)}
        return len(owners - {observed.metadata["uid"]})

    async def _carry_out(self, action: ModelAction, settings: Settings) -> None:
        namespace = settings.tenant.namespace
        match action:
            case CreateTuningJob():
                await self._client.call("POST", path_of("tuningjobs", namespace), action.job)
                log.info("Created the TuningJob %s/%s.", namespace, action.job["metadata"]["name"])
            case Patch():
                await self._client.call("PATCH", path_of(action.plural, namespace, action.name), action.changes)
            case Apply():
                await self._client.apply(
                    path_of(action.plural, namespace, action.manifest["metadata"]["name"]), action.manifest
                )
            case GiveKeys():
                await give_keys(self._client, action.secret, settings, writes=False)
            case Delete():
                options = {"propagationPolicy": "Background", "preconditions": {"uid": action.uid}}
                await self._client.call("DELETE", path_of(action.plural, namespace, action.name), options)
            case StartJob():
                await start(self._client, action, settings)
            case LabelEngine():
                await label(self._client, action)
