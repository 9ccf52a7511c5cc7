import pytest

from enginetune.api import labels
from enginetune.api.messages import spec_field
from enginetune.api.protocol import Problem, Progress, Report
from enginetune.api.status import Phase, TargetStatus, TrialCounts
from enginetune_operator.tuningjob.observed import Delete, Refusal
from tests.unit.operator.builders import failure, tuned, tuning_job
from tests.unit.operator.world import World

TWO = [{"name": "a"}, {"name": "b"}]


def truths(world):
    return {condition.type for condition in world.status.conditions if condition.status == "True"}


def test_a_job_goes_from_preparing_to_ready():
    world = World(tuning_job())
    world.reconcile()
    assert (world.status.phase, truths(world), len(world.jobs)) == (Phase.PREPARING, {"Reconciling"}, 1)
    world.settle()
    assert (world.status.phase, truths(world)) == (Phase.SUCCEEDED, {"Ready"})
    assert [event.reason for event in world.events] == ["Preparing", "Tuning", "Published", "Succeeded"]
    assert world.status.summary.to_wire() == {
        "trials": 5,
        "backend": "onnxruntime",
        "precision": "fp16",
        "latency": "2ms",
        "speedup": "3.10x",
    }


def test_a_bad_model_takes_no_gpu():
    world = World(tuning_job())
    world.reconcile()
    world.end(*world.start_pods(), 2, failure("InvalidModel"))
    world.reconcile()
    assert (truths(world), world.condition("Stalled").reason, len(world.jobs)) == ({"Stalled"}, "InvalidModel", 1)


@pytest.mark.parametrize(("marks", "root"), [({}, "spec"), ({labels.TUNED_MODEL_UID: "uid"}, "spec.template")])
def test_a_pods_failure_names_the_field_where_its_user_can_change_it(marks, root):
    job = tuning_job()
    job["metadata"]["labels"] = marks
    world = World(job)
    world.reconcile()
    problem = Problem.of("InvalidSpec", "spec.onnx has an open axis. Set " + spec_field("inputs.dims", "n") + ".")
    world.end(*world.start_pods(), 2, Report(problem=problem))
    world.reconcile()
    assert world.condition("Ready").message == f"spec.onnx has an open axis. Set {root}.inputs.dims.n."


def test_a_failure_stands_until_retry_is_raised():
    world = World(tuning_job())
    world.end(*world.run_until_tuning(), 3, failure("LimitsNotMet"))
    world.reconcile()
    world.jobs.clear()
    world.settle()
    assert (world.condition("Ready").reason, world.jobs) == ("LimitsNotMet", {})
    world.edit(retry=1)
    world.settle()
    assert (world.status.phase, world.status.targets[0].reason) == (Phase.SUCCEEDED, None)


def test_a_failed_target_does_not_stop_the_other():
    world = World(tuning_job(targets=TWO))
    first, second = world.run_until_tuning()
    world.end(first, 3, failure("LimitsNotMet"))
    world.reconcile()
    assert (world.status.phase, truths(world)) == (Phase.TUNING, {"Reconciling"})
    world.succeed(second)
    world.reconcile()
    assert (world.status.phase, list(world.engines)) == (Phase.FAILED, ["tiny-b-0"])


def test_changing_one_target_leaves_the_other_running():
    world = World(tuning_job(targets=TWO))
    world.run_until_tuning()
    kept = world.job_for("a")
    world.edit(targets=[TWO[0], {"name": "b", "nodeSelector": {"pool": "new"}}])
    decision = world.reconcile()
    assert len([action for action in decision.actions if isinstance(action, Delete)]) == 2
    assert world.job_for("a") is kept


def test_resuming_waits_until_the_earlier_pods_have_stopped():
    world = World(tuning_job())
    world.run_until_tuning()
    world.edit(suspend=True)
    world.reconcile()
    assert (world.status.phase, truths(world), len(world.jobs)) == (Phase.SUSPENDED, set(), 1)
    world.edit(suspend=False)
    assert world.reconcile().actions == ()
    world.collect_garbage()
    assert len(world.reconcile().actions) == 1


