"""Several jobs, one after another or at once, around one catalog."""

import pytest

from enginetune.api import catalog
from enginetune.api.engine import Comparison, ShapeChange
from enginetune.api.status import Phase, StoreCheck
from enginetune.catalog.rules.regression import regression_note
from enginetune_operator.engines import relabelling
from tests.unit.operator.builders import PREPARED, tuned, tuning_job
from tests.unit.operator.world import World, request_of

AGAIN = {"rerun": 1}


@pytest.fixture
def engines():
    return {}


def started(engines, name, *, namespace="team", prepared=PREPARED, chart=None, peers=None, **spec):
    """A job whose model has just been prepared."""
    world = World(tuning_job(name, **spec), **(chart or {}))
    world.document["metadata"] |= {"namespace": namespace, "uid": f"uid-{name}"}
    world.engines, world.peers = engines, peers or {}
    world.reconcile()
    world.end(*world.start_pods(), 0, prepared)
    world.jobs[next(iter(world.jobs))]["status"]["conditions"] = [{"type": "Complete", "status": "True"}]
    world.reconcile()
    return world


def finish(world, *times, **changes):
    for pod, ms in zip(world.start_pods(), times, strict=True):
        name = f"{world.document['metadata']['name']}-{request_of(pod).target}"
        world.end(pod, 0, tuned(name, latencyMs={"p50": ms, "p99": ms}, **changes))
    world.reconcile()
    assert world.status.phase is Phase.SUCCEEDED
    assert world.reconcile().status is None
    return world


def labelled(engines, label=catalog.CURRENT):
    for action in relabelling(list(engines.values())):
        marks = engines[action.name]["metadata"]["labels"]
        marks |= action.labels
    return {name for name, engine in engines.items() if engine["metadata"]["labels"].get(label) == "true"}


def reasons(world):
    return [event.reason for event in world.events]


def test_a_faster_engine_takes_over_and_its_pod_knew_the_current_one(engines):
    finish(started(engines, "first"), 2)
    assert labelled(engines) == {"first-gpu"}
    second = started(engines, "second", **AGAIN)
    assert request_of(second.job_for("gpu")["spec"]["template"]).current.name == "first-gpu"
    assert finish(second, 1).condition("Regressed").status == "False"
    assert [(action.name, action.labels[catalog.CURRENT]) for action in relabelling(list(engines.values()))] == [
        ("first-gpu", None),
        ("second-gpu", "true"),
    ]


def test_a_slower_engine_is_published_but_held_back(engines):
    finish(started(engines, "first"), 2)
    world = finish(started(engines, "second", **AGAIN), 4)
    assert (labelled(engines), labelled(engines, catalog.REGRESSED)) == ({"first-gpu"}, {"second-gpu"})
    assert (world.condition("Ready").status, world.condition("Regressed").status) == ("True", "True")
    assert "0.50x the speed of first-gpu" in world.condition("Regressed").message
    assert [event.reason for event in world.events if event.warning] == ["Regressed"]


@pytest.mark.parametrize(
    ("overtaken", "current", "method"), [(False, "late-gpu", "side-by-side"), (True, "quick-gpu", "recorded")]
)
def test_the_pods_comparison_counts_unless_the_current_engine_has_changed(engines, overtaken, current, method):
    finish(started(engines, "first"), 2)
    late = started(engines, "late", **AGAIN)
    if overtaken:
        finish(started(engines, "quick", **AGAIN), 1)
    change = ShapeChange(shape="opt", before_ms=3, after_ms=3, speedup=1, low=0.9, high=1.1)
    found = Comparison(against="first-gpu", method="side-by-side", goal="latency", shapes=[change])
    (target,) = finish(late, 3, comparison=found, notes=[regression_note(found)]).status.targets
    assert (labelled(engines), target.comparison.method) == ({current}, method)
    assert target.notes == [regression_note(target.comparison)]


def test_a_pod_cannot_replace_the_engine_of_another_namespace(engines):
    finish(started(engines, "ours"), 2)
    # The report claims the namespace `team`, and the job is identical to that team's.
    finish(started(engines, "theirs", namespace="other"), 0.1)
    assert labelled(engines) == {"ours-gpu", "theirs-gpu"}


def test_deleting_the_current_engine_brings_back_the_one_before(engines):
    finish(started(engines, "first"), 2)
    finish(started(engines, "second", **AGAIN), 1)
    assert labelled(engines) == {"second-gpu"}
    del engines["second-gpu"]
    assert labelled(engines) == {"first-gpu"}


