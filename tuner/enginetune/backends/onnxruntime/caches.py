"""The memory of a decoder's caches on the host, which a session appends to in place.

A call returns read-only views of the filled part. Appending changes none of them, so each stays the state that it was.
A call appends in place if it is given such views and no longer ones are alive. Otherwise it first copies its caches.
"""

import mmap
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from enginetune.api.base import Record
from enginetune.model.prepared import Array, Arrays

CACHES_KEY = "enginetune.caches"
"""The entry of a graph's metadata that holds its CacheLayout."""
_SMALLEST_CAPACITY = 256


class CacheLayout(Record):
    """The caches of a rewritten graph. Each is float32 [batch, heads, capacity, head size]."""

    feeds: dict[str, str]
    """The name of each one's output, by that of its input."""
    length: str
    """The input for the number of tokens that they hold."""
    tokens: tuple[str, int]
    """An input and an axis that have the number of new tokens."""
    batch_axes: dict[str, int]
    """The axis of rows of each input and output that has one."""


class _Claim(NamedTuple):
    """The views that one call has given out. Each claim is at least as long as those before it."""

    root: "weakref.ref[Array]"
    """Lives as long as any view of this claim, since NumPy makes it the base of views of views too."""
    views: "list[weakref.ref[Array]]"


class CacheMemory(mmap.mmap):
    """The caches of one sequence of calls. Their pages take memory only once they are written."""

    shapes: list[tuple[int, int, int, int]]
    binding: Any = None
    """The runtime's binding of this memory, which only the call with the longest claim uses."""
    _claims: list[_Claim]
    _lock: threading.Lock

    @classmethod
    def holding(cls, caches: list[Array], length: int) -> tuple[Self, list[Array]]:
        """Returns memory that starts with these caches, and the views of its first `length` tokens."""
        root = caches[0].base
        if isinstance(own := getattr(root, "base", None), cls) and (views := own._extended(caches, length)):
            return own, views
        capacity = max(2 * length, _SMALLEST_CAPACITY)
        shapes = [(rows, heads, capacity, size) for rows, heads, _, size in (cache.shape for cache in caches)]
        memory = cls(-1, 4 * int(np.prod(shapes, axis=1).sum()), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.shapes, memory._claims, memory._lock = shapes, [], threading.Lock()
        for whole, cache in zip(memory.wholes(), caches, strict=True):
            whole[:, :, : cache.shape[2]] = cache
        return memory, memory._claim(length)

    def wholes(self, root: Array | None = None) -> list[Array]:
        root = self._root() if root is None else root
        arrays, start = [], 0
        for shape in self.shapes:
            end = start + shape[0] * shape[1] * shape[2] * shape[3]
            arrays.append(root[start:end].reshape(shape))
            start = end
        return arrays

    def _root(self) -> Array:
        return np.ndarray(len(self) // 4, np.float32, self)

    def _extended(self, caches: list[Array], length: int) -> list[Array] | None:
        with self._lock:
            self._claims = [claim for claim in self._claims if claim.root() is not None]
            longest = self._claims[-1]
            is_ours = len(caches) == len(longest.views) and all(
                v() is c for v, c in zip(longest.views, caches, strict=True)
            )
            return self._claim(length) if is_ours and length <= self.shapes[0][2] else None

    def _claim(self, length: int) -> list[Array]:
        root = self._root()
        root.flags.writeable = False
        views = [whole[:, :, :length] for whole in self.wholes(root)]
        self._claims.append(_Claim(weakref.ref(root), list(map(weakref.ref, views))))
        return views


def with_room(layout: CacheLayout, inputs: Mapping[str, Array]) -> Arrays:
    """Returns copies of some inputs, of which the caches can be appended to in place."""
    copies = {name: array.copy() for name, array in inputs.items() if name not in layout.feeds}
    caches = [inputs[name] for name in layout.feeds if name in inputs]
    is_whole = len(caches) == len(layout.feeds) and {cache.ndim for cache in caches} == {4}
    if not (is_whole and len({(cache.shape[0], cache.shape[2]) for cache in caches}) == 1 and caches[0].size):
        return copies | {name: inputs[name].copy() for name in layout.feeds if name in inputs}
    return copies | dict(zip(layout.feeds, CacheMemory.holding(caches, caches[0].shape[2])[1], strict=True))
