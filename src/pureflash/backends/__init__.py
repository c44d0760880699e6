"""The backends. Here the names `torch` and `triton` are the subpackages, once those are imported."""

from typing import Protocol

from torch import Tensor

from ..problem import Gradients, Problem, Upstream

NAMES = ("hopper", "triton", "torch")  # fastest first


class Backend(Protocol):
    """What each backend's package exports. Only `torch` is given an empty q or k."""

    def refusal(self, problem: Problem, upstream: Upstream | None) -> str | None:
        """Why it does not take this call (the backward pass, if `upstream` is given), or None if it does."""

    def forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Contiguous (out, lse). A row with no key has out 0 and lse -inf."""

    def backward(self, problem: Problem, upstream: Upstream) -> Gradients: ...
