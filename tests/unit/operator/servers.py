"""A model of a Deployment and its servers, which follow their plans as `enginetune pod serve` does."""

import copy
from dataclasses import dataclass

from enginetune.api.serving import ServerReport, ServingPlan, Setback
from enginetune.api.spec import Traffic
from enginetune_operator.tunedmodel import observed
from enginetune_operator.tunedmodel.observed import Apply, GiveKeys, Patch, ServerPod
from enginetune_operator.tunedmodel.server_manifests import KINDS
from enginetune_operator.tuningjob.observed import Delete
from enginetune_operator.tuningjob.templates import merge


@dataclass
class Pod:
    name: str
    spec: dict
    engine: str
    following: str
    setback: Setback | None = None
    killed_at: str | None = None

    @property
    def image(self):
        return self.spec["containers"][0]["image"]


class Servers:
    def __init__(self, fleet):
        self.objects, self.pods, self.windows, self.started = {}, [], [], 0
        self.refuses, self.fails_to_load, self.is_hidden = lambda pod, engine: False, False, False
        self.served = []
        """Each engine that has answered requests, with the pod's image."""
        self._fleet = fleet

    @property
    def engines(self):
        return {pod.engine for pod in self.pods}

    def observe(self):
        def seen(pod):
            ready = {"conditions": [{"type": "Ready", "status": "True"}]}
            if pod.killed_at:
                ended = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": pod.killed_at}
                ready = {"containerStatuses": [{"state": {"terminated": ended}}]}
            report = ServerReport(
                engine=pod.engine,
                digest=pod.engine,
                following=pod.following,
                setback=pod.setback,
                tuned_for=[Traffic(rows=1, dims={"seq": 16})],
            )
            manifest = {"metadata": {"name": pod.name}, "spec": pod.spec, "status": ready}
            return ServerPod(manifest, None if self.is_hidden else report)

        return observed.Servers(copy.deepcopy(self.objects), [*map(seen, self.pods)])

    def carry_out(self, action):
        """Returns false for an action that is not about servers."""
        if isinstance(action, Apply):
            old = self.objects.get(action.plural, {"metadata": {"uid": "uid", "generation": 0}, "spec": {}})
            metadata = merge(old["metadata"], action.manifest["metadata"])
            self.objects[action.plural] = new = copy.deepcopy(action.manifest) | {"metadata": metadata}
            if action.plural == "deployments":
                metadata["generation"] += 1
                new["spec"]["replicas"], new["status"] = old["spec"].get("replicas", 1), old.get("status", {})
        elif isinstance(action, Patch) and action.plural == "deployments":
            self.objects["deployments"] = merge(self.objects["deployments"], action.changes)
        elif isinstance(action, Delete) and action.plural in KINDS:
            del self.objects[action.plural]
        else:
            return isinstance(action, GiveKeys) or (isinstance(action, Patch) and action.plural == "pods")
        return True

    def act(self):
        """Takes one step, and returns whether anything has changed."""
        before = copy.deepcopy((self.objects, self.pods))
        for pod in self.pods:
            self._follow(pod)
        self._roll()
        self.served += [(pod.engine, pod.image) for pod in self.pods if (pod.engine, pod.image) not in self.served]
        return before != (self.objects, self.pods)

    def _plan(self, spec):
        key = spec["containers"][0]["command"][3].rpartition("/")[2]
        return ServingPlan.model_validate_json(self.objects["configmaps"]["data"][key])

    def _follow(self, pod):
        if "configmaps" not in self.objects:
            return
        plan = self._plan(pod.spec)
        pod.following, pod.setback = (plan.next or plan.first).digest, None
        if pod.following == pod.engine:
            return
        if self.fails_to_load:
            pod.setback = Setback(is_refusal=False, message="The store does not answer.")
        elif plan.next and not plan.is_accepted and self.refuses(pod, pod.following):
            pod.setback = Setback(is_refusal=True, message="it took 9.0 times as long on 40 live batches")
        else:
            pod.engine = pod.following

    def _roll(self):
        if not (deployment := self.objects.get("deployments")) or "template" not in deployment["spec"]:
            self.pods = []
            return
        spec, wanted = deployment["spec"]["template"]["spec"], deployment["spec"]["replicas"]
        if len(self.pods) > wanted:
            self.pods.remove(min(self.pods, key=lambda pod: pod.spec == spec))
        elif sum(pod.spec == spec for pod in self.pods) < wanted:
            self.started += 1
            self.pods.append(Pod(f"pod-{self.started}", spec, first := self._plan(spec).first.digest, first))
        deployment["status"] = {
            "observedGeneration": deployment["metadata"]["generation"],
            "replicas": len(self.pods),
            "updatedReplicas": sum(pod.spec == spec for pod in self.pods),
        }
