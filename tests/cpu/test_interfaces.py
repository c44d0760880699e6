"""The functions' signatures, and FlashAttention-2's conventions for what they return."""

import inspect

import flash_attn
import pytest
import torch
from flash_attn import flash_attn_interface as interface
from support import oracle
from support.cases import cumulative

import pureflash

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
OURS = "s_aux=None attn_mask=None return_lse=False"
CU_MAX = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
MID = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
G = "dout q k v out softmax_lse"
RAW = "is_causal=False window_size_left=-1 window_size_right=-1 softcap=0.0"
RAW_VARLEN = (
    f"alibi_slopes=None max_seqlen_q=0 max_seqlen_k=0 p_dropout=0.0 softmax_scale=None zero_tensors=False {RAW}"
)
RAW_DENSE = f"alibi_slopes=None p_dropout=0.0 softmax_scale=None {RAW}"
RAW_END = "deterministic=False gen=None rng_state=None"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL} {OURS} fast_softmax=False",
    "flash_attn_qkvpacked_func": f"qkv {TAIL} {OURS}",
    "flash_attn_kvpacked_func": f"q kv {TAIL} {OURS}",
    "flash_attn_varlen_func": f"q k v {CU_MAX} {TAIL} block_table=None {OURS} fast_softmax=False",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL} {OURS}",
    "flash_attn_varlen_kvpacked_func": f"q kv {CU_MAX} {TAIL} {OURS}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) "
    "softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False s_aux=None "
    "k_descale=None v_descale=None shared_prefix_len=0",
    "_flash_attn_forward": f"q k v {MID} return_softmax",
    "_flash_attn_varlen_forward": f"q k v {CU_MAX} dropout_p softmax_scale causal window_size_left=-1 "
    "window_size_right=-1 softcap=0.0 alibi_slopes=None return_softmax=False block_table=None leftpad_k=None "
    "seqused_k=None zero_tensors=False num_splits=0",
    "_flash_attn_backward": f"{G} dq dk dv {MID} deterministic rng_state=None",
    "_flash_attn_varlen_backward": f"{G} dq dk dv {CU_MAX} {MID} deterministic rng_state=None zero_tensors=False",
    "fwd": f"q k v out=None {RAW_DENSE} return_softmax=False gen=None",
    "varlen_fwd": "q k v cu_seqlens_q cu_seqlens_k out=None seqused_k=None leftpad_k=None block_table=None "
    f"{RAW_VARLEN} return_softmax=False gen=None",
    "bwd": f"{G} dq=None dk=None dv=None {RAW_DENSE} {RAW_END}",
    "varlen_bwd": f"{G} cu_seqlens_q cu_seqlens_k dq=None dk=None dv=None {RAW_VARLEN} {RAW_END}",
    "fwd_kvcache": "q kcache vcache k=None v=None seqlens_k=None rotary_cos=None rotary_sin=None cache_batch_idx=None "
    f"leftpad_k=None block_table=None alibi_slopes=None out=None softmax_scale=None {RAW} "
    "is_rotary_interleaved=False num_splits=1",
}
OPTIONS = {"softmax_scale": 0.2, "causal": True, "window_size": (7, 0), "softcap": 4.0, "alibi_slopes": torch.rand(2)}
MID_VALUES = (0.0, 0.2, True, 7, 0, 4.0, OPTIONS["alibi_slopes"])
OFFSETS = cumulative([20, 20], "cpu")


@pytest.fixture
def qkv():
    return torch.randn(2, 20, 3, 2, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    function = getattr(interface if name.startswith("_") else pureflash, name)
    parameters = inspect.signature(function).parameters.values()
    words = (p.name if p.default is p.empty else f"{p.name}={p.default}".replace(" ", "") for p in parameters)
    assert " ".join(words) == SIGNATURES[name]
    if name.startswith("flash_attn"):
        assert getattr(flash_attn, name) is function
    if name.startswith("_"):
        assert getattr(interface, f"_wrapped{name}") is function


def test_the_six_functions_agree(qkv):
    rows = qkv.flatten(0, 1)
    lengths = OFFSETS, OFFSETS, 20, torch.tensor(20)
    outs = [
        pureflash.flash_attn_func(*qkv.unbind(2), **OPTIONS),
        pureflash.flash_attn_qkvpacked_func(qkv, **OPTIONS),
        pureflash.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **OPTIONS),
        pureflash.flash_attn_varlen_func(*rows.unbind(1), *lengths, **OPTIONS),
        pureflash.flash_attn_varlen_qkvpacked_func(rows, OFFSETS, 20, **OPTIONS),
        pureflash.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], *lengths, **OPTIONS),
    ]
    meaning = {"scale": 0.2, "causal": True, "window": (7, 0), "softcap": 4.0, "slopes": OPTIONS["alibi_slopes"]}
    expected = torch.stack([oracle.attend(*sequence.unbind(1), **meaning)[0] for sequence in qkv])
    (gradient,) = torch.autograd.grad(expected.square().sum(), qkv)
    for out in outs:
        torch.testing.assert_close(out.view_as(expected), expected)
        torch.testing.assert_close(torch.autograd.grad(out.square().sum(), qkv)[0], gradient)


@pytest.mark.parametrize("window", [[3, 1], torch.tensor([3, 1])])
def test_forms_of_the_window(qkv, window):
    expected = pureflash.flash_attn_qkvpacked_func(qkv, window_size=(3, 1))
    assert torch.equal(pureflash.flash_attn_qkvpacked_func(qkv, window_size=window), expected)


