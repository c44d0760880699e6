"""Each argument of each public function is spoilt in many ways. The call must be right, or name the argument."""

import copy
import inspect
import math
import random
import re

import numpy
import pytest
import torch
from torch.utils._pytree import tree_leaves

import pureflash
from pureflash import bert_padding, fa3, nn, rotary
from pureflash.blame import is_dense

SHARE = 0.5  # of all spoilt calls, drawn by a fixed seed
FP8 = torch.float8_e4m3fn
_generator = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=_generator)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def made_in_inference(x):
    with torch.inference_mode():
        return x.clone()


SAME = {  # they mean what the good value means
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "parameter": lambda x: torch.nn.Parameter(x, x.is_floating_point()),
    "inference": made_in_inference,
    "wider": lambda x: x.double() if x.is_floating_point() else x.long(),
    "complex": lambda x: x.to(torch.complex64),
    "sparse": lambda x: x.to_sparse(),
    "numpy": lambda x: x.numpy(),
    "list": lambda x: x.tolist(),
}
OTHER = {
    **{str(t): lambda x, t=t: x.abs().to(t) for t in (torch.float16, torch.uint8, torch.bool, FP8, torch.float8_e5m2)},
    "meta": lambda x: x.to("meta"),
    "nested": lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
    "more axes": lambda x: x[None],
    "fewer axes": lambda x: x[0],
    "no axes": lambda x: x.flatten()[0],
    **{f"empty {n}": lambda x, n=n: x.narrow(n, 0, 0) for n in range(5)},
    **{f"shorter {n}": lambda x, n=n: x.narrow(n, 1, x.shape[n] - 1) for n in range(5)},
    **{f"longer {n}": lambda x, n=n: torch.cat([x, x], n) for n in range(5)},
    **{f"expanded {n}": lambda x, n=n: x.narrow(n, 0, 1).expand(x.shape) for n in range(2)},
    **{f"plus {n}": lambda x, n=n: x + n if x.dtype in (torch.int32, torch.int64) else None for n in (-9, 1, 2**30)},
    "reversed": lambda x: x.flip(-1),
}
JUNK = (None, "text", -1, 0, 3, 0.5, True, math.nan, -math.inf, 2**40, -(2**70), 10**400, 1j, (), (1, 2), [1, 2, 3])
JUNK += (object, numpy.arange(2), normal(2), ints(1)[0], ints(1, 2), torch.empty((), device="meta"), torch.float16)

ANGLES = normal(8, 4)
DENSE = {"q": normal(2, 3, 4, 16), "k": normal(2, 5, 2, 16), "v": normal(2, 5, 2, 16)}
DENSE |= {"qkv": normal(2, 5, 3, 4, 16), "kv": normal(2, 5, 2, 2, 16), "x": normal(2, 3, 4, 16)}
DENSE |= {"dout": normal(2, 3, 4, 16), "out": normal(2, 3, 4, 16), "softmax_lse": normal(2, 4, 3).abs() + 3}
DENSE |= {f"d{name}": DENSE[name] * 0 for name in "qkv"}
OPTIONS = {"alibi_slopes": normal(4), "s_aux": normal(4), "attn_mask": normal(1, 5), "window_size": (2, 1)}
OPTIONS |= {"window_size_left": 2, "softmax_scale": 0.25, "return_attn_probs": True, "return_softmax_lse": True}
DROPOUT = {"dropout_p": 0.25, "p_dropout": 0.25, "return_softmax": True, "rng_state": torch.tensor([1, 2])}
PACKED = {name: x.flatten(0, 1) for name, x in DENSE.items()} | {"softmax_lse": normal(4, 6).abs() + 3}
PACKED |= {"cu_seqlens_q": ints(0, 2, 6), "cu_seqlens_k": ints(0, 5, 9), "cu_seqlens": ints(0, 3, 6)}
PACKED |= {"max_seqlen_q": 4, "max_seqlen_k": 5, "max_seqlen": 3}
USED = {"seqused_q": ints(1, 4), "seqused_k": ints(4, 2), "leftpad_k": ints(1, 0), "zero_tensors": True}
CACHES = {f"{name}{gap}cache": normal(4, 4, 2, 16) for name in "kv" for gap in ("_", "")}
CACHED = DENSE | CACHES | {"k": normal(2, 1, 2, 16), "v": normal(2, 1, 2, 16), "rotary_cos": ANGLES.cos()}
CACHED |= {"rotary_sin": ANGLES.sin(), "cache_seqlens": ints(3, 1), "seqlens_k": ints(3, 1)} | OPTIONS
ROWS = {"cache_batch_idx": ints(3, 0), "cache_leftpad": ints(1, 0), "leftpad_k": ints(1, 0)}
PAGES = {"block_table": ints([2, 0], [1, 3]), "page_table": ints([2, 0], [1, 3]), "shared_prefix_len": 4}
QUANTISED = {name: x.to(FP8) for name, x in CACHES.items()} | {f"{n}_descale": normal(2, 2).exp() for n in "kv"}
RAGGED = {"q": PACKED["q"], "k": normal(3, 2, 16), "v": normal(3, 2, 16), "cu_seqlens_q": ints(0, 2, 6)}
RAGGED |= {"cu_seqlens_k_new": ints(0, 1, 3), "max_seqlen_q": 4, "rotary_seqlens": ints(2, 2)}
ALL_FP8 = {name: DENSE[name].to(FP8) for name in "qkv"} | {f"{n}_descale": normal(2, 2).exp() for n in "qkv"}
SDPA = {name: DENSE[name[0]].transpose(1, 2) for name in ("query", "key", "value")} | {"enable_gqa": True}
TABLES = {"cos": ANGLES.cos(), "sin": ANGLES.sin()}
SHIFTED = {"seqlen_offsets": ints(1, 2), "seqlen_offset": ints(1, 2), "max_seqlen": 8, "inplace": True}
GROUPED = {"qkv": normal(2, 5, 8, 16), "num_heads_q": 4, "cos_k": ANGLES.sin(), "sin_k": ANGLES.cos()}
PADDED = {"hidden_states": normal(2, 3, 4), "attention_mask": ints([1, 1, 0], [1, 0, 0])}
PADDED |= {"unused_mask": ints([0, 0, 1], [0, 0, 0]), "attention_mask_in_length": ints([1, 2, 0], [2, 0, 0])}
UNPADDED = dict.fromkeys(("hidden_states", "input", "values"), normal(3, 4)) | {"indices": torch.tensor([0, 1, 2])}
UNPADDED |= {"batch": 2, "seqlen": 3, "first_axis_dim": 6}
PARTS = {"out_partial": normal(2, 2, 3, 4, 16), "lse_partial": normal(2, 2, 3, 4), "out": DENSE["out"]}
PLAN = {"batch_size": 2, "num_heads_q": 4, "num_heads_kv": 2, "headdim": 16, "cache_seqlens": ints(3, 1)}
LAYER = nn.Attention(nn.AttentionConfig(16, 2, causal=True, rotary_dim=4)).requires_grad_(False)


