"""A row's answer does not depend on the rows beside it, in any precision that a CPU can run."""

import functools

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.spec import DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.backends.inductor.program import Draft
from enginetune.backends.inductor.tensors import from_array, to_array
from enginetune.device.discover import describe
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.search.space_builder import build_space
from tests.builders import candidate, original
from tests.models import mlp
from tests.preparing import Preparer
from tests.unit.graph.networks import Encoder, images, recipe, residual_network, rewrite, sentences, vectors

ROWS = 4
MODELS = {
    "dense": (lambda: mlp("rows"), vectors),
    "convolutional": (residual_network, images),
    "transformer": (lambda: Encoder("sdpa").model(), functools.partial(sentences, tokens=12)),
}
ENGINES = [
    candidate("fp32", ROWS, fuse_transformer="1"),
    *(candidate("int8", ROWS, quantization=way) for way in ("dynamic", "balanced", "static")),
    *(candidate(precision, ROWS, 1, "openvino") for precision in ("fp32", "bf16", "int8")),
    # A GPU's graphs, as Inductor lowers them.
    *(candidate(precision, ROWS, 1, "inductor") for precision in ("fp16", "bf16", "int8", "fp8")),
]


@pytest.fixture(scope="module", params=MODELS)
def prepared(request, tmp_path_factory):
    make, examples = MODELS[request.param]
    prepare = Preparer(folder := tmp_path_factory.mktemp("rows"))
    context = TuningContext(prepare(make(), samples=examples(48)), prepare.spec("m"), describe(DeviceKind.CPU), folder)
    return context, examples


def runner(context, chosen):
    if chosen.backend != "inductor":
        if chosen.precision not in build_space(context).branches[chosen.backend].precisions:
            pytest.skip(f"this CPU has no {chosen.precision}")
        builder = Builder(context)
        engine = builder.open(builder.build(chosen))
        return lambda inputs: engine.run(inputs)["y"]
    graph = rewrite(context.model, recipe(chosen.precision, batch_size=ROWS), context.folder / "drafts", "inductor")
    draft = Draft(ir.load(graph.path), {}, torch.device("cpu"))
    return lambda inputs: to_array(draft.run([from_array(inputs[name]) for name in draft.input_types])[0])


@pytest.mark.parametrize("chosen", ENGINES, ids=str)
def test_a_row_keeps_its_answer_whatever_is_beside_it(prepared, chosen):
    context, examples = prepared
    run, usual = runner(context, chosen), examples(ROWS, seed=1)
    expected = run(usual)

    @settings(max_examples=15)
    @given(st.integers(0, ROWS - 1), st.integers(2, 99), st.sampled_from([0, 1, -30, 1e4, 1e30, np.inf, np.nan]))
    def holds(row, seed, factor):
        others = examples(ROWS, seed=seed)
        with np.errstate(all="ignore"):
            others |= (
                {"x": others["x"] * np.float32(factor)} if "x" in others else {"mask": others["mask"] * (factor > 0)}
            )
        for name, array in others.items():
            array[row] = usual[name][row]
        np.testing.assert_allclose(run(others)[row], expected[row], atol=1e-6)

    holds()


@pytest.mark.parametrize("leak", [lambda x: 1e-4 * np.nanmax(np.abs(x[np.isfinite(x)])), lambda x: 0 * x.sum()])
def test_the_accuracy_check_fails_an_engine_that_leaks_under_any_limit(tmp_path, leak):
    model = Preparer(tmp_path)(mlp("rows"))
    check = AccuracyCheck(model, Purpose.SEARCH)
    report = check.check((lambda inputs: {"y": original(model.path, inputs)["y"] + leak(inputs["x"])}, ROWS))
    assert "changes with an extreme row" in report.worst(AccuracyLimits(max_relative_error=1e9))[1]
