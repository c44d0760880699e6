"""The doctor's findings on versions, the device, and the backends that serve it."""

import collections
import importlib.metadata
import platform
import shutil
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import __version__, dispatch
from ..backends import NAMES, devices
from ..bench.results import failure
from ..errors import BackendError, InputError
from ..explanation import Explanation, explain
from ..fa2 import flash_attn_func
from ..kvcache import flash_attn_with_kvcache
from .findings import Finding, installed_version


def versions() -> Iterator[Finding]:
    yield Finding("pureflash", __version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("torch", torch.__version__)
    owners = importlib.metadata.packages_distributions()  # Triton has another name for each vendor
    for module in ("triton", "transformers", "diffusers", "kernels"):
        yield Finding(module, installed_version(owners.get(module, [module])[0]) or "not installed")


def hardware(device: torch.device) -> Iterator[Finding]:
    facts = devices.gpu(device)
    if facts is None:
        yield Finding("device", str(device))
        if not (torch.version.cuda or torch.version.hip) and shutil.which("nvidia-smi"):
            state = "NVIDIA's driver is installed, but this torch is built without CUDA"
            yield Finding("GPU", state, "To use the GPU, install a CUDA build of torch.")
        return
    capability = "" if facts.capability is None else ", compute capability {}.{}".format(*facts.capability)
    yield Finding("device", f"{device}: {torch.get_device_module(device).get_device_name(device)}{capability}")
    for name in NAMES[:-1]:
        yield _kernels_of(name, device)


def _kernels_of(name: str, device: torch.device) -> Finding:
    """Only building a kernel shows that the compiler, the headers and the cache are in order."""
    subject = f"{name} backend"
    if reason := devices.device_refusal(name, device):
        is_for_device = name == "hopper" and devices.is_hopper(device)
        fix = "Install torch 2.10 or later, which brings a newer Triton." if is_for_device else None
        return Finding(subject, f"not used: {reason}", fix)
    x = torch.ones(1, 128, 2, 64, dtype=torch.bfloat16, device=device)
    try:
        with dispatch.backend(name):
            flash_attn_func(x, x, x).cpu()
    except RuntimeError as error:
        fix = "Install the Triton that your torch asks for, a C compiler and Python's headers."
        return Finding(subject, failure(error.__cause__ if isinstance(error.__cause__, BackendError) else error), fix)
    return Finding(subject, "its kernel builds and runs")


def typical_calls(device: torch.device) -> Iterator[Finding]:
    """Calls with the same answer share a line."""
    calls = collections.defaultdict(list)
    try:
        for name, told in _explanations(device):
            calls[str(told.backward or told.forward)].append(name)
    except (BackendError, InputError) as error:
        if not dispatch.forced.backend:
            raise
        yield Finding("PUREFLASH_BACKEND", str(error), "Unset PUREFLASH_BACKEND.")
    for choice, names in calls.items():
        yield Finding(", ".join(names), choice)


def _explanations(device: torch.device) -> Iterator[tuple[str, Explanation]]:
    def blank(length: int, heads: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(1, length, heads, 128, dtype=dtype, device=device)

    q, k, wide = blank(1024, 8), blank(1024, 2), blank(1024, 2, torch.float32)
    yield "prefill", explain(q, k, k, causal=True)
    yield "backward", explain(blank(1024, 8).requires_grad_(), k, k, causal=True)
    yield "window", explain(q, k, k, causal=True, window_size=(255, 0))
    yield "decode", explain(blank(1, 8), k, k, cache_seqlens=1000, function=flash_attn_with_kvcache)
    yield "attn_mask", explain(q, k, k, attn_mask=q.new_ones(1024, dtype=torch.bool))
    yield "float32", explain(wide, wide, wide)
