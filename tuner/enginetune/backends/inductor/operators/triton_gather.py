"""A gather along the rows of many matrices with the same indices, as in attention with relative positions.

The compiler would fuse it into its reader. That reads the indices anew for each matrix, and if the result is transposed
it takes a whole line of memory for each number.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

_TILE = 64
_MATRICES = 4


def gathered(x: Tensor, indices: Tensor, *, for_transposing: bool) -> Tensor:
    """Returns `x.gather(-1, indices)`, laid out as its reader wants it. An index out of range reads zero."""
    (rows, columns), matrices = indices.shape, math.prod(x.shape[:-2])
    result = x.new_empty(*x.shape[:-2], *((columns, rows) if for_transposing else (rows, columns)))
    grid = (triton.cdiv(matrices, _MATRICES) * triton.cdiv(rows, _TILE) * triton.cdiv(columns, _TILE),)
    sizes = (matrices, rows, columns, x.shape[-1])
    wrap_triton(gather)[grid](x.contiguous(), indices.contiguous(), result, *sizes, for_transposing, _TILE, _MATRICES)
    return result.mT if for_transposing else result


@triton.jit
def gather(
    x, indices, result, matrices, rows, columns, length,
    transposed: tl.constexpr, tile: tl.constexpr, group: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(rows, tile), tl.cdiv(columns, tile)
    first = (tl.program_id(0) // (down * across) * group).to(tl.int64)
    row = (tl.program_id(0) // across % down * tile + tl.arange(0, tile))[:, None]
    column = (tl.program_id(0) % across * tile + tl.arange(0, tile))[None, :]
    inside = (row < rows) & (column < columns)
    place = tl.load(indices + row * columns + column, inside, 0)
    place = tl.where(place < 0, place + length, place)
    is_valid = inside & (place >= 0) & (place < length)
    source = row * length + place.to(tl.int32)
    target = column * rows + row if transposed else row * columns + column
    for step in tl.static_range(group):
        matrix = first + step
        if matrix < matrices:
            values = tl.load(x + matrix * rows * length + source, is_valid, 0.0)
            tl.store(result + matrix * rows * columns + target, values, inside)
