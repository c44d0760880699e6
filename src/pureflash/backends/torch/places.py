"""Where a piece lies in the call's tensors. What is read and written there is (sequences, heads, rows, n)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import varies
from .fp8 import indexable
from .pieces import Piece, as_slice


class Viewed(NamedTuple):
    starts: range  # in the tensor's first axis
    rows: slice
    heads: slice

    def read(self, x: Tensor) -> Tensor:
        first, count, step = self.starts.start, len(self.starts), self.starts.step
        if x.dim() == 4:
            return x[first : first + count, self.rows, self.heads].transpose(1, 2)
        return (
            x.narrow(0, first, count * step).view(count, step, *x.shape[1:])[:, self.rows, self.heads].transpose(1, 2)
        )

    def write(self, x: Tensor, values: Tensor) -> None:
        self.read(x).copy_(values)

    def add(self, x: Tensor, values: Tensor) -> None:
        self.read(x).add_(values)


class Gathered(NamedTuple):
    starts: Tensor  # in the tensor's first axis; with `rows` it broadcasts to (sequences, rows)
    rows: Tensor
    heads: slice

    def read(self, x: Tensor, allocate: Callable[..., Tensor] = Tensor.new_empty) -> Tensor:
        rows, index = self._flat(indexable(x))
        copy = torch.index_select(rows, 0, index, out=allocate(rows, (len(index), *rows.shape[1:])))
        return copy.view(x.dtype).view(len(self.starts), -1, *rows.shape[1:]).transpose(1, 2)

    def write(self, x: Tensor, values: Tensor) -> None:
        index = (self.starts + self.rows,) if x.dim() == 3 else (self.starts, self.rows)
        x[..., self.heads, :].index_put_(index, values.transpose(1, 2).to(x.dtype))

    def add(self, x: Tensor, values: Tensor) -> None:
        self.write(x, self.read(x).add_(values))

    def _flat(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A view with one axis for all rows, whatever the strides, and ours among them. One index is far faster."""
        x = x[..., self.heads, :]
        if x.dim() == 3:
            return x, (self.starts + self.rows).flatten()
        unit = math.gcd(*x.stride()[:2]) or 1
        outer, inner = x.stride(0) // unit, x.stride(1) // unit
        count = (x.shape[0] - 1) * outer + (x.shape[1] - 1) * inner + 1
        rows = x.as_strided((count, *x.shape[2:]), (unit, *x.stride()[2:]))
        return rows, torch.add(self.starts * outer, self.rows, alpha=inner).flatten()


Place = Viewed | Gathered


def of_queries(piece: Piece) -> Place:
    starts, heads = piece.run.start_q[as_slice(piece.members)], as_slice(piece.heads)
    if isinstance(starts, range):
        return Viewed(starts, as_slice(piece.rows), heads)
    return Gathered(starts[:, None], piece.indices(piece.rows), heads)


def of_keys(piece: Piece) -> Place:
    run, table, members, heads = (
        piece.run,
        piece.problem.block_table,
        as_slice(piece.members),
        as_slice(piece.key_heads),
    )
    starts, leftpad = run.start_k[members], run.leftpad_k
    if isinstance(starts, range) and isinstance(leftpad, int) and table is None:
        return Viewed(starts, as_slice(piece.keys, leftpad), heads)
    first, slots = piece.indices(starts)[:, None], piece.indices(piece.keys)
    if run.filler is not None:  # it repeats the sequence's first key, since other slots may hold NaN
        slots = (slots - run.filler[members, None]).clamp_min_(0)
    slots = slots + (leftpad if isinstance(leftpad, int) else leftpad[members, None])
    if table is None:
        return Gathered(first, slots, heads)
    size = piece.problem.k.shape[1]
    return Gathered(table[first, slots // size].long(), slots % size, heads)


def of_scores(piece: Piece, x: Tensor) -> tuple[slice | Tensor, ...]:
    """The index into a tensor that broadcasts to (B, H, Sq, Sk). Along an axis that repeats, it takes one entry."""
    axes = zip(varies(x), (piece.sequences, piece.heads, piece.rows, piece.keys), strict=False)
    return tuple(as_index(part) if varying else slice(1) for varying, part in axes)


def as_index(part: range | Tensor) -> slice | Tensor:
    return as_slice(part) if isinstance(part, range) else part
