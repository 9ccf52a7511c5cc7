"""Decodes images, and resizes, crops and normalises them."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import ImageSettings
from enginetune.model.prepared import Array, Arrays

_BITS_PER_SAMPLE = 258  # A tag of TIFF.
_MOST_RESIZED_PIXELS = 2**24
# Pillow has readers for dozens of other formats, and one of them starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")


class UnreadableImageError(ValueError):
    """An image cannot be decoded. The message is the cause, and fits into a sentence."""


class ImageEncoder:
    """A pipeline's settings for images. Any number of threads may use it."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self.mode = "L" if len(settings.scale) == 1 else "RGB"
        self._scale, self._offset = (np.array(x, np.float32)[:, None, None] for x in (settings.scale, settings.offset))

    def encode(self, items: Sequence[Any], first: int = 0) -> Arrays:
        """Returns the inputs for paths, encoded files, Pillow's images or arrays. Errors number them from `first`."""
        settings = self._settings
        values = np.empty((len(items), len(settings.scale), *settings.size), np.float32)
        for index, item in enumerate(items):
            try:
                pixels = np.atleast_3d(self._fitted(decoded(item, self.mode)[0])).transpose(2, 0, 1)
            except UnreadableImageError as error:
                name = f" ({os.fspath(item)[:200]})" if isinstance(item, str | os.PathLike) else ""
                raise InvalidInputsError(f"Cannot read image {first + index}{name}: {error}.") from None
            values[index] = pixels[::-1] if settings.is_bgr else pixels
            values[index] *= self._scale
            values[index] += self._offset
        ordered = values.transpose(0, 2, 3, 1) if settings.is_channels_last else values
        return {settings.input: np.ascontiguousarray(ordered, settings.dtype)}

    def _fitted(self, image: Image.Image) -> Array:
        settings, (height, width) = self._settings, self._settings.size
        if isinstance(side := settings.resize, int):
            longer = int(side * max(image.size) / min(image.size))
            size = (side, longer) if image.width <= image.height else (longer, side)
        else:
            size = (side[1], side[0]) if side else image.size
        margins = (size[0] - width, size[1] - height)
        left, top = (round(margin / 2) if settings.rounds_crop else margin // 2 for margin in margins)
        if size[0] * size[1] > _MOST_RESIZED_PIXELS and min(margins) >= 0:
            # A thin strip would grow to gigabytes, so only the part that is kept is resized.
            x, y = image.width / size[0], image.height / size[1]
            box = (left * x, top * y, min((left + width) * x, image.width), min((top + height) * y, image.height))
            return np.asarray(image.resize((width, height), settings.resample, box))
        return np.asarray(image.resize(size, settings.resample).crop((left, top, left + width, top + height)))


def decoded(item: object, mode: str) -> tuple[Image.Image, float | None]:
    """Returns an image, upright and in 8 bits. If it had more bits, its brightest value out of 255 comes with it."""
    try:
        if isinstance(item, str | os.PathLike | bytes | bytearray | memoryview):
            file = item if isinstance(item, str | os.PathLike) else io.BytesIO(item)
            with Image.open(file, formats=_FORMATS) as image:
                return _in_8_bits(image, mode)
        return _in_8_bits(item if isinstance(item, Image.Image) else _from_array(item), mode)
    except UnidentifiedImageError:
        raise UnreadableImageError(f"it is no image, or in none of the formats {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error).rstrip(".")) from None


def count_pixels(content: bytes) -> int:
    """Returns the pixels of an encoded image from its header, or 0 if `decoded` would refuse it at once."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            return image.width * image.height
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return 0


def _in_8_bits(image: Image.Image, mode: str) -> tuple[Image.Image, float | None]:
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
    upright = ImageOps.exif_transpose(image)
    # Pillow scales deep colour down by itself, but clips deep grey at 255.
    if not upright.mode.startswith(("I", "F")):
        return upright if upright.mode == mode else upright.convert(mode), None
    scaled = _scaled(np.asarray(upright, np.float32), 1 if upright.mode == "F" else 2 ** min(bits, 16) - 1)
    return Image.fromarray(scaled.round().astype(np.uint8)).convert(mode), float(scaled.max())


def _from_array(item: object) -> Image.Image:
    if not hasattr(item, "__array__"):
        raise ValueError(f"it is of the type {type(item).__name__}; give a path, a file's bytes, an image or an array")
    array = np.asarray(item)
    if array.ndim == 3 and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.dtype.kind not in "uif" or array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise ValueError(f"it is an array of {array.dtype}{list(np.shape(item))}; give [height, width, channels]")
    if array.dtype != np.uint8:
        white = 1 if array.dtype.kind == "f" else 2**16 - 1 if array.dtype == np.uint16 else 255
        array = _scaled(array.astype(np.float32), white).round().astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _scaled(values: Array, white: int) -> Array:
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(
            f"it has values from {values.min():g} to {values.max():g}, and black to white is taken to be 0 to {white}"
        )
    return values * (255 / white)
