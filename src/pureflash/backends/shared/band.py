"""Which keys a query sees. Causal masks, windows and sequence ends are all one diagonal band."""

from typing import NamedTuple

import triton
import triton.language as tl

UNBOUNDED = tl.constexpr(2**30)


class Band(NamedTuple):
    """Row i sees column j when i + low <= j <= i + high and j < columns."""

    rows: tl.tensor
    columns: tl.tensor
    low: tl.tensor
    high: tl.tensor


class Span(NamedTuple):
    """Column blocks: some row of a tile sees [first, stop), and [clear_first, clear_stop) needs no mask."""

    first: tl.tensor
    clear_first: tl.tensor
    clear_stop: tl.tensor
    stop: tl.tensor


@triton.jit
def query_band(len_q, len_k, window_left, window_right):
    """Queries as rows. The last query lines up with the last key."""
    shift = len_k - len_q
    left = tl.where(window_left < 0, UNBOUNDED, window_left)
    right = tl.where(window_right < 0, UNBOUNDED, window_right)
    return Band(len_q, len_k, shift - left, shift + right)


@triton.jit
def transposed(band):
    return Band(band.columns, band.rows, -band.high, -band.low)


@triton.jit
def span(band, first_row, stop_row, BLOCK: tl.constexpr):
    """The blocks of BLOCK columns that the rows [first_row, stop_row) see."""
    first_row = tl.maximum(first_row, 0)
    last_row = tl.minimum(stop_row, band.rows) - 1
    lowest = tl.maximum(first_row + band.low, 0)
    beyond = tl.minimum(last_row + band.high + 1, band.columns)
    first = lowest // BLOCK
    stop = tl.where((first_row <= last_row) & (lowest < beyond), (beyond + BLOCK - 1) // BLOCK, first)
    clear_first = tl.minimum((tl.maximum(last_row + band.low, 0) + BLOCK - 1) // BLOCK, stop)
    clear_first = tl.maximum(clear_first, first)
    clear_stop = tl.minimum(tl.minimum(first_row + band.high + 1, band.columns) // BLOCK, stop)
    return Span(first, clear_first, tl.maximum(clear_stop, clear_first), stop)


# The columns are `origin + offsets`. With the origin moved to the rows' side, each element is compared with a constant.


@triton.jit
def not_left(band, rows, origin, offsets):
    return offsets >= rows + band.low - origin


@triton.jit
def not_right(band, rows, origin, offsets):
    return offsets <= tl.minimum(rows + band.high, band.columns - 1) - origin


@triton.jit
def visible(band, rows, origin, offsets):
    return not_left(band, rows, origin, offsets) & not_right(band, rows, origin, offsets)
