"""Attention on one piece by plain matrix products, in float32 (or float64). It takes every option."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import operands, scores
from .pieces import Piece

STRIP_SCORES = 2**18


def parts(piece: Piece) -> Iterator[Piece]:
    for strip in piece.strips(STRIP_SCORES):
        yield from strip.parts(_numbers)


def forward(piece: Piece) -> tuple[Tensor, Tensor]:
    q, k, v = _operands(piece)
    weights, _ = _scores(piece, q, k)
    top = _finite(weights.amax(-1, keepdim=True))
    total = _exp_(weights.sub_(top)).sum(-1, keepdim=True)
    if piece.problem.dropout_p:
        weights *= _dropout_factors(piece)
    out = piece.unstacked(_matrices(piece, weights) @ v)
    return out.div_(total.masked_fill(total == 0, 1)), top + total.log()


def backward(piece: Piece, lse: Tensor, dout: Tensor, delta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(dq, dk, dv, the gradient of the final scores). `lse` is +inf for a row with no key."""
    q, k, v = _operands(piece)
    dout = _matrices(piece, dout.to(q.dtype))
    weights, tanh = _scores(piece, q, k)
    used = _exp_(weights.sub_(lse).clamp_max_(0))
    dscores = piece.unstacked(dout @ v.mT)
    if piece.problem.dropout_p:
        factors = _dropout_factors(piece)
        dscores *= factors
        used = factors.mul_(weights)
    dv = _matrices(piece, used).mT @ dout
    dscores.sub_(delta).mul_(weights)
    dproducts = _matrices(piece, dscores if tanh is None else tanh.square_().neg_().add_(1).mul_(dscores))
    dq, dk = (dproducts @ k).mul_(piece.problem.scale), (dproducts.mT @ q).mul_(piece.problem.scale)
    by_key_head = len(piece.members), len(piece.key_heads)
    return piece.unstacked(dq), dk.unflatten(0, by_key_head), dv.unflatten(0, by_key_head), dscores


def signed_weights(piece: Piece, block: int) -> Tensor:
    """exp(score - the row's maximum over that block of keys and all later ones), negated where dropped."""
    q, k, _ = _operands(piece)
    before, after = piece.keys.start % block, -piece.keys.stop % block
    padded = torch.nn.functional.pad(_scores(piece, q, k)[0], (before, after), value=-math.inf)
    blocks = padded.unflatten(3, (-1, block))
    top = _finite(blocks.amax(4, keepdim=True).flip(3).cummax(3).values.flip(3))
    weights = _exp_(blocks - top).flatten(3).narrow(3, before, len(piece.keys))
    return torch.where(scores.kept(piece).bool(), weights, -weights)


def _numbers(piece: Piece) -> int:
    """The scores and the operands."""
    return len(piece.members) * len(piece.heads) * len(piece.rows) * len(piece.keys) + operands.size(piece)


def _matrices(piece: Piece, x: Tensor) -> Tensor:
    """One for each sequence and key head."""
    return piece.stacked(x).flatten(0, 1)


def _operands(piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = operands.read(piece, piece.problem.lse_dtype())
    return _matrices(piece, q), k.flatten(0, 1), v.flatten(0, 1)


def _scores(piece: Piece, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scores, and with a softcap the tanh that made them."""
    problem, tanh = piece.problem, None
    result = piece.unstacked(q @ k.mT).mul_(problem.scale)
    if problem.softcap > 0:
        tanh = result.div_(problem.softcap).tanh_()
        result = tanh * problem.softcap
    if (term := scores.added(piece)) is not None:
        result += term
    if (visible := scores.shown(piece)) is not None:
        result.masked_fill_(~visible, -math.inf)
    return scores.apply_window(piece, result), tanh


def _dropout_factors(piece: Piece) -> Tensor:
    return scores.kept(piece).to(piece.problem.lse_dtype()).mul_(1 / (1 - piece.problem.dropout_p))


def _exp_(x: Tensor) -> Tensor:
    """On a CPU `exp` can take several times as long as `exp2`, most of all at -inf."""
    return x.mul_(math.log2(math.e)).exp2_()


def _finite(top: Tensor) -> Tensor:
    return top.masked_fill(top == -math.inf, 0)
