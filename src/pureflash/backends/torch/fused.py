"""Attention on one piece by PyTorch's fused kernels.

`scaled_dot_product_attention` keeps the LSE to itself, so we ask it which kernel it would run, and call that one.
cuDNN's is left out: it builds a plan for each new shape.
"""

import functools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...problem import Problem, Upstream
from ..devices import allows_tf32, has_tf32
from ..shared.operands import aligned
from . import operands, scores
from .pieces import Piece

aten: Any = torch.ops.aten
# With MATH among them, a refusal is an answer instead of an error.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_choosing = threading.Lock()  # `sdpa_kernel` saves, sets and restores flags that all threads share

STRIP_SCORES = 2**22
# The CPU kernel takes blocks of 32 rows of one head, so under that the heads of a key head are stacked.
BLOCK_ROWS = 32
# In 16 bits its backward pass has so high a cost for each product that up to so many scores float32 is faster.
FEW_SCORES = 2**15


class Call(NamedTuple):
    piece: Piece
    kernel: SDPBackend
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    causal: bool
    stacked: bool


def may_serve(problem: Problem, upstream: Upstream | None) -> bool:
    """Whether the fused kernels have the call's options at all."""
    # They mask before they scale, which turns -inf into NaN or +inf unless the scale is positive.
    if problem.softcap > 0 or problem.dropout_p > 0 or problem.scale <= 0:
        return False
    if upstream is not None and (upstream.dlse is not None or upstream.wants_dmask):
        return False
    if problem.q.is_cpu:
        return problem.q.shape[-1] == problem.v.shape[-1]
    return problem.q.is_cuda and _gpu_may_serve(problem, upstream is not None)


def _gpu_may_serve(problem: Problem, differentiate: bool) -> bool:
    q, mask = problem.q, problem.mask
    # They scale an additive mask, which makes -inf of the lowest numbers of any type but float16.
    if _bias_dtype(problem, q.dtype) != q.dtype or (mask is not None and mask.dtype not in (torch.bool, torch.float16)):
        return False
    # Their backward pass adds up dq with atomics, and builds float32 products from TF32 ones where it can.
    rough = q.dtype == torch.float32 and has_tf32(q.device) and not allows_tf32(q.device)
    return not (differentiate and (problem.deterministic or rough))


def needs_bias(piece: Piece) -> bool:
    return piece.problem.alters_scores or piece.run.filler is not None or not (piece.is_full or piece.is_triangle)


def parts(piece: Piece, differentiate: bool) -> Iterator[Piece]:
    """Cut up only as far as a bias or copied operands call for."""

    def numbers(part: Piece) -> int:
        copied = 0 if operands.are_views(part, _dtype(part, differentiate)) else operands.size(part)
        return copied + (math.prod(scores.bias_shape(part)) if needs_bias(part) else 0)

    for strip in piece.strips(STRIP_SCORES) if needs_bias(piece) and scores.bias_shape(piece)[2] > 1 else [piece]:
        yield from strip.parts(numbers)


