"""Which calls the portable kernels take, and how they are launched."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import FP8, Gradients, Problem, Upstream, varies
from ..devices import gpu, has_fp8, interpreting
from ..shared.launch import Kernel
from ..shared.operands import aligned, trimmed
from ..shared.scores import ABSENT, broadcast
from ..shared.sequences import count_tiles
from . import cache, tiles
from .arguments import Strided, call_of, strided, variant_of
from .backward_kernels import portable_dkdv, portable_dq
from .forward_kernel import portable_forward

FORWARD, DQ, DKDV = Kernel(portable_forward), Kernel(portable_dq), Kernel(portable_dkdv)


def refusal(problem: Problem, upstream: Upstream | None) -> str | None:
    if problem.q.dtype == torch.float64:
        return "it takes float16, bfloat16 and float32, not float64"
    if problem.k.dtype == torch.bfloat16 and interpreting():
        return "Triton's interpreter multiplies bfloat16 wrongly"
    if problem.k.dtype == FP8 and not (has_fp8(problem.q.device) or interpreting()):
        return "it takes FP8 only on NVIDIA GPUs of compute capability 8.9 or later"
    if upstream is not None and problem.chunk:
        return "its backward pass takes no attention_chunk"
    if (
        upstream is not None
        and problem.q.dtype == torch.float32
        and max(problem.q.shape[-1], problem.v.shape[-1]) > 256
    ):
        facts = gpu(problem.q.device)
        if facts is not None and facts.shared_memory < 128 * 1024:  # 16 rows each of q, k, v and dout
            return "its float32 backward pass needs 128 KB of shared memory for head sizes above 256"
    return None


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    if problem.is_decoding:
        return cache.decode(problem)
    problem = cache.appended(problem)
    call = call_of(problem)
    out = problem.q.new_empty((*problem.q.shape[:-1], call.v.dim), dtype=problem.out_dtype())
    lse = problem.q.new_empty(problem.lse_shape(), dtype=torch.float32)
    variant = variant_of(problem, tiles.choose(problem).forward, problem.sinks)
    programs = call.heads * count_tiles(call.batch, call.batch.rows_q, variant.block_m)
    FORWARD.launch(out.device, programs, (call, strided(out), lse, problem.sinks), variant)
    return trimmed(out, problem.v.shape[-1]), lse


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    call, sizes = call_of(problem), tiles.choose(problem)
    rows = row_arguments(upstream)
    dmask = _mask_gradient(problem) if upstream.wants_dmask else None
    operands = zip(problem[:3], call[:3], strict=True)
    dq, dk, dv = (x.new_empty((*x.shape[:-1], read.dim)) for x, read in operands)

    at_once = problem.has_few_queries  # they are bound by memory, so one kernel does all and reads the keys once
    extra = at_once, *(() if dmask is None else varies(dmask)[1:3])
    variant = variant_of(problem, sizes.dq, rows.dlse, dmask, extra=extra, fusion=False)
    programs = call.heads * count_tiles(call.batch, call.batch.rows_q, variant.block_m)
    results = _strided(dq, dk, dv) if at_once else _strided(dq, None, None)
    DQ.launch(dq.device, programs, (call, *rows, *results, ABSENT if dmask is None else broadcast(dmask)), variant)

    for parts in () if at_once else ((dk, None), (None, dv)) if sizes.apart else ((dk, dv),):
        variant = variant_of(problem, sizes.dkdv, *parts, fusion=False)
        programs = call.key_heads * count_tiles(call.batch, call.batch.rows_k, variant.block_n)
        DKDV.launch(dq.device, programs, (call, rows.dout, *_strided(*parts), rows.lse, rows.delta), variant)

    if dmask is not None and problem.mask is not None:
        dmask = dmask.sum_to_size(problem.mask.shape).to(problem.mask.dtype)
    return gradients(problem, upstream, (dq, dk, dv), dmask, rows)


class RowArguments(NamedTuple):
    out: Strided
    dout: Strided
    lse: Tensor
    dlse: Tensor | None
    delta: Tensor  # to be written


def row_arguments(upstream: Upstream) -> RowArguments:
    lse, dlse = upstream.lse.contiguous(), None if upstream.dlse is None else upstream.dlse.contiguous()
    return RowArguments(
        strided(aligned(upstream.out)), strided(aligned(upstream.dout)), lse, dlse, lse.new_empty(lse.shape)
    )


def gradients(
    problem: Problem, upstream: Upstream, padded: tuple[Tensor, ...], dmask: Tensor | None, rows: RowArguments
) -> Gradients:
    dq, dk, dv = (trimmed(x, like.shape[-1]) for x, like in zip(padded, problem[:3], strict=True))
    return Gradients(dq, dk, dv, dmask, rows.delta if upstream.wants_delta else None)


def _strided(*results: Tensor | None) -> list[Strided | None]:
    return [None if x is None else strided(x) for x in results]


def _mask_gradient(problem: Problem) -> Tensor:
    """Zeros to add into. Along a broadcast axis the order of the additions varies, so `deterministic` has none."""
    assert problem.mask is not None
    shape = problem.mask.shape
    if problem.deterministic:
        longest = problem.q.shape[-3], problem.k.shape[-3]
        lengths = (most if size == 1 else size for size, most in zip(shape[2:], longest, strict=True))
        shape = torch.Size((problem.batch(), problem.q.shape[-2], *lengths))
    return problem.mask.new_zeros(shape, dtype=torch.float32)
