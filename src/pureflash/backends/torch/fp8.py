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


def widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x / `unit(x.device)`, exactly."""
    if not x.is_cpu:
        return x.to(dtype)
    # PyTorch's conversion is not vectorised on a CPU, so we move the bits into a float16. The shift leaves a copy of
    # the sign in bit 14, which must be set for NaN alone: the one number whose seven bits carry into it on adding 1.
    bits = x.view(torch.int8).to(torch.int16).mul_(1 << 7)
    bits ^= (bits + (1 << 7)).bitwise_and_(1 << 14)
    return bits.view(torch.float16).to(dtype)


def unit(device: torch.device) -> float:
    """The exponent's bias is 8 more in float16 than in FP8."""
    return 256.0 if device.type == "cpu" else 1.0
