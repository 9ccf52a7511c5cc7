"""Turns texts and images into a model's inputs, as the files beside its checkpoint describe."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidSamplesError, SourceNotFoundError, installed
from enginetune.api.messages import spec_field
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange
from enginetune.model.inputs.axes import describe
from enginetune.model.prepared import Arrays
from enginetune.model.sample_formats.arrays import check_size, evenly, visible_files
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
_TOKENIZER_FILES = ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_IMAGE_SETTINGS = ("preprocessor_config.json",)
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
# What an input takes, by its name. The first match counts.
_ROLES = (("attention_mask", r"mask"), ("token_type_ids", r"type|segment"), ("position_ids", r"position"))
_TOKENS = "input_ids"
_NO_LIMIT = 10**6


@dataclass(frozen=True)
class Preprocessor:
    """A model's tokenizer and settings. Their files are read when first needed, and none can make it run code."""

    source: Source
    folders: Sequence[PurePosixPath]
    """The folders to search, in order."""
    scratch: Path

    def tokenizer(self) -> Any:
        with installed("Reading samples that are text", "enginetune[data]"):
            from transformers import AutoTokenizer
        return self._load(AutoTokenizer.from_pretrained, "tokenizer", _VOCABULARIES, _TOKENIZER_FILES)

    def image_processor(self) -> Any:
        with installed("Reading samples that are images", "enginetune[data]"):
            import PIL  # noqa: F401
            from transformers.models.auto.image_processing_auto import AutoImageProcessor
        load = functools.partial(AutoImageProcessor.from_pretrained, backend="pil")
        return self._load(load, "settings for images", _IMAGE_SETTINGS, ())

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
    def class_names(self) -> dict[str, str]:
        return dict(self.config.get("id2label") or {})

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
            f"These samples need the model's {what}, and {self.source.show(self.folders[0])} has no {needed[0]}. "
            "Name the repository or the folder that has it in " + spec_field("inputs.preprocessor.uri") + "."
        )


def class_numbers(labels: Sequence[object], class_names: Mapping[str, str]) -> list[object]:
    """Turns each label that is a number or a class's name into a number. Any other stays text."""
    numbers = {_plain(name): int(number) for number, names in class_names.items() for name in names.split(",")}
    numbers |= {_plain(name): int(number) for number, name in class_names.items()}

    def number_of(label: object) -> object:
        if not isinstance(label, str):
            return list(map(number_of, label)) if isinstance(label, list) else label  # A tagger has one for each token.
        with suppress(ValueError):
            return float(label)
        return numbers.get(_plain(label), label)

    return list(map(number_of, labels))


def _plain(name: object) -> str:
    return " ".join(str(name).replace("_", " ").lower().split())


def image_paths(source: Source) -> list[PurePosixPath]:
    return evenly([path for path in visible_files(source) if path.suffix.lower() in _SUFFIXES])


def class_folders(source: Source, paths: Sequence[PurePosixPath]) -> list[str] | None:
    """Returns each image's folder, if every image is in a subfolder of the samples."""
    return None if any(path.parent == source.path for path in paths) else [path.parent.name for path in paths]


def image_calls(
    source: Source, paths: Sequence[PurePosixPath], inputs: Sequence[TensorSpec], preprocessor: Preprocessor
) -> list[Arrays]:
    pixels = [spec for spec in inputs if len(spec.shape) == 4 and spec.dtype.startswith("float")]
    if len(pixels) != 1:
        raise InvalidSamplesError(
            "Images need a model with one input of floats with four axes, and this one takes "
            f"{', '.join(map(describe, inputs[:16]))}. Give its samples as arrays."
        )
    processor = preprocessor.image_processor()
    from PIL import Image, ImageOps, UnidentifiedImageError

    is_channels_last = pixels[0].shape[3] in (1, 3) and pixels[0].shape[1] not in (1, 3)
    mode = "L" if pixels[0].shape[3 if is_channels_last else 1] == 1 else "RGB"
    calls, size = [], 0
    for path in paths:
        try:
            with Image.open(source.get(path) or "") as image:
                upright = ImageOps.exif_transpose(image).convert(mode)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "it is no image" if isinstance(error, UnidentifiedImageError) else error
            raise InvalidSamplesError(f"Cannot read {source.show(path)}: {cause}. Replace or remove it.") from None
        arrays = {name: np.asarray(value) for name, value in processor(upright, return_tensors="np").items()}
        values = arrays.pop("pixel_values")
        calls.append(arrays | {pixels[0].name: values.transpose(0, 2, 3, 1) if is_channels_last else values})
        check_size(size := size + values.nbytes, source.show(source.path))
    return calls


def text_calls(
    columns: Sequence[Sequence[object]],
    inputs: Sequence[TensorSpec],
    dims: Mapping[str, DimRange],
    preprocessor: Preprocessor,
) -> tuple[list[Arrays], list[str]]:
    """Returns a call for each text, and notes. A call has its text's length, as far as the model and the job allow."""
    roles = _roles(inputs)
    axis = next(spec.shape[1] for spec in inputs if roles.get(spec.name) == _TOKENS)
    tokenizer = preprocessor.tokenizer()
    longest = min(tokenizer.model_max_length, preprocessor.config.get("max_position_embeddings", _NO_LIMIT))
    served = DimRange.model_validate(axis) if isinstance(axis, int) else dims.get(axis)
    shortest, longest = (served.min, served.max) if served else (1, longest)
    texts = [[str(text) for text in column] for column in columns]
    encoded = tokenizer(
        *texts, truncation=True, max_length=longest, return_token_type_ids=True, return_attention_mask=True
    )
    calls = []
    for index, tokens in enumerate(encoded[_TOKENS]):
        missing = max(shortest - len(tokens), 0)
        sides = (missing, 0) if tokenizer.padding_side == "left" else (0, missing)
        fills = {_TOKENS: tokenizer.pad_token_id or 0, "attention_mask": 0, "token_type_ids": 0}
        row = {
            key: np.pad(np.array(encoded[key][index], np.int64), sides, constant_values=fill)
            for key, fill in fills.items()
        }
        row["position_ids"] = np.maximum(row["attention_mask"].cumsum() - 1, 0)
        calls.append({name: row[role][None] for name, role in roles.items()})
    cut = sum(bool(encoding.overflowing) for encoding in encoded.encodings or ())
    return calls, [f"{cut} of the {len(calls)} texts were cut to {longest} tokens."] if cut else []


def _roles(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    roles = {
        spec.name: next((role for role, words in _ROLES if re.search(words, spec.name.lower())), _TOKENS)
        for spec in inputs
        if len(spec.shape) == 2 and ("int" in spec.dtype or "mask" in spec.name.lower())
    }
    if list(roles.values()).count(_TOKENS) != 1:
        raise InvalidSamplesError(
            "Text needs a model with one input of tokens, as integers [batch, length], and this one takes "
            f"{', '.join(map(describe, inputs[:16]))}. Give its samples as arrays."
        )
    return roles
