"""The raw ops of FlashAttention-2, as its Hugging Face Hub kernel has them. They have no autograd.

Tensors passed as `out`, `dq`, `dk` or `dv` are filled and returned.
"""

import math

import torch
from torch import Tensor

from . import checks, conventions, ops, shortcut
from .blame import blaming
from .checks import Packing, describe
from .errors import InputError
from .problem import Problem, Upstream, replaced
from .replay import repeated

Results = tuple[Tensor, Tensor, Tensor, Tensor]


@repeated(differentiable=False)
def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> Results:
    """Dense attention. Returns (out, lse, S_dmask, rng_state)."""
    window = (window_size_left, window_size_right)
    plain = p_dropout == softcap == 0 and out is alibi_slopes is None and not return_softmax
    if plain and (results := shortcut.attend(q, k, v, (softmax_scale, is_causal, window))):
        lse = conventions.dense_lse(results[1], q.shape[1], k.shape[1], is_causal or window_size_right >= 0)
        return results[0], lse, *conventions.shared_placeholders(q.dtype, q.device)
    problem = describe(q, k, v, None, p_dropout, softmax_scale, is_causal, window, softcap, alibi_slopes)
    return _forward(problem, out, (q.shape[1], k.shape[1]) if return_softmax else None, gen)


@repeated(differentiable=False)
def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    out: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int | Tensor = 0,
    max_seqlen_k: int | Tensor = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> Results:
    """Attention over packed sequences. Returns (out, lse, S_dmask, rng_state)."""
    packing = Packing(cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, (max_seqlen_q, max_seqlen_k))
    window = (window_size_left, window_size_right)
    problem = describe(q, k, v, packing, p_dropout, softmax_scale, is_causal, window, softcap, alibi_slopes)
    out, lse, s_dmask, rng_state = _forward(problem, out, packing.maxima if return_softmax else None, gen)
    if zero_tensors:  # rows outside every sequence are always 0 in `out`
        rows = torch.arange(q.shape[0], device=q.device)
        lse = lse.masked_fill((rows < cu_seqlens_q[0]) | (rows >= cu_seqlens_q[-1]), -math.inf)
    return out, lse, s_dmask, rng_state


@repeated(differentiable=False)
def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> Results:
    """The gradients of `fwd`. Returns (dq, dk, dv, softmax_d). Dropout replays `rng_state`, so `gen` has no part."""
    window = (window_size_left, window_size_right)
    problem = describe(q, k, v, None, p_dropout, softmax_scale, is_causal, window, softcap, alibi_slopes, deterministic)
    return _backward(problem, dout, out, softmax_lse, (dq, dk, dv), rng_state)


@blaming
def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int | Tensor = 0,
    max_seqlen_k: int | Tensor = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> Results:
    """The gradients of `varlen_fwd`, as `bwd`. Unused rows are zero with or without `zero_tensors`."""
    packing = Packing(cu_seqlens_q, cu_seqlens_k, maxima=(max_seqlen_q, max_seqlen_k))
    window = (window_size_left, window_size_right)
    problem = describe(
        q, k, v, packing, p_dropout, softmax_scale, is_causal, window, softcap, alibi_slopes, deterministic
    )
    return _backward(problem, dout, out, softmax_lse, (dq, dk, dv), rng_state)


def _forward(
    problem: Problem,
    buffer: Tensor | None,
    softmax_lengths: tuple[int | Tensor, int | Tensor] | None,
    generator: torch.Generator | None,
) -> Results:
    if buffer is not None:
        checks.shaped("out", buffer, problem.out_shape(), problem.q.dtype, problem.q.device)
    if softmax_lengths is not None and problem.dropout_p == 0:
        raise InputError("return_softmax shows the dropout mask, so it needs a dropout rate above 0")
    problem = conventions.seeded(problem, generator)
    out, lse = ops.forward(problem)
    s_dmask, rng_state = conventions.placeholders(out)
    if softmax_lengths is not None:
        s_dmask = conventions.s_dmask(problem, *softmax_lengths)
    rng_state = rng_state if problem.rng_state is None else problem.rng_state
    return conventions.filled(buffer, out), conventions.shown_lse(problem, lse), s_dmask, rng_state


def _backward(
    problem: Problem,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    buffers: tuple[Tensor | None, Tensor | None, Tensor | None],
    rng_state: Tensor | None,
) -> Results:
    dtype, device = problem.q.dtype, problem.q.device
    checks.shaped("dout", dout, problem.out_shape(), dtype, device)
    checks.shaped("out", out, problem.out_shape(), dtype, device)
    checks.shaped("softmax_lse", lse, problem.lse_shape(), problem.lse_dtype(), device)
    for name, buffer, source in zip(("dq", "dk", "dv"), buffers, (problem.q, problem.k, problem.v), strict=True):
        if buffer is not None:
            checks.shaped(name, buffer, source.shape, dtype, device)
    if problem.dropout_p > 0:
        checks.shaped("with dropout, the forward pass's rng_state", rng_state, (2,), torch.int64, device)
        problem = replaced(problem, rng_state=rng_state)
    dq, dk, dv, _, delta = ops.backward(problem, Upstream(out, lse, dout, None, wants_dmask=False, wants_delta=True))
    assert delta is not None
    dq, dk, dv = (
        conventions.filled(buffers[0], dq),
        conventions.filled(buffers[1], dk),
        conventions.filled(buffers[2], dv),
    )
    return dq, dk, dv, conventions.softmax_d(problem, delta)
