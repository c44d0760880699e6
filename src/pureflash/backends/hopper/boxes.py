"""How TMA addresses a block of rows.

TMA clips a box only at the ends of a descriptor's axes. For a dense batch those are the sequences' ends. Rows that lie
one after another (packed, or in a cache) are described with two axes that both step by a row: the first finds the end
of the rows that count, and the second, SPAN long, counts back from there. What lies past that end is then read as
zeros and is not written, so a NaN in a neighbouring sequence or an unused slot never arrives.

That leaves every address SPAN rows too high. A load faults unless the descriptor's own address is mapped, so the rows
cannot be taken off there. One more axis takes them off, with a stride that wraps round 2^64.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..shared.operands import Described

SPAN = tl.constexpr(2**30)


def flat(x: Tensor) -> Described:
    """For (rows, heads, D), or (outer, rows, heads, D) whose outer stride is `rows_per_outer(x)` rows."""
    *_, rows, heads, dim = x.shape
    *_, row_stride, head_stride, _ = x.stride()
    rows += (x.shape[0] - 1) * rows_per_outer(x)
    strides = 2**64 // SPAN.value - row_stride, row_stride, row_stride, head_stride, 1
    return x, x.data_ptr(), (SPAN.value + 1, rows + 1, SPAN.value, heads, dim), strides


def block_shape(rows: int, channels: int, is_flat: bool) -> tuple[int, ...]:
    return (1, 1, rows, 1, channels) if is_flat else (1, rows, 1, channels)


def rows_per_outer(x: Tensor) -> int:
    return 0 if x.dim() == 3 or x.shape[0] == 1 else x.stride(0) // x.stride(1)


def can_flatten(x: Tensor) -> bool:
    if x.dim() == 4 and x.shape[0] > 1 and (x.stride(1) == 0 or x.stride(0) % x.stride(1)):
        return False
    return x.shape[0] * rows_per_outer(x) + x.shape[-3] < 2**31 and x.stride(-3) < 2**24


@triton.jit
def corner(origin, row, length, head, FLAT: tl.constexpr):
    """The coordinates of a sequence's rows from `row` on. `origin` is its first flat row, or its place in a batch."""
    zero = row * 0
    if FLAT:
        count = tl.minimum(tl.maximum(length - row, 0), SPAN)
        where = zero + SPAN, tl.where(count > 0, origin + row + count, 0), SPAN - count, head, zero
    else:
        where = origin, row, head, zero  # type: ignore[assignment]
    return where
