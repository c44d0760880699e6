"""Stores new keys and values in a KV cache, turning the keys. The decode kernel does the same on its way."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..shared.sequences import locate, packed_rows, page_of, sequence_at
from . import blocks, fp8

ROWS = tl.constexpr(16)


class Fresh(NamedTuple):
    """A sequence's rows among the new keys."""

    start: tl.tensor
    count: tl.tensor


@triton.jit
def _load(x, outer, heads, rows, inside, WIDTH: tl.constexpr):
    pointers, channels = blocks.cells(x, outer, heads, rows, WIDTH)
    return fp8.widened(tl.load(pointers, inside[:, None] & channels, 0.0))


@triton.jit
def load_turned(x, outer, heads, rows, inside, rotary, positions, WIDTH: tl.constexpr):
    """With rotary tables, each is turned by its position."""
    block = _load(x, outer, heads, rows, inside, WIDTH)
    if rotary.cos_ptr is not None:
        pointers, channels = blocks.cells(x, outer, heads, rows, WIDTH)[0], tl.arange(0, WIDTH)[None, :]
        leads = tl.where(rotary.interleaved != 0, channels % 2 == 0, channels < rotary.pairs)
        distance = tl.where(rotary.interleaved != 0, 1, rotary.pairs)
        pair = tl.where(rotary.interleaved != 0, channels // 2, tl.where(leads, channels, channels - rotary.pairs))
        turns = (inside & (positions >= 0) & (positions < rotary.positions))[:, None] & (channels < 2 * rotary.pairs)
        partner = tl.load(pointers + tl.where(leads, distance, -distance), turns, 0.0)
        angle = positions[:, None].to(tl.int64) * rotary.pairs + pair
        cos = tl.load(rotary.cos_ptr + angle, turns, 1.0).to(tl.float32)
        sin = tl.load(rotary.sin_ptr + angle, turns, 0.0).to(tl.float32)
        block = (block.to(tl.float32) * cos + partner.to(tl.float32) * tl.where(leads, -sin, sin)).to(block.dtype)
    return block


@triton.jit
def first_position(rotary, sequence):
    """Of a sequence's new keys."""
    if rotary.seqlens_ptr is None:
        position = sequence.leftpad_k + sequence.len_k
    else:
        position = tl.load(rotary.seqlens_ptr + sequence.index)
    return position


@triton.jit
def new_rows(new, batch, index):
    """(start, count) of a sequence's new keys. `index` may be a vector."""
    if new.cu_seqlens is None:
        start, count = 0, new.rows
    else:
        start, count = packed_rows(new.cu_seqlens, batch.size, new.rows, index)
    return Fresh(start, count)


@triton.jit
def has_room(count, pages, sequence, C: tl.constexpr):
    """Whether all the new keys of a sequence have a slot. If not, none is stored."""
    end = sequence.leftpad_k + sequence.len_k
    fits = end + count <= sequence.room_k
    if pages.table_ptr is not None:
        for slot in range(end // C.page * C.page, end + count, ROWS * C.page):
            slots = slot + tl.arange(0, ROWS) * C.page
            wanted = slots < end + count
            _, there = page_of(pages, sequence, slots, wanted & fits, C.page)
            fits &= tl.min((there | ~wanted).to(tl.int32), 0) != 0
    return fits


@triton.jit
def load_new(new, fresh, cache, descales, sequence, head, first, C: tl.constexpr):
    """ROWS of the new keys, turned, and their values, as the cache will hold them."""
    rows = first + tl.arange(0, ROWS)
    positions, inside = first_position(new.rotary, sequence) + rows, rows < fresh.count
    k = load_turned(new.k, sequence.index, head, fresh.start + rows, inside, new.rotary, positions, C.block_d)
    v = _load(new.v, sequence.index, head, fresh.start + rows, inside, C.block_dv)
    k = fp8.stored(k, new.k, cache, descales.k, sequence, head)
    return k, fp8.stored(v, new.v, cache, descales.v, sequence, head)


@triton.jit
def store_new(cache, block, count, pages, sequence, head, first, allowed, GRAIN: tl.constexpr, C: tl.constexpr):
    rows = first + tl.arange(0, ROWS)
    outer, slots = sequence.outer_k, sequence.leftpad_k + sequence.len_k + rows
    inside = (rows < count) & allowed
    if pages.table_ptr is not None:
        outer, inside = page_of(pages, sequence, slots, inside, C.page)
        slots %= C.page
    pointers, channels = blocks.cells(cache, outer, head, slots, block.shape[1], GRAIN)
    tl.store(pointers, block, inside[:, None] & channels)


@triton.jit
def portable_append(k_cache, v_cache, new, batch, descales, key_heads, ends_ptr, C: tl.constexpr):
    """Also writes each sequence's new end."""
    head, tile = tl.program_id(0) % key_heads, tl.program_id(0) // key_heads
    index, first = locate(tile, new.cu_seqlens, batch.size, tl.maximum(new.rows, 1), ROWS)
    if (index >= 0) & (index < batch.size):
        sequence, fresh = sequence_at(batch, index), new_rows(new, batch, index)
        fits = has_room(fresh.count, batch.pages, sequence, C)
        k, v = load_new(new, fresh, k_cache, descales, sequence, head, first, C)
        store_new(k_cache, k, fresh.count, batch.pages, sequence, head, first, fits, 1, C)
        store_new(v_cache, v, fresh.count, batch.pages, sequence, head, first, fits, 1, C)
        end = sequence.leftpad_k + sequence.len_k + tl.where(fits, fresh.count, 0)
        tl.store(ends_ptr + index, end, (head == 0) & (first == 0))
