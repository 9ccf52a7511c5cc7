"""Chooses the reader for a job's samples, and gives what they hold as arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import ImageSettings
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange
from enginetune.api.validation import suggestion
from enginetune.model.inputs.samples import LABEL
from enginetune.model.prepared import Array, Arrays
from enginetune.model.sample_formats import records
from enginetune.model.sample_formats.arrays import read_sample_files, visible_files
from enginetune.model.sample_formats.images import image_calls, image_paths
from enginetune.model.sample_formats.preprocessor import Preprocessor, class_numbers
from enginetune.model.sample_formats.recordings import recording_calls, recording_paths
from enginetune.model.sample_formats.texts import PipelineTexts, text_calls
from enginetune.model.sources import Source


@dataclass(frozen=True)
class Samples:
    """A job's samples. Their labels, if any, are among their arrays under LABEL."""

    found: Arrays | list[Arrays]
    """One array of all samples for each input, or a list of calls."""
    shows_labels: bool = False
    """True if the samples have labels that are clearly meant as such. A score is then reported unasked."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SampleReader:
    """Reads samples of any form for one model."""

    inputs: Sequence[TensorSpec]
    dims: Mapping[str, DimRange]
    preprocessor: Preprocessor
    runs: Callable[[Arrays], bool]
    """Tells whether the model runs on one sample."""
    columns: Sequence[str] = ()
    labels: str | None = None
    wants_labels: bool = False
    class_names: Mapping[str, str] = field(default_factory=dict)
    """The model's own names of classes, by number. They take precedence over the preprocessor's."""
    widths: Sequence[int | str] = ()
    """The last axis of each output."""
    pipeline: PipelineTexts | ImageSettings | None = None
    """What the engine will encode texts or images with. It takes the preprocessor's place."""

    def read(self, source: Source) -> Samples:
        if source.path.suffix.lower() in records.SUFFIXES and (file := source.get(source.path)):
            return self._from_records(records.read_records(file, source.path.suffix.lower(), source.show(source.path)))
        if paths := image_paths(source):
            return self._from_images(source, paths)
        has_arrays = any(
            path.suffix.lower() in (".npz", ".npy", ".safetensors", ".pb") for path in visible_files(source)
        )
        if not has_arrays and (paths := recording_paths(source)):
            calls, notes = recording_calls(source, paths, self.inputs, self.dims, self.preprocessor)
            return self._labelled(calls, None, notes)
        found = read_sample_files(source, [spec.name for spec in self.inputs])
        calls = found if isinstance(found, list) else [found]
        if self.wants_labels and (key := self._label_key(list(calls[0]))):
            for call in calls:
                if key not in call:
                    raise InvalidSamplesError(f"Some of the samples have no array {key}. Give each one its label.")
                call[LABEL] = call[key]
                if call[key].dtype.kind in "US":
                    names, places = np.unique(call[key], return_inverse=True)
                    call[LABEL] = np.array(class_numbers(names.astype(str).tolist(), self._names()))[places]
        return Samples(found)

    def _from_images(self, source: Source, paths: Sequence[PurePosixPath]) -> Samples:
        """Labels images by their folders. If the model names no classes, folders count in order, as in training."""
        names = [] if any(path.parent == source.path for path in paths) else sorted({p.parent.name for p in paths})
        settings = self.pipeline if isinstance(self.pipeline, ImageSettings) else self.preprocessor
        calls = image_calls(source, paths, self.inputs, settings, is_scored=bool(names))
        labels: list[object] = [path.parent.name for path in calls] if names else []
        notes = [f"{len(calls)} of the {len(paths)} images were drawn."] if len(calls) < len(paths) else []
        is_unnamed = all(name.startswith("LABEL_") for name in self._names().values())
        if names and is_unnamed and not any(map(str.isdecimal, names)) and len(names) in self.widths:
            labels = [names.index(path.parent.name) for path in calls]
            notes.append(
                f"The classes are numbered as their folders sort: {names[0]} is 0, and {names[-1]} is {len(names) - 1}."
            )
        return self._labelled(list(calls.values()), labels, notes)

    def _names(self) -> Mapping[str, str]:
        return self.class_names or self.preprocessor.class_names

    def _from_records(self, table: records.Table) -> Samples:
        key = self._label_key(table.columns)
        labels = table.column(key) if key else None
        if any(spec.name in table.columns for spec in self.inputs) and not self.columns:
            return self._labelled(table.arrays(self.inputs), labels, [])
        columns = table.text_columns(self.columns, key)
        texts = [table.column(name) for name in columns]
        tokenizer = self.pipeline if isinstance(self.pipeline, PipelineTexts) else self.preprocessor
        calls, notes = text_calls(texts, self.inputs, self.dims, tokenizer, self.runs)
        if len(table.columns) > len(columns) + bool(key):
            notes.append(
                f"The text was read from {' and '.join(columns)}. "
                + spec_field("inputs.samples.columns")
                + " names others."
            )
        return self._labelled(calls, labels, notes)

    def _label_key(self, keys: Sequence[str]) -> str | None:
        if self.labels and self.labels not in keys:
            raise InvalidSamplesError(
                spec_field("accuracy.task.labels")
                + f": the samples have no {self.labels!r}; {suggestion(self.labels, keys)}"
            )
        inputs = {spec.name for spec in self.inputs}
        return self.labels or next(
            (key for key in keys if key.lower() in records.LABEL_NAMES and key not in inputs), None
        )

    def _labelled(self, calls: list[Arrays], labels: Sequence[object] | None, notes: list[str]) -> Samples:
        for call, label in zip(calls, class_numbers(labels, self._names()), strict=True) if labels else ():
            call[LABEL] = np.asarray(label)[None]
        # A model with a fixed batch takes several samples in a call.
        if any(
            isinstance(size := spec.shape[0], int) and size > 1
            for spec in self.inputs
            if spec.name in calls[0] and len(spec.shape) > 1
        ):
            return Samples({key: _stacked([call[key] for call in calls]) for key in calls[0]}, bool(labels), notes)
        return Samples(calls, bool(labels), notes)


def _stacked(rows: Sequence[Array]) -> Array:
    if len({row.shape for row in rows}) > 1:
        raise InvalidSamplesError(
            "The model has a fixed batch, so its samples need one size. Set that in " + spec_field("inputs.dims") + "."
        )
    return np.concatenate(rows)
