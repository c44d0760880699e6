"""FlashAttention-2's calls on a KV cache. They have no backward pass."""

from typing import Any

from torch import Tensor

from . import checks, conventions, ops
from .blame import blame
from .cache_checks import MAX_SPLITS, Settings, Tensors, describe
from .fa2 import Window
from .replay import repeated

__all__ = ["MAX_SPLITS", "flash_attn_with_kvcache", "fwd_kvcache"]


@repeated(differentiable=False)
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
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    shared_prefix_len: int = 0,
) -> Any:
    """Attention of q (B, Sq, H, D) over the first `cache_seqlens` keys of each sequence in a cache.

    The caches are (rows, length, Hk, D), or with `block_table` (B, pages) they are (N, page size, Hk, D). k and v
    (B, n, Hk, D) are stored in place after those keys, and attended too. A sequence whose length or whole table is -1
    is padding: it gives zeros and stores nothing. Returns out, or (out, lse) with `return_softmax_lse`.

    FP8 caches are multiplied by `k_descale` and `v_descale` (B, Hk), and new keys and values are quantised by them.
    `shared_prefix_len` is a hint that so many leading keys are in the same pages for all sequences.
    """
    lengths = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    tensors = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *lengths, s_aux, k_descale, v_descale, alibi_slopes
    settings = softmax_scale, causal, window_size, softcap, rotary_interleaved, num_splits, shared_prefix_len
    out, lse = ops.forward(describe(Tensors(*tensors), Settings(*settings)))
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
    try:  # `blaming`, without a second wrapper round a decode step
        result, lse = flash_attn_with_kvcache(*tensors, *scores, is_rotary_interleaved, alibi_slopes, num_splits, True)
        return conventions.filled(out, result), lse
    except Exception as error:
        blame(error, fwd_kvcache, (), locals())
        raise
