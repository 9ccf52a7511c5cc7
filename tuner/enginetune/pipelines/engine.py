"""An engine that also takes texts, images and recordings."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from enginetune.api.errors import InvalidInputsError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import PipelineKind
from enginetune.model.decoding.generation import Request
from enginetune.model.encoding.prompts import is_chat
from enginetune.model.prepared import Array
from enginetune.pipelines.answers import answered, streamed
from enginetune.pipelines.decoding import DecodingPipeline, Options
from enginetune.pipelines.loop import DecodingLoop, decoder_of
from enginetune.pipelines.pipeline import Pipeline, open_pipeline
from enginetune.runtime.engine import Engine
from enginetune.runtime.loading import open_stored
from enginetune.runtime.stored import LocalEngine, fetch

if TYPE_CHECKING:
    from enginetune.runtime.refit.parts import Parts

# The engine regroups the rows of a call by their lengths, and wastes less the more it has to choose from.
_TEXTS_OF_A_CALL = 512
_IMAGES_OF_A_CALL = 16
_MOST_DECODERS = 8
_USUAL_NEW_TOKENS = 64
_FILES = (str, bytes, bytearray, memoryview, os.PathLike)


class PipelineEngine(Engine):
    """What `enginetune.load` gives: an engine, with the method of its pipeline if it has one.

    Each method takes any number of items. One item that is not in a list gives one answer that is not in a list.
    """

    pipeline: Pipeline | DecodingPipeline | None = None
    loop: DecodingLoop | None = None
    _encoder: Engine | None = None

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

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int | None = _USUAL_NEW_TOKENS,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Any:
        """Returns the new text for each prompt: a string, or a list of messages for the checkpoint's chat template.

        It is greedy unless `temperature`, `top_p`, `top_k` or `seed` is given. A text ends before any of `stop`.
        """
        pipeline, loop = self._loop_for(PipelineKind.GENERATION)
        options = Options(max_new_tokens, temperature, top_p, top_k, seed, stop)
        is_one = isinstance(prompts, str) or is_chat(prompts)
        listed = [prompts] if is_one else _as_list(prompts, "prompts")
        requests = [pipeline.request(each, options, f"Prompt {number}") for number, each in enumerate(listed)]
        texts = [text for _, text in answered(loop, requests)]
        return texts[0] if is_one else texts

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = _USUAL_NEW_TOKENS,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Iterator[str]:
        """Returns the text that `generate` gives for one prompt, piece by piece as it comes."""
        pipeline, loop = self._loop_for(PipelineKind.GENERATION)
        options = Options(max_new_tokens, temperature, top_p, top_k, seed, stop)
        return streamed(loop, *pipeline.request(prompt, options))

    def transcribe(self, recordings: Any, *, language: str | None = None) -> Any:
        """Returns the text of each recording: a path, the bytes of a WAV or FLAC file, or an array at 16 kHz.

        `language` is a code such as "en". Without it the model finds the language.
        """
        pipeline, loop = self._loop_for(PipelineKind.TRANSCRIPTION)
        is_one = isinstance(recordings, _FILES) or hasattr(recordings, "ndim")
        listed, owners = [recordings] if is_one else _as_list(recordings, "recordings"), list[int]()

        def requests() -> Iterator[tuple[Request, None]]:
            for number, recording in enumerate(listed):
                for request in pipeline.windows(recording, language, f"Recording {number}"):
                    owners.append(number)
                    yield request, None

        windows = [list[list[int]]() for _ in listed]
        for (tokens, _), owner in zip(answered(loop, requests()), owners, strict=True):
            windows[owner].append(tokens)
        texts = list(map(pipeline.transcript, windows))
        return texts[0] if is_one else texts

    def close(self) -> None:
        super().close()
        if self._encoder:
            self._encoder.close()

    def _refittable_parts(self) -> "Parts":
        return [*super()._refittable_parts(), *(self._encoder._refittable_parts() if self._encoder else ())]

    def _loop_for(self, kind: PipelineKind) -> tuple[DecodingPipeline, DecodingLoop]:
        if isinstance(self.pipeline, DecodingPipeline) and self.loop and self.pipeline.kind is kind:
            return self.pipeline, self.loop
        raise self._not_for(kind)

    def _pipeline_for(self, kind: PipelineKind) -> Pipeline:
        if isinstance(self.pipeline, Pipeline) and self.pipeline.kind is kind:
            return self.pipeline
        raise self._not_for(kind)

    def _not_for(self, kind: PipelineKind) -> InvalidInputsError:
        own = f"is for {self.pipeline.kind}" if self.pipeline else "takes tensors only"
        method = (self.pipeline.kind if self.pipeline else PipelineKind.NONE).method
        return InvalidInputsError(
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
    return open_whole(stored, any_version=any_version)


def open_whole(stored: LocalEngine, *, any_version: bool = False) -> PipelineEngine:
    """Starts a verified engine, with its pipeline and its encoder."""
    pipeline = open_pipeline(stored.folder)
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(open_stored(stored, PipelineEngine, any_version=any_version))
        engine.pipeline = pipeline
        if encoder := stored.encoder:
            engine._encoder = open_stored(encoder, Engine, any_version=any_version)
        if isinstance(pipeline, DecodingPipeline):
            decoder = decoder_of(engine, pipeline.settings, engine._encoder.run if engine._encoder else None)
            engine.loop = DecodingLoop(decoder, pipeline.settings, engine.device)
        on_failure.pop_all()
    return engine


def _listed(items: Any, pipeline: Pipeline) -> tuple[list[Any], bool]:
    """Returns the items as a list, and whether they were one item that was not in a list."""
    is_picture = pipeline.takes == "images" and getattr(items, "ndim", 0) in (2, 3)
    if is_picture or isinstance(items, (*_FILES, Image.Image)):
        return [items], True
    return _as_list(items, pipeline.takes), False


def _as_list(items: Any, what: str) -> list[Any]:
    if isinstance(items, Mapping | set | frozenset) or not isinstance(items, Iterable):
        raise InvalidInputsError(f"The {what} are of the type {type(items).__name__}. Give a list of them.")
    return list(items)