def merge_states(out, lse, s_aux=None):
    return pureflash.merge_states((DENSE["dout"], DENSE["softmax_lse"]), (out, lse), s_aux=s_aux)


def merge_one_state(out, lse, s_aux=None):
    return pureflash.merge_states((out, lse), s_aux=s_aux)


def rotary_module(
    qkv,
    dim,
    base=100.0,
    interleaved=False,
    scale_base=None,
    kv=None,
    seqlen_offset=0,
    max_seqlen=None,
    num_heads_q=None,
):
    return rotary.RotaryEmbedding(dim, base, interleaved, scale_base)(qkv, kv, seqlen_offset, max_seqlen, num_heads_q)


def _calls(functions, *settings):
    return [(function, arguments) for function in functions for arguments in settings]


p = pureflash
CALLS = [
    *_calls(
        [p.flash_attn_func, p.flash_attn_qkvpacked_func, p.flash_attn_kvpacked_func], DENSE, DENSE | OPTIONS | DROPOUT
    ),
    *_calls([p.fwd, p.bwd], DENSE, DENSE | OPTIONS | DROPOUT),
    *_calls(
        [p.flash_attn_varlen_func, p.flash_attn_varlen_qkvpacked_func, p.flash_attn_varlen_kvpacked_func],
        PACKED | OPTIONS | DROPOUT,
    ),
    *_calls([p.varlen_fwd, p.varlen_bwd], PACKED | OPTIONS | DROPOUT | USED),
    (p.flash_attn_varlen_func, PACKED | PAGES | {"k": CACHES["kcache"], "v": CACHES["vcache"]}),
    *_calls([p.flash_attn_with_kvcache, p.fwd_kvcache, fa3.flash_attn_with_kvcache], CACHED | ROWS, CACHED | PAGES),
    (p.flash_attn_with_kvcache, CACHED | PAGES | QUANTISED | {"window_size": (-1, -1), "alibi_slopes": None}),
    (fa3.flash_attn_with_kvcache, CACHED | PAGES | QUANTISED | RAGGED),
    *_calls([fa3.flash_attn_func], DENSE, ALL_FP8 | OPTIONS),
    *_calls([fa3.flash_attn_qkvpacked_func], DENSE, GROUPED | OPTIONS),
    (fa3.flash_attn_varlen_func, PACKED | OPTIONS | USED),
    (fa3.flash_attn_combine, PARTS),
    (fa3.get_scheduler_metadata, PACKED | PLAN),
    *_calls([p.scaled_dot_product_attention], SDPA, SDPA | OPTIONS | {"is_causal": True, "scale": 0.25}),
    *_calls([merge_states, merge_one_state], DENSE | OPTIONS | {"lse": normal(2, 4, 3)}),
    *_calls(
        [rotary.apply_rotary_emb, rotary.apply_rotary],
        *(TABLES | x for x in (DENSE, DENSE | SHIFTED, PACKED | SHIFTED)),
    ),
    *_calls([rotary.apply_rotary_emb_qkv_], DENSE | TABLES, TABLES | SHIFTED | GROUPED),
    (rotary.apply_rotary_emb_kv_, DENSE | TABLES | SHIFTED),
    *_calls([rotary.apply_rotary_emb_torch, rotary.rotate_half], DENSE | {name: x[:3] for name, x in TABLES.items()}),
    *_calls([rotary_module], GROUPED | {"dim": 8}, DENSE | SHIFTED | {"qkv": DENSE["q"], "dim": 8, "scale_base": 9.0}),
    *_calls([bert_padding.unpad_input, bert_padding.unpad_input_for_concatenated_sequences], PADDED),
    *_calls([bert_padding.pad_input, bert_padding.index_first_axis, bert_padding.index_put_first_axis], UNPADDED),
    *_calls([LAYER.forward], {"x": normal(2, 5, 16)} | OPTIONS, {"x": normal(6, 16), "cu_seqlens": ints(0, 2, 6)}),
    (LAYER.forward, {"x": normal(2, 5, 16), "cache": LAYER.new_cache(2, 8)}),
    (LAYER.new_cache, {"batch_size": 2, "capacity": 8}),
]
INNER_NAMES = {name for f, _ in CALLS for name in inspect.signature(f).parameters if "_" in name}


