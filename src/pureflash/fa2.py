"""FlashAttention-2's functions. docs/api.md has the meaning of every argument."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import conventions, ops, shortcut
from .checks import Packing, describe, unstacked
from .errors import InputError
from .problem import Problem
from .replay import repeated

Window = Sequence[int] | Tensor


@repeated(differentiable=True)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
    fast_softmax: bool = False,
) -> Any:
    """Attention of q (B, Sq, H, D) over k (B, Sk, Hk, D) and v (B, Sk, Hk, Dv), where Hk divides H.

    Query i sits at key position p = i + Sk - Sq. With `window_size=(left, right)` it sees the keys p - left to
    p + right, where a negative side has no limit; `causal` sets right to 0. A score is scaled, capped by `softcap`,
    then gets its ALiBi term and `attn_mask`. `s_aux` (H,) is a sink logit for each head. A row with no key gives zeros.

    Returns out (B, Sq, H, Dv); with `return_lse`, (out, lse) with a differentiable lse (B, H, Sq); with
    `return_attn_probs`, FlashAttention-2's (out, lse, S_dmask). `fast_softmax` trades some accuracy for speed in
    bfloat16 inference.
    """
    plain = (
        dropout_p == softcap == 0
        and alibi_slopes is s_aux is attn_mask is None
        and not (return_attn_probs or fast_softmax)
    )
    if plain and (results := shortcut.attend(q, k, v, (softmax_scale, causal, window_size))):
        return results if return_lse else results[0]
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, s_aux, attn_mask
    return _attend(describe(q, k, v, None, *options, anchored=fast_softmax), return_attn_probs, return_lse)


@repeated(differentiable=True)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` on qkv (B, S, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 5, 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, s_aux, attn_mask
    return _attend(describe(q, k, v, None, *options), return_attn_probs, return_lse)


@repeated(differentiable=True)
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` on q and kv (B, Sk, 2, Hk, D)."""
    k, v = unstacked("kv", kv, 5, 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, s_aux, attn_mask
    return _attend(describe(q, k, v, None, *options), return_attn_probs, return_lse)


@repeated(differentiable=True)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
    fast_softmax: bool = False,
) -> Any:
    """`flash_attn_func` on sequences packed into q (Tq, H, D), k (Tk, Hk, D) and v (Tk, Hk, Dv). The lse is (H, Tq).

    Sequence b has the rows from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`; other rows give zeros. With `block_table`
    (B, pages), k and v are (N, page size, Hk, D), and there is no backward pass. The maxima size S_dmask, and
    otherwise steer only speed.
    """
    packing = Packing(cu_seqlens_q, cu_seqlens_k, block_table=block_table, maxima=(max_seqlen_q, max_seqlen_k))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, s_aux, attn_mask
    problem = describe(q, k, v, packing, *options, anchored=fast_softmax)
    return _attend(problem, return_attn_probs, return_lse, packing.maxima)


@repeated(differentiable=True)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv (T, 3, H, D)."""
    q, k, v = unstacked("qkv", qkv, 4, 3)
    packing = Packing(cu_seqlens, cu_seqlens, maxima=(max_seqlen, max_seqlen))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, s_aux, attn_mask
    return _attend(describe(q, k, v, packing, *options), return_attn_probs, return_lse, packing.maxima)


@repeated(differentiable=True)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on q and kv (Tk, 2, Hk, D)."""
    k, v = unstacked("kv", kv, 4, 2)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, maxima=(max_seqlen_q, max_seqlen_k))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, s_aux, attn_mask
    return _attend(describe(q, k, v, packing, *options), return_attn_probs, return_lse, packing.maxima)


def _attend(
    problem: Problem, return_attn_probs: bool, return_lse: bool, maxima: tuple[int | Tensor, int | Tensor] | None = None
) -> Any:
    if return_attn_probs and return_lse:
        raise InputError("return_attn_probs and return_lse are both set; each decides what is returned, so pass one")
    problem = conventions.seeded(problem)
    out, lse = ops.attend(problem)
    if return_attn_probs:
        maxima = (problem.q.shape[1], problem.k.shape[1]) if maxima is None else maxima
        return out, conventions.shown_lse(problem, lse.detach()), conventions.s_dmask(problem, *maxima)
    return (out, lse) if return_lse else out
