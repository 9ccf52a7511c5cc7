"""Which engine a TunedModel's servers run, on which image, and when it is tuned for their calls."""

import random

import pytest

from enginetune.api.serving import ServerReport
from enginetune.api.spec import Traffic
from enginetune_operator.kube.client import to_text
from enginetune_operator.settings import Learning
from enginetune_operator.tunedmodel.traffic import Windows
from tests.unit.operator.builders import settings
from tests.unit.operator.fleet import Fleet
from tests.unit.operator.test_tunedmodel import DAY, NEW_GPU_IMAGE, release, tune_next


def serving(*products, **fields):
    fleet = Fleet(*products or ["L4"], serving={"replicas": 2} | fields)
    fleet.settle()
    return fleet


def versions(fleet):
    return {fleet.engines[name].spec.model.version for name in fleet.servers.engines}


def test_servers_go_on_the_targets_hardware_with_no_right_to_the_api():
    fleet = serving()
    assert (fleet.ready, fleet.status.url, fleet.status.ready_replicas) == ("Serving", "http://ranker.team.svc:8000", 2)
    pod = fleet.servers.pods[0].spec
    (resources,) = [each["resources"] for each in pod["containers"]]
    assert (pod["nodeSelector"], pod["automountServiceAccountToken"]) == ({"nvidia.com/gpu.product": "L4"}, False)
    assert resources["limits"]["nvidia.com/gpu"] == "1"
    needed = 2 * fleet.status.serving.engine.memory_bytes
    assert int(resources["requests"]["memory"].removesuffix("Mi")) * 2**20 > needed
    assert not fleet.reconcile().actions


def test_new_weights_and_a_roll_back_replace_no_pod():
    fleet = serving()
    release(fleet, "v2")
    assert (versions(fleet), fleet.ready) == ({"v2"}, "Serving")
    fleet.document["spec"]["pinnedVersion"] = "v1"
    fleet.settle()
    assert (versions(fleet), fleet.ready, fleet.servers.started) == ({"v1"}, "Serving", 2)
    assert [event.reason for event in fleet.events].count("Serving") == 3


def test_one_servers_refusal_takes_all_back_and_new_ones_start_on_the_old_engine():
    fleet = serving()
    fleet.servers.refuses = lambda pod, engine: pod.name == "pod-2"
    release(fleet, "v2")
    assert (versions(fleet), fleet.ready, fleet.holds("Stalled")) == ({"v1"}, "RefusedByServer", True)
    assert "9.0 times as long" in fleet.status.conditions[0].message
    fleet.servers.pods.clear()
    fleet.settle()
    assert (versions(fleet), fleet.ready, fleet.holds("Available")) == ({"v1"}, "RefusedByServer", True)
    fleet.servers.refuses, fleet.document["spec"]["acceptRegression"] = lambda *_: True, "v2"
    fleet.settle()
    assert (versions(fleet), fleet.ready) == ({"v2"}, "Serving")


def test_an_engine_that_takes_every_server_down_does_not_become_the_one_that_they_start_with():
    fleet = serving()
    fleet.servers.fails_to_load = True
    release(fleet, "v2")
    for pod in fleet.servers.pods:
        pod.killed_at = to_text(fleet.now)
    fleet.settle()
    assert (fleet.ready, fleet.status.serving.engine.version) == ("RefusedByServer", "v1")
    assert "OOMKilled" in fleet.status.conditions[0].message
    release(fleet, "v3")
    assert fleet.status.serving.engine.version == "v3"


@pytest.mark.parametrize(("fault", "reason"), [("fails_to_load", "LoadFailed"), ("is_hidden", "ServerUnreachable")])
def test_it_is_not_ready_until_every_server_is_known_to_have_switched(fault, reason):
    fleet = serving()
    setattr(fleet.servers, fault, True)
    release(fleet, "v2")
    assert (fleet.ready, fleet.holds("Ready"), fleet.status.serving.engine.version) == (reason, False, "v1")
    setattr(fleet.servers, fault, False)
    fleet.settle()
    assert (versions(fleet), fleet.ready) == ({"v2"}, "Serving")


@pytest.mark.parametrize("seed", range(30))
def test_no_server_gets_an_engine_that_its_image_cannot_load_wherever_the_operator_dies(seed):
    fleet, dice = serving(), random.Random(seed)
    runtimes, number = {fleet.settings.pods.cuda.image: fleet.runtime}, 1
    for step in range(8):
        spec, choice = fleet.document["spec"], dice.choice(["image", "runtime", "weights", "pin", "unpin", "scale"])
        if choice in ("image", "runtime"):
            fleet.runtime = f"2.{step}" if choice == "runtime" else fleet.runtime
            fleet.settings, runtimes[f"gpu:{step}"] = settings(pods={"cuda": {"image": f"gpu:{step}"}}), fleet.runtime
        elif choice == "weights":
            number += 1
            fleet.digest, fleet.version = "sha256:" + str(number) * 64, f"v{number}"
            spec["template"]["model"]["version"] = fleet.version
        elif choice == "scale":
            spec["serving"]["replicas"] = dice.randint(1, 3)
        else:
            spec["pinnedVersion"] = f"v{dice.randint(1, number)}" if choice == "pin" else None
        fleet.settle(lambda: fleet.reconcile(writes=dice.randint(0, 3)))
        assert (fleet.ready, fleet.servers.engines) == ("Serving", {fleet.status.targets[0].current})
    assert all(fleet.engines[name].spec.runtime_version == runtimes[image] for name, image in fleet.servers.served)


