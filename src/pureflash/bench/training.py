"""Times training steps of a Llama-style model in transformers, on packed batches, and compares the loss curves."""

import copy
import random
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..integrations import register
from .contenders import OURS
from .results import Result, failure, set_speedups
from .workloads import compare, log_normal_lengths

# Four of Llama 3.2 1B's layers, under a smaller vocabulary.
ON_GPU = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "vocab_size": 32000}
ON_CPU = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
BASELINE = "sdpa"
CONTENDERS = {OURS: "pureflash2", BASELINE: "sdpa"}


def run(device: torch.device, quick: bool, only: str) -> list[Result]:
    register("transformers")
    import transformers

    sizes, tokens = (ON_CPU, 512) if device.type == "cpu" else (ON_GPU, 8192)
    steps, heads = 5 if quick else 50, sizes["hidden_size"] // 64
    if only not in (workload := f"training_{steps}x{tokens}"):
        raise InputError(f"no workload of the training suite has {only!r} in its name")
    config = transformers.LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=max(heads // 4, 1))
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config)
    batches = [_batch(seed, tokens, config.vocab_size, device) for seed in range(steps)]
    results, losses = {name: Result.on(device, workload, name) for name in CONTENDERS}, {}
    for name, result in results.items():
        try:
            losses[name], seconds = _train(copy.deepcopy(model), CONTENDERS[name], batches)
            result.p50_ms, result.tokens_per_s = seconds * 1e3, tokens / seconds
        except Exception as error:
            result.error = failure(error)
    set_speedups(results, BASELINE)
    for name in losses if BASELINE in losses else ():
        results[name].ok, results[name].absmax = compare([losses[name]], [losses[BASELINE]])
    return list(results.values())


def _batch(seed: int, tokens: int, vocabulary: int, device: torch.device) -> dict[str, Tensor]:
    """Each document repeats a phrase of its own, so that attending within it lowers the loss."""
    draw, ids, positions = random.Random(seed), list[int](), list[int]()
    for length in log_normal_lengths(draw, tokens, tokens, tokens // 16):
        phrase = [int(vocabulary ** draw.random()) - 1 for _ in range(8)]
        ids += [phrase[position % 8] for position in range(length)]
        positions += range(length)
    input_ids, position_ids = (torch.tensor([x[:tokens]], device=device) for x in (ids, positions))
    return {"input_ids": input_ids, "position_ids": position_ids, "labels": input_ids.where(position_ids > 0, -100)}


def _train(model: Any, implementation: str, batches: list[dict[str, Tensor]]) -> tuple[Tensor, float]:
    """(the losses, the median time of a step)."""
    model.set_attn_implementation(implementation)
    optimizer, losses, times = torch.optim.AdamW(model.train().parameters(), lr=3e-5, fused=True), [], []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type != "cpu"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return torch.tensor(losses), statistics.median(times)
