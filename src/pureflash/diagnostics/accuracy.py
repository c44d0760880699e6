"""Judges each backend against float64, by FlashAttention's rule: at most a small multiple of plain PyTorch's error."""

import functools
from collections.abc import Callable, Sequence

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm.auto import tqdm

from .. import dispatch
from ..backends import devices
from ..bench.results import failure
from ..errors import BackendError
from ..explanation import explain
from .trials import TRIALS, Trial

FACTORS = {"out": 2, "dq": 3, "dk": 3, "dv": 3}
_PASSED, _FAILED, _SKIPPED = "ok", "FAILED", "skipped"


def check(device: torch.device, backends: Sequence[str]) -> bool:
    """Prints a row for each trial on each backend that runs on the device. Returns whether none failed."""
    reasons = {name: devices.device_refusal(name, device) for name in backends}
    work = [(name, trial) for name in backends if not reasons[name] for trial in TRIALS]
    progress = tqdm(work, desc="check", unit="call", leave=False, disable=None)
    rows = [{"backend": name, "call": trial.name} | _judge(name, trial, device) for name, trial in progress]
    if rows:
        print(f"Largest errors on {device} against float64, each with its limit. Calls are bfloat16 unless named.")
        columns = ["backend", "call", *FACTORS, "result"]
        print(tabulate([[row.get(column, "") for column in columns] for row in rows], columns, disable_numparse=True))
    for name, reason in reasons.items():
        if reason:
            print(f"{name} is {_SKIPPED}: {reason}")
    passed, failed = (sum(row["result"].startswith(word) for row in rows) for word in (_PASSED, _FAILED))
    if not passed + failed:
        raise BackendError(f"nothing was checked: {' and '.join(backends)} took no call on {device}")
    print(f"{passed} passed, {failed} failed.")
    return not failed


def _judge(name: str, trial: Trial, device: torch.device) -> dict[str, str]:
    if trial.dtype == torch.float32 and devices.allows_tf32(device):
        return {"result": f"{_SKIPPED}: torch is set to allow TF32"}
    try:
        with dispatch.backend(name):
            inputs = [x.to(device) for x in trial.inputs()]
            if reason := _refusal(trial, inputs):
                return {"result": f"{_SKIPPED}: {reason}"}
            results = [x.cpu() for x in _results(trial, trial.ours, inputs)]
    except Exception as error:
        return {"result": f"{_FAILED}: {failure(error)}"}
    row = {"result": _PASSED}
    for part, result, (exact, plain_error) in zip(FACTORS, results, _references(trial), strict=False):
        worst, limit = _distance(result, exact), FACTORS[part] * plain_error + _floor(exact, trial.dtype)
        row[part] = f"{worst:.1e} / {limit:.1e}"
        if not worst <= limit:
            row["result"] = _FAILED
    return row


def _refusal(trial: Trial, inputs: Sequence[Tensor]) -> str | None:
    """Asked apart from the call, so that a kernel that cannot be built counts as a failure."""
    try:
        explain(*inputs[:3], function=trial.ours)
    except BackendError as error:
        return str(error.__cause__ or str(error).partition(": ")[2])
    return None


def _results(trial: Trial, attention: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """out, and where there is a backward pass, dq, dk and dv."""
    *operands, dout = inputs
    if trial.layout == "paged":
        return [attention(*operands)]
    leaves = [x.detach().requires_grad_() for x in operands]
    out = attention(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout)]


@functools.cache
def _references(trial: Trial) -> list[tuple[Tensor, float]]:
    """Each exact result, with plain PyTorch's error in the trial's type. Both are from the CPU."""
    exact, plain = (
        _results(trial, trial.plain, [x.to(t) for x in trial.inputs()]) for t in (torch.float64, trial.dtype)
    )
    return [(right, _distance(rough, right)) for right, rough in zip(exact, plain, strict=True)]


def _distance(result: Tensor, exact: Tensor) -> float:
    return (result.double() - exact).abs().max().item()


def _floor(exact: Tensor, dtype: torch.dtype) -> float:
    """One rounding of the result. In float32 the order of the sums matters more than that."""
    return max(torch.finfo(dtype).eps / 2, 1e-5) * exact.abs().max().item()
