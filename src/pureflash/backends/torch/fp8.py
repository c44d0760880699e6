"""Converts to and from FP8."""

import torch
from torch import Tensor

from ...problem import FP8, FP8_MAX


def indexable(x: Tensor) -> Tensor:
    """Not every device can index FP8."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def quantised(x: Tensor, descale: Tensor | None) -> Tensor:
    x = x.float() if descale is None else (x.float() / descale).masked_fill(x == 0, 0)
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def dequantised(x: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    factor = 1.0
    if x.is_cpu:
        x, factor = _over_256(x), 256.0
    return x.to(dtype).mul_(factor if descale is None else descale * factor)


def _over_256(x: Tensor) -> Tensor:
    """x / 256 in float16, exactly. PyTorch's own conversion is not vectorised on a CPU.

    The shift puts exponent and mantissa in place, but leaves a copy of the sign in bit 14, which must be set for NaN
    alone. Only NaN has all seven bits set, so only there does adding one to them carry into that bit.
    """
    bits = x.view(torch.int8).to(torch.int16).mul_(1 << 7)
    return bits.bitwise_xor_((bits + (1 << 7)).bitwise_and_(1 << 14)).view(torch.float16)