def test_a_spec_that_turns_invalid_stops_the_pods():
    world = World(tuning_job())
    world.run_until_tuning()
    world.edit(model={"uri": "pvc://../etc/model.onnx"})
    world.reconcile()
    assert (world.jobs, world.condition("Stalled").reason) == ({}, "InvalidSpec")


def test_a_tighter_policy_does_not_undo_a_finished_job():
    world = World(tuning_job(targets=[{"name": "a", "image": "mine:1"}]))
    world.settle()
    world.jobs.clear()
    world.settings = world.settings.replace(policy=world.settings.policy.replace(images=[]))
    assert world.reconcile().status is None


def test_trial_counts_never_go_back():
    world = World(tuning_job())
    (pod,) = world.run_until_tuning()
    for completed in (4, 0):
        progress = Progress(target=TargetStatus(name="gpu", trials=TrialCounts(completed=completed)))
        world.reconcile(progress={pod["metadata"]["name"]: progress})
        assert world.status.summary.trials == 4


def test_gpu_seconds_outlive_the_pods():
    world = World(tuning_job(targets=[{"name": "a", "resources": {"limits": {"nvidia.com/gpu": 2}}}]))
    (pod,) = world.run_until_tuning()
    world.now += 40
    world.reconcile()
    world.now += 5
    assert world.reconcile().status is None, "the meter alone causes a write only now and then"
    world.evict(pod)
    world.now += 100
    world.reconcile()
    assert world.condition("Ready").reason == "Interrupted"
    world.pods.clear()
    (pod,) = world.start_pods()
    world.now += 10
    world.succeed(pod)
    world.settle()
    assert world.status.gpu_seconds == 2 * (40 + 5 + 10)


def test_a_finished_job_expires():
    world = World(tuning_job(ttlSecondsAfterFinished=60))
    world.settle()
    world.now += 59
    assert world.reconcile().recheck == 1
    world.now += 1
    assert world.reconcile().actions == (Delete("tuningjobs", "tiny", "job-uid"),)


@pytest.mark.parametrize(("status", "deleted"), [(0, "jobs"), (2, "jobs"), (1, "pods")])
def test_an_injected_sidecar_does_not_hold_the_gpu(status, deleted):
    world = World(tuning_job())
    (pod,) = world.run_until_tuning()
    world.end(pod, status, failure("Any") if status else tuned())
    pod["status"]["phase"] = "Running"
    pod["status"]["containerStatuses"].append({"name": "proxy", "state": {"running": {}}})
    actions = world.reconcile().actions + world.reconcile().actions
    assert [action.plural for action in actions if isinstance(action, Delete)] == [deleted]
    assert len(world.engines) == (status == 0)


def test_a_pod_cannot_publish_for_another_namespace():
    world = World(tuning_job())
    world.end(*world.run_until_tuning(), 0, tuned(source={"namespace": "victim", "job": "x", "target": "y"}))
    world.reconcile()
    (engine,) = world.engines.values()
    assert engine["spec"]["source"] == {"namespace": "team", "job": "tiny", "target": "gpu"}
    assert engine["metadata"]["labels"][labels.NAMESPACE] == "team"
    assert engine["metadata"]["labels"][labels.DEVICE] == "NVIDIA-H100-80GB-HBM3"


def test_an_engine_of_the_same_name_is_not_taken_for_ours():
    world = World(tuning_job())
    world.end(*world.run_until_tuning(), 0, tuned("taken"))
    world.reconcile(refusals={"taken": Refusal(409, "already exists")})
    assert (world.condition("Stalled").reason, world.status.targets[0].best) == ("EngineNameTaken", None)


