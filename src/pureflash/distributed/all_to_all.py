"""The ranks trade rows for heads, so that each attends over the whole sequence with a share of the heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ops
from ..errors import InputError
from ..fa2 import Window
from ..problem import replaced
from .calls import describe
from .layouts import Layout, check_rows, chunks_by_rank, joined
from .ranks import Ranks, agreeing, ranks_of


@torch.compiler.disable
def all_to_all_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    layout: Layout | None = None,
    group: dist.ProcessGroup | None = None,
    check: bool = True,
) -> Tensor:
    """As `ring_attention`, also with a window. Of the heads, the ranks must divide only those of q."""
    ranks = ranks_of(group)
    with agreeing(ranks, q, check) as call:
        call["function"] = "all_to_all_attention"
        problem, layout = describe(call, q, k, v, (softmax_scale, causal, window_size, softcap, deterministic), layout)
        if q.shape[2] % ranks.size:
            raise InputError(f"q has {q.shape[2]} heads, which {ranks.size} ranks cannot share; use ring_attention")
    q, k, v = (_rows_for_heads(x, ranks, layout) for x in (problem.q, problem.k, problem.v))
    out = ops.attend(replaced(problem, q=q, k=k, v=v))[0]
    shards = torch.stack([torch.cat(chunks, 1) for chunks in chunks_by_rank(out, 1, layout, ranks.size)])
    return _AllToAll.apply(shards, ranks).movedim(0, 2).flatten(2, 3)


@torch.compiler.disable
def gather(
    x: Tensor, *, layout: Layout, dim: int = 1, group: dist.ProcessGroup | None = None, check: bool = True
) -> Tensor:
    """Undoes `shard`: every rank gets the whole sequence. A shard's gradient is the sum of all the ranks'."""
    ranks = ranks_of(group)
    with agreeing(ranks, x, check) as call:
        check_rows("x", x, dim, layout)
        call.update(function="gather", x=x, dim=dim % x.dim(), layout=layout)
    return joined(_AllToAll.apply(x.expand(ranks.size, *x.shape), ranks).unbind(), dim, layout)


def _rows_for_heads(x: Tensor, ranks: Ranks, layout: Layout) -> Tensor:
    """From (B, S / N, heads, D) to (B, S, this rank's heads, D). A key head goes to each rank that has its queries."""
    if (copies := ranks.size // math.gcd(x.shape[2], ranks.size)) > 1:
        x = x.repeat_interleave(copies, 2)
    by_rank = x.unflatten(2, (ranks.size, x.shape[2] // ranks.size)).movedim(2, 0)
    return joined(_AllToAll.apply(by_rank, ranks).unbind(), 1, layout)


class _AllToAll(torch.autograd.Function):
    """Entry i of the first axis goes to rank i, and comes from it. That is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks, received = ranks, x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=ranks.group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _AllToAll.apply(gradients[0], ctx.ranks), None
