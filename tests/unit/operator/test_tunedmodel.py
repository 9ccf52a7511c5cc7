"""Which jobs a TunedModel makes, and what it shows."""

import random

import pytest

from enginetune.api.catalog import COST, UNKNOWN, Entry
from enginetune_operator.engines import repricing
from tests.unit.operator.builders import engine, settings
from tests.unit.operator.fleet import Fleet

NEW_GPU_IMAGE = settings(pods={"cuda": {"image": "tuner-gpu:2"}})
DAY = 24 * 3600


def publish_weights(fleet, version):
    fleet.digest, fleet.version = "sha256:" + version[1] * 64, version
    fleet.now += DAY


@pytest.mark.parametrize("seed", range(12))
def test_each_change_makes_its_own_jobs_once_wherever_the_operator_dies(seed):
    fleet, dice = Fleet("L4", "L4", checkInterval="24h"), random.Random(seed)

    def settle():
        return fleet.settle(lambda: seed and "status" in fleet.document and fleet.reconcile(writes=dice.randint(0, 2)))

    assert (settle(), fleet.ready) == (["l4"], "Tuned")
    fleet.products.append("H100")
    assert settle() == ["h100"]
    fleet.settings = settings(pods={"cpu": {"image": "tuner-cpu:2"}})
    assert settle() == []
    fleet.settings = NEW_GPU_IMAGE
    assert settle() == ["h100", "l4"]
    fleet.now += DAY
    assert settle() == []
    publish_weights(fleet, "v2")
    assert (settle(), fleet.versions) == (["h100", "l4"], {"h100": "v2", "l4": "v2"})
    fleet.document["spec"]["template"]["budget"] = {"trials": 7}
    assert settle() == ["h100", "l4"]
    assert (len(fleet.jobs), fleet.looks.jobs, fleet.ready) == (2, {}, "Tuned")


def test_a_type_that_is_away_keeps_its_engine_and_catches_up_when_it_returns():
    fleet = Fleet("L4", "H100", checkInterval="24h")
    fleet.settle()
    fleet.products.remove("H100")
    assert fleet.settle() == []
    publish_weights(fleet, "v2")
    assert (fleet.settle(), fleet.versions, fleet.ready) == (["l4"], {"h100": "v1", "l4": "v2"}, "Tuned")
    fleet.products.append("H100")
    assert fleet.settle() == ["h100"]


def test_an_upgrade_waits_for_its_turn_but_a_new_type_does_not():
    fleet = Fleet("L4")
    fleet.settle()
    fleet.settings, fleet.other_upgrades, fleet.products = NEW_GPU_IMAGE, 3, ["L4", "H100"]
    assert (fleet.settle(), fleet.ready) == (["h100"], "AwaitingUpgrade")
    fleet.other_upgrades = 2
    assert fleet.settle() == ["l4"]


def test_a_failed_job_is_retried_after_ever_longer_pauses():
    fleet, pauses = Fleet("L4"), []
    fleet.reconcile()
    (job,) = fleet.jobs.values()
    for _ in range(3):
        fleet.end(job, failure="OutOfMemory")
        failed = fleet.now
        while "status" in job:
            fleet.now += 9
            fleet.reconcile()
        pauses.append(fleet.now - failed)
    assert (pauses, fleet.ready, fleet.created) == ([120, 240, 480], "OutOfMemory", ["l4"])


def test_a_regressed_engine_is_reported_and_the_current_one_stays():
    fleet = Fleet("L4")
    fleet.settle()
    fleet.settings = NEW_GPU_IMAGE
    publish_weights(fleet, "v2")
    fleet.reconcile()
    fleet.end(list(fleet.jobs.values())[-1], regressed=True)
    assert (fleet.settle(), fleet.versions, fleet.status.targets[0].reason) == ([], {"l4": "v1"}, "HeldBack")
    assert [fleet.holds(kind) for kind in ("Ready", "Stalled", "Available")] == [False, True, True]
    assert [event.reason for event in fleet.events if event.warning] == ["HeldBack"]


def tune_next(fleet, *, regressed):
    made = len(fleet.created)
    fleet.reconcile()
    assert len(fleet.created) == made + 1
    fleet.end(list(fleet.jobs.values())[-1], regressed=regressed)
    fleet.settle()


