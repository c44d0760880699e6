"""Where a sequence's queries and keys lie. Dense, packed and paged are three answers to that.

Lengths and page numbers on the device cannot be checked beforehand, so whatever they hold is clamped to the tensors.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...problem import MAX_ROWS, Problem
from .launch import Wide


class Pages(NamedTuple):
    table_ptr: Tensor | None
    sequence_stride: Wide
    entry_stride: Wide
    size: int
    pool: int  # pages in k and v


class Batch(NamedTuple):
    size: int
    rows_q: int  # of each sequence, or of all when packed
    rows_k: int  # when paged, what a row of the table can hold
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    leftpad_k: Tensor | None
    pages: Pages


class Sequence(NamedTuple):
    index: tl.tensor
    start_q: tl.tensor  # rows before it in a packed q
    len_q: tl.tensor
    start_k: tl.tensor  # rows before its room in a packed k
    room_k: tl.tensor  # rows of k that are its own, used or not
    leftpad_k: tl.tensor
    len_k: tl.tensor


_UNPAGED = Pages(None, Wide(0), Wide(0), 0, 0)


def batch_of(problem: Problem) -> Batch:
    table, pages, rows_k = problem.block_table, _UNPAGED, problem.k.shape[-3]
    if table is not None:
        pages = Pages(table, Wide(table.stride(0)), Wide(table.stride(1)), rows_k, problem.k.shape[0])
        rows_k = min(table.shape[1] * rows_k, MAX_ROWS)
    lengths = problem.cu_seqlens_q, problem.cu_seqlens_k, problem.seqused_k, problem.leftpad_k
    return Batch(problem.batch, problem.q.shape[-3], rows_k, *lengths, pages)


def count_tiles(batch: Batch, rows: int, block: int) -> int:
    """How many tile numbers `locate` needs for `rows` rows of one head."""
    return batch.size * -(-rows // block) if batch.cu_seqlens_q is None else rows // block + batch.size + 2


@triton.jit
def _clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _boundary(cu_seqlens, size, rows, index):
    """Where packed sequence `index` starts. The rows before and after all others are sequences -1 and `size`."""
    offset = tl.load(cu_seqlens + _clamp(index, 0, size))
    return tl.where(index < 0, 0, tl.where(index > size, rows, _clamp(offset, 0, rows)))


@triton.jit
def locate(tile, cu_seqlens, size, rows, BLOCK: tl.constexpr):
    """(sequence, first row in it) of a tile of BLOCK rows. The row may lie past the sequence's end.

    Packed sequence b has the tile numbers from start // BLOCK + b + 1 on. That leaves room for all its tiles, whatever
    its length, so the grid needs no maximum length.
    """
    if cu_seqlens is None:
        tiles = tl.cdiv(rows, BLOCK)
        index, place = tile // tiles, tile % tiles
    else:
        index, beyond, first = size * 0 - 1, size + 1, size * 0
        while beyond - index > 1:
            middle = (index + beyond) >> 1
            number = _boundary(cu_seqlens, size, rows, middle) // BLOCK + middle + 1
            index = tl.where(number <= tile, middle, index)
            first = tl.where(number <= tile, number, first)
            beyond = tl.where(number <= tile, beyond, middle)
        place = tile - first
    return index, place * BLOCK


@triton.jit
def sequence_at(batch, index):
    zero = index * 0
    if batch.cu_seqlens_q is None:
        sequence = Sequence(index, zero, batch.rows_q, zero, batch.rows_k, zero, batch.rows_k)
    else:
        real = (index >= 0) & (index < batch.size)
        start_q = _boundary(batch.cu_seqlens_q, batch.size, batch.rows_q, index)
        len_q = tl.maximum(_boundary(batch.cu_seqlens_q, batch.size, batch.rows_q, index + 1) - start_q, 0)
        if batch.pages.table_ptr is None:
            start_k = _boundary(batch.cu_seqlens_k, batch.size, batch.rows_k, index)
            room_k = tl.maximum(_boundary(batch.cu_seqlens_k, batch.size, batch.rows_k, index + 1) - start_k, 0)
            end = room_k
        else:
            start_k, room_k = zero, batch.rows_k
            end = tl.load(batch.cu_seqlens_k + index + 1, real, 0) - tl.load(batch.cu_seqlens_k + index, real, 0)
        if batch.seqused_k is not None:
            end = tl.load(batch.seqused_k + index, real, 0)
        end = tl.where(real, _clamp(end, 0, room_k), 0)
        leftpad = zero
        if batch.leftpad_k is not None:
            leftpad = _clamp(tl.load(batch.leftpad_k + index, real, 0), 0, end)
        sequence = Sequence(tl.where(real, index, 0), start_q, len_q, start_k, room_k, leftpad, end - leftpad)
    return sequence
