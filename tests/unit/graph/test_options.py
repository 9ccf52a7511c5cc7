"""Every option of every back end's rewrites changes the graph, and is dropped where it does not."""

import numpy as np
import onnx
import pytest

from enginetune.backends.context import TuningContext
from enginetune.backends.options.option import OptionStage, resolve
from enginetune.backends.registry import backend, backend_names
from tests.builders import spec
from tests.preparing import Preparer
from tests.unit.graph.networks import (
    CPU,
    GPU,
    Encoder,
    branch,
    images,
    layers,
    recipe,
    residual_network,
    rewrite,
    spiky,
)
from tests.unit.graph.test_experts import mixture

SETTINGS = [
    (name, option, value)
    for name in backend_names()
    for option in backend(name).options.values()
    if option.stage is OptionStage.GRAPH
    for value in option.takes.listed
    if value != option.default
]


def decoder():
    """Attention with a cache and no mask."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        decoder (float[batch, tokens, 128] x, float[batch, 16, past, 8] "past.k", float[batch, 16, past, 8] "past.v")
            => (float[batch, 16, tokens, 8] y, float[batch, 16, ?, 8] "present.k", float[batch, 16, ?, 8] "present.v")
            <int64[4] heads = {0, 0, 16, 8}> {
            projected = MatMul(x, w)
            split = Reshape(projected, heads)
            q = Transpose<perm = [0, 2, 1, 3]>(split)
            "present.k" = Concat<axis = 2>("past.k", q)
            v = Tanh(q)
            "present.v" = Concat<axis = 2>("past.v", v)
            swapped = Transpose<perm = [0, 1, 3, 2]>("present.k")
            scores = MatMul(q, swapped)
            weights = Softmax<axis = -1>(scores)
            y = MatMul(weights, "present.v")
        }""")
    weight = np.random.default_rng(0).normal(0, 0.05, (128, 128)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    prepare = Preparer(tmp_path_factory.mktemp("models"))
    ragged = prepare(Encoder("causal").model(pooled=True), dims={"tokens": {"min": 1, "opt": 8, "max": 16}})
    return [
        prepare(Encoder("sdpa").model(), dims={"tokens": 8}),
        prepare(residual_network(), samples=images(6)),
        prepare(layers(64, ["batch", 5]), samples={"x": spiky(200, 5, 64)}),
        ragged,
        prepare(mixture({})),
        prepare(
            decoder(),
            dims={"tokens": {"min": 1, "opt": 1, "max": 4}, "past": {"min": 0, "opt": 4, "max": 8}},
            state={"past.*": "present.*"},
        ),
    ]


def content(graph):
    model = onnx.load(graph.path)
    return model.graph.SerializeToString()


@pytest.mark.parametrize(("name", "option", "value"), SETTINGS, ids=[f"{n}.{o.name}={v}" for n, o, v in SETTINGS])
def test_turning_an_option_on_changes_the_graph(models, cache, name, option, value):
    named = {name: {option.name: [option.default, value]}} if option.searched_with is None else {}
    job, changed = spec(search={"precisions": ["fp32", "fp16", "int8", "int4-weights"], "options": named}), []
    for model in models:
        for device in (each for each in (GPU, CPU) if each.kind in backend(name).devices):
            offered = branch(model, job, device, name)[0]
            if option.name not in {axis.name for axis in offered.options}:
                continue
            precision = next(each for each in offered.precisions if each in (option.precisions or [each]))
            needs = {o.name: v for o, v in resolve(option.needs, TuningContext(model, job, device, cache)).items()}
            needs |= {"batch_size": None} if option.name == "pack_tokens" else {}
            off = rewrite(model, recipe(precision, device=device, **needs), cache, name)
            on = rewrite(model, recipe(precision, device=device, **needs, **{option.name: value}), cache, name)
            assert (content(on) == content(off)) == (option.name in on.ineffective)
            changed.append(option.name not in on.ineffective)
    assert any(changed)


def test_options_that_find_nothing_to_do_leave_the_original_graph(prepare, cache):
    model = prepare("control_cnn")
    graph = rewrite(model, recipe(fuse_transformer=1, pack_projections=1), cache)
    assert (graph.path, graph.ineffective) == (model.path, ("fuse_transformer", "pack_projections"))


def test_recipes_share_the_phases_that_they_have_in_common(models, cache):
    def stages(*arguments, **options):
        rewrite(models[0], recipe(*arguments, fuse_transformer=1, pin_dimensions=1, **options), cache)
        return sum(entry.is_dir() for entry in cache.iterdir())

    assert [stages(batch_size=1), stages(batch_size=2), stages("tf32", batch_size=2), stages("fp16")] == [2, 3, 3, 5]
