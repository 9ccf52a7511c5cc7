"""Turns a folder of images into a model's inputs."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.signature import TensorSpec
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
_BITS_PER_SAMPLE = 258  # A tag of TIFF.
_DARK = 16
_AS_ARRAYS = "Scale the images as your model's were, and give them as arrays"


def image_paths(source: Source) -> list[PurePosixPath]:
    return [path for path in visible_files(source) if path.suffix.lower() in _SUFFIXES]


def image_calls(
    source: Source,
    paths: Sequence[PurePosixPath],
    inputs: Sequence[TensorSpec],
    preprocessor: Preprocessor,
    *,
    is_scored: bool,
) -> dict[PurePosixPath, Arrays]:
    """Returns a call for as many images as are used, drawn from all over the folder."""
    pixels = [spec for spec in inputs if len(spec.shape) == 4 and spec.dtype.startswith("float")]
    if len(pixels) != 1:
        raise InvalidSamplesError(
            "Images need a model with one input of floats with four axes, and this one takes "
            f"{', '.join(map(describe, inputs[:16]))}. Give its samples as arrays."
        )
    processor, names = preprocessor.image_processor(), {spec.name for spec in inputs}
    is_channels_last = pixels[0].shape[3] in (1, 3) and pixels[0].shape[1] not in (1, 3)
    mode = "L" if pixels[0].shape[3 if is_channels_last else 1] == 1 else "RGB"
    calls, peaks, left = {}, [], _MOST_SCORED_BYTES if is_scored else _MOST_BYTES
    for path in (paths[index] for index in shuffled(len(paths))[:MOST_SAMPLES]):
        image, peak = _opened(source, path, mode)
        peaks += [] if peak is None else [peak]
        made = processor(image, return_tensors="pt" if preprocessor.is_timm else "np")
        values = np.asarray(made.pop("pixel_values"))
        call = {name: np.asarray(value) for name, value in made.items() if name in names}
        calls[path] = call | {pixels[0].name: values.transpose(0, 2, 3, 1) if is_channels_last else values}
        if (left := left - sum(array.nbytes for array in calls[path].values())) < 0 and len(calls) >= _FEWEST:
            break
    if peaks and 0 < max(peaks) <= _DARK:
        raise InvalidSamplesError(
            f"The images of more than 8 bits in {source.show(source.path)} use only {max(peaks) / 255:.1%} of their "
            f"range, as when 12 bits are stored in 16, and would be read as nearly black. {_AS_ARRAYS}."
        )
    return dict(sorted(calls.items()))


def _opened(source: Source, path: PurePosixPath, mode: str) -> tuple[Any, float | None]:
    """Returns an image, upright and in 8 bits. If it had more bits, its brightest value out of 255 comes with it."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(source.get(path) or "") as image:
            bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
            upright = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise InvalidSamplesError(f"Cannot read {source.show(path)}: {cause}. Replace or remove it.") from None
    # Pillow scales deep colour down by itself, but clips deep grey at 255.
    if not upright.mode.startswith(("I", "F")):
        return upright.convert(mode), None
    values, white = np.asarray(upright, np.float32), 1 if upright.mode == "F" else 2 ** min(bits, 16) - 1
    if not (values.min() >= 0 and values.max() <= white):
        raise InvalidSamplesError(
            f"{source.show(path)} has values from {values.min():g} to {values.max():g}, and black to white is taken "
            f"to be 0 to {white}. {_AS_ARRAYS}."
        )
    scaled = values * (255 / white)
    return Image.fromarray(scaled.round().astype(np.uint8)).convert(mode), float(scaled.max())
