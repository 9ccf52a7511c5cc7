"""Loads a checkpoint into the class of transformers that it was saved from, with code from transformers alone.

transformers drops the weights that a class has no place for, and makes up those that it lacks. Either can give
another model.
"""

import importlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from enginetune.api.errors import InvalidModelError, installed
from enginetune.model.loading.export_check import EXPORT_YOURSELF

_SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
# Older releases saved these, which are no learned weights.
_BUFFERS = re.compile(r"(^|\.)(position_ids|num_batches_tracked|inv_freq|masked_bias|(attn|attention)\.bias)$")
# A model for one task often keeps these from its pre-training, and no output of its class depends on them.
_PRETRAINING = re.compile(
    r"(^|\.)(pooler|masked_spec_embed|mask_token)\b"
    r"|^(cls\.(predictions|seq_relationship)|lm_head\.(dense|layer_norm|decoder|bias)|(lm|mask)_predictions"
    r"|(discriminator|generator)_predictions|generator_lm_head|predictions|sop_classifier"
    r"|vocab_(transform|layer_norm|projector)|quantizer|project_(q|hid))\b"
)


@dataclass(frozen=True)
class Loaded:
    """A model, and the names of the weights in which it differs from its checkpoint."""

    model: Any
    missing: Sequence[str]
    unused: Sequence[str]

    @property
    def name(self) -> str:
        return type(self.model).__name__

    @property
    def faults(self) -> list[str]:
        return [key for key in (*self.missing, *self.unused) if not _PRETRAINING.search(key)]


def load_checkpoint(folder: Path, shown: str) -> Loaded:
    """Loads the class that the config names, or else the one that the weights fit."""
    with _explained(folder, shown):
        config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
        config.use_cache = False
        # timm saves this for a model that was fine-tuned, and transformers passes it a second time.
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)
        name = next(iter(config.architectures or ()), "AutoModel")
        kind: Any = getattr(transformers, name)
        if not (name == "AutoModel" or issubclass(kind, transformers.PreTrainedModel)):
            raise ValueError(f"{name} is no model of transformers")
        loaded = _load(kind, config, folder)
    if not loaded.faults:
        return loaded
    if unused := [key for key in loaded.unused if key in loaded.faults]:
        fitting = _fitting(config, folder)
        if len(fitting) == 1 and not config.architectures:
            return _load(fitting[0], config, folder)
        advice = (
            f'Set "architectures" in its config.json to {" or ".join(kind.__name__ for kind in fitting)}'
            if fitting
            else EXPORT_YOURSELF
        )
        raise InvalidModelError(
            f"{shown} has weights that a {loaded.name} does not use, such as {', '.join(unused[:4])}, so that is "
            f"not the model that was saved. {advice}. If it is the one you want, load it and save it again."
        )
    raise lacks_weights(shown, loaded.faults)


def lacks_weights(shown: str, names: Sequence[str]) -> InvalidModelError:
    return InvalidModelError(f"{shown} has no weights for {', '.join(names[:4])}. Save the whole model again.")


def _load(kind: Any, config: Any, folder: Path) -> Loaded:
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
        **_SAFELY,
    )
    missing, unused = (
        sorted(key for key in report[part] if not _BUFFERS.search(key)) for part in ("missing_keys", "unexpected_keys")
    )
    return Loaded(model.eval(), missing, unused)


def _fitting(config: Any, folder: Path) -> list[Any]:
    """Returns the classes for this kind of config that the weights fit best."""
    family = importlib.import_module(type(config).__module__.rpartition(".")[0])
    misfits: dict[Any, int] = {}
    for name in (name for name in dir(family) if "For" in name or name.endswith("HeadModel")):
        with suppress(Exception):  # A class whose weights have other shapes does not load.
            if (kind := getattr(family, name)).config_class is type(config):
                loaded = _load(kind, config, folder)
                misfits |= {} if loaded.faults else {kind: len(loaded.missing) + len(loaded.unused)}
    return [kind for kind, count in misfits.items() if count == min(misfits.values())]


@contextmanager
def _explained(folder: Path, shown: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors have no common base.
        # Its modules load lazily, and their own error says only that an import failed.
        while isinstance(error, ImportError) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        if isinstance(error, ImportError) and "timm" in str(error):
            with installed(f"Loading {shown}", "enginetune[timm]"):
                importlib.import_module("timm")
        cause = " ".join(str(error).replace(str(folder), shown).split())[:300].rstrip(".?")
        raise InvalidModelError(
            f"transformers {transformers.__version__} cannot load {shown}, and no code of a repository is run: "
            f"{cause}. {EXPORT_YOURSELF}."
        ) from None
