"""Stores new keys and values in a KV cache."""

import itertools

import torch
from torch import Tensor

from ...problem import FP8, FP8_MAX, Problem
from ...rotary import turned
from ..rotation import turned_cache_queries
from .pieces import indexable
from .runs import row_offsets, runs


def appended(problem: Problem) -> Problem:
    """The call that remains once its new keys are in the cache. If any has no place, none is stored."""
    cache, ends, table = problem.cache, problem.seqused_k, problem.block_table
    if cache is None or cache.new_k is None or cache.new_v is None or ends is None:
        return problem
    starts = row_offsets("cu_seqlens_k_new", cache.cu_seqlens_new, "k", cache.new_k)
    counts = [stop - start for start, stop in itertools.pairwise(starts)]
    has_room = [run.room_k > 0 for run in runs(problem, counts) for _ in range(run.size)]
    stored = ends.new_tensor([count * room for count, room in zip(counts, has_room, strict=True)])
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
        k, v = _quantised(k, descales[0], sequences), _quantised(v, descales[1], sequences)
    if table is not None:
        places = table[sequences, slots // problem.k.shape[1]], slots % problem.k.shape[1]
    else:
        places = sequences if cache.cache_batch_idx is None else cache.cache_batch_idx[sequences], slots
    indexable(problem.k)[places], indexable(problem.v)[places] = indexable(k), indexable(v)
    return problem.after_append(turned_cache_queries(problem), ends + stored)


def _quantised(x: Tensor, descale: Tensor | None, sequences: Tensor) -> Tensor:
    x = x.float() if descale is None else (x.float() / descale[sequences, :, None]).masked_fill(x == 0, 0)
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)
