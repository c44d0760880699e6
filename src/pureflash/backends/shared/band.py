"""Which keys a query sees. Causal masks, windows and sequence ends are all one diagonal band."""

from typing import NamedTuple

import triton
import triton.language as tl

UNBOUNDED = tl.constexpr(2**30)
UNCHUNKED = tl.constexpr(4)  # fields of a band


class Band(NamedTuple):
    """Row i sees column j when i + low <= j <= i + high and j < columns."""

    rows: tl.tensor
    columns: tl.tensor
    low: tl.tensor
    high: tl.tensor


class ChunkedBand(NamedTuple):
    """A band in which row i also sees only the stretch of `chunk` columns that holds column i + shift."""

    rows: tl.tensor
    columns: tl.tensor
    low: tl.tensor
    high: tl.tensor
    chunk: tl.tensor
    shift: tl.tensor


class Span(NamedTuple):
    """Column blocks: some row of a tile sees [first, stop), and [clear_first, clear_stop) needs no mask."""

    first: tl.tensor
    clear_first: tl.tensor
    clear_stop: tl.tensor
    stop: tl.tensor


@triton.jit
def query_band(len_q, len_k, window_left, window_right, chunk=None):
    """Queries as rows. The last query lines up with the last key."""
    shift = len_k - len_q
    left = tl.where(window_left < 0, UNBOUNDED, window_left)
    right = tl.where(window_right < 0, UNBOUNDED, window_right)
    if chunk is None:
        band = Band(len_q, len_k, shift - left, shift + right)
    else:
        band = ChunkedBand(len_q, len_k, shift - left, shift + right, chunk, shift)  # type: ignore[assignment]
    return band


@triton.jit
def with_columns(band, columns):
    if len(band) == UNCHUNKED:
        result = Band(band.rows, columns, band.low, band.high)
    else:
        result = ChunkedBand(band.rows, columns, band.low, band.high, band.chunk, band.shift)  # type: ignore[assignment]
    return result


@triton.jit
def transposed(band):
    tl.static_assert(len(band) == UNCHUNKED)
    return Band(band.columns, band.rows, -band.high, -band.low)


@triton.jit
def _chunk_start(band, rows):
    positions = rows + band.shift
    return tl.where(positions < 0, -band.chunk, positions // band.chunk * band.chunk)


@triton.jit
def leftmost(band, rows):
    edge = rows + band.low
    if len(band) > UNCHUNKED:
        edge = tl.maximum(edge, _chunk_start(band, rows))
    return edge


@triton.jit
def rightmost(band, rows):
    edge = rows + band.high
    if len(band) > UNCHUNKED:
        edge = tl.minimum(edge, _chunk_start(band, rows) + band.chunk - 1)
    return edge


@triton.jit
def span(band, first_row, stop_row, BLOCK: tl.constexpr):
    """The blocks of BLOCK columns that the rows [first_row, stop_row) see."""
    first_row = tl.maximum(first_row, 0)
    last_row = tl.minimum(stop_row, band.rows) - 1
    lowest = tl.maximum(leftmost(band, first_row), 0)
    beyond = tl.minimum(rightmost(band, last_row) + 1, band.columns)
    first = lowest // BLOCK
    stop = tl.where((first_row <= last_row) & (lowest < beyond), (beyond + BLOCK - 1) // BLOCK, first)
    clear_first = tl.minimum((tl.maximum(leftmost(band, last_row), 0) + BLOCK - 1) // BLOCK, stop)
    clear_first = tl.maximum(clear_first, first)
    clear_stop = tl.minimum(tl.minimum(rightmost(band, first_row) + 1, band.columns) // BLOCK, stop)
    return Span(first, clear_first, tl.maximum(clear_stop, clear_first), stop)


@triton.jit
def visible(band, rows, origin, offsets):
    """Columns are `origin + offsets`. With the origin on the rows' side, an element is compared with a constant."""
    last = tl.minimum(rightmost(band, rows), band.columns - 1)
    return (offsets >= leftmost(band, rows) - origin) & (offsets <= last - origin)
