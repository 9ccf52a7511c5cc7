"""Every rewrite that is offered, on every hard model, and from several processes."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

from enginetune.api.spec import Precision
from enginetune.model.prepared import Purpose
from tests.preparing import Preparer
from tests.unit.graph.networks import CPU, GPU, Encoder, branch, error, images, recipe, residual_network, rewrite

HARD_MODELS = {
    "contrib_op": {},
    "control_cnn": {},
    "control_flow": {},
    "external_data": {},
    "fixed_batch": {},
    "multi_dynamic_axes": {"dims": {"height": 16, "width": {"min": 8, "opt": 16, "max": 32}}},
    "scalar_inputs": {"values": {"k": 3, "temperature": 0.7, "normalise": False}},
    "token_ids": {"dims": {"seq": {"min": 4, "opt": 16, "max": 64}}},
}
LIMITS = {Precision.FP32: 1e-5, Precision.FP16: 0.01, Precision.INT8: 0.1}


@pytest.mark.parametrize("name", HARD_MODELS)
def test_each_first_try_keeps_the_interface_and_the_results(tmp_path, name):
    prepare, fields = Preparer(tmp_path), {**HARD_MODELS[name], "search": {"precisions": list(LIMITS)}}
    model, spec = prepare(name, **fields), prepare.spec(name, **fields)
    built = set()

    for device in (CPU, GPU):
        found, _ = branch(model, spec, device)
        options = {option.name: option.first_guess or option.values[-1] for option in found.options}
        for precision in LIMITS.keys() & set(found.precisions):
            graph = rewrite(model, recipe(precision, device=device, batch_size=1, **options), tmp_path / "cache")
            session, example = ort.InferenceSession(graph.path), model.examples(Purpose.SEARCH)[0]
            narrow = {value.name for value in session.get_inputs() if value.type == "tensor(float16)"}
            inputs = {k: v.astype(np.float16) if k in narrow else v for k, v in example.inputs.items()}

            assert [value.name for value in session.get_inputs()] == list(example.inputs)
            assert [value.name for value in session.get_outputs()] == list(example.outputs)
            assert error(session.run(None, inputs)[0], next(iter(example.outputs.values()))) < LIMITS[precision]
            built.add(graph.precision)

    assert {Precision.FP32, Precision.FP16} <= built


REWRITE = """
import hashlib, sys
from pathlib import Path
from enginetune.graph.recipe import Recipe
from tests.unit.graph.networks import rewrite
from enginetune.model.prepared import PreparedModel

for folder in sys.argv[3:]:
    path = rewrite(PreparedModel.open(Path(folder)), Recipe.model_validate_json(sys.argv[1]), Path(sys.argv[2])).path
    print([(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in sorted(path.parent.iterdir())])
"""


def test_processes_that_share_a_cache_or_do_not_get_the_same_bytes(tmp_path):
    prepare = Preparer(tmp_path)
    models = [prepare(residual_network(), samples=images(6)), prepare(Encoder("sdpa").model(), dims={"tokens": 8})]
    wanted = recipe("fp16", pin_dimensions=1, fuse_transformer=1, pack_projections=1, reshape_stem=1)

    processes = [
        subprocess.Popen(
            [sys.executable, "-c", REWRITE, wanted.to_json(), tmp_path / cache, *(model.folder for model in models)],
            env={**os.environ, "PYTHONHASHSEED": str(seed)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for seed, cache in enumerate(["shared", "shared", "own"])
    ]
    [printed] = {process.communicate()[0] for process in processes}

    assert [process.returncode for process in processes] == [0, 0, 0]
    assert printed.count("model.onnx_data") == 2
