"""The pipeline's steps in the prepare stage: one before the model is first run, and one when its sizes are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from enginetune.api.domain import Domain
from enginetune.api.pipeline import ImageSettings, PipelineKind
from enginetune.api.signature import Signature
from enginetune.api.spec import TuningJobSpec
from enginetune.model.inputs.declared import declared_inputs
from enginetune.model.loading.fetch import ModelFile
from enginetune.model.pipeline.choice import Intent, choose_pipeline
from enginetune.model.pipeline.fitting import fitted, with_usual_sizes
from enginetune.model.pipeline.head import graft
from enginetune.model.pipeline.parts import NoPipelineError, PipelineParts
from enginetune.model.reference.session import Reference
from enginetune.model.sample_formats.texts import PipelineTexts


@dataclass(frozen=True)
class Attached:
    """A model's pipeline, if it has one, before it is fitted to the engine's sizes."""

    intent: Intent
    parts: PipelineParts | None
    spec: TuningJobSpec
    """The job, with sizes to time if it had none."""
    notes: Sequence[str]

    @property
    def encoder(self) -> PipelineTexts | ImageSettings | None:
        if self.parts and self.parts.settings.texts and self.parts.tokenizer:
            return PipelineTexts(self.parts.settings.texts, self.parts.tokenizer)
        return self.parts.settings.images if self.parts else None

    @property
    def embeds(self) -> bool:
        return self.parts is not None and self.parts.settings.kind is PipelineKind.EMBEDDING

    def digest_with(self, model_digest: str) -> str:
        return self.parts.digest_with(model_digest) if self.parts else model_digest

    def write(self, folder: Path, signature: Signature, served: Domain, reference: Reference) -> list[str]:
        """Writes the pipeline into the prepared folder, and returns all notes on it."""
        if not self.parts:
            return list(self.notes)
        try:
            parts, notes = fitted(self.parts, signature, served, reference)
        except NoPipelineError as error:
            return [self.intent.given_up(error)]
        parts.write(folder)
        return [*notes, *self.notes]


def attach_pipeline(
    spec: TuningJobSpec, intent: Intent, file: ModelFile, model: onnx.ModelProto, engine: Path | None
) -> Attached:
    """Gives the model the head of its pipeline. That is the pipeline of `engine`, if such a folder is given."""
    parts, notes = (PipelineParts.read(engine), []) if engine else choose_pipeline(spec, intent, file, model)
    if not parts:
        return Attached(intent, None, spec, notes)
    if parts.head:
        graft(model, parts.head)
    inputs, own = with_usual_sizes(spec.inputs, parts.settings, declared_inputs(model))
    return Attached(intent, parts, spec.replace(inputs=inputs), [*notes, *own])
