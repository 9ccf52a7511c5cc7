"""TuningJobs on the test cluster."""

import json
from dataclasses import dataclass

from tests.e2e.kube import apply, get, kubectl, manifest, try_kubectl, until
from tests.e2e.release import bundled_store, restricted_namespace, store_keys

TINY_MODEL = "s3://enginetune/sources/tiny/model.onnx"
ONE_GPU_SLOT = {"requests": {"cpu": "20m"}, "limits": {"nvidia.com/gpu": 1}}


def team(name):
    """A namespace whose Secret `sources` can read the models that the tests put in the bundled store."""
    restricted_namespace(name)
    apply(manifest("Secret", "sources", name, stringData=store_keys()))
    return name


def editor_of(namespace):
    """The flag with which kubectl acts as a user who has only the role `edit` there."""
    kubectl("-n", namespace, "create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
    until(lambda: not try_kubectl("--as=editor", "-n", namespace, "get", "tunedmodels").returncode, "the role", 0.1)
    return "--as=editor"


def source(uri):
    return {"uri": uri, "secretRef": {"name": "sources"}}


def cpu(name="cpu", **fields):
    return {"name": name, "device": "cpu", **fields}


def tuning_job(namespace, name, *, labels=None, **spec):
    # With a rerun, jobs that are otherwise the same do not wait for each other.
    usual = {"model": source(TINY_MODEL), "rerun": 1, "budget": {"trials": 2, "time": "30s"}, "targets": [cpu()]}
    job = manifest("TuningJob", name, namespace, labels=labels, spec=usual | spec)
    return job | {"apiVersion": "enginetune.dev/v1alpha1"}


def submit(namespace, name, **spec):
    apply(tuning_job(namespace, name, **spec))
    return Job(namespace, name)


def condition(status, kind):
    return next((found for found in status.get("conditions", []) if found["type"] == kind), {})


@dataclass(frozen=True)
class Job:
    namespace: str
    name: str

    def read(self):
        return get("-n", self.namespace, "tuningjob", self.name)

    def patch(self, **spec):
        kubectl("-n", self.namespace, "patch", "tuningjob", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def delete(self):
        kubectl("-n", self.namespace, "delete", "tuningjob", self.name)

    def wait(self, holds, what):
        """The first status of the current generation for which `holds` is true."""

        def look():
            job = self.read()
            status = job["status"]
            if status["observedGeneration"] != job["metadata"]["generation"]:
                return None
            if holds(status):
                return status
            assert "completionTime" not in status, f"{self.name} ended before {what}: {status}\n{self.logs()}"
            return None

        return until(look, f"{self.name}: {what}")

    def wait_for_phase(self, phase):
        return self.wait(lambda status: status["phase"] == phase, phase)

    def wait_for_reason(self, reason):
        return self.wait(lambda status: condition(status, "Ready")["reason"] == reason, reason)

    def owned(self, kind, selector=""):
        return get("-n", self.namespace, kind, "-l", f"enginetune.dev/job={self.name}{selector}")

    def workers(self, *phases):
        pods = self.owned("pods", ",enginetune.dev/stage=tune")
        return [pod for pod in pods if not phases or pod["status"]["phase"] in phases]

    def engines(self):
        return get("engines", "-l", f"enginetune.dev/namespace={self.namespace},enginetune.dev/job={self.name}")

    def events(self):
        selector = f"involvedObject.kind=TuningJob,involvedObject.name={self.name}"
        return get("-n", self.namespace, "events", "--field-selector", selector)

    def logs(self):
        selector = f"enginetune.dev/job={self.name}"
        return try_kubectl(
            "-n", self.namespace, "logs", "-l", selector, "--tail=60", "--prefix", "--ignore-errors"
        ).stdout


def stored_trials(best):
    with bundled_store() as store:
        lines = store.get(f"{best['uri'].removeprefix(store.uri + '/')}/trials.jsonl").splitlines()
    return [json.loads(line) for line in lines]


def assert_each_trial_once(target):
    trials = stored_trials(target["best"])
    assert len(trials) == sum(target["trials"].values())
    assert len({trial["number"] for trial in trials}) == len(trials)
    assert len({json.dumps(trial["candidate"], sort_keys=True) for trial in trials}) == len(trials)
    return trials


def jobs_made(namespace):
    """The target of every TuningJob that has ever had a stage started, by its Events, since old jobs are deleted."""
    events = get("-n", namespace, "events", "--field-selector=involvedObject.kind=TuningJob")
    names = {event["involvedObject"]["uid"]: event["involvedObject"]["name"] for event in events}
    return sorted(name.rpartition("-")[0] for name in names.values())
