"""PyTorch's `scaled_dot_product_attention`, as views of its tensors round one `flash_attn_func`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import checks
from .errors import InputError
from .fa2 import flash_attn_func
from .replay import repeated


@repeated(differentiable=True)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention of query (..., H, Sq, D) over key (..., Hk, Sk, D) and value (..., Hk, Sk, Dv), as in PyTorch.

    `is_causal` lets query i see the keys 0 to i, whatever the lengths. The leading axes broadcast; with `enable_gqa`,
    Hk may be any divisor of H. Returns (..., H, Sq, Dv), with the heads of a query adjacent in memory.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join(type(x).__name__ for x in (query, key, value))
        raise InputError(f"query, key and value must be tensors, not {kinds}")
    if query.is_nested or key.is_nested or value.is_nested:
        raise InputError("query, key or value is nested; give the values() and offsets() to flash_attn_varlen_func")
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    lower_right = False
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # importing it would take a second
        lower_right = _is_lower_right(attn_mask, is_causal, (*q_shape[-2:-1], *k_shape[-2:-1]))
        attn_mask, is_causal = None, not lower_right

    # A view costs the host a microsecond, so the two common ranks get by with one for each tensor.
    rank, out_shape = len(q_shape), None
    alike = (
        rank == len(k_shape) > 2 and q_shape[0] == k_shape[0] and (k_shape == v_shape or k_shape[:-1] == v_shape[:-1])
    )
    if alike and rank == 3 and attn_mask is None:
        q, k, v = query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2)
    else:
        if not (
            alike
            and rank == 4
            and (
                q_shape[1] == k_shape[1]
                or k_shape[1] == 1
                or (enable_gqa and k_shape[1] and q_shape[1] % k_shape[1] == 0)
            )
            and (attn_mask is None or not is_causal or q_shape[2] >= k_shape[2])  # else it is cut, so check it first
        ):
            query, key, value, attn_mask, out_shape = _broadcast(query, key, value, attn_mask, enable_gqa)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    # FlashAttention lines the last query up with the last key, and PyTorch the first with the first.
    causal, window = is_causal or lower_right, (-1, -1)
    if is_causal and (len_q := q_shape[-2]) != (len_k := k_shape[-2]):
        if len_q > len_k:
            causal, window = False, (-1, len_q - len_k)
        else:
            k, v = k.narrow(1, 0, len_q), v.narrow(1, 0, len_q)
            attn_mask = None if attn_mask is None else attn_mask[..., :len_q]

    if dropout_p == 1:  # which FlashAttention refuses
        out = flash_attn_func(q, k, v, 0.0, scale, causal, window, attn_mask=attn_mask) * 0
    else:
        out = flash_attn_func(q, k, v, dropout_p, scale, causal, window, attn_mask=attn_mask)
    if out_shape is not None:
        return out.transpose(1, 2).view(out_shape)
    return out.transpose(1, 2) if rank == 4 else out.squeeze(2)


def _is_lower_right(bias: Any, is_causal: bool, lengths: tuple[int, ...]) -> bool:
    """Otherwise PyTorch takes the bias for `is_causal`, and does not look at its lengths."""
    if is_causal:
        raise InputError("attn_mask is a CausalBias and is_causal is set; pass only one")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return False
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise InputError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}); "
            f"query and key have the lengths {lengths}"
        )
    return True


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """The tensors with one batch axis, key and value with the same heads, and the shape of the result."""
    scores = _scores_shape(query.shape, key.shape, value.shape, enable_gqa)
    out_shape = (*scores[:-1], value.shape[-1])
    if mask is not None:
        checks.tensor("attn_mask", mask, (torch.bool, *checks.FLOATS), query.device)
        if mask.dim() > len(scores) or _common(mask.shape, scores) != scores:
            raise InputError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to {scores}")
        mask = mask.view((1,) * (len(scores) - mask.dim()) + tuple(mask.shape))
    if len(scores) < 4 and not enable_gqa:  # as a batch with one head, the result is contiguous, like PyTorch's
        query, key, value = query.unsqueeze(-3), key.unsqueeze(-3), value.unsqueeze(-3)
        mask, scores = None if mask is None else mask.unsqueeze(-3), (*scores[:-2], 1, *scores[-2:])

    batch, heads = scores[:-3], scores[-3]
    key_heads = _heads(key.shape) if _heads(key.shape) == _heads(value.shape) else heads
    query, key, value = _merged(query, batch, heads), _merged(key, batch, key_heads), _merged(value, batch, key_heads)
    if mask is not None:
        mask = _merged(mask, mask.shape[:-3] if math.prod(mask.shape[:-3]) == 1 else batch, mask.shape[-3])
    return query, key, value, mask, out_shape


def _scores_shape(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> tuple[int, ...]:
    rule = None
    if min(len(q), len(k), len(v)) < 2:
        rule = "each must end in (length, head size)"
    elif k[-2] != v[-2]:
        rule = "key and value must have the same length, their last axis but one"
    elif enable_gqa and min(len(q), len(k), len(v)) < 3:
        rule = "with enable_gqa each must end in (heads, length, head size)"
    elif enable_gqa and not (k[-3] and v[-3] and q[-3] % k[-3] == q[-3] % v[-3] == 0):
        rule = "the heads of key and value must divide those of query"
    else:
        leading = _common(q[:-2], *((*x[:-3], 1) if enable_gqa else x[:-2] for x in (k, v)))
        if leading is not None:
            return (*leading, q[-2], k[-2])
        rule = "all but their last two axes must broadcast" + ("" if enable_gqa else ", or for heads set enable_gqa")
    raise InputError(f"query, key and value have the shapes {tuple(q)}, {tuple(k)} and {tuple(v)}; {rule}")


def _common(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    if all(shape == shapes[0] for shape in shapes):  # torch is slow to say so
        return tuple(shapes[0])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        return None


def _heads(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _merged(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """(batch, heads, rows, columns), with each of x's heads repeated in place. A view wherever strides can say that."""
    own, matrix = _heads(x.shape), x.shape[-2:]
    if x.shape[:-2] != (*batch, heads):
        x = x.unsqueeze(-3).expand(*batch, own, heads // own if own else 1, *matrix)
    return x.reshape(math.prod(batch), heads, *matrix)
