"""Repeats a call that came down to allocations and kernel launches, for tensors that differ only in their addresses.

Checking and planning a short call costs many times what the GPU spends on it, and each layer of a model makes the same
call. So the third call of a signature is recorded, and later ones only allocate, fill in the addresses and launch.
"""

import functools
import itertools
import numbers
import operator
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode

from .backends.devices import allows_tf32
from .backends.shared.operands import empty
from .blame import blame
from .dispatch import forced, recorders

MOST_SIGNATURES = 256  # then a table starts afresh
_ALIGNMENT = 512  # of torch's allocator
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_CONSTANT = int, type(None), torch.dtype, float, str, numbers.Number
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FINISHING = {"constant_pad_nd", "nan_to_num", "pad", "sum"}  # of one tensor; they may follow the last launch
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
_serials = itertools.count(-(2**62) - secrets.randbits(61))

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int]  # as `empty` takes it


class Serial(int):
    """A kernel's argument that is new with each call, and that no stale memory holds."""


# (record, index, value, convert): `record[index]` is to be `convert(value)`, for an address or a `Serial`.
Slot = tuple[list[Any], int, int, Callable[[int], Any]]
Start = Callable[[], None]
Launch = Callable[[], tuple[Start, list[Slot]]]  # gives what starts it again, once the slots are filled


class _Replay(NamedTuple):
    """Its bases are the addresses of the call's tensors, then those of `buffers`, then a serial."""

    distances: list[tuple[int, int, int]]  # between tensors that overlapped, so that we could not tell them apart
    buffers: list[_Layout]
    slots: list[tuple[list[Any], int, int, int, Callable[[int], Any]]]  # with a base's number and an offset from it
    starts: list[Start]
    finishes: list[tuple[int, Callable[[Tensor], Tensor]]]  # of the buffer with that number
    constants: list[Any]
    results: Callable[[list[Any]], Any]  # picks from the buffers and constants


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replays: dict[Any, _Replay] = {}
        self.hopeful: dict[int, bool] = {}  # by a signature's hash, which keeps nothing alive
        self.launches: list[Launch] | None = None  # of the call that is being watched
        self.modes = 0  # of ours on torch's stack


_thread = _Thread()


def serial() -> Serial:
    return Serial(next(_serials))


def note(launch: Launch) -> None:
    if (launches := _thread.launches) is not None:
        launches.append(launch)


