"""FlashAttention-3's signatures, errors and helpers."""

import inspect

import pytest
import torch
from support import oracle
from support.cases import cumulative

import pureflash
from pureflash import fa3

DESCALES = "q_descale=None k_descale=None v_descale=None"
MASKS = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL = f"""softmax_scale=None causal=False qv=None {DESCALES} {MASKS} num_splits=1 pack_gqa=None deterministic=False
    sm_margin=0 return_attn_probs=False"""
SIGNATURES = {
    "func": f"q k v {TAIL}",
    "varlen_func": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None seqused_k=None {TAIL}",
    "qkvpacked_func": f"""qkv softmax_scale=None causal=False {DESCALES} {MASKS} deterministic=False num_heads_q=None
        sm_margin=0 return_attn_probs=False""",
    "with_kvcache": f"""q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None cache_seqlens=None
        cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None cu_seqlens_k_new=None
        max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {MASKS}
        rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0
        return_softmax_lse=False""",
    "combine": "out_partial lse_partial out=None out_dtype=None",
}
X, OFFSETS = torch.ones(2, 4, 2, 16), cumulative([4, 4], "cpu")
ROWS, X8, PAIR = X.flatten(0, 1), X.to(torch.float8_e4m3fn), OFFSETS[1:]
TABLE, ANGLES = OFFSETS.new_tensor([[0], [1]]), torch.ones(4, 8)


def cached(q=X, cache=X, **options):
    return fa3.flash_attn_with_kvcache(q, cache.clone(), cache.clone(), **options)


def turning(new, positions, **options):
    angles = {"rotary_cos": ANGLES, "rotary_sin": ANGLES, "rotary_seqlens": OFFSETS.new_tensor(positions)}
    return cached(k=new, v=new, cache_seqlens=0, **angles, **options)


def packed(**options):
    return fa3.flash_attn_varlen_func(ROWS, ROWS, ROWS, OFFSETS, OFFSETS, 4, 4, **options)


BAD = [
    ("qv is not supported", lambda: fa3.flash_attn_func(X, X, X, qv=X)),
    ("qv is not supported", lambda: packed(qv=ROWS)),
    ("qv is not supported", lambda: cached(qv=X)),
    ("attention_chunk is -1", lambda: fa3.flash_attn_func(X, X, X, attention_chunk=-1)),
    ("attention_chunk is 2.5", lambda: cached(attention_chunk=2.5)),
    ("k_descale is given, but k is torch.float32", lambda: fa3.flash_attn_func(X, X, X, k_descale=torch.ones(2, 2))),
    ("q_descale is given", lambda: cached(cache=X8, q_descale=torch.ones(2, 2))),
    (r"v_descale has shape \(3,\)", lambda: cached(cache=X8, v_descale=torch.ones(3))),
    ("k_descale must be a tensor", lambda: cached(cache=X8, k_descale=0.5)),
    ("k is torch.float32; it must be torch.float8_e4m3fn", lambda: fa3.flash_attn_func(X8, X, X)),
    ("v is torch.float32; it must be torch.float8_e4m3fn", lambda: fa3.flash_attn_func(X, X8, X)),
    ("k_cache is torch.float8_e5m2", lambda: cached(cache=X.to(torch.float8_e5m2))),
    ("multiples of 16", lambda: fa3.flash_attn_func(*[X8[..., :8]] * 3)),
    ("no backward pass", lambda: fa3.flash_attn_func(X.clone().requires_grad_(), X8, X8).sum().backward()),
    ("num_heads_q is None", lambda: fa3.flash_attn_qkvpacked_func(X)),
    ("num_heads_q is 1", lambda: fa3.flash_attn_qkvpacked_func(X, num_heads_q=1)),
    (r"seqused_q\[1\] is 8", lambda: packed(seqused_q=PAIR)),
    (r"seqused_q has shape \(3,\)", lambda: packed(seqused_q=OFFSETS)),
    ("page_table has shape", lambda: cached(page_table=TABLE[:1])),
    (r"cache_batch_idx\[0\] is 4", lambda: cached(page_table=TABLE, cache_batch_idx=PAIR)),
    (r"q has shape .* \(rows, heads, head size\)", lambda: cached(cu_seqlens_q=OFFSETS)),
    ("cu_seqlens_q holds no sequence", lambda: cached(ROWS, cu_seqlens_q=OFFSETS[:1])),
    ("max_seqlen_q is -1", lambda: cached(ROWS, cu_seqlens_q=OFFSETS, max_seqlen_q=-1)),
    ("cu_seqlens_k_new .* needs k and v", lambda: cached(cu_seqlens_k_new=OFFSETS)),
    ("k has shape", lambda: cached(k=X, v=X, cache_seqlens=0, cu_seqlens_k_new=OFFSETS)),
    ("cu_seqlens_k_new ends at 8", lambda: cached(k=X[0], v=X[0], cache_seqlens=0, cu_seqlens_k_new=OFFSETS)),
    ("1 keys and 4 new", lambda: cached(k=ROWS, v=ROWS, cache_seqlens=1, cu_seqlens_k_new=OFFSETS)),
    ("rotary_seqlens .* needs rotary_cos", lambda: cached(rotary_seqlens=PAIR)),
    (r"rotary_seqlens\[1\] is 8", lambda: turning(X, [0, 8])),
    (r"rotary_seqlens\[1\] is 1", lambda: turning(X, [0, 1])),
    (r"rotary_seqlens\[1\] is 1", lambda: turning(ROWS, [0, 1], cu_seqlens_k_new=OFFSETS)),
    ("out_partial has shape", lambda: fa3.flash_attn_combine(X, X[..., 0])),
    ("lse_partial has shape", lambda: fa3.flash_attn_combine(X[None], X[None, ..., 0].mT)),
    ("out is torch.float32", lambda: fa3.flash_attn_combine(X[None], X[None, ..., 0], X.clone(), torch.float16)),
    ("cache_seqlens has shape", lambda: fa3.get_scheduler_metadata(3, 1, 4, 2, 2, 16, PAIR)),
]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(fa3, f"flash_attn_{name}")).parameters.values()
    positional = (p for p in parameters if p.kind != p.KEYWORD_ONLY)
    words = [p.name if p.default is p.empty else f"{p.name}={p.default}".replace(" ", "") for p in positional]
    assert words == SIGNATURES[name].split()


