"""Finding engines, and the folders that they are downloaded to."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

import enginetune
from enginetune.api.errors import BadInputError, EngineNotFoundError
from enginetune.api.serving import PlannedEngine, ServingPlan
from enginetune.cli.app import build_app
from enginetune.cli.pod.server import PlanSource
from enginetune.cli.serve import source_of
from enginetune.serve.source import scratch_folder
from tests.engines import assert_original_outputs, publish

EXAMPLES = Path(__file__).parents[3] / "examples/serving"


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, ms in (("first", 2), ("second", 1)):
        publish(tmp_path / "store", name, ms=ms)
    return enginetune.Catalog("store")


@pytest.mark.parametrize(
    ("reference", "expected"),
    [("token_ids", "second"), ("first", "first"), ("pulled", "first"), ("store/engines/default/first", "first")],
)
def test_a_model_a_name_or_a_folder_gives_its_engine(catalog, reference, expected):
    Path("token_ids").mkdir()
    catalog.pull("first", "pulled")
    source = source_of(reference, catalog, follow=False)
    with source.fetch(source.current()) as stored, enginetune.load(stored.folder) as engine:
        assert engine.record.name == expected
        assert_original_outputs(engine)
    assert not list(Path("cache").rglob("model.onnx"))


def test_a_misspelt_model_gets_a_hint(catalog):
    with pytest.raises(EngineNotFoundError, match="Did you mean token_ids"):
        source_of("token_id", catalog, follow=True).current()


def test_the_folder_of_a_killed_server_is_removed_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = "import os, enginetune.serve.source as s\nwith s.scratch_folder() as f: f.mkdir(); os._exit(0)"
    with scratch_folder() as in_use:
        in_use.mkdir()
        (foreign := in_use.parents[1] / "foreign/engine").mkdir(parents=True)
        subprocess.run([sys.executable, "-c", script], check=True)
        assert len(list(tmp_path.rglob("engine"))) == 3
        with scratch_folder():
            assert set(tmp_path.rglob("engine")) == {in_use, foreign}


def test_a_cache_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.raises(BadInputError, match="Set XDG_CACHE_HOME"), scratch_folder():
        pass


@pytest.mark.parametrize(
    ("file", "kind"), [("deployment.yaml", "Deployment"), ("servingruntime.yaml", "ServingRuntime")]
)
def test_the_examples_give_flags_that_exist(file, kind):
    (spec,) = [each["spec"] for each in yaml.safe_load_all((EXAMPLES / file).read_text()) if each["kind"] == kind]
    (container,) = (spec["template"]["spec"] if "template" in spec else spec)["containers"]
    name, *arguments = container["args"]
    parsed = typer.main.get_command(build_app()).commands[name].make_context(name, arguments).params
    assert parsed["host"] == "0.0.0.0"


def test_a_pod_starts_on_the_proven_engine_and_goes_back_to_it_without_a_proof(tmp_path):
    first, second = (PlannedEngine(uri=name, digest=name) for name in ("first", "second"))
    source = PlanSource(file := tmp_path / "plan.json")

    def after(**fields):
        file.write_text(ServingPlan(first=first, **fields).to_json())
        return source.current(), source.is_asked_for()

    assert [after(next=second), after(next=second), after()] == [("first", True), ("second", False), ("first", True)]
    assert after(next=second, is_accepted=True) == ("second", True)
