"""A piece's q, k and v as PyTorch's operators take them, and the memory that this costs."""

import math
import threading

import torch
from torch import Tensor

from ...problem import FP8
from . import fp8, places
from .pieces import Piece, as_slice

MOST_KEPT_BYTES = 2**26


class _Room(threading.local):
    """CPU memory that a thread keeps for gathered keys. New memory can take longer to fault in than the attention."""

    def __init__(self) -> None:
        self.memory = torch.UntypedStorage(0, device="cpu")

    def __call__(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        needed = math.prod(shape) * like.itemsize
        if needed > MOST_KEPT_BYTES:
            return like.new_empty(shape)
        if needed > self.memory.nbytes():
            self.memory = torch.UntypedStorage(max(1 << (needed - 1).bit_length(), 8), device="cpu")
        return like.new_empty(0).set_(self.memory)[: math.prod(shape)].view(shape)


_KEYS, _VALUES = _Room(), _Room()


def read(piece: Piece, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """(q, k, v) in `dtype`. For FP8 that is at least float32, and the output must then be `descaled`.

    k and v hold only until this thread's next read.
    """
    problem, keys = piece.problem, places.of_keys(piece)
    q = places.of_queries(piece).read(problem.q).to(dtype)
    if isinstance(keys, places.Gathered) and q.is_cpu:
        k, v = keys.read(problem.k, _KEYS), keys.read(problem.v, _VALUES)
    else:
        k, v = keys.read(problem.k), keys.read(problem.v)
    if k.dtype != FP8:
        return q, k.to(dtype), v.to(dtype)
    # The queries and the output take the descales, as they are usually far smaller than the keys and values.
    q = _times(piece, q, problem.q_descale, problem.k_descale)
    return q, fp8.widened(k, dtype), fp8.widened(v, dtype)


def descaled(piece: Piece, out: Tensor) -> Tensor:
    return _times(piece, out, piece.problem.v_descale) if piece.problem.v.dtype == FP8 else out


def are_views(piece: Piece, dtype: torch.dtype) -> bool:
    problem = piece.problem
    return isinstance(piece.run.sequences, range) and problem.block_table is None and problem.k.dtype == dtype


def size(piece: Piece) -> int:
    """How many numbers they and the output have."""
    rows = piece.group * len(piece.rows) + len(piece.keys)
    return len(piece.members) * len(piece.key_heads) * rows * (piece.problem.k.shape[-1] + piece.problem.v.shape[-1])


def _times(piece: Piece, x: Tensor, *descales: Tensor | None) -> Tensor:
    x = x.unflatten(1, (-1, piece.group)) * fp8.unit(x.device)
    for descale in descales:
        if descale is not None:
            x *= descale[places.as_index(piece.sequences), as_slice(piece.key_heads), None, None, None]
    return x.flatten(1, 2)