def test_an_image_that_is_no_tuner():
    world = World(tuning_job())
    world.end(*world.run_until_tuning(), 0)
    world.reconcile()
    assert world.condition("Stalled").reason == "NoResult"


def test_a_job_that_ran_out_of_retries_names_the_last_cause():
    world = World(tuning_job(targets=[{"name": "a", "resources": {"limits": {"memory": "1Gi"}}}]))
    world.end(*world.run_until_tuning(), 137, reason="OOMKilled")
    world.job_for("a")["status"]["conditions"] = [{"type": "Failed", "status": "True"}]
    world.reconcile()
    assert world.condition("Stalled").reason == "OOMKilled"
    assert "Raise spec.targets[a].resources.limits.memory" in world.condition("Stalled").message


def test_an_eviction_is_not_blamed_on_an_earlier_failure():
    world = World(tuning_job())
    world.end(*world.run_until_tuning(), 137, reason="OOMKilled")
    world.reconcile()
    assert world.condition("Ready").reason == "OOMKilled"
    (second,) = world.start_pods()
    world.evict(second)
    world.reconcile()
    del world.pods[second["metadata"]["name"]]
    world.reconcile()
    assert world.condition("Ready").reason == "Interrupted"
    world.start_pods()
    world.reconcile()
    assert world.condition("Ready").reason == "Tuning"


def test_a_job_that_kueue_holds_back_is_left_alone():
    world = World(tuning_job())
    world.reconcile()
    world.job_for(None)["spec"]["suspend"] = True
    assert world.reconcile().actions == ()
    assert (world.condition("Ready").reason, truths(world)) == ("Queued", {"Reconciling"})


def test_a_refusal_from_before_the_last_pod_is_forgotten():
    world = World(tuning_job())
    (pod,) = world.run_until_tuning()
    world.evict(pod)
    old = Refusal(403, 'pods "x" is forbidden: exceeded quota: small', at=world.now - 1)
    world.reconcile(pod_refusals={world.job_for("gpu")["metadata"]["uid"]: old})
    assert world.condition("Ready").reason == "Interrupted"


def test_a_signed_url_in_a_pods_message_is_not_shown():
    world = World(tuning_job())
    leak = Problem(reason="SourceNotFound", message="No https://me:hunter2@host/m.onnx?X-Amz-Signature=abc123 there.")
    world.end(*world.run_until_tuning(), 2, Report(problem=leak))
    world.reconcile()
    shown = world.status.to_json() + repr(world.events)
    assert "https://host/m.onnx" in shown
    assert "hunter2" not in shown
    assert "abc123" not in shown


def test_the_status_stays_under_32_kib():
    world = World(tuning_job(targets=[{"name": f"t{index}"} for index in range(8)]))
    for index, pod in enumerate(world.run_until_tuning()):
        world.end(pod, 0, tuned(f"e{index}", notes=["é" * 900] * 50, keptNodes=["n" * 500] * 50))
    world.reconcile()
    assert world.status.phase is Phase.SUCCEEDED
    assert len(world.status.to_json().encode()) < 32 * 1024


def test_a_complete_job_whose_pod_is_seen_late_is_not_run_again():
    world = World(tuning_job())
    world.run_until_tuning()
    world.job_for("gpu")["status"]["conditions"] = [{"type": "Complete", "status": "True"}]
    assert world.reconcile().actions == ()
    world.pods.clear()
    assert [action.plural for action in world.reconcile().actions] == ["jobs"]


def test_a_pod_that_keeps_filling_its_node_fails_the_job():
    world = World(tuning_job(), retries=1)
    world.run_until_tuning()
    for _ in range(2):
        (pod,) = world.start_pods()
        world.evict(pod)
        pod["status"] |= {"reason": "Evicted", "message": "Container tuner was using 9Gi, request is 2Gi."}
        world.reconcile()
    assert (world.status.phase, world.condition("Stalled").reason) == ("Failed", "Evicted")
