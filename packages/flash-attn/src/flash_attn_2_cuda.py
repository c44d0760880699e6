"""The positional ops of FlashAttention-2's extension module. The packed ones take their buffers before the offsets."""

from typing import Any

from torch import Tensor

from pureflash import bwd, fwd, fwd_kvcache, raw

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]

_AFTER_OFFSETS = 15  # arguments of `varlen_fwd`; newer callers add `num_splits`, a hint that changes only rounding


def varlen_fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, cu_q: Tensor, cu_k: Tensor, *rest: Any) -> Any:
    return raw.varlen_fwd(q, k, v, cu_q, cu_k, out, *rest[:_AFTER_OFFSETS])


def varlen_bwd(*arguments: Any) -> Any:
    return raw.varlen_bwd(*arguments[:6], *arguments[9:11], *arguments[6:9], *arguments[11:])
