"""A model of the cluster around one TuningJob, for driving the pure reconciler through many histories.

The end-to-end tests show that a real cluster behaves like this.
"""

import copy
import itertools
from dataclasses import replace

from enginetune.api import labels
from enginetune.api.protocol import REQUEST_VARIABLE, Request
from enginetune.api.status import TuningJobStatus
from enginetune.catalog.rules.listing import Listing
from enginetune_operator.engines import LabelEngine
from enginetune_operator.kube.client import to_text
from enginetune_operator.tuningjob.observed import BatchJob, Observed, Pod, PublishEngine, Refusal, StartJob
from enginetune_operator.tuningjob.reconcile import reconcile
from tests.unit.operator.builders import PREPARED, settings, tuned

INDEX = "batch.kubernetes.io/job-completion-index"


def request_of(template):
    (tuner,) = template["spec"]["containers"]
    (variable,) = [variable for variable in tuner["env"] if variable["name"] == REQUEST_VARIABLE]
    return Request.model_validate_json(variable["value"])


def engine_name(target, seed):
    """Like the tuner's, it changes with the spec and is the same for every attempt."""
    return f"tiny-{target}-{seed}"


class World:
    def __init__(self, document, **chart):
        self.document, self.settings = document, settings(**chart)
        self.now, self.version = 1_800_000_000, 0
        self.jobs, self.pods, self.engines, self.peers = {}, {}, {}, {}
        self.events, self.publications = [], []
        self._uids = (f"uid-{number:04}" for number in itertools.count())

    @property
    def status(self):
        return TuningJobStatus.model_validate(self.document.get("status", {}))

    def condition(self, kind):
        return next(condition for condition in self.status.conditions if condition.type == kind)

    def edit(self, **spec):
        self.document["spec"] |= spec
        self.document["metadata"]["generation"] += 1
        self.version += 1

    # The operator

    def observe(self):
        return Observed(
            document=copy.deepcopy(
                self.document | {"metadata": self.document["metadata"] | {"resourceVersion": self.version}}
            ),
            now=self.now,
            jobs=[BatchJob.of(job) for job in self.jobs.values()],
            pods=[Pod.of(pod) for pod in self.pods.values()],
            engines={name: engine["spec"]["digest"] for name, engine in self.engines.items()},
            peers=[BatchJob.of(job) for job in self.peers.values()],
            catalog=Listing.of_objects(self.engines.values()),
        )

    def reconcile(self, observed=None, *, writes=None, **seen):
        """`observed` may be old. The operator dies after `writes` calls."""
        observed = replace(observed or self.observe(), **seen)
        decision = reconcile(observed, self.settings)
        for action in decision.actions[:writes]:
            if not self._carry_out(action):
                if isinstance(action, PublishEngine):
                    return self.reconcile(refusals={action.engine["metadata"]["name"]: Refusal(409, "exists")})
                return decision
        alive = writes is None or writes > len(decision.actions)
        if decision.status and alive and observed.metadata["resourceVersion"] == self.version:
            self.document["status"] = decision.status.to_wire()
            self.version += 1
            self.events += decision.events
        return decision

    def _carry_out(self, action):
        if isinstance(action, StartJob):
            job = copy.deepcopy(action.job) | {"status": {}}
            job["metadata"] |= {"uid": next(self._uids), "creationTimestamp": to_text(self.now)}
            return self.jobs.setdefault(job["metadata"]["name"], job) is job
        if isinstance(action, PublishEngine):
            self.publications.append(action.engine["metadata"]["name"])
            engine = copy.deepcopy(action.engine)
            engine["metadata"]["creationTimestamp"] = to_text(self.now)
            return self.engines.setdefault(self.publications[-1], engine) is engine
        if isinstance(action, LabelEngine):
            metadata = self.engines[action.name]["metadata"]
            metadata["labels"] = {key: value for key, value in (metadata["labels"] | action.labels).items() if value}
            return True
        objects = {"jobs": self.jobs, "pods": self.pods, "tuningjobs": {}}[action.plural]
        if action.name not in objects or objects[action.name]["metadata"]["uid"] != action.uid:
            return False
        del objects[action.name]
        return True

    # Kubernetes

    def running(self):
        return [pod for pod in self.pods.values() if pod["status"]["phase"] == "Running"]

    def start_pods(self):
        for job in self.jobs.values():
            if job["status"].get("conditions"):
                continue
            uid, done = job["metadata"]["uid"], job["status"].get("done", set())
            busy = {pod["metadata"]["annotations"][INDEX] for pod in self.running() if Pod.of(pod).job_uid == uid}
            for index in sorted(set(map(str, range(job["spec"]["completions"]))) - busy - done):
                pod = copy.deepcopy(job["spec"]["template"])
                name = next(self._uids)
                pod["metadata"]["annotations"][INDEX] = index
                pod["metadata"] |= {"name": name, "uid": name, "creationTimestamp": to_text(self.now)}
                pod["metadata"]["ownerReferences"] = [{"uid": uid, "controller": True}]
                pod["status"] = {"phase": "Running", "podIP": "127.0.0.1", "startTime": to_text(self.now)}
                pod["status"]["containerStatuses"] = [{"name": "tuner", "state": {"running": {}}}]
                self.pods[name] = pod
        return self.running()

    def end(self, pod, status, report=None, reason="Error"):
        ended = {"exitCode": status, "reason": reason, "finishedAt": to_text(self.now)}
        pod["status"]["containerStatuses"][0]["state"] = {
            "terminated": ended | ({"message": report.encode()} if report else {})
        }
        pod["status"]["phase"] = "Failed" if status else "Succeeded"

    def succeed(self, pod):
        request, index = request_of(pod), pod["metadata"]["annotations"][INDEX]
        report = tuned(engine_name(request.target, request.job.spec.search.seed)) if request.target else PREPARED
        self.end(pod, 0, report if index == "0" else None)
        if job := self._job_of(pod):
            job["status"].setdefault("done", set()).add(index)
            if index == "0":
                job["status"]["conditions"] = [{"type": "Complete", "status": "True"}]

    def evict(self, pod):
        pod["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True", "message": "preempted"}]
        self.end(pod, 143)

    def collect_garbage(self):
        def wanted(pod):
            job = self._job_of(pod)
            return job and not (job["status"].get("conditions") and pod["status"]["phase"] == "Running")

        self.pods = {name: pod for name, pod in self.pods.items() if wanted(pod)}

    def _job_of(self, pod):
        return next((job for job in self.jobs.values() if job["metadata"]["uid"] == Pod.of(pod).job_uid), None)

    # Whole stretches of a job's life

    def run_until_tuning(self):
        """Returns the workers."""
        self.reconcile()
        self.succeed(*self.start_pods())
        self.reconcile()
        return self.start_pods()

    def settle(self):
        """Let everything go well until nothing is left to do."""
        for _ in range(20):
            self.collect_garbage()
            pods = self.start_pods()
            for pod in pods:
                self.succeed(pod)
            decision = self.reconcile()
            if not (pods or decision.actions or decision.status):
                return
        raise AssertionError(f"no end in sight: {self.status}")

    def job_for(self, target):
        (job,) = [job for job in self.jobs.values() if job["metadata"]["labels"].get(labels.TARGET) == target]
        return job