@pytest.mark.parametrize(("runtime", "moves"), [("1.32.0", True), ("2.0", False)])
def test_an_upgrade_whose_engine_is_held_back_moves_the_servers_only_if_they_can_load_the_old_one(runtime, moves):
    fleet = serving()
    engines, fleet.settings, fleet.runtime = fleet.servers.engines, NEW_GPU_IMAGE, runtime
    tune_next(fleet, regressed=True)
    assert (fleet.servers.engines, fleet.holds("Ready")) == (engines, True)
    assert {pod.image == "tuner-gpu:2" for pod in fleet.servers.pods} == {moves}


def test_an_autoscaler_of_the_deployment_is_never_undone():
    fleet = serving()
    fleet.servers.objects["deployments"]["spec"]["replicas"] = 5
    fleet.settings = NEW_GPU_IMAGE
    fleet.settle()
    assert (len(fleet.servers.pods), fleet.status.replicas, fleet.ready) == (5, 5, "Serving")
    fleet.document["spec"]["serving"]["replicas"] = 0
    fleet.settle()
    assert (fleet.servers.pods, fleet.holds("Ready"), fleet.holds("Available")) == ([], True, False)


def test_an_object_of_somebody_else_is_left_alone():
    fleet = Fleet("L4", serving={})
    fleet.servers.objects["services"] = theirs = {"kind": "Service", "metadata": {"name": "ranker"}}
    fleet.settle()
    assert (fleet.ready, fleet.servers.objects) == ("NameTaken", {"services": theirs})
    del fleet.document["spec"]["serving"]
    fleet.settle()
    assert (fleet.ready, fleet.servers.objects) == ("Tuned", {"services": theirs})


def test_without_the_field_the_servers_go():
    fleet = serving()
    del fleet.document["spec"]["serving"]
    fleet.settle()
    assert (fleet.servers.objects, fleet.status.url, fleet.ready) == ({}, None, "Tuned")


def test_the_target_is_asked_for_only_where_the_choice_is_open():
    assert serving("L4", "H100").ready == "ServingTargetNeeded"
    assert serving("L4", "H100", target="l4").status.serving.target == "l4"
    fleet = serving("L4")
    fleet.products.append("H100")
    assert (fleet.settle(), fleet.ready, fleet.status.serving.target) == (["h100"], "Serving", "l4")


def test_a_template_that_the_policy_refuses_reaches_no_server():
    fleet = Fleet(serving={}, template={"model": {"uri": "s3://m/m.onnx"}, "targets": [{"name": "gpu"}]})
    fleet.settle()
    fleet.document["spec"]["template"]["targets"][0]["podTemplate"] = {"spec": {"hostPID": True}}
    fleet.reconcile()
    assert fleet.ready == "PolicyViolation"
    assert "hostPID" not in fleet.servers.objects["deployments"]["spec"]["template"]["spec"]


def calls(usual, seed=0):
    dice = random.Random(seed)
    return [Traffic(rows=1, dims={"seq": max(round(dice.lognormvariate(0, 0.3) * usual), 1)}) for _ in range(500)]


def test_a_shift_causes_one_job_for_that_mix_wherever_the_operator_dies():
    fleet, dice = serving(learnTraffic=True), random.Random(0)

    def after(*windows):
        fleet.servers.windows = [calls(usual, seed) for seed, usual in enumerate(windows)]
        return fleet.settle(lambda: fleet.reconcile(writes=dice.randint(0, 1)))

    assert after(16, 18, 15) == after(16, 16, 200) == after(16, 200, 200) == []
    assert after(200, 200, 200) == ["l4"]
    (job,) = fleet.jobs.values()
    assert all(64 < each["dims"]["seq"] < 600 for each in job["spec"]["inputs"]["traffic"])
    assert (fleet.servers.engines, fleet.ready) == ({job["metadata"]["name"]}, "Serving")
    assert after() == after(190, 220, 200) == after(16, 16, 16) == []
    fleet.now += DAY
    assert after(190, 220, 200) == []
    assert after(16, 16, 16) == ["l4"]


def test_a_mix_whose_engine_is_held_back_leaves_it_ready_and_is_not_tried_again():
    fleet = serving(learnTraffic=True)
    fleet.servers.windows = [calls(200)] * 3
    fleet.reconcile()
    tune_next(fleet, regressed=True)
    fleet.now += 9 * DAY
    assert (fleet.settle(), fleet.holds("Ready"), fleet.status.targets[0].reason) == ([], True, "HeldBack")


def test_a_window_holds_only_its_own_calls_through_restarts_of_the_servers():
    def report(**counts):
        sizes = [Traffic(dims={"seq": int(name[1:])}, share=count) for name, count in counts.items()]
        return ServerReport(engine="e", digest="d", following="d", calls=sizes)

    windows = Windows(Learning(window="60s", min_calls=10), now=0)
    windows.add({"a": report(s8=1000)}, 0)
    windows.add({"a": report(s8=1002, s200=5), "b": report(s8=900)}, 70)
    assert not windows.closed
    windows.add({"a": report(s200=1), "b": report(s8=900, s200=20)}, 80)
    assert [(call.dims["seq"], call.share) for call in windows.closed[0]] == [(8, 2), (200, 25)]
