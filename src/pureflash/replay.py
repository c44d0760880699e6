"""Repeats a call that came down to kernel launches alone, for tensors that differ only in their addresses.

A decode step is a few microseconds on the GPU, and its shapes stay the same from step to step, so checking and planning
it anew would cost many times that. The first call of a signature runs in full, while its launches are noted.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .backends.shared.operands import empty

MOST_SIGNATURES = 256  # then a table starts afresh


class Launch(NamedTuple):
    run: Callable[[int, Any], None]
    programs: int
    arguments: Any
    buffers: Sequence[Tensor]  # allocated for it, and not initialised; the results come first


# A backend's launch for dense (q, k, v, q's shape, k's and v's) of any lengths; None for tensors that it cannot read.
Route = Callable[[Tensor, Tensor, Tensor, Sequence[int], Sequence[int]], tuple[Tensor, Tensor] | None]


class _Replay(NamedTuple):
    steps: list[tuple[Callable[[int, Any], None], int, list[Any]]]  # the arguments' addresses are overwritten
    places: list[tuple[list[Any], int, int]]  # (list, index in it, number of the tensor)
    buffers: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int]]
    aliases: list[tuple[int, int]]  # numbers of tensors that had one address, so that we cannot tell them apart


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replays: dict[Any, _Replay | None] = {}
        self.noted: list[Any] | None = None


_thread = _Thread()


def note(way: Launch | Route) -> None:
    """A backend tells how to repeat its call: by a `Launch` for a KV cache, by a `Route` for a plain dense one."""
    if _thread.noted is not None:
        _thread.noted.append(way)


@contextlib.contextmanager
def noting() -> Iterator[list[Any]]:
    _thread.noted = []
    try:
        yield _thread.noted
    finally:
        _thread.noted = None


def is_constant(settings: tuple[Any, ...]) -> bool:
    """A tensor among them may change in place."""
    return not any(map(torch.is_tensor, tree_leaves(settings)))


def remember(known: dict[Any, Any], signature: Any, way: Any) -> None:
    if len(known) >= MOST_SIGNATURES:
        known.clear()
    known[signature] = way


def call(tensors: Sequence[Tensor | None], settings: tuple[Any, ...], in_full: Callable[[], Any]) -> Sequence[Tensor]:
    """What `in_full` returns. `tensors` and `settings` must be all that it depends on."""
    try:
        addresses, layouts = [], [settings]
        for x in tensors:
            if x is not None:
                addresses.append(address := x.data_ptr())
                layouts.append((x.shape, x.stride(), x.dtype, x.get_device(), address % 16))
            else:
                layouts.append(())
        signature = tuple(layouts)
        replay = _thread.replays.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # an int for a tensor, or something that the checks will name
        return in_full()
    if replay is None:
        return in_full() if signature in _thread.replays else _first(signature, addresses, in_full)
    for one, other in replay.aliases:
        if addresses[one] != addresses[other]:
            return _first(signature, addresses, in_full)
    buffers = [empty(*buffer) for buffer in replay.buffers]
    addresses += [x.data_ptr() for x in buffers]
    for record, index, number in replay.places:
        record[index] = addresses[number]
    for run, programs, arguments in replay.steps:
        run(programs, arguments)
    return buffers


def _first(signature: Any, addresses: list[int], in_full: Callable[[], Any]) -> Sequence[Tensor]:
    with noting() as noted:
        results = in_full()
    if is_constant(signature[0]):
        whole = noted and all(a is b for a, b in zip(results, noted[-1].buffers, strict=False))
        remember(_thread.replays, signature, _prepared(noted, addresses) if whole else None)
    return results


def _prepared(launches: list[Launch], addresses: list[int]) -> _Replay | None:
    made = [x for launch in reversed(launches) for x in launch.buffers]
    own = {x.data_ptr() for x in made if x.numel()}
    numbers = {address: number for number, address in enumerate([*addresses, *(x.data_ptr() for x in made)])}
    places: list[tuple[list[Any], int, int]] = []

    def listed(record: Sequence[Any]) -> list[Any]:
        items = [listed(item) if isinstance(item, tuple) else item for item in record]
        address: int | None = None
        for index, item in enumerate(items):
            # A bare address is that of a buffer, or of the tensor before it.
            if isinstance(item, Tensor) or (isinstance(item, int) and (item in own or item == address)):
                address = item.data_ptr() if isinstance(item, Tensor) else item
                places.append((items, index, numbers[address]))
                items[index] = 0
        return items

    try:
        steps = [(launch.run, launch.programs, listed(launch.arguments)) for launch in launches]
    except KeyError:  # a kernel read a copy, or what a launch wrote that was not noted
        return None
    buffers = [(tuple(x.shape), x.stride(), x.dtype, x.get_device()) for x in made]
    aliases = [(number, numbers[address]) for number, address in enumerate(addresses) if numbers[address] != number]
    return _Replay(steps, places, buffers, aliases)
