"""The files of a compiled engine, and the record that says how to call its program."""

from typing import Any

from pydantic import model_validator

from enginetune.api.base import Record
from enginetune.backends.base import Span, sizes_in_words
from enginetune.backends.caches import CachePlan
from enginetune.backends.options.shared import MOST_FIXED_PROGRAMS

PROGRAM_FILE = "program.pt2"
WEIGHTS_FILE = "weights.bin"
MANIFEST_FILE = "program.json"
WAITING_KERNELS = "enginetune_waiting_kernels"
"""The key, in the program's metadata, of the kernels that begin by waiting for the one before them."""
FIXED_FILES = tuple(f"program-{number + 1}.pt2" for number in range(MOST_FIXED_PROGRAMS))
FILES = (PROGRAM_FILE, WEIGHTS_FILE, MANIFEST_FILE, *FIXED_FILES)


class Port(Record):
    """An input or an output of the program."""

    name: str
    dtype: str
    shape: list[int]
    """The shape at the usual sizes."""


class StoredTensor(Record):
    """A contiguous tensor in the file of weights."""

    offset: int
    dtype: str
    shape: list[int]


class WeightPlacement(Record):
    """The part of a stored tensor that holds one of the graph's weights."""

    tensor: int
    start: int
    """The index at which the weight begins, along the tensor's first axis."""
    order: list[int]
    """The weight's axes as the tensor has them."""


class Compiled(Record):
    """One compiled program. It takes the inputs, then its tensors, then any outputs that it fills."""

    file: str
    spans: list[list[Span]] | None = None
    """The sizes that it takes, for each axis of each input. Format 1 has none, and its one program takes all."""
    fixed_shapes: bool
    tensors: list[int]
    """The stored tensors that it reads."""
    filled: list[list[int]] | None = None
    """The shapes of the outputs, if it writes into tensors that it is given. If not, it returns its own."""


class Manifest(Record):
    """The content of program.json."""

    inputs: list[Port]
    outputs: list[Port]
    programs: list[Compiled]
    """The first that takes a call runs it."""
    is_complete: bool = True
    """Whether some program takes every call within the job's ranges."""
    notes: list[str] = []
    tensors: list[StoredTensor]
    placements: dict[str, list[WeightPlacement]]
    """By the name of each refittable weight."""
    steps: list[tuple[str, str]]
    """The name and the operator of the node behind each step, for layer times."""
    cache_plan: CachePlan | None = None

    def sizes_of(self, program: Compiled) -> str:
        return sizes_in_words({port.name: spans for port, spans in zip(self.inputs, program.spans or (), strict=False)})

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        if "programs" in fields:
            return fields
        fields = dict(fields)
        filled = [port["shape"] for port in fields["outputs"]] if fields.pop("fillsOutputs") else None
        tensors = list(range(len(fields["tensors"])))
        only = Compiled(file=PROGRAM_FILE, fixed_shapes=fields.pop("fixedShapes"), tensors=tensors, filled=filled)
        return fields | {"programs": [only]}
