"""Looks at one TuningJob and all that belongs to it.

Every look is a fresh read, no older than the last event or write. The operator keeps no copy that could drift, and
its memory hardly grows with the objects in the cluster.
"""

import asyncio
import time
from http import HTTPStatus

import aiohttp
from yarl import URL

from enginetune.api import labels
from enginetune.api.identity import without_version
from enginetune.api.protocol import METRICS_PORT, PROGRESS_PATH, Progress
from enginetune.catalog.rules.listing import Listing
from enginetune_operator.kube.client import ApiError, Client, Manifest, path_of
from enginetune_operator.kube.queue import Key
from enginetune_operator.settings import Policy
from enginetune_operator.tuningjob.observed import BatchJob, Observed, Pod, Refusal

_ENDED = ("Succeeded", "Failed")
_MAX_PROGRESS_BYTES = 2**16


class Observer:
    """Reads a TuningJob and all that belongs to it from the cluster."""

    def __init__(self, client: Client, policy: Policy | None = None) -> None:
        self._client, self._policy = client, policy or Policy()
        # Apart from the client's session, whose token no pod may see.
        self._pods = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=2))
        self.pod_refusals: dict[str, Refusal] = {}
        """Filled from the watch on Events, since listing those would scan the whole namespace in etcd."""

    async def observe(self, key: Key) -> Observed | None:
        try:
            document = await self._client.call("GET", path_of("tuningjobs", *key))
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            raise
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
        answers = await asyncio.gather(*map(self._progress, running.values()))
        models = [] if is_over else _models(status, pods)
        of_models = f"{labels.MODEL} in ({','.join(models)})"
        # A name such as fraud-v2 that was taken from a URI may stand for a version of another model.
        has_kin = "name" not in document["spec"]["model"] and any(map(without_version, models))
        of_catalog = f"{labels.NAMESPACE}={key.namespace}" + ("" if has_kin else f",{of_models}")
        catalog = await self._client.find("engines", None, of_catalog) if models else []
        targets = status.get("targets", [])
        is_started = status.get("observedGeneration") == document["metadata"]["generation"] and all(
            target.get("phase") in _ENDED or any(job.name.endswith(target.get("run", "")) for job in jobs)
            for target in targets
        )
        is_limited = self._policy.limits_of(key.namespace).running_jobs is not None
        others = f"{labels.TARGET if is_limited else of_models},{labels.JOB_UID}!={uid}"
        peers = await self._client.find("jobs", key.namespace, others) if models and not is_started else []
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

    async def _progress(self, address: str) -> Progress | None:
        """None for a pod that is starting, or that a network policy hides. Its result arrives all the same."""
        url = URL.build(scheme="http", host=address, port=METRICS_PORT, path=PROGRESS_PATH)
        try:
            async with self._pods.get(url, allow_redirects=False, auto_decompress=False) as response:
                if (response.content_length or _MAX_PROGRESS_BYTES) >= _MAX_PROGRESS_BYTES:
                    return None
                return Progress.model_validate_json(await response.read(), extra="ignore")
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None

    async def close(self) -> None:
        await self._pods.close()


def _models(status: Manifest, pods: list[Pod]) -> list[str]:
    """Returns the job's model as a label. There are several while the spec changes."""
    reports = [pod.exit.report for pod in pods if pod.exit and pod.exit.report]
    names = {status.get("model", {}).get("name")}
    names |= {report.model.name for report in reports if report.model}
    names |= {report.engine.model.name for report in reports if report.engine}
    return sorted({labels.label_value(name) for name in names if name})
