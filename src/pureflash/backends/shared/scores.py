"""What comes between q·k and the softmax: the scale, the softcap, ALiBi and an explicit mask."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...problem import Problem, varies
from .dropout import Dropout, dropout_of
from .launch import Wide
from .operands import VECTOR, aligned
from .softmax import LOG2_E

ALIGNED = tl.constexpr(VECTOR)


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
    slopes: Scores
    mask: Scores
    dropout: Dropout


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
        x = x.as_strided([size if own else 1 for size, own in zip(x.shape, varies(x), strict=True)], x.stride())
        mask = broadcast(aligned(x), True) if _in_vectors(problem, x) else broadcast(x)
    return Alterations(problem.scale, problem.softcap or None, slopes, mask, dropout_of(problem))


def signature(problem: Problem) -> tuple[object, ...]:
    """Tells apart the calls whose `alterations` differ in type, or in which fields are absent."""
    mask = problem.mask
    of_mask = () if mask is None else (mask.dtype, *varies(mask)[1:3], _in_vectors(problem, mask))
    return problem.softcap > 0, problem.rng_state is None, problem.alibi_slopes is None, *of_mask


def _in_vectors(problem: Problem, mask: Tensor) -> bool:
    """Read one by one, a mask takes several times as long as the rest. That is worth a copy, except in decoding."""
    return varies(mask)[3] and not problem.is_decoding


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
def _tanh(x):
    """To float32's precision, on any GPU. Near 0, where the quotient cancels, it is the Taylor series."""
    square, root = x * x, tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1)
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return tl.where(square < 0.09, tl.fma(series * square, x, x), tl.fma(root * root, -2.0, 1.0))


@triton.jit
def capped(products, how, PTX: tl.constexpr):
    """The scores over the softcap."""
    x = products * (how.scale / how.softcap)
    if PTX:  # as in FlashAttention. Its error is at most an eighth of a rounding to bfloat16
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        tanh = _tanh(x)
    return tanh


@triton.jit
def altered(products, how, sequence, head, rows, keys, PTX: tl.constexpr = False):
    """(the scores, the softcap's derivative). `rows` and `keys` count within the sequence and broadcast."""
    if how.softcap is None:
        scores, derivative = products * how.scale, 1.0
    else:
        tanh = capped(products, how, PTX)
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
