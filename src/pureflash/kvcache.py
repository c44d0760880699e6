"""FlashAttention-2's calls on a KV cache, with the checks that only they need. They have no backward pass."""

from typing import Any

import torch
from torch import Tensor

from . import checks, conventions, ops, replay
from .dispatch import forced, recorders
from .errors import InputError
from .fa2 import Window
from .problem import Cache, Problem, replaced

MAX_SPLITS = 128


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention of q (B, Sq, H, D) over the first `cache_seqlens` keys of each sequence in a cache.

    The caches are (rows, length, Hk, D), or with `block_table` (B, pages) they are (N, page size, Hk, D). k and v
    (B, n, Hk, D) are stored in place after those keys, and attended too. A sequence whose length or whole table is -1
    is padding: it gives zeros and stores nothing. Returns out, or (out, lse) with `return_softmax_lse`.
    """

    def in_full() -> tuple[Tensor, Tensor]:
        cache = Cache(k, v, rotary_cos, rotary_sin, cache_batch_idx, bool(rotary_interleaved), 0, num_splits)
        options = cache_seqlens, cache_leftpad, block_table, softmax_scale, causal, window_size, softcap, alibi_slopes
        return ops.forward(_describe(q, k_cache, v_cache, cache, *options, s_aux))

    if _may_replay(q) and not isinstance(cache_seqlens, int):
        indices = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
        settings = softmax_scale, causal, window_size, softcap, rotary_interleaved, num_splits, forced.backend
        tensors = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *indices, alibi_slopes, s_aux
        out, lse, *_ = replay.call(tensors, settings, in_full)
    else:
        out, lse = in_full()
    return (out, conventions.marked(lse)) if return_softmax_lse else out


def fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    is_rotary_interleaved: bool = False,
    num_splits: int = 1,
) -> tuple[Tensor, Tensor]:
    """The raw op of `flash_attn_with_kvcache`. Returns (out, lse)."""
    if out is not None and isinstance(q, Tensor) and isinstance(vcache, Tensor):
        checks.shaped("out", out, (*q.shape[:-1], *vcache.shape[-1:]), q.dtype, q.device)
    tensors = q, kcache, vcache, k, v, rotary_cos, rotary_sin, seqlens_k, cache_batch_idx, leftpad_k, block_table
    scores = softmax_scale, is_causal, (window_size_left, window_size_right), softcap
    result, lse = flash_attn_with_kvcache(*tensors, *scores, is_rotary_interleaved, alibi_slopes, num_splits, True)
    return conventions.filled(out, result), lse


def _may_replay(q: Tensor) -> bool:
    """Autocast and torch's TF32 setting are not in a call's signature."""
    plain = ops.is_eager(q) and not torch._C._is_any_autocast_enabled()
    return plain and q.is_cuda and q.dtype != torch.float32 and not recorders


def _describe(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache: Cache,
    lengths: int | Tensor | None,
    leftpad: Tensor | None,
    table: Tensor | None,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
) -> Problem:
    if torch._C._is_any_autocast_enabled() and isinstance(k_cache, Tensor):
        # A cast of the cache would be a copy, so the other tensors take its type.
        q, k, v, cos, sin = (_cast(x, k_cache.dtype) for x in (q, *tuple(cache)[:4]))
        cache = replaced(cache, new_k=k, new_v=v, rotary_cos=cos, rotary_sin=sin)
    options = scale, causal, window_size, softcap, alibi_slopes, False, s_aux
    problem = checks.describe(q, k_cache, v_cache, None, 0.0, *options, None, True)
    batch, room = q.shape[0], k_cache.shape[1]
    if k_cache.stride(3) != 1 or v_cache.stride(3) != 1:
        raise InputError(f"the caches have strides {k_cache.stride()} and {v_cache.stride()}; each must end in 1")
    if not (isinstance(cache.num_splits, int) and 0 <= cache.num_splits <= MAX_SPLITS):
        raise InputError(f"num_splits is {cache.num_splits!r}; it must be 0 (automatic) to {MAX_SPLITS}")
    indices = checks.per_sequence("cache_batch_idx", cache.cache_batch_idx, batch, q)
    leftpad, table = checks.per_sequence("cache_leftpad", leftpad, batch, q), checks.page_table(table, batch, q)
    if table is not None:
        if indices is not None or leftpad is not None:
            raise InputError("block_table places every key itself; pass neither cache_batch_idx nor cache_leftpad")
        room *= table.shape[1]
    elif indices is None and k_cache.shape[0] < batch:
        raise InputError(f"k_cache has {k_cache.shape[0]} rows for {batch} sequences; give each one, or a block_table")

    appended = _check_new(cache, problem, lengths, room)
    if isinstance(lengths, (int, torch.SymInt)):
        if not -1 <= lengths <= room - appended:
            raise InputError(f"cache_seqlens is {lengths} and {appended} keys are new; the cache holds 0 to {room}")
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)
    lengths = checks.per_sequence("cache_seqlens", lengths, batch, q)
    # Without a window the queries have no order, so they all turn alike.
    cache = replaced(
        cache, cache_batch_idx=indices, rotary_step=int(problem.window_left >= 0 or problem.window_right >= 0)
    )
    return replaced(problem, seqused_k=lengths, leftpad_k=leftpad, block_table=table, cache=cache)


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x


def _check_new(cache: Cache, problem: Problem, lengths: int | Tensor | None, room: int) -> int:
    """Checks the new keys and their rotary tables. Returns how many keys each sequence gets."""
    k, v, cos, sin = cache.new_k, cache.new_v, cache.rotary_cos, cache.rotary_sin
    dtype, device, (batch, _, _, dim) = problem.q.dtype, problem.q.device, problem.q.shape
    if k is None and v is None:
        if cos is not None or sin is not None:
            raise InputError("rotary_cos and rotary_sin turn the new keys with the queries, so they need k and v")
        return 0
    if lengths is None:
        raise InputError("k and v are stored after each sequence's keys, so they need cache_seqlens")
    count = k.shape[1] if isinstance(k, Tensor) and k.dim() == 4 else 1
    checks.shaped("k", k, (batch, count, *problem.k.shape[2:]), dtype, device)
    checks.shaped("v", v, (batch, count, *problem.v.shape[2:]), dtype, device)
    if cos is not None or sin is not None:
        checks.tensor("rotary_cos", cos, (dtype, torch.float32), device)
        assert cos is not None
        if cos.dim() != 2 or cos.shape[0] < room or 2 * cos.shape[1] > dim:
            raise InputError(
                f"rotary_cos has shape {tuple(cos.shape)}; it must be (at least {room}, at most {dim // 2})"
            )
        checks.shaped("rotary_sin", sin, cos.shape, cos.dtype, device)
    return count
