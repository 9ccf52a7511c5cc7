"""A back end and a pass from outside the project are searched, published, loaded and reported like its own."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import enginetune
from enginetune.api.errors import InvalidSpecError
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.base import Backend
from enginetune.backends.options.option import Option, OptionStage, one_of
from enginetune.backends.rewriting.declarations import FP32, Pass, PassPhase, Rewrites
from enginetune.graph.ir.edit import Editor, made_by
from tests import engines
from tests.models import Net, tensor

CANCEL = Option("cancel_negations", OptionStage.GRAPH, "Drops a negation of a negation", first_guess="1")
NEVER = Option("drop_softmax", OptionStage.GRAPH, "Finds nothing to do in this model", first_guess="1")
PACE = Option("pace", OptionStage.SESSION, "How long it dawdles", one_of("slow", "brisk"), default="slow")


def cancel_negations(graph, _):
    editor, count = Editor(graph), 0
    for node in editor.nodes("Neg"):
        if earlier := made_by(node.inputs[0], "Neg"):
            editor.replace(node.outputs[0], earlier.inputs[0])
            count += 1
    editor.finish()
    return count


def drop_softmax(graph, _):
    return len(list(Editor(graph).nodes("Softmax")))


class ToySession:
    input_types = {"x": np.dtype("float32")}

    def __init__(self, folder, candidate):
        self.negations = json.loads((folder / "program.json").read_text()).count("Neg")
        self.pause = {"slow": 0.002, "brisk": 0}[PACE.value_in(candidate.options)]

    def run(self, inputs):
        if seconds := self.pause + 0.001 * self.negations:
            time.sleep(seconds)
        # It knows the one model of this test, whose sines and arcsines cancel. So it beats any real runtime.
        return {"y": inputs["x"] * (-1) ** self.negations}


class Toy(Backend):
    name, title, devices = BackendName("toy"), "Toy Runtime", frozenset({DeviceKind.CPU})
    files = ("program.json",)
    runtime_options = (PACE,)
    rewrites = Rewrites(
        (Pass(cancel_negations, PassPhase.STRUCTURE, (CANCEL,)), Pass(drop_softmax, PassPhase.STRUCTURE, (NEVER,))),
        (FP32,),
    )

    def version(self, device):
        return "7.0.1"

    def cpu_flags(self, device):
        return ["abacus"]

    def build(self, request):
        (folder := request.folder / "toy" / request.candidate.key).mkdir(parents=True, exist_ok=True)
        nodes = onnx.load(request.graph.path).graph.node
        (folder / "program.json").write_text(json.dumps([node.op_type for node in nodes]))
        return folder

    def load_host(self, request):
        return ToySession(request.folder, request.candidate)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """As pip would install a package with the entry point, for this process and those that it starts."""
    (info := tmp_path / "site/toy-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[enginetune.backends]\ntoy = tests.integration.test_plugin:Toy\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(info.parent), os.getcwd()]), prepend=os.pathsep)  # noqa: PTH109


@pytest.fixture
def model(tmp_path):
    net, value = Net("roundabout"), "x"
    for step in range(40):
        value = net.op("Asinh", [net.op("Sinh", [value], f"sinh{step}")], f"asinh{step}")
    net.op("Neg", [net.op("Neg", [value], "negated")], "y")
    onnx.save(net.build([tensor("x", ["n", 2048])], [tensor("y", ["n", 2048])]), tmp_path / "roundabout.onnx")
    return tmp_path / "roundabout.onnx"


def test_it_is_searched_published_loaded_and_reported(installed, model, tmp_path):
    best = enginetune.tune(model, output=tmp_path / "out", backends="toy", trials=8, time="2m").best

    assert (best.backend, best.options) == ("toy", {"cancel_negations": "1", "pace": "brisk"})
    x = np.random.default_rng(0).normal(size=(3, 2048)).astype(np.float32)
    with enginetune.load(best.uri) as engine:
        np.testing.assert_array_equal(engine.run({"x": x})["y"], x)
        assert (engine.record.runtime_version, "program.json" in engine.record.files) == ("7.0.1", True)
        assert engine.record.cpu_flags == ["abacus"]

    report = engines.enginetune("report", best.uri, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert report.status == 0
    assert all(words in page for words in ("With Toy Runtime in fp32", CANCEL.summary, PACE.summary))

    # The pass that changed nothing was neither timed nor reported, though it was a first guess.
    (trials,) = (tmp_path / "out").glob("engines/*/*/trials.jsonl")
    assert len(trials.read_text().splitlines()) == 5
    assert NEVER.name not in trials.read_text() + page

    # Where the plug-in is missing, the catalog still lists its engine, and loading says what is wrong.
    def elsewhere(*arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [sys.executable, "-m", "enginetune", "catalog", *arguments, "--store", tmp_path / "out"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "toy 7.0.1" in elsewhere("list").stdout
    assert "has no toy back end" in elsewhere("resolve", "roundabout").stderr


def test_its_options_are_validated(installed, model):
    with pytest.raises(InvalidSpecError, match=r"options\['toy'\]\['pace'\]: 'fast' .* one of brisk, slow"):
        enginetune.validate(model, options={"toy": {"pace": "fast"}})
