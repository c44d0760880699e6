"""The suites of workloads. On a CPU they are in float32, and all but the hub suite are smaller."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from . import batching, context_parallel, models, training, ways
from .decoding import DecodeStep
from .quantised import Fp8Step
from .sharing import SharedStep
from .workloads import Workload, log_normal_lengths


def hub(device: torch.device, quick: bool) -> Iterator[Workload]:
    """The attention job of Hugging Face's kernels-benchmarks."""
    dtype, small = _dtype(device), quick and device.type == "cpu"
    heads, suffix = (1, "_1head") if small else (24, "")
    for extra in (128, 256, 320, 384, 448, 512):
        name = f"{device.type}_attn_L{extra}_{str(dtype).removeprefix('torch.')}{suffix}"
        yield Workload(name, (4096 + extra,), heads, heads, 128, dtype, peaked=True)


def forward(device: torch.device, quick: bool) -> Iterator[Workload]:
    """16k tokens a batch and 2048 channels a token. Every other length has four query heads a key head."""
    on_cpu = device.type == "cpu"
    tokens, channels = (2048, 256 if quick else 1024) if on_cpu else (16384, 2048)
    lengths = (512, 2048) if on_cpu else (512, 1000, 2048, 4096, 8100, 16384)
    for dim, causal, (index, length) in itertools.product((64, 128, 256), (False, True), enumerate(lengths)):
        heads = channels // dim
        key_heads = max(heads // 4, 1) if index % 2 else heads
        dtype = torch.float16 if length == 2048 and not on_cpu else _dtype(device)
        yield _named(Workload("", (length,) * (tokens // length), heads, key_heads, dim, dtype, causal))


def backward(device: torch.device, quick: bool) -> Iterator[Workload]:
    return (_named(replace(workload, backward=True)) for workload in forward(device, quick))


def softmax(device: torch.device, quick: bool) -> Iterator[Workload]:
    """For `fast_softmax`, which only bfloat16 has."""
    return (_named(replace(workload, dtype=torch.bfloat16)) for workload in forward(device, quick))


def ragged(device: torch.device, quick: bool) -> Iterator[Workload]:
    """A packed causal batch with log-normal lengths, and a sliding window."""
    on_cpu = device.type == "cpu"
    tokens, longest, median = (4096, 1024, 160) if on_cpu else (32768, 8192, 512)
    heads, key_heads = ((1, 1) if quick else (8, 8)) if on_cpu else (32, 8)
    draw = random.Random(0)
    lengths = [longest, 8, *log_normal_lengths(draw, tokens - longest - 8, longest, median)]
    draw.shuffle(lengths)
    packed = Workload("", tuple(lengths), heads, key_heads, 128, _dtype(device), causal=True)
    windowed = (
        replace(packed, lengths=(8192,), window=255) if on_cpu else replace(packed, lengths=(16384,), window=1023)
    )
    for workload, is_backward in itertools.product((packed, windowed), (False, True)):
        yield _named(replace(workload, backward=is_backward))


def decode(device: torch.device, quick: bool) -> Iterator[Workload]:
    """From 1 to 256 sequences, of 512 to 128k keys, with 1 to 16 query heads a key head."""
    shapes = [
        ((512,), 32, 8),
        ((1024,) * 2, 16, 8),
        ((2048,) * 8, 16, 8),
        ((512,) * 32, 32, 8),
        ((8192,) * 4, 16, 1),
        ((32768,), 32, 8),
        ((131072,), 16, 1),
        ((131072,), 32, 8),
        ((4096,) * 16, 32, 32),
        ((4096,) * 64, 32, 8),
        ((512,) * 256, 64, 4),
        ((1024,) * 256, 64, 8),
        ((65536,) + (1024,) * 63, 32, 8),
    ]
    for (lengths, heads, key_heads), page in itertools.product(
        shapes[:3] if device.type == "cpu" else shapes, (16, 256)
    ):
        yield _named_step("decode", DecodeStep("", lengths, heads, key_heads, 128, _dtype(device), page=page))


def fp8(device: torch.device, quick: bool) -> Iterator[Workload]:
    """Decode steps from 4 MB to 537 MB of FP8."""
    shapes = [((1024,) * 2, 16), ((2048,) * 8, 16), ((32768,), 32), ((4096,) * 64, 32), ((1024,) * 256, 64)]
    for (lengths, heads), page in itertools.product(shapes[:2] if device.type == "cpu" else shapes, (16, 256)):
        yield _named_step("fp8", Fp8Step("", lengths, heads, 8, 128, _dtype(device), page=page))


def prefix(device: torch.device, quick: bool) -> Iterator[Workload]:
    """Each sequence has 256 keys of its own after the shared ones."""
    shapes = [(8, 1024), (32, 2048)] if device.type == "cpu" else [(8, 16384), (64, 2048), (64, 16384), (256, 8192)]
    for (batch, shared), page in itertools.product(shapes, (16, 256)):
        step = SharedStep("", (shared + 256,) * batch, 32, 8, 128, _dtype(device), page=page, prefix=shared)
        yield _named_step(f"prefix{shared}", step)


WORKLOADS: dict[str, Callable[[torch.device, bool], Iterator[Workload]]] = {
    "hub": hub,
    "forward": forward,
    "backward": backward,
    "deterministic": backward,
    "softmax": softmax,
    "ragged": ragged,
    "models": models.workloads,
    "decode": decode,
    "fp8": fp8,
    "prefix": prefix,
}
# These time whole programs.
PROGRAMS = {"batching": batching.run, "training": training.run, "distributed": context_parallel.run, "ways": ways.run}
SUITES = (*WORKLOADS, *PROGRAMS)


def _dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def _named_step(kind: str, step: DecodeStep) -> Workload:
    return replace(step, name=f"{kind}{_named(step).name.removeprefix('fwd')}_page{step.page}")


def _named(w: Workload) -> Workload:
    size = f"{len(w.lengths)}x{min(w.lengths)}..{max(w.lengths)}" if w.packed else f"{len(w.lengths)}x{w.lengths[0]}"
    traits = {"causal": w.causal, f"window{w.window + 1}": w.window >= 0, "fp16": w.dtype == torch.float16}
    words = ["bwd" if w.backward else "fwd", size, f"h{w.heads}/{w.key_heads}", f"d{w.dim}"]
    return replace(w, name="_".join(words + [trait for trait, has in traits.items() if has]))
