"""Attention over a KV cache whose sequences share a prefix, which is read once for all of them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...merge import merge_states
from ...problem import Problem

State = tuple[Tensor, Tensor]  # (out, lse)


def attend(problem: Problem, plainly: Callable[[Problem], State]) -> State:
    """For a call whose new keys are stored."""
    length = 0 if problem.cache is None or problem.q.numel() == 0 else problem.cache.shared_prefix
    if not length or (shares := _sharers(problem, length)).sum() < 2:
        return plainly(problem)
    own = plainly(problem._replace(leftpad_k=shares.to(torch.int32) * length))
    # The query heads of a key head become rows too, which makes for larger matrix products.
    grouped = problem.q.unflatten(2, (problem.k.shape[2], -1)).transpose(2, 3)
    out, lse = plainly(problem.over_prefix(grouped.flatten(0, 2)[None]))
    out = out[0].unflatten(0, grouped.shape[:3]).transpose(2, 3).flatten(2, 3)
    lse = lse[0].unflatten(1, grouped.shape[:3]).permute(1, 0, 3, 2).flatten(1, 2)
    states = own, (out, lse.masked_fill(~shares[:, None, None], -math.inf))
    # PyTorch's flash kernel gives a row of NaN the LSE +inf, which the merge would take for a row with no key.
    return merge_states(*((out, lse.nan_to_num(math.nan, math.nan, -math.inf)) for out, lse in states))


def _sharers(problem: Problem, length: int) -> Tensor:
    """Whether each sequence has the first one's keys up to `length`, and each of its queries sees them all."""
    table, (pool, page, *_) = problem.block_table, problem.k.shape
    assert table is not None
    pages = table[:, : length // page]
    found = ((pages == pages[:1]) & (pages >= 0) & (pages < pool)).all(1)
    for descale in (problem.k_descale, problem.v_descale):
        if descale is not None:
            found &= (descale == descale[:1]).all(1)
    ends = table.shape[1] * page if problem.seqused_k is None else problem.seqused_k
    return found & (ends + 1 - problem.q.shape[1] >= length)
