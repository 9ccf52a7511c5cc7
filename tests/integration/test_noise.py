"""A model that draws its own noise: its values are compared with the noise fixed, and its engine still draws anew."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import enginetune
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import LoadRequest
from enginetune.backends.openvino import build as openvino_build
from enginetune.backends.options.shared import PIN_DIMENSIONS
from enginetune.backends.registry import backend
from enginetune.backends.rewriting.declarations import Pass, PassPhase
from enginetune.device.discover import describe
from enginetune.graph.ir.edit import Editor
from enginetune.model import examine
from enginetune.model.prepared import FIXED_NOISE_FILE
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure import builder
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.messages import Confirm, Evaluate, Export
from enginetune.tuning.prepared_store import inputs_digest
from tests.builders import candidate, context_for
from tests.models import tensor
from tests.traps import Chain

WIDTH = 64
CALL = {"x": np.random.default_rng(0).standard_normal((1, WIDTH), np.float32)}


def graph_of(net, inputs, outputs):
    return helper.make_graph(net.nodes, net.prefix, inputs, outputs, net.weights)


def in_a_branch(net, x):
    noisy, plain = Chain("noisy"), Chain("plain")
    then = graph_of(noisy, [], [tensor(noisy.Add(x, noisy.RandomNormalLike(x)), None)])
    otherwise = graph_of(plain, [], [tensor(plain.Neg(x), None)])
    return net.If(net.Less(net.ReduceMax(x, keepdims=0), 1e9), then_branch=then, else_branch=otherwise)


def loop(net, x, goes_on):
    body = Chain("body")
    noise = body.RandomUniformLike("sum")
    flag = helper.make_tensor_value_info
    outputs = [flag(goes_on(body, noise), TensorProto.BOOL, []), tensor(body.Add("sum", noise), [1, WIDTH])]
    inputs = [flag("round", TensorProto.INT64, []), flag("on", TensorProto.BOOL, []), tensor("sum", [1, WIDTH])]
    return net.Loop(5, True, x, body=graph_of(body, inputs, outputs))


def until_lucky(net, x):
    return loop(net, x, lambda body, noise: body.Less(body.ReduceMean(noise, keepdims=0), 0.5))


KINDS = {
    "RandomNormal": lambda net, x: net.Add(x, net.RandomNormal(shape=[1, WIDTH], mean=1.0, scale=2.0)),
    "RandomNormalLike": lambda net, x: net.Add(x, net.RandomNormalLike(x)),
    "RandomUniform": lambda net, x: net.Mul(x, net.RandomUniform(shape=[1, WIDTH], low=1.0, high=2.0)),
    "RandomUniformLike": lambda net, x: net.Mul(x, net.RandomUniformLike(x, seed=1.0)),
    "Bernoulli": lambda net, x: net.Mul(x, net.Bernoulli(net.Sigmoid(x))),
    "Multinomial": lambda net, x: net.Cast(net.Multinomial(x, sample_size=WIDTH), to=TensorProto.FLOAT),
    "Dropout": lambda net, x: net.Dropout(x, 0.3, True),
    "branch": in_a_branch,
    "loop": lambda net, x: loop(net, x, lambda body, _: body.Identity("on")),
}


def written(folder, noise=KINDS["RandomNormalLike"], rows=1):
    net = Chain()
    net.dense(net.Relu(noise(net, net.dense("x", WIDTH, WIDTH))), WIDTH, WIDTH, out="y")
    net.save(path := folder / "noisy.onnx", [tensor("x", [rows, WIDTH])], [tensor("y", [rows, WIDTH])])
    return path


def context_of(path, **fields):
    return context_for(path, path.parent, describe(DeviceKind.CPU), **fields)


def tried(context, chosen):
    return Evaluator(context).evaluate(Evaluate(candidate=chosen, seconds=0)).accuracy


def exported(context, chosen):
    folder = context.folder / "engine"
    built = Evaluator(context).export(Export(candidate=chosen, folder=folder)).built
    return Engine(LoadRequest(folder, built), context.model.info.signature, DeviceKind.CPU), folder


def assert_compared_and_right(accuracy, context):
    assert accuracy.worst(context.spec.accuracy)[0] <= 1, accuracy
    assert accuracy.summary("synthetic").relative_error < 1e-4


def test_the_published_engine_has_a_measured_error_and_draws_new_noise(tmp_path):
    status = enginetune.tune(written(tmp_path, rows="batch"), output=tmp_path, target="cpu", trials=2, progress=False)
    assert status.best.accuracy.relative_error < 1e-4
    assert "whose noise is fixed" in " ".join(status.model.notes)
    with enginetune.load(status.best.uri) as engine:
        assert not np.allclose(engine.run(CALL)["y"], engine.run(CALL)["y"], atol=0.1)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_noise_is_compared_and_stays_fresh(kind, name, tmp_path):
    context = context_of(written(tmp_path, KINDS[kind]))
    assert_compared_and_right(tried(context, candidate(backend=name)), context)
    with exported(context, candidate(backend=name))[0] as engine:
        assert len({engine.run(CALL)["y"].tobytes() for _ in range(3)}) == 3
        assert not engine.original_calls


def test_a_build_in_parts_is_compared_over_a_range_of_sizes(tmp_path, monkeypatch):
    context = context_of(written(tmp_path, rows="frames"), dims={"frames": {"min": 1, "opt": 8, "max": 200}})
    build = builder.Builder.build  # A draft runs the traced graph, and spares the compiler.
    monkeypatch.setattr(builder.Builder, "build", lambda self, chosen, **_: build(self, chosen, draft=True))
    assert_compared_and_right(tried(context, candidate(backend="inductor")), context)


def test_a_refittable_engine_is_compared_with_its_noise_fixed(tmp_path):
    context = context_of(written(tmp_path), refit={"weights": ["*"]})
    assert_compared_and_right(tried(context, candidate()), context)


def as_function(model):
    (node,) = [node for node in model.graph.node if node.op_type == "RandomNormalLike"]
    body = [helper.make_node(node.op_type, ["like"], ["noise"])]
    model.functions.append(helper.make_function("own", "Noise", ["like"], ["noise"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    node.domain, node.op_type = "own", "Noise"


def in_opset_9(model):
    model.opset_import[0].version = 9


@pytest.mark.parametrize("change", [as_function, in_opset_9])
def test_noise_is_fixed_in_a_function_and_in_an_old_opset(change, tmp_path):
    change(model := onnx.load(path := written(tmp_path)))
    onnx.save(model, path)
    context = context_of(path)
    assert_compared_and_right(tried(context, candidate()), context)


@pytest.mark.parametrize(("opset", "is_compared"), [(17, True), (13, False)])
def test_noise_that_may_be_empty_is_no_reason_to_refuse_a_model(opset, is_compared, tmp_path):
    net, shape = Chain(), [2, "frames"]
    net.Add("x", net.RandomNormalLike("x"), out="y")
    net.save(path := tmp_path / "noisy.onnx", [tensor("x", shape)], [tensor("y", shape)])
    (model := onnx.load(path)).opset_import[0].version = opset
    onnx.save(model, path)
    context = context_of(path, dims={"frames": {"min": 0, "opt": 40, "max": 64}})
    (output,) = tried(context, candidate()).outputs
    assert (not output.uncompared, output.problem) == (is_compared, None)


def spoil_rewrite(monkeypatch, operator, *constants):
    """Makes ONNX Runtime's pin_dimensions a rewrite that puts another node in place of the Relu."""

    def spoil(graph, _):
        editor = Editor(graph)
        (node,) = editor.nodes("Relu")
        others = [editor.constant(np.array(each, np.float32), "bound") for each in constants]
        editor.replace(node.outputs[0], editor.add(node, operator, node.inputs[0], *others))
        editor.finish()
        return 1

    rewrites = replace(backend("onnxruntime").rewrites, passes=(Pass(spoil, PassPhase.SHAPES, (PIN_DIMENSIONS,)),))
    honest = builder.rewriter_for
    monkeypatch.setattr(builder, "rewriter_for", lambda *given: replace(honest(*given), rewrites=rewrites))
    return candidate(pin_dimensions="1")


