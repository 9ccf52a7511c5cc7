"""Adapters on a refittable engine. PEFT makes them, and gives the answers to expect."""

import copy
import json

import numpy as np
import onnx
import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import enginetune
from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.errors import InvalidInputsError
from enginetune.model.loading.parameters import parameters_of
from enginetune.pipelines.answers import answered
from enginetune.pipelines.decoding import Options
from enginetune.runtime.stored import fetch
from enginetune.tuning.refit import refit_stored
from tests.generators import save_generator

BRIEF = {"target": "cpu", "backends": "onnxruntime", "trials": 1, "time": "60s", "progress": False}
X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))
ATTENTION = "down_blocks.1.attentions.0.transformer_blocks.0.attn1"


class Denoiser(nn.Module):
    """A few layers under the names that they have in a UNet of diffusers."""

    def __init__(self):
        super().__init__()
        attention = nn.ModuleDict(
            {"to_q": nn.Linear(8, 8), "to_v": nn.Linear(8, 12), "to_out": nn.Sequential(nn.Linear(12, 8))}
        )
        block = nn.ModuleDict({"transformer_blocks": nn.ModuleList([nn.ModuleDict({"attn1": attention})])})
        self.down_blocks = nn.ModuleList([nn.Identity(), nn.ModuleDict({"attentions": nn.ModuleList([block])})])
        self.conv_in, self.head = nn.Conv2d(4, 8, 3), nn.Linear(8, 3)

    def forward(self, x):
        own, tokens = self.get_submodule(ATTENTION), self.conv_in(x).flatten(2).transpose(1, 2)
        return {"y": self.head(own["to_out"](own["to_v"](own["to_q"](tokens).tanh())))}


def adapted(model, folder, seed=0, **config):
    torch.manual_seed(seed)
    own = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "init_lora_weights": False} | config)
    )
    for name, weight in own.named_parameters():
        weight.data += "modules_to_save" in name and torch.randn_like(weight)
    own.save_pretrained(folder)
    return own.eval()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    torch.manual_seed(0)
    model, samples = Denoiser().eval(), list(torch.randn(8, 2, 4, 6, 6))
    patterns = ["*.to_*.weight", "conv_in.weight", "head.*"]
    return model, enginetune.tune(
        model, samples=samples, refit=patterns, output=tmp_path_factory.mktemp("out"), **BRIEF
    ).best.uri


def answer(engine):
    return engine.run({"x": X.numpy()})["y"]


def assert_like(engine, model):
    np.testing.assert_allclose(answer(engine), model(X)["y"].detach(), atol=1e-4, rtol=1e-4)


def test_adapters_of_every_layout_give_pefts_answers_never_add_up_and_unload_exactly(tuned, tmp_path):
    model, uri = tuned
    first = adapted(model, tmp_path / "first", target_modules=["to_q", "to_v", "to_out.0"])
    options = {
        "use_rslora": True,
        "alpha_pattern": {"to_q": 1},
        "rank_pattern": {"conv_in": 3},
        "modules_to_save": ["head"],
    }
    second = adapted(model, tmp_path / "second", 1, target_modules=["to_q", "conv_in"], **options)
    saved = safetensors.torch.load_file(tmp_path / "first/adapter_model.safetensors")
    plain = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}

    def kohya(block):
        keys = {
            key: key.replace(".", "_").replace("down_blocks_1_attentions_0", block).partition("_lora_") for key in plain
        }
        factors = {
            f"lora_unet_{n}.lora_{'down' if side[0] == 'A' else 'up'}.weight": plain[k]
            for k, (n, _, side) in keys.items()
        }
        others = {f"lora_te_text_model_fc1.lora_{side}.weight": torch.ones(2, 2) for side in ("down", "up")}
        return factors | others | {f"lora_unet_{name}.alpha": torch.tensor(6) for name, _, _ in keys.values()}

    def old(key):
        key = key.replace("to_out.0", "to_out").replace("attn1.", "attn1.processor.")
        return key.replace(".lora_A", "_lora.down").replace(".lora_B", "_lora.up")

    layouts = {
        "diffusers": ({f"unet.{key}": tensor for key, tensor in plain.items()}, {"unet.lora_alpha": 6}, 1),
        "old diffusers": ({old(key): tensor for key, tensor in plain.items()}, {}, 3),
        "kohya": (kohya("down_blocks_1_attentions_0"), {}, 1),
        "kohya for SDXL": (kohya("input_blocks_4_1"), {}, 1),
    }
    with enginetune.load(uri) as engine:
        base = answer(engine)
        for name, (tensors, config, scale) in layouts.items():
            safetensors.torch.save_file(tensors, tmp_path / name, {"lora_adapter_metadata": json.dumps(config)})
            engine.load_lora(tmp_path / "second")
            assert_like(engine, second)
            engine.load_lora(tmp_path / name, scale)
            assert_like(engine, first)
        for number in range(100):
            engine.load_lora(tmp_path / ("first/adapter_model.safetensors", "second")[number % 2], scale=number / 50)
        engine.unload_lora()
        assert np.array_equal(answer(engine), base)
        assert np.abs(base - first(X)["y"].detach().numpy()).max() > 0.1


