"""Merges LoRA adapters into an engine's weights. Each merge starts from the base, so adapters never add up."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
import onnx_ir as ir
import safetensors

from enginetune.api.errors import InvalidInputsError
from enginetune.api.messages import spec_field
from enginetune.api.signature import Parameter
from enginetune.device.tensor import DeviceTensor
from enginetune.graph.recipe import MODEL_FILE
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.refit.lora_files import Component, Layer, read_lora
from enginetune.runtime.refit.weight_map import BASE_FILE, WEIGHTS_FILE, ParameterIndex, WeightMap
from enginetune.runtime.refit.weights import by_onnx_names

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Change(NamedTuple):
    """What an adapter adds to one weight: scale * up @ down, or the transpose of that."""

    down: Array
    up: Array
    scale: float
    is_transposed: bool

    @classmethod
    def of(cls, layer: Layer, parameter: Parameter, scale: float) -> Self:
        down, up = (factor.reshape(len(factor), -1) for factor in (layer.down, layer.up))
        return cls(down, up, scale * layer.scale, bool(parameter.has_inputs_first))


class Adapter(NamedTuple):
    """An adapter, by the names of an engine's weights."""

    changes: dict[str, Change]
    replaced: Arrays


class BaseWeights:
    """An engine's weights without any adapter. They stay on the disk, but for those that a refit has replaced."""

    def __init__(self, folder: Path, weight_map: WeightMap) -> None:
        self._folder, self._map = folder, weight_map
        self._weights = {weight.name: weight for weight in weight_map.weights}
        self.index = ParameterIndex(weight_map.parameters)
        self._name_counts = Counter(
            weight for weight, _ in {(each.weight, each.name) for each in weight_map.parameters}
        )
        self._refitted: dict[str, Array | DeviceTensor | None] = {}

    def replace(self, names: Collection[str], slots: Mapping[str, Array | DeviceTensor]) -> None:
        """Takes note of a refit, after which the engine holds these tensors."""
        self._refitted |= {name: next((slots.get(s.name) for s in self._weights[name].slots), None) for name in names}

    def restore(self, names: Collection[str]) -> None:
        """Takes note that these weights are the stored ones again."""
        self._refitted = {name: own for name, own in self._refitted.items() if name not in names}

    def read(self, names: Collection[str]) -> Arrays:
        found = {name: self._on_host(name) for name in names if name in self._refitted}
        for path in filter(Path.is_file, (self._folder / WEIGHTS_FILE, self._folder / BASE_FILE)):
            with safetensors.safe_open(path, "numpy") as file:
                found |= {name: file.get_tensor(name) for name in (set(names) - found.keys()) & set(file.keys())}
        if rest := [self._weights[name] for name in names if name not in found]:
            stored = ir.load(self._folder / MODEL_FILE).graph.initializers
            found |= {each.name: np.asarray(stored[each.slots[0].name].const_value) for each in rest}
        return {name: array.reshape(self._weights[name].shape) for name, array in found.items()}

    def _on_host(self, name: str) -> Array:
        """Fetches a refitted weight from the GPU. That happens before the first adapter overwrites it there."""
        if isinstance(own := self._refitted[name], DeviceTensor):
            from enginetune.runtime.cuda.array import GpuArray

            own = self._refitted[name] = np.asarray(GpuArray.of(own))
        # None is a weight that nothing reads.
        return np.zeros(self._weights[name].shape, np.float32) if own is None else own

    def placed(self, component: Component, scale: float) -> Adapter:
        """Finds the weights that an adapter changes. Raises unless it wholly fits."""
        if isinstance(scale, bool) or not isinstance(scale, Real) or not math.isfinite(scale):
            raise InvalidInputsError(f"scale is {scale!r:.40}. Give a number, such as 1.0.")
        changes = {name: Change.of(*each, scale) for name, each in self._layers_of(component).items()}
        return Adapter(changes, by_onnx_names(component.replaced, self._map) if component.replaced else {})

    def merged(self, adapter: Adapter) -> Arrays:
        """Returns the weights that an adapter changes, with it merged in."""
        weights = self.read({*adapter.changes, *adapter.replaced}) | adapter.replaced  # Unloading needs each base.
        for name, change in adapter.changes.items():
            down, up = change.down.astype(np.float32), change.up.astype(np.float32) * np.float32(change.scale)
            product = down.T @ up.T if change.is_transposed else up @ down
            weights[name] = weights[name].astype(np.float32) + product.reshape(weights[name].shape)
        return weights

    def _layers_of(self, component: Component) -> dict[str, tuple[Layer, Parameter]]:
        """Returns the adapter's layers, by the names of the weights that they change."""
        layers = {}
        for name, layer in component.layers.items():
            if not (found := self.index.find(f"{name}.weight")):
                raise InvalidInputsError(
                    f"The adapter changes {name}, which is no refittable layer of this engine. If it was made for this "
                    "model, tune that again with the layer in " + spec_field("refit.weights") + "."
                )
            parameter, shape = found[0], self._weights[found[0].weight].shape
            is_shared = len(found) > 1 or self._name_counts[parameter.weight] > 1
            if is_shared or parameter.has_inputs_first is None or parameter.weight in layers:
                raise InvalidInputsError(f"The adapter changes {name}, whose weight other layers share. Leave it out.")
            own = (len(layer.up), *layer.down.shape[1:])
            wanted = shape[::-1] if parameter.has_inputs_first else shape
            if _without_ones(own) != _without_ones(wanted) or layer.up[0].size != len(layer.down):
                raise InvalidInputsError(
                    f"The adapter's {name} has the shape {list(own)}, and the engine's has {list(wanted)}. "
                    "It was made for another model."
                )
            layers[parameter.weight] = layer, parameter
        return layers


def fitting_component(path: Path, place: Callable[[Component], T]) -> T:
    """Reads an adapter, and returns what `place` makes of the one component that it does not refuse."""
    components, fitting, errors = read_lora(path), dict[str, T](), []
    for name, component in sorted(components.items(), key=lambda pair: -len(pair[1].layers)):
        try:
            fitting |= {name: place(component)} if component.layers else {}
        except InvalidInputsError as error:
            errors.append(error)
    if len(fitting) != 1:
        both = f"The adapter's parts {' and '.join(fitting)} all fit this engine. Give a file with one of them."
        raise InvalidInputsError(both) if fitting else errors[0]
    [(chosen, placed)] = fitting.items()
    if others := components.keys() - {chosen}:
        logger.warning("Only the adapter's %s is loaded. Its %s is for another engine.", chosen, " and ".join(others))
    return placed


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A convolution of one pixel is a linear layer, and Stable Diffusion's projections come as either."""
    return shape[:2] if math.prod(shape[2:]) == 1 else shape
