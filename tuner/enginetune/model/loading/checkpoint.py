"""Makes a Hugging Face checkpoint a module of tensors, with inputs to trace and to check it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from enginetune.api.errors import InvalidModelError
from enginetune.model.loading.classes import Loaded, lacks_weights, load_checkpoint
from enginetune.model.loading.export_check import BATCH, EXPORT_YOURSELF, Exportable, Shapes
from enginetune.model.loading.traceable import sharing_copy, with_wide_experts

SIDES = ("height", "width")
_TOKENS = "sequence_length"
_STATES = "last_hidden_state"
_TRACED_TOKENS = 16
_ALWAYS_CHECKED_TOKENS = 1024
_USUAL_IMAGE = 224
# These take no inputs for their decoder.
_WHOLE = ("Classification", "Detection", "Segmentation", "QuestionAnswering")

Sides = Sequence[int | None]


@dataclass(frozen=True)
class _Inputs:
    """The inputs of a model, which all have one shape."""

    names: Sequence[str]
    row: tuple[int, ...]
    """The shape of the traced inputs, without their rows."""
    axes: Mapping[int, str]
    vocabulary: int = 0

    def draw(self, shapes: Shapes) -> list[Tensor]:
        shape = shapes[0]
        if not self.vocabulary:
            return [torch.randn(shape)]
        mask = torch.ones(shape, dtype=torch.int64)
        mask[1:, (shape[1] + 1) // 2 :] = 0
        return [torch.randint(self.vocabulary, shape), mask, torch.randint(2, shape)][: len(self.names)]


class _Tensors(torch.nn.Module):
    """A wrapper that makes a model take and give tuples, as an ONNX graph does."""

    def __init__(self, model: Any, inputs: Sequence[str], outputs: Sequence[str], pad_id: int | None) -> None:
        """With `pad_id`, every token that the mask hides becomes that one."""
        super().__init__()
        self.model, self._inputs, self._outputs, self._pad_id = model, inputs, outputs, pad_id

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self._inputs, tensors, strict=True))
        with ExitStack() as hooks:
            if self._pad_id is not None:
                named["input_ids"] = (ids := named["input_ids"]).masked_fill(named["attention_mask"] == 0, self._pad_id)
                # The lookup gets the ids as they came, which shows the engine their limit.
                hooks.enter_context(self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids))
            result = self.model(**named)
        return tuple(result[name] for name in self._outputs)


def from_checkpoint(
    folder: Path,
    shown: str,
    *,
    image_size: Callable[[], tuple[int, int] | None] = lambda: None,
    features: bool = False,
    for_pipeline: bool = False,
    sides: Sides | None = None,
) -> Exportable:
    """With `features`, the model is taken without its head, and gives the hidden states.

    `image_size` gives the size to which its settings bring an image. With `sides`, it takes images of only one
    size. A side that is None is the one in its config.
    """
    loaded = load_checkpoint(folder, shown)
    model, notes = loaded.model, [f"{loaded.name} was exported to ONNX, and gave PyTorch's outputs."]
    if heads := [key for key in loaded.unused if "pooler" not in key]:
        notes.append(f"It does not use {len(heads)} weights that are left from pre-training, such as {heads[0]}.")
    for name, weight in model.named_parameters():
        if name in loaded.missing:  # NaN shows which outputs depend on a weight that was made up.
            weight.detach().fill_(torch.nan)
    if model.config.is_encoder_decoder and (features or not loaded.name.endswith(_WHOLE)):
        model = model.get_encoder()
        notes.append("Only its encoder is tuned. For its decoder, export that to ONNX and name the file.")
    elif features:
        model = _without_head(model)
    inputs = _inputs_of(model, shown)
    if inputs.names == ["pixel_values"] and not inputs.axes and (size := image_size()) and size != inputs.row[1:]:
        inputs = _of_any_size(model, inputs, size, shown)
    if sides:
        inputs = _of_one_size(inputs, sides, getattr(model.config, "image_size", None))
        notes.append(
            f"It takes only images of {inputs.row[1]} by {inputs.row[2]}, as no one export is right at every size."
        )
    torch.manual_seed(0)
    example, axes = inputs.draw([(2, *inputs.row)]), {0: BATCH, **inputs.axes}
    try:
        result = _result(model, inputs, example, shown)
    except InvalidModelError as error:
        example, axes = [tensor[:1] for tensor in example], dict(inputs.axes)
        result = _result(model, inputs, example, shown)
        lacks_padding = inputs.vocabulary and getattr(model.config, "pad_token_id", None) is None
        why = "its config.json has no pad_token_id" if lacks_padding else f"two fail with: {error.__cause__}"
        notes.append(f"It takes one row at a time, as {why}.")
    outputs = _outputs(result, loaded, shown)
    if features and inputs.vocabulary and _STATES in outputs:
        outputs = [_STATES]
    # A decoder's classifier finds a text's end by its ids. If the mask decides, an engine can drop the padding.
    ends_by_ids = for_pipeline and inputs.vocabulary and hasattr(model, "score")
    pad_id = getattr(model.config, "pad_token_id", None) if ends_by_ids else None
    module = _Tensors(model, inputs.names, outputs, pad_id).eval()
    arguments = {"args": tuple(example), "input_names": list(inputs.names), "output_names": outputs}
    return Exportable(
        with_wide_experts(module),
        lambda *tensors: sharing_copy(module)(*tensors),
        example,
        inputs.draw,
        arguments | {"dynamic_shapes": ((axes,) * len(example),)},
        notes,
        always_checked={_TOKENS: _ALWAYS_CHECKED_TOKENS},
        architecture=loaded.name,
        owner=loaded.model,
        fixable=[axis for axis in inputs.axes.values() if axis in SIDES],
    )


def _of_any_size(model: Any, inputs: _Inputs, size: tuple[int, int], shown: str) -> _Inputs:
    """Frees an image's sides if the model runs at this other size, as DINOv2 does by interpolating its positions."""
    free = _Inputs(inputs.names, (inputs.row[0], *size), dict(enumerate(SIDES, 2)))
    try:
        _result(model, free, free.draw([(1, *free.row)]), shown)
    except InvalidModelError:
        return inputs
    return free