def test_an_identical_job_starts_no_tuning_pod(engines):
    finish(started(engines, "first"), 2)
    world = started(engines, "repeat", model={"uri": "s3://mirror/tiny.onnx"}, targets=[{"name": "gpu", "workers": 3}])
    (target,) = world.status.targets
    assert (world.status.phase, target.best.engine, target.reused_from) == (Phase.SUCCEEDED, "first-gpu", "first")
    assert (len(world.jobs), reasons(world)) == (1, ["Preparing", "Reused", "Succeeded"])


@pytest.mark.parametrize(
    "change",
    [
        AGAIN,
        {"accuracy": {"maxRelativeError": 0.1}},
        {"storage": {"uri": "s3://own"}},
        {"targets": [{"name": "gpu", "nodeSelector": {"gpu": "l4"}}]},
        {"chart": {"pods": {"cuda": {"image": "tuner-gpu:2"}}}},
        {"prepared": PREPARED.replace(model=PREPARED.model.replace(digest="sha256:new"))},
        {"prepared": PREPARED.replace(model=PREPARED.model.replace(inputs_digest="other samples"))},
    ],
)
def test_any_other_job_is_tuned(engines, change):
    finish(started(engines, "first"), 2)
    assert started(engines, "second", **change).status.phase is Phase.TUNING


@pytest.mark.parametrize("image", ["tuner", "tuner:latest", "registry:5000/tuner"])
def test_an_image_without_a_version_is_never_reused(engines, image):
    targets = [{"name": "gpu", "image": image}]
    finish(started(engines, "first", targets=targets), 2)
    assert started(engines, "second", targets=targets).status.phase is Phase.TUNING


def test_an_engine_is_not_reused_for_an_image_that_the_chart_got_while_it_was_tuned(engines):
    upgraded = {"pods": {"cuda": {"image": "tuner-gpu:2"}}}
    world = started(engines, "first")
    world.settings = World(tuning_job(), **upgraded).settings
    finish(world, 2)
    assert started(engines, "second", chart=upgraded).status.phase is Phase.TUNING


def test_repeating_a_job_that_was_held_back_says_so_again(engines):
    finish(started(engines, "first"), 2)
    finish(started(engines, "narrow", search={"seed": 1}), 4)
    assert started(engines, "repeat", search={"seed": 1}).condition("Regressed").status == "True"
    assert labelled(engines) == {"first-gpu"}


def test_applying_the_job_of_earlier_weights_again_changes_nothing(engines):
    finish(started(engines, "v1"), 2)
    retrained = PREPARED.replace(model=PREPARED.model.replace(digest="sha256:new"))
    weights = {"model": {"name": "tiny", "digest": "sha256:new"}, "constantOutputs": []}
    finish(started(engines, "v2", prepared=retrained), 2, **weights)
    assert labelled(engines) == {"v2-gpu"}
    assert started(engines, "v1-again").status.phase is Phase.SUCCEEDED
    assert labelled(engines) == {"v2-gpu"}


def test_a_rerun_is_tuned_once_however_often_it_is_applied(engines):
    finish(started(engines, "first"), 2)
    finish(started(engines, "again", **AGAIN), 2)
    assert started(engines, "again", **AGAIN).status.targets[0].best.engine == "again-gpu"
    assert started(engines, "again", rerun=2).status.phase is Phase.TUNING


def test_a_manual_job_is_checked_and_waits_until_it_stops_asking_to(engines):
    finish(started(engines, "first"), 2)
    world = finish(started(engines, "second", search={"seed": 1}, promotion="manual"), 1)
    assert (world.status.targets[0].held, world.condition("Regressed").reason) == ("manual", "GatePassed")
    assert (labelled(engines), reasons(world).count("HeldBack")) == ({"first-gpu"}, 1)
    assert "promotion" not in request_of(world.job_for("gpu")["spec"]["template"]).to_variable()
    assert started(engines, "second", search={"seed": 1}).status.targets[0].held is None
    assert labelled(engines) == {"second-gpu"}


def test_an_engine_that_was_not_compared_is_not_called_a_pass(engines):
    finish(started(engines, "first"), 2)
    world = finish(started(engines, "second", **AGAIN), 1, device={"kind": "cuda", "name": "NVIDIA L4"})
    assert (world.condition("Regressed").status, world.condition("Regressed").reason) == ("Unknown", "NotCompared")
    assert (labelled(engines), world.condition("Ready").message) == ({"first-gpu"}, "Published second-gpu (held back).")