def test_a_wrong_rewrite_behind_the_noise_fails_its_trial_and_the_final_check(tmp_path, monkeypatch):
    context, wrong = context_of(written(tmp_path)), spoil_rewrite(monkeypatch, "Softplus")
    engine, folder = exported(context, wrong)
    engine.close()
    confirmed = Evaluator(context).confirm(Confirm(built=wrong, folder=folder, seconds=0)).accuracy
    for accuracy in (tried(context, wrong), confirmed):
        excess, violation = accuracy.worst(context.spec.accuracy)
        assert excess > 10
        assert "output 'y' has a relative error" in violation


def test_a_call_that_would_overflow_behind_the_noise_goes_to_the_original(tmp_path, monkeypatch):
    context, saturating = context_of(written(tmp_path)), spoil_rewrite(monkeypatch, "Clip", 0, 50)
    assert_compared_and_right(tried(context, saturating), context)
    with exported(context, saturating)[0] as engine:
        engine.run(CALL)
        assert not engine.original_calls
        assert engine.run({"x": 1000 * CALL["x"]})["y"].std() > 300
        assert engine.original_calls == 1


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_engine_that_repeats_its_noise_is_rejected(concurrency, tmp_path, monkeypatch):
    monkeypatch.setattr(openvino_build, "draws_noise", lambda _: False)
    # OpenVINO takes this negation for a constant.
    context = context_of(written(tmp_path, lambda net, x: net.Add(x, net.Neg(net.RandomUniform(shape=[1, WIDTH])))))
    _, violation = tried(context, candidate(concurrency=concurrency, backend="openvino")).worst(context.spec.accuracy)
    assert violation == "output 'y' is the same in every call, where the original draws new noise"


