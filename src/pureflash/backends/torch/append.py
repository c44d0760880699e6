"""Stores new keys and values in a KV cache."""

import torch

from ...problem import Problem
from ...rotary import turned, turned_queries
from .runs import runs


def appended(problem: Problem) -> Problem:
    """The call that remains once its new keys are in the cache. If any has no place, none is stored."""
    cache, ends, table = problem.cache, problem.seqused_k, problem.block_table
    if cache is None or cache.new_k is None or cache.new_v is None or ends is None:
        return problem
    count, device = cache.new_k.shape[1], problem.q.device
    real = [b for run in runs(problem, count) if run.room_k for b in range(run.first, run.first + run.size)]
    sequences = torch.tensor(real, dtype=torch.int64, device=device)
    slots = ends[sequences, None] + torch.arange(count, device=device)
    new_k = cache.new_k[sequences]
    if cache.rotary_cos is not None and cache.rotary_sin is not None:
        new_k = turned(new_k, cache.rotary_cos, cache.rotary_sin, slots, cache.rotary_interleaved)
    if table is not None:
        places = table[sequences[:, None], slots // problem.k.shape[1]], slots % problem.k.shape[1]
    else:
        places = (sequences if cache.cache_batch_idx is None else cache.cache_batch_idx[sequences])[:, None], slots
    problem.k[places], problem.v[places] = new_k, cache.new_v[sequences]
    return problem.after_append(turned_queries(problem), torch.where(ends < 0, ends, ends + count))
