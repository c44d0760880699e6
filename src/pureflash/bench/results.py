"""What a race finds."""

import dataclasses
from collections.abc import Mapping

import torch


@dataclasses.dataclass
class Result:
    """One contender on one workload. If it did not run, `error` says why and there are no figures."""

    workload: str
    contender: str
    device: str
    backend: str | None = None  # that served, for ours
    ok: bool = False
    absmax: float | None = None  # the largest difference from the reference
    p50_ms: float | None = None  # device time on a CUDA GPU, else eager time
    eager_ms: float | None = None  # of one synchronised call, on a CUDA GPU
    tflops: float | None = None
    gbps: float | None = None
    tokens_per_s: float | None = None
    peak_mb: float | None = None
    speedup: float | None = None  # over `baseline`
    eager_speedup: float | None = None
    baseline: str | None = None
    error: str | None = None

    @classmethod
    def on(cls, device: torch.device, workload: str, contender: str) -> "Result":
        return cls(workload, contender, torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)


def set_speedups(row: Mapping[str, Result], baseline: str) -> None:
    """For the contenders on one workload that ran, if the baseline did."""
    for result in row.values():
        if result.p50_ms and (baseline_ms := row[baseline].p50_ms):
            result.baseline, result.speedup = baseline, baseline_ms / result.p50_ms


def failure(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
