"""Attention on one piece by plain matrix products, in float32 (or float64). It takes every option."""

import math

import torch
from torch import Tensor

from . import scores
from .pieces import Piece


def _grouped(x: Tensor, piece: Piece) -> Tensor:
    """(sequences, heads, rows, n) with the query heads of one key head stacked as rows."""
    return x.to(piece.problem.lse_dtype()).reshape(x.shape[0], len(piece.key_heads), -1, x.shape[-1])


def _ungrouped(x: Tensor, piece: Piece) -> Tensor:
    return x.view(x.shape[0], len(piece.heads), len(piece.rows), -1)


def _operands(piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = piece.operands()
    return _grouped(q, piece), k.to(piece.problem.lse_dtype()), v.to(piece.problem.lse_dtype())


def _scores(piece: Piece, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scores, and with a softcap the tanh that made them."""
    problem, tanh = piece.problem, None
    result = _ungrouped(q @ k.mT, piece).mul_(problem.scale)
    if problem.softcap > 0:
        tanh = result.div_(problem.softcap).tanh_()
        result = tanh * problem.softcap
    if (term := scores.added(piece)) is not None:
        result += term
    if (unseen := scores.hidden(piece)) is not None:
        result.masked_fill_(unseen, -math.inf)
    return result, tanh


def _drop(x: Tensor, dropped: Tensor | None, piece: Piece) -> Tensor:
    return x if dropped is None else x.masked_fill(dropped, 0).div_(1 - piece.problem.dropout_p)


def _finite(top: Tensor) -> Tensor:
    return top.masked_fill(top == -math.inf, 0)


def forward(piece: Piece) -> tuple[Tensor, Tensor]:
    q, k, v = _operands(piece)
    weights, _ = _scores(piece, q, k)
    top = _finite(weights.amax(-1, keepdim=True))
    total = weights.sub_(top).exp_().sum(-1, keepdim=True)
    weights = _drop(weights, scores.dropped(piece) if piece.problem.dropout_p else None, piece)
    out = _ungrouped(_grouped(weights, piece) @ v, piece)
    return out.div_(total.masked_fill(total == 0, 1)), top + total.log()


def backward(piece: Piece, lse: Tensor, dout: Tensor, delta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(dq, dk, dv, the gradient of the final scores). `lse` is +inf for a row with no key."""
    q, k, v = _operands(piece)
    dout = _grouped(dout, piece)
    weights, tanh = _scores(piece, q, k)
    weights.sub_(lse).clamp_max_(0).exp_()
    dropped = scores.dropped(piece) if piece.problem.dropout_p else None
    dv = _grouped(_drop(weights, dropped, piece), piece).mT @ dout
    dscores = _drop(_ungrouped(dout @ v.mT, piece), dropped, piece).sub_(delta).mul_(weights)
    dproducts = _grouped(dscores if tanh is None else dscores * (1 - tanh.square_()), piece)
    dq, dk = _ungrouped(dproducts @ k, piece), dproducts.mT @ q
    return dq.mul_(piece.problem.scale), dk.mul_(piece.problem.scale), dv, dscores


def signed_weights(piece: Piece, block: int) -> Tensor:
    """exp(score - the row's maximum over that block of keys and all later ones), negated where dropped."""
    q, k, _ = _operands(piece)
    before, after = piece.keys.start % block, -piece.keys.stop % block
    blocks = torch.nn.functional.pad(_scores(piece, q, k)[0], (before, after), value=-math.inf).unflatten(
        3, (-1, block)
    )
    top = _finite(blocks.amax(4, keepdim=True).flip(3).cummax(3).values.flip(3))
    weights = (blocks - top).exp().flatten(3).narrow(3, before, len(piece.keys))
    return torch.where(scores.dropped(piece), -weights, weights)
