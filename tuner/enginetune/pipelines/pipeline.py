"""The steps before and after an engine's run. They load no runtime, so a process may have them without the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from enginetune.api.errors import InvalidEngineError, InvalidInputsError, in_one_line
from enginetune.api.pipeline import SETTINGS_FILE, TOKENIZER_FILE, PipelineKind, PipelineSettings
from enginetune.api.validation import suggestion
from enginetune.model.encoding.answers import activated
from enginetune.model.encoding.images import ImageEncoder
from enginetune.model.encoding.texts import TextEncoder
from enginetune.model.prepared import Array, Arrays
from enginetune.pipelines.decoding import DecodingPipeline


@dataclass(frozen=True)
class Batch:
    """The inputs for one call of an engine."""

    inputs: Arrays
    tokens: Array
    """The number of tokens of each item, without padding. It is 0 for an image."""

    def __len__(self) -> int:
        return len(self.tokens)


class Pipeline:
    """Turns texts or images into an engine's inputs, and its outputs into answers. Any number of threads may use it."""

    def __init__(self, settings: PipelineSettings, folder: Path) -> None:
        self.settings = settings
        self.kind, self.labels, self.output, self.rows = settings.kind, settings.labels, settings.output, settings.rows
        self.takes: Literal["texts", "images"] = "texts" if settings.texts else "images"
        self.longest = settings.texts.longest if settings.texts else None
        self.prompts = settings.texts.prompts if settings.texts else {}
        tokenizer = folder / TOKENIZER_FILE
        self._texts = TextEncoder(settings.texts, tokenizer.read_text(encoding="utf-8")) if settings.texts else None
        self._images = ImageEncoder(settings.images) if settings.images else None

    def prompt_of(self, name: str | None = None, prompt: str | None = None) -> str:
        """Returns the text that goes before each text: the given one, the one of that name, or else the default."""
        if name is not None and prompt is not None:
            raise InvalidInputsError("Give a prompt or the name of one, and not both.")
        if not isinstance(prompt, str | None) or (prompt and not self._texts):
            raise InvalidInputsError("A prompt is one string, and only a model of texts takes one.")
        if name is not None and not (isinstance(name, str) and name in self.prompts):
            known = suggestion(str(name), list(self.prompts)) if self.prompts else "it has none, so give its text."
            raise InvalidInputsError(f"The model has no prompt named {str(name)[:80]!r}; {known}")
        if prompt is not None or not self.settings.texts:
            return prompt or ""
        return self.prompts.get(name or self.settings.texts.default_prompt or "", "")

    def encode(
        self, items: Sequence[Any], *, prompt_name: str | None = None, prompt: str | None = None, first: int = 0
    ) -> Batch:
        """Returns one padded batch for texts, pairs of texts or images. Errors number the items from `first`.

        If the pipeline has `rows`, there may be no more items than that, and fewer are repeated to fill the batch.
        """
        text = self.prompt_of(prompt_name, prompt)
        if self._texts:
            inputs, tokens = self._texts.encode(items, text, first)
        else:
            assert self._images
            inputs, tokens = self._images.encode(items, first), np.zeros(len(items), np.int64)
        return self._filled(inputs, tokens)

    def encode_tokens(self, rows: Sequence[list[int]]) -> Batch:
        """Returns one padded batch for lists of tokens, which are run as they are. The model must take texts."""
        assert self._texts
        return self._filled(*self._texts.encode_tokens(rows))

    def _filled(self, inputs: Arrays, tokens: Array) -> Batch:
        if self.rows and 0 < len(tokens) < self.rows:
            inputs = {name: array[np.arange(self.rows) % len(tokens)] for name, array in inputs.items()}
        return Batch(inputs, tokens)

    def answers(self, outputs: Mapping[str, Array], count: int | None = None) -> Array:
        """Returns the answers for the first `count` rows, in float32: embeddings, scores or probabilities."""
        scores = outputs[self.output][:count]
        answers = activated(scores if scores.ndim > 1 else scores[:, None], self.settings.activation)
        return answers[:, 0] if self.kind is PipelineKind.RERANKING else answers

    def labelled(self, probabilities: Array, top_k: int | None = None) -> dict[str, float]:
        """Returns one row of a classifier's answers by label, with the likeliest first."""
        order = np.argsort(-probabilities, kind="stable")[:top_k]
        return dict(zip([self.labels[index] for index in order.tolist()], probabilities[order].tolist(), strict=True))


def open_pipeline(folder: Path) -> Pipeline | DecodingPipeline | None:
    """Reads the pipeline in an engine's verified folder. Returns None for an engine that takes tensors only."""
    if not (file := folder / SETTINGS_FILE).is_file():
        return None
    try:
        settings = PipelineSettings.model_validate_json(file.read_bytes())
    except ValidationError as error:  # A setting that is skipped would change the answers.
        raise InvalidEngineError(
            f"{file} has settings that this release does not know: {in_one_line(error)}. Upgrade it."
        ) from None
    return DecodingPipeline(settings, folder) if settings.decoder else Pipeline(settings, folder)
