"""The stress tests' calls. A family fixes the options that select a compiled kernel, and its draws vary the rest."""

import dataclasses
import itertools
import random
from typing import NamedTuple

import torch

from pureflash.problem import DECODING_KEYS, DECODING_ROWS, is_decoding

from .cache_cases import CacheCase
from .cases import LAYOUTS, Case
from .named import dense, packed

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DRAWS = 85  # of a family
PREFILL_ROWS = 1024
RARELY = (False, False, True)
EDGES = (16, 32, 64, 128, 192, 256, 384, 512)  # of tiles

# An option's first value is the usual one. A value that is listed twice is tried twice as often.
HOPPER_OPTIONS = {
    "form": ("dense", "dense", "packed"),
    "page": (0, 0, 0, 16, 40, 256),
    "dtype": (BF16, FP16),
    "dims": ((64, 64), (128, 128), (40, 40), (59, 59), (80, 80), (192, 128), (256, 256), (64, 200)),
    "layout": tuple(LAYOUTS),
    "softcap": (0.0, 0.0, 7.0),
    "alibi": ("", "", "", "heads", "batch"),
    "sinks": RARELY,
    "lse_gradient": RARELY,
    "chunks": (False, *RARELY),
    "hidden keys": ("", "", "", "after", "around"),
}
PORTABLE_OPTIONS = HOPPER_OPTIONS | {
    "form": ("dense", "decoding", "packed"),
    "page": (0, 0, 0, 6, 64),
    "dtype": (BF16, FP16, FP32),
    "dims": ((64, 64), (128, 128), (7, 7), (72, 24), (100, 100), (256, 256), (320, 512)),
    "mask": ("", "bool", "additive"),
    "dropout": (0.0, 0.0, 0.2),
    "negative scale": (False, *RARELY),
}
CACHE_OPTIONS = {
    "rows": (16, 32, 256, PREFILL_ROWS),  # the most for a key head; the others are the decode kernel's heights
    "many": RARELY,  # sequences
    "dtype": (BF16, BF16, FP16, FP32),
    "dims": ((64, 64), (128, 128), (128, 128), (59, 59), (80, 48), (192, 128), (256, 256)),
    "page": (0, 0, 1, 6, 16, 16, 256),
    "queries": ("even", "even", "ragged"),
    "new": ("", "even", "even", "ragged"),
    "fp8": ("", "", "", "cache", "all"),
    "rotary": ("", "", "by slots", "shifted"),
    "softcap": (0.0, 0.0, 7.0),
    **dict.fromkeys(("alibi", "sinks", "leftpad", "shuffled_rows", "chunks", "prefix"), RARELY),
}

# These run side by side in threads, and short of memory. They share their kernels.
TRAINING = dense(1100, 1100, heads=8, dim=128, causal=True, deterministic=True)
DECODING = CacheCase((3000, 5, -1, 700), heads=8, dim=128, page=16, rotary=64)
PREFILL = dataclasses.replace(DECODING, queries=300, new=300)
MIXED = (
    TRAINING,
    DECODING,
    PREFILL,
    dense(1, 2000, heads=8, dim=128, inference=True),
    dense(1500, 1500, batch=1, heads=12, dim=128, inference=True),
    packed(((700, 700), (3, 90), (0, 5), (400, 400)), heads=8, dim=128, deterministic=True),
    dense(300, 300, dropout=0.2),
)


class Draw(NamedTuple):
    case: Case | CacheCase
    backend: str | None  # the forced one
    dtype: torch.dtype
    seed: int  # of the tensors


def _is_valid(family):
    if "form" in family:
        packs = family["form"] == "packed" or not (family["hidden keys"] or family["page"])
        return packs and not (family["softcap"] and family.get("dropout"))
    fa3, page = _case(family, random.Random(0)).is_fa3, family["page"]
    return not (
        (family["many"] and family["rows"] > 32)  # too slow for the oracle
        or (family["fp8"] and family["dims"][0] % 16)
        or (family["fp8"] == "all" and family["dtype"] != BF16)
        or (family["rotary"] and not family["new"])
        or (family["shuffled_rows"] and page)
        or (family["prefix"] and (not page or family["alibi"]))
        or (fa3 and (family["alibi"] or family["prefix"]))
    )


def _suits_hopper(family):
    return _is_valid(family) and family["dtype"] != FP32 and _case(family, random.Random(0)).suits_hopper


