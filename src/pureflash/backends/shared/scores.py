"""What comes between q·k and the softmax: the scale, the softcap, ALiBi and an explicit mask."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...problem import Problem
from .launch import Wide


class Scores(NamedTuple):
    """A tensor that broadcasts to (B, H, rows, keys); an axis of size 1 has stride 0."""

    ptr: Tensor | None
    batch: Wide
    head: Wide
    row: Wide
    key: Wide
    rows: int
    keys: int


class Alterations(NamedTuple):
    scale: float
    softcap: float | None
    slopes: Scores
    mask: Scores


_ABSENT = Scores(None, Wide(0), Wide(0), Wide(0), Wide(0), 0, 0)


def broadcast(x: Tensor | None) -> Scores:
    if x is None:
        return _ABSENT
    batch, head, row, key = (Wide(0 if size == 1 else stride) for size, stride in zip(x.shape, x.stride(), strict=True))
    rows, keys = (2**30 if size == 1 else size for size in x.shape[2:])
    return Scores(x, batch, head, row, key, rows, keys)


def alterations(problem: Problem) -> Alterations:
    slopes = _ABSENT if problem.alibi_slopes is None else broadcast(problem.alibi_slopes[..., None, None])
    return Alterations(problem.scale, problem.softcap or None, slopes, broadcast(problem.mask))


@triton.jit
def cells(x, sequence, head, rows, keys):
    """(pointers, whether each lies in both the sequence and the tensor)."""
    inside = (rows < tl.minimum(sequence.len_q, x.rows)) & (keys >= 0) & (keys < tl.minimum(sequence.len_k, x.keys))
    return x.ptr + sequence.index * x.batch + head * x.head + rows * x.row + keys * x.key, inside


@triton.jit
def _tanh(x):
    """To float32's precision, on any GPU. Near 0, where the quotient cancels, it is the Taylor series."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return tl.where(square < 0.09, tl.fma(series * square, x, x), 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def altered(products, how, sequence, head, rows, keys):
    """(the scores, the softcap's derivative). `rows` and `keys` count within the sequence and broadcast."""
    scores = products * how.scale
    derivative = 1.0
    if how.softcap is not None:
        tanh = _tanh(scores * (1 / how.softcap))
        scores, derivative = tanh * how.softcap, 1 - tanh * tanh
    if how.slopes.ptr is not None:
        slope = tl.load(how.slopes.ptr + sequence.index * how.slopes.batch + head * how.slopes.head)
        scores = tl.fma(tl.abs(rows + (sequence.len_k - sequence.len_q) - keys).to(tl.float32), -slope, scores)
    if how.mask.ptr is not None:
        pointers, inside = cells(how.mask, sequence, head, rows, keys)
        mask = tl.load(pointers, inside, 0)
        if how.mask.ptr.dtype.element_ty.is_floating():
            scores += mask.to(tl.float32)
        else:
            scores = tl.where(mask != 0, scores, -float("inf"))
    return scores, derivative
