"""Counts the sizes of a server's calls, in the memory that its fronts share."""

import functools
import zlib
from collections.abc import Iterator

from enginetune.api.signature import Signature
from enginetune.api.spec import Traffic
from enginetune.api.traffic import SizeClass, class_of, merged
from enginetune.runtime.dispatch import Shapes, size_of
from enginetune.serve.board import SIZE_CELLS, Board

_MOST_AXES = 13
_COUNT, _AXES, _ROWS, _SLOT = 0, 1, 2, 3 + _MOST_AXES
_MOST_REMEMBERED_SHAPES = 4096


class CallSizes:
    """Each front has slots of its own. A slot holds a count, a key for the axes' names, and a size of one class.

    The counts go on through a swap or a crash, as long as the axes keep their names.
    """

    def __init__(self, signature: Signature, board: Board, row: int) -> None:
        self._signature, self._board, self._cells = signature, board, board.call_sizes[row]
        self._axes = sorted(signature.dims)[:_MOST_AXES]
        self._key = 1 + zlib.crc32(repr(self._axes).encode())
        self._slots: dict[SizeClass, int] = {class_of(call): slot for slot, call in self._read(self._cells)}
        self._slot_of = functools.lru_cache(_MOST_REMEMBERED_SHAPES)(self._place)

    def count(self, shapes: Shapes) -> None:
        if (slot := self._slot_of(shapes)) is not None:
            self._cells[slot + _COUNT] += 1

    def of_all_fronts(self) -> list[Traffic]:
        return list(merged(call for cells in self._board.call_sizes for _, call in self._read(cells)).values())

    def _place(self, shapes: Shapes) -> int | None:
        """Returns the slot of a size, and keeps the size there if it is the largest. None if all slots are taken."""
        size, cells = size_of(self._signature, shapes), self._cells
        numbers = [size.rows, *(size.dims[axis] for axis in self._axes)]
        key = class_of(self._call(numbers, 1))
        slot = self._slots.get(key)
        if slot is None:
            slot = next((each for each in range(0, SIZE_CELLS, _SLOT) if not cells[each + _AXES]), None)
        if slot is None:
            return None
        self._slots[key], cells[slot + _AXES] = slot, self._key
        if sum(numbers) > sum(cells[slot + _ROWS : slot + _SLOT]):
            for offset, number in enumerate(numbers, slot + _ROWS):
                cells[offset] = number
        return slot

    def _read(self, cells: "memoryview[float]") -> Iterator[tuple[int, Traffic]]:
        for slot in range(0, SIZE_CELLS, _SLOT):
            if cells[slot + _AXES] == self._key and (count := cells[slot + _COUNT]):
                yield slot, self._call([int(each) for each in cells[slot + _ROWS : slot + _SLOT]], count)

    def _call(self, numbers: list[int], count: float) -> Traffic:
        rows = numbers[0] if self._signature.batch_dim and numbers[0] else None
        return Traffic.model_construct(rows=rows, dims=dict(zip(self._axes, numbers[1:], strict=False)), share=count)