def is_eager(q: Tensor) -> bool:
    """Whether nothing is tracing or transforming this call, so that it may skip torch's dispatcher."""
    return not (
        is_dynamo_compiling()
        or type(q) not in _PLAIN
        or q.is_meta
        or torch._C._len_torch_dispatch_stack() > _thread.modes
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_constant(settings: tuple[Any, ...]) -> bool:
    """A tensor among them, for one, may change in place."""
    return all(is_constant(x) if isinstance(x, tuple) else isinstance(x, _CONSTANT) for x in settings)


def remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    if len(known) >= MOST_SIGNATURES:
        known.clear()
    known[key] = value


def repeated(*, differentiable: bool) -> Callable[[_Function], _Function]:
    """For a function that returns a tensor or a tuple, and depends on its arguments but not on what its tensors hold.

    It may also depend on the forced backend, autocast and the TF32 setting. If it is `differentiable`, a call that
    records a gradient runs in full. It does what `blaming` does too, in the same wrapper.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        sizes: dict[int, None] = {}  # of first tensors; a call with a new one is spared even its signature

        def call(*arguments: Any, **keywords: Any) -> Any:
            if is_dynamo_compiling() or recorders or _thread.launches is not None:
                return function(*arguments, **keywords)
            trains = differentiable and torch.is_grad_enabled()
            traits: list[Any] = [forced.backend, *keywords]
            tensors: list[Tensor] = []
            addresses, signature = [], None
            try:
                for x in (*arguments, *keywords.values()) if keywords else arguments:
                    if type(x) in _PLAIN:
                        if not x.is_cuda or (trains and x.requires_grad):
                            break
                        if not tensors and x.numel() not in sizes:
                            remember(sizes, x.numel(), None)
                            break
                        tensors.append(x)
                        addresses.append(address := x.data_ptr())
                        x = x.shape, x.stride(), x.dtype, x.get_device(), address % 16
                    traits.append(x)
                else:
                    if is_eager(q := tensors[0]):
                        if torch._C._is_any_autocast_enabled():
                            traits.append(("autocast", torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")))
                        signature = function, q.dtype is torch.float32 and allows_tf32(q.device), tuple(traits)
                        replay = _thread.replays.get(signature)
            except (IndexError, TypeError, RuntimeError):  # a list, or something that the checks will name
                signature = None
            try:
                if signature is None:
                    return function(*arguments, **keywords)
                if replay and (results := _repeat(replay, addresses)) is not None:
                    return results
                return _watch(signature, tensors, functools.partial(function, *arguments, **keywords))
            except Exception as error:
                blame(error, function, arguments, keywords)
                raise

        call.__code__ = call.__code__.replace(co_name=function.__name__)  # torch.compile keeps a cache for each code
        return functools.wraps(function)(call)

    return decorate


def _repeat(replay: _Replay, bases: list[int]) -> Any:
    distances, layouts, slots, starts, finishes, constants, results = replay
    for one, other, distance in distances:
        if bases[other] - bases[one] != distance:
            return None
    buffers = []
    for layout in layouts:
        buffers.append(x := empty(*layout))
        bases.append(x.data_ptr())
    bases.append(next(_serials))
    for record, index, number, offset, convert in slots:
        record[index] = convert(bases[number] + offset)
    for start in starts:
        start()
    for number, finish in finishes:
        buffers[number] = finish(buffers[number])
    return results(buffers + constants)


def _watch(signature: Any, tensors: list[Tensor], in_full: Callable[[], Any]) -> Any:
    """Runs a call that has no replay, and records it if it has launched a kernel before."""
    thread, key = _thread, hash(signature)
    hopeful = thread.hopeful.get(key)
    if hopeful is False:
        return in_full()
    launches = thread.launches = []
    try:
        if hopeful is None or not is_constant(signature[2]):
            results, hopeful = in_full(), hopeful is None and bool(launches)
        else:
            with _Recorder(launches) as recorder:
                results = in_full()
            hopeful = signature not in thread.replays  # or tensors that overlap anew each time would be recorded anew
            try:
                remember(thread.replays, signature, recorder.replay(tensors, results))
            except LookupError:
                hopeful = False
    finally:
        thread.launches = None
    remember(thread.hopeful, key, hopeful)
    return results


class _Recorder(TorchDispatchMode):
    """Sees torch's ops. It keeps what they allocate, so that no address is used twice."""

    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches
        self.made: list[Tensor] = []
        self.finished: dict[int, tuple[Tensor, Callable[[Tensor], Tensor], Tensor]] = {}  # by the result's address
        self.most_launches = float("inf")

    # The base class would import torch.compile, and set flags that are shared between threads.
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> "_Recorder":
        torch._C._push_on_torch_dispatch_stack(self)
        _thread.modes += 1
        return self

    def __exit__(self, *_: Any) -> None:
        _thread.modes -= 1
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        if op._opname in _ALLOCATING and self.most_launches >= 0:
            self.made.append(result)
        elif op._opname in _FINISHING and self.most_launches >= 0:
            rest = args[1:]
            self.finished[result.data_ptr()] = args[0], lambda x: op(x, *rest, **kwargs), result
            self.most_launches = min(self.most_launches, len(self.launches))
        elif not (op.is_view and _is_alias(args[0], result if isinstance(result, Tensor) else result[0])):
            self.most_launches = -1
        return result

    def replay(self, tensors: list[Tensor], results: Any) -> _Replay:
        """Raises `LookupError` if the call did anything that would not be repeated."""
        if not 0 < len(self.launches) <= self.most_launches:
            raise LookupError
        spans, scratch = list(map(_span, tensors)), [span for span in map(_span, self.made) if span]
        changing = *spans, *scratch, *map(_span, (result for _, _, result in self.finished.values()))
        buffers: list[_Layout] = []
        constants: list[Any] = []
        finishes, picks = [], []
        for x in results if isinstance(results, tuple) else (results,):
            if x is None or not any(x.data_ptr() in span for span in changing):
                constants.insert(0, x)
                picks.append(-len(constants))
                continue
            source, finish, result = self.finished.get(x.data_ptr(), (x, None, x))
            if _span(source) not in scratch or _layout(result) != _layout(x):
                raise LookupError
            picks.append(len(buffers))
            finishes += [(len(buffers), finish)] if finish else []
            spans.append(scratch.pop(scratch.index(_span(source))))
            buffers.append(_layout(source))  # in the result's own shape, so that it needs no view

        # The other allocations become parts of one.
        homes, size = [(span, number, 0) for number, span in enumerate(spans)], 0
        for span in scratch:
            homes.append((span, len(spans), size))
            size += -(-len(span) // _ALIGNMENT) * _ALIGNMENT
        buffers += [((size,), (1,), torch.uint8, tensors[0].get_device())] if size else []

        starts, slots, distances = [], [], set()
        for start, open_slots in (launch() for launch in self.launches):
            starts.append(start)
            for record, index, value, convert in open_slots:
                if isinstance(value, Serial):
                    slots.append((record, index, -1, 0, convert))
                    continue
                found = [home for home in homes if value in home[0]]
                span, number, offset = found[0]
                distances |= {(number, other, part.start - span.start) for part, other, _ in found[1:]}
                slots.append((record, index, number, offset + value - span.start, convert))
        return _Replay(list(distances), buffers, slots, starts, finishes, constants, operator.itemgetter(*picks))


def _span(x: Tensor) -> range:
    """From its first byte to its last."""
    strides, start = x.stride(), x.data_ptr()
    elements = sum(map(operator.mul, x.shape, strides)) - sum(strides) + 1 if x.numel() else 0
    return range(start, start + elements * x.itemsize)


def _layout(x: Tensor) -> _Layout:
    return tuple(x.shape), x.stride(), x.dtype, x.get_device()
