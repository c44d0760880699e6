"""Every backend against the float64 oracle: out, LSE and all gradients."""

from unittest import mock

import pytest
import torch
from conftest import TARGETS
from support.cases import check
from support.named import NAMED, dense, packed, random_case

# Each type is another compile on a GPU, so only these cases run in all of them there.
IN_EVERY_TYPE = ("one past a tile", "head size 59", "head size 256", "head size 512", "dropout", "everything", "peaked")


def _named():
    for target in TARGETS:
        for name, case in NAMED.items():
            everywhere = target.backend == "torch" or name in IN_EVERY_TYPE
            for dtype in target.dtypes if everywhere else target.dtypes[:1]:
                if target.backend != "hopper" or case.suits_hopper:
                    yield pytest.param(target, case, dtype, id=f"{target.backend}-{name}-{str(dtype)[6:]}")


def _random():
    for target in TARGETS:
        count, longest = (25, 150) if target.interpreted else (200 if target.backend == "torch" else 50, 700)
        for seed in range(count):
            case = random_case(seed, longest, (8, 33, 64, 80, 128) if target.backend == "torch" else (64, 72))
            if target.backend != "hopper" or case.suits_hopper:
                dtype = target.dtypes[seed % len(target.dtypes)] if target.backend == "torch" else target.dtype
                yield pytest.param(target, case, dtype, seed, id=f"{target.backend}-{seed}")


@pytest.mark.parametrize(("on", "case", "dtype"), list(_named()))
def test_named_case(on, case, dtype):
    check(case, on.backend, dtype, torch.device(on.device))


@pytest.mark.parametrize(("on", "case", "dtype", "seed"), list(_random()))
def test_random_case(on, case, dtype, seed):
    check(case, on.backend, dtype, torch.device(on.device), seed)


@pytest.mark.parametrize(
    "case",
    [
        dense(9, 16, key_heads=4, causal=True),
        dense(30, 5, key_heads=4, dim=128, dropout=0.2, causal=True),
        dense(49, 49, key_heads=4, dim=32, mask="additive", mask_axes="hqk"),
        dense(20, 20),
        packed(((5, 5), (0, 3), (40, 37), (1, 1))),
        dense(1, 200, key_heads=4, dim=72),
        dense(20, 300, key_heads=4, window=(90, 3), dropout=0.2, mask="additive", mask_axes="bk"),
        dense(64, 129, key_heads=4, causal=True, alibi="heads"),
    ],
    ids=["16", "32", "64", "grouped", "packed", "pooling", "unseen keys", "full tile"],
)
def test_the_tiles_of_many_short_sequences_and_of_few_queries(kernel_target, case):
    with mock.patch.multiple("pureflash.problem", MANY_SHORT=1, MANY_POOLED=1):
        check(case, kernel_target.backend, kernel_target.dtype, torch.device(kernel_target.device))
