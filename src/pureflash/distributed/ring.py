"""Queries stay on their rank, while keys and values go round the ring. Each hop runs beside a block's attention."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ops
from ..errors import InputError
from ..merge import merge_into
from ..problem import Problem, Upstream, replaced
from .calls import describe
from .layouts import Layout
from .ranks import Ranks, agreeing, ranks_of

_KEYS, _GRADIENTS = 0, 2  # the first tags of the two pairs of tensors that may be under way at once


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    layout: Layout | None = None,
    group: dist.ProcessGroup | None = None,
    check: bool = True,
) -> Any:
    """This rank's rows of `flash_attn_func` over the whole sequence, from its shards of q, k and v (B, S / N, ...).

    With `causal`, name the shards' `layout`: "zigzag" gives every rank the same work. `check` first compares the
    ranks' calls, so that a mismatch raises on all of them.
    """
    ranks = ranks_of(group)
    with agreeing(ranks, q, check) as call:
        call["function"] = "ring_attention"
        problem, layout = describe(call, q, k, v, (softmax_scale, causal, (-1, -1), softcap, deterministic), layout)
        if causal and q.shape[1] != k.shape[1]:
            raise InputError(f"q has {q.shape[1]} rows and k has {k.shape[1]}; a causal ring needs as many of each")
    out, lse = _Ring.apply(problem.q, problem.k, problem.v, problem, ranks, layout)
    return (out, lse) if return_lse else out


class _Block(NamedTuple):
    """What a rank's queries see of one rank's keys."""

    problem: Problem
    rows: slice
    keys: slice


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, problem: Problem, ranks: Ranks, layout: Layout) -> Any:
        blocks = _blocks(problem, ranks, layout)
        next(blocks)
        out, lse = ops.forward(problem)
        for block in filter(None, blocks):
            out = out.to(lse.dtype)
            merge_into(out[:, block.rows], lse[..., block.rows], *ops.forward(block.problem))
        out = out.to(q.dtype)
        ctx.save_for_backward(out, lse, q, k, v)
        ctx.settings, ctx.ranks, ctx.layout = problem[3:], ranks, layout
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        """The sums for a shard's dk and dv follow it one hop behind, and their last hop takes them home."""
        out, lse, *operands = ctx.saved_tensors
        problem = Problem(*operands, *ctx.settings)
        whole = Upstream(out, lse, torch.zeros_like(out) if dout is None else dout, dlse, False, False)
        blocks = _blocks(problem, ctx.ranks, ctx.layout)
        next(blocks)
        dq, dk, dv = ops.backward(problem, whole)[:3]
        arrival = None
        for block in blocks:
            parts = block and ops.backward(block.problem, _of_rows(whole, block.rows))
            sums = arrival() if arrival else [x.new_zeros(x.shape, dtype=lse.dtype) for x in (dk, dv)]
            if block and parts:
                dq = dq.to(lse.dtype)
                dq[:, block.rows].add_(parts.dq)
                sums[0][:, block.keys].add_(parts.dk)
                sums[1][:, block.keys].add_(parts.dv)
            arrival = _pass_on(sums, ctx.ranks, _GRADIENTS)
        if arrival:
            dk, dv = (others.add_(own) for others, own in zip(arrival(), (dk, dv), strict=True))
        return dq.to(out.dtype), dk.to(out.dtype), dv.to(out.dtype), None, None, None


def _blocks(problem: Problem, ranks: Ranks, layout: Layout) -> Iterator[_Block | None]:
    """A block for each rank's keys, our own first, or None if none are visible. The next are under way meanwhile."""
    k, v = problem.k, problem.v
    for step in range(ranks.size):
        arrival = _pass_on((k, v), ranks, _KEYS) if step + 1 < ranks.size else None
        yield _visible(replaced(problem, k=k, v=v), (ranks.mine - step) % ranks.size, ranks.mine, layout)
        if arrival:
            k, v = arrival()


def _visible(problem: Problem, source: int, mine: int, layout: Layout) -> _Block | None:
    rows = keys = slice(None)
    if problem.window_right < 0 or source == mine:  # a shard's own rows are in order in either layout
        return _Block(problem, rows, keys)
    half = problem.q.shape[1] // 2
    if layout == "zigzag":  # the lower rank's two chunks lie on either side of the higher rank's two
        rows, keys = (rows, slice(half)) if source < mine else (slice(half, None), keys)
    elif source > mine:
        return None
    views = {"q": problem.q[:, rows], "k": problem.k[:, keys], "v": problem.v[:, keys]}
    return _Block(replaced(problem, window_right=-1, **views), rows, keys)


def _of_rows(whole: Upstream, rows: slice) -> Upstream:
    lse, dlse = whole.lse[..., rows].contiguous(), None if whole.dlse is None else whole.dlse[..., rows].contiguous()
    return whole._replace(out=whole.out[:, rows], lse=lse, dout=whole.dout[:, rows], dlse=dlse)


def _pass_on(tensors: Sequence[Tensor], ranks: Ranks, first_tag: int) -> Callable[[], list[Tensor]]:
    """Starts sending to the next rank. The result waits for the previous rank's tensors, and returns them."""
    transfers = [
        dist.P2POp(operation, buffer, group=ranks.group, tag=tag, group_peer=(ranks.mine + side) % ranks.size)
        for tag, x in enumerate(tensors, first_tag)
        for operation, buffer, side in ((dist.isend, x.contiguous(), 1), (dist.irecv, x.new_empty(x.shape), -1))
    ]
    pending = dist.batch_isend_irecv(transfers)

    def arrival() -> list[Tensor]:
        for work in pending:
            work.wait()
        return [transfer.tensor for transfer in transfers[1::2]]

    return arrival