def spoilings(good):
    """(how, the value, whether it means the same)."""
    yield from ((f"{junk!r:.30}", junk, False) for junk in JUNK)
    if type(good) in (bool, int, float, tuple):
        yield from ((kind.__name__, kind(good), True) for kind in (numpy.array, torch.tensor))
    for how, spoil in (SAME | OTHER).items() if torch.is_tensor(good) else ():
        try:
            if (value := spoil(good.clone())) is not None:
                yield how, value, how in SAME
        except (IndexError, RuntimeError, TypeError, ValueError):  # this tensor cannot be spoilt so
            pass


def numbers(results):
    return [x.detach().to(torch.float64, copy=True) for x in tree_leaves(results) if is_dense(x) and not x.is_meta]


def are_close(some, others):
    pairs = zip(some, others, strict=False)
    return len(some) == len(others) and all(x.shape == y.shape and x.allclose(y, 1e-4, 1e-5) for x, y in pairs)


def run(function, good, **changes):
    """(the results or the error, what the tensors held before the call, what they hold after it)."""
    arguments = {name: x.clone() if torch.is_tensor(x) else copy.deepcopy(x) for name, x in good.items()} | changes
    before = numbers(arguments)
    torch.default_generator.manual_seed(0)
    try:
        results = function(**arguments)
    except Exception as error:
        results = error
    return results, before, numbers(arguments)


def is_fair(message, arguments, name):
    """Whether it names the argument or one that it clashes with, and no other function's, and tells the truth."""
    words, value = set(re.findall(r"\w+", re.sub(r"\w in q?kv", "kv qkv", message))), arguments[name]
    may_clash = value is None or type(value) in (int, float, bool, torch.dtype) or torch.is_tensor(value)
    if not words & (arguments.keys() if may_clash else {name}) or words & INNER_NAMES - arguments.keys():
        return False
    said = re.match(r"(\w+) (?:is on|is|has shape) (torch\.\w+|cpu|meta|\([\d, ]*\))[;,]", message)
    x = said and arguments.get(said[1])
    return not is_dense(x) or said[2] in map(str, (x.dtype, x.device, tuple(x.shape)))


def fault(function, good, expected, name, value, is_same):
    results, before, after = run(function, good, **{name: value})
    if isinstance(results, pureflash.InputError):
        # An error that rewords torch's own may follow correct writes.
        if not (results.__cause__ or are_close(before, after)):
            return f"writes, and then says: {results}"
        return None if is_fair(str(results), good | {name: value}, name) else f"says: {results}"
    if isinstance(results, Exception):
        return f"raises {results!r:.200}"
    if "dout" not in good and any(x.isnan().any() for x in numbers(results)):  # the backward ops must trust the LSE
        return "gives NaN"
    return "gives another result" if is_same and not are_close(numbers(results), expected) else None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("function", "given"), CALLS, ids=[function.__name__ for function, _ in CALLS])
def test_spoilt_arguments(function, given):
    good = {name: given.get(name, x.default) for name, x in inspect.signature(function).parameters.items()}
    results = run(function, good)[0]
    assert not isinstance(results, Exception), results
    draw, expected = random.Random(0), numbers(results)
    faults = [
        f"{name} = {how}: {found}"
        for name in good
        for how, value, is_same in spoilings(good[name])
        if draw.random() < SHARE and (found := fault(function, good, expected, name, value, is_same))
    ]
    assert not faults, "\n".join(faults)