def test_a_refit_takes_a_checkpoints_names_and_becomes_the_base_of_adapters(tuned, tmp_path):
    model = copy.deepcopy(tuned[0])
    for name in ("to_q", "to_v"):
        nn.init.normal_(model.get_submodule(ATTENTION)[name].weight)
    expected = adapted(model, tmp_path, target_modules=["to_q", "conv_in"])
    with enginetune.load(tuned[1]) as engine:
        engine.load_lora(tmp_path)
        engine.refit(
            {name: weight for name, weight in model.state_dict().items() if name.endswith(("q.weight", "v.weight"))}
        )
        assert_like(engine, model)
        engine.load_lora(tmp_path)
        assert_like(engine, expected)


def test_an_adapter_that_does_not_wholly_fit_is_refused_by_name_and_changes_nothing(tuned, tmp_path):
    model, uri = tuned
    loaded = adapted(model, tmp_path / "good", target_modules=["to_v"])
    wider, longer = copy.deepcopy(model), copy.deepcopy(model)
    wider.get_submodule(ATTENTION)["to_v"], longer.extra = nn.Linear(12, 8), nn.Linear(8, 8)
    adapted(wider, tmp_path / "wider", target_modules=["to_q", "to_v"])
    adapted(longer, tmp_path / "longer", target_modules=["to_q", "extra"])
    adapted(model, tmp_path / "dora", target_modules=["to_q"], use_dora=True)
    adapted(model, tmp_path / "bare", target_modules=["to_q"])
    (tmp_path / "bare/adapter_config.json").unlink()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "whole")
    with enginetune.load(uri) as engine:
        engine.load_lora(tmp_path / "good")
        for name, message in {
            "wider": r"to_v has the shape \[8, 12\], and the engine's has \[12, 8\]",
            "longer": "changes extra, which is no refittable layer",
            "dora": "lora_magnitude_vector.* no part of a plain LoRA",
            "bare": "adapter_config.json",
            "whole": "holds no LoRA",
            "absent": "Cannot read the adapter",
            ".": "is a folder",
        }.items():
            with pytest.raises(InvalidInputsError, match=message):
                engine.load_lora(tmp_path / name)
            assert_like(engine, loaded)


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_layers_of_a_users_own_export_are_found(tmp_path, dynamo):
    model = Denoiser().eval()
    torch.onnx.export(model, (X,), tmp_path / "model.onnx", dynamo=dynamo, external_data=False, verbose=False)
    exported = onnx.load(tmp_path / "model.onnx")
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in exported.graph.initializer}
    found = {
        each.name: weights[each.weight].T if each.is_transposed else weights[each.weight]
        for each in parameters_of(exported)
    }
    assert found.keys() == model.state_dict().keys()
    assert all(np.array_equal(found[name], weight) for name, weight in model.state_dict().items())


def test_a_decoder_generates_with_an_adapter_as_peft_does(tmp_path):
    model, tokenizer = save_generator("gpt2", tmp_path / "gpt2")
    own = adapted(model, tmp_path / "adapter", target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    given = tokenizer("Once upon a time", return_tensors="pt")
    base, expected = (tokenizer.decode(m.generate(**given, max_new_tokens=16)[0, 16:], True) for m in (model, own))
    status = enginetune.tune(
        str(tmp_path / "gpt2"), refit=["*.c_*.weight"], output=tmp_path / "out", **BRIEF | {"trials": 2}
    )
    assert not status.targets[0].trials.failed
    with enginetune.load(status.best.uri) as engine:
        engine.load_lora(tmp_path / "adapter")
        assert engine.generate("Once upon a time", 16) == expected != base
        engine.unload_lora()
        assert engine.generate("Once upon a time", 16) == base

        saved = safetensors.torch.load_file(tmp_path / "adapter/adapter_model.safetensors")
        plain = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}
        head = {"lm_head.lora_A.weight": torch.ones(2, 32), "lm_head.lora_B.weight": torch.ones(262, 2)}
        safetensors.torch.save_file(plain | head, tmp_path / "with a head")
        with pytest.raises(InvalidInputsError, match="changes lm_head, which is no refittable layer"):
            engine.load_lora(tmp_path / "with a head")


