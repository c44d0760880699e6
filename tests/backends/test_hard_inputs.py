"""Inputs that have broken other attention kernels. Those that need a real GPU are in gpu/."""

import pytest
import torch
from support import oracle
from support.calls import assert_right, attend_with_gradients, normal
from support.cases import check, cumulative, dirty_memory
from support.named import packed

import pureflash


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_garbage_past_seqused_changes_no_bit(target, garbage):
    q, k, v = normal(target, (4, 8, 64), (4, 128, 8, 64), (4, 128, 8, 64))
    used = torch.tensor([32, 64, 96, 48], dtype=torch.int32, device=q.device)
    unused = (torch.arange(128, device=q.device) >= used[:, None])[..., None, None]
    offsets = cumulative([1] * 4, q.device), cumulative([128] * 4, q.device)
    with pureflash.backend(target.backend):
        dirty, clean = (
            pureflash.varlen_fwd(q, *(x.masked_fill(unused, fill).flatten(0, 1) for x in (k, v)), *offsets, None, used)
            for fill in (garbage, 0)
        )
    assert torch.equal(dirty[0], clean[0]) and torch.equal(dirty[1], clean[1])


def test_a_nan_row_after_the_last_sequence(target):
    case = packed(((199, 199),), heads=2, dim=128, spare_rows=1)
    check(case, target.backend, target.dtype, target.device)


def test_rows_outside_every_sequence_are_zero(target):
    q, k, v, dout = normal(target, *[(300, 2, 64)] * 4)
    for x in (q, k, v, dout):
        x[:3] = x[298:] = torch.nan
    offsets = cumulative([144, 151], q.device) + 3
    results = attend_with_gradients(target, q, k, v, dout, offsets, offsets, 151, 151)
    for x in results:
        assert not x[:3].any() and not x[298:].any() and x.isfinite().all() and x[3].any()


def test_nan_in_one_sequence_stays_there(target):
    q, k, v, dout = normal(target, *[(150, 2, 64)] * 4)
    offsets = cumulative([50, 30, 70], q.device)
    clean = attend_with_gradients(target, q, k, v, dout, offsets, offsets, 70, 70)
    for x in (q, k, v, dout):
        x[50:80] = torch.nan
    for dirty, x in zip(attend_with_gradients(target, q, k, v, dout, offsets, offsets, 70, 70), clean, strict=True):
        assert torch.equal(dirty[:50], x[:50]) and torch.equal(dirty[80:], x[80:])


def test_an_empty_batch(target):
    q, k, v = normal(target, (0, 128, 8, 64), (0, 16, 8, 64), (0, 16, 8, 64))
    results = attend_with_gradients(target, q, k, v, q)
    assert [x.shape for x in results] == [q.shape, q.shape, k.shape, v.shape]


def test_no_packed_sequences(target):
    q, k, v = normal(target, *[(5, 2, 64)] * 3)
    offsets = cumulative([], q.device)
    assert not any(x.any() for x in attend_with_gradients(target, q, k, v, q, offsets, offsets, 0, 0))


def test_unaligned_starts(target):
    shape = (6, 64, 4, 64) if not target.interpreted else (2, 20, 2, 64)
    buffers = normal(target, *[(torch.Size(shape).numel() + 3,)] * 3)
    q, k, v = (x[start:][: len(x) - 3].view(shape) for start, x in enumerate(buffers, 1))
    assert_right(target, q, k, v)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
        lambda x: torch.cat([x, x[..., :3]], -1)[..., :64],
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: x[:1, :, :1].expand_as(x),
    ],
    ids=["heads first", "length first", "strided channels", "odd row stride", "every other row", "expanded"],
)
def test_views(target, view):
    assert_right(target, *map(view, normal(target, *[(2, 70, 2, 64)] * 3)), causal=True)


def test_the_layout_of_dout(target):
    q, k, v, dout = normal(target, (2, 32, 4, 128), (2, 32, 1, 128), (2, 32, 1, 128), (2, 32, 4, 128))
    ones = dout.new_ones(()).expand_as(dout)
    for view in (dout.transpose(0, 1).contiguous().transpose(0, 1), torch.cat([dout, dout], -1)[..., 3:131], ones):
        results = (attend_with_gradients(target, q, k, v, x) for x in (view, view.contiguous()))
        assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


def test_one_shape_in_changing_layouts_and_types(target):
    for dtype in (*target.dtypes[:2], target.dtype):
        q, kv = (x.to(dtype) for x in normal(target, (2, 64, 2, 64), (2, 64, 2, 2, 64)))
        assert_right(target, q, kv[:, :, :, 0].contiguous(), kv[:, :, :, 1].contiguous())
        assert_right(target, q, kv[:, :, :, 0], kv[:, :, :, 1])


