"""Calls as real models make them. No kernel has a special case for any of these."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch

from .workloads import Workload


def _call(name: str, batch: int, length: int, heads: int, dim: int) -> Workload:
    return Workload(name, (length,) * batch, heads, heads, dim, torch.bfloat16)


def _packed(name: str, count: int, shortest: int, longest: int, heads: int, dim: int) -> Workload:
    draw = random.Random(0)
    return replace(_call(name, 1, 1, heads, dim), lengths=tuple(draw.randint(shortest, longest) for _ in range(count)))


def _trained() -> Iterator[Workload]:
    bert, vit = _call("bert", 32, 512, 12, 64), _call("vit", 128, 197, 12, 64)
    llama = replace(_call("llama", 4, 2048, 32, 128), key_heads=8)
    yield bert
    yield replace(bert, name="bert_dropout", dropout=0.1)
    yield replace(bert, name="bert_padding_mask", mask="padding")
    yield replace(bert, name="bert_mask_and_dropout", mask="padding", dropout=0.1)
    yield replace(bert, name="bert_float32", dtype=torch.float32)
    yield _call("bert_128", 128, 128, 12, 64)
    yield _call("bert_single", 1, 128, 12, 64)
    yield _packed("minilm_packed", 256, 16, 256, 12, 32)
    yield replace(bert, name="t5_bias", mask="bias")
    yield replace(_call("gpt2_dropout", 16, 1024, 12, 64), causal=True, dropout=0.1)
    yield vit
    yield _call("vit_huge", 64, 257, 16, 80)
    yield _call("siglip", 16, 729, 16, 72)
    yield replace(_call("siglip_pooling", 64, 729, 16, 72), queries=1)
    yield replace(_call("qformer_cross", 128, 257, 12, 64), queries=32)
    yield _call("swin_windows", 1024, 49, 6, 32)
    yield _call("length_16", 4096, 16, 8, 64)
    yield _packed("length_16_packed", 4096, 8, 24, 8, 64)
    yield _call("whisper_encoder", 8, 1500, 20, 64)
    yield replace(_call("whisper_cross", 8, 1500, 20, 64), queries=448)
    yield _call("sd15", 2, 4096, 8, 40)
    yield _call("sd15_deep", 8, 256, 8, 160)
    yield replace(_call("sd15_cross", 2, 77, 8, 40), queries=4096)
    yield replace(_call("sdxl_cross", 8, 77, 10, 64), queries=4096)
    yield _call("vae", 1, 4096, 1, 512)
    yield replace(_call("vae_float32", 1, 4096, 1, 512), dtype=torch.float32)
    yield _call("video", 1, 100_000, 2, 128)
    yield replace(llama, name="llama_mask", mask="causal padding")
    yield replace(llama, name="llama_float32", lengths=(2048,), key_heads=32, causal=True, dtype=torch.float32)
    yield replace(_call("gemma2_softcap", 2, 4096, 16, 256), key_heads=8, causal=True, softcap=50.0)


def _served() -> Iterator[Workload]:
    llama = replace(_call("", 32, 4096, 32, 128), key_heads=8, causal=True)
    yield replace(llama, name="speculative", queries=4)
    yield replace(llama, name="prefill_chunk", lengths=(16384,), queries=512)
    yield replace(llama, name="prefill_chunks_packed", lengths=(16384, 9000), queries=256)
    yield replace(llama, name="masked_decode", causal=False, queries=1, mask="padding")
    yield replace(llama, name="prompt_300", lengths=(300,))
    yield replace(_call("whisper_decode", 16, 1500, 20, 64), queries=1)


def workloads(device: torch.device, quick: bool) -> Iterator[Workload]:
    """On a CPU they are in float32, with a sixteenth of the batch and at most 4096 keys."""
    for workload in (*(replace(w, backward=b) for w in _trained() for b in (False, True)), *_served()):
        if device.type == "cpu":
            lengths = tuple(min(n, 4096) for n in workload.lengths[: -(-len(workload.lengths) // 16)])
            workload = replace(workload, lengths=lengths, dtype=torch.float32)
        yield replace(workload, name=f"{'bwd' if workload.backward else 'fwd'}_{workload.name}")
