"""The files of a compiled engine, and the record that says how to call its program."""

from enginetune.api.base import Record

PROGRAM_FILE = "program.pt2"
WEIGHTS_FILE = "weights.bin"
MANIFEST_FILE = "program.json"
WAITING_KERNELS = "enginetune_waiting_kernels"
"""The key, in the program's metadata, of the kernels that begin by waiting for the one before them."""
FILES = (PROGRAM_FILE, WEIGHTS_FILE, MANIFEST_FILE)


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


class Manifest(Record):
    """The content of program.json. The program takes the inputs, then the tensors, then any outputs that it fills."""

    inputs: list[Port]
    outputs: list[Port]
    fixed_shapes: bool
    fills_outputs: bool
    """Whether the program writes into tensors that it is given. If not, it returns its own."""
    tensors: list[StoredTensor]
    placements: dict[str, list[WeightPlacement]]
    """The copies of each refittable weight, by its name."""
    steps: list[tuple[str, str]]
    """The name and the operator of the node behind each step, for layer times."""
