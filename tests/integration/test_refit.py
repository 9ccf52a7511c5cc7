"""Refit on ONNX Runtime's CPU provider, from the job to the command."""

import subprocess
import sys
import threading
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import enginetune
from enginetune.api.errors import CandidateError, InvalidInputsError, InvalidSpecError
from enginetune.api.spec import Refit
from enginetune.backends.onnxruntime.sessions import CpuSession
from enginetune.runtime.refit.trace import chosen_weights, refit_of_parts
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from tests.backend_contract import images
from tests.builders import assert_close, candidate, context_for, original, quick_job, tuning_context
from tests.doubles.foreign_tensor import ForeignTensor
from tests.models import Net, tensor, write_model
from tests.refit_contract import RefitContract, new_weights, with_weights
from tests.unit.graph.networks import CPU


class TestExact(RefitContract):
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_parameters_of_pytorch_are_taken(self, engine, answers_like, dtype):
        torch = pytest.importorskip("torch")
        given = {name: torch.from_numpy(array).to(getattr(torch, dtype)) for name, array in new_weights(0).items()}
        engine.refit({name: torch.nn.Parameter(tensor) for name, tensor in given.items()})
        answers_like({name: tensor.float().numpy() for name, tensor in given.items()})

    def test_a_weight_on_a_gpu_is_refused(self, engine):
        with pytest.raises(InvalidInputsError, match="this engine is on the CPU"):
            engine.refit({"y_b": ForeignTensor(np.zeros(10, np.float32))})


class TestThroughCasts(RefitContract):
    precision = "fp16"
    options = {"pin_dimensions": "1"}

    @pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
    @pytest.mark.parametrize("beside", [0, np.inf, -np.inf])
    @pytest.mark.parametrize("bad", [1e6, -1e6, np.nan])
    def test_a_weight_too_large_for_the_engines_type_is_refused(self, engine, bad, beside, dtype):
        engine.refit({"y_b": np.array([beside, *[1] * 9], dtype)})
        with pytest.raises(InvalidInputsError, match="the engine's float16 cannot"):
            engine.refit({"y_b": np.array([beside, bad, *[1] * 8], dtype)})


def test_a_refit_without_effect_fails_the_gate(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuSession, "refit", lambda *_: None)
    context = tuning_context("control_cnn", tmp_path, refit={})
    result = Evaluator(context).evaluate(messages.Evaluate(candidate=candidate(), seconds=0.1))
    assert result.accuracy.worst(context.spec.accuracy)[0] > 1


def test_a_rewrite_that_computes_with_a_refittable_weight_is_noticed(tmp_path):
    context = tuning_context("control_cnn", tmp_path, refit={"weights": ["y_w"]})
    with pytest.raises(CandidateError, match="could not be refitted"):
        Builder(context).build(candidate("int8"))


def test_what_the_graph_computes_from_a_refittable_weight_follows_a_refit(tmp_path):
    n = Net("tied")
    table, one = n.weight("table", (6, 6), 1), n.const("one", np.ones(1))
    n.op("Mul", [n.op("MatMul", ["x", table], "embedded"), n.op("Add", [n.weight("gain", (6,), 1), one], "more")], "h")
    n.op("MatMul", ["h", n.op("Transpose", [table], "head")], "y")
    graph = n.build([tensor("x", ["batch", 6])], [tensor("y", ["batch", 6])])
    builder = Builder(context_for(graph, tmp_path, CPU, refit={"weights": ["table", "gain"]}))
    with builder.open(builder.build(candidate(pin_dimensions="1"))) as engine:
        engine.refit({"table": (new := np.arange(36, dtype="f4").reshape(6, 6)), "gain": np.full(6, 2, "f4")})
        assert_close(engine.run({"x": np.ones((1, 6), "f4")}), {"y": 3 * new.sum(0, keepdims=True) @ new.T})


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    context = tuning_context("control_cnn", tmp_path, refit={"weights": ["c1w"]})
    with pytest.raises(InvalidSpecError, match="no weight matches 'c1w'; did you mean c1_w"):
        refit_of_parts(context.spec.refit, context.model)


def test_a_pattern_that_names_no_weight_takes_those_of_the_nodes_that_it_names(tmp_path):
    model = onnx.load(write_model("control_cnn", tmp_path))
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    first.name = "/stem/Conv"
    onnx.save(model, tmp_path / "named.onnx")
    assert chosen_weights(Refit(weights=["/stem/*"]), tmp_path / "named.onnx") == first.input[1:]


def test_an_engine_with_fixed_weights_says_so(tmp_path):
    builder = Builder(tuning_context("control_cnn", tmp_path))
    with pytest.raises(InvalidInputsError, match=r"Tune the model again with spec\.refit"):
        builder.open(builder.build(candidate())).refit(new_weights(0))


def test_the_command_makes_new_engines_and_leaves_the_old_one(tmp_path):
    model = write_model("control_cnn", tmp_path)
    job = quick_job(model, trials=1, refit={"weights": ["c1_w", "y_*"], "maxTime": "10s"})
    best = enginetune.tune(job, output=tmp_path / "out").targets[0].best
    assert best.refit.weights == 3
    assert best.refit.slowdown.low <= best.refit.slowdown.high

    def refit(engine, weights, label):
        command = [sys.executable, "-m", "enginetune", "refit", engine, weights, "--output", tmp_path / label]
        return subprocess.run(command, capture_output=True, text=True), list((tmp_path / label).iterdir())

    safetensors.numpy.save_file(new_weights(1, "y_w"), tmp_path / "part.safetensors")
    done, (first,) = refit(best.uri, tmp_path / "part.safetensors", "first")
    assert "The accuracy of these weights is not known" in done.stdout
    changed = with_weights(model, new_weights(1, "y_w"), tmp_path / "changed.onnx")
    assert_close(enginetune.load(first).run(images(3)), original(changed, images(3)))

    whole = with_weights(model, new_weights(2), tmp_path / "whole.onnx")
    done, (second,) = refit(first, whole, "second")
    assert "Checked against" in done.stdout
    assert_close(enginetune.load(second).run(images(3)), original(whole, images(3)))

    beyond = with_weights(model, {"c2_b": np.ones(32, np.float32)}, tmp_path / "beyond.onnx")
    done, written = refit(best.uri, beyond, "third")
    assert (done.returncode, written) == (3, [])
    assert "changed more than the refittable weights" in done.stderr
    assert_close(enginetune.load(best.uri).run(images(3)), original(model, images(3)))


def test_an_interrupted_refit_gives_its_lanes_back(tmp_path, monkeypatch):
    builder = Builder(tuning_context("control_cnn", tmp_path, refit={}))
    build = builder.build(candidate(concurrency=2))
    engine, weight = builder.open(build), build.weight_map.weights[0]
    takes = iter([engine._pool.take, mock.Mock(side_effect=KeyboardInterrupt)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(engine._pool, "take", lambda: next(takes)())
        engine.refit({weight.name: np.zeros(weight.shape, np.float32)})

    closing = threading.Thread(target=engine.close, daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive()
