"""The caches of a decoder on a GPU, in the blocks of `backends.caches`. Importing this needs the gpu extra.

A `Caches` never changes, so an earlier state stays what it was. A step appends in place if no longer `Caches` of the
same block is alive, and otherwise copies the block first.
"""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from enginetune.backends.caches import CachedSession, CacheGroup, Slot
from enginetune.device.cuda import Stream
from enginetune.device.tensor import DeviceTensor
from enginetune.model.prepared import Array
from enginetune.runtime.cuda.array import GpuArray

# A sequence gets room for the longest tuned cache at once, up to this much. Beyond it, a full block doubles.
_RESERVED_BYTES = 1 << 26
_claiming = threading.Lock()


class Block:
    """The memory of one row, and the claims to it from the shortest to the longest."""

    __slots__ = ("capacity", "claims", "memory")

    def __init__(self, capacity: int, width: int, dtype: np.dtype[Any]) -> None:
        self.capacity, self.memory = capacity, GpuArray.empty((capacity, width), dtype)
        self.claims: list[weakref.ref[Claim]] = []


class Claim:
    """The first tokens of a block, which nothing overwrites while this lives."""

    __slots__ = ("__weakref__", "block", "count")

    def __init__(self, block: Block, count: int) -> None:
        self.block, self.count = block, count
        block.claims.append(weakref.ref(self))

    def extended(self, count: int) -> "Claim | None":
        """Returns a claim to this many tokens, unless the block is too small or its next tokens are another's."""
        with _claiming:
            claims = self.block.claims
            while claims[-1]() is None:
                claims.pop()
            if claims[-1]() is not self or count > self.block.capacity:
                return None
            if len(claims) > 1 and claims[-2]() is None:
                del claims[-2]
            return Claim(self.block, count)

    def lines(self) -> DeviceTensor:
        memory = self.block.memory
        return DeviceTensor(memory.pointer, (self.count, memory.shape[1]), memory.dtype, owner=self)


@dataclass(frozen=True, eq=False)
class Layout:
    """One group of caches, as one engine stores it."""

    group: CacheGroup
    session: type[CachedSession]
    dtype: np.dtype[Any]
    types: Mapping[str, np.dtype[Any]]
    """The types of the model's inputs."""
    longest: int | None
    """The most tokens that the engine was tuned for, if calls append to these caches."""

    def block(self, count: int) -> Block:
        if self.longest:
            line = self.group.width * self.dtype.itemsize
            count = GpuArray.allocated(max(count, min(self.longest, _RESERVED_BYTES // line)) * line) // line
        return Block(count, self.group.width, self.dtype)

    def unpadded(self, claim: Claim, count: int) -> Claim:
        """Returns a claim to the real tokens of a row. It has padding of its own after a call to the original."""
        if claim.count == count:
            return claim
        own, start = Claim(self.block(count), count), claim.count - count if self.longest else 0
        own.block.memory[(slice(count),)] = claim.block.memory[(slice(start, start + count),)]
        return own

    def held(self, arrays: Mapping[str, Any]) -> "Caches":
        """Copies the model's tensors into blocks. Raises ValueError if their shapes do not agree."""
        first = self.group.slots[0]
        shape = arrays[first.name].shape
        rows, count = 1 if first.batch_axis is None else shape[first.batch_axis], shape[first.token_axis]
        if any(arrays[slot.name].shape != slot.shape_of(rows, count) for slot in self.group.slots):
            raise ValueError("the caches differ in their rows or their lengths")
        claims = [Claim(self.block(count), count) for _ in range(rows)]
        if count:
            tensors = [(slot, GpuArray.holding(arrays[slot.name]).tensor()) for slot in self.group.slots]
            self.session.copy_caches(tensors, [each.lines() for each in claims], pads_left=False, back=False)
        return Caches(self, claims, count)


@dataclass(eq=False, slots=True)
class Caches:
    """One group's caches for the rows of a batch."""

    layout: Layout
    rows: Sequence[Claim]
    length: int
    """The length that the model sees. A shorter row is padded: on the left if it grows, and else on the right."""

    @classmethod
    def shown_by(cls, layout: Layout, arrays: Mapping[str, Any]) -> "Caches | None":
        """Returns the caches that these arrays are the views of, if they are."""
        views = [arrays.get(slot.name) for slot in layout.group.slots]
        caches = views[0].caches if isinstance(views[0], CacheView) else None
        pairs = zip(views, layout.group.slots, strict=True)
        is_whole = all(type(view) is CacheView and view.caches is caches and view.slot is slot for view, slot in pairs)
        return caches if is_whole and caches and caches.layout is layout else None

    def extended(self, tokens: int, stream: Stream) -> "Caches":
        """Returns these caches with room for more tokens, which the stream's next run has to write."""
        rows = []
        for row in self.rows:
            if not (claim := row.extended(row.count + tokens)):
                claim = Claim(self.layout.block(row.count + tokens), row.count + tokens)
                stream.copy(claim.block.memory.pointer, row.block.memory.pointer, row.lines().nbytes)
            rows.append(claim)
        return Caches(self.layout, rows, self.length + tokens)

    def views(self) -> dict[str, Any]:
        return {slot.name: CacheView(self, slot) for slot in self.layout.group.slots}

    def read(self, slots: Sequence[Slot]) -> list[GpuArray]:
        """Returns copies of some caches, as the model has them."""
        layout = self.layout
        arrays = [GpuArray.empty(slot.shape_of(len(self.rows), self.length), layout.types[slot.name]) for slot in slots]
        if self.length and slots:
            tensors = [(slot, array.tensor()) for slot, array in zip(slots, arrays, strict=True)]
            blocks = [row.lines() for row in self.rows]
            layout.session.copy_caches(tensors, blocks, pads_left=layout.longest is not None, back=True)
        return arrays


@dataclass(frozen=True, eq=False, slots=True)
class CacheView:
    """One cache in a sequence's state. `numpy.asarray` copies it to the host."""

    caches: Caches
    slot: Slot

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slot.shape_of(len(self.caches.rows), self.caches.length)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.caches.layout.types[self.slot.name]

    @property
    def size(self) -> int:
        return len(self.caches.rows) * self.caches.length * self.slot.width

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.caches.read([self.slot])[0].__array__(dtype, copy)

    def joined(self, rows: Sequence[tuple[Self, int, int]]) -> dict[str, Any]:
        """Does what `model.decoding.tensors.Joinable` asks for."""
        claims = [self.caches.layout.unpadded(view.caches.rows[row], length) for view, row, length in rows]
        return Caches(self.caches.layout, claims, max(claim.count for claim in claims)).views()
