"""Exports a checkpoint that generates: its decoder with a cache, and its encoder with the keys that it gives."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from enginetune.api.errors import InvalidModelError
from enginetune.model.decoding import tensors
from enginetune.model.loading.export import save_onnx
from enginetune.model.loading.traceable import freeze_rotary, with_wide_experts
from enginetune.model.prepared import Array, Arrays

# They differ from each other and from 1, or the exporter would take them for equal or for fixed.
_ROWS, _TOKENS, _PAST, _SOURCE = 2, 3, 5, 7
_RECURRENT = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}


def _names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def _flat(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _cache(flat: Sequence[Tensor]) -> DynamicCache:
    """Returns a cache that keeps every token. A model with a window masks the older ones."""
    cache = DynamicCache()
    for index, (keys, values) in enumerate(zip(flat[::2], flat[1::2], strict=True)):
        cache.update(keys, values, index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


@dataclass(frozen=True)
class Generator:
    """A model of transformers that generates."""

    model: Any
    features: tuple[int, int] | None
    """The shape of a window of a recording, for a model that listens."""

    @property
    def has_encoder(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.model.forward).parameters

    def own_name(self, name: str) -> str:
        """Returns the model's argument for one of the decoder's inputs."""
        return f"decoder_{name}" if self.has_encoder else name

    def forward(self, source: Mapping[str, Tensor], inputs: Mapping[str, Tensor], cache: Any, **others: Any) -> Any:
        arguments = {"input_features" if name == tensors.FEATURES else name: own for name, own in source.items()}
        arguments |= {self.own_name(name): own for name, own in inputs.items()}
        arguments |= {"cache" if self.takes("cache") else "past_key_values": cache} if cache is not None else {}
        return self.model(**arguments, **others, use_cache=cache is not None).logits

    def empty_cache(self) -> Any:
        return EncoderDecoderCache(DynamicCache(), DynamicCache()) if self.has_encoder else DynamicCache()

    def traced_source(self) -> dict[str, Tensor]:
        if self.features:
            return {tensors.FEATURES: torch.zeros(_ROWS, *self.features)}
        return {tensors.IDS: torch.ones(_ROWS, _SOURCE, dtype=torch.int64)} if self.has_encoder else {}

    def scores(self, source: Arrays, tokens: Sequence[int], lengths: Sequence[int]) -> Array:
        """Returns PyTorch's scores after these numbers of tokens, from one pass without a cache."""
        given = {name: torch.from_numpy(array) for name, array in source.items()}
        with torch.no_grad(), self.scoring_only([length - 1 for length in lengths]):
            return np.asarray(self.forward(given, {tensors.IDS: torch.tensor([tokens])}, None)[0])

    @contextmanager
    def scoring_only(self, places: Any) -> Iterator[None]:
        """Spares the head all tokens but some. It is the largest layer of a small model."""
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, places]):
            yield


class _Encoder(torch.nn.Module):
    """Runs the whole model on one token. The exporter keeps only what the keys and values of the source need."""

    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self.model, self._generator, [self._name] = generator.model, generator, generator.traced_source()

    def forward(self, source: Tensor) -> list[Tensor]:
        cache, start = self._generator.empty_cache(), torch.ones(source.shape[0], 1, dtype=torch.int64)
        self._generator.forward({self._name: source}, {tensors.IDS: start}, cache)
        return _flat(cache.cross_attention_cache)


class _Decoder(torch.nn.Module):
    def __init__(self, generator: Generator, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self._generator, self._names = generator.model, generator, names

    def forward(self, *given: Tensor) -> list[Tensor]:
        named, others = dict(zip(self._names, given, strict=True)), dict[str, Any]()
        past, cross = ([named[n] for n in named if n.startswith(prefix)] for prefix in (tensors.PAST, tensors.CROSS))
        inputs = {name: named[name] for name in (tensors.IDS, tensors.MASK, tensors.POSITIONS) if name in named}
        cache: Any = (own := _cache(past))
        if cross:
            cache = EncoderDecoderCache(own, _cache(cross))
            # With the keys in the cache, only the shape of the encoder's output is read.
            width = self.model.get_decoder().config.hidden_size
            others["encoder_outputs"] = (cross[0].new_zeros(cross[0].shape[0], cross[0].shape[2], width),)
            others |= {"attention_mask": named[tensors.SOURCE_MASK]} if tensors.SOURCE_MASK in named else {}
        return [self._generator.forward({}, inputs, cache, **others)[:, -1], *_flat(own)]


def export_generator(generator: Generator, decoder: Path, encoder: Path, shown: str, *, for_refit: bool) -> None:
    """Writes the decoder, and the encoder if there is one. The caller holds them against `generator.scores`."""
    if kinds := sorted(_RECURRENT.intersection(getattr(generator.model.config, "layer_types", None) or ())):
        raise InvalidModelError(
            f"{shown} has {kinds[0]} layers, which keep a recurrent state. A decoding loop keeps only keys and values."
        )
    owner = generator.model if for_refit else None
    generator = replace(generator, model=with_wide_experts(generator.model))
    freeze_rotary(generator.model)
    source, cache = generator.traced_source(), generator.empty_cache()
    try:
        with torch.no_grad():
            generator.forward(source, {tensors.IDS: torch.ones(_ROWS, _PAST, dtype=torch.int64)}, cache)
        past = _flat(cache.self_attention_cache if source else cache)
        cross = _flat(cache.cross_attention_cache) if source else []
        if not past or any(tensor.ndim != 4 or tensor.shape[2] != _PAST for tensor in past):
            raise ValueError("some layer stores none")
    except Exception as error:  # Its errors have no common base.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InvalidModelError(f"{shown} does not keep keys and values for each token and layer: {cause}.") from None

    rows, source_axis = {0: tensors.BATCH_AXIS}, {} if generator.features else {2: tensors.SOURCE_AXIS}
    step = tensors.step_inputs([[1] * _TOKENS] * _ROWS, [_PAST] * _ROWS, with_positions=True)
    if not generator.takes(generator.own_name(tensors.POSITIONS)):
        del step[tensors.POSITIONS]
    examples = {name: torch.from_numpy(array) for name, array in step.items()}
    axes = {name: rows | {1: "seen" if name == tensors.MASK else tensors.TOKENS_AXIS} for name in step}
    if tensors.IDS in source:
        examples[tensors.SOURCE_MASK] = torch.ones_like(source[tensors.IDS])
        axes[tensors.SOURCE_MASK] = rows | {1: tensors.SOURCE_AXIS}
    for prefix, flat, own in ((tensors.PAST, past, {2: tensors.PAST_AXIS}), (tensors.CROSS, cross, source_axis)):
        for name, tensor in zip(_names(prefix, len(flat) // 2), flat, strict=True):
            examples[name], axes[name] = tensor.contiguous().clone(), rows | own
    with generator.scoring_only(slice(-1, None)):
        save_onnx(
            _Decoder(generator, list(examples)).eval(),
            decoder,
            shown,
            owner,
            args=tuple(examples.values()),
            input_names=list(examples),
            output_names=[tensors.LOGITS, *_names(tensors.PRESENT, len(past) // 2)],
            dynamic_shapes=(tuple(axes.values()),),
        )
    if source:
        save_onnx(
            _Encoder(generator).eval(),
            encoder,
            shown,
            owner,
            args=tuple(source.values()),
            input_names=list(source),
            output_names=_names(tensors.CROSS, len(cross) // 2),
            dynamic_shapes=(rows | ({} if generator.features else {1: tensors.SOURCE_AXIS}),),
        )