def _cover(options, count, is_valid):
    """Families that each add as many new values, and then pairs of values, as some tries can find."""
    draw, seen = random.Random(0), set()
    tries = ({name: draw.choice(values) for name, values in options.items()} for _ in itertools.count())
    valid = filter(is_valid, tries)

    def parts(family):
        kinds = [(name, value if options[name][0] else bool(value)) for name, value in family.items()]
        return {*family.items(), *itertools.combinations(kinds, 2)} - seen

    for _ in range(count):
        family = max(itertools.islice(valid, 12), key=lambda f: len(parts(f)) + 50 * len(f.items() - seen))
        seen |= parts(family)
        yield family


def _length(draw, most):
    near_edge = draw.choice([edge for edge in EDGES if edge <= most] or [1]) + draw.randint(-1, 1)
    return draw.choices([0, 1, draw.randint(2, 20), near_edge, draw.randint(1, most)], [1, 2, 4, 9, 9])[0]


def _band(draw, family, most):
    window = tuple(draw.choice([-1, 0, draw.randint(1, 20), _length(draw, most)]) for _ in range(2))
    return {
        "causal": draw.random() < 0.5,
        "window": window if draw.random() < 0.35 else (-1, -1),
        "chunk": 1 + _length(draw, most) if family["chunks"] else 0,
    }


def _given(family, kind):
    return {field.name: family[field.name] for field in dataclasses.fields(kind) if field.name in family}


