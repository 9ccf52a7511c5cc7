"""Loads a Hugging Face checkpoint as a module of tensors, with code from transformers alone."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from enginetune.api.errors import InvalidModelError
from enginetune.model.loading.export import Exportable

_BATCH = "batch_size"
_USUAL_IMAGE = 224


class _Tensors(torch.nn.Module):
    """A wrapper that makes a model take and give tuples, as an ONNX graph does."""

    def __init__(self, model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self._inputs, self._outputs = model, inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self._inputs, tensors, strict=True)))
        return tuple(result[name] for name in self._outputs)


def from_checkpoint(folder: Path, shown: str) -> Exportable:
    model, untrained = _load(folder, shown)
    notes = [f"{type(model).__name__} was exported to ONNX, and gave PyTorch's outputs."]
    if model.config.is_encoder_decoder and not type(model).__name__.endswith(("Classification", "Detection")):
        model = model.get_encoder()
        notes.append("Only its encoder is tuned. For its decoder, export that to ONNX and name the file.")
    torch.manual_seed(0)
    (first, axes), (second, _) = _call(model, 2, 16, shown), _call(model, 3, 29, shown)
    with torch.no_grad():
        result = model(**first)
    outputs = [name for name, value in result.items() if isinstance(value, Tensor)]
    outputs = [name for name in outputs if "logits" in name or "boxes" in name] or outputs
    # A checkpoint for embeddings has no weights for the pooler, whose output would then be noise.
    outputs = [name for name in outputs if not (untrained and name == "pooler_output")]
    module = _Tensors(model, list(first), outputs).eval()
    arguments = {"args": tuple(first.values()), "input_names": list(first), "output_names": outputs}
    return Exportable(module, module, [first, second], arguments | {"dynamic_shapes": (tuple(axes.values()),)}, notes)


def _load(folder: Path, shown: str) -> tuple[Any, bool]:
    """Returns the model, and whether its pooler has no weights."""
    safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **safely)
        config.use_cache = False
        name = next(iter(config.architectures or ()), "AutoModel")
        kind: Any = getattr(transformers, name)
        if not (name == "AutoModel" or issubclass(kind, transformers.PreTrainedModel)):
            raise ValueError(f"{name} is no model of transformers")
        model, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            output_loading_info=True,
            **safely,
        )
    except Exception as error:  # Its errors have no common base.
        cause = " ".join(str(error).replace(str(folder), shown).split())[:300]
        raise InvalidModelError(
            f"transformers {transformers.__version__} cannot load {shown}, and no code of a repository is run: "
            f"{cause}. Export it to ONNX yourself, and name that file."
        ) from None
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key and "masked_spec" not in key):
        raise InvalidModelError(f"{shown} has no weights for {', '.join(missing[:4])}. Save the whole model again.")
    return model.eval(), bool(report["missing_keys"])


def _call(model: Any, rows: int, length: int, shown: str) -> tuple[dict[str, Tensor], dict[str, dict[int, str]]]:
    """Returns inputs of these sizes, and the names of their dynamic axes."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    if "input_ids" in takes and "pixel_values" not in takes:
        ids, mask = torch.randint(config.vocab_size, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
        mask[1:, length // 2 :] = 0
        call = {"input_ids": ids, "attention_mask": mask}
        if "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1:
            call["token_type_ids"] = torch.randint(2, (rows, length))
        return call, {name: {0: _BATCH, 1: "sequence_length"} for name in call}
    if "input_values" in takes:
        return {"input_values": torch.randn(rows, 1000 * length)}, {"input_values": {0: _BATCH, 1: "samples"}}
    if "input_features" in takes and hasattr(config, "max_source_positions"):
        features = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": features}, {"input_features": {0: _BATCH}}
    if "pixel_values" in takes and "input_ids" not in takes:
        # Patches of a transformer have a position each. A convolutional network takes any size.
        size = getattr(config, "image_size", None) if hasattr(config, "num_attention_heads") else None
        sides = size if isinstance(size, list | tuple) else (size or _USUAL_IMAGE + 32 * (rows - 2),) * 2
        axes = {0: _BATCH} if size else {0: _BATCH, 2: "height", 3: "width"}
        return {"pixel_values": torch.randn(rows, getattr(config, "num_channels", 3), *sides)}, {"pixel_values": axes}
    raise InvalidModelError(
        f"{shown} is a {type(model).__name__}, and only models of one text, image or recording are exported. "
        "Export it to ONNX yourself, and name that file."
    )
