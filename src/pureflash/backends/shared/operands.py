"""Tensors as the kernels read them: in 16-byte pieces, with adjacent channels."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Strides and head sizes are multiples of this many elements.
VECTOR = 8
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


Described = tuple[Tensor, int, Sequence[int], Sequence[int]]  # with its address, shape and strides


def fits(address: int, shape: Sequence[int], strides: Sequence[int]) -> bool:
    return strides[-1] == 1 and not ((strides[0] | strides[1] | strides[-2] | shape[-1]) % VECTOR or address % 16)


def is_aligned(x: Tensor) -> bool:
    return fits(x.data_ptr(), x.shape, x.stride())


def described(x: Tensor) -> Described:
    """`aligned(x)`, asking torch for each fact only once."""
    address, shape, strides = x.data_ptr(), x.shape, x.stride()
    return (x, address, shape, strides) if fits(address, shape, strides) else described(aligned(x))


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, gpu: int) -> Tensor:
    """`torch.empty_strided` on a CUDA device (-1: the CPU). Inductor's way to the allocator takes half the time."""
    if gpu >= 0 and gpu == torch._C._cuda_getDevice() and not torch._C._len_torch_dispatch_stack():  # no mode sees it
        return _empty_on_current_gpu(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=gpu if gpu >= 0 else "cpu")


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
