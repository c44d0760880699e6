"""FlashAttention-3's functions. docs/fa3.md has what differs from FlashAttention-2's.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and, except on a cache, `num_splits` tune FlashAttention-3's own kernels.
They cannot change a result, and ours have no use for them.
"""

from typing import Any

import torch
from torch import Tensor

from . import cache_checks, checks, conventions, ops, shortcut
from .blame import blaming
from .cache_checks import MAX_SPLITS, Settings, Tensors
from .checks import Packing, describe
from .errors import InputError
from .fa2 import Window
from .merge import merge_states
from .problem import Problem, replaced
from .replay import repeated

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_NO_QV = (
    "qv is not supported; for the same scores, join qv to q and v to k along the head size (512 in all at most), "
    "and pass softmax_scale if yours is not the default"
)


@repeated(differentiable=True)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention of q (B, Sq, H, D) over k (B, Sk, Hk, D) and v (B, Sk, Hk, Dv).

    With `attention_chunk`, a query sees only the keys in its own stretch of so many positions. FP8 tensors are
    multiplied by their descales (B, Hk), and FP8 queries give bfloat16. Returns out, or (out, lse) with
    `return_attn_probs`. A row with no key has the LSE -inf.
    """
    if qv is not None:
        raise InputError(_NO_QV)
    plain = attention_chunk == softcap == 0 and q_descale is k_descale is v_descale is s_aux is None
    results = shortcut.attend(q, k, v, (softmax_scale, causal, window_size)) if plain else None
    if results is None:
        options = 0.0, softmax_scale, causal, window_size, softcap, None, deterministic, s_aux, None, False
        results = ops.attend(describe(q, k, v, None, *options, attention_chunk, (q_descale, k_descale, v_descale)))
    return results if return_attn_probs else results[0]


@repeated(differentiable=True)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on qkv (B, S, 3, H, D), or (B, S, H + 2 Hk, D) with `num_heads_q`."""
    q, k, v = _parts(qkv, num_heads_q)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *options, 1, None, deterministic, sm_margin, return_attn_probs, s_aux=s_aux)


@repeated(differentiable=True)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences packed into q (Tq, H, D), k (Tk, Hk, D) and v (Tk, Hk, Dv). The lse is (H, Tq).

    With `seqused_q` or `seqused_k` (B,), a sequence is only so many of its first rows. Other rows give zeros.
    """
    if qv is not None:
        raise InputError(_NO_QV)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, seqused_k, maxima=(max_seqlen_q, max_seqlen_k))
    options = 0.0, softmax_scale, causal, window_size, softcap, None, deterministic, s_aux, None, False
    problem = describe(q, k, v, packing, *options, attention_chunk, (q_descale, k_descale, v_descale))
    results = ops.attend(problem if seqused_q is None else _with_used_queries(problem, seqused_q))
    return results if return_attn_probs else results[0]


@repeated(differentiable=False)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """`pureflash.flash_attn_with_kvcache`, where `cu_seqlens_q` packs q and `cu_seqlens_k_new` packs k and v.

    `rotary_seqlens` (B,) is the position of each sequence's first new key, if that is not its slot. Returns out, or
    with `return_softmax_lse` (out, lse) and two empty tensors for FlashAttention-3's scratch.
    """
    if qv is not None:
        raise InputError(_NO_QV)
    lengths = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    shared = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *lengths, s_aux, k_descale, v_descale
    splits = min(max(num_splits, 0), MAX_SPLITS) if isinstance(num_splits, int) else num_splits
    longest = None if cu_seqlens_q is None or isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    tensors = Tensors(*shared, None, q_descale, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens)
    scores = softmax_scale, causal, window_size, softcap
    settings = Settings(*scores, rotary_interleaved, splits, 0, True, attention_chunk, longest)
    out, lse = ops.forward(cache_checks.describe(tensors, settings))
    if not return_softmax_lse:
        return out
    scratch = conventions.placeholders(lse)[0]
    return out, lse, scratch, scratch


@blaming
def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges float32 results (n, B, S, H, D) and (n, B, S, H) over disjoint keys into out and lse (B, S, H)."""
    checks.dense("out_partial", out_partial, (5,), "(parts, batch, length, heads, head size)")
    checks.dense("lse_partial", lse_partial, (4,), "(parts, batch, length, heads)")
    if out_partial.shape[0] == 0:
        raise InputError("out_partial holds no part; it must have at least one")
    checks.tensor("out_partial", out_partial, (torch.float32,), out_partial.device)
    checks.shaped("lse_partial", lse_partial, out_partial.shape[:-1], torch.float32, out_partial.device)
    if out_dtype is None:
        out_dtype = out.dtype if isinstance(out, Tensor) else torch.float32
    if out_dtype not in checks.FLOATS:
        raise InputError(f"out or out_dtype is {out_dtype!r}; it must be {' or '.join(map(str, checks.FLOATS))}")
    if out is not None:
        checks.shaped("out", out, out_partial.shape[1:], out_dtype, out_partial.device)
    merged, lse = merge_states(*zip(out_partial.unbind(), lse_partial.mT.unbind(), strict=True))
    return conventions.filled(out, merged).to(out_dtype), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty plan. Our decode kernel shares out its work by the lengths on the device, within its own launch."""
    checks.dense("cache_seqlens", cache_seqlens, (1,), "(batch_size,)")
    checks.shaped(
        "cache_seqlens", cache_seqlens, (checks.count("batch_size", batch_size),), torch.int32, cache_seqlens.device
    )
    return cache_seqlens.new_empty(0)


def _parts(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    if not (isinstance(qkv, Tensor) and qkv.dim() == 4):
        return checks.unstacked("qkv", qkv, 5, 3)
    return qkv.split_with_sizes(checks.heads_of_qkv(qkv, num_heads_q), 2)


def _with_used_queries(problem: Problem, seqused_q: Tensor) -> Problem:
    """Makes each sequence's unused rows a sequence of their own, with no keys. That suits every kernel as it is."""
    cu_q, cu_k, seqused_k = problem.cu_seqlens_q, problem.cu_seqlens_k, problem.seqused_k
    assert cu_q is not None and cu_k is not None
    checks.per_sequence("seqused_q", seqused_q, problem.batch(), problem.q)
    for name, used, offsets in (("q", seqused_q, cu_q), ("k", seqused_k, cu_k)):
        if used is not None and used.is_cpu:
            checks.within(f"seqused_{name}", used, offsets.diff(), f"0 to the sequence's part of cu_seqlens_{name}")
    ends = (cu_q[:-1] + seqused_q).clamp(cu_q[:-1], cu_q[1:])
    descales = {name: getattr(problem, name) for name in ("q_descale", "k_descale", "v_descale")}
    return replaced(
        problem,
        cu_seqlens_q=torch.cat((_in_turn(cu_q[:-1], ends), cu_q[-1:])),
        cu_seqlens_k=_in_turn(cu_k, cu_k)[1:],
        seqused_k=None if seqused_k is None else _in_turn(seqused_k, torch.zeros_like(seqused_k)),
        **{name: _in_turn(x, x) for name, x in descales.items() if x is not None},
    )


def _in_turn(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack((first, second), 1).flatten(0, 1)
