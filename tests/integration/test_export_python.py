"""`enginetune export triton --backend python`, served by a real Triton."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

from enginetune.api.spec import DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.backends.registry import backend
from enginetune.device.discover import describe
from enginetune.tuning.measure.builder import Builder
from tests.backend_contract import images
from tests.builders import assert_close, candidate, original, tuning_context
from tests.engines import FORMAT_1, H100, enginetune, write_engine
from tests.models import Net, tensor
from tests.preparing import Preparer
from tests.serving import PROTOCOLS, TOKENS_MODEL, tokens
from tests.triton_server import load, running_triton


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def triton(repository):
    with running_triton(repository, "--model-control-mode=explicit", "--disable-auto-complete-config") as server:
        yield server


@pytest.fixture
def export(repository):
    """Gives the command's result. The engine's own folder is gone afterwards."""

    def run(folder):
        answer = enginetune(
            "export", "triton", folder, repository, "--backend=python", "--name=model", "--force", "--json"
        )
        assert answer.status == 0, answer.err
        shutil.rmtree(folder)
        return answer.json

    return run


def built_engine(context, chosen):
    build = Builder(context).build(chosen)
    return write_engine(
        context.folder / "engine",
        files={file.name: file.read_bytes() for file in build.folder.iterdir()},
        backend=chosen.backend,
        runtimeVersion=backend(chosen.backend).version(context.device),
        device=context.device.to_wire(),
        batchSize=chosen.batch_size,
        options=build.candidate.options,
        signature=context.model.info.signature.to_wire(),
    )


def context_of(folder, graph, **inputs):
    prepare = Preparer(folder)
    return TuningContext(prepare(graph, **inputs), prepare.spec(graph, **inputs), describe(DeviceKind.CPU), folder)


def answers(server, inputs, protocol="http"):
    result = server.infer(protocol, inputs)
    outputs = result.get_response()["outputs"] if protocol == "http" else result.get_response(as_json=True)["outputs"]
    return {output["name"]: result.as_numpy(output["name"]) for output in outputs}


def hold_batches(repository):
    """Has Triton wait until a batch is full, so that a test knows which requests share one."""
    config = repository / "model/config.pbtxt"
    waiting = "dynamic_batching {\n  max_queue_delay_microseconds: 200000000"
    config.write_text(config.read_text().replace("dynamic_batching {", waiting))


@pytest.mark.usefixtures("shared_programs")
@pytest.mark.parametrize(
    ("name", "options"), [("onnxruntime", {"pin_dimensions": "1"}), ("openvino", {}), ("inductor", {})]
)
def test_each_back_end_gives_the_originals_answers_for_any_rows(triton, export, tmp_path, name, options):
    context = tuning_context("control_cnn", tmp_path, search={"batchSizes": [4]})
    assert not export(built_engine(context, candidate("fp32", 4, 1, name, **options)))["warnings"]
    assert load(triton, "model") is None
    for protocol in PROTOCOLS:
        for rows in (1, 3, 4):
            inputs = images(rows, seed=rows)
            assert_close(answers(triton, inputs, protocol), original(context.spec.model.uri, inputs))
    assert "PyCapsule" not in triton.log.read_text()


def test_requests_share_batches_on_two_lanes_and_a_bad_one_fails_alone(triton, export, repository, tmp_path):
    export(write_engine(tmp_path / "engine", batchSize=4, concurrency=2))
    hold_batches(repository)
    assert load(triton, "model") is None
    calls = [tokens(rows=1, length=5, seed=seed) for seed in range(32)]
    calls[9]["input_ids"][0, 0] = 10**9
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(answers, triton, inputs) for inputs in calls]
    assert "out of data bounds" in str(futures.pop(9).exception())
    for future, inputs in zip(futures, calls[:9] + calls[10:], strict=True):
        assert_close(future.result(), original(TOKENS_MODEL, inputs))
    with pytest.raises(InferenceServerException, match=r"\[400\] seq is 65 .* tuned for 2 to 64"):
        answers(triton, tokens(rows=4, length=65))


MEETING = """
import threading
from enginetune import Engine

