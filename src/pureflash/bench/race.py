"""Checks and times all contenders on each workload, interleaved."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tqdm.auto import tqdm

from ..errors import InputError
from . import timing
from .contenders import OURS, Contender, Timed, as_list, calling, lineup, serving_backend
from .results import Result, failure
from .suites import PROGRAMS, SUITES, WORKLOADS
from .workloads import Workload, compare


def run(
    suite: str = "hub",
    *,
    contenders: Mapping[str, Callable[..., Any]] | None = None,
    device: str | torch.device | None = None,
    quick: bool = False,
    only: str = "",
    profile: bool = False,
) -> list[Result]:
    """Races a suite's workloads whose names contain `only`.

    Each of `contenders` is called as `function(q, k, v)` on (batch, length, heads, head size) tensors and returns the
    output. Outside the hub suite it also gets the workload's options, named as in FlashAttention (`causal=True`).
    """
    if suite not in SUITES:
        raise InputError(f"the suite is {suite!r}; it must be one of {', '.join(SUITES)}")
    place = usable_device(device)
    if suite in PROGRAMS:
        if contenders or profile:
            raise InputError(f"the {suite} suite times whole programs, so it takes no contenders and has no profile")
        return PROGRAMS[suite](place, quick, only)
    field = lineup(place, suite)
    for name, function in (contenders or {}).items():
        if name in field or not callable(function):
            raise InputError(f"contender {name!r} must be a function, with a name other than {', '.join(field)}")
        field[name] = calling(function)
    workloads = [workload for workload in WORKLOADS[suite](place, quick) if only in workload.name]
    if not workloads:
        raise InputError(f"no workload of the {suite} suite has {only!r} in its name")
    rounds = 3 if quick else 5 if place.type == "cpu" else 9
    with _side_stream(place):
        progress = tqdm(workloads, desc=suite, unit="workload", leave=False)
        return [result for workload in progress for result in _race(workload, field, place, rounds, profile)]


def _race(
    workload: Workload, field: dict[str, Contender], device: torch.device, rounds: int, profile: bool
) -> list[Result]:
    inputs = workload.inputs(device)
    expected = workload.expected(inputs)
    copies = workload.copies(inputs)
    results = {name: Result.on(device, workload.name, name) for name in field}
    clocks: dict[str, list[timing.Clock]] = {}
    for name, prepare in field.items():
        result = results[name]
        try:
            call = _in_turn([prepare(workload, copy) for copy in copies])
            result.ok, result.absmax = compare(as_list(call()), expected, workload.dropout)
            if name == OURS:
                result.backend = serving_backend(workload, inputs)
            eager = timing.eager_clock(call, device)
            clocks[name] = (
                [timing.device_clock(call, eager(), len(copies)), eager] if device.type == "cuda" else [eager]
            )
            if profile:
                tqdm.write(f"{workload.name}: {name}\n{_profile(call, device)}")
        except Exception as error:
            result.ok, result.error = False, failure(error)

    samples: dict[str, list[list[float]]] = {name: [] for name in clocks}
    for _ in range(rounds):
        for name, each in clocks.items():
            samples[name].append([clock() for clock in each])
    times = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()}
    baseline = list(field)[1]
    for name, (seconds, *eager_seconds) in times.items():
        result = results[name]
        result.p50_ms = seconds * 1e3
        result.eager_ms = eager_seconds[0] * 1e3 if eager_seconds else None
        result.tflops = workload.flops and workload.flops / seconds / 1e12
        result.gbps = workload.bytes and workload.bytes / seconds / 1e9
        if baseline in times:
            result.baseline, result.speedup = baseline, times[baseline][0] / seconds
            result.eager_speedup = times[baseline][1] / eager_seconds[0] if eager_seconds else None
    return list(results.values())


def _in_turn(calls: list[Timed]) -> Timed:
    turns = itertools.cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


def usable_device(wanted: str | torch.device | None) -> torch.device:
    if wanted is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        (probe := torch.zeros(1, device=wanted)).cpu()  # a meta tensor holds nothing to read
        return probe.device
    except (RuntimeError, ImportError, AssertionError) as error:  # torch asserts that it was built for the device
        raise InputError(f"the device {str(wanted)!r} cannot be used: {str(error).splitlines()[0]}") from None


@contextlib.contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """Graphs cannot be captured on the default stream, and a backward pass runs on its forward pass's."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        yield
        torch.cuda.synchronize()


def _profile(call: Timed, device: torch.device) -> str:
    with torch.profiler.profile() as profiler:
        for _ in range(3):
            call()
        torch.get_device_module(device).synchronize()
    column = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    return profiler.key_averages().table(sort_by=column, row_limit=8)
