"""What comes between q·k and the softmax: the scale, the softcap, ALiBi and an explicit mask."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...problem import Problem
from .launch import Wide
from .operands import VECTOR, aligned
from .softmax import LOG2_E

ALIGNED = tl.constexpr(VECTOR)
# tanh as a quotient is off by up to 4e-7, and a score by the cap times that. 16-bit types can bear it up to this cap.
QUOTIENT_CAP = 64


class Scores(NamedTuple):
    """A tensor that broadcasts to (B, H, rows, keys). An axis of size 1 has stride 0, or for heads and rows None."""

    ptr: Tensor | None
    batch: Wide
    head: Wide | None
    row: Wide | None
    key: Wide | None  # None if the rows are aligned vectors of adjacent keys
    rows: int
    keys: int


class Alterations(NamedTuple):
    scale: float
    softcap: float | None
    series_below: float | None  # the square of an argument for which tanh must be taken as a series
    slopes: Scores
    mask: Scores


ABSENT = Scores(None, Wide(0), None, None, None, 0, 0)


def broadcast(x: Tensor, in_vectors: bool = False) -> Scores:
    batch, head, row, key = (Wide(0 if size == 1 else stride) for size, stride in zip(x.shape, x.stride(), strict=True))
    rows, keys = (2**30 if size == 1 else size for size in x.shape[2:])
    return Scores(x, batch, head or None, row or None, None if in_vectors else key, rows, keys)


def alterations(problem: Problem) -> Alterations:
    slopes = mask = ABSENT
    if (x := problem.alibi_slopes) is not None:
        slopes = Scores(x, Wide(x.stride(0)), Wide(x.stride(1)), None, None, 0, 0)
    if (x := problem.mask) is not None:
        x = x.as_strided([size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)], x.stride())
        mask = broadcast(aligned(x), True) if _in_vectors(problem, x) else broadcast(x)
    return Alterations(problem.scale, problem.softcap or None, 0.09 if _needs_series(problem) else None, slopes, mask)


def signature(problem: Problem) -> tuple[bool, ...]:
    """Which fields of its `alterations` are absent."""
    mask = problem.mask
    of_mask = () if mask is None else (*extents(mask), _in_vectors(problem, mask))
    return problem.softcap > 0, _needs_series(problem), problem.alibi_slopes is None, *of_mask


def extents(x: Tensor) -> tuple[bool, ...]:
    """Whether it has its own elements along the heads, the rows and the keys."""
    return tuple(size > 1 and stride != 0 for size, stride in zip(x.shape[1:], x.stride()[1:], strict=True))


def _in_vectors(problem: Problem, mask: Tensor) -> bool:
    """Read one by one, a mask takes several times as long as the rest. That is worth a copy, except in decoding."""
    return extents(mask)[2] and not problem.is_decoding


def _needs_series(problem: Problem) -> bool:
    return problem.softcap > (0 if problem.q.element_size() > 2 else QUOTIENT_CAP)


@triton.jit
def cells(x, sequence, head, rows, keys):
    """(pointers, whether each lies in both the sequence and the tensor). Vectors of keys count as a whole."""
    start, stop = x.ptr + sequence.index * x.batch, tl.minimum(sequence.len_k, x.keys)
    if x.head is not None:
        start += head * x.head
    if x.key is None:
        pointers = tl.multiple_of(start, ALIGNED if x.ptr.dtype.element_ty.primitive_bitwidth < 16 else 16) + keys
        stop = tl.cdiv(stop, ALIGNED) * ALIGNED
    else:
        pointers = start + keys * x.key
    inside = (keys >= 0) & (keys < stop)
    if x.row is not None:
        pointers += rows * (x.row // ALIGNED * ALIGNED if x.key is None else x.row)
        inside &= rows < tl.minimum(sequence.len_q, x.rows)
    return pointers, inside


@triton.jit
def _tanh(products, how):
    """Of the scores over the cap. Of the ways to an inverse, only a squared root is short on every GPU."""
    factor = how.scale / how.softcap
    root = tl.rsqrt(tl.exp2(products * (2 * LOG2_E * factor)) + 1)
    tanh = tl.fma(root * root, -2.0, 1.0)
    if how.series_below is not None:  # near 0 the quotient cancels
        x = products * factor
        square = x * x
        series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
        tanh = tl.where(square < how.series_below, tl.fma(series * square, x, x), tanh)
    return tanh


@triton.jit
def altered(products, how, sequence, head, rows, keys):
    """(the scores, the softcap's derivative). `rows` and `keys` count within the sequence and broadcast."""
    if how.softcap is None:
        scores, derivative = products * how.scale, 1.0
    else:
        tanh = _tanh(products, how)
        scores, derivative = tanh * how.softcap, tl.fma(tanh, -tanh, 1.0)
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
