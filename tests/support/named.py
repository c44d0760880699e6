"""Named edge cases, and seeded random ones."""

import random

from .cases import Case

RAGGED = ((5, 5), (0, 0), (140, 140), (1, 77), (33, 0), (0, 9), (66, 30), (66, 30))


def dense(len_q, len_k, batch=2, **options):
    return Case(((len_q, len_k),) * batch, **options)


def packed(lengths=RAGGED, **options):
    return Case(lengths, packed=True, **options)


NAMED = {
    "one row": dense(1, 1),
    "one key": dense(150, 1),
    "one query": dense(1, 300, causal=True),
    "whole tiles": dense(256, 256, dim=128),
    "one past a tile": dense(129, 129, dim=128, causal=True),
    "one short of a tile": dense(191, 127),
    "more queries than keys": dense(300, 70, causal=True),
    "more keys than queries": dense(70, 300, causal=True),
    "one key head": dense(90, 90, heads=6, key_heads=1),
    "equal heads": dense(90, 90, heads=3, key_heads=3, causal=True),
    "peaked": dense(130, 260, dim=128, spread=2.7),
    "window": dense(400, 400, batch=1, window=(150, 30)),
    "window of one": dense(140, 140, window=(0, 0)),
    "causal window": dense(200, 450, batch=1, window=(100, 100), causal=True),
    "left window, more queries": dense(300, 40, window=(10, -1)),
    "right window past the keys": dense(300, 40, window=(-1, 50)),
    "window wider than int32": dense(40, 40, window=(2**40, 2**31)),
    "chunks": dense(300, 300, batch=1, chunk=140),
    "chunks of one": dense(20, 20, chunk=1),
    "causal chunks, more keys": dense(150, 420, batch=1, chunk=192, causal=True),
    "chunks and a window, more queries": dense(200, 90, chunk=32, window=(9, 4)),
    "a chunk wider than int32": dense(50, 40, chunk=2**40),
    "head size 1": dense(40, 40, dim=1),
    "head size 8": dense(5, 5, dim=8),
    "head size 59": dense(70, 70, dim=59, causal=True),
    "head size 96": dense(70, 70, dim=96),
    "head size 80, narrower values": dense(140, 270, dim=80, dim_v=64, causal=True),
    "head size 192": dense(140, 200, batch=1, dim=192, window=(70, 9)),
    "head size 256": dense(70, 70, batch=1, dim=256, causal=True),
    "head size 512": dense(40, 40, batch=1, heads=2, dim=512),
    "narrower values": dense(70, 70, batch=1, dim=192, dim_v=128, causal=True),
    "wider values": dense(70, 70, dim=32, dim_v=100),
    "much wider values": dense(140, 70, batch=1, dim_v=200),
    "own scale": dense(70, 70, scale=0.3),
    "zero scale": dense(70, 70, scale=0.0, causal=True),
    "negative scale": dense(70, 70, scale=-0.1, causal=True),
    "softcap": dense(70, 140, softcap=5.0, spread=3.0, causal=True),
    "distant softcap": dense(70, 70, softcap=1e4),
    "alibi": dense(70, 140, alibi="heads"),
    "causal alibi by batch": dense(140, 70, alibi="batch", causal=True),
    "sinks": dense(140, 70, sinks=True, causal=True),
    "boolean mask": dense(70, 140, mask="bool"),
    "padding mask": dense(70, 140, mask="bool", mask_axes="bk", causal=True),
    "boolean mask of several blocks": dense(300, 400, dim=128, mask="bool", mask_axes="bqk"),
    "boolean mask, wide heads": dense(70, 200, batch=1, dim=256, mask="bool", mask_axes="hqk"),
    "mask of queries": dense(200, 140, mask="bool", mask_axes="bq"),
    "frozen padding": dense(140, 200, mask="additive", mask_axes="bk", frozen_mask=True),
    "frozen bias": dense(140, 200, dim=128, mask="additive", frozen_mask=True),
    "additive mask": dense(70, 140, mask="additive"),
    "shared bias": dense(140, 70, mask="additive", mask_axes="hqk", window=(60, 60)),
    "shared bias, deterministic": dense(70, 70, mask="additive", mask_axes="hk", deterministic=True),
    "dropout": dense(140, 140, dropout=0.3, causal=True),
    "dropout at head size 128": dense(200, 300, dim=128, dropout=0.1),
    "lse gradient": dense(140, 70, lse_gradient=True, causal=True),
    "no queries": dense(0, 16),
    "no keys": dense(16, 0),
    "no keys but a sink": dense(16, 0, sinks=True, lse_gradient=True),
    "ragged": packed(),
    "ragged causal": packed(causal=True, spare_rows=131),
    "ragged window": packed(window=(20, 5), dim=128),
    "keys that no query sees": packed(((0, 250), (120, 170), (80, 90), (0, 290)), key_heads=1, dim=256),
    "ragged, wide and altered": packed(dim=256, causal=True, softcap=8.0, alibi="heads", sinks=True, spare_rows=70),
    "ragged decoding": packed(((1, 700), (0, 9), (3, 0), (2, 130)), causal=True, spare_rows=5, alibi="batch"),
    "no keys under a mask": packed(((15, 0), (0, 0)), mask="additive", spare_rows=3),
    "paged decoding": packed(((1, 700), (1, 64), (4, 2)), page=16, causal=True, sinks=True),
    "ragged chunks": packed(chunk=25, causal=True),
    "seqused": packed(unused_keys=70, causal=True),
    "leftpad": packed(leftpad=70, unused_keys=3, alibi="batch"),
    "ragged dropout": packed(dropout=0.2),
    "ragged boolean mask": packed(mask="bool", mask_axes="bqk"),
    "ragged mask": packed(mask="additive", mask_axes="bqk"),
    "pages of 256": packed(((40, 600), (1, 256), (3, 0)), page=256, causal=True),
    "pages of 6": packed(page=6, unused_keys=2, leftpad=7, window=(40, 0)),
    "everything": packed(
        causal=True, window=(50, -1), softcap=8.0, alibi="heads", sinks=True, mask="additive", lse_gradient=True,
        dim=40, dim_v=24, spare_rows=3,
    ),
}  # fmt: skip


