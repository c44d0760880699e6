"""One rank of the distributed suite, as torchrun starts it."""

import argparse
import dataclasses
import functools
import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from .. import distributed, fa2
from . import timing
from .contenders import OURS, Timed, as_list, calling
from .context_parallel import workloads
from .report import table
from .results import Result, set_speedups
from .workloads import Inputs, Workload, compare

BASELINE = "one-device"
SCHEMES: dict[str, tuple[Callable[..., torch.Tensor], distributed.Layout]] = {
    OURS: (distributed.ring_attention, "zigzag"),
    "ring-unchecked": (functools.partial(distributed.ring_attention, check=False), "zigzag"),
    "ring-contiguous": (distributed.ring_attention, "contiguous"),
    "all-to-all": (distributed.all_to_all_attention, "contiguous"),
}


def _race(workload: Workload, device: torch.device, rounds: int) -> list[Result]:
    """Every rank takes every turn. The worst rank's error and time count."""
    inputs = workload.inputs(device)
    calls = {BASELINE: calling(fa2.flash_attn_func)(workload, inputs)}
    expected = as_list(calls[BASELINE]())
    results = {name: Result.on(device, workload.name, name) for name in (*SCHEMES, BASELINE)}
    results[BASELINE].ok = all(x.isfinite().all() for x in expected)
    for name, (function, layout) in SCHEMES.items():
        if name == "all-to-all" and workload.heads % dist.get_world_size():
            results[name].error = "the ranks do not divide the heads"
            continue
        cut = functools.partial(distributed.shard, layout=layout)
        dout = None if inputs.dout is None else cut(inputs.dout)
        shards = Inputs(cut(inputs.q), cut(inputs.k), cut(inputs.v), inputs.options | {"layout": layout}, dout)
        calls[name] = calling(function)(workload, shards)
        ok, absmax = compare(as_list(calls[name]()), list(map(cut, expected)))
        results[name].ok, results[name].absmax = not _largest(not ok, device), _largest(absmax, device)

    samples = [[_seconds(call, device) for call in calls.values()] for _ in range(rounds)]
    times = dict(zip(calls, map(statistics.median, zip(*samples, strict=True)), strict=True))
    for name, seconds in times.items():
        result = results[name]
        result.p50_ms, result.tflops = seconds * 1e3, workload.flops and workload.flops / seconds / 1e12
    set_speedups(results, BASELINE)
    return list(results.values())


def _seconds(call: Timed, device: torch.device) -> float:
    return _largest(timing.eager_clock(call, device)(), device)  # which also lines the ranks up for the next


def _largest(number: float, device: torch.device) -> float:
    value = torch.tensor(float(number), device=device)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def _as_a_rank() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="the type of device")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", default="")
    parser.add_argument("--report", type=Path, help="write the results there as JSON, and print no table")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    is_first = dist.get_rank() == 0
    chosen = [w for w in workloads(device, arguments.quick, dist.get_world_size()) if arguments.only in w.name]
    if not chosen:
        parser.error(f"no workload has {arguments.only!r} in its name")
    progress = tqdm(chosen, desc="distributed", unit="workload", leave=False, disable=not is_first)
    results = [result for workload in progress for result in _race(workload, device, 3 if arguments.quick else 5)]
    dist.destroy_process_group()
    if is_first and arguments.report:
        arguments.report.write_text(json.dumps([dataclasses.asdict(result) for result in results]), encoding="utf-8")
    elif is_first:
        print(table(results))


if __name__ == "__main__":
    _as_a_rank()
