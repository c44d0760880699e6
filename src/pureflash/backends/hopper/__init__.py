"""The `hopper` backend: Gluon kernels for compute capability 9.0."""

from .host import backward, forward, refusal

__all__ = ["backward", "forward", "refusal"]
