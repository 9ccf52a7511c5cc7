"""Turns a folder of images into a model's inputs."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.pipeline import ImageSettings
from enginetune.api.signature import TensorSpec
from enginetune.model.encoding.images import ImageEncoder, UnreadableImageError, decoded
from enginetune.model.inputs.axes import describe
from enginetune.model.inputs.samples import MOST_SAMPLES
from enginetune.model.prepared import Arrays
from enginetune.model.sample_formats.arrays import shuffled, visible_files
from enginetune.model.sample_formats.preprocessor import Preprocessor
from enginetune.model.sources import Source

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
# The examples of the accuracy check hold no more than the first of these, and those of a task than the second.
_MOST_BYTES, _MOST_SCORED_BYTES = 256 * 2**20, 1280 * 2**20
_FEWEST = 48
_DARK = 16
_AS_ARRAYS = "Scale the images as your model's were, and give them as arrays"


def image_paths(source: Source) -> list[PurePosixPath]:
    return [path for path in visible_files(source) if path.suffix.lower() in _SUFFIXES]


def pixel_inputs(inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in inputs if len(spec.shape) == 4 and spec.dtype.startswith("float")]


def pixel_layout(pixels: TensorSpec) -> tuple[str, bool]:
    """Returns the mode of Pillow that an input takes, and whether its channels come last."""
    is_channels_last = pixels.shape[3] in (1, 3) and pixels.shape[1] not in (1, 3)
    return "L" if pixels.shape[3 if is_channels_last else 1] == 1 else "RGB", is_channels_last


def image_calls(
    source: Source,
    paths: Sequence[PurePosixPath],
    inputs: Sequence[TensorSpec],
    preprocessor: Preprocessor | ImageSettings,
    *,
    is_scored: bool,
) -> dict[PurePosixPath, Arrays]:
    """Returns a call for as many images as are used, drawn from all over the folder."""
    if len(pixels := pixel_inputs(inputs)) != 1:
        raise InvalidSamplesError(
            "Images need a model with one input of floats with four axes, and this one takes "
            f"{', '.join(map(describe, inputs[:16]))}. Give its samples as arrays."
        )
    mode, _ = pixel_layout(pixels[0])
    encode = (
        ImageEncoder(preprocessor).encode if isinstance(preprocessor, ImageSettings) else _encoder(preprocessor, inputs)
    )
    calls, peaks, left = {}, [], _MOST_SCORED_BYTES if is_scored else _MOST_BYTES
    for path in (paths[index] for index in shuffled(len(paths))[:MOST_SAMPLES]):
        image, peak = _opened(source, path, mode)
        peaks += [] if peak is None else [peak]
        calls[path] = encode([image])
        if (left := left - sum(array.nbytes for array in calls[path].values())) < 0 and len(calls) >= _FEWEST:
            break
    if peaks and 0 < max(peaks) <= _DARK:
        raise InvalidSamplesError(
            f"The images of more than 8 bits in {source.show(source.path)} use only {max(peaks) / 255:.1%} of their "
            f"range, as when 12 bits are stored in 16, and would be read as nearly black. {_AS_ARRAYS}."
        )
    return dict(sorted(calls.items()))


def _encoder(preprocessor: Preprocessor, inputs: Sequence[TensorSpec]) -> Callable[[Sequence[Any]], Arrays]:
    processor, names, [pixels] = preprocessor.image_processor(), {spec.name for spec in inputs}, pixel_inputs(inputs)

    def encode(images: Sequence[Any]) -> Arrays:
        made = processor(images, return_tensors="pt" if preprocessor.is_timm else "np")
        values = np.asarray(made.pop("pixel_values"))
        call = {name: np.asarray(value) for name, value in made.items() if name in names}
        return call | {pixels.name: values.transpose(0, 2, 3, 1) if pixel_layout(pixels)[1] else values}

    return encode


def _opened(source: Source, path: PurePosixPath, mode: str) -> tuple[Any, float | None]:
    try:
        return decoded(source.get(path) or "", mode)
    except UnreadableImageError as error:
        raise InvalidSamplesError(
            f"Cannot read {source.show(path)}: {error}. Replace or remove it, or decode the images yourself and "
            "give them as arrays."
        ) from None
