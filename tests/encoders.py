"""Tiny text encoders with random weights, exported with their pooling, and padded calls for them."""

import warnings

import numpy as np
import torch
import transformers

LONGEST = 80
_SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
FAMILIES = {
    "bert": ("BertModel", {"intermediate_size": 64}),
    "qwen3": ("Qwen3Model", {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 40, "use_cache": False}),
    "mpnet": ("MPNetModel", {"intermediate_size": 64}),
}


class Pooled(torch.nn.Module):
    def __init__(self, inner, pooling):
        super().__init__()
        self.inner, self.pooling = inner, pooling

    def forward(self, input_ids, attention_mask):
        states, mask = self.inner(input_ids, attention_mask=attention_mask)[0], attention_mask[..., None]
        match self.pooling:
            case "mean":
                return (states * mask).sum(1) / mask.sum(1).clamp(min=1)
            case "max":
                return (states + (1 - mask) * -1e4).amax(1)
            case "last":
                last = (attention_mask * torch.arange(mask.shape[1])).argmax(1)
                return states[torch.arange(mask.shape[0]), last]
            case "unmasked":
                return states.mean(1)
        return states


def write_encoder(path, family, pooling, *, dynamo=False):
    torch.manual_seed(0)
    kind, settings = FAMILIES[family]
    model = getattr(transformers, kind)
    module = Pooled(model(model.config_class(**_SIZES | _TOKENS | settings)), pooling).eval()
    example = {name: torch.from_numpy(array) for name, array in padded_call([5, 9]).items()}
    axes = {name: {0: "batch", 1: "tokens"} for name in example}
    shown = {"y": axes["input_ids"]} if pooling == "none" else {}
    how = {"dynamic_shapes": axes, "verbose": False} if dynamo else {"dynamic_axes": axes | shown, "opset_version": 17}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, (*example.values(),), path, input_names=[*example], output_names=["y"], dynamo=dynamo, **how
        )
    return path


def padded_call(lengths, width=None, *, left=False, seed=0):
    """Rows of these lengths. Their padding holds tokens too, which only the mask hides."""
    columns = np.arange(width or max(lengths))
    mask = (columns[::-1] if left else columns) < np.array(lengths)[:, None]
    return {
        "input_ids": np.random.default_rng(seed).integers(3, 64, mask.shape),
        "attention_mask": mask.astype(np.int64),
    }


def write_samples(folder, lengths):
    folder.mkdir()
    for seed, length in enumerate(lengths):
        np.savez(folder / f"{seed}.npz", **padded_call([length], seed=seed))
    return folder
