"""Projections, rotary embeddings and a KV cache round pureflash's functions."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .. import checks, rotary
from ..blame import blaming
from ..errors import InputError
from ..fa2 import flash_attn_func, flash_attn_varlen_func
from ..kvcache import flash_attn_with_kvcache
from ..problem import FP8, MAX_ROWS
from .config import AttentionConfig


@dataclasses.dataclass(eq=False)
class KVCache:
    """One module's keys and values, from `Attention.new_cache`."""

    k: Tensor  # (B, capacity, Hk, D)
    v: Tensor
    lengths: Tensor  # (B,) int32: each sequence's tokens. Lowering one forgets the tokens after it
    rotary_tables: tuple[Tensor, Tensor] | tuple[None, None]
    config: AttentionConfig  # of the module that made it
    used: int = 0  # at least the longest of `lengths`, but known without waiting for the device

    def reset(self) -> None:
        self.lengths.zero_()
        self.used = 0

    def _reserve(self, batch: int, tokens: int) -> None:
        rows, capacity = self.k.shape[:2]
        if batch != rows:
            raise InputError(f"x has batch size {batch}; the cache was made for {rows}")
        if self.used + tokens > capacity:
            self.used = int(self.lengths.max())
            if self.used + tokens > capacity:
                raise InputError(f"the cache holds {self.used} of {capacity} tokens; {tokens} more do not fit")


class Attention(torch.nn.Module):
    """Self-attention with the projections `q_proj`, `k_proj`, `v_proj` and `o_proj`."""

    def __init__(
        self, config: AttentionConfig, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if not isinstance(config, AttentionConfig):
            raise InputError(f"config must be an AttentionConfig, not {type(config).__name__}")
        self.config = config
        outer, queries, keys = (
            config.embed_dim,
            config.num_heads * config.head_size,
            config.key_heads * config.head_size,
        )
        self.q_proj = torch.nn.Linear(outer, queries, config.qkv_bias, device, dtype)
        self.k_proj = torch.nn.Linear(outer, keys, config.qkv_bias, device, dtype)
        self.v_proj = torch.nn.Linear(outer, keys, config.qkv_bias, device, dtype)
        self.o_proj = torch.nn.Linear(queries, outer, config.out_bias, device, dtype)

    @blaming
    def forward(
        self,
        x: Tensor,
        *,
        attn_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Attends within each sequence of x (B, S, E), or of x (T, E) packed at the offsets `cu_seqlens`.

        With a `cache`, x continues the sequences in it and is stored there, and there is no backward pass.
        """
        config = self.config
        if not isinstance(x, Tensor):
            raise InputError(f"x must be a tensor, not {type(x).__name__}")
        if x.dim() != (3 if cu_seqlens is None else 2) or x.shape[-1] != config.embed_dim:
            raise InputError(
                f"x has shape {tuple(x.shape)}; it must be (batch, length, {config.embed_dim}), "
                f"or (tokens, {config.embed_dim}) with cu_seqlens"
            )
        try:
            q, k, v = (
                project(x).unflatten(-1, (-1, config.head_size)) for project in (self.q_proj, self.k_proj, self.v_proj)
            )
        except RuntimeError:  # not asked beforehand, since autocast and wrapped projections take other types
            weight = checks.autocast(self.q_proj.weight)
            checks.tensor("x", checks.autocast(x), (weight.dtype,), weight.device, "the module")
            raise
        if cache is None:
            out = self._attend(q, k, v, attn_mask, cu_seqlens)
        elif attn_mask is None and cu_seqlens is None:
            out = self._continue(q, k, v, cache)
        else:
            raise InputError("a cache takes neither attn_mask nor cu_seqlens; for uneven prompts, set cache.lengths")
        return self.o_proj(out.flatten(-2))

    @torch.inference_mode(False)  # or it could not be filled or reset outside that mode
    def new_cache(self, batch_size: int, capacity: int, *, dtype: torch.dtype | None = None) -> KVCache:
        """An empty cache for `capacity` tokens a sequence, on the module's device, by default in its type."""
        for name, size in (("batch_size", batch_size), ("capacity", capacity)):
            if type(size) is not int or not 0 < size < MAX_ROWS:
                raise InputError(f"{name} is {size!r}; it must be a whole number from 1 to {MAX_ROWS - 1}")
        if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype in (*checks.FLOATS, FP8))):
            raise InputError(f"dtype is {dtype!r}; it must be None, {FP8} or one of {checks.FLOATS}")
        config, weight = self.config, self.k_proj.weight
        k, v = (weight.new_empty(batch_size, capacity, config.key_heads, config.head_size, dtype=dtype) for _ in "kv")
        tables = self._rotary_tables(capacity, k.device) if config.rotary_dim else (None, None)
        return KVCache(k, v, k.new_zeros(batch_size, dtype=torch.int32), tables, config)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
        config, rows = self.config, q.shape[-3]
        if cu_seqlens is not None:
            checks.tensor("cu_seqlens", cu_seqlens, (torch.int32,), q.device)
            checks.offsets("cu_seqlens", cu_seqlens, max(cu_seqlens.numel() - 1, 0), q)
        if config.rotary_dim:
            turning: Any = *self._rotary_tables(rows, q.device), config.rotary_interleaved, False, 0, cu_seqlens
            q, k = rotary.apply_rotary_emb(q, *turning), rotary.apply_rotary_emb(k, *turning)
        dropout_p = config.dropout_p if self.training else 0.0
        options = dropout_p, config.softmax_scale, config.causal, config.window_size, config.softcap
        if cu_seqlens is None:
            return flash_attn_func(q, k, v, *options, attn_mask=mask)
        return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, rows, rows, *options, attn_mask=mask)

    def _continue(self, q: Tensor, k: Tensor, v: Tensor, cache: KVCache) -> Tensor:
        config, (batch, tokens) = self.config, q.shape[:2]
        if not isinstance(cache, KVCache):
            raise InputError(f"cache must come from new_cache(), not be a {type(cache).__name__}")
        if cache.config != config:
            raise InputError("the cache was made by a module with another config; call new_cache() on this one")
        if q.requires_grad or k.requires_grad or v.requires_grad:
            raise InputError("a call with a cache has no backward pass; make it under torch.no_grad()")
        if self.training and config.dropout_p:
            raise InputError("a call with a cache has no dropout; call eval() on the module first")
        cache._reserve(batch, tokens)
        left, right = config.window_size
        out = flash_attn_with_kvcache(
            q,
            cache.k,
            cache.v,
            k,
            v,
            rotary_cos=cache.rotary_tables[0],
            rotary_sin=cache.rotary_tables[1],
            cache_seqlens=cache.lengths,
            softmax_scale=config.softmax_scale,
            causal=config.causal,
            # With no window at all, every query would turn by the same position. This one hides no key.
            window_size=(left, cache.k.shape[1] if right < 0 else right),
            softcap=config.softcap,
            rotary_interleaved=config.rotary_interleaved,
        )
        cache.lengths.add_(tokens)
        cache.used += tokens
        return out

    def _rotary_tables(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Not buffers, which a cast of the module would round, and `to_empty` would leave unset."""
        return rotary.tables(rotary.frequencies(self.config.rotary_dim, self.config.rotary_base, device), length)
