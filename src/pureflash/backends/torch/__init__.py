"""The `torch` backend: PyTorch's own operators, on any device, in memory that is linear in the length."""

from .host import backward, forward, is_one_fused_call, probabilities, refusal

__all__ = ["backward", "forward", "is_one_fused_call", "probabilities", "refusal"]
