"""A repair spends the allowed error where that buys most time. The profiles are real here, and their times made up."""

import pytest

from enginetune.api.figures import LayerTime
from enginetune.api.spec import DeviceKind
from enginetune.backends.rewriting.savings import costs_of_keeping, saved_in_profiles
from enginetune.device.discover import describe
from enginetune.tuning.measure import evaluator, messages
from enginetune.tuning.measure.builder import Builder, recipe_of, rewriter_for
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.layer_times import LayerTimes
from tests.builders import candidate, context_for
from tests.models import Net, tensor
from tests.unit.graph.networks import Encoder, images, residual_network, sentences, vectors

INT8 = {
    "dynamic": candidate("int8"),
    "static": candidate("int8", quantization="static"),
    "openvino": candidate("int8", backend="openvino"),
}


def on_cpu(model, folder, **fields):
    return context_for(model, folder, describe(DeviceKind.CPU), **fields)


def lowered_nodes(context, chosen):
    lowering = rewriter_for(context, chosen).lowering(recipe_of(context, chosen))
    return (graph := lowering.stage.load()), lowering.candidates(graph)


def make_up_times(monkeypatch, kept_ms):
    """A kernel takes no time in the lower precision, and else what `kept_ms` says of its name."""
    measured = LayerTimes.of

    def layer_times(self, build, _):
        return [each.replace(ms=kept_ms(each.name) if build.candidate.keep else 0) for each in measured(self, build)]

    monkeypatch.setattr(LayerTimes, "of", layer_times)


@pytest.fixture
def chain(tmp_path):
    """Its two layers have as many multiplications, and about the same error."""
    n = Net("chain")
    n.op("MatMul", ["x", n.weight("v", (64, 96), 1 / 8)], "widen")
    n.op("MatMul", [n.op("Sin", ["widen"], "curve"), n.weight("w", (96, 64), 1 / 8)], "narrow")
    n.op("Sin", ["narrow"], "y")
    model = n.build([tensor("x", ["batch", 64])], [tensor("y", ["batch", 64])])
    return on_cpu(model, tmp_path, samples=vectors(96))


def repaired(context, chosen, monkeypatch):
    """Returns the nodes that a repair keeps, if keeping any one would do."""
    monkeypatch.setattr(Evaluator, "_excess", lambda *_: 0.5)
    return Evaluator(context).repair(messages.Repair(candidate=chosen, seconds=600)).keep


@pytest.mark.parametrize("kind", INT8)
@pytest.mark.parametrize("cheap", ["widen", "narrow"])
def test_of_two_layers_a_repair_keeps_the_one_that_saves_less(chain, monkeypatch, kind, cheap):
    make_up_times(monkeypatch, lambda name: 1 if name.startswith(cheap) else 20)

    assert repaired(chain, INT8[kind], monkeypatch) == (cheap,)


def test_a_repair_goes_on_without_a_profile(chain, monkeypatch, caplog):
    def fault(*_):
        raise OSError("no trace")

    monkeypatch.setattr(LayerTimes, "of", fault)

    assert len(repaired(chain, INT8["dynamic"], monkeypatch)) == 1
    assert "could not be timed" in caplog.text


def test_no_profile_starts_once_its_share_of_the_time_is_over(chain, monkeypatch):
    profiled = []
    monkeypatch.setattr(evaluator, "_SHARE_FOR_TIMING", 0)
    monkeypatch.setattr(LayerTimes, "of", lambda *arguments: profiled.append(arguments))

    assert len(repaired(chain, INT8["dynamic"], monkeypatch)) == 1
    assert not profiled


@pytest.mark.parametrize("kind", INT8)
@pytest.mark.parametrize("model", ["encoder", "residual"])
def test_every_layer_is_found_in_the_runtime_s_profiles(tmp_path, monkeypatch, kind, model):
    if model == "encoder":
        context = on_cpu(Encoder("eager").model(), tmp_path, samples=sentences(40, 8), dims={"tokens": 8})
    else:
        context = on_cpu(residual_network(), tmp_path, samples=images(12))
    graph, nodes = lowered_nodes(context, INT8[kind])
    make_up_times(monkeypatch, lambda _: 1)

    saved = LayerTimes(context, Builder(context)).saved(INT8[kind], float("inf"), graph, nodes)

    assert {name for name, ms in saved.items() if ms > 0} == {node.name for node in nodes}


def profile(**times):
    return [LayerTime(name=name, operator="MatMul", ms=ms) for name, ms in times.items()]


def test_equal_layers_share_a_median_and_joined_layers_their_kernel(tmp_path):
    n = Net("layers")
    for source, name in zip("xab", "abc", strict=True):
        n.op("MatMul", [source, n.weight(f"{name}_weight", (64, 64), 1 / 8)], name)
    parts = [n.op("MatMul", ["c", n.weight(f"w{width}", (64, width), 1 / 8)], f"to{width}") for width in (16, 48)]
    n.op("Concat", parts, "y", axis=-1)
    context = on_cpu(n.build([tensor("x", ["batch", 64])], [tensor("y", ["batch", 64])]), tmp_path)
    lowered, kept = profile(a=1, b=90, c=1, to16=2), profile(a=3, b=3, c=3, to16=4, to48=6)

    saved = saved_in_profiles(*lowered_nodes(context, INT8["dynamic"]), lowered, kept)

    assert saved == {"a": 2, "b": 2, "c": 2, "to16": 2, "to48": 6}


def test_a_layer_without_a_time_goes_by_its_multiplications_and_none_is_free(chain):
    graph, nodes = lowered_nodes(chain, INT8["dynamic"])

    assert costs_of_keeping(graph, nodes, {"widen": 3}) == pytest.approx({"widen": 3, "narrow": 3})
    assert costs_of_keeping(graph, nodes, {"widen": -1, "narrow": 0}) == costs_of_keeping(graph, nodes, {})
    assert 0 < costs_of_keeping(graph, nodes, {"widen": -1, "narrow": 3})["widen"] < 0.3
