"""FlashAttention-2's conventions for what a call returns beside its output."""

import functools
import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import checks, ops
from .problem import Problem, replaced

PADDING = 128  # FlashAttention-2 rounds lengths up to this in S_dmask and softmax_d


def seeded(problem: Problem, generator: torch.Generator | None = None) -> Problem:
    """With the seeds of its dropout mask, drawn on the device so that each replay of a CUDA graph draws new ones."""
    if problem.dropout_p == 0:
        return problem
    blank = problem.q.new_empty(2, dtype=torch.int64)
    if generator is not None or ops.is_eager(problem.q):
        return problem._replace(rng_state=blank.random_(ops.SEEDS, generator=generator))
    if not torch.compiler.is_dynamo_compiling():
        if torch._C._are_functorch_transforms_active():  # `vmap` has no `randomness` for a custom op
            return problem._replace(rng_state=torch.randint(ops.SEEDS, (2,), device=blank.device))
    elif torch.is_grad_enabled():
        # With no memory budget, torch.compile runs even random ops again in the backward pass. Only for checkpointed
        # ones does it restore the generator first.
        return replaced(problem, rng_state=checkpoint(ops.seeds_op, blank, use_reentrant=False))
    return replaced(problem, rng_state=ops.seeds_op(blank))


def shown_lse(problem: Problem, lse: Tensor) -> Tensor:
    """The LSE with +inf for rows that have no key."""
    if problem.cu_seqlens_q is None and problem.mask is None:
        return dense_lse(lse, problem.q.shape[1], problem.k.shape[1], problem.window_right >= 0)
    return marked(lse)


def dense_lse(lse: Tensor, len_q: int, len_k: int, bounded_right: bool) -> Tensor:
    """`shown_lse` where the lengths tell whether any row has no key."""
    return marked(lse) if len_k == 0 or (bounded_right and len_q > len_k) else lse


def marked(lse: Tensor) -> Tensor:
    """With +inf for either infinity."""
    return lse.nan_to_num(math.nan, math.inf, math.inf)


def s_dmask(problem: Problem, max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor) -> Tensor:
    if problem.dropout_p == 0:
        return placeholders(problem.q)[0]
    rows, keys = checks.length("max_seqlen_q", max_seqlen_q), checks.length("max_seqlen_k", max_seqlen_k)
    with torch.no_grad():
        return ops.probabilities_op(_padded(rows), _padded(keys), *ops.flat(problem))


def softmax_d(problem: Problem, delta: Tensor) -> Tensor:
    """Each row's dout·out, padded: dense rows to a multiple of PADDING, each packed sequence by PADDING."""
    rows = delta.shape[-1]
    if problem.cu_seqlens_q is None:
        return torch.nn.functional.pad(delta, (0, _padded(rows) - rows))
    index = torch.arange(rows, device=delta.device)
    index = index + PADDING * torch.searchsorted(problem.cu_seqlens_q[1:], index, right=True)
    return delta.new_zeros((delta.shape[0], rows + PADDING * problem.batch())).index_copy_(1, index, delta)


def filled(buffer: Tensor | None, result: Tensor) -> Tensor:
    """The result, in the caller's tensor if there is one."""
    if buffer is None:
        return result
    with torch.no_grad():
        return buffer.copy_(result)


def placeholders(q: Tensor) -> tuple[Tensor, Tensor]:
    """The S_dmask and rng_state of a call without dropout. They hold nothing, so eager calls share them."""
    return shared_placeholders(q.dtype, q.device) if ops.is_eager(q) else _placeholders(q.dtype, q.device)


def _placeholders(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.empty(0, dtype=dtype, device=device), torch.zeros(2, dtype=torch.int64, device=device)


shared_placeholders = functools.cache(torch.inference_mode(False)(_placeholders))


def _padded(length: int) -> int:
    return (length + PADDING - 1) // PADDING * PADDING
