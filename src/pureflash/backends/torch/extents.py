"""Reads a call's lengths and page numbers on the host, and checks them."""

import itertools
import operator
from typing import NamedTuple

from torch import Tensor

from ...errors import InputError
from ...problem import Problem


class Extents(NamedTuple):
    """Each has an entry for each sequence."""

    len_q: list[int]
    len_k: list[int]
    room_k: list[int]  # rows of k that it has, used or not; 0 for a cache's padding
    leftpad_k: list[int]
    start_q: list[int]  # packed rows before it
    start_k: list[int]  # or its index in a dense k or in the block table


def extents(problem: Problem, new_keys: list[int] | None = None) -> Extents:
    """So many `new_keys`, about to be stored in a cache, count as part of each sequence."""
    k, table, cache, batch = problem.k, problem.block_table, problem.cache, problem.batch()
    start_q, len_q = spans("cu_seqlens_q", problem.cu_seqlens_q, "q", problem.q)
    start_k = list(range(batch)) if cache is None or cache.cache_batch_idx is None else cache.cache_batch_idx.tolist()
    rooms = ends = [k.shape[-3] * (1 if table is None else table.shape[1])] * batch
    if problem.cu_seqlens_k is not None and table is None:
        start_k, ends = spans("cu_seqlens_k", problem.cu_seqlens_k, "k", k)
        rooms = ends
    elif problem.cu_seqlens_k is not None:
        ends = _lengths("cu_seqlens_k", problem.cu_seqlens_k.tolist())
    ends = ends if problem.seqused_k is None else problem.seqused_k.tolist()
    pads = [0] * batch if problem.leftpad_k is None else problem.leftpad_k.tolist()
    new_keys = new_keys or [0] * batch
    len_k = [end + new - pad for end, new, pad in zip(ends, new_keys, pads, strict=True)]
    found = Extents(len_q, len_k, list(rooms), pads, start_q, start_k)

    pages = None if table is None else table.cpu()
    if any(x is not None for x in (table, cache, problem.seqused_k, problem.leftpad_k, problem.mask)):
        for b, (end, new) in enumerate(zip(ends, new_keys, strict=True)):
            if fault := _length_fault(problem, found, b, end, new) or _reach_fault(problem, found, b, pages, new):
                if cache is None or not (end == -1 or (pages is not None and max(pages[b].tolist(), default=0) < 0)):
                    raise InputError(fault)
                found.len_k[b] = found.room_k[b] = 0
    return found


def spans(name: str, cu_seqlens: Tensor | None, tensor: str, x: Tensor) -> tuple[list[int], list[int]]:
    """Where each sequence starts among the rows of a dense or packed `x`, and how many it has."""
    if cu_seqlens is None:
        return [b * x.shape[1] for b in range(x.shape[0])], [x.shape[1]] * x.shape[0]
    offsets = cu_seqlens.tolist()
    lengths = _lengths(name, offsets)
    if offsets[-1] > x.shape[0]:
        raise InputError(f"{name} ends at {offsets[-1]}, but {tensor} has only {x.shape[0]} rows")
    return offsets[:-1], lengths


def _lengths(name: str, offsets: list[int]) -> list[int]:
    for b, (before, offset) in enumerate(itertools.pairwise([0, *offsets])):
        if offset < before:
            raise InputError(f"{name}[{b}] is {offset}, below {before}; it must hold running totals of the lengths")
    return list(map(operator.sub, offsets[1:], offsets))


def _length_fault(problem: Problem, found: Extents, b: int, end: int, new: int) -> str | None:
    room, pad = found.room_k[b], found.leftpad_k[b]
    if 0 <= pad <= end <= room - new:
        return None
    end_name, pad_name, holder = "cache_seqlens", "cache_leftpad", "a row of the cache"
    if problem.cu_seqlens_k is not None:
        end_name = "cu_seqlens_k" if problem.seqused_k is None else "seqused_k"
        pad_name, holder = "leftpad_k", "its part of cu_seqlens_k"
    if 0 <= end <= room - new:
        return f"{pad_name}[{b}] is {pad}; it must be 0 to {end}, where its keys end"
    more, holder = (
        f" and {new} new" if new else "",
        holder if problem.block_table is None else "its part of block_table",
    )
    return f"{end_name} gives sequence {b} {end} keys{more}; {holder} holds 0 to {room}"


def _reach_fault(problem: Problem, found: Extents, b: int, table: Tensor | None, new: int) -> str | None:
    """Whether the mask, the cache's rows or the pages fail to cover a sequence."""
    len_q, len_k, pad, shape = found.len_q[b], found.len_k[b], found.leftpad_k[b], problem.k.shape
    count, size = shape[0], shape[1]
    if problem.mask is not None:
        rows, keys = problem.mask.shape[2:]
        if (rows != 1 and rows < len_q) or (keys != 1 and keys < len_k):
            return f"attn_mask covers {rows} by {keys}, but sequence {b} is {len_q} by {len_k}"
    if table is None:
        if problem.cache is not None and not 0 <= found.start_k[b] < count:
            return f"cache_batch_idx[{b}] is {found.start_k[b]}; the cache has rows 0 to {count - 1}"
    elif len_k:
        # Pages that a sliding window or a chunk has left behind may have been freed.
        needed = len_k if problem.window_left < 0 else max(len_q + problem.window_left, new)
        if problem.chunk:
            needed = min(needed, max(len_q + (len_k - len_q) % problem.chunk, new))
        for page in table[b, (pad + max(len_k - needed, 0)) // size : -(-(pad + len_k) // size)].tolist():
            if not 0 <= page < count:
                return f"block_table gives sequence {b} page {page}; k has pages 0 to {count - 1}"
    return None
