"""Turns the queries of a call on a KV cache, where no kernel does so on its way."""

import torch
from torch import Tensor

from ..problem import Problem
from ..rotary import turned_queries


def turned_cache_queries(problem: Problem) -> Tensor:
    """FP8 queries that turn come back in bfloat16, still without their descale."""
    cache, q, cu_q = problem.cache, problem.q, problem.cu_seqlens_q
    if cache is None or cache.rotary_cos is None or problem.seqused_k is None or q.numel() == 0:
        return q
    q = q.to(problem.out_dtype())
    first = problem.seqused_k if cache.rotary_seqlens is None else cache.rotary_seqlens
    if cu_q is None:
        return turned_queries(problem._replace(q=q, seqused_k=first))
    # Each packed row turns as a sequence of one query.
    rows = torch.arange(q.shape[0], device=q.device)
    sequences = torch.searchsorted(cu_q[1:-1], rows, right=True)
    positions = first[sequences] + cache.rotary_step * (rows - cu_q[sequences])
    return turned_queries(problem._replace(q=q[:, None], seqused_k=positions))[:, 0]
