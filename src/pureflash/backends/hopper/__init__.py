"""The `hopper` backend: Gluon kernels for compute capability 9.0."""

from .backward_launch import backward
from .forward_launch import forward
from .refusals import refusal

__all__ = ["backward", "forward", "refusal"]