def test_very_negative_scores(target):
    q, v = normal(target, *[(1, 200, 2, 128)] * 2)
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_func(q.fill_(64), -q, v)
    exact, plain = (oracle.attend(q[0].to(t), -q[0].to(t), v[0].to(t))[0] for t in (torch.float64, q.dtype))
    oracle.assert_close("out", out[0], exact, plain, 2, q.dtype)
    torch.testing.assert_close(exact, v[0].double().mean(0).expand_as(exact))


@pytest.mark.parametrize("dim", [64, 128], ids=["exact scale", "rounding scale"])
def test_huge_scores(target, dim):
    dtype = torch.float32 if target.interpreted else torch.bfloat16
    x = torch.full((1, 1, 1, dim), 133120, dtype=dtype, device=target.device)
    with pureflash.backend(target.backend):
        assert torch.equal(pureflash.flash_attn_func(x, x, x), x)
    if (target.backend, target.device, dim) == ("torch", "cuda", 128):
        pytest.xfail("the backward pass of PyTorch's flash kernel overflows, also under its own SDPA")
    _, dq, dk, dv = attend_with_gradients(target, x, x, x, torch.ones_like(x))
    assert not dq.any() and not dk.any() and (dv == 1).all()


@pytest.mark.parametrize("size", [30, 1e3, 3e4, 1e6, 1e12])
def test_scores_of_every_size_pick_the_largest(target, size):
    """The top score grows from key block to key block, through all magnitudes up to size**2."""
    dtype = torch.float32 if target.interpreted else torch.bfloat16
    (v,) = (x.to(dtype) for x in normal(target, (1, 300, 1, 64)))
    q, k = torch.zeros_like(v[:, :3]), torch.zeros_like(v)
    q[..., 0] = size
    k[0, :, 0, 0] = torch.linspace(-1, 0.5, 300) * size
    k[0, 290, 0, 0] = size
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_func(q, k, v, softmax_scale=0.13)
    torch.testing.assert_close(out, v[:, 290:291].expand_as(out), rtol=2**-7, atol=1e-5)


def test_a_mask_of_the_lowest_float_is_a_number(target):
    q, k, v = (x.float() for x in normal(target, *[(1, 40, 2, 64)] * 3))
    mask = q.new_full((40, 40), torch.finfo(torch.float32).min).triu()
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_func(q, k, v, attn_mask=mask)
    torch.testing.assert_close(out[0], oracle.attend(q[0], k[0], v[0], mask=mask)[0], rtol=1e-4, atol=1e-5)


def test_offsets_past_the_tensor_are_named_on_the_host(target):
    if target.backend != "torch":
        pytest.skip("kernels cannot raise")
    (x,) = normal(target, (256, 16, 256))
    offsets = cumulative([256] * 3, x.device)
    with pureflash.backend("torch"), pytest.raises(RuntimeError, match=r"cu_seqlens_q ends at 768.* 256 rows"):
        pureflash.flash_attn_varlen_func(x, x, x, offsets, offsets, 256, 256)


@pytest.mark.parametrize("offsets", [[0, 64, 128, 192], [0, 40, 10, 64], [-(2**31), 2**31 - 1, -5, 7], [99, 0, 0, -1]])
def test_wild_offsets_reach_nothing_outside(target, offsets):
    """The tensors lie between NaN, which a stray read would bring into a result."""
    if target.backend == "torch":
        pytest.skip("it raises")
    (room,) = normal(target, (192, 2, 64))
    room[:64] = room[128:] = torch.nan
    x, wild = room[64:128], torch.tensor(offsets, dtype=torch.int32, device=room.device)
    tame = cumulative([20, 20, 24], room.device)
    table = torch.stack([wild[1:], wild[:3]], 1)
    dirty_memory(room.device)
    with pureflash.backend(target.backend):
        pool = x.view(4, 16, 2, 64)
        assert pureflash.varlen_fwd(x, x, x, tame, wild)[0].isfinite().all()
        assert pureflash.varlen_fwd(x, x, x, tame, tame, None, wild[1:], wild[:3])[0].isfinite().all()
        assert pureflash.varlen_fwd(x, pool, pool, tame, wild, block_table=table)[0].isfinite().all()
    attend_with_gradients(target, x, x, x, x, wild, wild, 64, 64)
    assert room[:64].isnan().all() and room[128:].isnan().all() and x.isfinite().all()
