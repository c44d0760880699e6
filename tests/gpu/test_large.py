"""Offsets past 2**31 and grids past 65,535."""

import pytest
import torch
from support.calls import assert_matches_oracle, attend_with_gradients, random_on_gpu

import pureflash

pytestmark = pytest.mark.skipif(torch.cuda.get_device_properties().total_memory < 2**35, reason="needs 32 GiB")


@pytest.fixture(autouse=True)
def free_memory():
    yield
    torch.cuda.empty_cache()


def test_many_short_dense_sequences(kernel_target):
    tensors = random_on_gpu(*[(28800, 15, 16, 72)] * 4)
    whole, alone = (attend_with_gradients(kernel_target, *(x[first:] for x in tensors)) for first in (0, -3))
    for a, b in zip(whole, alone, strict=True):
        torch.testing.assert_close(a[-3:], b)


def test_80000_packed_sequences(target):
    tensors = random_on_gpu(*[(80000, 16, 2, 64)] * 4)
    offsets = torch.arange(80001, dtype=torch.int32, device="cuda") * 16
    results = attend_with_gradients(target, *(x.flatten(0, 1) for x in tensors), offsets, offsets, 16, 16)
    for whole, alone in zip(results, attend_with_gradients(target, *(x[-9:] for x in tensors)), strict=True):
        torch.testing.assert_close(whole[-9 * 16 :], alone.flatten(0, 1), rtol=0.02, atol=0.02)
    assert_matches_oracle(results[0][-16:], *(x[-1] for x in tensors[:3]))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_view_that_reaches_past_2_to_the_31(target, axis):
    strides = [8 * 3 * 64, 3 * 64, 64, 1]
    shape = (3, 8, 3, 64)
    strides[axis] = 2**31 // (shape[axis] - 1) // 64 * 64 + 8192
    x = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device="cuda").copy_(*random_on_gpu(shape))
    far, near = (attend_with_gradients(target, y, y, y, y) for y in (x, x.contiguous()))
    torch.testing.assert_close(far, near)


def test_pages_past_2_to_the_31(target):
    pool = torch.empty(70000, 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    q, pool[69990:] = random_on_gpu((5, 8, 128), (10, 2, 16, 8, 128))
    table = torch.arange(69990, 70000, dtype=torch.int32, device="cuda")[None]
    cu_q, cu_k = (torch.tensor([0, n], dtype=torch.int32, device="cuda") for n in (5, 160))
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_varlen_func(q, pool[:, 0], pool[:, 1], cu_q, cu_k, 5, 160, block_table=table)
    assert_matches_oracle(out, q, *(pool[69990:, i].flatten(0, 1) for i in (0, 1)))


@pytest.mark.parametrize("queries", [1, 100])
def test_an_append_past_2_to_the_31(target, queries):
    pool = torch.empty(70000, 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    q, new, pool[69990:] = random_on_gpu((1, queries, 32, 128), (2, 1, 1, 8, 128), (10, 2, 16, 8, 128))
    table = torch.arange(69990, 70000, dtype=torch.int32, device="cuda")[None]
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_with_kvcache(q, pool[:, 0], pool[:, 1], *new, cache_seqlens=159, block_table=table)
    assert torch.equal(pool[-1, :, -1], new[:, 0, 0])
    assert_matches_oracle(out[0], q[0], *(pool[69990:, i].flatten(0, 1) for i in (0, 1)))
