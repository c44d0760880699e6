"""The `triton` backend: portable kernels for NVIDIA, AMD and Intel GPUs, with every option."""

from .host import backward, forward, refusal

__all__ = ["backward", "forward", "refusal"]
