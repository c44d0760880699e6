"""Rotary position embeddings, with FlashAttention's interface. They are plain torch operators, for any device."""

import torch
from torch import Tensor

from . import checks
from .blame import blaming
from .errors import InputError
from .problem import MAX_ROWS

_QKV, _KV = "(B, S, 3, H, D), or (B, S, H + 2 Hk, D) with num_heads_q", "(B, S, 2, H, D)"


def frequencies(dim: int, base: float, device: torch.device | str | None) -> Tensor:
    """The angle by which each of dim / 2 pairs turns from one position to the next, in float32."""
    return 1 / base ** (torch.arange(0, dim, 2, device=device, dtype=torch.float32) / dim)


def tables(steps: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """cos and sin (length, pairs), for the `frequencies` steps."""
    angles = torch.arange(length, device=steps.device, dtype=torch.float32)[:, None] * steps
    return angles.cos(), angles.sin()


@blaming
def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    _check_floats("x", x, checks.RANKS[1:], "(..., D)")
    if x.shape[-1] % 2:
        raise InputError(f"x has shape {tuple(x.shape)}; it must end in an even number of channels")
    return _right_angle(x, interleaved)


@blaming
def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first R channels of x (..., S, H, D) by the angles of cos and sin (..., S, R / 2)."""
    _check_floats("x", x, checks.RANKS[2:], "(..., S, H, D)")
    _check_tables(cos, sin, x, checks.RANKS[1 : x.dim()])
    if any(size not in (1, rows) for size, rows in zip(reversed(cos.shape[:-1]), reversed(x.shape[:-2]), strict=False)):
        raise InputError(f"cos has shape {tuple(cos.shape)}; its rows must broadcast to x's, {tuple(x.shape[:-2])}")
    return _by_angles(x, cos, sin, interleaved)


def _right_angle(x: Tensor, interleaved: bool) -> Tensor:
    axis, pairs = -1 if interleaved else -2, x.shape[-1] // 2
    first, second = x.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def _by_angles(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    channels = 2 * cos.shape[-1]
    if channels == 0:
        return x.clone()
    cos, sin = (torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    head, rest = x[..., :channels], x[..., channels:]
    result = head * cos + _right_angle(head, interleaved) * sin
    return torch.cat((result, rest), -1) if rest.shape[-1] else result


def turned(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x (..., H, D) at `positions` (...), computed in float32. A position outside the tables is not turned."""
    inside = ((positions >= 0) & (positions < cos.shape[0]))[..., None]
    rows, wide = positions.clamp(0, cos.shape[0] - 1), torch.promote_types(x.dtype, torch.float32)
    cos, sin = torch.where(inside, cos[rows], 1).to(wide), torch.where(inside, sin[rows], 0).to(wide)
    return _by_angles(x, cos, sin, interleaved).to(x.dtype)


@blaming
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
    _check_floats("x", x, (4 if cu_seqlens is None else 3,), "(B, S, H, D), or (T, H, D) with cu_seqlens")
    _check_tables(cos, sin, x)
    result = _turned_from(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen)
    return _stored(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


@blaming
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


@blaming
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
    _check_floats("qkv", qkv, (4, 5), _QKV)
    heads = qkv.flatten(2, -2)
    q, k, v = heads.split(checks.heads_of_qkv(qkv, num_heads_q), 2)
    _check_tables(cos, sin, qkv)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    _check_tables(cos_k, sin_k, qkv, names=("cos_k", "sin_k"))
    q = _turned_from(q, cos, sin, interleaved, seqlen_offsets)
    k = _turned_from(k, cos_k, sin_k, interleaved, seqlen_offsets)
    return _stored(qkv, torch.cat((q, k, v), 2).view(qkv.shape))


@blaming
def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in kv (B, S, 2, H, D)."""
    _check_floats("kv", kv, (5,), _KV)
    k, v = checks.unstacked("kv", kv, 5, 2)
    _check_tables(cos, sin, kv)
    return _stored(kv, torch.stack((_turned_from(k, cos, sin, interleaved, seqlen_offsets), v), 2))


def _check_floats(name: str, x: Tensor, ranks: tuple[int, ...], axes: str) -> None:
    checks.dense(name, x, ranks, axes)
    checks.tensor(name, x, checks.FLOATS, x.device)


def _check_tables(
    cos: Tensor, sin: Tensor, x: Tensor, ranks: tuple[int, ...] = (2,), names: tuple[str, str] = ("cos", "sin")
) -> None:
    for name, table in zip(names, (cos, sin), strict=True):
        checks.dense(name, table, ranks, "(positions, pairs)")
        checks.tensor(name, table, checks.FLOATS, x.device)
    if 2 * cos.shape[-1] > x.shape[-1] or cos.shape != sin.shape:
        raise InputError(
            f"{names[0]} is {tuple(cos.shape)} and {names[1]} is {tuple(sin.shape)}; "
            f"they must match, and end in at most half the head size, {x.shape[-1]}"
        )


def _turned_from(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    batch, longest = x.shape[0], x.shape[1] if cu_seqlens is None else max_seqlen
    if cu_seqlens is not None:
        checks.dense("cu_seqlens", cu_seqlens, (1,), "(B + 1,)")
        checks.tensor("cu_seqlens", cu_seqlens, checks.INDICES, x.device)
        if (batch := cu_seqlens.shape[0] - 1) < (1 if x.shape[0] else 0):
            raise InputError("cu_seqlens holds no sequence; it must be (B + 1,), offsets from 0")
    least = min(x.shape[-3], 1)
    if isinstance(offsets, Tensor):
        checks.tensor("seqlen_offsets", offsets, checks.INDICES, x.device)
        checks.shaped("seqlen_offsets", offsets, (batch,), offsets.dtype, x.device)
        needed = least
    else:
        offsets = checks.length("seqlen_offsets", offsets)
        needed = offsets + (longest if isinstance(longest, int) else least)
    if needed > cos.shape[0]:
        raise InputError(f"cos and sin have {cos.shape[0]} positions, but {needed} are needed, with seqlen_offsets")
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = positions + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1], positions, right=True)
        first = offsets[sequence] if isinstance(offsets, Tensor) else offsets
        positions = torch.where(positions < cu_seqlens[-1], positions - cu_seqlens[sequence] + first, -1)
    return turned(x, cos.detach(), sin.detach(), positions, interleaved)


def _stored(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into `x`. As in FlashAttention, gradients flow through what is returned."""
    if not result.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())  # autograd would refuse a leaf, or one of several views of a projection
    return result


class RotaryEmbedding(torch.nn.Module):
    """Turns `dim` channels, with the frequencies base ** (-2i / dim). `scale_base` adds xPos's decay."""

    inv_freq: Tensor

    @blaming
    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        channels, base = checks.number("dim", dim), checks.number("base", base)
        scale_base = None if scale_base is None else checks.number("scale_base", scale_base)
        if channels % 2 or not 0 <= channels <= MAX_ROWS or base <= 0 or scale_base == 0:
            raise InputError(
                f"dim is {dim}, base is {base} and scale_base is {scale_base}; "
                "they must be an even count of channels, positive, and not 0"
            )
        self.dim, self.base, self.interleaved, self.scale_base = int(channels), base, bool(interleaved), scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        # Subclasses in other libraries fill and read the tables under these names.
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    @blaming
    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns `qkv` in place; or, given `kv`, takes the first argument as q and returns (q, kv)."""
        _check_floats("qkv", qkv, (4, 5) if kv is None else (4,), f"{_QKV}; or (B, S, H, D) with kv")
        if kv is not None:
            _check_floats("kv", kv, (5,), _KV)
            checks.shaped("kv", kv, (qkv.shape[0], kv.shape[1], 2, kv.shape[3], qkv.shape[3]), kv.dtype, qkv.device)
        if self.dim > qkv.shape[-1]:
            raise InputError(f"qkv has head size {qkv.shape[-1]}; it must be at least the module's dim, {self.dim}")
        needed = 0 if max_seqlen is None else max(checks.length("max_seqlen", max_seqlen), 1)
        if not isinstance(seqlen_offset, Tensor):
            rows = max(qkv.shape[1], 1 if kv is None else kv.shape[1])
            needed = max(needed, rows + checks.length("seqlen_offset", seqlen_offset))
        if needed:
            self._update_cos_sin_cache(needed, qkv.device, qkv.dtype)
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
