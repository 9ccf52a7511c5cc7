"""A model of the cluster around one TunedModel. Its jobs end as a test says, and their engines meet the real rules."""

import copy
from dataclasses import replace

from enginetune.api.catalog import Entry, PromotionState
from enginetune.api.engine import Comparison
from enginetune.api.spec import Promotion
from enginetune.api.status import Best
from enginetune.api.tunedmodel import TunedModelStatus
from enginetune.catalog.rules.admission import Arrival, decide
from enginetune.catalog.rules.listing import Listing, lost_state
from enginetune_operator.engines import LabelEngine
from enginetune_operator.kube.client import to_text
from enginetune_operator.tunedmodel.observed import CreateTuningJob, ObservedModel, Patch
from enginetune_operator.tunedmodel.reconcile import reconcile
from enginetune_operator.tuningjob.observed import StartJob
from tests.unit.operator.builders import PREPARED, engine, settings, tuning_job
from tests.unit.operator.servers import Servers
from tests.unit.operator.world import World


class Fleet:
    def __init__(self, *products, **spec):
        metadata = {"name": "ranker", "namespace": "team", "uid": "model-uid", "generation": 1}
        self.document = {"metadata": metadata, "spec": {"template": {"model": {"uri": "s3://m/m.onnx"}}} | spec}
        self.products, self.settings, self.other_upgrades = list(products), settings(), 0
        self.jobs, self.engines, self.created = {}, {}, []
        self.digest, self.version = "sha256:" + "aa" * 32, "v1"
        self.looks, self.servers, self.events = World(tuning_job()), Servers(self), []
        self.runtime = "1.32.0"
        self.now = self.looks.now

    @property
    def status(self):
        return TunedModelStatus.model_validate(self.document["status"])

    @property
    def ready(self):
        return self.status.conditions[0].reason

    def holds(self, kind):
        return next(each.status for each in self.status.conditions if each.type == kind) == "True"

    @property
    def versions(self):
        return {target.name: target.version for target in self.status.targets}

    def reconcile(self, writes=None):
        """The operator dies after `writes` calls."""
        self.looks.now = self.now = self.now + 1
        looks = self.looks.observe()
        nodes = [{"nvidia.com/gpu.product": product} for product in self.products]
        jobs, engines = copy.deepcopy(list(self.jobs.values())), self.catalog
        observed = ObservedModel(
            copy.deepcopy(self.document), self.now, nodes, jobs, engines, looks.jobs, looks.pods, self.other_upgrades
        )
        observed = replace(observed, servers=self.servers.observe(), windows=self.servers.windows)
        decision = reconcile(observed, self.settings)
        for action in decision.actions[:writes]:
            self._carry_out(action)
        if decision.status and (writes is None or writes > len(decision.actions)):
            self.document["status"] = decision.status.to_wire()
            self.events += decision.events
        return decision

    def settle(self, before_each=lambda: None):
        """Lets everything go well, and returns the targets of the jobs that were made meanwhile."""
        start = len(self.created)
        for _ in range(40):
            before_each()
            decision = self.reconcile()
            waiting = [job for job in self.jobs.values() if "status" not in job]
            for job in waiting:
                self.end(job)
            for pod in (pods := self.looks.start_pods()):
                self.looks.end(pod, 0, PREPARED.replace(model=PREPARED.model.replace(digest=self.digest)))
                self.looks._job_of(pod)["status"]["conditions"] = [{"type": "Complete", "status": "True"}]
            if not (self.servers.act() or waiting or pods or decision.actions or decision.status):
                return sorted(self.created[start:])
        raise AssertionError(f"no end in sight: {self.status}")

    def end(self, job, failure=None, regressed=False):
        name, (target,) = job["metadata"]["name"], job["spec"]["targets"]
        ready = {"type": "Ready", "status": "False" if failure else "True", "reason": failure or "Tuned", "message": ""}
        job["status"] = {
            "observedGeneration": job["metadata"]["generation"],
            "phase": "Failed" if failure else "Succeeded",
            "completionTime": to_text(self.now),
            "conditions": [ready | {"lastTransitionTime": to_text(self.now)}],
            "model": {"digest": self.digest},
        }
        if failure:
            return
        key = f"{self.digest} {self.settings.pods.cuda.image} {job['spec'].get('budget')} {target}"
        key += name if job["spec"].get("rerun") else ""
        known = next((each for each in self.engines.values() if each.reuse_key == key), None)
        outcome = Arrival(known or self._tuned(job, key, regressed), Promotion(job["spec"].get("promotion", "auto")))
        self.engines[name := outcome.entry.name] = decide(self.catalog, outcome)
        best = Best.of(name, self.engines[name].spec).to_wire()
        job["status"]["targets"] = [{"name": target["name"], "phase": "Succeeded", "best": best}]

    def _tuned(self, job, key, regressed):
        name, (target,) = job["metadata"]["name"], job["spec"]["targets"]
        source = {"namespace": "team", "job": name, "target": target["name"]}
        spec = engine(source=source, model={"name": "ranker", "digest": self.digest, "version": self.version})
        current = next((each.current for each in self.status.targets if each.name == target["name"]), None)
        found = Comparison(against=current or "", method="side-by-side", goal="latency", regressed=regressed)
        spec = spec.replace(comparison=found, uri=f"s3://engines/{name}", digest=name, runtime_version=self.runtime)
        return Entry(
            name=name, created=to_text(self.now), spec=spec, reuse_key=key, image=self.settings.pods.cuda.image
        )

    @property
    def catalog(self):
        entries = list(self.engines.values())
        return Listing(entries, [lost_state(each, "Its labels are gone.") for each in entries if each.state.is_unknown])

    def _carry_out(self, action):
        if isinstance(action, CreateTuningJob):
            job = copy.deepcopy(action.job)
            job["metadata"] |= {"uid": f"uid-{self.now}", "generation": 1, "creationTimestamp": to_text(self.now)}
            assert self.jobs.setdefault(job["metadata"]["name"], job) is job
            self.created.append(job["spec"]["targets"][0]["name"])
        elif self.servers.carry_out(action):
            pass
        elif isinstance(action, Patch):
            self.jobs[action.name]["spec"] |= action.changes["spec"]
            self.jobs[action.name].pop("status", None)
        elif isinstance(action, LabelEngine):
            state = PromotionState.of_labels({key: value for key, value in action.labels.items() if value})
            self.engines[action.name] = self.engines[action.name].replace(state=state)
        elif isinstance(action, StartJob) or action.plural == "jobs":
            self.looks._carry_out(action)
        else:
            del self.jobs[action.name]
