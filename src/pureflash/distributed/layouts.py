"""Which rows each rank holds. A sequence is cut into equal chunks, and a shard is one or two of them."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InputError
from .ranks import ranks_of

Layout = Literal["contiguous", "zigzag"]


def shard(x: Tensor, *, layout: Layout, dim: int = 1, group: dist.ProcessGroup | None = None) -> Tensor:
    """This rank's rows of a whole sequence, such as its tokens or its positions. Differentiable.

    Of N ranks, rank r has chunk r of N with "contiguous", and chunks r and 2N - 1 - r of 2N with "zigzag".
    """
    ranks = ranks_of(group)
    check_rows("x", x, dim, layout, ranks.size)
    return torch.cat(chunks_by_rank(x, dim, layout, ranks.size)[ranks.mine], dim)


def chunks_by_rank(x: Tensor, dim: int, layout: Layout, size: int) -> list[list[Tensor]]:
    """Views of a whole sequence."""
    held = _held(layout, size)
    chunks = _cut(x, dim, size * len(held[0]))
    return [[chunks[number] for number in numbers] for numbers in held]


def joined(shards: Sequence[Tensor], dim: int, layout: Layout) -> Tensor:
    """The whole sequence, from each rank's shard."""
    chunks: dict[int, Tensor] = {}
    for numbers, x in zip(_held(layout, len(shards)), shards, strict=True):
        chunks.update(zip(numbers, _cut(x, dim, len(numbers)), strict=True))
    return torch.cat([chunks[number] for number in sorted(chunks)], dim)


def check_rows(name: str, x: Any, dim: int, layout: Layout, shards: int = 1) -> None:
    """That `x` can be so many shards."""
    if layout not in get_args(Layout):
        raise InputError(f'layout is {layout!r}; it must be "contiguous" or "zigzag", as the sequence is sharded')
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    if not -x.dim() <= dim < x.dim():
        raise InputError(f"{name} has shape {tuple(x.shape)}, with no axis {dim}; pass the sequence's axis as dim")
    if x.shape[dim] % (chunks := shards * len(_held(layout, 1)[0])):
        raise InputError(f"{name} has {x.shape[dim]} rows; the {layout} layout needs a multiple of {chunks}")


def _held(layout: Layout, size: int) -> list[tuple[int, ...]]:
    return [(rank, 2 * size - 1 - rank) if layout == "zigzag" else (rank,) for rank in range(size)]


def _cut(x: Tensor, dim: int, parts: int) -> tuple[Tensor, ...]:
    dim %= x.dim()
    return x.unflatten(dim, (parts, x.shape[dim] // parts)).unbind(dim)
