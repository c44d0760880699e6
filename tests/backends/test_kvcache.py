"""Calls on a KV cache: results against the oracle, and that only the appended slots change."""

import pytest
import torch
from support import cache_cases
from support.cache_cases import CacheCase, CacheInputs
from support.calls import assert_matches_oracle, normal

import pureflash


def same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def call(target, arguments, **changes):
    with pureflash.backend(target.backend):
        return pureflash.flash_attn_with_kvcache(**arguments | changes)


@pytest.mark.parametrize("name", cache_cases.NAMED)
def test_named_case(target, name):
    several = target.backend == "torch" or name in ("one token", "rotary in halves")
    for dtype in target.dtypes if several else target.dtypes[:1]:
        cache_cases.check(cache_cases.NAMED[name], target.backend, dtype, target.device)


@pytest.mark.parametrize("seed", range(40))
def test_random_case(target, seed):
    if target.interpreted and seed >= 12:
        pytest.skip("the interpreter is slow")
    case = cache_cases.random_case(seed, 300 if target.interpreted else 5000)
    cache_cases.check(case, target.backend, target.dtype, target.device, seed)


@pytest.mark.parametrize("page", [0, 16])
@pytest.mark.parametrize("garbage", [0.0, torch.inf])
def test_unused_slots_change_no_bit(target, page, garbage):
    inputs = CacheInputs(CacheCase((32, 64, 96, 48), new=0, page=page), target.dtype, target.device)
    with_nan = call(target, inputs.arguments)
    inputs.pool.nan_to_num_(garbage)
    assert same_bits(call(target, inputs.arguments), with_nan)


@pytest.mark.parametrize("splits", [1, 3])
def test_fixed_splits_do_not_depend_on_the_batch(target, splits):
    lengths = (400, 3, 130) if target.interpreted else (4096, *range(5, 4000, 129))
    case = CacheCase(lengths, page=16, splits=splits)
    arguments = CacheInputs(case, target.dtype, target.device).arguments
    alone = {name: arguments[name][:1] for name in ("q", "k", "v", "cache_seqlens", "block_table")}
    assert same_bits(call(target, arguments, **alone), call(target, arguments)[:1])


@pytest.mark.parametrize("queries", [1, 140])
@pytest.mark.parametrize("fault", ["past the row", "unallocated page", "page past the pool", "row past the cache"])
def test_an_append_with_no_place_stores_nothing_for_its_sequence(target, fault, queries):
    case = CacheCase((31, 10), new=2, queries=queries, page=16 * ("page" in fault), shuffled_rows="cache" in fault)
    inputs = CacheInputs(case, target.dtype, target.device)
    arguments, before, expected = inputs.arguments, inputs.pool.clone(), inputs.expected_pool()
    expected[inputs.slots(0, 31, 33)] = torch.nan
    if fault == "past the row":
        arguments["cache_seqlens"][0] = inputs.pool.shape[1] - 1
    elif fault == "row past the cache":
        arguments["cache_batch_idx"][0] = len(inputs.pool)
    else:
        arguments["block_table"][0, 2] = -1 if fault == "unallocated page" else len(inputs.pool)
    if target.backend == "torch":
        with pytest.raises(RuntimeError, match=r"cache_seqlens|block_table|cache_batch_idx"):
            call(target, arguments)
        expected = before
    else:
        assert call(target, arguments)[1].isfinite().all()
    torch.testing.assert_close(inputs.pool, expected, rtol=0, atol=0, equal_nan=True)


def test_a_table_of_minus_one_is_padding_whatever_the_length(target):
    inputs = CacheInputs(CacheCase((20, 0), page=16), target.dtype, target.device)
    before = inputs.pool.clone()
    inputs.arguments["block_table"].fill_(-1)
    inputs.arguments["v"].fill_(torch.nan)
    assert not call(target, inputs.arguments).any() and same_bits(inputs.pool, before)


def test_pages_behind_the_window_may_be_freed(target):
    inputs = CacheInputs(CacheCase((200,), page=16, window=(40, 0)), target.dtype, target.device)
    expected = call(target, inputs.arguments)
    inputs.arguments["block_table"][0, :10] = -1
    assert same_bits(call(target, inputs.arguments), expected)


def test_caches_that_overlap_by_all_but_a_page(target):
    """As transformers lays them out: page i of V is page i + 1 of K."""
    storage, q, k, v = normal(target, (7, 8, 2, 64), (1, 1, 2, 64), (1, 1, 2, 64), (1, 1, 2, 64))
    expected = storage.clone()
    expected[0, 3], expected[1, 3] = k[0, 0], v[0, 0]
    table = torch.tensor([[4, 0]], dtype=torch.int32, device=q.device)
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_with_kvcache(q, storage[:-1], storage[1:], k, v, cache_seqlens=11, block_table=table)
    assert torch.equal(storage, expected)
    assert_matches_oracle(out[0], q[0], *(expected[pages].flatten(0, 1)[:12] for pages in ([4, 0], [5, 1])))


def test_no_lengths_means_the_whole_cache_and_the_raw_op_agrees(target):
    q, k, v, buffer = normal(target, (2, 1, 4, 64), (3, 600, 2, 64), (3, 600, 2, 64), (2, 1, 4, 64))
    with pureflash.backend(target.backend):
        outs = [pureflash.flash_attn_with_kvcache(q, k, v), pureflash.flash_attn_func(q, k[:2], v[:2])]
        out, lse = pureflash.fwd_kvcache(q, k, v, out=buffer)
    assert out is buffer and lse.shape == (2, 4, 1)
    for x in (*outs, out):
        assert_matches_oracle(x[1], q[1], k[1], v[1])


def test_two_appends_compile_into_one_graph(target):
    def steps(q, k_cache, v_cache, lengths):
        first = pureflash.flash_attn_with_kvcache(q, k_cache, v_cache, q, q * 2, cache_seqlens=lengths)
        second = pureflash.flash_attn_with_kvcache(q, k_cache, v_cache, first, q, cache_seqlens=lengths + 1)
        return first, second, k_cache[:, 6].clone()

    torch._dynamo.reset()
    q, *caches = normal(target, (2, 1, 2, 64), (2, 64, 2, 64), (2, 64, 2, 64))
    lengths, copies = torch.tensor([5, 9], dtype=torch.int32, device=q.device), [x.clone() for x in caches]
    with pureflash.backend(target.backend):
        compiled, eager = torch.compile(steps, fullgraph=True)(q, *caches, lengths), steps(q, *copies, lengths)
    torch.testing.assert_close([*compiled, *caches], [*eager, *copies], rtol=0, atol=0)


def test_autocast_appends_to_the_cache_itself(target):
    inputs = CacheInputs(CacheCase(), torch.float32, target.device)
    expected = inputs.expected_pool()
    with torch.autocast(target.device, target.dtype):
        call(target, inputs.arguments)
    assert same_bits(inputs.pool, expected)
