"""Reads the modules and settings that sentence-transformers saves beside a checkpoint. It imports none of its code."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors

from enginetune.api.errors import SourceNotFoundError
from enginetune.model.pipeline.head import ACTIVATIONS, POOLINGS, Dense, Layer, LayerNorm, Normalize, Pooling, Truncate
from enginetune.model.pipeline.parts import NoPipelineError
from enginetune.model.prepared import Arrays
from enginetune.model.sources import Source

MODULES_FILE = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TEXT_SETTINGS = [f"sentence_{family}_config.json" for family in _FAMILIES]
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
# Releases up to 5 have a flag for each mode, and join the vectors in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The settings of the Transformer module that are followed, or that do not change what `encode` gives.
_KNOWN = {"max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"}
_KNOWN |= {"unpad_inputs", "query_length", "document_length"}
_HARMLESS_ARGUMENTS = {"add_pooling_layer", "attn_implementation", "dtype", "torch_dtype", "trust_remote_code"}
_TASKS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_POOLED = "sentence_embedding"


@dataclass(frozen=True)
class Modules:
    """What sentence-transformers does around a checkpoint's transformer."""

    is_cross_encoder: bool = False
    pooling: Pooling | None = None
    """Absent if the transformer has a head of its own."""
    layers: Sequence[Layer] = ()
    longest: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    activation: str | None = None
    """The class that a cross-encoder applies to its scores."""


