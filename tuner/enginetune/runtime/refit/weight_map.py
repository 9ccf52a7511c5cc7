"""The map from each refittable weight of the original model to its copies in the built graph."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field

from enginetune.api.base import Record
from enginetune.api.signature import Parameter

WEIGHT_MAP_FILE = "refit.json"
# Weights that `enginetune refit` put beside a built engine. Loading applies them.
WEIGHTS_FILE = "refit.safetensors"
PARAMETERS_FILE = "refit-names.json"
# The weights that an adapter is merged into, for a back end from whose files they cannot be read.
BASE_FILE = "refit-base.safetensors"
REFIT_FILES = (WEIGHT_MAP_FILE, WEIGHTS_FILE, PARAMETERS_FILE, BASE_FILE)


class WeightSlot(Record):
    """A tensor of the built graph that holds a weight."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Weight(WeightSlot):
    """A refittable weight, as the original model has it."""

    slots: list[WeightSlot]
    """The weight's copies in the built graph, which may have another name and type."""


class _Parameters(Record):
    parameters: list[Parameter]


class WeightMap(Record):
    """The refittable weights of an engine."""

    weights: list[Weight]
    parameters: list[Parameter] = Field(default=[], exclude=True)
    """Their names in PyTorch. They have a file of their own, since release 0.2.0 takes no further field here."""

    @property
    def slot_names(self) -> list[str]:
        return [slot.name for weight in self.weights for slot in weight.slots]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (path := folder / WEIGHT_MAP_FILE).is_file():
            return None
        names = folder / PARAMETERS_FILE
        parameters = _Parameters.model_validate_json(names.read_bytes()).parameters if names.is_file() else []
        return cls(weights=cls.model_validate_json(path.read_bytes()).weights, parameters=parameters)

    def write(self, folder: Path) -> None:
        (folder / WEIGHT_MAP_FILE).write_text(self.to_json())
        if self.parameters:
            (folder / PARAMETERS_FILE).write_text(_Parameters(parameters=self.parameters).to_json())


class ParameterIndex:
    """Finds parameters by name. Either side may lack the other's first parts, as a model without its head does."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._whole, self._ends = defaultdict[str, list[Parameter]](list), defaultdict[str, list[Parameter]](list)
        for each in parameters:
            parts = each.name.split(".")
            self._whole["_".join(parts)].append(each)
            for start in range(1, len(parts) - 1):
                self._ends["_".join(parts[start:])].append(each)

    def find(self, name: str) -> list[Parameter]:
        """Returns the weights of the one parameter that fits, or none. kohya writes underscores for dots."""
        parts = name.split(".") if name.count(".") > 1 else re.split("[._]", name)
        ends = ["_".join(parts[start:]) for start in range(max(len(parts) - 1, 1))]
        found = (
            self._whole.get(ends[0]) or self._ends.get(ends[0]) or next(filter(None, map(self._whole.get, ends)), [])
        )
        return found if len({each.name for each in found}) == 1 else []
