"""`shared_prefix_len`: the result is the oracle's whether the hint is right or wrong."""

import dataclasses

import pytest
import torch
from support import cache_cases
from support.cache_cases import CacheCase, CacheInputs

import pureflash
from pureflash import dispatch

BF16 = torch.bfloat16
SHARED = CacheCase((200, 128, 333, 129), page=16, prefix=128)
NAMED = {
    "all share": {},
    "a hint that ends within a page": {"lengths": (200, 140, 333), "prefix": 140},
    "strangers, short sequences and padding": {"lengths": (200, 127, -1, 0, 300, 130), "strangers": (4,)},
    "the first sequence is padding": {"lengths": (-1, 200, 130)},
    "a hint past the tables": {"prefix": 2**40},
    "queries that see only some of it": {"lengths": (200, 128, 130, 131), "queries": 5, "new": 1},
    "nothing but the prefix": {"lengths": (128, 128), "new": 0},
    "rotary, softcap and sinks": {"rotary": 32, "softcap": 5.0, "sinks": True, "queries": 9, "new": 9, "page": 6},
    "many rows": {"lengths": (130, 200) * 10, "heads": 16, "key_heads": 1},
    "odd head sizes": {"dim": 20, "dim_v": 12, "rotary": 16},
    "window": {"window": (100, 0)},
    "alibi": {"alibi": True},
}


@pytest.mark.parametrize("name", NAMED)
def test_named_case(target, name):
    cache_cases.check(dataclasses.replace(SHARED, **NAMED[name]), target.backend, target.dtype, target.device)


def test_a_wrong_hint_shows_no_sequence_the_keys_of_another(target):
    inputs = CacheInputs(dataclasses.replace(SHARED, strangers=(2,)), target.dtype, target.device)
    with pureflash.backend(target.backend):
        before = inputs.call()
        inputs.pool[inputs.table[0, 7]] = torch.nan
        after = inputs.call()
    assert torch.equal(after[2], before[2]) and after[[0, 1, 3]].isnan().all()


def test_the_same_call_follows_tables_that_change(target):
    for seed, strangers in enumerate([(), (1,), (2, 3)]):
        case = dataclasses.replace(SHARED, strangers=strangers)
        cache_cases.check(case, target.backend, target.dtype, target.device, seed)


def test_with_no_backend_forced_a_wide_prefix_goes_to_the_fastest(kernel_target):
    if kernel_target.backend != "hopper":
        pytest.skip("only on Hopper does another backend serve the prefix")
    for seed, strangers in enumerate([(), (1,), (2, 3)]):
        inputs = CacheInputs(dataclasses.replace(SHARED, strangers=strangers, **NAMED["many rows"]), BF16, "cuda", seed)
        cache_cases.check_inputs(inputs, None, BF16, "cuda")
    with dispatch.recording() as served:
        inputs.call()
    assert served == ["hopper", "triton"]


def test_fixed_splits_keep_their_bits(target):
    inputs = CacheInputs(dataclasses.replace(SHARED, splits=1), target.dtype, target.device)
    with pureflash.backend(target.backend):
        assert torch.equal(inputs.call(), inputs.call(shared_prefix_len=0))


def test_a_graph_replays_with_a_hint_that_has_become_wrong(kernel_target):
    if kernel_target.interpreted:
        pytest.skip("needs a GPU")
    cases = SHARED, dataclasses.replace(SHARED, lengths=(333, 20, 200, 140), strangers=(2,))
    first, second = (CacheInputs(case, kernel_target.dtype, "cuda", seed) for seed, case in enumerate(cases))
    with pureflash.backend(kernel_target.backend):
        first.call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = first.call()
        for name, x in second.arguments.items():
            if torch.is_tensor(x):
                first.arguments[name].copy_(x)
        graph.replay()
        assert torch.equal(out, second.call())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_table": None}, "needs a block_table"),
        ({"shared_prefix_len": -16}, "shared_prefix_len is -16"),
        ({"shared_prefix_len": None}, "shared_prefix_len is None"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(pureflash.InputError, match=message):
        CacheInputs(SHARED, torch.float32, "cpu").call(**changes)
