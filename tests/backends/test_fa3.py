"""FlashAttention-3's functions on each backend. Chunks and the cache's options are among the named cases too."""

import pytest
import torch
from support import cache_cases, oracle
from support.cache_cases import CacheCase, CacheInputs
from support.calls import assert_matches_oracle, normal
from support.cases import cumulative, dirty_memory

import pureflash
from pureflash import fa3


def test_a_row_with_no_key_has_an_lse_of_minus_infinity(target):
    q, k, v = normal(target, (1, 9, 4, 64), *[(1, 5, 2, 64)] * 2)
    with pureflash.backend(target.backend):
        for _ in range(4):  # the later ones take the shortcut, and are repeated
            out, lse = fa3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
            assert_matches_oracle(out[0], q[0], k[0], v[0], causal=True)
            assert lse[..., :4].isneginf().all() and lse[..., 4:].isfinite().all()


def test_a_chunked_call_after_a_plain_one(target):
    q, k, v = normal(target, (1, 70, 4, 64), *[(1, 70, 2, 64)] * 2)
    with pureflash.backend(target.backend):
        for chunk in (0, 16):
            out = fa3.flash_attn_func(q, k, v, attention_chunk=chunk)
            assert_matches_oracle(out[0], q[0], k[0], v[0], chunk=chunk)


def test_qkv_with_fewer_key_heads(target):
    qkv, dout = normal(target, (1, 70, 8, 64), (1, 70, 4, 64))
    parts = [x.clone().requires_grad_() for x in qkv.split((4, 2, 2), 2)]
    with pureflash.backend(target.backend):
        out = fa3.flash_attn_qkvpacked_func(qkv.requires_grad_(), causal=True, deterministic=True, num_heads_q=4)
        apart = pureflash.flash_attn_func(*parts, causal=True, deterministic=True)
    assert_matches_oracle(out[0].detach(), *(x[0].detach() for x in parts), causal=True)
    assert torch.equal(torch.autograd.grad(out, qkv, dout)[0], torch.cat(torch.autograd.grad(apart, parts, dout), 2))


@pytest.mark.parametrize("used_keys", [None, (50, 7, 0)])
def test_unused_queries_give_zeros_and_no_gradient(target, used_keys):
    q, k, v, dout = normal(target, (150, 4, 64), *[(150, 2, 64)] * 2, (150, 4, 64))
    starts, used = (0, 80, 100), (66, 0, 50)
    unused = torch.zeros(150, dtype=torch.bool)
    unused[66:100] = True
    q[unused] = dout[unused] = torch.nan
    offsets, leaves = cumulative([80, 20, 50], target.device), [x.requires_grad_() for x in (q, k, v)]
    lengths = [None if x is None else offsets.new_tensor(x) for x in (used, used_keys)]
    dirty_memory(target.device)
    with pureflash.backend(target.backend):
        out, lse = fa3.flash_attn_varlen_func(
            q, k, v, offsets, offsets, 80, 80, *lengths, None, True, return_attn_probs=True
        )
    assert lse[:, unused].isneginf().all()

    def expected(dtype):
        copies = [x.detach().to(dtype).requires_grad_() for x in leaves]
        whole = torch.zeros_like(copies[0])
        for start, len_q, len_k in zip(starts, used, used_keys or (80, 20, 50), strict=True):
            rows, keys = slice(start, start + len_q), slice(start, start + len_k)
            whole[rows] = oracle.attend(copies[0][rows], copies[1][keys], copies[2][keys], causal=True)[0]
        return whole.detach(), *torch.autograd.grad(whole, copies, dout.nan_to_num(0).to(dtype))

    ours = out.detach(), *torch.autograd.grad(out, leaves, dout)
    for name, *results in zip(("out", "dq", "dk", "dv"), ours, expected(torch.float64), expected(q.dtype), strict=True):
        oracle.assert_close(name, *results, 2 if name == "out" else 3, q.dtype)


def test_cache_batch_idx_picks_rows_of_the_page_table(target):
    inputs = CacheInputs(CacheCase(page=16, fa3=True), target.dtype, target.device)
    table = inputs.arguments["page_table"]
    inputs.arguments["page_table"] = torch.cat([table[:1], table.flip(0)])
    inputs.arguments["cache_batch_idx"] = table.new_tensor([4, 3, 2, 1])
    cache_cases.check_inputs(inputs, target.backend, target.dtype, target.device)


def test_pages_behind_the_chunk_may_be_freed(target):
    inputs = CacheInputs(CacheCase((200,), page=16, chunk=64), target.dtype, target.device)
    with pureflash.backend(target.backend):
        expected = inputs.call()
        inputs.arguments["page_table"][0, :12] = -1
        assert torch.equal(inputs.call(), expected)


def test_one_tensor_for_two_arguments_and_then_two(target):
    """A repeated call must not take one for the other."""
    for seed, new in enumerate([(1, 2), (1, 2), (2, 1), (1, 2)]):
        inputs = CacheInputs(CacheCase((20, 5), queries=(1, 2), new=new, page=16), target.dtype, target.device, seed)
        if new == (1, 2):
            inputs.arguments["cu_seqlens_k_new"] = inputs.arguments["cu_seqlens_q"]
        cache_cases.check_inputs(inputs, target.backend, target.dtype, target.device)
