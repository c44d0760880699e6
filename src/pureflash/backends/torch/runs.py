"""Reads a call's lengths and page numbers on the host, checks them, and groups like sequences."""

import itertools
from typing import NamedTuple

from torch import Tensor

from ...errors import InputError
from ...problem import Problem


class Run(NamedTuple):
    """Consecutive sequences that have the same lengths, and so form a dense batch."""

    first: int
    size: int
    len_q: int
    len_k: int
    start_q: int = 0  # packed rows before the run
    start_k: int = 0  # or its first row in a dense k
    room_k: int = 0  # rows of k that each sequence has, used or not; 0 for a cache's padding
    leftpad_k: int = 0


def runs(problem: Problem, new_keys: list[int] | None = None) -> list[Run]:
    """So many `new_keys`, about to be stored in a cache, count as part of each sequence."""
    q, k, table, batch = problem.q, problem.k, problem.block_table, problem.batch()
    if problem.cu_seqlens_q is None and problem.cache is None:
        return [Run(0, batch, q.shape[1], k.shape[1])]
    room = k.shape[-3] * (1 if table is None else table.shape[1])
    rooms = ends = [room] * batch
    cu_q = row_offsets("cu_seqlens_q", problem.cu_seqlens_q, "q", q)
    if problem.cu_seqlens_k is not None:
        starts = _offsets("cu_seqlens_k", problem.cu_seqlens_k, "k", k.shape[0] if table is None else None)
        ends = [stop - start for start, stop in itertools.pairwise(starts)]
        rooms = ends if table is None else rooms
        names = "cu_seqlens_k" if problem.seqused_k is None else "seqused_k", "leftpad_k", "its part of cu_seqlens_k"
    else:
        indices = None if problem.cache is None else problem.cache.cache_batch_idx
        starts = list(range(batch)) if indices is None else indices.tolist()
        names = "cache_seqlens", "cache_leftpad", "a row of the cache"
    ends = ends if problem.seqused_k is None else problem.seqused_k.tolist()
    pads = [0] * batch if problem.leftpad_k is None else problem.leftpad_k.tolist()
    pages = [None] * batch if table is None else table.tolist()

    found: list[Run] = []
    for b, (room, end, pad, its_pages) in enumerate(zip(rooms, ends, pads, pages, strict=True)):
        appended = 0 if new_keys is None else new_keys[b]
        run = Run(b, 1, cu_q[b + 1] - cu_q[b], end + appended - pad, cu_q[b], starts[b], room, pad)
        if problem.cache is not None and (end == -1 or (its_pages and max(its_pages) < 0)):
            run = run._replace(len_k=0, room_k=0)
        else:
            _check_lengths(run, end, appended, *names[:2], names[2] if table is None else "its part of block_table")
            _check_reach(problem, run, its_pages, appended)
        if found and _continues(problem, found[-1], run):
            found[-1] = found[-1]._replace(size=found[-1].size + 1)
        else:
            found.append(run)
    return found


def row_offsets(name: str, cu_seqlens: Tensor | None, tensor: str, x: Tensor) -> list[int]:
    """Where each sequence starts among the rows of a dense or packed `x`, and where the last ends."""
    if cu_seqlens is None:
        return [b * x.shape[1] for b in range(x.shape[0] + 1)]
    return _offsets(name, cu_seqlens, tensor, x.shape[0])


def _continues(problem: Problem, last: Run, run: Run) -> bool:
    alike = (last.len_q, last.len_k, last.room_k, last.leftpad_k) == (run.len_q, run.len_k, run.room_k, run.leftpad_k)
    return alike and (problem.cache is None or run.start_k == last.start_k + last.size)


def _offsets(name: str, cu_seqlens: Tensor, tensor: str, rows: int | None) -> list[int]:
    offsets = cu_seqlens.tolist()
    for b, (before, offset) in enumerate(itertools.pairwise([0, *offsets])):
        if offset < before:
            raise InputError(f"{name}[{b}] is {offset}, below {before}; it must hold running totals of the lengths")
    if rows is not None and offsets[-1] > rows:
        raise InputError(f"{name} ends at {offsets[-1]}, but {tensor} has only {rows} rows")
    return offsets


def _check_lengths(run: Run, end: int, appended: int, end_name: str, pad_name: str, holder: str) -> None:
    if end < 0 or end + appended > run.room_k:
        more = f" and {appended} new" if appended else ""
        raise InputError(f"{end_name} gives sequence {run.first} {end} keys{more}; {holder} holds 0 to {run.room_k}")
    if not 0 <= run.leftpad_k <= end:
        raise InputError(f"{pad_name}[{run.first}] is {run.leftpad_k}; it must be 0 to {end}, where its keys end")


def _check_reach(problem: Problem, run: Run, pages: list[int] | None, appended: int) -> None:
    """That the mask, the cache's rows and the pages cover a sequence."""
    b, (count, size) = run.first, problem.k.shape[:2]
    if problem.mask is not None:
        rows, keys = problem.mask.shape[2:]
        if (rows != 1 and rows < run.len_q) or (keys != 1 and keys < run.len_k):
            raise InputError(f"attn_mask covers {rows} x {keys}, but sequence {b} is {run.len_q} x {run.len_k}")
    if pages is None:
        if problem.cache is not None and not 0 <= run.start_k < count:
            raise InputError(f"cache_batch_idx[{b}] is {run.start_k}; the cache has rows 0 to {count - 1}")
    elif run.len_k:
        # Pages that a sliding window or a chunk has left behind may have been freed.
        needed = run.len_k if problem.window_left < 0 else max(run.len_q + problem.window_left, appended)
        if problem.chunk:
            needed = min(needed, max(run.len_q + (run.len_k - run.len_q) % problem.chunk, appended))
        end = run.leftpad_k + run.len_k
        for page in pages[max(end - needed, run.leftpad_k) // size : -(-end // size)]:
            if not 0 <= page < count:
                raise InputError(f"block_table gives sequence {b} page {page}; k has pages 0 to {count - 1}")