def _of_one_size(inputs: _Inputs, sides: Sides, stated: int | Sequence[int] | None) -> _Inputs:
    usual = stated if isinstance(stated, Sequence) else (stated, stated)
    row = (given or own or traced for given, own, traced in zip(sides, usual, inputs.row[1:], strict=True))
    return _Inputs(inputs.names, (inputs.row[0], *row), {})


def _without_head(model: Any) -> Any:
    if not hasattr(model, "timm_model"):
        return model.base_model
    bare = transformers.TimmWrapperModel(model.config)
    bare.timm_model = model.timm_model
    bare.timm_model.reset_classifier(0)
    return bare.eval()


def _result(model: Any, inputs: _Inputs, tensors: Sequence[Tensor], shown: str) -> Any:
    try:
        with torch.no_grad():
            return sharing_copy(model)(**dict(zip(inputs.names, tensors, strict=True)))
    except Exception as error:  # Its errors have no common base.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InvalidModelError(
            f"{shown} does not run on {', '.join(inputs.names)} of the shape {list(tensors[0].shape)}: {cause}. "
            f"{EXPORT_YOURSELF}."
        ) from error


def _outputs(result: Any, loaded: Loaded, shown: str) -> list[str]:
    names = [name for name, value in result.items() if isinstance(value, Tensor)]
    names = [name for name in names if any(word in name for word in ("logits", "boxes", "pred_masks"))] or names
    noise = [name for name in names if loaded.missing and result[name].isnan().any()]
    if not names:
        raise InvalidModelError(f"{shown} gives no tensor as an output, only lists of them. {EXPORT_YOURSELF}.")
    # A checkpoint for embeddings often has no weights for the pooler, and does without its output.
    if set(noise) - {"pooler_output"} or noise == names:
        raise lacks_weights(shown, loaded.missing)
    return [name for name in names if name not in noise]


def _inputs_of(model: Any, shown: str) -> _Inputs:
    config, takes = model.config, inspect.signature(model.forward).parameters
    if "input_ids" in takes and "pixel_values" not in takes:
        has_types = "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1
        names = ["input_ids", "attention_mask", "token_type_ids"][: 2 + has_types]
        return _Inputs(names, (_TRACED_TOKENS,), {1: _TOKENS}, config.vocab_size)
    if "input_values" in takes:
        return _Inputs(["input_values"], (16000,), {1: "samples"})
    if "input_features" in takes and hasattr(config, "max_source_positions"):
        return _Inputs(["input_features"], (config.num_mel_bins, 2 * config.max_source_positions), {})
    if "pixel_values" in takes and "input_ids" not in takes:
        free = dict(enumerate(SIDES, 2))
        if timm := getattr(config, "pretrained_cfg", None):
            return _Inputs(["pixel_values"], tuple(timm["input_size"]), {} if timm.get("fixed_input_size") else free)
        # Patches of a transformer have a position each. A convolutional network takes any size.
        size = getattr(config, "image_size", None) if hasattr(config, "num_attention_heads") else None
        sides = size if isinstance(size, list | tuple) else (size or _USUAL_IMAGE,) * 2
        return _Inputs(["pixel_values"], (getattr(config, "num_channels", 3), *sides), {} if size else free)
    raise InvalidModelError(
        f"{shown} is a {type(model).__name__}, and only models of one text, image or recording are exported. "
        f"{EXPORT_YOURSELF}."
    )
