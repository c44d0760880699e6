"""Tensors as the kernels read them: in 16-byte pieces, with adjacent channels."""

import torch
from torch import Tensor

# Strides and head sizes are multiples of this many elements.
VECTOR = 8


def is_aligned(x: Tensor) -> bool:
    strides = x.stride()
    return strides[-1] == 1 and not (
        (strides[0] | strides[1] | strides[-2] | x.shape[-1]) % VECTOR or x.data_ptr() % 16
    )


def aligned(x: Tensor) -> Tensor:
    """`x` itself if the kernels can read it. Otherwise a copy, with zero channels added up to a multiple of VECTOR."""
    if is_aligned(x):
        return x
    dim = x.shape[-1]
    copy = x.new_zeros((*x.shape[:-1], -(-dim // VECTOR) * VECTOR))
    copy[..., :dim] = x
    return copy


def trimmed(x: Tensor, dim: int) -> Tensor:
    """A result without the channels that `aligned` added."""
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)


def block_dim(dim: int, least: int) -> int:
    """The power of two that holds `dim` channels."""
    return max(1 << (dim - 1).bit_length(), least)
