"""Attention written out slowly from its definition. It shares no code with pureflash."""

from typing import NamedTuple

import torch


def attend(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    window=(-1, -1),
    softcap=0.0,
    slopes=None,
    sinks=None,
    mask=None,
    keep=None,
    chunk=0,
):
    """One sequence: q (Sq, H, D), k and v (Sk, Hk, D) give out (Sq, H, Dv) and lse (H, Sq), in the inputs' type.

    `mask` broadcasts to (H, Sq, Sk). `keep` multiplies the probabilities, for dropout.
    """
    len_q, heads, dim = q.shape
    len_k = k.shape[0]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k * (dim**-0.5 if scale is None else scale))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    position = torch.arange(len_q, device=q.device)[:, None] + len_k - len_q
    key = torch.arange(len_k, device=q.device)
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * (position - key).abs()).to(q.dtype)
    left, right = window[0], 0 if causal else window[1]
    seen = torch.ones_like(scores, dtype=torch.bool)
    if left >= 0:
        seen = seen & (key >= position - left)
    if right >= 0:
        seen = seen & (key <= position + right)
    if chunk:
        seen = seen & (key // chunk == position // chunk)
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        seen = seen & (mask != -torch.inf)
        scores = scores + mask.to(q.dtype)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(heads, len_q, 1)], -1)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    probabilities = scores.softmax(-1).masked_fill(empty, 0)[..., :len_k]
    if keep is not None:
        probabilities = probabilities * keep.to(q.dtype)
    return torch.einsum("hqk,khd->qhd", probabilities, v), lse


def rotate(x, cos, sin, interleaved):
    """x (..., H, D) with its first pairs of channels multiplied, as complex numbers, by cos + i sin (..., pairs)."""
    pairs = cos.shape[-1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = torch.complex(x[..., real].double(), x[..., imaginary].double())
    product = product * torch.complex(cos.double(), sin.double())[..., None, :]
    result = x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def quantise(x, descale):
    """The nearest float8_e4m3fn to x / descale, where infinity is nearest to the largest."""
    return (x.float() / descale).clamp(-448, 448).to(torch.float8_e4m3fn)


class Error(NamedTuple):
    """FlashAttention's rule: the worst error is at most `factor` times plain PyTorch's, plus a floor."""

    name: str
    ours: float
    plain: float
    factor: int
    floor: float
    largest: float  # of the exact result

    @property
    def is_small(self):
        return self.ours <= self.factor * self.plain + self.floor


def error(name, ours, exact, plain, factor, dtype):
    """`plain` is PyTorch's result in `dtype`."""
    assert ours.shape == exact.shape, f"{name} has shape {ours.shape}, not {exact.shape}"
    finite = exact.isfinite()
    sizes = torch.stack([ours.double() - exact, (plain.double() - exact).nan_to_num(0, 0, 0), exact]).where(finite, 0)
    sizes = torch.cat([sizes.abs(), (~finite & (ours != exact))[None]]).reshape(4, exact.numel())
    worst, worst_plain, largest, differs = sizes.amax(1).tolist() if exact.numel() else (0,) * 4
    assert not differs, f"{name} differs where it should be infinite"
    return Error(name, worst, worst_plain, factor, _floor(ours.dtype, dtype, largest), largest)


def assert_small(*errors):
    large = [f"{e.name}: error {e.ours:.3g}, plain PyTorch's {e.plain:.3g}" for e in errors if not e.is_small]
    assert not large, "; ".join(large)


def assert_close(name, ours, exact, plain, factor, dtype):
    assert_small(error(name, ours, exact, plain, factor, dtype))


def _floor(result_dtype, input_dtype, largest):
    if result_dtype.itemsize == 2:
        return torch.finfo(result_dtype).eps / 2 * largest + 1e-5  # one rounding, as in FlashAttention-3's tests
    if input_dtype.itemsize == 2:
        return 1e-4 + 1e-6 * largest  # the LSE: for these types PyTorch's CPU kernel takes exponentials to 1e-4
    return (1e-5 if input_dtype == torch.float32 else 1e-13) * max(largest, 1)