def test_an_encoder_and_its_decoder_take_one_adapter_or_neither_does(tmp_path):
    model, tokenizer = save_generator("t5", tmp_path / "t5")
    both = adapted(model, tmp_path / "both", target_modules=["q", "v"])
    encoders = adapted(model, tmp_path / "encoder's", 1, target_modules=r"encoder\..*\.v")
    adapted(model, tmp_path / "wider", target_modules=r"decoder\..*\.q|encoder\..*\.k")
    given = tokenizer("Once upon a time", return_tensors="pt")
    texts = [m.generate(**given, max_new_tokens=16)[0, 1:].tolist() for m in (model, both, encoders)]
    assert len(set(map(tuple, texts))) == 3
    best = enginetune.tune(str(tmp_path / "t5"), refit=["*.[qv].weight"], output=tmp_path / "out", **BRIEF).best
    merged = {n: w for n, w in both.merge_and_unload().state_dict().items() if n.endswith((".q.weight", ".v.weight"))}
    assert best.refit.weights == len(merged)

    def text():
        return answered(engine.loop, [engine.pipeline.request("Once upon a time", Options(16))])[0][0]

    with enginetune.load(best.uri) as engine:
        engine.load_lora(tmp_path / "both")
        assert text() == texts[1]
        engine.load_lora(tmp_path / "encoder's")
        assert text() == texts[2]
        with pytest.raises(InvalidInputsError, match=r"changes encoder\..*\.k, which is no refittable"):
            engine.load_lora(tmp_path / "wider")
        with pytest.raises(InvalidInputsError, match=r"has shape \[1, 1\]"):
            engine.refit(merged | {next(iter(merged)): torch.ones(1, 1)})
        with pytest.raises(InvalidInputsError, match="Give its whole name"):
            engine.refit({"block.0.layer.0.SelfAttention.q.weight": next(iter(merged.values()))})
        assert text() == texts[2]
        engine.unload_lora()
        assert text() == texts[0]
        engine.refit(merged)
        assert text() == texts[1]

    uri = best.uri
    for part in ("encoder", "decoder"):
        own = {name: weight for name, weight in merged.items() if name.startswith(part)}
        safetensors.torch.save_file(own, file := tmp_path / f"{part}.safetensors")
        uri, _ = refit_stored(fetch(str(uri), None), file, tmp_path / "new", samples=None, limits=AccuracyLimits())
    with enginetune.load(uri) as engine:
        assert text() == texts[1]


def test_only_the_encoder_of_a_model_that_listens_may_be_refittable(tmp_path):
    model, _ = save_generator("whisper", tmp_path / "whisper")
    own = adapted(model, tmp_path / "adapter", target_modules=r"model\.encoder\..*\.(fc1|v_proj)", lora_alpha=40)
    patterns = ["*.encoder.*.fc1.weight", "*.encoder.*.v_proj.weight"]
    best = enginetune.tune(str(tmp_path / "whisper"), refit=patterns, output=tmp_path / "out", **BRIEF).best
    sound = np.random.default_rng(0).normal(0, 0.1, 32000).astype(np.float32)
    with enginetune.load(best.uri) as engine:
        features = next(engine.pipeline.windows(sound, "en")).source
        base = engine.transcribe(sound)
        engine.load_lora(tmp_path / "adapter")
        hidden = own.model.model.encoder(torch.from_numpy(features["features"]))[0]
        keys = own.model.model.decoder.layers[0].encoder_attn.k_proj(hidden).detach()
        got = engine._encoder.run(features)["cross.0.key"]
        np.testing.assert_allclose(got.swapaxes(1, 2).reshape(keys.shape), keys, atol=2e-3)
        assert engine.transcribe(sound) != base
        engine.unload_lora()
        assert engine.transcribe(sound) == base
