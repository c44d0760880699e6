"""Gives each call to the fastest backend that takes it, or to the forced one."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from .backends import NAMES, Backend, devices
from .errors import BackendError, BuildError, FallbackWarning, InputError
from .problem import Gradients, Problem, Upstream

_FOR_THE_PROCESS = os.environ.get("PUREFLASH_BACKEND", "")


class _Forced(threading.local):
    def __init__(self) -> None:
        self.backend = _FOR_THE_PROCESS  # torch.compile would read a class attribute, not this thread's value


forced = _Forced()
_SHORT = 32  # queries of a sequence, on average
_reported: set[str] = set()
recorders: list[list[str]] = []


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces "hopper", "triton" or "torch" for this thread's calls, and for their backward passes.

    A call that the backend cannot serve raises `BackendError` with the reason.
    """
    if name not in NAMES:
        raise InputError(f"the backend is {name!r}; it must be one of {', '.join(NAMES)}")
    outer = forced.backend
    forced.backend = name
    try:
        yield
    finally:
        forced.backend = outer


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """Lists the backends that serve calls meanwhile, in any thread."""
    names: list[str] = []
    recorders.append(names)
    try:
        yield names
    finally:
        recorders[:] = [other for other in recorders if other is not names]


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    return _serve(problem, None)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    if problem.block_table is not None:
        raise InputError("attention with a block_table has no backward pass; gather the keys and values to train")
    return _serve(problem, upstream)


def _serve(problem: Problem, upstream: Upstream | None) -> Any:
    """Runs the forward pass, or with `upstream` the backward pass."""
    failures = []
    for name in _candidates(problem, upstream):
        try:
            module = _load(name)
            if isinstance(module, str):
                raise BuildError(module)
            reason = module.refusal(problem, upstream)
            if reason is None:
                result = module.forward(problem) if upstream is None else module.backward(problem, upstream)
                break
        except BuildError as error:
            if problem.backend:
                raise BuildError(f"the {name} backend is forced, but {error}") from error
            failures.append((name, str(error)))
    else:
        raise BackendError(f"the {name} backend is forced but cannot serve this call: {reason}")
    if failures:
        _warn_once(*failures[0], name)
    for names in recorders:
        names.append(name)
    return result


def _candidates(problem: Problem, upstream: Upstream | None) -> tuple[str, ...]:
    device = problem.q.device
    names = _ranking(device, problem.backend)
    if problem.k.numel() == 0 or problem.q.numel() == 0:
        return ("torch",)  # there is nothing for a kernel to do
    if len(names) == len(NAMES):
        # The portable backend has the decode kernel. And Hopper's backward pads each sequence to a tile, in float32.
        slower = problem.is_decoding if upstream is None else problem.lse_shape()[-1] < _SHORT * _sharing_rows(problem)
        return NAMES[1:] if slower else NAMES
    if names == NAMES[1:] and not devices.is_hopper(device):
        # Our tiles were timed on no other GPU, and PyTorch's own kernels were.
        from .backends.torch import is_one_fused_call

        if is_one_fused_call(problem, upstream):
            return ("torch",)
    return names


def _sharing_rows(problem: Problem) -> int:
    return 1 if problem.cu_seqlens_q is None else problem.batch()


@functools.cache
def _ranking(device: torch.device, only: str) -> tuple[str, ...]:
    if not only:
        return tuple(n for n in NAMES if not devices.device_refusal(n, device)) if devices.gpu(device) else ("torch",)
    if only not in NAMES:
        raise InputError(f"PUREFLASH_BACKEND is {only!r}; it must be unset or one of {', '.join(NAMES)}")
    if reason := devices.device_refusal(only, device):
        raise BackendError(f"the {only} backend is forced but cannot serve this call: {reason}")
    return (only,)


@functools.cache
def _load(name: str) -> Backend | str:
    """The backend, or why it does not import."""
    try:
        return cast(Backend, importlib.import_module(f".backends.{name}", __package__))
    except Exception as error:
        if name == "torch" or isinstance(error, MemoryError):
            raise
        return f"Triton is missing or is not one of 3.4 to 3.9 ({type(error).__name__}: {error})"


def _warn_once(failed: str, cause: str, serving: str) -> None:
    if cause not in _reported:
        # Recorded afterwards, so that where warnings are errors every such call fails.
        warnings.warn(f"pureflash uses its {serving} backend in place of {failed}: {cause}", FallbackWarning, 2)
        _reported.add(cause)
