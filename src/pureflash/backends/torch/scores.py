"""What a piece's scores get beside q·k: the window, ALiBi, the mask, and dropout."""

import math

import torch
from torch import Tensor

from .pieces import Piece


def _indices(part: range, piece: Piece) -> Tensor:
    return torch.arange(part.start, part.stop, dtype=torch.int32, device=piece.problem.q.device)


def hidden(piece: Piece) -> Tensor | None:
    """True where the window or a boolean mask hides a key."""
    mask, result = piece.problem.mask, None
    if not piece.is_full:
        low, high = piece.band
        offset = _indices(piece.keys, piece) - _indices(piece.rows, piece)[:, None]
        result = (offset < low) | (offset > high)
    if mask is not None and mask.dtype == torch.bool:
        result = ~piece.of_scores(mask) if result is None else result | ~piece.of_scores(mask)
    return result


def added(piece: Piece) -> Tensor | None:
    """ALiBi's term plus an additive mask."""
    problem, result = piece.problem, None
    if problem.alibi_slopes is not None:
        positions = _indices(piece.rows, piece)[:, None] + (piece.run.len_k - piece.run.len_q)
        slopes = piece.of_scores(problem.alibi_slopes[..., None, None]).to(problem.lse_dtype())
        result = -slopes * (positions - _indices(piece.keys, piece)).abs()
    if problem.mask is not None and problem.mask.dtype != torch.bool:
        result = piece.of_scores(problem.mask) if result is None else result + piece.of_scores(problem.mask)
    return result


def bias(piece: Piece, dtype: torch.dtype) -> Tensor:
    """All of the above as one additive mask, with the aligned rows that PyTorch's fused kernels want."""
    unseen, term = hidden(piece), added(piece)
    shape = torch.broadcast_shapes((1, 1, 1, len(piece.keys)), *(x.shape for x in (unseen, term) if x is not None))
    result = piece.problem.q.new_zeros((*shape[:3], -(-shape[3] // 16) * 16), dtype=dtype)[..., : shape[3]]
    if term is not None:
        result.copy_(term)
    return result if unseen is None else result.masked_fill_(unseen, -math.inf)


def dropped(piece: Piece) -> Tensor:
    """Dropout's mask. It is the one that the kernels make (shared/dropout.py), so any backend can replay it."""
    problem = piece.problem
    assert problem.rng_state is not None
    row_seed, key_seed = problem.rng_state.to(torch.int32)
    head = _indices(piece.sequences, piece)[:, None] * problem.q.shape[-2] + _indices(piece.heads, piece)
    rows = _scramble(_scramble(row_seed + head)[..., None] + _indices(piece.rows, piece))
    keys = _scramble(_scramble(key_seed + head)[..., None] + _indices(piece.keys, piece))
    return _scramble(rows[..., None] ^ keys[..., None, :]) < problem.dropout_threshold


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * -0x7A143595
    return (x ^ ((x >> 13) & 0x7FFFF)) * -0x3D4D51CB
