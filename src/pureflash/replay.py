"""Repeats a call that came down to one kernel launch, for tensors that differ only in their addresses.

A decode step is a few microseconds on the GPU, and its shapes stay the same from step to step, so checking and planning
it anew would cost many times that. The first call of a signature runs in full, while its launch is noted.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .backends.shared.operands import empty

MOST_SIGNATURES = 256  # for each thread; then it starts afresh


class Launch(NamedTuple):
    run: Callable[[int, Any], None]
    programs: int
    arguments: Any
    buffers: Sequence[Tensor]  # allocated for it, and not initialised; the results come first


class _Replay(NamedTuple):
    run: Callable[[int, Any], None]
    programs: int
    arguments: list[Any]  # nested lists, whose addresses are overwritten
    places: list[tuple[list[Any], int, int]]  # (list, index in it, number of the tensor)
    buffers: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replays: dict[Any, _Replay | None] = {}
        self.noted: list[Launch] | None = None


_thread = _Thread()


def note(launch: Launch) -> None:
    """A backend calls this for a launch that is all the GPU work of its call, unless it reads a copy."""
    if _thread.noted is not None:
        _thread.noted.append(launch)


def call(tensors: Sequence[Tensor | None], settings: tuple[Any, ...], in_full: Callable[[], Any]) -> Sequence[Tensor]:
    """What `in_full` returns. `tensors` and `settings` must be all that it depends on."""
    try:
        addresses = [x.data_ptr() for x in tensors if x is not None]
        layouts = [None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for x in tensors]
        signature = (settings, *layouts)
        replay = _thread.replays.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # the checks will name the bad argument
        return in_full()
    if replay is None:
        return in_full() if signature in _thread.replays else _first(signature, addresses, in_full)
    buffers = [empty(*buffer) for buffer in replay.buffers]
    addresses += [x.data_ptr() for x in buffers]
    for record, index, number in replay.places:
        record[index] = addresses[number]
    replay.run(replay.programs, replay.arguments)
    return buffers


def _first(signature: Any, addresses: list[int], in_full: Callable[[], Any]) -> Sequence[Tensor]:
    noted: list[Launch] = []
    _thread.noted = noted
    try:
        results = in_full()
    finally:
        _thread.noted = None
    # A tensor among the settings may change in place, and of tensors at one address we cannot tell which is which.
    if not any(map(torch.is_tensor, tree_leaves(signature[0]))) and len(set(addresses)) == len(addresses):
        if len(_thread.replays) >= MOST_SIGNATURES:
            _thread.replays.clear()
        whole = len(noted) == 1 and all(a is b for a, b in zip(results, noted[0].buffers, strict=False))
        _thread.replays[signature] = _prepared(noted[0], addresses) if whole else None
    return results


def _prepared(launch: Launch, addresses: list[int]) -> _Replay | None:
    numbers = {address: number for number, address in enumerate([*addresses, *(x.data_ptr() for x in launch.buffers)])}
    places: list[tuple[list[Any], int, int]] = []

    def listed(record: Sequence[Any]) -> list[Any]:
        items = [listed(item) if isinstance(item, tuple) else item for item in record]
        for index, item in enumerate(items):
            if isinstance(item, Tensor):
                places.append((items, index, numbers[item.data_ptr()]))
                items[index] = 0
        return items

    try:
        arguments = listed(launch.arguments)
    except KeyError:  # the kernel read a copy
        return None
    buffers = [(tuple(x.shape), x.stride(), x.dtype, x.device) for x in launch.buffers]
    return _Replay(launch.run, launch.programs, arguments, places, buffers)
