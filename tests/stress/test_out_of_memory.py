"""A call is given ever more memory until it fits, so that it fails at each of its large allocations in turn."""

import contextlib
import dataclasses
import gc
import itertools

import pytest
import torch
from support import cases, draws, stress
from support.cache_cases import CacheInputs, check_inputs

from pureflash import dispatch

BF16, DEVICE = torch.bfloat16, stress.DEVICE
HEADS = {"heads": 32, "key_heads": 8} if DEVICE == "cuda" else {}  # each result needs a segment of its own


@contextlib.contextmanager
def gpu_memory(steps):
    """Leaves so many times 2 MB, the allocator's least segment, and nothing in the segments that it has."""
    torch.cuda.empty_cache()
    total, held, ballast = torch.cuda.mem_get_info()[1], torch.cuda.memory_reserved(), []
    torch.cuda.set_per_process_memory_fraction((held + 4096) / total)
    try:
        for size in (2**24, 2**21, 2**20, 2**15, 2**9):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((held + 4096 + steps * 2**21) / total)
        yield
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)


def cpu_memory(steps):
    """Leaves so many allocations."""
    count = itertools.count()

    def refuse(_):
        if next(count) >= steps:
            raise torch.OutOfMemoryError

    return stress.allocations(refuse)


def once_it_fits(call, after_failure=lambda: None):
    gc.collect()
    failures = dict(dispatch.build_failures)
    for steps in itertools.chain(range(12), range(12, 600, 3)):
        try:
            with (gpu_memory if DEVICE == "cuda" else cpu_memory)(steps):
                results = call()
        except torch.OutOfMemoryError:
            after_failure()
        else:
            assert (steps > 0 or DEVICE == "cpu") and dispatch.build_failures == failures
            return results
    pytest.fail("the call never fitted")


def assert_recovers(call):
    with dispatch.recording() as before:
        expected = call()
    assert all(map(torch.equal, once_it_fits(call), expected))
    with dispatch.recording() as after:
        assert all(map(torch.equal, call(), expected))
    assert after == before


@pytest.mark.parametrize("inference", [False, True])
def test_forward(inference):
    inputs = cases.Inputs(dataclasses.replace(draws.TRAINING, inference=inference, **HEADS), BF16, DEVICE)
    problem = inputs.problem()
    assert_recovers(lambda: inputs.attend(problem))
    stress.check(inputs.case, None, BF16)


def test_backward():
    inputs = cases.Inputs(dataclasses.replace(draws.TRAINING, **HEADS), BF16, DEVICE)
    results = inputs.attend(inputs.problem())
    assert_recovers(lambda: inputs.gradients(*results).values())
    stress.check(inputs.case, None, BF16)


@pytest.mark.parametrize("case", [draws.DECODING, draws.PREFILL], ids=["decode", "prefill"])
def test_an_append_harms_no_other_slot_and_can_be_repeated(case):
    for seed in range(2):  # the second is a replay
        inputs, unhindered = (CacheInputs(dataclasses.replace(case, **HEADS), BF16, DEVICE, seed) for _ in range(2))
        old, new = inputs.pool.view(torch.int16).clone(), inputs.expected_pool().view(torch.int16)

        def assert_unharmed(now=inputs.pool, old=old, new=new):
            assert ((now.view(torch.int16) == old) | (new != old)).all()

        out = once_it_fits(inputs.call, assert_unharmed)
        assert torch.equal(out, unhindered.call())
        assert torch.equal(inputs.pool.view(torch.int16), unhindered.pool.view(torch.int16))
    check_inputs(inputs, None, BF16, DEVICE)
