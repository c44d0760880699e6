"""Loads and stores of a block of rows, and the steps that the portable kernels take alike."""

import triton
import triton.language as tl

from ..shared.scores import ALIGNED
from ..shared.sequences import page_of


@triton.jit
def vectors(x, GRAIN: tl.constexpr = ALIGNED):
    """`x`, in a form from which the compiler sees that it is a multiple of GRAIN."""
    return x // GRAIN * GRAIN


@triton.jit
def _grained(x, count, GRAIN: tl.constexpr = ALIGNED):
    """`vectors` of a stride or the head size of `x`. In FP8 they are twice as long."""
    return vectors(count, 2 * GRAIN if x.ptr.dtype.element_ty.is_fp8() and GRAIN > 1 else GRAIN)


@triton.jit
def row_starts(x, outer, heads, rows, GRAIN: tl.constexpr = ALIGNED):
    return x.ptr + (
        outer * _grained(x, x.outer, GRAIN) + heads * _grained(x, x.head, GRAIN) + rows * _grained(x, x.row, GRAIN)
    )


@triton.jit
def _pointers(x, outer, head, first, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    base = row_starts(x, outer, head, first)
    return base + (tl.arange(0, BLOCK)[:, None] * _grained(x, x.row) + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load(pointers, inside, x, C: tl.constexpr):
    """Zeros stand in for channels past the head size, and for rows that are not `inside` (None if all are)."""
    channels = tl.arange(0, pointers.shape[1])[None, :] < _grained(x, x.dim)
    if inside is None:
        block = tl.load(pointers) if C.whole else tl.load(pointers, channels, 0.0)
    else:
        block = tl.load(pointers, inside[:, None] if C.whole else inside[:, None] & channels, 0.0)
    return block


@triton.jit
def load_queries(x, sequence, head, first, WIDTH: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr):
    pointers = _pointers(x, sequence.index, head, sequence.start_q + first, C.block_m, WIDTH)
    return _load(pointers, first + tl.arange(0, C.block_m) < sequence.len_q if EDGE else None, x, C)


@triton.jit
def load_keys(x, pages, sequence, head, first, WIDTH: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr):
    keys = first + tl.arange(0, C.block_n)
    inside = (keys >= 0) & (keys < sequence.len_k)
    slot = sequence.leftpad_k + first
    if pages.table_ptr is None:
        pointers = _pointers(x, sequence.outer_k, head, sequence.start_k + slot, C.block_n, WIDTH)
        block = _load(pointers, inside if EDGE else None, x, C)
    elif C.block_in_page:
        page, there = page_of(pages, sequence, slot, first < sequence.len_k, C.page)
        block = _load(_pointers(x, page, head, slot % C.page, C.block_n, WIDTH), inside & there, x, C)
    else:
        slots = slot + tl.arange(0, C.block_n)
        page, there = page_of(pages, sequence, slots, inside, C.page)
        # Pages and slots are counted in 32 bits and in vectors, which makes each address one multiplication.
        GRAIN: tl.constexpr = 2 * ALIGNED if x.ptr.dtype.element_ty.is_fp8() else ALIGNED
        outer, row = (x.outer // GRAIN).to(tl.int32), (x.row // GRAIN).to(tl.int32)
        offsets = page.to(tl.int64) * outer + (slots.to(tl.uint32) % C.page).to(tl.int64) * row
        starts = x.ptr + head * vectors(x.head, GRAIN) + offsets * GRAIN
        block = _load(starts[:, None] + tl.arange(0, WIDTH)[None, :], there, x, C)
    return block


@triton.jit
def store(x, sequence, head, start, first, limit, block):
    """Writes the rows from `first` up to `limit` of a sequence that begins at row `start`."""
    pointers = _pointers(x, sequence.index, head, start + first, block.shape[0], block.shape[1])
    rows = first + tl.arange(0, block.shape[0]) < limit
    channels = tl.arange(0, block.shape[1]) < vectors(x.dim)
    tl.store(pointers, block.to(x.ptr.dtype.element_ty), rows[:, None] & channels[None, :])


@triton.jit
def cells(x, outer, heads, rows, WIDTH: tl.constexpr, GRAIN: tl.constexpr = ALIGNED, first=0):
    """(pointers, whether each is a channel) for rows that lie apart. A `Loose` tensor has a GRAIN of 1."""
    channels = first + tl.arange(0, WIDTH)[None, :]
    return row_starts(x, outer, heads, rows, GRAIN)[:, None] + channels, channels < _grained(x, x.dim, GRAIN)


@triton.jit
def row_offset(call, sequence, head):
    """Where a sequence's rows of one head begin in a contiguous tensor shaped like the LSE."""
    head = head.to(tl.int64)
    if call.batch.cu_seqlens_q is None:
        head += call.heads.to(tl.int64) * sequence.index
    return head * call.batch.rows_q + sequence.start_q


@triton.jit
def place(heads, REVERSE: tl.constexpr):
    """This program's (head, tile number). The tiles of one head run together, so that they share its keys in L2."""
    tiles = tl.num_programs(0) // heads
    tile = tl.program_id(0) % tiles
    return tl.program_id(0) // tiles, tiles - 1 - tile if REVERSE else tile


@triton.jit
def count_blocks(seen, EDGE: tl.constexpr):
    """How many blocks of a span need a mask, or without EDGE how many do not."""
    clear = seen.clear_stop - seen.clear_first
    return seen.stop - seen.first - clear if EDGE else clear


@triton.jit
def nth_block(seen, n, EDGE: tl.constexpr):
    if EDGE:
        block = seen.first + n
        block = tl.where(block < seen.clear_first, block, block + seen.clear_stop - seen.clear_first)
    else:
        block = seen.clear_first + n
    return block
