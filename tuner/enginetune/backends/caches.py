"""The plan of a decoder whose caches stay where they are on a GPU, and which finds them through a table of addresses.

Each row of a batch has a block of its own for each group of caches. A block has one line for each token, with that
token's keys and values of all layers side by side. So appending copies nothing, and neither does a row that joins a
batch or leaves it.

No size in the program depends on a cache's length. What the model works out from that length, such as masks and
positions, is a small graph of its own, the prelude, which runs on the host before each call.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from enginetune.api.base import Record
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Arrays

PLAN_KEY = "enginetune.cache_plan"
"""The entry of a graph's metadata that holds its CachePlan."""
TABLE = "enginetune/table"
"""The program's input with a line for each row. That has each group's address and number of tokens, and then each
bias's address, which is 0 for all zeros, and its strides from head to head and from query to query."""
GROUP_COLUMNS, BIAS_COLUMNS = 2, 3
SHORTLIST, LIKELIEST = "enginetune/shortlist", "enginetune/likeliest"
"""The outputs of `neutral.SHORTLIST`, which a pipeline's decoder has if its vocabulary is large."""


class Slot(Record):
    """The place of one input in the lines of a block."""

    name: str
    present: str | None = None
    """The output that is this cache after a call."""
    shape: list[int]
    """The input's shape for one row and one token."""
    batch_axis: int | None = None
    token_axis: int
    offset: int

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def shape_of(self, rows: int, tokens: int) -> tuple[int, ...]:
        sizes = {self.batch_axis: rows, self.token_axis: tokens}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))


class CacheGroup(Record):
    """Caches of one length. A call appends to those of a plan's first group, and only reads the others."""

    slots: list[Slot]
    width: int


class CachePlan(Record):
    """All that an engine needs to call such a program."""

    dtype: str
    """The type of the numbers in the blocks."""
    groups: list[CacheGroup]
    tokens: str | int
    """The axis of the new tokens, or their fixed number."""
    past: str
    """The axis of the first group's tokens."""
    totals: list[str] = []
    """The axes that count both, such as a mask's."""
    shapes: dict[str, list[int | str]]
    """The axes of the program's inputs."""
    prelude: str | None = None
    """An ONNX model in base 64. It reads the model's inputs, and the size of each named axis under `size_input`."""
    biases: dict[str, int] = {}
    """The prelude's outputs that attention adds to its scores, with the group of each. The others are inputs."""
    empty: dict[str, list[int]] = {}
    """The shapes of the outputs that never hold anything. A merged decoder gives those for its encoder's keys."""
    has_shortlist: bool = False
    pieces: list[int] = []
    """The numbers of tokens in which a pipeline reads a prompt. Each has a CUDA graph."""

    def new_tokens(self, sizes: Mapping[str, int]) -> int:
        return sizes[self.tokens] if isinstance(self.tokens, str) else self.tokens

    def blank_call(self, sizes: Mapping[str, int], types: Mapping[str, np.dtype[Any]]) -> Arrays:
        """Returns inputs of zeros, which have the program read no cache and append to none."""
        shapes = {name: [sizes[n] if isinstance(n, str) else n for n in axes] for name, axes in self.shapes.items()}
        return {name: np.zeros(shapes[name], dtype) for name, dtype in types.items()}


def size_input(axis: str) -> str:
    return f"enginetune/size/{axis}"


class CachedSession(Protocol):
    """A session on a GPU that was built with FIXED_CACHE."""

    cache_plan: CachePlan

    @staticmethod
    def copy_caches(
        tensors: Sequence[tuple[Slot, DeviceTensor]], blocks: Sequence[DeviceTensor], *, pads_left: bool, back: bool
    ) -> None:
        """Copies each row of some caches into its block of [tokens, width], or `back`, and returns when that is done.

        A block with fewer tokens than the caches stands for their last ones, or without `pads_left` for their first.
        """
