"""How TMA addresses a block of rows.

TMA clips a box only at the ends of a descriptor's axes. For a dense batch those are the sequences' ends. Rows that lie
one after another (packed, or in a cache) are described with two axes that both step by a row: the first finds the end
of the rows that count, and the second, BOX_ROWS long, counts back from there. What lies past that end is then read as
zeros and is not written, so a NaN in a neighbouring sequence or an unused slot never arrives.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..shared.operands import Described

BOX_ROWS = tl.constexpr(128)  # the most in a box


def flat(x: Tensor) -> Described:
    """For (rows, heads, D), or (outer, rows, heads, D) whose outer stride is `rows_per_outer(x)` rows."""
    *_, rows, heads, dim = x.shape
    *_, row_stride, head_stride, _ = x.stride()
    rows += (x.shape[0] - 1) * rows_per_outer(x)
    address = x.data_ptr() - BOX_ROWS.value * row_stride * x.element_size()
    return x, address, (rows + 1, BOX_ROWS.value, heads, dim), (row_stride, row_stride, head_stride, 1)


def rows_per_outer(x: Tensor) -> int:
    return 0 if x.dim() == 3 or x.shape[0] == 1 else x.stride(0) // x.stride(1)


def can_flatten(x: Tensor) -> bool:
    if x.dim() == 4 and x.shape[0] > 1 and (x.stride(1) == 0 or x.stride(0) % x.stride(1)):
        return False
    return x.shape[0] * rows_per_outer(x) + x.shape[-3] < 2**31 and x.stride(-3) < 2**24


@triton.jit
def corner(origin, row, length, head, FLAT: tl.constexpr):
    """The coordinates of a sequence's rows from `row` on. `origin` is its first flat row, or its place in a batch."""
    if FLAT:
        count = tl.minimum(tl.maximum(length - row, 0), BOX_ROWS)
        outer, row = tl.where(count > 0, origin + row + count, 0), BOX_ROWS - count
    else:
        outer = origin
    return outer, row, head, row * 0
