"""An engine that also takes texts and images."""

import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from enginetune.api.errors import InvalidInputsError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import PipelineKind
from enginetune.model.prepared import Array
from enginetune.pipelines.pipeline import Pipeline
from enginetune.runtime.engine import Engine
from enginetune.runtime.loading import open_stored
from enginetune.runtime.stored import fetch

# The engine regroups the rows of a call by their lengths, and wastes less the more it has to choose from.
_TEXTS_OF_A_CALL = 512
_IMAGES_OF_A_CALL = 16
_MOST_DECODERS = 8


class PipelineEngine(Engine):
    """What `enginetune.load` gives: an engine, with the method of its pipeline if it has one.

    Each method takes any number of items. One item that is not in a list gives one answer that is not in a list.
    """

    pipeline: Pipeline | None = None

    def embed(self, items: Any, *, prompt_name: str | None = None, prompt: str | None = None) -> Array:
        """Returns float32 [n, d] for texts or images.

        `prompt_name` picks one of the checkpoint's prompts, such as "query", and `prompt` gives one as text.
        """
        pipeline = self._pipeline_for(PipelineKind.EMBEDDING)
        listed, is_one = _listed(items, pipeline)
        embeddings = self._answers(pipeline, listed, pipeline.prompt_of(prompt_name, prompt))
        return embeddings[0] if is_one else embeddings

    def rerank(self, query: str, passages: Any, *, prompt_name: str | None = None, prompt: str | None = None) -> Array:
        """Returns float32 [n]: for each passage, in the order given, how well it answers the query."""
        pipeline = self._pipeline_for(PipelineKind.RERANKING)
        if not isinstance(query, str):
            raise InvalidInputsError(f"The query is of the type {type(query).__name__}. Give one string.")
        listed, is_one = _listed(passages, pipeline)
        scores = self._answers(pipeline, [(query, each) for each in listed], pipeline.prompt_of(prompt_name, prompt))
        return scores[0] if is_one else scores

    def classify(self, items: Any, *, top_k: int | None = None) -> Any:
        """Returns {label: probability} for each text, pair of texts or image, with the `top_k` likeliest labels.

        An image is a path, the bytes of a file, a PIL image or an array.
        """
        pipeline = self._pipeline_for(PipelineKind.CLASSIFICATION)
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k > 0):
            raise InvalidInputsError(f"top_k is {top_k!r}. Give a whole number from 1, or None for all labels.")
        listed, is_one = _listed(items, pipeline)
        answers = [pipeline.labelled(row, top_k) for row in self._answers(pipeline, listed, pipeline.prompt_of())]
        return answers[0] if is_one else answers

    def _pipeline_for(self, kind: PipelineKind) -> Pipeline:
        if self.pipeline and self.pipeline.kind is kind:
            return self.pipeline
        own = f"is for {self.pipeline.kind}" if self.pipeline else "takes tensors only"
        method = (self.pipeline.kind if self.pipeline else PipelineKind.NONE).method
        raise InvalidInputsError(
            f"This engine {own}. Call {method}, or tune the model again with "
            + spec_field("model.pipeline")
            + f" set to {kind}."
        )

    def _answers(self, pipeline: Pipeline, items: list[Any], prompt: str) -> Array:
        """Runs the items in calls. Spare threads encode the next ones meanwhile, and only those take memory."""
        usual = _TEXTS_OF_A_CALL if pipeline.takes == "texts" else _IMAGES_OF_A_CALL
        step = pipeline.rows or math.ceil(usual / self.batch_size) * self.batch_size
        answers = np.empty((len(items), *self._answer_shape(pipeline)), np.float32)

        def answer(first: int) -> None:
            batch = pipeline.encode(items[first : first + step], prompt=prompt, first=first)
            answers[first : first + step] = pipeline.answers(self.run(batch.inputs, [pipeline.output]), len(batch))

        if len(starts := range(0, len(items), step)) == 1:
            answer(0)
            return answers
        # The tokenizer has threads of its own, and Pillow has none.
        spare = 1 if pipeline.takes == "texts" else min(os.cpu_count() or 1, _MOST_DECODERS)
        with ThreadPoolExecutor(self.concurrency + spare, "enginetune-pipeline") as threads:
            list(threads.map(answer, starts))
        return answers

    def _answer_shape(self, pipeline: Pipeline) -> list[int]:
        if pipeline.kind is PipelineKind.EMBEDDING:
            return [next(int(spec.shape[1]) for spec in self.signature.outputs if spec.name == pipeline.output)]
        return [len(pipeline.labels)] if pipeline.labels else []


def load(uri: str | os.PathLike[str], *, digest: str | None = None, any_version: bool = False) -> PipelineEngine:
    """Loads an engine with its pipeline, from a folder or a file://, s3://, gs://, az:// or oci:// URI."""
    stored = fetch(os.fspath(uri), digest)
    pipeline = Pipeline.open(stored.folder)
    engine = open_stored(stored, PipelineEngine, any_version=any_version)
    engine.pipeline = pipeline
    return engine


def _listed(items: Any, pipeline: Pipeline) -> tuple[list[Any], bool]:
    """Returns the items as a list, and whether they were one item that was not in a list."""
    is_picture = pipeline.takes == "images" and getattr(items, "ndim", 0) in (2, 3)
    if is_picture or isinstance(items, str | bytes | bytearray | memoryview | os.PathLike | Image.Image):
        return [items], True
    if isinstance(items, Mapping | set | frozenset) or not isinstance(items, Iterable):
        raise InvalidInputsError(f"The {pipeline.takes} are of the type {type(items).__name__}. Give a list of them.")
    return list(items), False
