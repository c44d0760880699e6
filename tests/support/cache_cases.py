"""A call on a KV cache described by its sizes and options, and the check of a backend against the oracle on it."""

import dataclasses
import random
from unittest import mock

import torch

import pureflash
from pureflash import fa3

from . import oracle
from .cases import cumulative, dirty_memory, forcing

FP8 = torch.float8_e4m3fn
SPARE_ROWS = 2  # packed rows after the last sequence


@dataclasses.dataclass(frozen=True)
class CacheCase:
    lengths: tuple = (150, 3, 64, 0)  # before the append, with the left padding; -1 is a padding row
    queries: int | tuple = 1  # a count for each sequence packs them
    new: int | tuple = 1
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
    fp8: str = ""  # which are: "cache", or "all" with the queries and the new keys
    chunk: int = 0
    max_queries: int | None = None
    rotary_shift: int = 0  # of the positions, from the slots
    fa3: bool = False
    prefix: int = 0  # the hint; sequences of that length share the first one's pages
    strangers: tuple = ()  # sequences that have their own last page of the prefix all the same

    @property
    def is_fa3(self):
        return (
            self.fa3
            or self.fp8 == "all"
            or self.chunk
            or self.rotary_shift
            or any(map(_is_ragged, (self.queries, self.new)))
        )

    @property
    def suits_hopper(self):
        paging = not (self.page % 8 or self.leftpad) if self.page else not _is_ragged(self.queries)
        dims = self.dim, self.dim_v or self.dim
        return paging and not self.fp8 and all(dim % 8 == 0 and dim <= 256 for dim in dims)

    def each(self, count):
        return list(count) if _is_ragged(count) else [count] * len(self.lengths)


def _is_ragged(count):
    return not isinstance(count, int)


