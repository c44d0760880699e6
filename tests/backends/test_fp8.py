"""FP8 caches and inputs, against the oracle on what they dequantise to."""

import numpy
import pytest
import torch
from support import cache_cases, oracle
from support.cache_cases import FP8, CacheCase, CacheInputs
from support.cases import cumulative

import pureflash
from pureflash import fa3

BF16 = torch.bfloat16
NAMED = {
    "one token": CacheCase(fp8="cache"),
    "pages": CacheCase((700, -1, 255, 0), fp8="cache", page=16, dim=128, queries=2, new=2),
    "many sequences": CacheCase((70, 5, -1, 200) * 15, fp8="cache", page=16, dim=128, heads=8, key_heads=8),
    "speculation": CacheCase((300, 9), fp8="cache", queries=9, new=9, heads=8, key_heads=1),
    "splits": CacheCase((900, 0), fp8="cache", splits=5),
    "rotary, softcap and sinks": CacheCase(fp8="cache", rotary=32, softcap=5.0, sinks=True, dim=48, dim_v=32),
    "prefill": CacheCase((150, -1, 0), fp8="cache", queries=140, new=140, page=16),
    "queries too": CacheCase(fp8="all", queries=(1, 0, 4, 2), new=(1, 0, 4, 2), page=16, sinks=True),
    "queries too, turned prefill": CacheCase((90, 0), fp8="all", queries=140, new=140, rotary=32),
}


@pytest.fixture(autouse=True)
def exact_conversions(monkeypatch, target):
    """Triton's interpreter rounds wrongly to FP8 and bfloat16, and reads FP8's NaN as a number."""
    if target.interpreted:
        from triton.runtime import interpreter

        types = {"fp8e4nv": FP8, "bf16": BF16, "fp16": torch.float16, "fp32": torch.float32}

        def convert(data, source, result, rounding):
            raw = torch.from_numpy(numpy.array(data).reshape(-1).view(numpy.uint8))
            converted = raw.view(types[source.name]).to(types[result.name]).view(torch.uint8).numpy()
            return converted.view(f"u{result.primitive_bitwidth // 8}").reshape(data.shape)

        monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.mark.parametrize("name", NAMED)
def test_named_case(target, name):
    if target.interpreted and name == "many sequences":
        pytest.skip("it is for a tile that only a GPU gets")
    for dtype in (BF16, torch.float16, torch.float32) if name == "one token" else (BF16,):
        cache_cases.check(NAMED[name], target.backend, dtype, target.device)


def test_a_descale_of_zero_stores_no_nan(target):
    inputs = CacheInputs(NAMED["one token"], BF16, target.device)
    for name in "kv":
        inputs.arguments[name][..., :2] = 0
        inputs.arguments[f"{name}_descale"].zero_()
    with pureflash.backend(target.backend):
        assert not inputs.call().any()
    assert inputs.pool.float()[inputs.slots(0, 150, 151)].isfinite().all()


def test_new_tokens_saturate(target):
    inputs = CacheInputs(NAMED["one token"], BF16, target.device)
    inputs.arguments["k"][..., :2] = torch.tensor([1e4, -torch.inf])
    inputs.arguments["v"][..., :2] = torch.tensor([torch.inf, -3e38])
    with pureflash.backend(target.backend):
        assert inputs.call().isfinite().all()
    stored = inputs.pool.float()[inputs.slots(0, 150, 151)]
    assert stored[0, :, [0, 1, 64, 65]].tolist() == [[448, -448, 448, -448]] * 2


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_queries_outside_the_range_of_float16(target, size):
    inputs = CacheInputs(NAMED["one token"], BF16, target.device)
    for name, factor in (("q", size), ("k", 1 / size), ("k_descale", 1 / size)):
        inputs.arguments[name] *= factor
    cache_cases.check_inputs(inputs, target.backend, BF16, target.device)


