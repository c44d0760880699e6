"""What a piece's scores get beside q·k: the window, ALiBi, the mask, and dropout."""

import math

import torch
from torch import Tensor

from ...problem import DROPOUT_BITS, varies
from . import places
from .pieces import Piece, as_slice


def shown(piece: Piece) -> Tensor | None:
    """False where a boolean mask hides a key, or the key is filler."""
    mask, filler = piece.problem.mask, piece.run.filler
    if filler is not None:
        return piece.indices(piece.keys) >= filler[as_slice(piece.members), None, None, None]
    return mask[places.of_scores(piece, mask)] if mask is not None and mask.dtype == torch.bool else None


def added(piece: Piece) -> Tensor | None:
    """ALiBi's term plus an additive mask."""
    problem, result = piece.problem, None
    mask, slopes, dtype = problem.mask, problem.alibi_slopes, problem.lse_dtype()
    if slopes is not None:
        positions = _int32(piece, piece.rows)[:, None] + (piece.run.len_k - piece.run.len_q)
        distances = (positions - _int32(piece, piece.keys)).abs_().to(dtype)
        result = -slopes[places.of_scores(piece, slopes)][..., None, None].to(dtype) * distances
    if mask is not None and mask.dtype != torch.bool:
        term = mask[places.of_scores(piece, mask)]
        result = term if result is None else result + term
    return result


def apply_window(piece: Piece, x: Tensor) -> Tensor:
    """Puts -inf outside the window, in place. It touches only the keys that some row does not see."""
    (low, high), rows, keys = piece.band, piece.rows, piece.keys
    if early := range(keys.start, min(rows[-1] + low, keys.stop)):
        unseen = piece.indices(early) < piece.indices(rows)[:, None] + low
        x[..., : len(early)].masked_fill_(unseen, -math.inf)
    if late := range(max(rows[0] + high + 1, keys.start), keys.stop):
        unseen = piece.indices(late) > piece.indices(rows)[:, None] + high
        x[..., -len(late) :].masked_fill_(unseen, -math.inf)
    return x


def bias(piece: Piece, dtype: torch.dtype) -> Tensor:
    """All of the above as one additive mask of `bias_shape`. It may be a view of the caller's."""
    result, visible = added(piece), shown(piece)
    if visible is not None:
        # 1 - 1 / x is 0 or -inf, and on a CPU several times as fast as `where`.
        term = visible.view(torch.uint8).to(dtype).reciprocal_().neg_().add_(1)
        result = term if result is None else result + term
    if result is None:
        result = piece.problem.q.new_zeros((), dtype=dtype)
    result = result.expand(bias_shape(piece))
    if piece.is_full:
        return result.to(dtype)
    return apply_window(piece, result.to(dtype, copy=True, memory_format=torch.contiguous_format))


def bias_shape(piece: Piece) -> tuple[int, int, int, int]:
    """(sequences, heads, rows, keys), with 1 for each of the first three along which nothing changes."""
    mask, slopes = piece.problem.mask, piece.problem.alibi_slopes
    by_mask = (False,) * 3 if mask is None else varies(mask)
    by_slopes = (False,) * 2 if slopes is None else varies(slopes)
    return (
        len(piece.members) if by_mask[0] or by_slopes[0] or piece.run.filler is not None else 1,
        len(piece.heads) if by_mask[1] or by_slopes[1] else 1,
        len(piece.rows) if by_mask[2] or slopes is not None or not piece.is_full else 1,
        len(piece.keys),
    )


def kept(piece: Piece) -> Tensor:
    """Dropout's mask, as 0 or 1. It is the one that the kernels make (shared/dropout.py), so any backend replays it."""
    problem = piece.problem
    assert problem.rng_state is not None
    row_seed, key_seed = problem.rng_state.to(torch.int32)
    head = _int32(piece, piece.sequences)[:, None] * problem.q.shape[-2] + _int32(piece, piece.heads)
    rows = _numbers(row_seed + head, _int32(piece, piece.rows), 0)
    keys = _numbers(key_seed + head, _int32(piece, piece.keys), 1)
    return (rows[..., None] * keys[..., None, :]).ge_(problem.dropout_threshold)


def _numbers(seeds: Tensor, positions: Tensor, side: int) -> Tensor:
    within = positions & DROPOUT_BITS
    return (_scramble(_scramble(seeds)[..., None] + (positions & ~DROPOUT_BITS)) | 1) * (
        _scramble(within + 64 * side + 64) | 1
    )


def _scramble(x: Tensor) -> Tensor:
    """In place."""
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(-0x7A143595)
    return x.bitwise_xor_((x >> 13).bitwise_and_(0x7FFFF)).mul_(-0x3D4D51CB)


def _int32(piece: Piece, part: range | Tensor) -> Tensor:
    return piece.indices(part).to(torch.int32)