def random_case(seed, longest, dims):
    draw = random.Random(seed)

    def sometimes(value, otherwise, chance=0.25):
        return value if draw.random() < chance else otherwise

    def length():
        return max(
            draw.choice([draw.randint(1, longest), draw.randint(1, 20), 64 * draw.randint(1, 3)]) + draw.randint(-1, 1),
            1,
        )

    is_packed, batch, key_heads = draw.random() < 0.4, draw.randint(1, 3), draw.randint(1, 2)
    lengths = tuple((length(), length()) for _ in range(batch)) if is_packed else ((length(), length()),) * batch
    softcap = sometimes(10.0, 0.0, 0.15)
    packing = {"spare_rows": sometimes(9, 0), "unused_keys": sometimes(5, 0), "page": sometimes(draw.randint(1, 40), 0)}
    return Case(
        lengths,
        heads=key_heads * draw.randint(1, 3),
        key_heads=key_heads,
        dim=draw.choice(dims),
        packed=is_packed,
        causal=draw.random() < 0.5,
        window=sometimes((draw.randint(-1, longest), draw.randint(-1, longest)), (-1, -1), 0.4),
        scale=sometimes(draw.uniform(0.02, 0.3), None),
        softcap=softcap,
        alibi=sometimes(draw.choice(["heads", "batch"]), "", 0.15),
        sinks=draw.random() < 0.15,
        mask=sometimes(draw.choice(["bool", "additive"]), "", 0.15),
        mask_axes=draw.choice(["bhqk", "bk", "qk", "hqk"]),
        dropout=0.0 if softcap else sometimes(0.17, 0.0, 0.15),
        lse_gradient=draw.random() < 0.15,
        **(packing if is_packed else {}),
    )
