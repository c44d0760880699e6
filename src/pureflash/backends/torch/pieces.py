"""Cuts a call into dense rectangles of queries and keys."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from .runs import Run, runs

ROWS = 128  # the least height that a strip is cut to
SEQUENCES = 65535  # in one piece: the most that a grid of the fused GPU kernels holds
THREAD_NUMBERS, MOST_NUMBERS = 2**21, 2**26  # in a part's temporaries; on a CPU they should stay in the caches


class Piece(NamedTuple):
    """Some rows and keys of some of a run's sequences and key heads."""

    problem: Problem
    run: Run
    members: range  # numbered within the run
    key_heads: range
    rows: range
    keys: range

    @property
    def sequences(self) -> range | Tensor:
        """Numbered within the call."""
        return self.run.sequences[as_slice(self.members)]

    @property
    def group(self) -> int:
        """The query heads of a key head."""
        return self.problem.q.shape[-2] // self.problem.k.shape[-2]

    @property
    def heads(self) -> range:
        group = self.group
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

    def indices(self, part: range | Tensor) -> Tensor:
        if isinstance(part, Tensor):
            return part
        return torch.arange(part.start, part.stop, part.step, device=self.problem.q.device)

    def stacked(self, x: Tensor) -> Tensor:
        """(sequences, heads, rows, n) with the query heads of each key head stacked as rows."""
        return x.reshape(x.shape[0], -1, self.group * len(self.rows), x.shape[-1])

    def unstacked(self, x: Tensor) -> Tensor:
        return x.reshape(len(self.members), -1, len(self.rows), x.shape[-1])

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

    def strips(self, scores: int) -> list["Piece"]:
        """Cut by rows, to about so many scores for a head, and so that few of them lie outside the window."""
        low, high = self.band
        seen = min(len(self.keys), high - low + 1)
        height = scores // seen if self.is_full else min(scores // seen, seen // 4)
        count = len(self.rows) // max(height, ROWS)
        return [self._replace(rows=rows).trimmed() for rows in _split(self.rows, count)] if count > 1 else [self]

    def parts(self, numbers: Callable[["Piece"], int]) -> Iterator["Piece"]:
        """Halved by sequences or key heads, while the `numbers` that a part holds are too many and that saves some."""
        held = numbers(self)
        if held > MOST_NUMBERS or (self.problem.q.is_cpu and held > THREAD_NUMBERS * torch.get_num_threads()):
            by_members = [self._replace(members=half) for half in _split(self.members, 2) if half]
            by_key_heads = [self._replace(key_heads=half) for half in _split(self.key_heads, 2) if half]
            for halves in (by_members, by_key_heads):
                if numbers(halves[0]) <= 0.75 * held:
                    for half in halves:
                        yield from half.parts(numbers)
                    return
        yield self


def pieces(problem: Problem) -> Iterator[Piece]:
    """All that there is to compute."""
    q, k = problem.q, problem.k
    nothing = q.numel() == 0 or k.numel() == 0
    if nothing and not q.is_cpu:  # the GPU backends send these here, and promise not to wait for the device
        return
    found = runs(problem)
    for run in () if nothing else found:
        size = len(run.sequences)
        for members in _split(range(size), -(-size // SEQUENCES)):
            whole = Piece(problem, run, members, range(k.shape[-2]), range(run.len_q), range(run.len_k))
            for piece in map(Piece.trimmed, whole.chunks() if problem.chunk else [whole]):
                if piece.rows and piece.keys:
                    yield piece


def as_slice(part: range, shift: int = 0) -> slice:
    return slice(part.start + shift, part.stop + shift)


def _split(whole: range, count: int) -> list[range]:
    cuts = (len(whole) * i // count for i in range(count + 1))
    return [whole[start:stop] for start, stop in itertools.pairwise(cuts)]
