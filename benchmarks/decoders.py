"""Trained decoders with a cache. Whisper's has control flow, which rules CUDA graphs out, and GPT-2 has none."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn


@dataclass(frozen=True)
class Decoder:
    path: Path
    prompt: list[int]
    fields: Callable[[int], dict]
    """Of the job, for generating so many tokens."""
    other_inputs: Callable[[bool], dict[str, np.ndarray]] = lambda has_cache: {}
    constant_inputs: dict[str, np.ndarray] = field(default_factory=dict)


def whisper(_: Path, hub: Path | None) -> Decoder:
    """whisper-tiny's, told to transcribe English. It listens to noise in place of an encoder's output."""
    name = "Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"
    prompt, heard = [50258, 50259, 50359, 50363], np.random.default_rng(0).normal(size=(1, 1500, 384)).astype("f4")

    def fields(tokens: int) -> dict:
        dims = {
            "decoder_sequence_length": (1, 1, len(prompt)),
            "past_decoder_sequence_length": (0, tokens // 2, tokens + len(prompt)),
            "encoder_sequence_length / 2": heard.shape[1],
            "encoder_sequence_length_out": heard.shape[1],
        }
        return {"dims": dims, "values": {"use_cache_branch": True}}

    return Decoder(
        hub.joinpath(*name) if hub else Path(hf_hub_download(*name)),
        prompt,
        fields,
        lambda has_cache: {"use_cache_branch": np.array([has_cache])},
        {"encoder_hidden_states": heard},
    )


class Gpt2Step(nn.Module):
    """The layers of a GPT2LMHeadModel, with the cache as plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.body, self.head, self.heads = model.transformer, model.lm_head, model.config.n_head

    def forward(self, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        seen = torch.arange(past[0].shape[2] + ids.shape[1])
        new, present = seen[past[0].shape[2] :], []
        x, mask = self.body.wte(ids) + self.body.wpe(new), torch.where(seen <= new[:, None], 0.0, -1e4)
        for block, keys, values in zip(self.body.h, past[::2], past[1::2], strict=True):
            parts = block.attn.c_attn(block.ln_1(x)).split(block.attn.split_size, 2)
            shape = (*ids.shape, self.heads, block.attn.head_dim)
            query, key, value = (part.reshape(shape).transpose(1, 2) for part in parts)
            present += [torch.cat([keys, key], 2), torch.cat([values, value], 2)]
            scores = query @ present[-2].transpose(2, 3) / block.attn.head_dim**0.5 + mask
            x = x + block.attn.c_proj((scores.softmax(-1) @ present[-1]).transpose(1, 2).flatten(2))
            x = x + block.mlp(block.ln_2(x))
        return self.head(self.body.ln_f(x)), *present


@torch.no_grad()
def export_gpt2(source: str, prompt: list[int], path: Path) -> None:
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(source, dtype="float32").eval()
    step, ids, config = Gpt2Step(model).eval(), torch.tensor([prompt]), model.config
    names = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    logits, *past = step(ids, *(torch.zeros(1, config.n_head, 0, config.n_embd // config.n_head) for _ in names))
    torch.testing.assert_close(logits, model(ids).logits, atol=1e-3, rtol=1e-4)
    inputs, outputs = [f"past_key_values.{name}" for name in names], [f"present.{name}" for name in names]
    axes = {key: {0: "batch", 1: "tokens"} for key in ("input_ids", "logits")}
    axes |= {key: {0: "batch", 2: "past"} for key in inputs}
    axes |= {key: {0: "batch", 2: "past + tokens"} for key in outputs}
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ports = {"input_names": ["input_ids", *inputs], "output_names": ["logits", *outputs]}
        torch.onnx.export(step, (ids, *past), path, dynamo=False, dynamic_axes=axes, opset_version=17, **ports)


def gpt2(folder: Path, hub: Path | None) -> Decoder:
    name, prompt = "openai-community/gpt2", [464, 3139, 286, 4881, 318]  # The capital of France is
    if not (path := folder / "gpt2.onnx").exists():
        export_gpt2(str(hub / name) if hub else name, prompt, path)

    def fields(tokens: int) -> dict:
        return {"dims": {"tokens": (1, 1, len(prompt)), "past": (0, tokens // 2, tokens + len(prompt))}}

    return Decoder(path, prompt, fields)


DECODERS = {"whisper": whisper, "gpt2": gpt2}
