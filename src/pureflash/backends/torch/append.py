"""Stores new keys and values in a KV cache."""

import torch

from ...problem import FP8, Problem
from ...rotary import turned
from ..rotation import turned_cache_queries
from .extents import extents, spans
from .fp8 import indexable, quantised


def appended(problem: Problem) -> Problem:
    """The call that remains once its new keys are in the cache. If any has no place, none is stored."""
    cache, ends, table = problem.cache, problem.seqused_k, problem.block_table
    if cache is None or cache.new_k is None or cache.new_v is None or ends is None:
        return problem
    starts, counts = spans("cu_seqlens_k_new", cache.cu_seqlens_new, "k", cache.new_k)
    rooms = extents(problem, counts).room_k
    stored = ends.new_tensor([count if room else 0 for count, room in zip(counts, rooms, strict=True)])
    # One entry for each token that is stored.
    sequences = torch.repeat_interleave(stored.long())
    steps = torch.arange(len(sequences), device=ends.device) - (stored.cumsum(0) - stored)[sequences]
    rows, slots = ends.new_tensor(starts)[sequences] + steps, ends[sequences] + steps
    k, v = ((x.half() if x.dtype == FP8 else x).flatten(0, -3)[rows] for x in (cache.new_k, cache.new_v))
    if cache.rotary_cos is not None and cache.rotary_sin is not None:
        positions = slots if cache.rotary_seqlens is None else cache.rotary_seqlens[sequences] + steps
        k = turned(k, cache.rotary_cos, cache.rotary_sin, positions, cache.rotary_interleaved)
    if problem.k.dtype == FP8:
        descales = (None, None) if cache.new_k.dtype == FP8 else (problem.k_descale, problem.v_descale)
        k_descale, v_descale = (None if x is None else x[sequences, :, None] for x in descales)
        k, v = quantised(k, k_descale), quantised(v, v_descale)
    if table is not None:
        places = table[sequences, slots // problem.k.shape[1]], slots % problem.k.shape[1]
    else:
        places = sequences if cache.cache_batch_idx is None else cache.cache_batch_idx[sequences], slots
    indexable(problem.k)[places], indexable(problem.v)[places] = indexable(k), indexable(v)
    return problem.after_append(turned_cache_queries(problem), ends + stored)