class CacheInputs:
    """The arguments of a case. K and V are views of one pool, in which every unused slot is NaN."""

    def __init__(self, case, dtype, device, seed=0):
        self.case, generator = case, torch.Generator().manual_seed(seed)
        self.queries, self.new = case.each(case.queries), case.each(case.new)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device, dtype, non_blocking=True)

        def ints(values):
            return torch.as_tensor(values).to(device, torch.int32)

        def rows(count, *shape):
            x = normal(sum(count) + SPARE_ROWS, *shape) if _is_ragged(count) else normal(batch, count, *shape)
            return x.to(FP8) if case.fp8 == "all" else x

        def descale():
            factors = (normal(1 if case.prefix else batch, case.key_heads).float() * 0.3).exp().expand(batch, -1)
            return factors * (1 if case.fp8 == "all" else 0.02)

        batch, dims = len(case.lengths), (case.dim, case.dim_v or case.dim)
        longest = max(case.lengths) + max(self.new) + max(self.queries)
        size = case.page or longest + 5
        width = -(-(longest + 1) // size)
        pool = torch.full((batch * width + 2, size, case.key_heads, sum(dims)), torch.nan, dtype=dtype, device=device)
        self.pool = pool
        order = (
            torch.randperm(len(pool), generator=generator) if case.page or case.shuffled_rows else torch.arange(batch)
        )
        self.table = order[: batch * width].view(batch, width).clone()
        self.pads = [n // 3 if case.leftpad and n > 0 else 0 for n in case.lengths]
        for b, length in enumerate(case.lengths):
            if length > 0:
                pool[self.slots(b, self.pads[b], length)] = normal(length - self.pads[b], *pool.shape[2:])
            if case.page:
                self.table[b, 0 if length < 0 else max(-(-(length + self.new[b]) // size), 1) :] = -1
            if length >= case.prefix > 0 and case.lengths[0] >= case.prefix:
                shared = case.prefix // size - (b in case.strangers)
                self.table[b, :shared] = self.table[0, :shared]
        if case.fp8:
            self.pool = oracle.quantise(pool, 1 if case.fp8 == "all" else 0.02)
        angles = normal(size * width + case.rotary_shift, case.rotary // 2).float()
        self.arguments = {
            "q": rows(case.queries, case.heads, case.dim),
            "k_cache": self.pool[..., : case.dim],
            "v_cache": self.pool[..., case.dim :],
            "k": rows(case.new, case.key_heads, dims[0]) if case.new else None,
            "v": rows(case.new, case.key_heads, dims[1]) if case.new else None,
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
        if case.fp8:
            self.arguments |= {"k_descale": descale(), "v_descale": descale()}
        if case.prefix:
            self.arguments["shared_prefix_len"] = case.prefix
        if case.is_fa3:
            del self.arguments["alibi_slopes"]
            self.arguments |= {
                "page_table": self.arguments.pop("block_table"),
                "cu_seqlens_q": cumulative(self.queries, device) if _is_ragged(case.queries) else None,
                "cu_seqlens_k_new": cumulative(self.new, device) if _is_ragged(case.new) else None,
                "max_seqlen_q": case.max_queries or max(self.queries),
                "rotary_seqlens": ints(case.lengths) + case.rotary_shift if case.rotary_shift else None,
                "q_descale": descale() if case.fp8 == "all" else None,
                "attention_chunk": case.chunk,
            }

    def call(self, **changes):
        return (fa3 if self.case.is_fa3 else pureflash).flash_attn_with_kvcache(**self.arguments | changes)

    def slots(self, b, first, stop):
        positions = torch.arange(first, stop)
        places = self.table[b, positions // self.pool.shape[1]], positions % self.pool.shape[1]
        return tuple(x.to(self.pool.device, non_blocking=True) for x in places)

    def problem(self):
        with mock.patch("pureflash.ops.forward", side_effect=lambda problem: (problem, None)):
            return self.call()

    def rows_of(self, name, b):
        x, count = self.arguments[name], self.case.queries if name == "q" else self.case.new
        x = x[sum(count[:b]) : sum(count[: b + 1])] if _is_ragged(count) else x[b]
        return x.half() if x.dtype == FP8 else x

    def descale(self, name, b):
        """For (rows, heads, channels)."""
        descale = self.arguments.get(f"{name}_descale")
        heads = self.case.heads if name == "q" else self.case.key_heads
        return 1 if descale is None else descale[b].repeat_interleave(heads // self.case.key_heads)[:, None]

    def turned(self, x, positions):
        if not self.case.rotary:
            return x
        cos, sin = (self.arguments[name][positions + self.case.rotary_shift] for name in ("rotary_cos", "rotary_sin"))
        return oracle.rotate(x, cos, sin, self.case.interleaved)

    def expected_pool(self):
        """In float32 if it is FP8."""
        pool, case = self.pool.float() if self.case.fp8 else self.pool.clone(), self.case
        for b, (length, new) in enumerate(zip(case.lengths, self.new, strict=True)):
            if length >= 0 and new:
                k, v = self.turned(self.rows_of("k", b), length + torch.arange(new)), self.rows_of("v", b)
                if case.fp8:
                    descales = (self.descale(name, b) if case.fp8 == "cache" else 1 for name in "kv")
                    k, v = (x.float() for x in map(oracle.quantise, (k, v), descales))
                pool[self.slots(b, length, length + new)] = torch.cat([k, v], -1)
        return pool

    def expected(self, dtype):
        """The oracle's (out, lse) over what the pool holds now."""
        case, given, results = self.case, self.arguments, []
        pool = self.pool.double() if case.fp8 else self.pool
        ordered = case.causal or max(case.window) >= 0 or case.chunk > 0
        options = {"causal": case.causal, "window": case.window, "softcap": case.softcap, "chunk": case.chunk}
        for b, length in enumerate(case.lengths):
            keys = pool[self.slots(b, self.pads[b], length + self.new[b] if length >= 0 else 0)]
            q = self.turned(self.rows_of("q", b), max(length, 0) + torch.arange(self.queries[b]) * ordered)
            operands = zip("qkv", (q, keys[..., : case.dim], keys[..., case.dim :]), strict=True)
            operands = ((x.double() * self.descale(name, b)).to(dtype) for name, x in operands)
            slopes = given["alibi_slopes"][b].double() if case.alibi else None
            results.append(oracle.attend(*operands, slopes=slopes, sinks=given["s_aux"], **options))
        if not _is_ragged(case.queries):
            return [torch.stack(parts) for parts in zip(*results, strict=True)]
        out, lse = results[0]
        no_key = given["s_aux"].to(dtype) if case.sinks else lse.new_full((case.heads,), -torch.inf)
        spare = out.new_zeros(SPARE_ROWS, *out.shape[1:]), no_key[:, None].expand(-1, SPARE_ROWS)
        return [torch.cat(parts, axis) for axis, parts in enumerate(zip(*results, spare, strict=True))]


def check(case, backend, dtype, device, seed=0):
    check_inputs(CacheInputs(case, dtype, device, seed), backend, dtype, device)


def check_inputs(inputs, backend, dtype, device):
    oracle.assert_small(*errors(inputs, backend, dtype, device))


def errors(inputs, backend, dtype, device):
    case, pool = inputs.case, inputs.expected_pool()
    before = {n: x.double() + 0 for n, x in inputs.arguments.items() if torch.is_tensor(x) and "_cache" not in n}
    dirty_memory(device)
    with forcing(backend):
        out, lse, *_ = inputs.call(return_softmax_lse=True)
    assert out.dtype == dtype and all(torch.equal(inputs.arguments[name].double(), x) for name, x in before.items())
    rtol, atol = (torch.finfo(inputs.pool.dtype).eps, 2**-9 if case.fp8 else 1e-6) if case.rotary else (0, 0)
    torch.testing.assert_close(inputs.pool.to(pool.dtype), pool, rtol=rtol, atol=atol, equal_nan=True)

    exact, exact_lse = inputs.expected(torch.float64)
    found = [oracle.error("out", out, exact, inputs.expected(dtype)[0], 3, dtype)]
    if not case.rotary:  # where one rounding of a turned query differs, so does the LSE
        shown = exact_lse if case.is_fa3 else exact_lse.nan_to_num(torch.nan, torch.inf, torch.inf)
        found.append(oracle.error("lse", lse, shown, inputs.expected(lse.dtype)[1], 2, dtype))
    return found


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
    "chunks": CacheCase((700, 127, 128, 3), chunk=128, queries=3, new=3, causal=False),
    "own rotary positions": CacheCase(rotary=32, rotary_shift=9, queries=2, new=2),
    "pages and left padding": CacheCase(page=16, leftpad=True, fa3=True),
    "ragged queries": CacheCase((150, 3, -1, 900, 40), queries=(1, 5, 2, 3, 0), new=0, page=16),
    "ragged queries and keys": CacheCase(queries=(1, 0, 20, 2), new=(1, 3, 20, 0), rotary=32, shuffled_rows=True),
    "ragged, with too low a maximum": CacheCase((900, 5), queries=(20, 1), new=(20, 1), max_queries=1, page=16),
    "ragged keys alone": CacheCase(queries=2, new=(2, 0, 17, 1), page=16),
    "ragged prefill": CacheCase((150, -1, 0, 9), queries=(140, 4, 70, 1), new=(140, 4, 70, 1), page=16, rotary=32),
    "ragged prefill, dense": CacheCase(
        (150, 0, 9), queries=(140, 0, 3), new=(33, 16, 0), rotary=32, rotary_shift=4, leftpad=True, chunk=100
    ),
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
