"""Reads a LoRA adapter as PEFT, diffusers and kohya save it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors

from enginetune.api.errors import InvalidInputsError
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.refit.weights import read_safetensors

_USUAL_FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
_PEFT_CONFIG, _PEFT_PREFIX, _DIFFUSERS_CONFIG = "adapter_config.json", "base_model.model.", "lora_adapter_metadata"
_COMPONENT = re.compile(r"(?:lora_(unet|transformer|te\d?)_|(unet|transformer|text_encoder(?:_\d)?)\.)(.+)")
_FACTOR = re.compile(r"(.+?)(?:\.lora_linear_layer\.|[._]lora[._])(embedding_)?(A|B|down|up)(?:\.[^.]+)??(?:\.weight)?")
# With these, the base weights that the adapter was trained on are not the model's own.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_NOT_A_SUM = ("use_dora", "alora_invocation_tokens", "layer_replication")
# Stable Diffusion's first code counts each block's layers through, and kohya keeps its names for SDXL.
_OLD_BLOCKS = re.compile(r"(?:(input|output)_blocks_(\d+)|middle_block)_1_(?=proj_|transformer_blocks_)")


@dataclass(frozen=True)
class Layer:
    """What an adapter adds to one layer: scale * up @ down."""

    down: Array
    up: Array
    scale: float


@dataclass
class Component:
    """The part of an adapter for one model, such as a pipeline's UNet."""

    layers: dict[str, Layer] = field(default_factory=dict)
    replaced: Arrays = field(default_factory=dict)
    """Whole weights that were trained beside the adapter, such as a classifier's."""


def read_lora(given: Path) -> dict[str, Component]:
    """Returns the components by name. That of an adapter for a single model is empty."""
    path = next((given / name for name in _USUAL_FILES if (given / name).is_file()), given)
    try:
        tensors = read_safetensors(path)
        with safetensors.safe_open(path, "numpy") as file:
            embedded = json.loads((file.metadata() or {}).get(_DIFFUSERS_CONFIG, "{}"))
        is_peft = any(name.startswith(_PEFT_PREFIX) for name in tensors)
        config = json.loads(path.with_name(_PEFT_CONFIG).read_bytes()) if is_peft and not embedded else embedded
        return _components(tensors, config)
    except InvalidInputsError:
        raise
    except (OSError, ValueError, TypeError, AttributeError, re.error, safetensors.SafetensorError) as error:
        raise InvalidInputsError(
            f"Cannot read the adapter {given}: {error}. Give a .safetensors file, or the folder that PEFT saved "
            f"with its {_PEFT_CONFIG}."
        ) from None


def _components(tensors: Arrays, config: Mapping[str, Any]) -> dict[str, Component]:
    components = defaultdict[str, Component](Component)
    parts, settings = defaultdict[tuple[str, str], Arrays](dict), dict[str, Mapping[str, Any]]()
    # Beside a name such as lm_head, `transformer` is a module of the one model, and no part of a pipeline.
    is_one_model = {key.startswith("transformer.") for key in tensors} == {False, True} and all(
        key.startswith("transformer.") for key in filter(_COMPONENT.fullmatch, tensors)
    )
    for key, tensor in tensors.items():
        found = None if is_one_model else _COMPONENT.fullmatch(key)
        owner, name = (found[1] or found[2], found[3]) if found else ("", key.removeprefix(_PEFT_PREFIX))
        if factor := _FACTOR.fullmatch(name) if not name.endswith(".bias") else None:
            parts[owner, factor[1]]["down" if factor[3] in ("A", "down") else "up"] = tensor
        elif name.endswith(".alpha"):
            parts[owner, name.removesuffix(".alpha")]["alpha"] = tensor
        elif name.endswith((".weight", ".bias")) and "lora_" not in name:
            components[owner].replaced[name.replace(".base_layer.", ".")] = tensor
        else:
            raise InvalidInputsError(f"The adapter has {key!r}, which is no part of a plain LoRA. Merge it, and refit.")
    for (owner, name), own in parts.items():
        if not {"down", "up"} <= own.keys() or min(own["down"].ndim, own["up"].ndim) < 2:
            raise InvalidInputsError(f"The adapter lacks one of the two matrices for {name!r}. Save it again.")
        if owner not in settings:
            settings[owner] = {key.removeprefix(f"{owner}."): value for key, value in config.items()}
        rank = len(own["down"])
        scale = own["alpha"].item() / rank if "alpha" in own else _scale(settings[owner], name, rank)
        components[owner].layers[_todays_name(name)] = Layer(own["down"], own["up"], float(scale))
    if not parts:
        raise InvalidInputsError("The file holds no LoRA. For whole weights, call refit.")
    return dict(components)


def _scale(settings: Mapping[str, Any], layer: str, rank: int) -> float:
    start = str(settings.get("init_lora_weights", ""))
    if odd := [key for key in _NOT_A_SUM if settings.get(key)] + [start] * start.startswith(_CHANGES_THE_BASE):
        raise InvalidInputsError(f"The adapter was trained with {odd[0]}, so it is no plain LoRA. Merge it, and refit.")
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return float(
        next(own, settings.get("lora_alpha", rank)) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    )


def _todays_name(layer: str) -> str:
    """Returns a layer's name as diffusers has it today."""
    if old := _OLD_BLOCKS.match(layer):
        block, number = divmod(int(old[2] or 0) - (old[1] == "input"), 3)
        place = {"input": f"down_blocks_{block}", "output": f"up_blocks_{block}"}.get(old[1], "mid_block")
        return f"{place}_attentions_{number}_{layer[old.end() :]}"
    return re.sub(r"\.to_out$", ".to_out.0", layer.replace(".processor.", ".")) if ".processor." in layer else layer
