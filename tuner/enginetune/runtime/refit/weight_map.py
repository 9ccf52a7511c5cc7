"""The map from each refittable weight of the original model to its copies in the built graph."""

from pathlib import Path
from typing import Self

from enginetune.api.base import Record

WEIGHT_MAP_FILE = "refit.json"
# Weights that `enginetune refit` put beside a built engine. Loading applies them.
WEIGHTS_FILE = "refit.safetensors"


class WeightSlot(Record):
    """A tensor of the built graph that holds a weight."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Weight(WeightSlot):
    """A refittable weight, as the original model has it."""

    slots: list[WeightSlot]
    """The weight's copies in the built graph, which may have another name and type."""


class WeightMap(Record):
    """The refittable weights of an engine."""

    weights: list[Weight]

    @property
    def slot_names(self) -> list[str]:
        return [slot.name for weight in self.weights for slot in weight.slots]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / WEIGHT_MAP_FILE
        return cls.model_validate_json(path.read_bytes()) if path.is_file() else None