@pytest.mark.parametrize(("message", "call"), BAD)
def test_bad_input_is_named(message, call):
    with pytest.raises(pureflash.InputError, match=message):
        call()


def test_tuning_arguments_change_nothing():
    q, cache = torch.randn(2, 2, 4, 2, 16)
    plan = fa3.get_scheduler_metadata(2, 4, 4, 2, 2, 16, PAIR // 2, causal=True)
    out, lse, *scratch = cached(
        q, cache, scheduler_metadata=plan, num_splits=256, pack_gqa=True, sm_margin=8, return_softmax_lse=True
    )
    assert torch.equal(out, cached(q, cache)) and lse.shape == (2, 2, 4) and len(scratch) == 2


def test_packed_queries_over_a_whole_cache():
    q, cache = torch.randn(2, 2, 4, 2, 16)
    torch.testing.assert_close(cached(q.flatten(0, 1), cache, cu_seqlens_q=OFFSETS), cached(q, cache).flatten(0, 1))


def test_combine():
    q, k, v = torch.randn(3, 1, 9, 2, 16)
    parts = [
        fa3.flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True) for s in (slice(4), slice(0), slice(4, 9))
    ]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    outs[1] = torch.nan  # a part with no key may hold anything
    exact, exact_lse = oracle.attend(q[0], k[0], v[0])
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses.mT), (exact[None], exact_lse.T[None]))
    buffer = torch.empty_like(q, dtype=torch.float16)
    assert fa3.flash_attn_combine(outs, lses.mT, buffer)[0] is buffer
    torch.testing.assert_close(buffer[0], exact.half())
    assert fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.bfloat16)[0].dtype == torch.bfloat16


def test_every_function_compiles_into_one_graph():
    def calls(x, used):
        rows = x.flatten(0, 1)
        return (
            fa3.flash_attn_qkvpacked_func(x.repeat(1, 1, 2, 1), attention_chunk=3, num_heads_q=2),
            fa3.flash_attn_varlen_func(rows, rows, rows, OFFSETS, OFFSETS, 4, 4, used, used),
            cached(rows.detach(), x.detach(), cu_seqlens_q=OFFSETS, page_table=TABLE, cache_batch_idx=TABLE[:, 0]),
            fa3.flash_attn_combine(x[None], x[None, ..., 0])[0],
        )

    torch._dynamo.reset()
    arguments = torch.randn(2, 4, 2, 16, requires_grad=True), PAIR // 2
    compiled = torch.compile(calls, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), calls(*arguments))
