"""Clocks. Each takes one sample a call, so that the race can interleave the contenders."""

import statistics
import time
from collections.abc import Callable

import torch

from .contenders import Timed

Clock = Callable[[], float]  # seconds for one call
BURST = 1e-3
# Under sustained load a GPU slows by a tenth, by how much depends on what ran before. So it rests between samples.
REST = 0.02
WARM_UP, REPEATS = 2, 5  # eager calls in a row, as in Hugging Face's job


def eager_clock(call: Timed, device: torch.device) -> Clock:
    """One call from an idle device until it is idle again, with the host's work."""
    synchronize = torch.get_device_module(device).synchronize

    def once() -> float:
        start = time.perf_counter()
        call()
        synchronize()
        return time.perf_counter() - start

    def after_a_rest() -> float:
        time.sleep(REST)
        return statistics.median([once() for _ in range(WARM_UP + REPEATS)][WARM_UP:])

    return once if device.type == "cpu" else after_a_rest


def device_clock(call: Timed, estimate: float, copies: int) -> Clock:
    """A short burst of calls, replayed from a CUDA graph. The current stream must not be the default one."""

    def burst(seconds: float) -> int:
        return -(-min(max(round(BURST / seconds), 1), 20) // copies) * copies  # whole turns through the inputs

    clock = _graph_clock(call, burst(estimate))
    # The estimate holds the host's time. Where that is most of it, the graph ends before the next one is queued.
    seconds = clock()
    return clock if seconds * burst(estimate) > BURST / 4 else _graph_clock(call, burst(seconds))


def _graph_clock(call: Timed, calls: int) -> Clock:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(calls):
            call()
    finally:
        graph.capture_end()

    def sample(holder: Timed = call) -> float:  # the graph reads tensors that only `call` keeps alive
        time.sleep(REST)
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # while it runs, the timed replay is queued
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / calls

    return sample