def _case(family, draw):
    if "rows" in family:
        return _cache_case(family, draw, family["rows"])
    form, (dim, dim_v) = family["form"], family["dims"]
    key_heads, group = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2, 3, 4, 8])
    batch, most = draw.choices([(draw.randint(1, 4), 520), (draw.randint(10, 40), 8), (1, 2500)], [88, 4, 8])[0]
    group = min(group, 2) if most > 520 else group
    if "short" in family:
        key_heads, batch, most = -(-64 // group), draw.randint(16, 20), draw.choice([8, 30, 64])
    lengths = [(_length(draw, most), _length(draw, most)) for _ in range(batch)]
    lengths = [(n, n) for n, _ in lengths] if draw.random() < 0.3 else lengths
    options = _given(family, Case) | _band(draw, family, most)
    if form == "decoding":
        lengths = [(draw.randint(1, DECODING_ROWS // group), DECODING_KEYS + _length(draw, 4 * most))] * batch
    elif form == "dense":
        len_q, len_k = lengths[0]
        len_k += draw.choice([0, 0, _length(draw, 200)]) if "short" in family else 0
        lengths = [(len_q, DECODING_KEYS - 1 if is_decoding(len_q, len_k, group, 1) else len_k)] * batch
    else:
        options |= {
            "packed": True,
            "spare_rows": draw.choice([0, 0, 1, 131]),
            "unused_keys": draw.randint(1, 70) if family["hidden keys"] else 0,
            "leftpad": draw.randint(1, 70) if family["hidden keys"] == "around" else 0,
        }
    sign = -1 if family.get("negative scale") else 1
    return Case(
        tuple(lengths),
        *(key_heads * group, key_heads, dim, dim_v),
        scale=sign * round(draw.uniform(0.3, 2) / dim**0.5, 3) if sign < 0 or draw.random() < 0.2 else None,
        mask_axes=random.Random(str(family)).choice(["bk", "qk", "hqk", "bqk", "bhqk", "bhqk"]),
        deterministic=draw.random() < 0.3,
        spread=draw.choice([1.0, 1.0, 1.0, 2.0]),
        inference=draw.random() < 0.2,
        **options,
    )


def _cache_case(family, draw, rows):
    (dim, dim_v), group = family["dims"], draw.choice([1, 2, 3, 4, 8])
    key_heads, least = draw.choice([1, 2, 3]), {16: 0, 32: 16, 256: 32, PREFILL_ROWS: 256}[rows]
    batch, most = draw.choices([(draw.randint(1, 6), 700), (draw.randint(7, 32), 40), (2, 6000)], [88, 4, 8])[0]
    if family["many"]:
        batch, most = draw.choices([(draw.randint(33, 40), 200), (draw.randint(255, 260), 20)], [60, 1])[0]
    prefix = _length(draw, min(most, 700)) + family["page"] if family["prefix"] else 0
    lengths = (draw.choices([-1, 0, prefix], [1, 2, 12])[0] for _ in range(batch))
    queries = draw.randint(least // group + 1, rows // group)

    def counts(kind, largest):
        if kind != "ragged":
            return largest if kind else 0
        others = (draw.choice([0, 1, 1, draw.randint(1, largest)]) for _ in range(batch - 1))
        return tuple(draw.sample([largest, *others], batch))

    options = _given(family, CacheCase) | _band(draw, family, most)
    options |= {
        "queries": counts(family["queries"], queries),
        "new": counts(family["new"], draw.choice([queries, queries, 1 + _length(draw, 130)])),
        "rotary": 2 * draw.choice([dim // 2, draw.randint(1, dim // 2)]) if family["rotary"] else 0,
        "prefix": prefix,
    }
    return CacheCase(
        tuple(n if n < 0 else n + _length(draw, most) for n in lengths),
        heads=key_heads * group,
        key_heads=key_heads,
        dim=dim,
        dim_v=dim_v,
        interleaved=draw.random() < 0.5,
        splits=0 if family["many"] or prefix else draw.choice([0, 0, 0, 1, draw.randint(2, 128)]),
        rotary_shift=draw.randint(1, 99) if family["rotary"] == "shifted" else 0,
        fa3=bool(family["page"] and family["leftpad"]),
        strangers=(draw.randint(1, 5),) if prefix else (),
        **options,
    )


def _plain(options, *changes):
    return [{name: values[0] for name, values in options.items()} | {"dims": (128, 128)} | x for x in changes]


_SHORT = PORTABLE_OPTIONS | {"form": ("dense", "packed"), "page": (0,), "dims": ((64, 64), (72, 24)), "short": (True,)}
_APPENDING = {"page": 16, "new": "even"}
FAMILIES = {
    f"{kind}-{number}": family
    for kind, families in {
        "plain": _plain(HOPPER_OPTIONS, {}, {"dims": (64, 64)}, {"form": "packed"}, {"dims": (256, 256)}),
        "hopper": _cover(HOPPER_OPTIONS, 14, _suits_hopper),
        "hopper-masked": _plain(
            HOPPER_OPTIONS,
            {"mask": "bool"},
            {"mask": "bool", "form": "packed", "dims": (64, 64), "dropout": 0.2},
            {"mask": "additive", "dims": (192, 128), "softcap": 7.0},
            {"dropout": 0.2, "dtype": FP16},
        ),
        "portable": _cover(PORTABLE_OPTIONS, 15, _is_valid),
        "short": _plain(_SHORT, {"form": "packed"}, {"dims": (64, 64)}),
        "altered-short": _cover(_SHORT | {"dtype": (BF16, FP16)}, 2, _is_valid),
        "serving": _plain(CACHE_OPTIONS, _APPENDING, _APPENDING | {"prefix": True}, _APPENDING | {"fp8": "cache"}),
        "cache": _cover(CACHE_OPTIONS, 18, _is_valid),
        "prefill": _cover(CACHE_OPTIONS | {"rows": (PREFILL_ROWS,)}, 6, _suits_hopper),
    }.items()
    for number, family in enumerate(families)
}


def _draw(name, draw):
    """(case, backend). A call is left to dispatch only where that compiles little that forcing would not."""
    family = FAMILIES[name]
    case, backends = _case(family, draw), ["triton", None]
    if name.startswith(("plain", "hopper", "prefill")):
        backends = ["hopper", None]
    elif case.suits_hopper and "short" not in family and family.get("rows", PREFILL_ROWS) == PREFILL_ROWS:
        backends = ["triton", "triton"]
    backend = draw.choices([*backends, "torch"], [8, 8, 1])[0]
    if backend == "hopper" and "rows" in family and draw.random() < 0.3:
        case = _cache_case(family, draw, 16)
    return case, backend


def draws(name):
    """Some come in runs of the same shapes, long enough for the host to replay its launches."""
    draw, repeats = random.Random(name), 0
    for seed in range(DRAWS):
        if repeats == 0:
            (case, backend), repeats = _draw(name, draw), 5 if draw.random() < 0.08 else 0
        else:
            repeats -= 1
            case = dataclasses.replace(case, lengths=tuple(draw.sample(case.lengths, len(case.lengths))))
        yield Draw(case, backend, FAMILIES[name]["dtype"], seed)


def every_call():
    """Each (case, forced backend or None, dtype) of the stress tests, for compiling ahead."""
    served = itertools.product((1, 33), (1, 8, 16, 128))
    serving = [CacheCase((9,) * batch, (n,) * batch, (n,) * batch, 8, 2, 128, page=16) for batch, n in served]
    return [(case, None, BF16) for case in (*MIXED, *serving)] + [x[:3] for name in FAMILIES for x in draws(name)]
