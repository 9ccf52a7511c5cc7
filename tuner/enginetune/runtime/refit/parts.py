"""Gives new weights or an adapter to all parts of a model: one engine, or a decoder and its encoder.

Every part checks its share before any part changes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from enginetune.api.errors import InvalidInputsError
from enginetune.runtime.refit.lora import Adapter, fitting_component
from enginetune.runtime.refit.lora_files import Component
from enginetune.runtime.refit.refitter import Alone, Refitter
from enginetune.runtime.refit.weight_map import ParameterIndex, WeightMap
from enginetune.runtime.refit.weights import Weights, read_weights

T = TypeVar("T")
Parts = Sequence[tuple[Refitter, Alone]]


def refit(parts: Parts, weights: Weights) -> None:
    shares = shares_of(weights, [refitter.map for refitter, _ in parts])
    with _locked(parts):
        _apply(parts, [refitter.refitting(share) for (refitter, _), share in zip(parts, shares, strict=True)])


def load_lora(parts: Parts, path: Path, scale: float) -> None:
    indices = [refitter.base.index for refitter, _ in parts]

    def placed(component: Component) -> list[Adapter]:
        layers, replaced = _by_part(component.layers, indices, ".weight"), _by_part(component.replaced, indices)
        shares = zip(parts, map(Component, layers, replaced), strict=True)
        return [refitter.base.placed(share, scale) for (refitter, _), share in shares]

    with _locked(parts):
        adapters = fitting_component(path, placed)
        _apply(parts, [refitter.adapting(adapter) for (refitter, _), adapter in zip(parts, adapters, strict=True)])


def unload_lora(parts: Parts) -> None:
    with _locked(parts):
        _apply(parts, [refitter.refitting(None) for refitter, _ in parts])


def shares_of(weights: Weights, maps: Sequence[WeightMap]) -> list[Weights | None]:
    """Returns each part's weights, or None if it gets none. Among several, a weight goes by its checkpoint's name."""
    if len(maps) == 1:
        return [weights]
    if not isinstance(weights, Mapping) and Path(weights).suffix == ".onnx":
        raise InvalidInputsError("This engine has an encoder and a decoder. Give their weights as safetensors.")
    given: Mapping[str, Any] = weights if isinstance(weights, Mapping) else read_weights(Path(weights), ())
    shares = _by_part(given, [ParameterIndex(each.parameters) for each in maps])
    return [share or (None if given else share) for share in shares]


def _by_part(named: Mapping[str, T], indices: Sequence[ParameterIndex], ending: str = "") -> list[dict[str, T]]:
    """A weight that the parts share goes to each. One that none knows goes to the first, which has the words for it."""
    if len(indices) == 1:
        return [dict(named)]
    shares = [dict[str, T]() for _ in indices]
    for name, value in named.items():
        found = {number: own[0].name for number, index in enumerate(indices) if (own := index.find(f"{name}{ending}"))}
        if len(set(found.values())) > 1:
            raise InvalidInputsError(f"{name} may be {' or '.join(found.values())}. Give its whole name.")
        for number in found or [0]:
            shares[number][name] = value
    return shares


@contextmanager
def _locked(parts: Parts) -> Iterator[None]:
    with ExitStack() as locks:
        for refitter, _ in parts:
            locks.enter_context(refitter.lock)
        yield


def _apply(parts: Parts, changes: Sequence[Callable[[Alone], None]]) -> None:
    for (_, alone), change in zip(parts, changes, strict=True):
        change(alone)
