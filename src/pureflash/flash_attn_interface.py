"""What `flash_attn.flash_attn_interface` holds: the public functions, and the private ones that other libraries call.

The private ones are the raw ops with their arguments in another order.
"""

import torch
from torch import Tensor

from . import raw
from .conventions import PADDING
from .errors import InputError
from .fa2 import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .kvcache import MAX_SPLITS, flash_attn_with_kvcache

__all__ = [
    "USE_TRITON_ROCM",
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False


def _get_block_size_n(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The width of the key blocks whose maxima scale S_dmask."""
    return PADDING


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> raw.Results:
    scores = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap
    return raw.fwd(q, k, v, None, alibi_slopes, *scores, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> raw.Results:
    if not 0 <= num_splits <= MAX_SPLITS:  # a hint that may change only the rounding
        raise InputError(f"num_splits is {num_splits}; it must be 0 (automatic) to {MAX_SPLITS}")
    keys = seqused_k, leftpad_k, block_table, alibi_slopes, max_seqlen_q, max_seqlen_k
    scores = dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap
    arguments = q, k, v, cu_seqlens_q, cu_seqlens_k, None, *keys, *scores, return_softmax
    return raw.varlen_fwd(*arguments)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    scores = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap
    return raw.bwd(dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, *scores, deterministic, None, rng_state)[
        3
    ]


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    tensors = dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, dq, dk, dv, alibi_slopes
    scores = dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap
    return raw.varlen_bwd(*tensors, max_seqlen_q, max_seqlen_k, *scores, deterministic, None, rng_state)[3]


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