def test_the_lse_of_a_row_with_no_key(qkv):
    q, kv = qkv[:, :, 0], qkv[:, :15, 1:]
    _, shown, s_dmask = pureflash.flash_attn_kvpacked_func(q, kv, causal=True, return_attn_probs=True)
    _, lse = pureflash.flash_attn_kvpacked_func(q, kv, causal=True, return_lse=True)
    assert (shown[..., :5] == torch.inf).all() and (lse[..., :5] == -torch.inf).all()
    assert torch.equal(shown[..., 5:], lse[..., 5:]) and s_dmask.shape == (0,)
    assert lse.requires_grad and not shown.requires_grad


def test_s_dmask_rebuilds_the_output():
    q, k, v = torch.randn(3, 1, 300, 2, 8).unbind()
    out, lse, s_dmask = pureflash.flash_attn_func(q, k, v, 0.25, causal=True, return_attn_probs=True)
    assert s_dmask.shape == (1, 2, 384, 384)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 + torch.full((300, 300), -torch.inf).triu(1)
    block = interface._get_block_size_n(q.device, 8, True, True)
    tops = torch.stack([scores[..., key // block * block :].amax(-1) for key in range(300)], -1)
    weights = s_dmask[..., :300, :300].clamp(min=0) * (tops - lse[..., None]).exp() / 0.75
    torch.testing.assert_close(torch.einsum("bhqk,bkhd->bqhd", weights, v), out)


def test_private_dense_functions(qkv):
    out, lse, s_dmask, state = interface._flash_attn_forward(*qkv.unbind(2), *MID_VALUES, False)
    assert not out.requires_grad and s_dmask.shape == (0,) and (state.shape, state.dtype) == ((2,), torch.int64)
    dout, dqkv = torch.randn_like(out), torch.full_like(qkv, torch.nan)
    softmax_d = interface._flash_attn_backward(dout, *qkv.unbind(2), out, lse, *dqkv.unbind(2), *MID_VALUES, False)
    expected = pureflash.flash_attn_qkvpacked_func(qkv, **OPTIONS)
    torch.testing.assert_close((out, dqkv), (expected, *torch.autograd.grad(expected, qkv, dout)))
    assert softmax_d.shape == (2, 2, 128)
    torch.testing.assert_close(softmax_d[..., :20], (out * dout).sum(-1).mT)


def test_private_packed_functions_and_the_extension_module(qkv):
    rows, lengths = qkv.flatten(0, 1), (OFFSETS, OFFSETS, 20, 20)
    out, lse, _, _ = interface._flash_attn_varlen_forward(*rows.unbind(1), *lengths, *MID_VALUES)
    dout, buffers = torch.randn_like(out), torch.full((2, *rows.shape), torch.nan)
    given = dout, *rows.unbind(1), out, lse
    softmax_d = interface._flash_attn_varlen_backward(*given, *buffers[0].unbind(1), *lengths, *MID_VALUES, False)
    expected = pureflash.flash_attn_varlen_qkvpacked_func(rows, OFFSETS, 20, **OPTIONS)
    torch.testing.assert_close((out, buffers[0]), (expected, *torch.autograd.grad(expected, rows, dout)))
    assert softmax_d.shape == (2, 40 + 2 * 128)
    torch.testing.assert_close(softmax_d[:, 148:168], (out * dout).sum(-1).T[:, 20:])

    rest, filled = (MID_VALUES[-1], 20, 20, 0.0, 0.2, False, True, 7, 0, 4.0, False, None), torch.empty_like(out)
    interface.flash_attn_gpu.varlen_fwd(*rows.unbind(1), filled, OFFSETS, OFFSETS, None, None, None, *rest, 0)
    interface.flash_attn_gpu.varlen_bwd(*given, *buffers[1].unbind(1), OFFSETS, OFFSETS, *rest, None)
    assert torch.equal(filled, out) and torch.equal(buffers[1], buffers[0])


def test_zero_tensors_marks_unused_rows(qkv):
    arguments = *qkv.flatten(0, 1).unbind(1), OFFSETS[:2], OFFSETS[:2]
    assert (pureflash.varlen_fwd(*arguments, zero_tensors=True)[1][:, 20:] == -torch.inf).all()


def test_backward_uses_the_given_out_and_lse(qkv):
    """As ring attention does: each half of the keys, with the results merged over both."""
    q, k, v = qkv.unbind(2)
    out, lse, _, _ = pureflash.fwd(q, k, v)
    halves = [pureflash.bwd(out, q, k[:, keys], v[:, keys], out, lse) for keys in (slice(12), slice(12, None))]
    dq, dk, dv, _ = pureflash.bwd(out, q, k, v, out, lse)
    torch.testing.assert_close(halves[0][0] + halves[1][0], dq)
    torch.testing.assert_close([torch.cat([half[i] for half in halves], 1) for i in (1, 2)], [dk, dv])


def test_meta_tensors():
    x = torch.empty(2, 5, 4, 8, device="meta")
    assert pureflash.flash_attn_func(x, x, x[..., :4]).shape == (2, 5, 4, 4)


@pytest.mark.parametrize("name", ["losses.cross_entropy", "ops.triton.layer_norm", "ops.rms_norm", "modules.mha"])
def test_other_modules_of_flash_attn_say_why_they_are_missing(name):
    with pytest.raises(ImportError, match="pureflash's replacement, which has only attention"):
        __import__(f"flash_attn.{name}")