def prepare(piece: Piece, differentiate: bool) -> Call | None:
    """The piece as a fused kernel takes it, or None if all refuse."""
    q, k, v = map(_readable, operands.read(piece, _dtype(piece, differentiate)))
    bias = scores.bias(piece, _bias_dtype(piece.problem, q.dtype)) if needs_bias(piece) else None
    causal = bias is None and not piece.is_full
    stacked = q.is_cpu and piece.group > 1 and len(piece.rows) < BLOCK_ROWS and not causal
    if stacked:
        q = piece.stacked(q)
        if bias is not None and bias.shape[1:3] != (1, 1):
            bias = piece.stacked(bias.expand(-1, max(bias.shape[1], piece.group), len(piece.rows), -1))
    bias = None if bias is None else _readable_bias(bias).expand(*q.shape[:3], -1)
    kernel = _choice(q, k, v, bias, causal, differentiate)
    # The CPU kernel would add up dk and dv over a key head's query heads in 16 bits.
    rough = differentiate and q.is_cpu and q.itemsize == 2
    if k.shape[1] != q.shape[1] and (rough or kernel == SDPBackend.MATH):
        k, v = (x.repeat_interleave(piece.group, 1) for x in (k, v))
        kernel = _choice(q, k, v, bias, causal, differentiate)
    # `scaled_dot_product_attention` pads such head sizes itself before it calls the GPU's flash kernel.
    if kernel == SDPBackend.MATH or (q.is_cuda and q.shape[-1] % 8):
        return None
    return Call(piece, kernel, q, k, v, bias, causal, stacked)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    piece, kernel, q, k, v, bias, causal, stacked = call
    scale = piece.problem.scale
    if q.is_cpu:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    elif kernel == SDPBackend.FLASH_ATTENTION:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, causal, scale=scale)
    lse = lse[..., : q.shape[2], None]
    # The CPU kernel gives a row with no key the LSE 0, or NaN if its scores were.
    if bias is not None and not (q.is_cpu and lse.nan_to_num(0, 0, 0).all()):
        distinct = bias[tuple(slice(None) if stride else slice(1) for stride in bias.stride())]
        empty = distinct.amax(-1, keepdim=True) == -math.inf
        out, lse = out.masked_fill_(empty, 0), lse.masked_fill(empty, -math.inf)
    return (piece.unstacked(out), piece.unstacked(lse)) if stacked else (out, lse)


def backward(call: Call, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    piece, kernel, q, k, v, bias, causal, stacked = call
    if stacked:
        out, lse, dout = map(piece.stacked, (out, lse, dout))
    lse, rows, scale = lse[..., 0], q.shape[2], piece.problem.scale
    out, dout = (_readable(x.transpose(1, 2).to(q.dtype).contiguous().transpose(1, 2)) for x in (out, dout))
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
    if k.shape[1] != len(piece.key_heads):
        dk, dv = (x.unflatten(1, (-1, piece.group)).sum(2) for x in (dk, dv))
    return piece.unstacked(dq) if stacked else dq, dk, dv


def _choice(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, differentiate: bool) -> SDPBackend:
    if q.is_cpu:
        return _cpu_choice(q.shape[1] != k.shape[1])
    q, k, v = (x.detach().requires_grad_(differentiate) for x in (q, k, v))
    return _ask(q, k, v, bias, causal)


@functools.cache
def _cpu_choice(grouped: bool) -> SDPBackend:
    """Asking takes longer than a small piece does, and only grouped heads are refused, by older releases."""
    q, k = (torch.empty(1, heads, 1, 8, dtype=torch.float32, device="cpu") for heads in (4 if grouped else 2, 2))
    return _ask(q, k, k, None, False)


def _ask(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool) -> SDPBackend:
    with _choosing, sdpa_kernel(_KERNELS), torch.set_grad_enabled(q.requires_grad):
        return SDPBackend(torch._fused_sdp_choice(q, k, v, bias, 0.0, causal, enable_gqa=k.shape[1] != q.shape[1]))


def _dtype(piece: Piece, differentiate: bool) -> torch.dtype:
    """The operands' type. In 16 bits the CPU kernel is also slow on a lone row, a product of matrix and vector."""
    problem, rows = piece.problem, len(piece.rows)
    slow = rows * len(piece.keys) <= FEW_SCORES if differentiate else rows * piece.group == 1
    return problem.lse_dtype() if slow and problem.q.is_cpu else problem.q.dtype


def _bias_dtype(problem: Problem, dtype: torch.dtype) -> torch.dtype:
    """The operands' `dtype`, if that holds the bias exactly."""
    exact = problem.alibi_slopes is None and (problem.mask is None or problem.mask.dtype in (torch.bool, dtype))
    return dtype if exact else problem.lse_dtype()


def _readable_bias(bias: Tensor) -> Tensor:
    """The GPU kernels want its rows aligned."""
    keys = bias.shape[3]
    if bias.is_cpu and bias.stride(3) == 1:
        return bias
    return bias.new_zeros((*bias.shape[:3], -(-keys // 16) * 16))[..., :keys].copy_(bias)


def _readable(x: Tensor) -> Tensor:
    """PyTorch's choice does not look at alignment, and its GPU kernels fault without it."""
    return x if x.is_cpu and x.stride(-1) == 1 else aligned(x)[..., : x.shape[-1]]
