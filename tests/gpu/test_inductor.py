"""The contracts for Inductor on a GPU, and whole networks compiled in each precision."""

import pytest

from enginetune.backends.context import TuningContext
from enginetune.backends.registry import backend
from enginetune.runtime.inspector import Inspector
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Builder, request_for
from enginetune.tuning.measure.evaluator import Evaluator
from tests.builders import candidate
from tests.gpu import test_onnxruntime_cuda, test_onnxruntime_refit
from tests.integration import test_inductor
from tests.preparing import Preparer
from tests.unit.graph.networks import Encoder, error, images, residual_network, run, sentences

pytestmark = pytest.mark.usefixtures("shared_programs")
CAPTURED = {"enable_cuda_graph": "1", "overlap_launches": "1"}


class TestContract(test_inductor.InductorContract, test_onnxruntime_cuda.TestDefaults):
    backend, options = "inductor", CAPTURED


class TestRefit(test_onnxruntime_refit.TestExact):
    backend, precision, options = "inductor", "fp16", CAPTURED


def context_for(graph, tmp_path, gpu, samples, **inputs):
    prepare = Preparer(tmp_path)
    inputs["samples"] = samples
    return TuningContext(prepare(graph, **inputs), prepare.spec(graph, **inputs), gpu, tmp_path)


@pytest.mark.parametrize(
    ("style", "precision", "limit"), [("eager", "fp16", 0.005), ("bmm", "fp16", 0.005), ("sdpa", "bf16", 0.03)]
)
def test_an_encoder_takes_any_length_in_its_range_and_any_mask(tmp_path, gpu, style, precision, limit):
    dims = {"tokens": {"min": 1, "opt": 16, "max": 24}}
    context = context_for(Encoder(style).model(), tmp_path, gpu, sentences(16, 16), dims=dims)
    builder = Builder(context)
    with builder.open(builder.build(candidate(precision, 4, 1, "inductor", **CAPTURED))) as engine:
        assert bool(Inspector(engine).session.waiting_kernels) == (gpu.capability >= (9, 0))
        for tokens in (16, 1, 24, 7, 16):
            inputs = sentences(4, tokens, seed=tokens)
            inputs["mask"][2] = 0
            assert error(engine.run(inputs)["y"], run(context.model.path, inputs)) < limit, tokens


@pytest.mark.parametrize("graph", [Encoder("eager").model, residual_network])
def test_a_dynamic_batch_takes_any_rows_unpadded(tmp_path, gpu, graph):
    test_inductor.check_dynamic_batch(graph(), tmp_path, gpu, "fp16", 0.005, **CAPTURED)


@pytest.mark.parametrize(("scales", "tokens"), [("tensor", 16), ("row", {"min": 1, "opt": 16, "max": 24})])
@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.08), ("fp8", 0.15)])
def test_an_encoder_runs_in_eight_bits(tmp_path, gpu, precision, limit, scales, tokens):
    context = context_for(Encoder("causal").model(), tmp_path, gpu, sentences(64, 16), dims={"tokens": tokens})
    own = candidate(precision, 4, 1, "inductor", eight_bit_layers="all", scales=scales)
    result = Evaluator(context).evaluate(messages.Evaluate(candidate=own, seconds=0.1))
    assert result.precision == precision
    assert 0.005 < result.accuracy.outputs[0].relative_error < limit


def test_layer_times_have_the_names_of_the_models_nodes(tmp_path, gpu):
    context = context_for(residual_network(), tmp_path, gpu, images(16))
    layers = Evaluator(context).profile(messages.Profile(candidate=candidate("fp16", 4, 1, "inductor"))).layers
    assert {"stem", "first_wide", "second_out", "y"} <= {layer.name for layer in layers if layer.ms > 0}


def test_layers_are_timed_in_both_precisions_under_the_same_names(tmp_path, gpu):
    context = context_for(Encoder("causal").model(), tmp_path, gpu, sentences(16, 16), dims={"tokens": 16})
    builder, timed = Builder(context), []
    for own in (candidate(precision, 4, 1, "inductor") for precision in ("int8", "fp16")):
        timed.append(backend("inductor").time_layers(request_for(context, builder.rewrite(own), own)))
    assert {each.nodes for each in timed[0]} == {each.nodes for each in timed[1]}
    assert any(each.is_quantized for each in timed[0])
    assert all(each.microseconds > 0 for each in (*timed[0], *timed[1]))