def test_an_openvino_engine_draws_normal_noise_of_the_right_spread(tmp_path):
    net, shape = Chain(), [4096, WIDTH]
    net.Add(net.MatMul("x", net.noise(WIDTH, WIDTH)), net.RandomNormalLike("x"), out="y")
    net.save(path := tmp_path / "noisy.onnx", [tensor("x", shape)], [tensor("y", shape)])
    own = builder.Builder(context_of(path))
    with own.open(own.build(candidate(backend="openvino"))) as engine:
        noise = engine.run({"x": np.zeros(shape, np.float32)})["y"]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)


def test_a_dropout_that_is_not_training_is_left_as_it_is(tmp_path):
    def switched_off(net, x):
        return net.Dropout(x, 0.3, net.Constant(value=helper.make_tensor("off", TensorProto.BOOL, [], [False])))

    context = context_of(written(tmp_path, switched_off))
    assert "Where" not in context.model.info.facts.operators
    assert not builder.Builder(context).build(candidate(backend="openvino")).programs.parts


def test_no_error_is_stated_where_the_noise_cannot_be_fixed(tmp_path):
    status = enginetune.tune(written(tmp_path, until_lucky), output=tmp_path, target="cpu", trials=1, progress=False)
    assert "relativeError" not in status.best.accuracy.to_wire()
    assert "no error measured" in repr(status)
    assert "only rank, type and finiteness" in " ".join(status.model.notes)
    report = next(tmp_path.rglob("report.html")).read_text()
    assert "<b>unknown</b>" in report
    assert "not compared" in report


def test_a_model_that_was_prepared_without_fixed_noise_keeps_its_study_and_still_passes(tmp_path, monkeypatch):
    new = context_of(written(tmp_path, rows="batch")).model
    monkeypatch.setattr(examine, "fixed_reference", lambda *_: None)
    (folder := tmp_path / "old").mkdir()
    old = context_of(written(folder, rows="batch"))
    assert not (old.model.folder / FIXED_NOISE_FILE).exists()
    assert (inputs_digest(old.model), old.model.path.read_bytes()) == (inputs_digest(new), new.path.read_bytes())
    (output,) = tried(old, candidate()).outputs
    assert (output.uncompared, output.problem) == (True, None)
