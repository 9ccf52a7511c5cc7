"""The files of a pipeline, which go from the prepare stage into the engine's folder."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from enginetune.api.errors import InvalidModelError
from enginetune.api.pipeline import (
    HEAD_FILE,
    MEL_FILTERS_FILE,
    PIPELINE_FOLDER,
    SETTINGS_FILE,
    TOKENIZER_FILE,
    PipelineSettings,
)
from enginetune.model.prepared import Array
from enginetune.store.objects import bytes_digest


class NoPipelineError(InvalidModelError):
    """A model cannot have its pipeline, though it could be tuned without one."""


@dataclass(frozen=True)
class PipelineParts:
    """All that a pipeline adds to a model."""

    settings: PipelineSettings
    tokenizer: str | None = None
    """The content of tokenizer.json."""
    head: onnx.ModelProto | None = None
    """The nodes that follow the model's own, such as pooling. An engine keeps them to check a refit."""
    mel_filters: Array | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        tokenizer, head = folder / TOKENIZER_FILE, folder / HEAD_FILE
        return cls(
            PipelineSettings.model_validate_json((folder / SETTINGS_FILE).read_bytes()),
            tokenizer.read_text(encoding="utf-8") if tokenizer.is_file() else None,
            onnx.ModelProto.FromString(head.read_bytes()) if head.is_file() else None,
        )

    def write(self, folder: Path) -> None:
        (folder / PIPELINE_FOLDER).mkdir()
        for name, content in self._files().items():
            (folder / name).write_bytes(content)

    def digest_with(self, model_digest: str) -> str:
        """Returns the digest of the model with this pipeline. Another tokenizer or prompt makes it another model."""
        return bytes_digest("\n".join([model_digest, *map(bytes_digest, self._files().values())]).encode())

    def with_texts(self, **changes: Any) -> Self:
        assert self.settings.texts
        return replace(self, settings=self.settings.replace(texts=self.settings.texts.replace(**changes)))

    def _files(self) -> dict[str, bytes]:
        files = {SETTINGS_FILE: self.settings.to_json(indent=1).encode()}
        files |= {TOKENIZER_FILE: self.tokenizer.encode()} if self.tokenizer else {}
        if self.mel_filters is not None:
            np.save(content := io.BytesIO(), self.mel_filters)
            files[MEL_FILTERS_FILE] = content.getvalue()
        return files | ({HEAD_FILE: self.head.SerializeToString()} if self.head else {})
