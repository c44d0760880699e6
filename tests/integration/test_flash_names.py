"""Models that ask transformers for FlashAttention get pureflash, and give what they give with eager attention."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from support.generation import (
    GREEDY,
    assert_as_close_as_eager,
    assert_packs_alike,
    assert_trains_alike,
    generate_batch,
    one_by_one,
    padding,
    untied,
)
from support.models import build, tokens
from transformers.utils import import_utils

FAMILIES = ["qwen3", "mistral", "gemma2"]
HAS_FAULTY_WRAPPER = transformers.__version__.startswith("5.17.")


@pytest.fixture(autouse=True)
def offered(way):
    """Each test must reach our core. transformers takes our distributions only where it sees a GPU."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("pureflash.register"))  # these ways in do without it
        if not way.is_hub:
            stack.enter_context(mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True))
            getattr(import_utils, f"is_flash_attn_{way.version}_available").cache_clear()
        spy = stack.enter_context(mock.patch.object(way.package.ops, "attend", wraps=way.package.ops.attend))
        yield
    assert spy.called


@pytest.fixture
def both(way):
    return lambda family: (build(family, f"flash_attention_{way.version}"), build(family, "eager"))


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_and_training(both, family, side):
    assert_trains_alike(*both(family), side)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_training(both, family):
    assert_packs_alike(*both(family), "positions")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate(both, family, cache):
    ours, eager = map(untied, both(family))
    inputs = {"input_ids": tokens(3, 21), "attention_mask": padding("left")} | GREEDY
    generated = ours.generate(**inputs, cache_implementation=cache, disable_compile=True)
    assert torch.equal(generated, eager.generate(**inputs))


@pytest.mark.parametrize(
    ("family", "fast_decode"), [("qwen3", False), ("qwen3", True), ("mistral", False), ("gemma2 unsliding", True)]
)
def test_generate_batch(way, family, fast_decode):
    name = "paged|kernels-community/flash-attn2" if way.is_hub else f"paged|flash_attention_{way.version}"
    ours, eager = untied(build(family, name)), untied(build(family, "eager"))
    prompts = [tokens(n).tolist() for n in (5, 41, 15)]
    generated, ran_fast = generate_batch(ours, prompts, fast_decode, package=way.package)
    assert ran_fast == fast_decode
    loses_an_option = HAS_FAULTY_WRAPPER and family != "qwen3"  # as docs/switching.md warns
    assert (generated == one_by_one(eager, prompts)) != loses_an_option


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_as_eager_attention_is(way, family):
    assert_as_close_as_eager(family, f"flash_attention_{way.version}")


def test_a_model_with_sinks(both):
    """transformers gives it another Hub kernel, for which the same folder can stand."""
    assert_trains_alike(*both("gpt_oss"), "left")