@pytest.mark.parametrize(("whole", "phase"), [(["cdcdcdcd"], Phase.SUCCEEDED), ([], Phase.TUNING)])
def test_an_engine_is_reused_only_with_its_files(engines, whole, phase):
    finish(started(engines, "first"), 2)
    looked = PREPARED.replace(model=PREPARED.model.replace(stored=StoreCheck(time="2100-01-01T00:00:00Z", whole=whole)))
    assert started(engines, "repeat", prepared=looked).status.phase is phase


@pytest.mark.parametrize("succeeds", [True, False])
def test_of_two_identical_jobs_at_once_the_second_waits_for_the_first(engines, succeeds):
    first = started(engines, "first")
    second = started(engines, "second", peers=first.jobs)
    assert (second.status.targets[0].reason, len(second.jobs)) == ("AwaitingIdenticalJob", 1)
    assert second.reconcile().recheck < 10
    if succeeds:
        finish(first, 2)
    else:
        first.job_for("gpu")["status"]["conditions"] = [{"type": "Failed", "status": "True"}]
    second.reconcile()
    assert (second.status.phase, len(second.jobs)) == ((Phase.SUCCEEDED, 1) if succeeds else (Phase.TUNING, 2))


def test_targets_that_differ_only_in_their_image_are_compared(engines):
    targets = [{"name": "now", "image": "t:1"}, {"name": "next", "image": "t:2"}]
    targets.append({"name": "other", "image": "t:2", "nodeSelector": {"gpu": "l4"}})
    world = finish(started(engines, "both", targets=targets), 2, 4, 8)
    first, (second,), third = (target.notes for target in world.status.targets)
    assert (first, third) == ([], [])
    assert "0.50x the speed of target now (onnxruntime 1.32.0)" in second
    assert len(labelled(engines)) == 3


@pytest.mark.parametrize("revision", [None, "two"])
def test_an_engine_that_has_lost_its_labels_stops_its_model_until_they_are_back(engines, revision):
    finish(started(engines, "first"), 2)
    finish(started(engines, "second", **AGAIN), 1)
    running = started(engines, "running", **AGAIN)
    assert labelled(engines) == {"second-gpu"}
    marks = engines["second-gpu"]["metadata"]["labels"]
    before = marks.pop(catalog.REVISION)
    marks |= {catalog.REVISION: revision} if revision else {}

    running.end(*running.start_pods(), 0, tuned("running-gpu", latencyMs={"p50": 1, "p99": 1}))
    running.reconcile()
    waiting = started(engines, "waiting", **AGAIN)
    for world in (running, waiting):
        assert (world.condition("Stalled").status, world.condition("Stalled").reason) == ("True", "DamagedState")
        assert "The Engine second-gpu" in world.condition("Stalled").message
    assert (labelled(engines), len(engines), len(waiting.jobs)) == ({"second-gpu"}, 2, 1)

    marks[catalog.REVISION] = before
    running.reconcile()
    assert labelled(engines) == {"running-gpu"}


def test_another_model_that_would_get_the_same_name_fails_before_it_takes_a_gpu(engines):
    finish(started(engines, "ner", model={"uri": "s3://models/ner--tiny.onnx"}), 2)
    other = PREPARED.replace(model=PREPARED.model.replace(digest="sha256:other"))
    world = started(engines, "pos", prepared=other, model={"uri": "s3://models/pos--tiny.onnx"})
    assert (world.status.phase, len(world.jobs)) == (Phase.FAILED, 1)
    assert "Set spec.model.name" in world.condition("Ready").message
    named = started(engines, "pos", prepared=other, model={"uri": "s3://models/pos--tiny.onnx", "name": "tiny"})
    assert named.status.phase is Phase.TUNING


@pytest.mark.parametrize(
    ("defaults", "phase"),
    [
        ({"resources": {"requests": {"cpu": 4, "memory": "64Gi"}}, "priorityClassName": "low"}, Phase.SUCCEEDED),
        ({"nodeSelector": {"nvidia.com/gpu.product": "L4"}}, Phase.TUNING),
        ({"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}, Phase.TUNING),
    ],
)
def test_only_a_change_of_the_charts_hardware_ends_reuse(engines, defaults, phase):
    finish(started(engines, "first", chart={"pods": {"cuda": {"image": "gpu:1"}}}), 1)
    assert [each["metadata"]["annotations"] for each in engines.values()] == [{catalog.IMAGE: "gpu:1"}]
    assert started(engines, "restored", chart={"pods": {"cuda": {"image": "gpu:1"} | defaults}}).status.phase is phase