def release(fleet, version, *, regressed=False, **spec):
    publish_weights(fleet, version)
    fleet.document["spec"] |= spec
    fleet.document["spec"]["template"]["model"]["version"] = version
    tune_next(fleet, regressed=regressed)


@pytest.mark.parametrize("pin", [{}, {"pinnedVersion": "v3"}, {"pinnedVersion": "sha256:3333"}])
def test_only_accept_regression_overrules_a_failed_check(pin):
    fleet = Fleet("L4")
    fleet.settle()
    release(fleet, "v3", regressed=True, acceptRegression="v2", **pin)
    assert (fleet.versions, fleet.ready, fleet.holds("Ready")) == ({"l4": "v1"}, "HeldBack", False)
    assert "spec.acceptRegression to v3." in fleet.status.conditions[0].message
    fleet.document["spec"]["acceptRegression"] = "v3"
    assert (fleet.settle(), fleet.versions, fleet.holds("Ready")) == ([], {"l4": "v3"}, True)


@pytest.mark.parametrize("pin", [{}, {"pinnedVersion": "v3"}])
def test_an_accepted_version_lets_no_later_regression_through(pin):
    fleet = Fleet("L4")
    fleet.settle()
    release(fleet, "v3", regressed=True, acceptRegression="v3", **pin)
    accepted, fleet.settings = fleet.status.targets[0].current, NEW_GPU_IMAGE
    tune_next(fleet, regressed=True)
    (target,) = fleet.status.targets
    assert (target.current, target.reason, fleet.holds("Ready")) == (accepted, "HeldBack", True)
    assert f"spec.acceptRegression to {target.job}." in target.message
    fleet.document["spec"]["acceptRegression"] = target.job
    fleet.settle()
    assert fleet.status.targets[0].current == target.job


def test_a_changed_template_that_is_held_back_stays_unready_through_an_upgrade():
    fleet = Fleet("L4")
    fleet.settle()
    fleet.document["spec"]["template"]["budget"] = {"trials": 7}
    tune_next(fleet, regressed=True)
    assert not fleet.holds("Ready")
    fleet.settings = NEW_GPU_IMAGE
    tune_next(fleet, regressed=True)
    assert (fleet.ready, fleet.holds("Ready")) == ("HeldBack", False)


def test_a_pin_by_hand_on_other_weights_is_not_ready():
    fleet, _ = released_twice()
    name, first = next(iter(fleet.engines.items()))
    fleet.engines[name] = first.replace(state=first.state.replace(pinned=True))
    assert (fleet.settle(), fleet.versions, fleet.ready) == ([], {"l4": "v1"}, "NotCurrent")


def test_a_job_keeps_off_shared_gpus_within_the_charts_own_affinity():
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [name]}]} for name in "ab"]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    fleet = Fleet("L4")
    fleet.settings = settings(pods={"cuda": {"image": "gpu:1", "podTemplate": {"spec": {"affinity": affinity}}}})
    fleet.reconcile()
    (job,) = fleet.jobs.values()
    (required,) = job["spec"]["targets"][0]["podTemplate"]["spec"]["affinity"]["nodeAffinity"].values()
    keys = [{each["key"] for each in term["matchExpressions"]} for term in required["nodeSelectorTerms"]]
    assert len(keys) == 2
    assert all({"pool", "nvidia.com/gpu.sharing-strategy", "nvidia.com/gpu.slices.gi"} <= each for each in keys)


def test_the_pinned_version_serves_until_the_pin_goes():
    fleet = Fleet("L4", checkInterval="24h")
    fleet.settle()
    publish_weights(fleet, "v2")
    fleet.settle()
    fleet.document["spec"]["pinnedVersion"] = "v1"
    assert (fleet.settle(), fleet.versions) == ([], {"l4": "v1"})
    publish_weights(fleet, "v3")
    assert (fleet.settle(), fleet.versions, fleet.ready) == (["l4"], {"l4": "v1"}, "Tuned")
    fleet.document["spec"]["pinnedVersion"] = "v9"
    assert (fleet.settle(), fleet.versions, fleet.ready) == ([], {"l4": "v1"}, "VersionNotFound")
    del fleet.document["spec"]["pinnedVersion"]
    assert (fleet.settle(), fleet.versions) == ([], {"l4": "v3"})


