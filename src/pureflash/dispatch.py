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
from .problem import Gradients, Problem, Upstream, varies

Ranking = dict[str, str | None]  # every backend, fastest first, with the reason if it is not to be asked

_FOR_THE_PROCESS = os.environ.get("PUREFLASH_BACKEND", "")


class _Forced(threading.local):
    def __init__(self) -> None:
        self.backend = _FOR_THE_PROCESS  # torch.compile would read a class attribute, not this thread's value
        self.stops = False


class Stopped(Exception):
    """Ends a call that `stopping` met. Its arguments are the `Problem` and the `Upstream` or None."""


forced = _Forced()
_reported: set[str] = set()
recorders: list[list[str]] = []
build_failures: dict[str, str] = {}  # the latest of each backend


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


@contextlib.contextmanager
def stopping() -> Iterator[None]:
    """Meanwhile this thread's calls raise `Stopped`, once they are checked and before any backend sees them."""
    with recording():  # which closes the ways round this module
        forced.stops = True
        try:
            yield
        finally:
            forced.stops = False


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    return _serve(problem, None)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    if problem.block_table is not None:
        raise InputError("attention with a block_table has no backward pass; gather the keys and values to train")
    return _serve(problem, upstream)


def choose(problem: Problem, upstream: Upstream | None) -> tuple[str, dict[str, str]]:
    """The backend that would be given the call, and why each faster one would not. Nothing is launched."""
    name, _, reasons = _offer(problem, upstream, [], False)
    return name, reasons


def _serve(problem: Problem, upstream: Upstream | None) -> Any:
    """Runs the forward pass, or with `upstream` the backward pass."""
    if recorders and forced.stops:
        raise Stopped(problem, upstream)
    failed: list[str] = []
    name, result, reasons = _offer(problem, upstream, failed, True)
    if failed:
        build_failures[failed[0]] = reasons[failed[0]]
        _warn_once(failed[0], reasons[failed[0]], name)
    for names in recorders:
        names.append(name)
    return result


def _offer(
    problem: Problem, upstream: Upstream | None, failed: list[str], run: bool
) -> tuple[str, Any, dict[str, str]]:
    """The first backend that takes the call, its result if `run`, and the reasons of those before it.

    Those that could not be built are added to `failed`.
    """
    reasons: dict[str, str] = {}
    for name, reason in _candidates(problem, upstream).items():
        if reason is None:
            try:
                module = _load(name)
                if isinstance(module, str):
                    raise BuildError(module)
                reason = module.refusal(problem, upstream)
                if reason is None:
                    if not run:
                        return name, None, reasons
                    result = module.forward(problem) if upstream is None else module.backward(problem, upstream)
                    return name, result, reasons
            except BuildError as error:
                if problem.backend:
                    raise BuildError(f"the {name} backend is forced, but {error}") from error
                failed.append(name)
                reason = str(error)
        reasons[name] = reason
    raise BackendError(
        f"the {problem.backend} backend is forced but cannot serve this call: {reasons[problem.backend]}"
    )


def _candidates(problem: Problem, upstream: Upstream | None) -> Ranking:
    device = problem.q.device
    ranking = _ranking(device, problem.backend)
    if problem.k.numel() == 0 or problem.q.numel() == 0:
        return _only("torch", "the call is empty, so there is nothing for a kernel to do")
    if problem.backend or ranking["triton"]:
        return ranking
    if ranking["hopper"] is None:
        if problem.q.dtype == torch.float32 and _is_wide_and_dense(problem):
            return ranking | {"triton": "above head size 128 its float32 products are slower than PyTorch's"}
        if upstream is None and problem.is_decoding and not problem.is_wide_prefix:
            return ranking | {"hopper": "a few queries read many keys, and the triton backend has the decode kernel"}
        if problem.is_short:
            return ranking | {"hopper": "it would pad many short sequences to whole tiles"}
        if upstream is not None and problem.has_few_queries:
            return ranking | {"hopper": "it would pad a few queries to a whole block for each tile of keys"}
        is_bias = problem.mask is not None and problem.mask.dtype != torch.bool and varies(problem.mask)[2]
        if is_bias and (upstream is None or problem.q.shape[-1] <= 64):
            return ranking | {"hopper": "the triton backend reads an additive mask of many rows faster"}
    elif not devices.is_hopper(device):
        from .backends.torch import is_one_fused_call

        if is_one_fused_call(problem, upstream):
            return ranking | {"triton": "its tiles were never timed on this GPU, and PyTorch has a kernel for the call"}
    return ranking


def _is_wide_and_dense(problem: Problem) -> bool:
    dense = problem.cu_seqlens_q is None and problem.cache is None and not problem.is_decoding
    return dense and max(problem.q.shape[-1], problem.v.shape[-1]) > 128


@functools.cache
def _ranking(device: torch.device, only: str) -> Ranking:
    if not only:
        ranking = {name: devices.device_refusal(name, device) for name in NAMES}
        if devices.gpu(device) is None:
            ranking["triton"] = ranking["triton"] or "without a GPU it runs in Triton's interpreter, and only if forced"
        return ranking
    if only not in NAMES:
        raise InputError(f"PUREFLASH_BACKEND is {only!r}; it must be unset or one of {', '.join(NAMES)}")
    if reason := devices.device_refusal(only, device):
        raise BackendError(f"the {only} backend is forced but cannot serve this call: {reason}")
    return _only(only, f"the {only} backend is forced")


def _only(chosen: str, reason: str) -> Ranking:
    return {name: None if name == chosen else reason for name in NAMES}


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
