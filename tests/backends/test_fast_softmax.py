"""`fast_softmax`. Only the hopper backend anchors its softmax; the others must take the argument all the same."""

import pytest
import torch
from support import oracle
from support.cases import cumulative

import pureflash


@pytest.fixture
def attend(target):
    if torch.bfloat16 not in target.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    with pureflash.backend(target.backend):
        yield lambda *operands, **options: pureflash.flash_attn_func(*operands, fast_softmax=True, **options)


def operands(target, len_q, len_k, heads=2, dim=128):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, len_q, heads, dim), *[(1, len_k, 2, dim)] * 2
    return [torch.randn(shape, generator=generator).to(target.device, torch.bfloat16) for shape in shapes]


def assert_right(out, q, k, v, **meaning):
    exact, plain = (oracle.attend(*(x.to(t) for x in (q, k, v)), **meaning)[0] for t in (torch.float64, q.dtype))
    oracle.assert_close("out", out, exact, plain, 2, q.dtype)


@pytest.mark.parametrize(("dim", "window"), [(128, (-1, -1)), (64, (-1, 0)), (128, (447, 0)), (256, (400, 100))])
def test_ordinary_scores(target, attend, dim, window):
    q, k, v = operands(target, 900, 1000, 4, dim)
    assert_right(attend(q, k, v, window_size=window)[0], q[0], k[0], v[0], window=window)


@pytest.mark.parametrize("gain", [5, 7, 40, 1e4], ids=["near", "past the limit", "infinite", "huge"])
@pytest.mark.parametrize(("len_q", "len_k", "dim"), [(700, 700, 128), (130, 9000, 64), (200, 700, 256)])
def test_a_late_key_far_above_the_anchor(target, attend, gain, len_q, len_k, dim):
    """With few rows and many keys, several programs share the tile that overflows."""
    q, k, v = operands(target, len_q, len_k, dim=dim)
    k[0, len_k - 200, 1] = q[0, len_q - 30, 1] * gain * (128 / dim) ** 0.5 * 0.7
    out, lse = attend(q, k, v, return_lse=True)
    assert_right(out[0], q[0], k[0], v[0])
    torch.testing.assert_close(lse[0], oracle.attend(q[0].float(), k[0].float(), v[0].float())[1], rtol=1e-5, atol=1e-3)


def test_only_the_tiles_that_overflow_change(target, attend):
    q, k, v = operands(target, 1500, 1500)
    before = attend(q, k, v)
    q[0, 1400, 1] = k[0, 1000, 1] * 40
    after = attend(q, k, v)
    assert torch.equal(after[:, :1100], before[:, :1100]) and torch.equal(after[:, :, 0], before[:, :, 0])
    assert_right(after[0], q[0], k[0], v[0])


def test_packed_sequences(target, attend):
    q, k, v = (x[0] for x in operands(target, 1500, 1500, 4))
    q[1400, 3] = k[1000, 1] * 40
    offsets = cumulative([600, 900], target.device)
    out = pureflash.flash_attn_varlen_func(q, k, v, offsets, offsets, 900, 900, causal=True, fast_softmax=True)
    for rows in (slice(600), slice(600, None)):
        assert_right(out[rows], q[rows], k[rows], v[rows], causal=True)


def test_other_types_and_training_are_refused():
    x = torch.zeros(1, 4, 2, 8, dtype=torch.bfloat16)
    with pytest.raises(pureflash.InputError, match="fast_softmax is for bfloat16"):
        pureflash.flash_attn_func(*[x.half()] * 3, fast_softmax=True)
    with pytest.raises(pureflash.InputError, match="fast_softmax is for inference"):
        pureflash.flash_attn_func(x.clone().requires_grad_(), x, x, fast_softmax=True)
