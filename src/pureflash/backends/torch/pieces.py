"""Cuts a call into dense rectangles of queries and keys."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import FP8, Problem
from .runs import Run, runs

ROWS = 128
SEQUENCES = 65535  # in one piece: the most that a grid of the fused GPU kernels holds
CPU_SCORES, GPU_SCORES = 2**22, 2**26  # in one part, unless ROWS rows of one key head already have more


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
        else:
            x = x.narrow(0, run.first, run.size)
        return x[_slice(self.sequences, -run.first), _slice(self.rows), _slice(self.heads)].transpose(1, 2)

    def of_keys(self, x: Tensor) -> Tensor:
        """A view, but a copy if the keys are paged."""
        run, table, heads = self.run, self.problem.block_table, _slice(self.key_heads)
        keys = _slice(self.keys, run.leftpad_k)
        if table is not None:
            first_page, size = keys.start // x.shape[1], x.shape[1]
            pages = table[_slice(self.sequences), first_page : -(-keys.stop // size)]
            gathered = indexable(x)[:, :, heads][pages].flatten(1, 2).view(x.dtype)
            return gathered.narrow(1, keys.start - first_page * size, len(self.keys)).transpose(1, 2)
        if self.problem.cu_seqlens_k is not None:
            x = x.narrow(0, run.start_k, run.size * run.room_k).unflatten(0, (run.size, run.room_k))
        else:
            x = x.narrow(0, run.start_k, run.size)
        return x[_slice(self.sequences, -run.first), keys, heads].transpose(1, 2)

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """(q, k, v). FP8 keys and values come in the type of q, which is then at least float32."""
        problem = self.problem
        q, k, v = self.of_queries(problem.q), self.of_keys(problem.k), self.of_keys(problem.v)
        if k.dtype != FP8:
            return q, k, v
        q, k, v = q.clone(), k.to(q.dtype), v.to(q.dtype)
        for x, descale in zip((q, k, v), (problem.q_descale, problem.k_descale, problem.v_descale), strict=True):
            if descale is not None:
                factors = descale[_slice(self.sequences), _slice(self.key_heads), None, None, None]
                x.unflatten(1, (len(self.key_heads), -1)).mul_(factors)
        return q, k, v

    def of_scores(self, x: Tensor) -> Tensor:
        """The view of a tensor that broadcasts to (B, H, Sq, Sk)."""
        axes = zip(x.shape, (self.sequences, self.heads, self.rows, self.keys), strict=True)
        return x[tuple(slice(None) if size == 1 else _slice(part) for size, part in axes)]

    def trimmed(self) -> "Piece":
        """Without the rows that see no key, and the keys that no row sees."""
        low, high = self.band
        rows = range(max(self.rows.start, -high), self.rows.stop)
        keys = range(max(rows.start + low, self.keys.start), min(rows.stop + high, self.keys.stop))
        return self._replace(rows=rows, keys=keys)

    def chunks(self) -> Iterator["Piece"]:
        """A whole sequence's piece, cut up by `attention_chunk`."""
        size, shift = self.problem.chunk, self.run.len_k - self.run.len_q
        for start in range(max(shift, 0) // size * size, self.run.len_k, size):
            keys = range(start, min(start + size, self.run.len_k))
            yield self._replace(rows=range(max(start - shift, 0), keys.stop - shift), keys=keys)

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
    """All that there is to compute."""
    q, k = problem.q, problem.k
    nothing = q.numel() == 0 or k.numel() == 0
    if nothing and not q.is_cpu:  # the GPU backends send these here, and promise not to wait for the device
        return
    found = runs(problem)
    for run in () if nothing else found:
        for sequences in _chunks(range(run.first, run.first + run.size), SEQUENCES):
            whole = Piece(problem, run, sequences, range(k.shape[-2]), range(run.len_q), range(run.len_k))
            for piece in map(Piece.trimmed, whole.chunks() if problem.chunk else [whole]):
                if piece.rows and piece.keys:
                    yield piece


def indexable(x: Tensor) -> Tensor:
    """Not every device can index FP8."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def _slice(part: range, shift: int = 0) -> slice:
    return slice(part.start + shift, part.stop + shift)


def _chunks(whole: range, size: int) -> list[range]:
    size = max(size, 1)
    return [whole[start : start + size] for start in range(0, len(whole), size)]
