"""Every backend against the float64 oracle: out, LSE and all gradients."""

import pytest
import torch
from conftest import TARGETS
from support.cases import check
from support.named import NAMED, random_case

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
