"""The Hopper schedule, on calls with more tiles than the GPU has processors."""

import pytest
import torch
from support.calls import assert_matches_oracle, random_on_gpu
from support.cases import check, cumulative, dirty_memory
from support.named import dense, packed
from support.oracle import attend

import pureflash

pytestmark = pytest.mark.skipif(torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU")


@pytest.fixture(autouse=True)
def forced():
    with pureflash.backend("hopper"):
        yield


@pytest.mark.parametrize(
    ("batch", "len_q", "len_k", "heads", "dim", "window"),
    [
        (1, 1100, 3000, 24, 128, (-1, -1)),  # a hand-over in every program, and no whole round
        (3, 1500, 1500, 16, 64, (-1, -1)),
        (7, 100, 2100, 24, 128, (-1, -1)),  # lower tiles
        (40, 33, 100, 8, 64, (-1, -1)),  # too few blocks to hand over
        (1, 130, 20000, 4, 128, (-1, -1)),  # few long rows, each in many parts
        (1, 300, 9000, 2, 64, (-1, 0)),
        (2, 2000, 2000, 16, 128, (-1, 0)),  # tickets
        (2, 2000, 700, 16, 64, (-1, 0)),
        (3, 1300, 9000, 12, 128, (300, 70)),  # several sections of heads
        (1, 2000, 2000, 38, 128, (-1, 0)),  # the first of them short of a head
    ],
)
def test_schedules(batch, len_q, len_k, heads, dim, window):
    q, k, v = random_on_gpu((batch, len_q, heads, dim), *[(batch, len_k, heads // 2, dim)] * 2)
    dirty_memory("cuda")
    out, lse = pureflash.flash_attn_func(q, k, v, window_size=window, return_lse=True)
    for b in range(batch):
        assert_matches_oracle(out[b], q[b], k[b], v[b], window=window)
    expected = attend(q[-1].float(), k[-1].float(), v[-1].float(), window=window)[1]
    torch.testing.assert_close(lse[-1], expected, rtol=0, atol=1e-4)
    for _ in range(50):
        assert torch.equal(pureflash.flash_attn_func(q, k, v, window_size=window), out)


@pytest.mark.parametrize(
    "case",
    [
        dense(1100, 1300, heads=16, key_heads=8, dim=128),
        dense(1300, 1100, heads=16, key_heads=8, causal=True),
        packed(
            [(n, n) for n in (1500, 8, 0, 700, 193, 64, 2100)],
            heads=16,
            key_heads=4,
            dim=128,
            causal=True,
            spare_rows=300,
        ),
        packed([(300, 2000), (1, 700), (200, 200)], heads=32, key_heads=8, dim=128, causal=True, page=16),
        dense(900, 900, heads=16, key_heads=4, dim=256, causal=True),
        dense(700, 1500, heads=24, key_heads=24, dim=128, window=(200, 70), deterministic=True),
        dense(1500, 700, heads=24, key_heads=8, window=(200, 0)),
        dense(600, 600, batch=9, heads=28, key_heads=4, dim=96, causal=True),
        dense(2100, 2100, batch=1, heads=6, key_heads=1, dim=128),
        packed([(n, n + 9) for n in (900, 8, 0, 700, 193)], heads=16, key_heads=8, dim=192, dim_v=128, causal=True),
        packed([(n, n) for n in (900, 8, 0, 700, 193)], heads=16, key_heads=2, causal=True, chunk=300),
        dense(1300, 1300, batch=1, heads=31, key_heads=31, causal=True),
    ],
    ids=[
        "dense",
        "causal",
        "ragged",
        "paged",
        "wide",
        "ordered",
        "unseen rows",
        "seven",
        "one key head",
        "192",
        "chunks",
        "short section",
    ],
)
def test_both_passes_over_many_tiles(case):
    check(case, "hopper", torch.bfloat16, "cuda")


@pytest.mark.parametrize(
    "case",
    [
        dense(600, 600, batch=9, heads=24, key_heads=8, dim=128, window=(70, 0)),
        dense(900, 500, batch=5, heads=32, key_heads=8, window=(100, 200), alibi="heads", deterministic=True),
        dense(600, 700, batch=4, heads=16, key_heads=8, dim=256, window=(70, 0)),
        packed([(n, n) for n in (2100, 8, 0, 1500, 700)], heads=16, key_heads=8, dim=128, window=(100, 0)),
    ],
    ids=["dense", "ordered", "wide", "ragged"],
)
def test_a_lap_for_each_head_under_a_narrow_window(case):
    check(case, "hopper", torch.bfloat16, "cuda")


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_200_repeats_of_a_ragged_batch_have_the_same_bits(dim):
    lengths = [1500, 8, 700, 193, 64, 2100, 1, 400]
    leaves = [x.requires_grad_() for x in random_on_gpu(*[(sum(lengths), heads, dim) for heads in (16, 4, 4)])]
    offsets = cumulative(lengths, "cuda")

    def run(deterministic):
        options = {"causal": True, "deterministic": deterministic, "return_lse": True}
        out, lse = pureflash.flash_attn_varlen_func(*leaves, offsets, offsets, 2100, 2100, **options)
        dq, dk, dv = torch.autograd.grad(out, leaves, out)
        return out, lse, dk, dv, *[dq] * deterministic

    for deterministic in (True, False):
        first = run(deterministic)
        assert all(torch.equal(a, b) for _ in range(200) for a, b in zip(run(deterministic), first, strict=True))


@pytest.mark.parametrize("offsets", [(0, 900, 100, 1000), (0, 1000, 0, 1000), (700, 0, 900, 300)])
def test_offsets_that_decrease_leave_no_tile_waiting(offsets):
    x = random_on_gpu((1000, 2, 64))[0].requires_grad_()
    wild, tame = torch.tensor(offsets, dtype=torch.int32, device="cuda"), cumulative([300, 300, 400], "cuda")
    for cu_seqlens_q in (wild, tame):
        out = pureflash.flash_attn_varlen_func(x, x, x, cu_seqlens_q, wild, 1000, 1000, deterministic=True)
        (gradient,) = torch.autograd.grad(out, x, out)
        assert gradient.cpu().shape == x.shape  # the copy waits for the kernel


def test_backward_passes_on_two_streams_and_in_a_graph():
    """Their programs wait for one another, and may get only some of the processors."""
    leaves = [x.requires_grad_() for x in random_on_gpu(*[(2, 4096, 8, 128)] * 3)]

    def gradients():
        out = pureflash.flash_attn_func(*leaves, causal=True, deterministic=True)
        return torch.autograd.grad(out, leaves, out)

    streams, graph, results = [torch.cuda.Stream() for _ in range(2)], torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            results.append(gradients())
    with torch.cuda.graph(graph):
        results.append(gradients())
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spread", [1.0, 2.7], ids=["flat", "peaked"])
def test_the_error_is_that_of_flash_attention_2(dtype, spread):
    q, k, v = (x.to(dtype) * spread for x in random_on_gpu(*[(1, 4352, 4, 128)] * 3))
    exact = attend(q[0].double(), k[0].double(), v[0].double())[0]
    theirs = torch.ops.aten._flash_attention_forward(q, k, v, None, None, 4352, 4352, 0.0, False, False)[0]
    assert (pureflash.flash_attn_func(q, k, v)[0] - exact).norm() <= 1.1 * (theirs[0] - exact).norm()
