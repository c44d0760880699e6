"""Bad input is refused with the argument's name and what would work."""

import pytest
import torch

import pureflash


def zeros(*shape, dtype=torch.float32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


DENSE = {"q": zeros(2, 5, 4, 8), "k": zeros(2, 6, 2, 8), "v": zeros(2, 6, 2, 8)}
PACKED = {"q": zeros(5, 4, 8), "k": zeros(6, 2, 8), "v": zeros(6, 2, 8)}
PACKED |= {"cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 3, 6)}
PAGED = {"k": zeros(3, 2, 2, 8), "v": zeros(3, 2, 2, 8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": [1.0]}, "must be tensors, not list"),
        ({"q": zeros(5, 4, 8)}, r"q has shape \(5, 4, 8\); it must be \(batch, length"),
        ({"k": zeros(6, 2, 8)}, "k has shape"),
        ({"v": zeros(2, 7, 2, 8)}, r"v has shape \(2, 7, 2, 8\)"),
        ({"q": zeros(3, 5, 4, 8)}, "k has batch size 2; it must be q's, 3"),
        ({"q": zeros(2, 5, 3, 8)}, "q has 3 heads.*multiple of the 2"),
        ({"k": zeros(2, 6, 2, 4)}, "k has head size 4; it must be q's, 8"),
        ({"v": zeros(2, 6, 2, 520)}, "1 to 512"),
        ({"q": zeros(2, 1, 4, 8).expand(2, 2**29 + 1, 4, 8)}, "the limit is 536870912"),
        ({"q": zeros(2, 5, 4, 8, dtype=torch.int64)}, "q is torch.int64; it must be torch.bfloat16 or"),
        ({"v": zeros(2, 6, 2, 8, dtype=torch.float16)}, "v is torch.float16; it must be torch.float32"),
        ({"k": zeros(2, 6, 2, 8, device="meta")}, "k is on meta; it must be on cpu"),
        ({"dropout_p": 1.0}, "dropout_p is 1.0"),
        ({"dropout_p": -0.1}, "dropout_p is -0.1"),
        ({"dropout_p": None}, "dropout_p is None; it must be a number"),
        ({"dropout_p": 0.1, "softcap": 5.0}, "pass only one"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        ({"softmax_scale": float("nan")}, "softmax_scale is nan"),
        ({"softmax_scale": torch.ones((), requires_grad=True)}, "lose its gradient"),
        ({"window_size": 5}, "window_size is 5; it must be two integers"),
        ({"window_size": (1.5, 0)}, "window_size"),
        ({"window_size": (None, 0)}, "-1 for no limit"),
        ({"alibi_slopes": zeros(3)}, r"alibi_slopes has shape \(3,\); it must be \(4,\) or \(2, 4\)"),
        ({"alibi_slopes": zeros(4, dtype=torch.float16)}, "alibi_slopes is torch.float16"),
        ({"s_aux": zeros(2)}, r"s_aux has shape \(2,\); it must be \(4,\)"),
        ({"attn_mask": zeros(2, 6)}, r"must broadcast to \(2, 4, 5, 6\)"),
        ({"attn_mask": zeros(5, 6, dtype=torch.int64)}, "attn_mask is torch.int64"),
        ({"return_lse": True, "return_attn_probs": True}, "pass one"),
    ],
)
def test_dense(change, message):
    with pytest.raises(RuntimeError, match=message):
        pureflash.flash_attn_func(**DENSE | change)


def test_an_empty_mask_reaches_no_backend():
    with pytest.raises(RuntimeError, match="must cover the longest sequence"):
        pureflash.flash_attn_varlen_func(**PACKED, max_seqlen_q=3, max_seqlen_k=3, attn_mask=zeros(3, 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(1, 5, 4, 8)}, r"it must be \(rows, heads"),
        ({"cu_seqlens_q": torch.tensor([0, 2, 5])}, "cu_seqlens_q is torch.int64; it must be torch.int32"),
        ({"cu_seqlens_q": [0, 2, 5]}, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_k": ints(0, 6)}, r"cu_seqlens_k has shape \(2,\); it must be \(3,\)"),
        ({"cu_seqlens_k": ints(0, 4, 3)}, r"cu_seqlens_k\[2\] is 3, below 4"),
        ({"cu_seqlens_q": ints(-1, 2, 5)}, r"cu_seqlens_q\[0\] is -1"),
        ({"cu_seqlens_k": ints(0, 3, 7)}, "cu_seqlens_k ends at 7, but k has only 6 rows"),
        ({"seqused_k": ints(4, 1)}, "seqused_k gives sequence 0 4 keys"),
        ({"leftpad_k": ints(0, 4)}, r"leftpad_k\[1\] is 4"),
        ({"block_table": ints([0], [1])}, r"it must be \(pages, page size"),
        (PAGED | {"block_table": ints([0], [1])}, "its part of block_table holds 0 to 2"),
        (PAGED | {"block_table": ints([0, 1], [2, -1])}, "sequence 1 page -1; k has pages 0 to 2"),
        ({"out": zeros(5, 4, 4)}, r"out has shape \(5, 4, 4\); it must be \(5, 4, 8\)"),
        ({"return_softmax": True}, "needs a dropout rate above 0"),
        ({"return_softmax": True, "p_dropout": 0.1}, "max_seqlen_q and max_seqlen_k size S_dmask"),
    ],
)
def test_packed(change, message):
    with pytest.raises(RuntimeError, match=message):
        pureflash.varlen_fwd(**PACKED | change)


def test_stacked_inputs():
    with pytest.raises(RuntimeError, match=r"qkv has shape .* \(batch, length, 3, heads"):
        pureflash.flash_attn_qkvpacked_func(zeros(2, 5, 2, 4, 8))


def test_a_mask_shorter_than_a_packed_sequence():
    with pytest.raises(RuntimeError, match="attn_mask covers 2 by 3, but sequence 1 is 3 by 3"):
        pureflash.flash_attn_varlen_func(**PACKED, max_seqlen_q=3, max_seqlen_k=3, attn_mask=zeros(2, 3))


def test_backward_with_dropout_needs_the_state_and_writes_nothing_without():
    out, lse, _, _ = pureflash.fwd(**DENSE, p_dropout=0.1)
    dq = torch.ones_like(out)
    with pytest.raises(RuntimeError, match="rng_state must be a tensor"):
        pureflash.bwd(out, **DENSE, out=out, softmax_lse=lse, dq=dq, p_dropout=0.1)
    assert (dq == 1).all()


def test_paged_keys_have_no_backward():
    arguments = PACKED | PAGED | {"q": zeros(5, 4, 8).requires_grad_(), "block_table": ints([0, 1], [2, 0])}
    out = pureflash.flash_attn_varlen_func(**arguments, max_seqlen_q=3, max_seqlen_k=3)
    with pytest.raises(RuntimeError, match="block_table has no backward"):
        out.sum().backward()


CACHED = {"q": zeros(2, 1, 4, 8), "k": zeros(2, 1, 2, 8) + 1, "v": zeros(2, 1, 2, 8) + 1, "cache_seqlens": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 64}, "cache_seqlens is 64 and 1 keys are new; the cache holds 0 to 64"),
        ({"cache_seqlens": ints(3, 64)}, "cache_seqlens gives sequence 1 64 keys and 1 new"),
        ({"cache_seqlens": ints(3, -2)}, "cache_seqlens gives sequence 1 -2 keys"),
        ({"cache_seqlens": torch.tensor([3, 3])}, "cache_seqlens is torch.int64; it must be torch.int32"),
        ({"cache_seqlens": None}, "they need cache_seqlens"),
        ({"v": None}, "v must be a tensor"),
        ({"k": zeros(2, 1, 4, 8)}, r"k has shape \(2, 1, 4, 8\); it must be \(2, 1, 2, 8\)"),
        ({"q": zeros(3, 1, 4, 8)}, "k_cache has 2 rows for 3 sequences"),
        ({"k_cache": zeros(2, 64, 8, 2).mT}, "each must end in 1"),
        ({"rotary_cos": zeros(63, 4), "rotary_sin": zeros(63, 4)}, r"it must be \(at least 64, at most 4\)"),
        ({"rotary_cos": zeros(64, 4)}, "rotary_sin must be a tensor"),
        ({"k": None, "v": None, "rotary_cos": zeros(64, 4)}, "they need k and v"),
        ({"block_table": ints([0], [1]), "cache_leftpad": ints(0, 0)}, "neither cache_batch_idx nor cache_leftpad"),
        ({"cache_batch_idx": ints(0, 2)}, r"cache_batch_idx\[1\] is 2; the cache has rows 0 to 1"),
        ({"cache_leftpad": ints(0, 4)}, r"cache_leftpad\[1\] is 4"),
        ({"num_splits": 129}, "num_splits is 129"),
    ],
)
def test_cached(change, message):
    caches = {"k_cache": zeros(2, 64, 2, 8), "v_cache": zeros(2, 64, 2, 8)}
    with pytest.raises(RuntimeError, match=message):
        pureflash.flash_attn_with_kvcache(**CACHED | caches | change)
    assert not caches["k_cache"].any() and not caches["v_cache"].any()
