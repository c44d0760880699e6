"""What a device is, and which backends can run on it. Nothing here imports a backend."""

import functools
import importlib
import os
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    capability: tuple[int, int] | None  # NVIDIA's only
    processors: int
    shared_memory: int  # bytes that one program may use


@functools.cache
def gpu(device: torch.device) -> Gpu | None:
    """The facts that kernels are chosen by, or None for a device that Triton does not run on."""
    return _describe(device)


def _describe(device: torch.device) -> Gpu | None:
    if device.type == "cuda":
        card: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Gpu(None, card.multi_processor_count, 64 * 1024)
        return Gpu((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin)
    if device.type == "xpu":
        return Gpu(None, torch.xpu.get_device_properties(device).gpu_subslice_count, 64 * 1024)
    return None


def is_hopper(device: torch.device) -> bool:
    facts = gpu(device)
    return facts is not None and facts.capability == (9, 0)


def _is_at_least(device: torch.device, capability: tuple[int, int]) -> bool:
    facts = gpu(device)
    return facts is not None and facts.capability is not None and facts.capability >= capability


def has_tf32(device: torch.device) -> bool:
    return _is_at_least(device, (8, 0))


def has_fp8(device: torch.device) -> bool:
    return _is_at_least(device, (8, 9))


def has_early_start(device: torch.device) -> bool:
    """Whether a kernel can be set up while the one before it ends."""
    return _is_at_least(device, (9, 0))


def allows_tf32(device: torch.device) -> bool:
    if not has_tf32(device):
        return False
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    return matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def device_refusal(name: str, device: torch.device) -> str | None:
    """Why a backend serves no call at all on this device, or None."""
    if name == "torch":
        return None
    facts = gpu(device)
    if name == "hopper":
        if not is_hopper(device):
            return f"it needs an NVIDIA GPU of compute capability 9.0 (H100, H200), and the tensors are on {device}"
        return _older_triton((3, 6))
    if facts is None and not interpreting():
        return f"it needs an NVIDIA, AMD or Intel GPU, and the tensors are on {device}"
    if facts is not None and facts.capability is not None and facts.capability < (8, 0):
        return f"it needs compute capability 8.0 or later, and {device} has {facts.capability}"
    return _older_triton((3, 4))


def triton_release() -> tuple[int, ...]:
    """(major, minor). It imports Triton."""
    return tuple(int(part) for part in importlib.import_module("triton").__version__.split(".")[:2])


def _older_triton(oldest: tuple[int, int]) -> str | None:
    try:
        release = triton_release()
    except Exception:  # loading the backend meets the same error, and reports it
        return None
    if release < oldest:
        return f"it needs Triton {oldest[0]}.{oldest[1]} or later, and {release[0]}.{release[1]} is installed"
    return None
