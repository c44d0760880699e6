"""Attention on one piece by PyTorch's fused kernels.

`scaled_dot_product_attention` keeps the LSE to itself, so we ask it which kernel it would run, and call that one.
cuDNN's is left out: it builds a plan for each new shape.
"""

import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...problem import Problem, Upstream
from ..devices import allows_tf32, has_tf32
from ..shared.operands import aligned
from . import scores
from .pieces import Piece

aten: Any = torch.ops.aten
# With MATH among them, a refusal is an answer instead of an error.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_choosing = threading.Lock()  # `sdpa_kernel` saves, sets and restores flags that all threads share


class Call(NamedTuple):
    kernel: SDPBackend
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    causal: bool
    scale: float


def may_serve(problem: Problem, upstream: Upstream | None) -> bool:
    """Whether the fused kernels have the call's options at all."""
    # They mask before they scale, which turns -inf into NaN or +inf unless the scale is positive.
    if problem.softcap > 0 or problem.dropout_p > 0 or problem.scale <= 0:
        return False
    if upstream is not None and (upstream.dlse is not None or upstream.wants_dmask):
        return False
    return problem.q.is_cpu or (problem.q.is_cuda and _gpu_may_serve(problem, upstream is not None))


def _gpu_may_serve(problem: Problem, differentiate: bool) -> bool:
    q, mask = problem.q, problem.mask
    # They scale an additive mask, which makes -inf of the lowest numbers of any type but float16.
    if _bias_dtype(problem) != q.dtype or (mask is not None and mask.dtype not in (torch.bool, torch.float16)):
        return False
    # Their backward pass adds up dq with atomics, and builds float32 products from TF32 ones where it can.
    rough = q.dtype == torch.float32 and has_tf32(q.device) and not allows_tf32(q.device)
    return not (differentiate and (problem.deterministic or rough))


def needs_bias(piece: Piece) -> bool:
    return piece.problem.alters_scores or not (piece.is_full or piece.is_triangle)


def prepare(piece: Piece, differentiate: bool) -> Call | None:
    """The piece as a fused kernel takes it, or None if all refuse."""
    problem = piece.problem
    q, k, v = (_readable(x).detach().requires_grad_(differentiate) for x in piece.operands())
    bias = None
    if needs_bias(piece):
        bias = scores.bias(piece, _bias_dtype(problem)).expand(*q.shape[:3], -1)
    causal = bias is None and not piece.is_full
    kernel = _choice(q, k, v, bias, causal)
    if kernel == SDPBackend.MATH and k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        kernel = _choice(q, k, v, bias, causal)
    # `scaled_dot_product_attention` pads such head sizes itself before it calls the GPU's flash kernel.
    if kernel == SDPBackend.MATH or (q.is_cuda and q.shape[-1] % 8):
        return None
    return Call(kernel, q, k, v, bias, causal, problem.scale)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    kernel, q, k, v, bias, causal, scale = call
    if q.is_cpu:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    elif kernel == SDPBackend.FLASH_ATTENTION:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, causal, scale=scale)
    lse = lse[..., : q.shape[2], None]
    if bias is None:
        return out, lse
    distinct = bias[tuple(slice(None) if stride else slice(1) for stride in bias.stride())]
    empty = distinct.amax(-1, keepdim=True) == -math.inf
    return out.masked_fill_(empty, 0), lse.masked_fill(empty, -math.inf)


def backward(call: Call, out: Tensor, lse: Tensor, dout: Tensor, key_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    kernel, q, k, v, bias, causal, scale = call
    lse, rows = lse[..., 0], q.shape[2]
    out, dout = (_readable(x.transpose(1, 2).contiguous().transpose(1, 2)) for x in (out, dout))
    no_seed = torch.empty((), dtype=torch.int64)
    if q.is_cpu:
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dout, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    elif kernel == SDPBackend.FLASH_ATTENTION:
        seed = q.new_empty(2, dtype=torch.uint64)
        dq, dk, dv = aten._scaled_dot_product_flash_attention_backward(
            dout, q, k, v, out, lse.contiguous(), None, None, rows, k.shape[2], 0.0, causal, seed, no_seed, scale=scale
        )
    else:
        lse = torch.nn.functional.pad(lse, (0, 0 if torch.version.hip else -rows % 32), value=math.inf).contiguous()
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            dout, q, k, v, bias, out, lse, no_seed, no_seed, 0.0, [True, True, True, False], causal, scale=scale
        )
    if k.shape[1] != key_heads:
        dk, dv = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (dk, dv))
    return dq, dk, dv


def _choice(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool) -> SDPBackend:
    with _choosing, sdpa_kernel(_KERNELS), torch.set_grad_enabled(q.requires_grad):
        return SDPBackend(torch._fused_sdp_choice(q, k, v, bias, 0.0, causal, enable_gqa=k.shape[1] != q.shape[1]))


def _bias_dtype(problem: Problem) -> torch.dtype:
    exact = problem.alibi_slopes is None and (
        problem.mask is None or problem.mask.dtype in (torch.bool, problem.q.dtype)
    )
    return problem.q.dtype if exact else problem.lse_dtype()


def _readable(x: Tensor) -> Tensor:
    """PyTorch's choice does not look at alignment, and its GPU kernels fault without it."""
    return x if x.is_cpu and x.stride(-1) == 1 else aligned(x)[..., : x.shape[-1]]
