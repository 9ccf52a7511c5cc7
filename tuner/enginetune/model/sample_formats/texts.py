"""Turns texts into a model's inputs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.pipeline import TextRole, TextSettings
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange
from enginetune.model.encoding.texts import TextEncoder
from enginetune.model.inputs.axes import describe
from enginetune.model.loading.longest import longest_size
from enginetune.model.prepared import Arrays
from enginetune.model.sample_formats.preprocessor import Preprocessor

# What an input takes, by its name. The first match counts.
_ROLES: tuple[tuple[TextRole, str], ...] = (
    ("attention_mask", r"mask"),
    ("token_type_ids", r"type|segment"),
    ("position_ids", r"position"),
)
_TOKENS: TextRole = "input_ids"
_SHORT = 16
# Attention over a whole document would take all memory. A job's range may go further.
MOST_TOKENS = 4096
_MOST_LETTERS_OF_A_TOKEN = 100


@dataclass(frozen=True)
class _Encoder:
    tokenizer: Any
    roles: Mapping[str, TextRole]

    @property
    def longest(self) -> int:
        return int(self.tokenizer.model_max_length)

    def call(self, texts: Sequence[str], shortest: int, longest: int) -> Arrays:
        """Returns the inputs for a text or a pair, padded or cut to these lengths."""
        letters, is_cut_left = longest * _MOST_LETTERS_OF_A_TOKEN, self.tokenizer.truncation_side == "left"
        encoded = self.tokenizer(
            *(text[-letters:] if is_cut_left else text[:letters] for text in texts),
            truncation=True,
            max_length=longest,
            return_token_type_ids=True,
            return_attention_mask=True,
        )
        missing = max(shortest - len(encoded[_TOKENS]), 0)
        sides = (missing, 0) if self.tokenizer.padding_side == "left" else (0, missing)
        fills = {_TOKENS: self.tokenizer.pad_token_id or 0, "attention_mask": 0, "token_type_ids": 0}
        row = {key: np.pad(np.array(encoded[key], np.int64), sides, constant_values=v) for key, v in fills.items()}
        row["position_ids"] = np.maximum(row["attention_mask"].cumsum() - 1, 0)
        return {name: row[role][None] for name, role in self.roles.items()}


@dataclass(frozen=True)
class PipelineTexts:
    """Encodes samples just as the engine's pipeline will encode a caller's texts."""

    settings: TextSettings
    tokenizer: str
    _encoders: dict[int, TextEncoder] = field(default_factory=dict)

    @property
    def longest(self) -> int:
        return self.settings.longest

    def call(self, texts: Sequence[str], shortest: int, longest: int) -> Arrays:
        if longest not in self._encoders:
            self._encoders[longest] = TextEncoder(self.settings.replace(longest=longest), self.tokenizer)
        encoder = self._encoders[longest].padding(self.settings.padding_side, shortest)
        prompt = self.settings.prompts.get(self.settings.default_prompt or "", "")
        return encoder.encode([texts if len(texts) > 1 else texts[0]], prompt)[0]


def text_calls(
    columns: Sequence[Sequence[object]],
    inputs: Sequence[TensorSpec],
    dims: Mapping[str, DimRange],
    preprocessor: Preprocessor | PipelineTexts,
    runs: Callable[[Arrays], bool],
) -> tuple[list[Arrays], list[str]]:
    """Returns a call for each text, and notes. A call has its text's length, as far as the model and the job allow."""
    roles = input_roles(inputs)
    axis = next(spec.shape[1] for spec in inputs if roles.get(spec.name) == _TOKENS)
    encoder = preprocessor if isinstance(preprocessor, PipelineTexts) else _Encoder(preprocessor.tokenizer(), roles)
    served = DimRange.model_validate(axis) if isinstance(axis, int) else dims.get(axis)
    shortest, longest = (served.min, served.max) if served else (1, min(encoder.longest, MOST_TOKENS))
    rows = [[str(text) for text in row] for row in zip(*columns, strict=True)]
    # One token more shows which texts are too long.
    calls = [encoder.call(row, shortest, longest + 1) for row in rows]
    lengths = [next(iter(call.values())).shape[1] for call in calls]
    if not served:
        row = rows[int(np.argmax(lengths))]
        longest = _longest_taken(lambda size: runs(encoder.call(row, 1, size)), min(max(lengths), longest))
    too_long = [index for index, length in enumerate(lengths) if length > longest]
    for index in too_long:
        calls[index] = encoder.call(rows[index], shortest, longest)
    return calls, [f"{len(too_long)} of the {len(calls)} texts were cut to {longest} tokens."] if too_long else []


def _longest_taken(runs: Callable[[int], bool], wanted: int) -> int:
    """Returns how many of the wanted tokens the model takes. If even a few fail, a later step explains why."""
    return longest_size(runs, _SHORT, wanted) if wanted > _SHORT and runs(_SHORT) else wanted


def input_roles(inputs: Sequence[TensorSpec]) -> dict[str, TextRole]:
    """Returns what each input takes from a tokenizer. One that takes nothing from it is left out."""
    roles: dict[str, TextRole] = {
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
