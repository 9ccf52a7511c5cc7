"""Turns texts, or pairs of them, into calls of a model."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange
from enginetune.model.inputs.axes import describe
from enginetune.model.prepared import Arrays
from enginetune.model.sample_formats.preprocessor import Preprocessor

# What an input takes, by its name. The first match counts.
_ROLES = (("attention_mask", r"mask"), ("token_type_ids", r"type|segment"), ("position_ids", r"position"))
_TOKENS = "input_ids"
_NO_LIMIT = 10**6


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
