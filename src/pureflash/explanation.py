"""Tells which backend would serve a call, by making the call and stopping it where it reaches `dispatch`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import dispatch
from .errors import InputError
from .fa2 import flash_attn_func
from .problem import Problem, Upstream


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reasons: dict[str, str]  # why each faster backend does not serve the call
    build_failure: str | None  # why `backend` could not build the kernel of an earlier call; this one may fail alike

    def __str__(self) -> str:
        lines = [self.backend, *(f"  not {name}: {reason}" for name, reason in self.reasons.items())]
        return "\n".join(lines + [f"  but an earlier call fell back: {self.build_failure}"] * bool(self.build_failure))


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """A pass that the call does not have is None."""

    forward: Choice | None
    backward: Choice | None

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {choice}" for name, choice in vars(self).items() if choice is not None)


def explain(*args: Any, function: Callable[..., Any] = flash_attn_func, **kwargs: Any) -> Explanation:
    """Which backend would serve `function(*args, **kwargs)`, and why not the faster ones.

    `function` is any of pureflash's, or anything that calls one: it runs up to its first attention call, which is
    checked, and raises what it would raise, but is neither compiled nor launched. The backward pass is explained too if
    that call would record a gradient.
    """
    if args and callable(args[0]):
        raise InputError("explain takes the call's own arguments; name what is called with function=...")
    try:
        with _generators_kept(args, kwargs), torch.compiler.set_stance("force_eager"), dispatch.stopping():
            function(*args, **kwargs)
    except dispatch.Stopped as stop:
        problem, upstream = stop.args
    else:
        name = getattr(function, "__name__", type(function).__name__)
        raise InputError(f"{name} returned without giving a backend any attention call; meta tensors reach none")
    if upstream is not None:
        return Explanation(None, _choice(problem, upstream))
    return Explanation(_choice(problem, None), _choice(problem, _upstream(problem)) if _trains(problem) else None)


def _generators_kept(*arguments: Any) -> contextlib.AbstractContextManager[None]:
    """Dropout draws its seeds before the call is stopped."""
    gpus = [x.device for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and not (x.is_cpu or x.is_meta)]
    return torch.random.fork_rng(set(gpus), device_type=gpus[0].type if gpus else "cpu")


def _choice(problem: Problem, upstream: Upstream | None) -> Choice:
    name, reasons = dispatch.choose(problem, upstream)
    return Choice(name, reasons, dispatch.build_failures.get(name))


def _trains(problem: Problem) -> bool:
    has_backward = problem.cache is None and problem.block_table is None
    return has_backward and torch.is_grad_enabled() and any(map(_is_trained, problem))


def _is_trained(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _upstream(problem: Problem) -> Upstream:
    """For a loss that depends on the output alone."""
    out = problem.q.new_empty(problem.out_shape())
    lse = problem.q.new_empty(problem.lse_shape(), dtype=problem.lse_dtype())
    return Upstream(out, lse, out, None, _is_trained(problem.mask), _is_trained(problem.sinks))
