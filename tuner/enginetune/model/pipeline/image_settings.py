"""Finds the settings for images that reproduce a checkpoint's own preprocessing."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from enginetune.api.pipeline import ImageSettings
from enginetune.api.signature import TensorSpec
from enginetune.model.encoding.images import ImageEncoder
from enginetune.model.pipeline.parts import NoPipelineError
from enginetune.model.prepared import Array
from enginetune.model.sample_formats.images import pixel_layout
from enginetune.model.sample_formats.preprocessor import Preprocessor

# Wide and tall, large and small, and with odd and even margins.
_PROBE_SIZES = ((641, 427), (333, 500), (50, 37), (1030, 771), (301, 307))
_USUAL_CROP = 0.875
_TOLERANCE = 1e-4


def image_settings(preprocessor: Preprocessor, pixels: TensorSpec) -> ImageSettings:
    mode, is_channels_last = pixel_layout(pixels)
    if preprocessor.is_timm:
        found = _of_timm(preprocessor.config["pretrained_cfg"], pixels.name)
    else:
        found = _of_transformers(preprocessor.image_processor(), pixels.name, mode)
    return found.replace(dtype=pixels.dtype, is_channels_last=is_channels_last)


def _of_timm(config: Mapping[str, Any], name: str) -> ImageSettings:
    """Follows the transform that timm makes for evaluation."""
    (_, height, width), mode = config["input_size"], config.get("crop_mode", "center")
    resample = getattr(Image.Resampling, config.get("interpolation", "bicubic").upper(), None)
    if resample is None or not (mode == "squash" or (mode == "center" and height == width)):
        raise NoPipelineError(
            f"The model's images have the crop_mode {mode} at {height} by {width}, and the interpolation "
            f"{config.get('interpolation')}, which enginetune cannot reproduce."
        )
    sides = [math.floor(side / (config.get("crop_pct") or _USUAL_CROP)) for side in (height, width)]
    mean, deviation = np.array(config["mean"]), np.array(config["std"])
    return ImageSettings(
        input=name,
        resize=(sides[0], sides[1]) if mode == "squash" else sides[0],
        resample=int(resample),
        size=(height, width),
        rounds_crop=True,
        scale=(1 / 255 / deviation).tolist(),
        offset=(-mean / deviation).tolist(),
    )


def _of_transformers(processor: Any, name: str, mode: str) -> ImageSettings:
    """Each class of transformers reads its settings in its own way, so those are found by trying it on pictures."""

    def processed(image: Image.Image) -> Array:
        return np.asarray(processor(image.convert(mode), return_tensors="np")["pixel_values"])

    draw = np.random.default_rng(0).integers
    probes = [Image.fromarray(draw(0, 256, (height, width, 3), np.uint8)) for width, height in _PROBE_SIZES]
    expected = list(map(processed, probes))
    if len({each.shape for each in expected}) == 1 and expected[0].ndim == 4:
        height, width = expected[0].shape[2:]
        black, white = (
            processed(Image.new("L", _PROBE_SIZES[0], grey))[0, :, height // 2, width // 2].astype(float)
            for grey in (0, 255)
        )
        for resize, is_bgr in itertools.product(_resizes(processor, height), (False, True)):
            settings = ImageSettings(
                input=name,
                resize=resize,
                resample=int(getattr(processor, "resample", None) or 0),
                size=(height, width),
                scale=((white - black) / 255).tolist(),
                offset=black.tolist(),
                is_bgr=is_bgr,
            )
            encoder, tolerance = ImageEncoder(settings), _TOLERANCE * np.abs(white - black).max()
            pairs = zip(probes, expected, strict=True)
            if all(np.allclose(encoder.encode([probe])[name], own, 0, tolerance) for probe, own in pairs):
                return settings
    raise NoPipelineError(
        f"The model's {type(processor).__name__} does more than resize, crop and normalise each image to one size, "
        "which enginetune cannot reproduce."
    )


def _resizes(processor: Any, cropped: int) -> Iterator[int | tuple[int, int] | None]:
    """Yields the sizes to which a class may resize an image before it crops it."""
    size = getattr(processor, "size", None) or {}
    for share in (1, getattr(processor, "crop_pct", None) or _USUAL_CROP):
        if size.get("height") and size.get("width"):
            yield int(size["height"] / share), int(size["width"] / share)
        yield (side := int((size.get("shortest_edge") or size.get("height") or cropped) / share))
        yield side, side
    yield None
