"""Rotary position embeddings, with FlashAttention's interface. They are plain torch operators, for any device."""

import torch
from torch import Tensor

from .errors import InputError
from .problem import Problem


def frequencies(dim: int, base: float, device: torch.device | str | None) -> Tensor:
    """The angle by which each of dim / 2 pairs turns from one position to the next, in float32."""
    return 1 / base ** (torch.arange(0, dim, 2, device=device, dtype=torch.float32) / dim)


def tables(steps: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """cos and sin (length, pairs), for the `frequencies` steps."""
    angles = torch.arange(length, device=steps.device, dtype=torch.float32)[:, None] * steps
    return angles.cos(), angles.sin()


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first R channels of x (..., S, H, D) by the angles of cos and sin (..., S, R / 2)."""
    turned = 2 * cos.shape[-1]
    if turned > x.shape[-1] or cos.shape != sin.shape:
        raise InputError(
            f"cos is {tuple(cos.shape)} and sin is {tuple(sin.shape)}; "
            f"they must match, and end in at most half the head size, {x.shape[-1]}"
        )
    if turned == 0:
        return x.clone()
    cos, sin = (torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    head, rest = x[..., :turned], x[..., turned:]
    result = head * cos + rotate_half(head, interleaved) * sin
    return torch.cat((result, rest), -1) if rest.shape[-1] else result


def turned(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x (..., H, D) at `positions` (...), computed in float32. A position outside the tables is not turned."""
    inside = ((positions >= 0) & (positions < cos.shape[0]))[..., None]
    rows, wide = positions.clamp(0, cos.shape[0] - 1), torch.promote_types(x.dtype, torch.float32)
    cos, sin = torch.where(inside, cos[rows], 1).to(wide), torch.where(inside, sin[rows], 0).to(wide)
    return apply_rotary_emb_torch(x, cos, sin, interleaved).to(x.dtype)


def turned_queries(problem: Problem) -> Tensor:
    """The queries of a call on a KV cache."""
    cache, q = problem.cache, problem.q
    if cache is None or cache.rotary_cos is None or cache.rotary_sin is None or problem.seqused_k is None:
        return q
    positions = problem.seqused_k[:, None] + cache.rotary_step * torch.arange(q.shape[1], device=q.device)
    return turned(q, cache.rotary_cos, cache.rotary_sin, positions, cache.rotary_interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns x (B, S, H, D), or packed (T, H, D), by cos and sin (positions, R / 2). Differentiable in x.

    Row i of a sequence has the position i + `seqlen_offsets`, an int or (B,).
    """
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise InputError(f"x has shape {tuple(x.shape)}; it must be (B, S, H, D), or (T, H, D) with cu_seqlens")
    longest = x.shape[1] if cu_seqlens is None else max_seqlen
    if isinstance(longest, int) and not isinstance(seqlen_offsets, Tensor) and seqlen_offsets + longest > len(cos):
        raise InputError(f"cos and sin have {len(cos)} positions, but {seqlen_offsets + longest} are needed")
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = positions + (seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1], positions, right=True)
        offsets = seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        positions = torch.where(positions < cu_seqlens[-1], positions - cu_seqlens[sequence] + offsets, -1)
    result = turned(x, cos.detach(), sin.detach(), positions, interleaved)
    return _stored(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` in another order. `conjugate` turns the other way."""
    sin = -sin if conjugate else sin
    return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, in qkv (B, S, 3, H, D), or (B, S, H + 2 Hk, D) with `num_heads_q`."""
    if qkv.dim() == 5:
        num_heads_q = qkv.shape[3]
    elif num_heads_q is None:
        raise InputError(f"qkv has shape {tuple(qkv.shape)}, so num_heads_q must say how many heads are queries")
    heads = qkv.flatten(2, -2)
    key_heads = (heads.shape[2] - num_heads_q) // 2
    q, k, v = heads.split((num_heads_q, key_heads, key_heads), 2)
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    k = apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets)
    return _stored(qkv, torch.cat((q, k, v), 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in kv (B, S, 2, H, D)."""
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return _stored(kv, torch.stack((k, kv[:, :, 1]), 2))


def _stored(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into `x`. As in FlashAttention, gradients flow through what is returned."""
    if not result.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())  # autograd would refuse a leaf, or one of several views of a projection
    return result


class RotaryEmbedding(torch.nn.Module):
    """Turns `dim` channels, with the frequencies base ** (-2i / dim). `scale_base` adds xPos's decay."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        # Subclasses in other libraries fill and read the tables under these names.
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns `qkv` in place; or, given `kv`, takes the first argument as q and returns (q, kv)."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if cos is None or sin is None:
            raise InputError("seqlen_offset is a tensor, so max_seqlen must say how many positions there are")
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return frequencies(self.dim, self.base, device)

    @torch.inference_mode(False)
    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        cached = self._cos_cached
        if cached is not None and seqlen <= self._seq_len_cached and (cached.device, cached.dtype) == (device, dtype):
            return
        # A model cast to 16 bits has had its frequencies rounded.
        exact = self.inv_freq.dtype == torch.float32
        cos, sin = tables(self.inv_freq.to(device) if exact else self._compute_inv_freq(device), seqlen)
        if self.scale_base is not None:
            positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
            rates = (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim + 0.4) / 1.4
            decay = rates ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype=dtype), (sin / decay).to(dtype=dtype)
            cos, sin = cos * decay, sin * decay
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype=dtype), sin.to(dtype=dtype)
