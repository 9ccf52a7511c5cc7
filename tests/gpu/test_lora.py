"""Adapters that are merged on the GPU."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import enginetune
from enginetune.api.errors import InvalidInputsError
from enginetune.runtime.refit.lora import BaseWeights
from tests.integration import test_lora

X = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(0))
ALIKE = ["first", "second", "third"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.ModuleDict({"conv": nn.Conv2d(8, 16, 3), "wide": nn.Linear(16, 40), "last": nn.Linear(40, 24)})
        self.block.update({name: nn.Linear(16, 16) for name in ALIKE})

    def forward(self, x):
        x = self.block["conv"](x).flatten(2).mT
        for name in ALIKE:
            x = x + self.block[name](x).tanh()
        return {"y": self.block["last"](self.block["wide"](x).tanh().mean(1))}


def adapted(model, path, layers, dtype, size=0.2):
    """Saves an adapter of rank 3, and returns the model with it merged in at a scale of 0.5."""
    merged, tensors = copy.deepcopy(model), {}
    for name in layers:
        weight = merged.block[name].weight.data
        down, up = (size * torch.randn(3, *weight.shape[1:])).to(dtype), (size * torch.randn(len(weight), 3)).to(dtype)
        tensors |= {f"block.{name}.lora_A.weight": down, f"block.{name}.lora_B.weight": up}
        weight += 0.5 * (up.float() @ down.float().flatten(1)).view_as(weight)
    safetensors.torch.save_file(tensors, path)
    return merged


@pytest.mark.parametrize(("backend", "precision"), [("onnxruntime", "fp32"), ("inductor", "fp16")])
def test_swaps_give_the_merged_models_answers_and_leave_no_trace(tmp_path, monkeypatch, backend, precision):
    torch.manual_seed(0)
    model, files = Net().eval(), [tmp_path / f"{number}.safetensors" for number in range(5)]
    kinds = [(["conv", "wide", *ALIKE], torch.half), (["last"], torch.bfloat16), (["last", *ALIKE[1:]], torch.float)]
    merged = [adapted(model, file, *kind) for file, kind in zip(files, kinds, strict=False)]
    adapted(model, files[3], ["wide"], torch.float, size=float("nan"))
    settings = {"backends": backend, "precisions": precision, "trials": 2, "time": "200s", "progress": False}
    samples = list(torch.randn(8, *X.shape))
    best = enginetune.tune(
        model, samples=samples, refit=["block.*.weight"], target="gpu", output=tmp_path, **settings
    ).best
    with enginetune.load(best.uri) as engine:

        def check(expected):
            np.testing.assert_allclose(engine.run({"x": X.numpy()})["y"], expected(X)["y"].detach(), atol=5e-3)

        base = engine.run({"x": X.numpy()})["y"]
        with monkeypatch.context() as patch:
            patch.setattr(BaseWeights, "merged", lambda *_: pytest.fail("the host merged"))
            patch.setattr("enginetune.runtime.refit.device_merge._BATCH_VALUES", 2 * 16 * 16)
            for number in range(100):
                engine.load_lora(files[number % 3], 0.5)
                check(merged[number % 3])
        with pytest.raises(InvalidInputsError, match="holds nan"):
            engine.load_lora(files[3])
        check(merged[0])
        engine.unload_lora()
        assert np.array_equal(engine.run({"x": X.numpy()})["y"], base)

        nn.init.normal_(model.block["wide"].weight, std=0.2)
        engine.refit({"block.wide.weight": model.block["wide"].weight})
        expected = adapted(model, files[4], ["wide"], torch.half)
        engine.load_lora(files[4], 0.5)
        check(expected)

        nn.init.normal_(model.block["last"].weight, std=0.2)
        expected, trained = adapted(model, files[4], ["last"], torch.float), model.block["last"].weight.data
        tensors = safetensors.torch.load_file(files[4]) | {"block.last.base_layer.weight": trained}
        safetensors.torch.save_file(tensors, files[0])
        engine.load_lora(files[0], 0.5)
        check(expected)


def test_an_encoder_that_tf32_spoils_falls_back_to_fp32_and_shares_an_adapter_with_its_decoder(tmp_path, monkeypatch):
    """This T5's encoder is within the limit in TF32, and makes the decoder's scores miss it."""
    settings = {"target": "gpu", "precisions": "fp32", "trials": 2, "time": "10m"}
    monkeypatch.setattr(test_lora, "BRIEF", test_lora.BRIEF | settings)
    test_lora.test_an_encoder_and_its_decoder_take_one_adapter_or_neither_does(tmp_path)
