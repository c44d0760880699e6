"""The attention function that diffusers calls. It means what its "native" one does, on (batch, length, heads, size).

diffusers silently drops the arguments that this signature does not name.
"""

from typing import Any

from torch import Tensor

from ..errors import InputError
from ..fa2 import flash_attn_func
from ..sdpa import scaled_dot_product_attention


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """`window_size` and `return_lse` are as in diffusers' "flash". Fewer key heads work without `enable_gqa` too."""
    if _parallel_config is not None:
        raise InputError('the "pureflash" backend has no context parallelism; use "flash" or "flash_hub" on pureflash')
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):  # each sequence's padding
        attn_mask = attn_mask[:, None, None]
    if is_causal and query.shape[1] != key.shape[1]:  # "native" lines up the first rows, and "flash" the last
        if return_lse or tuple(window_size) != (-1, -1):
            raise InputError("with is_causal, window_size and return_lse need as many queries as keys")
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out = scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)
    return flash_attn_func(
        query, key, value, dropout_p, scale, is_causal, window_size, attn_mask=attn_mask, return_lse=return_lse
    )