def test_a_cache_whose_rows_are_not_16_bytes_apart(target):
    inputs = CacheInputs(NAMED["one token"], BF16, target.device)
    wider = torch.nn.functional.pad(inputs.pool.float(), (0, 8)).to(FP8)
    inputs.pool = wider[..., :128]
    inputs.arguments |= {"k_cache": wider[..., :64], "v_cache": wider[..., 64:128]}
    cache_cases.check_inputs(inputs, target.backend, BF16, target.device)


def test_autocast_leaves_the_cache_in_fp8(target):
    inputs, same = (CacheInputs(NAMED["one token"], BF16, target.device) for _ in range(2))
    with pureflash.backend(target.backend):
        with torch.autocast(target.device, BF16):
            out = inputs.call(**{name: inputs.arguments[name].float() for name in "qkv"})
        assert torch.equal(out, same.call())
    assert torch.equal(inputs.pool.view(torch.uint8), same.pool.view(torch.uint8))


def quantised_inputs(device, *shapes):
    """([q, k, v], their descales by name, what they stand for)."""
    generator = torch.Generator().manual_seed(0)
    tensors = [(torch.randn(shape, generator=generator) * 40).to(device, FP8) for shape in shapes]
    descales = (torch.rand(3, 2, 2, generator=generator).to(device) + 0.5) / 40
    meant = [
        x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, descale in zip(tensors, descales, strict=True)
    ]
    return tensors, {f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)}, meant


def assert_matches(out, q, k, v):
    assert out.dtype == BF16
    exact, plain = (oracle.attend(q.to(t), k.to(t), v.to(t), causal=True)[0] for t in (torch.float64, BF16))
    oracle.assert_close("out", out, exact, plain, 2, BF16)


@pytest.mark.parametrize(("len_q", "len_k"), [(140, 150), (1, 600)])
def test_dense_inputs(target, len_q, len_k):
    tensors, descales, meant = quantised_inputs(target.device, (2, len_q, 4, 64), *[(2, len_k, 2, 64)] * 2)
    with pureflash.backend(target.backend):
        out = fa3.flash_attn_func(*tensors, causal=True, **descales)
    for sequence in zip(out, *meant, strict=True):
        assert_matches(*sequence)


def test_packed_inputs_with_unused_queries(target):
    tensors, descales, (q, k, v) = quantised_inputs(target.device, (2, 70, 4, 64), *[(2, 70, 2, 64)] * 2)
    offsets, used = cumulative([70, 70], target.device), torch.tensor([9, 70], dtype=torch.int32, device=target.device)
    with pureflash.backend(target.backend):
        packed = (x.flatten(0, 1) for x in tensors)
        out = fa3.flash_attn_varlen_func(*packed, offsets, offsets, 70, 70, used, causal=True, **descales)
    assert_matches(out[:9], q[0, :9], k[0], v[0])
    assert_matches(out[70:], q[1], k[1], v[1])


def test_a_step_compiles_into_one_graph(target):
    torch._dynamo.reset()
    inputs, same = (CacheInputs(NAMED["queries too"], BF16, target.device) for _ in range(2))
    caches = {name: inputs.arguments[name].clone() for name in ("k_cache", "v_cache")}
    with pureflash.backend(target.backend):
        expected = same.call()
        step = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
        assert torch.equal(step(**inputs.arguments | caches), expected)
    assert all(torch.equal(x.view(torch.uint8), same.arguments[name].view(torch.uint8)) for name, x in caches.items())


@pytest.mark.parametrize("differs", ["k_descale", "v_descale"])
def test_a_prefix_is_shared_only_under_the_same_descales(target, differs):
    inputs = CacheInputs(CacheCase((200, 128, 150), page=16, prefix=128, fp8="cache"), BF16, target.device)
    inputs.arguments[differs][1, 1] *= 2
    cache_cases.check_inputs(inputs, target.backend, BF16, target.device)
