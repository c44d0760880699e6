"""A call on a KV cache described by its sizes and options, and the check of a backend against the oracle on it."""

import dataclasses
import random
from unittest import mock

import torch

import pureflash

from . import oracle
from .cases import dirty_memory


@dataclasses.dataclass(frozen=True)
class CacheCase:
    lengths: tuple = (150, 3, 64, 0)  # before the append, with the left padding; -1 is a padding row
    queries: int = 1
    new: int = 1
    heads: int = 4
    key_heads: int = 2
    dim: int = 64
    dim_v: int | None = None
    page: int = 0
    shuffled_rows: bool = False
    leftpad: bool = False
    rotary: int = 0  # channels
    interleaved: bool = True
    causal: bool = True
    window: tuple = (-1, -1)
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    splits: int = 0


class CacheInputs:
    """The arguments of a case. K and V are views of one pool, in which every unused slot is NaN."""

    def __init__(self, case, dtype, device, seed=0):
        self.case, generator = case, torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device, dtype)

        def ints(values):
            return torch.as_tensor(values).to(device, torch.int32)

        batch, dims = len(case.lengths), (case.dim, case.dim_v or case.dim)
        size = case.page or max(case.lengths) + case.new + case.queries + 5
        width = -(-(max(case.lengths) + case.new + case.queries + 1) // size)
        self.pool = torch.full(
            (batch * width + 2, size, case.key_heads, sum(dims)), torch.nan, dtype=dtype, device=device
        )
        order = (
            torch.randperm(len(self.pool), generator=generator)
            if case.page or case.shuffled_rows
            else torch.arange(batch)
        )
        self.table = order[: batch * width].view(batch, width).clone()
        self.pads = [n // 3 if case.leftpad and n > 0 else 0 for n in case.lengths]
        for b, length in enumerate(case.lengths):
            if length > 0:
                self.pool[self.slots(b, self.pads[b], length)] = normal(length - self.pads[b], *self.pool.shape[2:])
            if case.page:
                self.table[b, 0 if length < 0 else max(-(-(length + case.new) // size), 1) :] = -1
        angles = normal(size * width, case.rotary // 2).float()
        self.arguments = {
            "q": normal(batch, case.queries, case.heads, case.dim),
            "k_cache": self.pool[..., : case.dim],
            "v_cache": self.pool[..., case.dim :],
            "k": normal(batch, case.new, case.key_heads, dims[0]) if case.new else None,
            "v": normal(batch, case.new, case.key_heads, dims[1]) if case.new else None,
            "rotary_cos": angles.cos().to(dtype) if case.rotary else None,
            "rotary_sin": angles.sin().to(dtype) if case.rotary else None,
            "cache_seqlens": ints(case.lengths),
            "cache_batch_idx": ints(self.table[:, 0]) if case.shuffled_rows else None,
            "cache_leftpad": ints(self.pads) if case.leftpad else None,
            "block_table": ints(self.table) if case.page else None,
            "causal": case.causal,
            "window_size": case.window,
            "softcap": case.softcap,
            "rotary_interleaved": case.interleaved,
            "alibi_slopes": normal(batch, case.heads).float().abs() * 0.1 if case.alibi else None,
            "num_splits": case.splits,
            "s_aux": normal(case.heads) if case.sinks else None,
        }

    def slots(self, b, first, stop):
        positions = torch.arange(first, stop)
        return self.table[b, positions // self.pool.shape[1]], positions % self.pool.shape[1]

    def problem(self):
        with mock.patch("pureflash.ops.forward", side_effect=lambda problem: (problem, None)):
            return pureflash.flash_attn_with_kvcache(**self.arguments)

    def turned(self, x, positions):
        if not self.case.rotary:
            return x
        cos, sin = (self.arguments[name][positions] for name in ("rotary_cos", "rotary_sin"))
        return oracle.rotate(x, cos, sin, self.case.interleaved)

    def expected_pool(self):
        pool, case = self.pool.clone(), self.case
        for b, length in enumerate(case.lengths):
            if length >= 0 and case.new:
                k = self.turned(self.arguments["k"][b], length + torch.arange(case.new))
                pool[self.slots(b, length, length + case.new)] = torch.cat([k, self.arguments["v"][b]], -1)
        return pool

    def expected(self, dtype):
        """The oracle's (out, lse) over what the pool holds now."""
        case, given, results = self.case, self.arguments, []
        ordered = case.causal or max(case.window) >= 0
        for b, length in enumerate(case.lengths):
            keys = self.pool[self.slots(b, self.pads[b], length + case.new if length >= 0 else 0)].to(dtype)
            q = self.turned(given["q"][b], max(length, 0) + torch.arange(case.queries) * ordered)
            options = {"causal": case.causal, "window": case.window, "softcap": case.softcap, "sinks": given["s_aux"]}
            slopes = given["alibi_slopes"][b].double() if case.alibi else None
            results.append(
                oracle.attend(q.to(dtype), keys[..., : case.dim], keys[..., case.dim :], slopes=slopes, **options)
            )
        return [torch.stack(parts) for parts in zip(*results, strict=True)]


def check(case, backend, dtype, device, seed=0):
    inputs = CacheInputs(case, dtype, device, seed)
    before, pool = {n: x.clone() for n, x in inputs.arguments.items() if torch.is_tensor(x)}, inputs.expected_pool()
    dirty_memory(device)
    with pureflash.backend(backend):
        out, lse = pureflash.flash_attn_with_kvcache(**inputs.arguments, return_softmax_lse=True)
    assert all(torch.equal(inputs.arguments[name], x) for name, x in before.items() if not name.endswith("_cache"))
    rtol, atol = (torch.finfo(dtype).eps, 1e-6) if case.rotary else (0, 0)
    torch.testing.assert_close(inputs.pool, pool, rtol=rtol, atol=atol, equal_nan=True)

    exact, exact_lse = inputs.expected(torch.float64)
    oracle.assert_close("out", out, exact, inputs.expected(dtype)[0], 3, dtype)
    if not case.rotary:  # where one rounding of a turned query differs, so does the LSE
        shown = exact_lse.nan_to_num(torch.nan, torch.inf, torch.inf)
        oracle.assert_close("lse", lse, shown, inputs.expected(lse.dtype)[1], 2, dtype)


NAMED = {
    "one token": CacheCase(),
    "no append": CacheCase(new=0),
    "padding rows": CacheCase((70, -1, 5, -1)),
    "paged padding rows": CacheCase((70, -1, 5, -1), page=16, sinks=True),
    "pages of 1": CacheCase(page=1),
    "pages of 6": CacheCase(page=6, new=9, queries=9),
    "pages of 256": CacheCase((255, 256, 600), page=256, dim=128, new=2, queries=2),
    "shuffled rows and left padding": CacheCase(shuffled_rows=True, leftpad=True, rotary=32),
    "rotary in halves": CacheCase(rotary=64, interleaved=False, queries=3, new=3, page=16),
    "rotary without order": CacheCase(rotary=16, causal=False, queries=3, new=2),
    "speculation": CacheCase(queries=5, new=5, heads=8, key_heads=1),
    "more new keys than queries": CacheCase(queries=2, new=40),
    "several row tiles": CacheCase(queries=30, new=30, heads=6, page=16),
    "chunked prefill": CacheCase((150, -1, 0), queries=140, new=140, page=16, rotary=32),
    "chunked prefill, dense": CacheCase((150, -1, 0), queries=140, new=70, shuffled_rows=True, leftpad=True),
    "window": CacheCase((700, 30, 200), window=(100, 0), page=16),
    "softcap and alibi": CacheCase(softcap=5.0, alibi=True, queries=2, new=2),
    "sinks over splits": CacheCase((900, 0), sinks=True, splits=5, key_heads=1),
    "two levels of merging": CacheCase((2500,), splits=37, heads=2, key_heads=1),
    "one long among short": CacheCase((9, 1500, 40, 64), key_heads=1),
    "more sequences than workers": CacheCase((1, 200, 0, 65, 700, 3, 130, 64, 20, 300), key_heads=1),
    "head size 59": CacheCase(dim=59, rotary=16),
    "head size 256": CacheCase(dim=256),
    "narrower values": CacheCase(dim=192, dim_v=128, page=64),
}


def random_case(seed, longest):
    draw = random.Random(seed)
    page, new, key_heads = draw.choice([0, 0, 16, 24]), draw.choice([0, 1, 1, 4]), draw.randint(1, 3)
    return CacheCase(
        tuple(
            draw.choice([-1, 0, 64, draw.randint(1, longest), draw.randint(1, longest)])
            for _ in range(draw.randint(1, 9))
        ),
        queries=draw.choice([1, 1, 2, 4]),
        new=new,
        heads=key_heads * draw.randint(1, 4),
        key_heads=key_heads,
        page=page,
        leftpad=not page and draw.random() < 0.3,
        rotary=draw.choice([0, 48]) if new else 0,
        interleaved=draw.random() < 0.5,
        causal=draw.random() < 0.7,
        window=draw.choice([(-1, -1), (draw.randint(0, longest), draw.randint(-1, 2))]),
        splits=draw.choice([0, 0, 1, draw.randint(2, 20)]),
    )