meeting, run = threading.Barrier(2), Engine.run
Engine.run = lambda self, inputs: (inputs["input_ids"].shape[1] == 7 and meeting.wait(60), run(self, inputs))[1]
"""


def test_as_many_calls_run_at_once_as_were_tuned(triton, export, repository, tmp_path):
    export(write_engine(tmp_path / "engine", batchSize=1, concurrency=2))
    with (repository / "model/1/model.py").open("a") as file:
        file.write(MEETING)  # Neither call of this length ends unless the other has begun.
    assert load(triton, "model") is None
    calls = [tokens(length=7, seed=seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for got, inputs in zip(pool.map(lambda inputs: answers(triton, inputs), calls), calls, strict=True):
            assert_close(got, original(TOKENS_MODEL, inputs))


def test_scalars_travel_as_one_value_and_fixed_inputs_may_be_left_out(triton, export, tmp_path):
    context = tuning_context("scalar_inputs", tmp_path)
    export(built_engine(context, candidate()))
    assert load(triton, "model") is None
    x = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
    fixed = {"temperature": np.array(0.7, np.float32), "normalise": np.array(True), "k": np.array(3)}
    for given in ({}, {"normalise": np.array(False), "k": np.array(2)}):
        got = answers(triton, {"x": x} | {name: value.reshape(1) for name, value in given.items()})
        assert_close(
            dict(sorted(got.items(), reverse=True)), original(context.spec.model.uri, {"x": x} | fixed | given)
        )


def test_a_fixed_input_does_not_end_batching_and_odd_tensors_arrive_whole(triton, export, repository, tmp_path):
    odd, net = 'x "\\} é', Net("odd")
    net.op("Concat", ["past", net.op("Mul", [odd, "scale"], "scaled")], "joined", axis=1)
    net.op("Greater", [net.op("ReduceMax", ["joined"], "top", axes=[1], keepdims=0), "scale"], "large")
    net.op("Unsqueeze", ["past", net.ints("last", [2])], "empty")
    inputs = [tensor(odd, ["batch", 2]), tensor("past", ["batch", "seen"]), tensor("scale", [])]
    outputs = [tensor("joined", ["batch", "all"]), tensor("large", ["batch"], onnx.TensorProto.BOOL)]
    outputs.append(tensor("empty", ["batch", "seen", 1]))
    dims = {"seen": {"min": 0, "opt": 2, "max": 4}}
    context = context_of(tmp_path, net.build(inputs, outputs), values={"scale": 2}, dims=dims)
    export(built_engine(context, candidate(batch_size=2)))
    hold_batches(repository)
    assert load(triton, "model") is None
    calls = [{odd: np.full((1, 2), value, np.float32), "past": np.ones((1, 0), np.float32)} for value in (0.5, 3)]
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(lambda inputs: answers(triton, inputs, "grpc"), calls))
    assert [{name: array.tolist() for name, array in each.items()} for each in got] == [
        {"joined": [[1, 1]], "large": [[False]], "empty": [[]]},
        {"joined": [[6, 6]], "large": [[True]], "empty": [[]]},
    ]


def test_triton_refuses_an_engine_that_is_not_the_exported_one(triton, export, repository, tmp_path):
    export(write_engine(tmp_path / "engine"))
    shutil.rmtree(repository / "model/1/engine")
    write_engine(repository / "model/1/engine", "another")
    assert "It is another engine, or was changed" in load(triton, "model")


def test_an_engine_for_a_gpu_says_why_it_does_not_load_without_one(triton, export, tmp_path):
    export(write_engine(tmp_path / "engine", device=H100 | {"computeCapability": "1.0"}))
    assert "NVIDIA H100" in load(triton, "model")


def test_several_engines_are_refused(tmp_path):
    answer = enginetune("export", "triton", *[FORMAT_1 / "engine"] * 2, tmp_path / "models", "--backend", "python")
    assert (answer.status, (tmp_path / "models").exists()) == (2, False)
    assert "takes one engine" in answer.err
