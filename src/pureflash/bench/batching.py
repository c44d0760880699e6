"""Times transformers' continuous batching on Qwen3-0.6B's configuration, with random weights."""

import contextlib
import dataclasses
import gc
import time
from typing import Any

import torch
from tqdm.auto import tqdm

from ..errors import InputError
from ..integrations import register
from .contenders import OURS
from .results import Result, failure, set_speedups

QWEN3_0_6B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
JOBS = ((2, 512, 1024), (8, 512, 1024), (8, 2048, 512))  # requests, tokens of a prompt, new tokens
PAGE = 256
BASELINE = "paged-sdpa"
# (transformers' name, whether fast decode is on)
CONTENDERS = {OURS: ("pureflash2", True), BASELINE: ("paged|sdpa", False), "pureflash-varlen": ("pureflash2", False)}


def run(device: torch.device, quick: bool, only: str) -> list[Result]:
    register("transformers")
    import transformers

    on_gpu = device.type == "cuda"
    jobs = (
        JOBS if on_gpu and not quick else tuple((requests, prompt // 16, new // 64) for requests, prompt, new in JOBS)
    )
    named = {name: job for job in jobs if only in (name := "batching_{}x{}->{}".format(*job))}
    if not named:
        raise InputError(f"no workload of the batching suite has {only!r} in its name")
    config = transformers.Qwen3Config(**QWEN3_0_6B | ({} if on_gpu else {"num_hidden_layers": 2, "vocab_size": 1024}))
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    results: list[Result] = []
    for workload, job in tqdm(named.items(), desc="batching", unit="workload", leave=False):
        row = {name: Result.on(device, workload, name) for name in CONTENDERS}
        for name, result in row.items():
            try:
                _measure(model.eval(), *CONTENDERS[name], job, result)
            except Exception as error:
                result.error = failure(error)
        set_speedups(row, BASELINE)
        results += row.values()
    return results


def _measure(model: Any, implementation: str, fast_decode: bool, job: tuple[int, int, int], result: Result) -> None:
    import transformers

    (requests, prompt, new), on_gpu = job, model.device.type == "cuda"
    pages = -(-(prompt + new + 1) // PAGE)
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    newer = "page_size" in fields  # where plain "sdpa" is paged, and stays so only on request
    config = transformers.ContinuousBatchingConfig(
        **{"page_size": PAGE, "auto_switch_to_flash": False} if newer else {"block_size": PAGE},
        num_blocks=2 * requests * pages + 4,
        max_batch_tokens=2048,
        max_blocks_per_request=pages if fast_decode else 0,
        use_cuda_graph=on_gpu,
    )
    model.set_attn_implementation(implementation.removeprefix("paged|") if newer else implementation)
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=new)

    def generate(count: int) -> list[Any]:
        prompts = torch.randint(model.config.vocab_size, (requests, prompt)).tolist()
        outputs = model.generate_batch(
            prompts, generation, config, persistent_manager=True, max_new_tokens=count
        ).values()
        if errors := [output.error for output in outputs if output.error]:
            raise RuntimeError(errors[0])
        return [len(output.generated_tokens) for output in outputs]

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(gc.collect)
        cleanup.callback(model.destroy_cached_continuous_batching_manager)
        generate(min(new, 16))  # compiles, and captures the graphs
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        result.ok = generate(new) == [new] * requests
        seconds = time.perf_counter() - start
        result.p50_ms, result.tokens_per_s = seconds * 1e3, requests * new / seconds
        result.peak_mb = torch.cuda.max_memory_allocated() / 1e6 if on_gpu else None
