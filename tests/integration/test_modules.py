"""A torch.nn.Module is tuned as it is, and its engine has the names of its arguments and outputs."""

import collections
import dataclasses

import numpy as np
import pytest
import torch

import enginetune
from enginetune.api.errors import InvalidModelError, InvalidSamplesError, InvalidSpecError
from enginetune.model.loading.output_names import named_tensors
from enginetune.model.torch_module.export import export_module
from tests.preparing import Preparer


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = torch.nn.Embedding(50, 8), torch.nn.Linear(11, 3)
        self.norm, self.dropout = torch.nn.BatchNorm1d(11), torch.nn.Dropout(0.5)

    def forward(self, tokens, mask, features, *, scale=1.0, unused=None):
        pooled = (self.words(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        joined = self.dropout(self.norm(torch.cat([pooled, features], 1)))
        return {"scores": scale * self.head(joined), "features": joined, "nothing": None}


def call(rows, length):
    tensors = {"tokens": torch.randint(50, (rows, length)), "mask": torch.ones(rows, length, dtype=torch.int64)}
    return tensors | {"features": torch.randn(rows, 3)}


def test_a_module_in_training_gives_an_engine_with_its_names_and_is_left_alone(tmp_path):
    module = Scorer()
    samples = [call(4, length) | {"scale": 2.0} for length in (5, 9, 12, 7)]
    state = torch.get_rng_state()
    brief = {
        "output": tmp_path,
        "target": "cpu",
        "backends": "onnxruntime",
        "trials": 1,
        "time": "5s",
        "progress": False,
    }
    status = enginetune.tune(module, samples=samples, **brief)
    assert module.training
    assert not module.norm.num_batches_tracked
    assert torch.equal(state, torch.get_rng_state())
    inputs = call(7, 30)
    with enginetune.load(status.best.uri) as engine:
        got = engine.run({name: tensor.numpy() for name, tensor in inputs.items()})
    expected = module.eval()(**inputs, scale=2.0)
    assert list(got) == ["scores", "features_output"]
    np.testing.assert_allclose(got["scores"], expected["scores"].detach(), atol=1e-5)
    assert status.model.name == "Scorer"
    for shown in (repr(status), str(status), status._repr_html_()):
        assert "p50 ms" in shown
        assert "TargetStatus(" not in shown
    assert enginetune.tune(module, samples=samples, **brief).best.uri == status.best.uri


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 3))


X = torch.randn(24, 8, generator=torch.Generator().manual_seed(0))
PAIRS = torch.utils.data.TensorDataset(X, network()(X).argmax(1))


@pytest.mark.parametrize(
    ("module", "samples", "has_labels"),
    [
        (network(), X.double().numpy(), False),
        (network().bfloat16(), torch.utils.data.DataLoader(PAIRS, batch_size=5), True),
        (torch.nn.DataParallel(network()), PAIRS, True),
    ],
    ids=["an array", "a loader", "a data set"],
)
def test_samples_come_as_pytorch_has_them(tmp_path, module, samples, has_labels):
    calls = export_module(module, samples, tmp_path / "model.onnx", {}, ["label"])
    np.testing.assert_array_equal(np.concatenate([each["input"] for each in calls]), X)
    assert ("label" in calls[0]) == has_labels
    signature = Preparer(tmp_path)(str(tmp_path / "model.onnx")).info.signature
    assert [spec.form for spec in signature.inputs] == ["float32[batch_size, 8]"]
    assert [spec.name for spec in signature.outputs] == ["output"]


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({}, InvalidSamplesError, "needs samples.* in samples="),
        ({"samples": [{"x": X}]}, InvalidSamplesError, "lacks input"),
        ({"samples": X[:, :5]}, InvalidSamplesError, r"does not run on the first sample \(input \[24, 5\]\)"),
        ({"samples": ["a text"]}, InvalidSamplesError, "save_pretrained"),
        ({"samples": [X, X[0]]}, InvalidSamplesError, "Sample 1 differs"),
        ({"samples": X, "trails": 3}, InvalidSpecError, "no keyword trails"),
    ],
)
def test_a_wrong_call_is_explained_before_the_export(settings, error, words):
    with pytest.raises(error, match=words):
        enginetune.validate(network(), **settings)


def test_a_branch_that_the_export_lacks_is_refused(tmp_path):
    class Branches(torch.nn.Module):
        def forward(self, x):
            return 2 * x if x.shape[1] <= 20 else 3 * x

    with pytest.raises(InvalidModelError, match="right from 1 to 20"):
        export_module(Branches(), [torch.ones(2, 8), torch.ones(2, 16)], tmp_path / "model.onnx", {}, [])


def test_outputs_are_named_by_keys_fields_and_places():
    pair, record = (
        collections.namedtuple("Pair", "boxes scores"),
        dataclasses.make_dataclass("Record", ["found", "rest"]),
    )
    assert list(named_tensors(record(pair(X, X), [X, None, X]))) == ["found.boxes", "found.scores", "rest.0", "rest.2"]
    assert list(named_tensors((X, X))) == ["output_0", "output_1"]


def test_an_archive_keeps_the_names_of_its_outputs(tmp_path):
    torch.export.save(torch.export.export(Scorer().eval(), (), call(2, 5)), tmp_path / "scorer.pt2")
    outputs = Preparer(tmp_path)(str(tmp_path / "scorer.pt2")).info.signature.outputs
    assert [spec.name for spec in outputs] == ["scores", "features_output"]
