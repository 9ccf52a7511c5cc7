"""Models in the registry of a real MLflow server, on loopback."""

import os
import subprocess
import sys

import httpx
import pytest
import yaml

import enginetune
from enginetune.api.errors import DownloadFailedError, InvalidModelError, InvalidSpecError, SourceNotFoundError
from tests import checkpoints
from tests.builders import eventually
from tests.classifier import write_classifier
from tests.engines import installed_apart
from tests.s3 import free_ports

NAME = "Fraud scorer"


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("mlflow"), free_ports(1)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/db", f"--artifacts-destination={folder}/artifacts"]
    variables = {
        "PYTHONPATH": str(installed_apart("mlflow", "3.19.0", whole=True)),
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    variables["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    with (
        subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as web,
    ):

        def is_up():
            assert process.poll() is None
            try:
                return web.get("/health").is_success
            except httpx.TransportError:
                return False

        try:
            eventually(is_up, 300)
            yield web
        finally:
            os.killpg(process.pid, 9)


@pytest.fixture(autouse=True)
def named_server(mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(mlflow.base_url))


def register(mlflow, name, folder, flavors, alias=None):
    """Logs a folder as MLflow 3's clients do, and registers it."""

    def post(route, **body):
        return mlflow.post(f"/api/2.0/mlflow/{route}", json=body).raise_for_status().json()

    (folder / "MLmodel").write_text(yaml.safe_dump({"flavors": flavors}))
    logged = post("logged-models", experiment_id="0", name="model")["model"]["info"]
    root = logged["artifact_uri"].removeprefix("mlflow-artifacts:")
    for file in filter(os.path.isfile, folder.rglob("*")):
        route = f"/api/2.0/mlflow-artifacts/artifacts{root}/{file.relative_to(folder)}"
        mlflow.put(route, content=file.read_bytes()).raise_for_status()
    mlflow.post("/api/2.0/mlflow/registered-models/create", json={"name": name})
    source = {"source": f"models:/{logged['model_id']}", "model_id": logged["model_id"]}
    version = post("model-versions/create", name=name, **source)["model_version"]["version"]
    if alias:
        post("registered-models/alias", name=name, alias=alias, version=version)


def test_an_alias_is_followed_and_each_version_replaces_the_last(mlflow, tmp_path):
    found = []
    for depth in (24, 0):
        (folder := tmp_path / str(depth)).mkdir()
        write_classifier(folder / "model.onnx", depth)
        register(mlflow, NAME, folder, {"onnx": {"data": "model.onnx"}}, alias="champion")
        enginetune.tune(f"models:/{NAME}@champion", output=tmp_path / "store", trials=1, time="10s", progress=False)
        (current,) = enginetune.Catalog(tmp_path / "store").list(current=True)
        found.append(current.spec.model)
    assert [(each.name, each.version) for each in found] == [("Fraud-scorer", "1"), ("Fraud-scorer", "2")]
    assert enginetune.validate(f"models:/{NAME}/1").model.digest == found[0].digest != found[1].digest


def test_a_checkpoint_of_transformers_finds_its_tokenizer(mlflow, tmp_path):
    checkpoints.text_classifier(tmp_path / "model")
    (tokenizer := tmp_path / "components/tokenizer").mkdir(parents=True)
    for name in ("vocab.txt", "tokenizer_config.json"):
        (tmp_path / "model" / name).rename(tokenizer / name)
    register(mlflow, "sentiment", tmp_path, {"transformers": {"model_binary": "model"}})
    found = enginetune.validate("models:/sentiment/1", samples=checkpoints.TEXTS)
    assert (found.pipeline, found.model.data) == ("classification", "samples")


def test_what_is_wrong_is_named(mlflow, tmp_path, monkeypatch):
    register(mlflow, "forest", tmp_path, {"sklearn": {"pickled_model": "model.pkl"}})
    for uri, error, words in [
        ("models:/forest/1", InvalidModelError, "flavors sklearn.*mlflow.onnx"),
        ("models:/forest@nobody", SourceNotFoundError, "nobody"),
        ("models:/forest/Production", InvalidSpecError, "models:/NAME@ALIAS"),
    ]:
        with pytest.raises(error, match=words):
            enginetune.validate(uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(DownloadFailedError, match="Check MLFLOW_TRACKING_URI") as failure:
        enginetune.validate("models:/forest/1")
    assert "secret" not in str(failure.value)
