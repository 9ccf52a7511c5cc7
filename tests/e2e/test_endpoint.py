"""From one manifest to an endpoint, for a user who has only `edit`. The tests are chapters, and run in order."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml

from tests import checkpoints
from tests.classifier import WIDTH, write_classifier
from tests.e2e import release
from tests.e2e.jobs import condition, cpu, editor_of, jobs_made, source
from tests.e2e.kube import PATIENCE, get, kubectl, try_kubectl, until
from tests.e2e.release import bundled_store, restart_operator
from tests.e2e.serving import steady_load
from tests.s3 import upload_folder
from tests.serving import as_json

EXAMPLE = Path(__file__).parents[2] / "examples/tunedmodel.yaml"
BRIEF = {"budget": {"trials": 1, "time": "15s"}, "search": {"backends": ["onnxruntime"]}}
SHORT, LONG = "a very good film", "the plot " * 100
ROW = as_json({"x": np.ones((1, WIDTH), np.float32)})


@dataclass(frozen=True)
class Model:
    namespace: str
    name: str
    user: str

    def kubectl(self, *arguments, stdin=None):
        return kubectl(self.user, "-n", self.namespace, *arguments, stdin=stdin)

    def patch(self, **spec):
        self.kubectl("patch", "tunedmodel", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def wait(self, kind="Ready"):
        """Returns the status as soon as `kubectl wait` is content."""
        command = ["wait", f"--for=condition={kind}", f"tunedmodel/{self.name}", f"--timeout={PATIENCE}s", "-o=json"]
        done = try_kubectl(self.user, "-n", self.namespace, *command)
        assert not done.returncode, self.status["conditions"]
        return json.loads(done.stdout)["status"]

    @property
    def status(self):
        return get("-n", self.namespace, "tunedmodel", self.name)["status"]

    @property
    def jobs(self):
        return jobs_made(self.namespace).count(f"{self.name}-cpu")

    def told(self, reason, words):
        """Waits for an Event, and returns its type."""
        selector = f"involvedObject.kind=TunedModel,involvedObject.name={self.name},reason={reason}"

        def look():
            events = json.loads(self.kubectl("get", "events", "--field-selector", selector, "-o=json"))["items"]
            return next((event["type"] for event in events if words in event["message"]), None)

        return until(look, f"the Event {reason}")


@pytest.fixture(scope="module")
def user(namespace):
    yield editor_of(namespace)
    kubectl("delete", "namespace", namespace, "--wait=false")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = checkpoints.text_classifier(tmp_path_factory.mktemp("embedder"))
    config = transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=512)
    transformers.BertModel(config).save_pretrained(folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


@pytest.fixture(scope="module", autouse=True)
def embedder(namespace, user, checkpoint):
    """The quick start, but for a checkpoint in the store, since the cluster has no route to the Hub."""
    with bundled_store() as store:
        upload_folder(store, checkpoint, "sources/embedder")
    assert len(EXAMPLE.read_text().splitlines()) <= 10
    document, model = yaml.safe_load(EXAMPLE.read_text()), Model(namespace, "minilm", user)
    document["spec"]["template"] |= {"model": source("s3://enginetune/sources/embedder")} | BRIEF
    model.kubectl("create", "configmap", "texts", "--from-literal=sentences.txt=" + "\n".join(checkpoints.TEXTS))
    model.kubectl("apply", "-f", "-", stdin=json.dumps(document))
    return model


def weights(version):
    return {"model": source(f"s3://enginetune/sources/scorer/{version}/model.onnx")}


@pytest.fixture(scope="module", autouse=True)
def scorer(namespace, user, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("scorer"), Model(namespace, "scorer", user)
    with bundled_store() as store:
        for version, depth, signs in (("v1", 48, (1, -1)), ("v2", 0, (2, -2)), ("v3", 0, (0, 0))):
            store.put(f"sources/scorer/{version}/model.onnx", write_classifier(folder / "model.onnx", depth, signs))
    spec = {"template": weights("v1") | BRIEF | {"targets": [cpu()]}, "serving": {}}
    document = {"apiVersion": "enginetune.dev/v1alpha1", "kind": "TunedModel", "metadata": {"name": "scorer"}}
    model.kubectl("apply", "-f", "-", stdin=json.dumps(document | {"spec": spec}))
    return model


def test_releases_a_roll_back_and_scaling_fail_no_request(scorer):
    def answers(version):
        """Waits for the answer of one version, since the load may not have got it yet."""
        lowest, highest = {"v1": (0.1, 0.9), "v2": (1.9, 2.1)}[version]
        return until(lambda: lowest < load.last["outputs"][0]["data"][0] < highest, f"the answer of {version}")

    def serves(status):
        return status["serving"]["engine"]["version"], status["readyReplicas"]

    with steady_load(scorer.namespace, f"{scorer.wait()['url']}/v2/models/scorer/infer", ROW) as load:
        assert answers("v1")
        scorer.patch(template=weights("v2"))
        assert serves(scorer.wait()) == ("v2", 1)
        assert answers("v2")
        assert scorer.told("Serving", "version v2") == scorer.told("Proving", "live calls") == "Normal"

        for change in ({"template": weights("v3"), "pinnedVersion": "v3"}, {"pinnedVersion": None}):
            scorer.patch(**change)
            status = scorer.wait("Stalled")
            found = [(condition(status, kind)["status"]) for kind in ("Ready", "Available")]
            assert (found, condition(status, "Ready")["reason"]) == (["False", "True"], "HeldBack")
            assert serves(status) == ("v2", 1)
        assert scorer.told("HeldBack", "acceptRegression to v3") == "Warning"

        scorer.patch(pinnedVersion="v1")
        assert serves(scorer.wait()) == ("v1", 1)
        assert answers("v1")
        for replicas in (3, 1):
            scorer.kubectl("scale", "tunedmodel", "scorer", f"--replicas={replicas}")
            assert serves(scorer.wait()) == ("v1", replicas)
        assert scorer.told("Scaled", ": 3.")
        scorer.kubectl("rollout", "restart", "deployment/scorer")
        scorer.kubectl("rollout", "status", "deployment/scorer")
        until(lambda: len(get("-n", scorer.namespace, "pods", "-l", "enginetune.dev/server=scorer")) == 1, "one pod")
    assert all(json.loads(each)["outputs"][0]["data"][0] for each in load.answers)
    assert len(load.answers) == 3


def test_the_servers_have_a_budget_and_no_token_and_go_with_their_field(scorer):
    (pod,) = get("-n", scorer.namespace, "pods", "-l", scorer.status["selector"])
    assert not [volume for volume in pod["spec"]["volumes"] if "projected" in volume]
    assert get("-n", scorer.namespace, "poddisruptionbudget", "scorer")["status"]["expectedPods"] == 1
    scorer.patch(serving=None)
    kinds = "deployments,services,poddisruptionbudgets,configmaps"
    until(lambda: not get("-n", scorer.namespace, kinds, "-l", "enginetune.dev/server=scorer"), "the objects to go")
    assert "url" not in scorer.wait()


def test_ten_lines_give_embeddings_and_a_shift_of_the_traffic_one_more_job(embedder, checkpoint):
    def expected(text):
        tokens = transformers.AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt")
        with torch.no_grad():
            return pytest.approx(transformers.AutoModel.from_pretrained(checkpoint)(**tokens)[0][0].mean(0), abs=0.01)

    def stays_at(jobs):
        time.sleep(12)  # Five windows, and some seconds for a job to show.
        return embedder.jobs == jobs

    first = embedder.wait()
    with steady_load(embedder.namespace, f"{first['url']}/v1/embeddings", {"input": SHORT}) as load:
        assert load.last["data"][0]["embedding"] == expected(SHORT)
        assert stays_at(1)
        load.send({"input": LONG})
        assert embedder.told("TrafficMoved", "=202")
        restart_operator()
        until(lambda: embedder.jobs == 2, "a job for the long texts")
        job = until(lambda: get("-n", embedder.namespace, "tuningjob", embedder.status["targets"][0]["job"]), "it")
        assert [[*each["dims"].values()] for each in job["spec"]["inputs"]["traffic"]] == [[202]]
        embedder.kubectl(
            "wait", "--for=condition=Ready", "tuningjob", job["metadata"]["name"], f"--timeout={PATIENCE}s"
        )
        until(lambda: embedder.status["serving"]["engine"] != first["serving"]["engine"], "the new engine to serve")
        restart_operator()
        release.wait_for("operator")
        assert stays_at(2)
        assert load.last["data"][0]["embedding"] == expected(LONG)
    assert embedder.wait()["targets"][0]["engine"]["shapes"].popitem()[1]["max"] >= 202
