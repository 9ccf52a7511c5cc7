"""Turns WAV and FLAC files into the inputs of a model that has no pipeline for them, such as wav2vec 2.0."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from enginetune.api.errors import InvalidInputsError, InvalidSamplesError
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange
from enginetune.model.encoding.recordings import SUFFIXES, read_blocks
from enginetune.model.inputs.axes import describe
from enginetune.model.prepared import Array, Arrays
from enginetune.model.sample_formats.arrays import shuffled, visible_files
from enginetune.model.sample_formats.preprocessor import Preprocessor
from enginetune.model.sources import Source

_MOST_USED = 200
# Attention over a longer piece takes gigabytes, and such models are trained on shorter ones.
_USUAL_SECONDS = 30


def recording_paths(source: Source) -> list[PurePosixPath]:
    files = [source.path] if source.path.suffix.lower() in SUFFIXES else visible_files(source)
    return [path for path in files if path.suffix.lower() in SUFFIXES]


def recording_calls(
    source: Source,
    paths: Sequence[PurePosixPath],
    inputs: Sequence[TensorSpec],
    dims: Mapping[str, DimRange],
    preprocessor: Preprocessor,
) -> tuple[list[Arrays], list[str]]:
    """Returns a call for the start of each recording that is drawn, and notes."""
    extractor, calls, cut = preprocessor.feature_extractor(), list[Arrays](), 0
    rate, names = extractor.sampling_rate, {spec.name for spec in inputs}
    lengths = [spec.shape[1] for spec in inputs if len(spec.shape) == 2 and spec.dtype.startswith("float")]
    stated = [
        dims[axis].max if isinstance(axis, str) else axis for axis in lengths if axis in dims or isinstance(axis, int)
    ]
    most = min(stated, default=_USUAL_SECONDS * rate)
    for path in (paths[index] for index in sorted(shuffled(len(paths))[:_MOST_USED])):
        samples = _start(source, path, rate, most + 1)
        made = extractor(samples[:most], sampling_rate=rate, return_tensors="np", return_attention_mask=True)
        if (main := extractor.model_input_names[0]) not in names:
            raise InvalidSamplesError(
                f"The settings for recordings make {main}, and the model takes "
                f"{', '.join(map(describe, inputs[:16]))}. Give its samples as arrays."
            )
        calls.append({name: np.asarray(value) for name, value in made.items() if name in names})
        cut += len(samples) > most
    notes = [f"{len(calls)} of the {len(paths)} recordings were drawn."] if len(calls) < len(paths) else []
    return calls, notes + [f"{cut} of the recordings were cut to {most / rate:.3g} s."] * bool(cut)


def _start(source: Source, path: PurePosixPath, rate: int, count: int) -> Array:
    """Returns at least `count` samples, if the recording has as many."""
    held, shown = np.zeros(0, np.float32), f"The recording {source.show(path)}"
    if not (file := source.get(path)):
        raise InvalidSamplesError(f"{shown} does not exist. Check the path.")
    try:
        for block in read_blocks(file, rate, shown):
            if len(held := np.concatenate([held, block])) >= count:
                break
    except InvalidInputsError as error:
        raise InvalidSamplesError(str(error)) from None
    return held
