"""Models on "pureflash2" give what they give with eager attention."""

import concurrent.futures
from unittest import mock

import pytest
import torch
import transformers
from support.generation import (
    CLOSE,
    GREEDY,
    assert_as_close_as_eager,
    assert_packs_alike,
    assert_trains_alike,
    generate_batch,
    gradients,
    one_by_one,
    padding,
    untied,
)
from support.models import DECODERS, DEVICE, ENCODERS, build, tokens
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

import pureflash
from pureflash import ops

FAMILIES = [family for family in DECODERS if "unsliding" not in family]


def both(family):
    ours = build(family, "pureflash2")
    assert ours.config._attn_implementation == "pureflash2"
    return ours, build(family, "eager")


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_and_training(family, side):
    assert_trains_alike(*both(family), side)


@pytest.mark.parametrize("given", ["positions", "positions in two rows", "offsets"])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_training(family, given):
    assert_packs_alike(*both(family), given)


@pytest.mark.parametrize("family", ENCODERS)
def test_encoders(family):
    mask = padding("right")
    inputs = {"input_ids": tokens(3, 21), "attention_mask": mask}
    if family == "vit":
        inputs = {"pixel_values": tokens(2, 3, 32, 32) / 50 - 1}
    results = []
    for model in both(family):
        hidden = model(**inputs).last_hidden_state
        results.append((hidden, gradients(model, hidden[..., ::2])))
    torch.testing.assert_close(*results, **CLOSE)


def test_a_whole_mask():
    mask = (tokens(1, 1, 21, 21) > 40) | torch.eye(21, dtype=torch.bool, device=DEVICE)
    additive = torch.zeros(mask.shape, device=DEVICE).masked_fill(~mask, torch.finfo(torch.float32).min)
    torch.testing.assert_close(*(m(tokens(1, 21), attention_mask=additive).logits for m in both("qwen3")), **CLOSE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, padded, cache):
    ours, eager = map(untied, both(family))
    inputs = {"input_ids": tokens(3, 21), "attention_mask": padding("left") if padded else padding("left") | 1} | GREEDY
    assert torch.equal(
        ours.generate(**inputs, cache_implementation=cache, disable_compile=True), eager.generate(**inputs)
    )


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_compiled_generate(family):
    torch._dynamo.reset()
    ours, eager = both(family)
    inputs = {"input_ids": tokens(3, 21), "attention_mask": padding("left")} | GREEDY
    config = transformers.CompileConfig(backend="aot_eager", mode=None)
    config._compile_all_devices = True
    assert torch.equal(
        ours.generate(**inputs, cache_implementation="static", compile_config=config), eager.generate(**inputs)
    )
    assert hasattr(ours, "_compiled_call")


@pytest.mark.parametrize("fast_decode", [False, True])
@pytest.mark.parametrize("family", DECODERS)
def test_generate_batch(family, fast_decode):
    ours, eager = map(untied, both(family))
    prompts = [tokens(n).tolist() for n in (5, 41, 15)]
    # Eager experts wait for the device, so they cannot be in a CUDA graph.
    generated, ran_fast = generate_batch(ours, prompts, fast_decode, graphs="oss" not in family)
    assert generated == one_by_one(eager, prompts)
    assert ran_fast == (fast_decode and (family == "qwen3" or "unsliding" in family))
    assert ours.config._attn_implementation == "pureflash2"


@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA streams")
def test_generate_batch_on_a_busy_gpu(monkeypatch):
    ours, eager = map(untied, both("qwen3"))
    prompts, set_up = [tokens(n).tolist() for n in (5, 41, 15)], ContinuousBatchingIOs.__init__

    def set_up_late(*arguments, **keywords):
        torch.cuda._sleep(10**8)
        set_up(*arguments, **keywords)

    monkeypatch.setattr(ContinuousBatchingIOs, "__init__", set_up_late)
    assert [generate_batch(ours, prompts, False)[0] for _ in range(3)] == [one_by_one(eager, prompts)] * 3


@pytest.mark.parametrize("family", [*FAMILIES, "bert"])
def test_bfloat16_is_as_close_as_eager_attention_is(family):
    assert_as_close_as_eager(family, "pureflash2")


def test_models_in_two_threads_keep_their_implementations():
    """Ours never reads or writes the slot in which transformers keeps the loaded flash functions."""
    ours, eager = both("qwen3")
    slot = mock.patch.multiple(
        transformers.modeling_flash_attention_utils, _loaded_implementation="other", _flash_fn=None
    )
    with (
        slot,
        mock.patch.object(ops, "attend", wraps=ops.attend) as spy,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):
        logits = list(pool.map(lambda model: model(tokens(2, 9)).logits, [ours, eager] * 3))
        assert transformers.modeling_flash_attention_utils._loaded_implementation == "other"
    assert spy.call_count == 3 * ours.config.num_hidden_layers
    torch.testing.assert_close(logits[::2], logits[1::2], **CLOSE)


def test_a_mask_is_read_once_though_layers_alternate_and_again_when_it_changes():
    from pureflash.integrations import transformers_attention

    reads, masks = [], [padding("left"), padding("right")]
    count = transformers_attention._once_a_tensor(lambda mask: reads.append(1) or int(mask[:, 0].sum()))
    assert [count(mask) for mask in masks * 2] == [1, 3, 1, 3] and len(reads) == 2
    assert count(masks[0].zero_()) == 0


def test_switching_a_loaded_model():
    model = build("gpt_oss", "eager")
    expected = model(tokens(2, 21)).logits
    model.set_attn_implementation("pureflash2")
    assert model.config._attn_implementation == "pureflash2"
    torch.testing.assert_close(model(tokens(2, 21)).logits, expected, **CLOSE)


def test_a_model_that_needs_another_kernel_is_refused():
    with (
        mock.patch.object(transformers.Qwen3PreTrainedModel, "_compatible_flash_implementations", ["org/sparse-flash"]),
        pytest.raises(RuntimeError, match="Qwen3ForCausalLM cannot use plain flash attention"),
    ):
        build("qwen3", "pureflash2")


def test_an_unknown_release_is_named(monkeypatch):
    from pureflash.integrations import transformers_registry

    monkeypatch.delattr(transformers.integrations.hub_kernels, "load_and_register_attn_kernel")
    with pytest.raises(RuntimeError, match=f"transformers {transformers.__version__} loads attention in a way"):
        transformers_registry.register.__wrapped__()


@pytest.mark.network
def test_a_real_model():
    pureflash.register()
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, eager = (
        transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=kind, dtype=torch.float32, use_kernels=False
        ).to(DEVICE)
        for kind in ("pureflash2", "eager")
    )
    texts = ["The capital of France is", "Attention weighs each earlier token, and", "1, 2, 3,"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    expected = one_by_one(eager, prompts, 8)
    assert one_by_one(ours, prompts, 8) == expected
    assert generate_batch(ours, prompts, fast_decode=True, new_tokens=8) == (expected, True)
