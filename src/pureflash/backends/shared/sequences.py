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
    pool: int  # pages in k and v, or rows of a dense cache


class Batch(NamedTuple):
    size: int
    rows_q: int  # of each sequence, or of all when packed
    rows_k: int  # when paged, what a row of the table can hold
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    leftpad_k: Tensor | None
    cache_batch_idx: Tensor | None
    pages: Pages


class Sequence(NamedTuple):
    index: tl.tensor
    outer_k: tl.tensor  # its place along the first axis of a dense k
    start_q: tl.tensor  # rows before it in a packed q
    len_q: tl.tensor
    start_k: tl.tensor  # rows before its room in a packed k
    room_k: tl.tensor  # rows of k that are its own, used or not
    leftpad_k: tl.tensor
    len_k: tl.tensor


def batch_of(problem: Problem) -> Batch:
    table, (pool, *_), rows_k = problem.block_table, problem.k.shape, problem.k.shape[-3]
    pages, cu_seqlens_k = Pages(None, Wide(0), pool), problem.cu_seqlens_k
    if table is not None:
        table = table if table.stride(1) == 1 else table.contiguous()
        pages = Pages(table, Wide(table.stride(0)), pool)
        rows_k = min(table.shape[1] * rows_k, MAX_ROWS)
        cu_seqlens_k = cu_seqlens_k if problem.seqused_k is None else None  # so that a cache shares this variant
    lengths = problem.cu_seqlens_q, cu_seqlens_k, problem.seqused_k, problem.leftpad_k
    indices = None if problem.cache is None else problem.cache.cache_batch_idx
    return Batch(problem.batch(), problem.q.shape[-3], rows_k, *lengths, indices, pages)


def count_tiles(batch: Batch, rows: int, block: int) -> int:
    """How many tile numbers `locate` needs for `rows` rows of one head."""
    return tile_numbers(batch.cu_seqlens_q, batch.size, rows, block)


def tile_numbers(cu_seqlens: Tensor | None, size: int, rows: int, block: int) -> int:
    return size * -(-rows // block) if cu_seqlens is None else rows // block + size + 2


@triton.jit
def _clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _boundary(cu_seqlens, size, rows, index):
    """Where packed sequence `index` starts. The rows before and after all others are sequences -1 and `size`."""
    offset = tl.load(cu_seqlens + _clamp(index, 0, size))
    return tl.where(index < 0, 0, tl.where(index > size, rows, _clamp(offset, 0, rows)))


@triton.jit
def packed_rows(cu_seqlens, size, rows, index):
    """(start, length) of a packed sequence."""
    start = _boundary(cu_seqlens, size, rows, index)
    return start, tl.maximum(_boundary(cu_seqlens, size, rows, index + 1) - start, 0)


@triton.jit
def locate(tile, cu_seqlens, size, rows, block):
    """(sequence, first row in it) of a tile of `block` rows. The row may lie past the sequence's end.

    Packed sequence b has the tile numbers from start // block + b + 1 on. That leaves room for all its tiles, whatever
    its length, so the grid needs no maximum length.
    """
    if cu_seqlens is None:
        tiles = tl.cdiv(rows, block)
        index, place = tile // tiles, tile % tiles
    else:
        index, beyond, first = size * 0 - 1, size + 1, size * 0
        while beyond - index > 1:
            middle = (index + beyond) >> 1
            number = _boundary(cu_seqlens, size, rows, middle) // block + middle + 1
            index = tl.where(number <= tile, middle, index)
            first = tl.where(number <= tile, number, first)
            beyond = tl.where(number <= tile, beyond, middle)
        place = tile - first
    return index, place * block


@triton.jit
def sequence_at(batch, index):
    """`index` may be a vector. A cache's padding has no room."""
    zero, real = index * 0, (index >= 0) & (index < batch.size)
    outer_k, start_q, len_q = index, zero, zero + batch.rows_q
    start_k, room_k = zero, zero + batch.rows_k
    end, leftpad = room_k, zero
    if batch.cu_seqlens_q is not None:
        start_q, len_q = packed_rows(batch.cu_seqlens_q, batch.size, batch.rows_q, index)
        if batch.cu_seqlens_k is None:
            room_k = tl.where(real, room_k, 0)
        elif batch.pages.table_ptr is None:
            start_k, room_k = packed_rows(batch.cu_seqlens_k, batch.size, batch.rows_k, index)
            end = room_k
        else:
            end = tl.load(batch.cu_seqlens_k + index + 1, real, 0) - tl.load(batch.cu_seqlens_k + index, real, 0)
        end, index = tl.where(real, end, 0), tl.where(real, index, 0)
        outer_k = index if batch.cu_seqlens_k is None else zero
    if batch.seqused_k is not None:
        end = tl.load(batch.seqused_k + index, real, 0)
        if batch.cu_seqlens_k is None:
            room_k = tl.where(end < 0, 0, room_k)
    if batch.cache_batch_idx is not None:
        outer_k = tl.load(batch.cache_batch_idx + index, real, 0)
        room_k = tl.where((outer_k >= 0) & (outer_k < batch.pages.pool), room_k, 0)
    end = _clamp(end, 0, room_k)
    if batch.leftpad_k is not None:
        leftpad = _clamp(tl.load(batch.leftpad_k + index, real, 0), 0, end)
    return Sequence(index, outer_k, start_q, len_q, start_k, room_k, leftpad, end - leftpad)


@triton.jit
def page_of(pages, sequence, slots, wanted, PAGE: tl.constexpr):
    """(the page that holds each slot of a sequence, whether there is one)."""
    entries = pages.table_ptr + sequence.index * pages.sequence_stride
    page = tl.load(entries + slots.to(tl.uint32) // PAGE, wanted, -1)
    return page, page.to(tl.uint32) < pages.pool.to(tl.uint32)