def released_twice():
    fleet = Fleet("L4", checkInterval="24h")
    fleet.settle()
    publish_weights(fleet, "v2")
    fleet.settle()
    return fleet, fleet.document["spec"]


def test_weights_that_come_back_ask_for_a_pin():
    fleet, spec = released_twice()
    publish_weights(fleet, "v1")
    fleet.digest = next(iter(fleet.engines.values())).spec.model.digest
    assert (fleet.settle(), fleet.versions, fleet.ready) == (["l4"], {"l4": "v2"}, "NotCurrent")
    spec["pinnedVersion"] = "v1"
    fleet.settle()
    del spec["pinnedVersion"]
    assert (fleet.settle(), fleet.versions, fleet.ready) == ([], {"l4": "v1"}, "Tuned")


def test_a_pin_is_lifted_after_an_upgrade_and_without_a_status():
    fleet, spec = released_twice()
    spec["pinnedVersion"], fleet.settings = "v1", NEW_GPU_IMAGE
    fleet.settle()
    del spec["pinnedVersion"], fleet.document["status"]
    assert (fleet.settle(), fleet.versions) == ([], {"l4": "v2"})


def test_no_other_version_serves_where_the_pinned_one_is_missing():
    fleet, spec = released_twice()
    spec["pinnedVersion"], fleet.products = "v9", ["L4", "H100"]
    fleet.settle()
    publish_weights(fleet, "v3")
    fleet.settle()
    assert (fleet.versions, fleet.ready) == ({"h100": None, "l4": "v2"}, "VersionNotFound")
    del spec["pinnedVersion"]
    assert (fleet.settle(), fleet.versions) == ([], {"h100": "v3", "l4": "v3"})


def test_two_pins_on_one_model_do_not_fight():
    fleet, spec = released_twice()
    spec["template"]["model"]["name"], spec["pinnedVersion"] = "ranker", "v1"
    fleet.settle()
    fleet.document["metadata"]["name"], spec["pinnedVersion"] = "canary", "v2"
    assert (fleet.settle(), fleet.versions, fleet.ready) == ([], {"l4": "v1"}, "PinnedByAnother")


def test_a_restart_before_the_nodes_are_listed_keeps_a_job_that_no_status_names():
    fleet = Fleet("L4")
    fleet.reconcile(writes=1)
    fleet.products = []
    fleet.reconcile()
    fleet.products = ["L4"]
    assert (fleet.settle(), fleet.created) == ([], ["l4"])


@pytest.mark.parametrize(
    ("spec", "reason", "message"),
    [
        ({"nodeSelector": {"pool": "none"}}, "NoGpuNode", "spec.nodeSelector"),
        ({"template": {"model": {"uri": "m.onnx"}, "budget": {"time": "soon"}}}, "InvalidSpec", "template.budget.time"),
    ],
)
def test_what_keeps_it_from_starting_is_named(spec, reason, message):
    fleet = Fleet("L4", **spec)
    assert (fleet.settle(), fleet.ready) == ([], reason)
    assert message in fleet.status.conditions[0].message


@pytest.mark.parametrize(("prices", "cost"), [({"*": 1, "*h100*": 9}, "5"), ({"NVIDIA L4": 1}, None)])
def test_a_million_samples_cost_what_the_gpu_does_for_that_long(prices, cost):
    manifest = Entry(name="e", created="", spec=engine(throughput=500.0)).to_object(None)
    manifest["metadata"] |= {"creationTimestamp": "now", "labels": {COST: "0.1"}}
    assert [action.labels for action in repricing([manifest], prices)] == [{COST: cost}]


def test_a_model_whose_state_is_unknown_stalls_and_goes_on_naming_what_serves():
    fleet = Fleet("L4", checkInterval="24h")
    fleet.settle()
    publish_weights(fleet, "v2")
    fleet.settle()
    current = fleet.status.targets[0].current
    fleet.engines[current] = fleet.engines[current].replace(state=UNKNOWN)
    fleet.document["spec"]["pinnedVersion"] = "v1"
    before = dict(fleet.engines)
    assert (fleet.settle(), fleet.ready, fleet.versions) == ([], "DamagedState", {"l4": "v2"})
    assert fleet.engines == before
