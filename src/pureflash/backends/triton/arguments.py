"""The records that the portable kernels are given, and how they follow from a problem."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import FP8, Problem
from ..shared.launch import Aligned, Wide
from ..shared.operands import VECTOR, aligned, block_dim, is_aligned
from ..shared.scores import Alterations, alterations, signature
from ..shared.sequences import Batch, batch_of
from .tiles import Tile, precision


class Strided(NamedTuple):
    """Rows of heads. `outer` steps through a dense batch or through pages, and is 0 for packed rows."""

    ptr: Aligned | None
    outer: Wide
    row: Wide
    head: Wide
    dim: int


class Loose(NamedTuple):
    """As `Strided`, at any address and with any strides."""

    ptr: Tensor
    outer: Wide
    row: Wide
    head: Wide
    dim: int


class Descale(NamedTuple):
    ptr: Tensor
    sequence: Wide
    head: Wide


class Descales(NamedTuple):
    q: Descale | None
    k: Descale | None
    v: Descale | None


class Call(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    batch: Batch
    how: Alterations
    heads: int
    key_heads: int
    window_left: int
    window_right: int
    chunk: int | None
    descales: Descales


class Rotary(NamedTuple):
    cos_ptr: Tensor | None  # contiguous
    sin_ptr: Tensor | None
    seqlens_ptr: Tensor | None
    positions: int
    pairs: int
    interleaved: int
    step: int


class New(NamedTuple):
    """Keys and values to append to a cache."""

    k: Strided
    v: Strided
    rows: int  # of each sequence, or of all when packed
    cu_seqlens: Tensor | None
    rotary: Rotary


class Teams(NamedTuple):
    """How the decode kernel's programs share the work: each team of workers has some consecutive sequences."""

    sequences: int
    workers: int
    row_tiles: int
    rows: int  # of a key head of a sequence, in all those tiles


class Heads(NamedTuple):
    """The part of a `Call` that the merge needs."""

    batch: Batch
    heads: int
    key_heads: int


class Workspace(NamedTuple):
    ptr: Aligned
    rows: int  # of a record


class Prefix(NamedTuple):
    """The result of all sequences' rows over a shared prefix, as one sequence with Hk heads."""

    out: Strided
    lse_ptr: Tensor


class Results(NamedTuple):
    """Where the decode kernel's results go, and what joins them at the end."""

    out: Strided
    lse_ptr: Tensor
    sinks_ptr: Tensor | None
    prefix: Prefix | None


@dataclasses.dataclass(frozen=True)
class Variant:
    block_m: int  # query rows of a tile
    block_n: int  # keys
    warps: int
    stages: int
    block_d: int
    block_dv: int
    whole: bool  # the head sizes are the blocks' sizes
    page: int  # 0 if the keys are not paged
    block_in_page: bool  # no block of keys crosses a page's end
    precision: str
    scale_first: bool  # scores are scaled and altered before the softmax, which otherwise folds the scale in
    fusion: bool
    early_start: bool  # the kernel may be set up while the one before it ends (NVIDIA, from Hopper on)
    team: int  # the most sequences in a team of the decode kernel; up to 32 need no exchange between warps
    signature: tuple[Any, ...] = dataclasses.field(repr=False)  # of the arguments that may vary

    def options(self) -> dict[str, Any]:
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": self.fusion}
        return options | {"launch_pdl": True} if self.early_start else options

    def boxes(self) -> tuple[tuple[int, ...], ...]:
        return ()


def strided(x: Tensor) -> Strided:
    *outer, row, head, _ = x.stride()
    return Strided(Aligned(x), Wide(outer[0] if outer else 0), Wide(row), Wide(head), x.shape[-1])


def is_readable(x: Tensor) -> bool:
    """Sixteen bytes of FP8 are two vectors."""
    return is_aligned(x) and (x.dtype != FP8 or not any(stride % (2 * VECTOR) for stride in x.stride()[:-1]))


def readable(x: Tensor) -> Strided:
    if x.dtype != FP8:
        return strided(aligned(x))
    return strided(x if is_readable(x) else x.clone(memory_format=torch.contiguous_format))


def descales_of(problem: Problem) -> Descales:
    given = problem.q_descale, problem.k_descale, problem.v_descale
    return Descales(*(None if x is None else Descale(x, *map(Wide, x.stride())) for x in given))


def call_of(problem: Problem) -> Call:
    return Call(
        readable(problem.q),
        readable(problem.k),
        readable(problem.v),
        batch_of(problem),
        alterations(problem),
        problem.q.shape[-2],
        problem.k.shape[-2],
        problem.window_left,
        problem.window_right,
        problem.chunk or None,
        descales_of(problem),
    )


def variant_of(
    problem: Problem,
    tile: Tile,
    *optional: Tensor | None,
    extra: tuple[bool, ...] = (),
    fusion: bool = True,
    early_start: bool = False,
    team: int = 0,
) -> Variant:
    """`optional` is the kernel's tensors beside the call's that may be absent or have another type."""
    dims = problem.q.shape[-1], problem.v.shape[-1]
    # ptxas can miscompile shared memory that holds a tile of 32 channels and then a wider one.
    block_d, block_dv = (block_dim(dim, 32 if max(dims) <= 32 else 64) for dim in dims)
    page = 0 if problem.block_table is None else problem.k.shape[1]
    indices = None if problem.cache is None else problem.cache.cache_batch_idx
    tensors: tuple[Any, ...] = (
        problem.q,
        problem.k,
        *problem[problem._fields.index("mask") : problem._fields.index("scale")],
        indices,
        *optional,
    )
    return Variant(
        *tile,
        block_d,
        block_dv,
        whole=(block_d, block_dv) == dims,
        page=page,
        block_in_page=page % tile.block_n == 0 and problem.leftpad_k is None,
        precision=precision(problem),
        scale_first=problem.alters_scores or problem.scale <= 0,
        fusion=fusion,
        early_start=early_start,
        team=team,
        signature=(*signature(problem), extra, problem.chunk > 0, *(x if x is None else x.dtype for x in tensors)),
    )
