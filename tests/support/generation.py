"""Runs transformers' models in the ways that reach attention differently."""

import contextlib
import dataclasses
from unittest import mock

import torch
import transformers
from transformers.generation.continuous_batching import initialization, model_runner

import pureflash

from .models import DEVICE, build, tokens

GREEDY = {"max_new_tokens": 12, "do_sample": False}
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def padding(side):
    mask = torch.arange(21, device=DEVICE) < torch.tensor([[21], [13], [4]], device=DEVICE)
    return (mask.flip(1) if side == "left" else mask).long()


def gradients(model, output):
    (output.square().mean()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_trains_alike(ours, eager, side):
    mask = None if side is None else padding(side)
    results = []
    for model in (ours, eager):
        logits = model(tokens(3, 21), attention_mask=mask).logits[... if mask is None else mask.bool()]
        results.append((logits, gradients(model, logits)))
    torch.testing.assert_close(*results, **CLOSE)


def assert_packs_alike(ours, eager, given):
    lengths, ids = [17, 3, 1, 19], tokens(1, 40)
    rows = 2 if "two" in given else 1
    packing = {"position_ids": torch.cat([torch.arange(n, device=DEVICE) for n in lengths]).view(rows, -1)}
    if given == "offsets":
        offsets = torch.tensor([0, 17, 20, 21, 40], dtype=torch.int32, device=DEVICE)
        packing |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 19, "max_length_k": 19}
    logits = ours(ids.view(rows, -1), use_cache=False, **packing).logits.flatten(0, 1)
    apart = torch.cat([eager(part).logits[0] for part in ids.split(lengths, 1)])
    torch.testing.assert_close((logits, gradients(ours, logits)), (apart, gradients(eager, apart)), **CLOSE)


def assert_as_close_as_eager(family, implementation):
    """In bfloat16."""
    inputs, real = {"input_ids": tokens(3, 21), "attention_mask": padding("right")}, padding("right").bool()
    with torch.no_grad():
        exact, eager, ours = (
            build(family, name, dtype)(**inputs)[0][real].float()
            for name, dtype in (("eager", torch.float32), ("eager", torch.bfloat16), (implementation, torch.bfloat16))
        )
    assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()


@contextlib.contextmanager
def fast_decode_anywhere():
    """On a CPU: what transformers does on a GPU, with the padding that it adds for CUDA graphs."""
    set_up, is_requested = model_runner.ModelRunner.__init__, initialization.is_flash_attention_requested

    def as_on_cuda(*args, version=None, **kwargs):
        return is_requested(*args, version=version and [2, 3], **kwargs)

    def with_padding(runner, *args, **kwargs):
        set_up(runner, *args, **kwargs)
        runner.pad_inputs = True

    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(mock.patch.object(initialization, "is_torch_xpu_available", return_value=True))
            stack.enter_context(mock.patch.object(initialization, "is_flash_attention_requested", as_on_cuda))
            stack.enter_context(mock.patch.object(model_runner.ModelRunner, "__init__", with_padding))
        yield


def generate_batch(model, prompts, fast_decode, new_tokens=12, graphs=True, package=pureflash):
    """(the new tokens of each prompt, whether fast decode ran in `package`)."""
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    config = transformers.ContinuousBatchingConfig(
        **{"page_size" if "page_size" in fields else "block_size": 16},
        num_blocks=64,
        max_batch_tokens=32,  # so that prompts come in chunks
        max_blocks_per_request=8 if fast_decode else 0,
        use_cuda_graph=DEVICE == "cuda" and graphs,
    )
    generation = transformers.GenerationConfig(
        **GREEDY | {"max_new_tokens": new_tokens}, eos_token_id=-1, pad_token_id=0
    )
    with fast_decode_anywhere(), mock.patch.object(package.ops, "forward", wraps=package.ops.forward) as spy:
        results = model.generate_batch(prompts, generation, config, warmup=False)
    assert [result.error for result in results.values()] == [None] * len(prompts)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts], any(call.args[0].cache for call in spy.call_args_list)


def untied(model):
    """With an output layer of its own. Gemma's shared one makes it repeat a token, whatever attention gives."""
    weight = torch.randn(model.lm_head.weight.shape, generator=torch.Generator().manual_seed(0))
    model.lm_head.weight = torch.nn.Parameter(weight.to(model.lm_head.weight))
    return model


def one_by_one(model, prompts, new_tokens=12):
    options = GREEDY | {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    return [model.generate(torch.tensor([p], device=DEVICE), **options)[0, len(p) :].tolist() for p in prompts]
