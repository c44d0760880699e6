"""What `torch.func` needs beside the custom ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def differentiating() -> bool:
    """Whether `grad`, `vjp` or forward mode transforms this call. The last would take the bare op for a constant."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    return any(layer.key().name in ("Grad", "Jvp") for layer in torch._C._functorch.get_interpreter_stack() or ())


def one_by_one(op: Callable[..., list[Tensor]]) -> Callable[..., tuple[list[Tensor], list[int]]]:
    """A `vmap` rule that calls the op for each entry. torch has its own only for a fixed number of results."""

    def rule(info: Any, axes: tuple[int | None, ...], *fields: Any) -> tuple[list[Tensor], list[int]]:
        results = (
            op(*(x if axis is None else x.select(axis, n) for x, axis in zip(fields, axes, strict=True)))
            for n in range(info.batch_size)
        )
        stacked = [torch.stack(parts) for parts in zip(*results, strict=True)]
        return stacked, [0] * len(stacked)

    return rule


class Final(torch.autograd.Function):
    """(gradient, what it depends on...) gives the gradient. With `once_differentiable` its own would silently be 0."""

    generate_vmap_rule = True
    forward = staticmethod(lambda gradient, *sources: gradient.view_as(gradient))
    setup_context = staticmethod(lambda ctx, inputs, output: None)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("pureflash's attention has no second derivative")
