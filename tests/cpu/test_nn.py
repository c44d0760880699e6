"""`nn.Attention` in float64, against its definition written out with the oracle."""

import dataclasses

import pytest
import torch
from support import oracle
from support.layers import attention_by_definition

import pureflash
from pureflash.nn import Attention, AttentionConfig

DECODER = AttentionConfig(24, 4, 2, 8, causal=True, rotary_dim=8)
CONFIGS = {
    "plain": AttentionConfig(24, 3),
    "decoder": DECODER,
    "sliding": dataclasses.replace(DECODER, window_size=(3, 0), softcap=2.0, softmax_scale=0.9, qkv_bias=True),
    "encoder": AttentionConfig(24, 2, 1, out_bias=True, rotary_dim=4, rotary_base=50.0, rotary_interleaved=True),
}


def made(config, length=11):
    torch.manual_seed(0)
    return Attention(config, dtype=torch.float64), torch.randn(2, length, 24, dtype=torch.float64)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-6)  # the rotary tables are float32


@pytest.mark.parametrize("name", CONFIGS)
def test_results_and_gradients(name):
    module, x = made(CONFIGS[name])
    mask = torch.rand(11, 11) > 0.2
    results = module(x, attn_mask=mask), attention_by_definition(module, x, mask)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(out.square().mean(), list(module.parameters())) for out in results))


def test_it_is_torchs_multihead_attention():
    module, x = made(AttentionConfig(24, 3))
    theirs = torch.nn.MultiheadAttention(24, 3, bias=False, batch_first=True, dtype=torch.float64)
    weights = torch.cat([module.q_proj.weight, module.k_proj.weight, module.v_proj.weight])
    theirs.load_state_dict({"in_proj_weight": weights, "out_proj.weight": module.o_proj.weight})
    torch.testing.assert_close(module(x), theirs(x, x, x)[0])


def test_packed_sequences_stay_apart():
    module, (x, _) = made(DECODER)
    out = module(x, cu_seqlens=torch.tensor([0, 4, 4, 11], dtype=torch.int32))
    assert_close(out, torch.cat([module(x[None, :4])[0], module(x[None, 4:])[0]]))


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_cache_continues_the_sequences(name):
    module, x = made(CONFIGS[name])
    cache = module.new_cache(2, 11)
    cache.k.fill_(torch.nan)
    for _ in range(2):
        for start, end in ((0, 6), (6, 7), (7, 11)):
            assert_close(module(x[:, start:end], cache=cache), module(x[:, :end])[:, start:])
        cache.reset()


@torch.no_grad()
def test_uneven_prompts_and_a_full_cache():
    module, x = made(DECODER, 8)
    cache = module.new_cache(2, 8)
    module(x, cache=cache)
    before = cache.k.clone()
    with pytest.raises(pureflash.InputError, match="holds 8 of 8 tokens; 1 more do not fit"):
        module(x[:, :1], cache=cache)
    assert torch.equal(cache.k, before) and cache.lengths.tolist() == [8, 8]
    cache.lengths.copy_(torch.tensor([3, 7]))
    assert_close(module(x[[0, 1], [3, 7], None], cache=cache)[:, 0], module(x)[[0, 1], [3, 7]])


@torch.no_grad()
def test_a_cache_with_other_rotary_tables_is_refused():
    module, x = made(DECODER)
    cache = made(dataclasses.replace(DECODER, rotary_base=50.0))[0].new_cache(2, 11)
    with pytest.raises(pureflash.InputError, match="another config"):
        module(x, cache=cache)
    assert not cache.lengths.any()


def test_a_cache_outlives_inference_mode():
    module, x = made(DECODER)
    with torch.inference_mode():
        cache = module.new_cache(2, 11)
        module(x[:, :6], cache=cache)
    with torch.no_grad():
        assert_close(module(x[:, 6:], cache=cache), module(x)[:, 6:])
    cache.reset()
    assert not cache.lengths.any()


def test_dropout_only_in_training():
    module, x = made(dataclasses.replace(DECODER, dropout_p=0.5))
    assert not torch.equal(module(x), module(x))
    with torch.no_grad(), pytest.raises(pureflash.InputError, match=r"eval\(\)"):
        module(x, cache=module.new_cache(2, 11))
    assert_close(module.eval()(x), attention_by_definition(module, x))


def test_made_on_the_meta_device_and_then_loaded():
    module, x = made(DECODER)
    loaded = Attention(DECODER, device="meta", dtype=torch.float64).to_empty(device="cpu")
    loaded.load_state_dict(module.state_dict())
    assert torch.equal(loaded(x), module(x))


@torch.no_grad()
def test_autocast():
    module, x = made(DECODER)
    exact = module(x)
    module.float()
    with torch.autocast("cpu", torch.bfloat16):
        plain = attention_by_definition(module, x.float())
        for cache in (None, module.new_cache(2, 11), module.new_cache(2, 11, dtype=torch.bfloat16)):
            oracle.assert_close("out", module(x.float(), cache=cache), exact, plain, 2, torch.bfloat16)


def test_compiled_training_and_decoding():
    torch._dynamo.reset()
    module, x = made(DECODER)
    compiled, cache = torch.compile(module, fullgraph=True, backend="aot_eager"), module.new_cache(2, 11)
    assert_close(*(torch.autograd.grad(call(x).sum(), module.k_proj.weight) for call in (compiled, module)))
    with torch.no_grad():  # more steps than torch would compile graphs for
        assert_close(torch.cat([compiled(token.clone(), cache=cache) for token in x.split(1, 1)], 1), module(x))


def test_bad_calls():
    module, x = made(DECODER)
    cache = module.new_cache(2, 11)
    for call, message in (
        (lambda: module(x[0]), r"x has shape \(11, 24\); it must be \(batch, length, 24\)"),
        (lambda: module(x[0], cu_seqlens=[0, 11]), "cu_seqlens must be a tensor, not list"),
        (lambda: module(x[0], cu_seqlens=torch.tensor([[0, 11]]).int()), r"cu_seqlens has shape \(1, 2\)"),
        (lambda: module(x, cache=cache), r"torch.no_grad\(\)"),
        (lambda: module(x, cache=cache, attn_mask=x), "neither attn_mask nor cu_seqlens"),
        (lambda: torch.no_grad()(module)(x[:1], cache=cache), "batch size 1; the cache was made for 2"),
        (lambda: module.new_cache(2, 0), "capacity is 0"),
        (lambda: Attention({"embed_dim": 8}), "must be an AttentionConfig"),
    ):
        with pytest.raises(pureflash.InputError, match=message):
            call()
    assert not cache.lengths.any()
