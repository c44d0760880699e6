"""Times attention over a sharded sequence against one device that has all of it.

It starts a rank on each GPU of this machine, or two on a CPU.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ..errors import BackendError, InputError
from .results import Result
from .workloads import Workload


def run(device: torch.device, quick: bool, only: str) -> list[Result]:
    ranks = 2 if device.type == "cpu" else torch.get_device_module(device).device_count()
    if not any(only in workload.name for workload in workloads(device, quick, ranks)):
        raise InputError(f"no workload of the distributed suite has {only!r} in its name")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "results.json")
        launch = sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
        options = f"--device={device.type}", f"--only={only}", f"--report={report}", *["--quick"] * quick
        if status := subprocess.run([*launch, "-m", "--", f"{__name__}_rank", *options]).returncode:
            raise BackendError(f"torchrun ended with status {status}; the ranks' errors are above")
        return [Result(**record) for record in json.loads(report.read_text(encoding="utf-8"))]


def workloads(device: torch.device, quick: bool, ranks: int) -> Iterator[Workload]:
    on_cpu = device.type == "cpu"
    heads, key_heads, dtype = (4, 1, torch.float32) if on_cpu else (32, 8, torch.bfloat16)
    shards = (512, 2048) if on_cpu else (2048, 8192)
    for rows in shards[:1] if quick else shards:
        for backward in (False, True):
            name = f"{'bwd' if backward else 'fwd'}_{ranks}ranks_x{rows}_h{heads}/{key_heads}_d128_causal"
            yield Workload(name, (ranks * rows,), heads, key_heads, 128, dtype, causal=True, backward=backward)
