"""One job lives through every fault in turn. The tests of this module are its chapters, and run in order."""

import json
import time

import pytest

from tests.e2e.jobs import ONE_GPU_SLOT, assert_each_trial_once, condition, cpu, submit
from tests.e2e.kube import kubectl, try_kubectl, until
from tests.e2e.release import OPERATOR, STORE, SYSTEM, scale

TRIALS = 40
OUTAGE_SECONDS = 30
# No signal from inside a container kills its first process. The kernel does, when that has used up its CPU time.
KILL_FIRST_PROCESS = "import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))"


def kill_operator():
    kubectl("-n", SYSTEM, "delete", "pod", "-l", OPERATOR, "--force", "--grace-period=0")


class Witness:
    """Follows the trial count on the pods themselves, which is quicker than the status and works without operator."""

    def __init__(self, job):
        self.job, self.seen, self.trials = job, set(), 0

    def next_worker(self):
        """Waits for a new pod to finish one more trial, and checks that it had lost none."""
        (name,) = until(
            lambda: {pod["metadata"]["name"] for pod in self.job.workers("Running")} - self.seen, "a worker"
        )
        self.seen.add(name)
        (first,) = until(lambda: self._counts(name), "progress", 0.1)
        assert first >= self.trials
        (self.trials,) = until(lambda: [count for count in self._counts(name) if count > first], "a trial", 0.1)
        return name

    def _counts(self, pod):
        answer = try_kubectl("get", "--raw", f"/api/v1/namespaces/{self.job.namespace}/pods/{pod}:9090/proxy/progress")
        target = json.loads(answer.stdout).get("target") if answer.returncode == 0 else None
        return [sum(target["trials"].values())] if target else []


@pytest.fixture(scope="module")
def job(namespace):
    scale("operator", OPERATOR, 0)
    # With this many batch sizes, the search does not end before its budget of trials does.
    search = {"batchSizes": list(range(1, 33)), "concurrency": [1], "precisions": ["fp32"]}
    spec = {"objective": {"goal": "throughput"}, "search": search, "budget": {"trials": TRIALS, "time": "10m"}}
    yield submit(namespace, "survivor", targets=[cpu(resources=ONE_GPU_SLOT)], **spec)
    scale("store", STORE, 1)
    scale("operator", OPERATOR, 1)


@pytest.fixture(scope="module")
def witness(job):
    return Witness(job)


def test_a_job_from_while_the_operator_was_down_starts(job):
    assert job.read()["status"] == {"observedGeneration": 0}
    kubectl("-n", SYSTEM, "scale", "deployment/enginetune-operator", "--replicas=1")
    status = job.wait_for_phase("Preparing")
    assert condition(status, "Reconciling")["status"] == "True"
    kill_operator()


def test_a_killed_worker_is_replaced(job, witness):
    pod = witness.next_worker()
    try_kubectl("-n", job.namespace, "exec", pod, "--", "python3", "-c", KILL_FIRST_PROCESS)
    (failed,) = until(lambda: job.workers("Failed"), "the worker to die")
    assert failed["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 137
    kill_operator()


def test_an_evicted_worker_spends_no_retry(job, witness):
    pod = witness.next_worker()
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{job.namespace}/pods/{pod}/eviction"
    kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
    until(lambda: pod not in [worker["metadata"]["name"] for worker in job.workers()], "the worker to go")
    (batch_job,) = job.owned("jobs", ",enginetune.dev/stage=tune")
    assert batch_job["status"]["failed"] == 1, "only the kill counts"
    assert not batch_job["status"].get("uncountedTerminatedPods")


def test_suspending_frees_the_gpu(job, witness):
    witness.next_worker()
    job.patch(suspend=True)
    status = job.wait_for_phase("Suspended")
    until(lambda: not job.workers(), "the worker to go")
    assert status["summary"]["trials"] > 0
    assert status["targets"][0]["bestSoFar"]["throughput"] > 0
    kill_operator()
    job.patch(suspend=False)


def test_an_outage_of_the_store_is_shown_and_waited_out(job, witness):
    pod = witness.next_worker()
    down = time.monotonic()
    scale("store", STORE, 0)
    status = job.wait_for_reason("StoreUnreachable")
    assert condition(status, "Stalled")["status"] == "False"
    # It stays down until the worker is done, so that it finds a result that it has not seen coming.
    scale("operator", OPERATOR, 0)
    time.sleep(max(0, down + OUTAGE_SECONDS - time.monotonic()))
    scale("store", STORE, 1)
    (done,) = until(lambda: job.workers("Succeeded", "Failed"), "the worker to end")
    assert (done["metadata"]["name"], done["status"]["phase"]) == (pod, "Succeeded"), job.logs()


def test_a_result_that_vanished_unread_is_found_again_and_nothing_was_lost(job, witness):
    until(lambda: job.owned("jobs", ",enginetune.dev/stage=tune")[0]["status"].get("completionTime"), "the Job to end")
    kubectl("-n", job.namespace, "delete", "pods", "--all")
    scale("operator", OPERATOR, 1)
    (target,) = job.wait_for_phase("Succeeded")["targets"]
    assert [engine["metadata"]["name"] for engine in job.engines()] == [target["best"]["engine"]]
    assert len(assert_each_trial_once(target)) >= witness.trials
    assert target["trials"]["failed"] == 0, "no configuration is blamed for a fault"
