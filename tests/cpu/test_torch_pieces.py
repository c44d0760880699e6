"""How the torch backend groups sequences and cuts them up: right results from few calls."""

import random
from unittest import mock

import pytest
import torch
from support import cache_cases, cases
from support.cache_cases import FP8, CacheCase, CacheInputs
from support.named import NAMED, packed

from pureflash import ops
from pureflash.backends.torch import blockwise, fp8, fused, pieces, runs

LENGTHS = tuple(random.Random(0).choices((0, 1, 7, 8, 9), k=40))
SHORT = tuple((n, n) for n in LENGTHS)
SCATTERED = {
    "plain": packed(SHORT, sinks=True),
    "causal": packed(SHORT, causal=True, leftpad=2, unused_keys=3, spare_rows=5),
    "dropout": packed(SHORT, dropout=0.3, alibi="batch", lse_gradient=True),
    "mask": packed(SHORT, mask="additive"),
    "shared mask": packed(SHORT, mask="additive", mask_axes="hqk"),
    "pages": packed(SHORT, page=4, mask="bool", mask_axes="bk"),
    "strips": packed(((300, 300), (5, 5), (300, 300)), window=(20, 3), dim=8),
}
CACHED = (*range(30), -1)
FILLED = {
    "dense": CacheCase(CACHED, shuffled_rows=True, leftpad=True, alibi=True),
    "more queries than keys": CacheCase(CACHED, queries=4, new=0, page=4),
    "window": CacheCase(CACHED, queries=3, new=3, page=4, window=(9, 0)),
    "softcap": CacheCase(CACHED, softcap=5.0, queries=2),
    "fp8": CacheCase(CACHED, fp8="all", page=4),
}


@pytest.fixture(params=["as it is", "finely"])
def cut(request, monkeypatch):
    if request.param == "finely":
        monkeypatch.setattr(pieces, "MOST_NUMBERS", 2**11)


def kernel_calls(call):
    with mock.patch.object(fused, "forward", wraps=fused.forward) as kernel:
        call()
    return kernel.call_count


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", SCATTERED)
def test_scattered_sequences(name, dtype, cut):
    cases.check(SCATTERED[name], "torch", dtype, "cpu")


@pytest.mark.parametrize("name", FILLED)
def test_caches_of_unequal_lengths(name, cut):
    cache_cases.check(FILLED[name], "torch", torch.bfloat16, "cpu")


@pytest.mark.parametrize("name", ["alibi", "padding mask", "shared bias", "dropout", "softcap", "everything"])
def test_the_smallest_strips_and_parts(name, monkeypatch):
    for module, constant in ((pieces, "MOST_NUMBERS"), (fused, "STRIP_SCORES"), (blockwise, "STRIP_SCORES")):
        monkeypatch.setattr(module, constant, 1)
    monkeypatch.setattr(pieces, "ROWS", 32)
    cases.check(NAMED[name], "torch", torch.float32, "cpu")


def test_gradients_of_many_heads_on_one_key_head():
    cases.check(cases.Case(((483, 483),), heads=8, key_heads=1, causal=True), "torch", torch.bfloat16, "cpu")


def test_grouping_leaves_the_dropout_mask_as_it_is(monkeypatch):
    arguments = 9, 9, *ops.flat(cases.Inputs(SCATTERED["dropout"], torch.float32, "cpu").problem())
    grouped = ops.probabilities_op(*arguments)
    monkeypatch.setattr(runs, "CPU_BYTES", 0)
    assert torch.equal(grouped.signbit(), ops.probabilities_op(*arguments).signbit())


def test_short_sequences_take_one_call_for_each_length():
    problem = cases.Inputs(packed(SHORT), torch.float32, "cpu").problem()
    assert kernel_calls(lambda: ops.forward(problem)) == 4


@pytest.mark.parametrize("page", [0, 4])
def test_short_caches_take_one_call(page):
    assert kernel_calls(CacheInputs(CacheCase(CACHED, page=page), torch.float32, "cpu").call) == 1


def test_a_padding_mask_does_not_cut_a_call():
    case = cases.Case(((600, 600),) * 2, dim=8, mask="bool", mask_axes="bk")
    problem = cases.Inputs(case, torch.float32, "cpu").problem()
    assert kernel_calls(lambda: ops.forward(problem)) == 1


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_pages_in_any_layout(order):
    inputs = CacheInputs(CacheCase(CACHED, page=4, new=0), torch.float32, "cpu")
    back = [order.index(axis) for axis in range(4)]
    pools = {name: inputs.arguments[name].permute(order).contiguous().permute(back) for name in ("k_cache", "v_cache")}
    assert torch.equal(inputs.call(**pools), inputs.call())


def test_every_fp8_number_is_widened_exactly():
    x = torch.arange(256, dtype=torch.uint8).view(FP8)
    ours = fp8.widened(x, torch.float32) * fp8.unit(x.device)
    torch.testing.assert_close(ours, x.float(), rtol=0, atol=0, equal_nan=True)
