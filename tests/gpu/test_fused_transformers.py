"""Fused transformers in the GPU's own fp16 arithmetic, which a CPU does not reproduce."""

import pytest

from enginetune.backends.context import TuningContext
from enginetune.tuning.measure.builder import Builder
from tests.builders import candidate
from tests.preparing import Preparer
from tests.unit.graph.networks import Encoder, error, run, sentences


@pytest.mark.parametrize("style", ["eager", "causal"])
@pytest.mark.parametrize("packing", [[], ["pack_projections"]])
def test_a_fused_encoder_honours_a_mask_with_holes(tmp_path, gpu, style, packing):
    prepare, graph, dims = Preparer(tmp_path), Encoder(style).model(), {"tokens": 16}
    model = prepare(graph, dims=dims)
    builder = Builder(TuningContext(model, prepare.spec(graph, dims=dims), gpu, prepare.folder()))
    options = dict.fromkeys(["pin_dimensions", "fuse_transformer", "enable_cuda_graph", *packing], "1")

    with builder.open(builder.build(candidate("fp16", 4, **options))) as engine:
        for inputs in (sentences(4, 16, seed) for seed in range(2)):
            assert error(engine.run(inputs)["y"], run(model.path, inputs)) < 0.005
