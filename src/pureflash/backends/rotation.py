"""Turns the queries of a call on a KV cache, where no kernel does so on its way."""

import torch
from torch import Tensor

from ..problem import Problem
from ..rotary import turned


def turned_cache_queries(problem: Problem) -> Tensor:
    """FP8 queries that turn come back in bfloat16, still without their descale."""
    cache, q, cu_q = problem.cache, problem.q, problem.cu_seqlens_q
    if cache is None or cache.rotary_cos is None or cache.rotary_sin is None:
        return q
    if problem.seqused_k is None or q.numel() == 0:
        return q
    first = problem.seqused_k if cache.rotary_seqlens is None else cache.rotary_seqlens
    rows = torch.arange(q.shape[-3], device=q.device)
    if cu_q is None:
        positions = first[:, None] + cache.rotary_step * rows
    else:
        sequences = torch.searchsorted(cu_q[1:-1], rows, right=True)
        positions = first[sequences] + cache.rotary_step * (rows - cu_q[sequences])
    return turned(q.to(problem.out_dtype()), cache.rotary_cos, cache.rotary_sin, positions, cache.rotary_interleaved)