def read_modules(source: Source, folders: Sequence[PurePosixPath]) -> Modules | None:
    """Reads the first folder that has a modules.json. Raises NoPipelineError for all that cannot be reproduced."""
    for folder in folders:
        reader = _Reader(source, folder)
        if MODULES_FILE in (files := reader.files("", [MODULES_FILE, _MODEL_SETTINGS, *_TEXT_SETTINGS])):
            try:
                return reader.modules(files)
            except (ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
                raise NoPipelineError(
                    f"The files of sentence-transformers in {source.show(folder)} are damaged or incomplete "
                    f"({type(error).__name__}: {str(error)[:200]}). Download or save the checkpoint again."
                ) from None
    return None


@dataclass(frozen=True)
class _Reader:
    source: Source
    folder: PurePosixPath

    def files(self, path: str, names: Sequence[str]) -> dict[str, Path]:
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or not path.isprintable():
            raise ValueError(f"the path {path!r} of a module is outside the checkpoint")
        # A mirror may refuse a file that it lacks, and a module without settings has no folder at all.
        wanted = (self.folder / path / name for name in names)
        listed = (each for each in wanted if each in self._listing or not self._listing)
        return {each.name: file for each in listed if (file := self.source.get(each))}

    @functools.cached_property
    def _listing(self) -> set[PurePosixPath]:
        with suppress(SourceNotFoundError):  # Keys that may read a file need not be allowed to list its folder.
            return set(self.source.files(self.folder))
        return set()

    def modules(self, files: Mapping[str, Path]) -> Modules:
        first, *others = _json(files[MODULES_FILE])
        model = _json(files.get(_MODEL_SETTINGS))
        if self._class_of(first) != "Transformer":
            raise self._refusal(f"the module {first['type']}")
        texts = _json(next((files[name] for name in _TEXT_SETTINGS if name in files), None))
        self._check_transformer(texts)
        is_cross_encoder = model.get("model_type") == "CrossEncoder"
        steps = [step for module in others for step in self._steps(module, is_last=module is others[-1])]
        pooling = steps[0] if steps and isinstance(steps[0], Pooling) else None
        layers = [step for step in steps if not isinstance(step, Pooling)]
        has_head = is_cross_encoder and texts.get("transformer_task") != "feature-extraction" and not steps
        if not (has_head or (pooling and len(layers) == len(steps) - 1)):
            names = ", ".join(self._class_of(module) for module in (first, *others))
            raise self._refusal(f"the modules {names}, and not one Pooling right after the Transformer")
        if width := model.get("truncate_dim"):
            layers.append(Truncate(int(width)))
        prompts = {str(name): str(text or "") for name, text in (model.get("prompts") or {}).items()}
        if (default := model.get("default_prompt_name")) not in (None, *prompts):
            raise KeyError(f"there is no prompt {default!r}")
        longest, lower_case = texts.get("max_seq_length"), bool(texts.get("do_lower_case"))
        activation = model.get("activation_fn")
        return Modules(
            is_cross_encoder, pooling, layers, longest and int(longest), lower_case, prompts, default, activation
        )

    def _check_transformer(self, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            is_harmless = isinstance(value, dict) and value.keys() <= _HARMLESS_ARGUMENTS
            if value and name not in _KNOWN and not is_harmless:
                raise self._refusal(f"a Transformer with the setting {name}")
        if (task := settings.get("transformer_task", "feature-extraction")) not in _TASKS:
            raise self._refusal(f"a Transformer for {task}")
        plain = {"text": {"method": "forward", "method_output_name": _TASKS[task]}}
        if (modalities := settings.get("modality_config", plain)) != plain:
            raise self._refusal(f"a Transformer with a modality_config of its own, for {', '.join(modalities)}")

    def _steps(self, module: Mapping[str, Any], *, is_last: bool) -> Iterator[Pooling | Layer]:
        kind = self._class_of(module)
        if kind == "Dropout":
            return
        if kind not in ("Pooling", "Dense", "Normalize", "LayerNorm"):
            raise self._refusal(f"the module {module['type']}")
        files = self.files(module["path"], [_CONFIG, _WEIGHTS]) if module["path"] else {}
        config = _json(files.get(_CONFIG) if kind in ("Normalize", "LayerNorm") else files[_CONFIG])
        ends = (config.get("module_input_name") or _POOLED, config.get("module_output_name") or _POOLED)
        if ends != (_POOLED, _POOLED) and not (is_last and ends == (_POOLED, "scores")):
            raise self._refusal(f"a {kind} module from {ends[0]} to {ends[1]}")
        if kind == "Pooling":
            yield self._pooling(config)
        elif kind == "Normalize":
            yield Normalize()
        elif kind == "LayerNorm":
            weights = self._weights(module, files)
            yield LayerNorm(weights["norm.weight"], weights["norm.bias"])
        else:
            yield self._dense(config, self._weights(module, files))

    def _pooling(self, config: Mapping[str, Any]) -> Pooling:
        modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
        modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        for mode in (mode for mode in modes if mode not in POOLINGS):
            raise self._refusal(f"the pooling mode {mode}")
        return Pooling(modes, bool(config.get("include_prompt", True)))

    def _dense(self, config: Mapping[str, Any], weights: Arrays) -> Dense:
        activation = config.get("activation_function", "torch.nn.Tanh")
        if (name := torch_class(activation)) not in ACTIVATIONS:
            raise self._refusal(f"a Dense module with the activation {activation}")
        weight, residual = weights["linear.weight"], None
        if config.get("use_residual"):
            is_square = weight.shape[0] == weight.shape[1]
            residual = np.eye(len(weight), dtype=np.float32) if is_square else weights["residual.weight"]
        return Dense(weight, weights["linear.bias"] if config.get("bias", True) else None, name, residual)

    def _weights(self, module: Mapping[str, Any], files: Mapping[str, Path]) -> Arrays:
        if _WEIGHTS not in files:
            raise NoPipelineError(
                f"{self.source.show(self.folder / module['path'])} has no {_WEIGHTS}, and a pickle is never loaded. "
                "Load the checkpoint with sentence-transformers, and save it again."
            )
        with safetensors.safe_open(files[_WEIGHTS], "numpy") as opened:
            return {name: opened.get_tensor(name).astype(np.float32) for name in opened.keys()}  # noqa: SIM118

    def _class_of(self, module: Mapping[str, Any]) -> str:
        """Returns the name of one of sentence-transformers' own classes, whose modules change between releases."""
        path: str = module["type"]
        return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path

    def _refusal(self, what: str) -> NoPipelineError:
        return NoPipelineError(f"{self.source.show(self.folder)} has {what}, which enginetune cannot reproduce.")


def torch_class(path: str) -> str:
    """Returns Tanh for torch.nn.modules.activation.Tanh. A class that is not PyTorch's keeps its whole path."""
    return path.rpartition(".")[2] if path.startswith("torch.") else f"{path} (not PyTorch's)"


def _json(file: Path | None) -> Any:
    return json.loads(file.read_bytes()) if file else {}
