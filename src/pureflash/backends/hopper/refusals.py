"""Which calls the Hopper kernels take."""

import torch

from ...problem import Problem, Upstream
from ..shared.operands import is_aligned
from . import boxes


def refusal(problem: Problem, upstream: Upstream | None) -> str | None:
    q, k, v = problem[:3]
    if k.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes float16 and bfloat16, not {k.dtype}"
    if upstream is not None and problem.chunk:
        return "its backward pass takes no attention_chunk"
    if (widest := max(q.shape[-1], v.shape[-1])) > 256:
        return f"it takes head sizes up to 256, not {widest}"
    if upstream is not None and upstream.wants_dmask:
        return "its backward pass has no gradient for attn_mask"
    if upstream is not None and widest > 128 and (problem.mask is not None or problem.dropout_p):
        return f"its backward pass takes attn_mask and dropout up to head size 128, not {widest}"
    if problem.scale <= 0:
        return f"it takes a positive softmax_scale, not {problem.scale}"
    if problem.cu_seqlens_q is None and problem.cache is None:
        return None
    if problem.cache is not None and problem.cu_seqlens_q is not None and problem.block_table is None:
        return "it takes packed queries only on a paged cache"
    if upstream is not None and (problem.seqused_k is not None or problem.leftpad_k is not None):
        return "its backward pass takes no seqused_k and no leftpad_k"
    if problem.block_table is not None and (k.shape[1] % 8 or problem.leftpad_k is not None):
        return f"it takes page sizes that are multiples of 8, without leftpad_k, and this one is {k.shape[1]}"
    if k.dim() == 4 and not (is_aligned(k) and is_aligned(v)):
        return "it takes caches whose head sizes, strides and addresses are multiples of 16 bytes"
    flat = (k, v) if problem.cu_seqlens_q is None else (q, k, v) if upstream is None else (q, k, v, upstream.dout)
    if not all(map(boxes.can_flatten, flat)) or boxes.rows_per_outer(k) != boxes.rows_per_outer(v):
        return f"it takes k and v whose rows lie evenly and alike, not with the strides {k.stride()} and {v.stride()}"
    return None
