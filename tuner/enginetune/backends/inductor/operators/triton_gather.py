"""A gather along the rows of matrices whose result is transposed, as in attention with relative positions.

The compiler would fuse it into its reader, which then takes a whole line of memory for each number.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

_TILE = 64


def gathered_and_transposed(x: Tensor, indices: Tensor) -> Tensor:
    """Returns `x.gather(-1, indices).mT`, where all matrices have the same indices. One out of range reads zero."""
    rows, columns = indices.shape
    result = x.new_empty(*x.shape[:-2], columns, rows)
    grid = (result.numel() // (rows * columns) * triton.cdiv(rows, _TILE) * triton.cdiv(columns, _TILE),)
    wrap_triton(gather_transposed)[grid](
        x.contiguous(), indices.contiguous(), result, rows, columns, x.shape[-1], _TILE
    )
    return result


@triton.jit
def gather_transposed(x, indices, result, rows, columns, length, tile: tl.constexpr):
    down, across = tl.cdiv(rows, tile), tl.cdiv(columns, tile)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    row = (tl.program_id(0) // across % down * tile + tl.arange(0, tile))[:, None]
    column = (tl.program_id(0) % across * tile + tl.arange(0, tile))[None, :]
    inside = (row < rows) & (column < columns)
    place = tl.load(indices + row * columns + column, inside, 0)
    place = tl.where(place < 0, place + length, place)
    is_valid = inside & (place >= 0) & (place < length)
    values = tl.load(x + matrix * rows * length + (row * length + place.to(tl.int32)), is_valid, 0.0)
    tl.store(result + matrix * rows * columns + (column * rows + row), values, inside)
