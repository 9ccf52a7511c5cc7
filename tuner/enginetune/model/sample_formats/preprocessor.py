"""The files beside a checkpoint that say how texts, images and labels become a model's numbers."""

import functools
import importlib
import json
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from enginetune.api.errors import InvalidSamplesError, SourceNotFoundError, installed
from enginetune.api.messages import spec_field
from enginetune.model.sources import Source, gather

_CONFIG = "config.json"
_VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
_TOKENIZER_FILES = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_SETTINGS = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Preprocessor:
    """A model's tokenizer and settings. Their files are read when first needed, and none can make it run code."""

    source: Source
    folders: Sequence[PurePosixPath]
    """The folders to search, in order."""
    scratch: Path

    def tokenizer(self) -> Any:
        with installed("Reading a tokenizer", "enginetune[data]"):
            from transformers import AutoTokenizer
        return self._load(AutoTokenizer.from_pretrained, "tokenizer", _VOCABULARIES, _TOKENIZER_FILES)

    def image_processor(self) -> Any:
        with installed("Reading settings for images", "enginetune[data]"):
            import PIL  # noqa: F401
            from transformers.models.auto.image_processing_auto import AutoImageProcessor
        if self.is_timm:
            with installed("Reading images for a model of timm", "enginetune[timm]"):
                importlib.import_module("timm")
        load = functools.partial(AutoImageProcessor.from_pretrained, backend="pil")
        return self._load(load, "settings for images", (_CONFIG,) if self.is_timm else _SETTINGS, ())

    def feature_extractor(self) -> Any:
        with installed("Reading settings for recordings", "enginetune[data]"):
            from transformers import AutoFeatureExtractor
        return self._load(AutoFeatureExtractor.from_pretrained, "settings for recordings", _SETTINGS, ())

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        for folder in self.folders:
            with suppress(ValueError, SourceNotFoundError):  # It may be some other program's.
                if (file := self.source.get(folder / _CONFIG)) and isinstance(
                    found := json.loads(file.read_bytes()), dict
                ):
                    return found
        return {}

    @property
    def is_timm(self) -> bool:
        """True for a checkpoint of timm, whose config also holds its settings for images."""
        return "pretrained_cfg" in self.config

    @functools.cached_property
    def class_names(self) -> dict[str, str]:
        listed = {str(number): name for number, name in enumerate(self.config.get("label_names") or ())}
        return dict(self.config.get("id2label") or listed or self._imagenet_names())

    def _imagenet_names(self) -> dict[str, str]:
        """Returns the classes of a model of timm that was trained on ImageNet, which only timm itself has."""
        with suppress(ImportError):
            data = importlib.import_module("timm.data") if self.is_timm else None
            if data and (subset := data.infer_imagenet_subset(self.config)):
                return {str(n): name for n, name in enumerate(data.ImageNetInfo(subset).label_descriptions())}
        return {}

    def _load(self, load: Callable[..., Any], what: str, needed: Sequence[str], others: Sequence[str]) -> Any:
        target = self.scratch / what
        for folder in self.folders:
            if gather(self.source, folder, needed, target):
                gather(self.source, folder, (_CONFIG, *others), target)
                try:
                    return load(target, trust_remote_code=False, local_files_only=True)
                except Exception as error:  # Its errors have no common base.
                    cause = " ".join(str(error).replace(str(target), self.source.show(folder)).split())[:300]
                    raise InvalidSamplesError(
                        f"Cannot load the {what} in {self.source.show(folder)}: {cause}"
                    ) from None
        raise InvalidSamplesError(
            f"This job needs the model's {what}, and {self.source.show(self.folders[0])} has no {needed[0]}. "
            "Name the repository or the folder that has it in " + spec_field("inputs.preprocessor.uri") + "."
        )


def class_numbers(labels: Sequence[object], class_names: Mapping[str, str]) -> list[object]:
    """Turns each label that is a number or a class's name into a number. Any other stays text."""
    numbers = {_plain(name): int(number) for number, names in class_names.items() for name in names.split(",")}
    numbers |= {_plain(name): int(number) for number, name in class_names.items()}

    def number_of(label: object) -> object:
        if not isinstance(label, str | float):
            return list(map(number_of, label)) if isinstance(label, list) else label  # A tagger has one for each token.
        with suppress(ValueError):
            if math.isfinite(number := float(label)):
                return number
        return numbers.get(_plain(label), str(label))

    return list(map(number_of, labels))


def _plain(name: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").lower().split()).removesuffix(".")
