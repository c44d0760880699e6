"""Cuts a call into dense rectangles of queries and keys. Packed lengths are read on the host, and checked here."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ...errors import InputError
from ...problem import Problem

ROWS = 128
CPU_SCORES, GPU_SCORES = 2**22, 2**26  # in one part, unless ROWS rows of one key head already have more


class Run(NamedTuple):
    """Consecutive sequences that have the same lengths, and so form a dense batch."""

    first: int
    size: int
    len_q: int
    len_k: int
    start_q: int = 0  # packed rows before the run
    start_k: int = 0
    room_k: int = 0  # packed rows from one sequence's keys to the next one's
    leftpad_k: int = 0


class Piece(NamedTuple):
    """Some rows and keys of some of a run's sequences and key heads. Its views are (sequences, heads, rows, ...)."""

    problem: Problem
    run: Run
    sequences: range  # numbered within the call
    key_heads: range
    rows: range
    keys: range

    @property
    def heads(self) -> range:
        group = self.problem.q.shape[-2] // self.problem.k.shape[-2]
        return range(self.key_heads.start * group, self.key_heads.stop * group)

    @property
    def band(self) -> tuple[int, int]:
        """Row i of a sequence sees the keys from i + low to i + high."""
        len_q, len_k = self.run.len_q, self.run.len_k
        left, right = self.problem.window_left, self.problem.window_right
        return (-len_q if left < 0 else len_k - len_q - left), (len_k if right < 0 else len_k - len_q + right)

    @property
    def is_full(self) -> bool:
        """Whether the window shows every key to every row."""
        low, high = self.band
        return self.rows[-1] + low <= self.keys[0] and self.rows[0] + high >= self.keys[-1]

    @property
    def is_triangle(self) -> bool:
        """Whether the piece is square and causal."""
        low, high = self.band
        square = len(self.rows) == len(self.keys)
        return square and self.rows[-1] + low <= self.keys[0] and self.rows[0] + high == self.keys[0]

    def of_queries(self, x: Tensor) -> Tensor:
        run = self.run
        if self.problem.cu_seqlens_q is not None:
            x = x.narrow(0, run.start_q, run.size * run.len_q).unflatten(0, (run.size, run.len_q))
        return x[_slice(self.sequences, -run.first), _slice(self.rows), _slice(self.heads)].transpose(1, 2)

    def of_keys(self, x: Tensor) -> Tensor:
        """A view, but a copy if the keys are paged."""
        run, table, heads = self.run, self.problem.block_table, _slice(self.key_heads)
        keys = _slice(self.keys, run.leftpad_k)
        if table is not None:
            first_page, size = keys.start // x.shape[1], x.shape[1]
            pages = table[_slice(self.sequences), first_page : -(-keys.stop // size)]
            gathered = x[:, :, heads][pages].flatten(1, 2)
            return gathered.narrow(1, keys.start - first_page * size, len(self.keys)).transpose(1, 2)
        if self.problem.cu_seqlens_q is not None:
            x = x.narrow(0, run.start_k, run.size * run.room_k).unflatten(0, (run.size, run.room_k))
        return x[_slice(self.sequences, -run.first), keys, heads].transpose(1, 2)

    def of_scores(self, x: Tensor) -> Tensor:
        """The view of a tensor that broadcasts to (B, H, Sq, Sk)."""
        axes = zip(x.shape, (self.sequences, self.heads, self.rows, self.keys), strict=True)
        return x[tuple(slice(None) if size == 1 else _slice(part) for size, part in axes)]

    def trimmed(self) -> "Piece":
        """Without the rows that see no key, and the keys that no row sees."""
        low, high = self.band
        rows = range(max(self.rows.start, -high), self.rows.stop)
        keys = range(max(rows.start + low, 0), min(rows.stop + high, self.run.len_k))
        return self._replace(rows=rows, keys=keys)

    def parts(self) -> Iterator["Piece"]:
        """Smaller pieces, whose scores fit in a bounded buffer."""
        budget = CPU_SCORES if self.problem.q.is_cpu else GPU_SCORES
        for rows in _chunks(self.rows, ROWS):
            strip = self._replace(rows=rows).trimmed()
            scores = len(rows) * len(strip.keys) * len(self.heads) // len(self.key_heads)
            sequences = _chunks(self.sequences, budget // (scores * len(self.key_heads)))
            for some, key_heads in itertools.product(sequences, _chunks(self.key_heads, budget // scores)):
                yield strip._replace(sequences=some, key_heads=key_heads)


def pieces(problem: Problem) -> Iterator[Piece]:
    """One piece for each run that has anything to compute."""
    q, k = problem.q, problem.k
    nothing = q.numel() == 0 or k.numel() == 0
    if nothing and not q.is_cpu:  # the GPU backends send these here, and promise not to wait for the device
        return
    runs = [Run(0, q.shape[0], q.shape[1], k.shape[1])] if problem.cu_seqlens_q is None else _packed_runs(problem)
    for run in () if nothing else runs:
        sequences = range(run.first, run.first + run.size)
        piece = Piece(problem, run, sequences, range(k.shape[-2]), range(run.len_q), range(run.len_k)).trimmed()
        if piece.rows and piece.keys:
            yield piece


def _packed_runs(problem: Problem) -> list[Run]:
    assert problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None
    table = problem.block_table
    cu_q = _offsets("cu_seqlens_q", problem.cu_seqlens_q, "q", problem.q.shape[0])
    cu_k = _offsets("cu_seqlens_k", problem.cu_seqlens_k, "k", problem.k.shape[0] if table is None else None)
    lengths = [stop - start for start, stop in itertools.pairwise(cu_k)]
    rooms = lengths if table is None else [table.shape[1] * problem.k.shape[1]] * len(lengths)
    ends = lengths if problem.seqused_k is None else problem.seqused_k.tolist()
    pads = [0] * len(lengths) if problem.leftpad_k is None else problem.leftpad_k.tolist()
    pages = None if table is None else table.tolist()

    runs: list[Run] = []
    for b, (room, end, pad) in enumerate(zip(rooms, ends, pads, strict=True)):
        if not 0 <= end <= room:
            name = "cu_seqlens_k" if problem.seqused_k is None else "seqused_k"
            holder = "cu_seqlens_k" if table is None else "block_table"
            raise InputError(f"{name} gives sequence {b} {end} keys; its part of {holder} holds 0 to {room}")
        if not 0 <= pad <= end:
            raise InputError(f"leftpad_k[{b}] is {pad}; it must be 0 to {end}, the end of that sequence's keys")
        run = Run(b, 1, cu_q[b + 1] - cu_q[b], end - pad, cu_q[b], cu_k[b], room, pad)
        _check_extent(problem, run, None if pages is None else pages[b])
        last = runs[-1] if runs else None
        if last and (last.len_q, last.len_k, last.room_k, last.leftpad_k) == (run.len_q, run.len_k, room, pad):
            runs[-1] = last._replace(size=last.size + 1)
        else:
            runs.append(run)
    return runs


def _offsets(name: str, cu_seqlens: Tensor, tensor: str, rows: int | None) -> list[int]:
    offsets = cu_seqlens.tolist()
    for b, (before, offset) in enumerate(itertools.pairwise([0, *offsets])):
        if offset < before:
            raise InputError(f"{name}[{b}] is {offset}, below {before}; it must hold running totals of the lengths")
    if rows is not None and offsets[-1] > rows:
        raise InputError(f"{name} ends at {offsets[-1]}, but {tensor} has only {rows} rows")
    return offsets


def _check_extent(problem: Problem, run: Run, pages: list[int] | None) -> None:
    """That the mask and the pages cover a sequence."""
    if problem.mask is not None:
        rows, keys = problem.mask.shape[2:]
        if (rows != 1 and rows < run.len_q) or (keys != 1 and keys < run.len_k):
            raise InputError(f"attn_mask covers {rows} x {keys}, but sequence {run.first} is {run.len_q} x {run.len_k}")
    if pages is not None and run.len_k:
        count, size = problem.k.shape[:2]
        for page in pages[run.leftpad_k // size : -(-(run.leftpad_k + run.len_k) // size)]:
            if not 0 <= page < count:
                raise InputError(f"block_table gives sequence {run.first} page {page}; k has pages 0 to {count - 1}")


def _slice(part: range, shift: int = 0) -> slice:
    return slice(part.start + shift, part.stop + shift)


def _chunks(whole: range, size: int) -> list[range]:
    size = max(size, 1)
    return [whole[start : start + size] for start in range(0, len(whole), size)]
