"""Turns a folder of images into calls of a model."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.signature import TensorSpec
from enginetune.model.inputs.axes import describe
from enginetune.model.prepared import Arrays
from enginetune.model.sample_formats.arrays import check_size, evenly, visible_files
from enginetune.model.sample_formats.preprocessor import Preprocessor
from enginetune.model.sources import Source

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def image_paths(source: Source) -> list[PurePosixPath]:
    return evenly([path for path in visible_files(source) if path.suffix.lower() in _SUFFIXES])


def class_folders(source: Source, paths: Sequence[PurePosixPath]) -> list[str] | None:
    """Returns each image's folder, if every image is in a subfolder of the samples."""
    return None if any(path.parent == source.path for path in paths) else [path.parent.name for path in paths]


def image_calls(
    source: Source, paths: Sequence[PurePosixPath], inputs: Sequence[TensorSpec], preprocessor: Preprocessor
) -> list[Arrays]:
    pixels = [spec for spec in inputs if len(spec.shape) == 4 and spec.dtype.startswith("float")]
    if len(pixels) != 1:
        raise InvalidSamplesError(
            "Images need a model with one input of floats with four axes, and this one takes "
            f"{', '.join(map(describe, inputs[:16]))}. Give its samples as arrays."
        )
    processor = preprocessor.image_processor()
    from PIL import Image, ImageOps, UnidentifiedImageError

    is_channels_last = pixels[0].shape[3] in (1, 3) and pixels[0].shape[1] not in (1, 3)
    mode = "L" if pixels[0].shape[3 if is_channels_last else 1] == 1 else "RGB"
    calls, size = [], 0
    for path in paths:
        try:
            with Image.open(source.get(path) or "") as image:
                upright = ImageOps.exif_transpose(image).convert(mode)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "it is no image" if isinstance(error, UnidentifiedImageError) else error
            raise InvalidSamplesError(f"Cannot read {source.show(path)}: {cause}. Replace or remove it.") from None
        arrays = {name: np.asarray(value) for name, value in processor(upright, return_tensors="np").items()}
        values = arrays.pop("pixel_values")
        calls.append(arrays | {pixels[0].name: values.transpose(0, 2, 3, 1) if is_channels_last else values})
        check_size(size := size + values.nbytes, source.show(source.path))
    return calls
