"""Attention on 2 and 4 gloo ranks gives what one process gives."""

import functools

import pytest
import torch
from support import oracle, sharded

import pureflash
from pureflash import distributed
from pureflash.bench import context_parallel

RING, ALL_TO_ALL = SCHEMES = "ring_attention", "all_to_all_attention"
ZIGZAG, CONTIGUOUS = ({"causal": True, "layout": layout} for layout in ("zigzag", "contiguous"))


@pytest.fixture(scope="module", params=[2, 4])
def world(request, tmp_path_factory):
    with sharded.World(request.param, tmp_path_factory.mktemp("ranks")) as world:
        yield world


def inputs(dtype=torch.float64, heads=(8, 2), lengths=(40, 40), dims=(16, 16)):
    """q, k, v and dout."""
    generator = torch.Generator().manual_seed(0)
    axes = ((0, 0, 0), (1, 1, 0), (1, 1, 1), (0, 0, 1))
    return [torch.randn(2, lengths[s], heads[h], dims[d], generator=generator).to(dtype) for s, h, d in axes]


def by_the_oracle(q, k, v, softmax_scale=None, window_size=(-1, -1), return_lse=False, layout=None, **options):
    rows = [oracle.attend(*x, scale=softmax_scale, window=window_size, **options) for x in zip(q, k, v, strict=True)]
    out, lse = map(torch.stack, zip(*rows, strict=True))
    return (out, lse) if return_lse else out


def assert_right(results, tensors, options):
    reference = functools.partial(by_the_oracle, **options)
    exact, plain = (sharded.differentiate(reference, *x) for x in ([x.double() for x in tensors], tensors))
    for of_a_rank in results:
        assert [x.dtype for x in of_a_rank] == [x.dtype for x in plain]
        for number, triple in enumerate(zip(of_a_rank, exact, plain, strict=True)):
            oracle.assert_close(f"result {number}", *triple, 3 if number else 2, tensors[0].dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, ZIGZAG, CONTIGUOUS], ids=["full", "zigzag", "contiguous"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_both_passes(world, scheme, options, dtype):
    assert_right(world.all(sharded.attend, scheme, inputs(dtype), options), inputs(dtype), options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"heads": (4, 4)}, ZIGZAG),
        ({"heads": (4, 1)}, ZIGZAG),
        ({"heads": (12, 3)}, ZIGZAG),  # neither of the ranks and the key heads divides the other
        ({"heads": (12, 6)}, CONTIGUOUS),
        ({"lengths": (8, 8)}, ZIGZAG),
        ({"lengths": (12, 44)}, {}),
        ({"dims": (24, 10)}, ZIGZAG | {"softcap": 1.5, "softmax_scale": 0.4}),
    ],
)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_shapes_and_options(world, scheme, shape, options):
    assert_right(world.all(sharded.attend, scheme, inputs(**shape), options), inputs(**shape), options)


@pytest.mark.parametrize("lengths", [(0, 0), (8, 0), (0, 8)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_empty_shards(world, scheme, lengths):
    tensors = inputs(lengths=lengths)
    for results in world.all(sharded.attend, scheme, tensors, {}):
        torch.testing.assert_close(results, [torch.zeros_like(tensors[index]) for index in (3, 0, 1, 2)])


@pytest.mark.parametrize("options", [ZIGZAG | {"window_size": (13, -1)}, {"window_size": (3, 25), "layout": "zigzag"}])
def test_a_window_that_spans_shards(world, options):
    tensors = inputs(lengths=(24, 40))
    assert_right(world.all(sharded.attend, ALL_TO_ALL, tensors, options), tensors, options)


@pytest.mark.parametrize("options", [ZIGZAG, CONTIGUOUS])
def test_the_ring_has_a_differentiable_lse(world, options):
    tensors, options = [*inputs(), inputs()[0][..., 0].transpose(1, 2)], options | {"return_lse": True}
    assert_right(world.all(sharded.attend, RING, tensors, options), tensors, options)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_groups_within_the_world(world, scheme):
    tensors = [inputs(lengths=(n, n)) for n in (8, 20)]
    pairs = world.size == 4
    results = world.each(sharded.attend, [(scheme, tensors[r % 2 * pairs], ZIGZAG, pairs) for r in range(world.size)])
    assert_right(results[::2], tensors[0], ZIGZAG)
    assert_right(results[1::2], tensors[pairs], ZIGZAG)


@pytest.mark.parametrize("mode", ["inference", "autocast", "checkpointed", "compiled"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_modes_of_torch(world, scheme, mode):
    x, dtype = inputs(torch.float32)[0].bfloat16(), torch.bfloat16 if mode == "autocast" else torch.float32

    def reference(dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        out = by_the_oracle(leaf, leaf, leaf, causal=True)
        return out, *torch.autograd.grad(out.sum(), leaf)

    for results in world.all(sharded.in_mode, scheme, mode, x.float()):
        assert results[0].dtype == dtype
        for ours, exact, plain in zip(results, reference(torch.float64), reference(dtype), strict=False):
            oracle.assert_close(mode, ours.to(dtype), exact, plain, 3, dtype)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_shard_and_gather(world, layout):
    length = 2 * world.size
    for rank, (mine, again, gradient) in enumerate(world.all(sharded.round_trip, layout, length)):
        assert mine == ([rank, length - 1 - rank] if layout == "zigzag" else [2 * rank, 2 * rank + 1])
        assert again == list(range(length))
        assert gradient == [world.size * (row in mine) for row in range(length)]


def test_a_zigzag_ring_is_balanced_and_computes_while_it_sends(world):
    hops, block = world.size - 1, 8 * 8 // 2
    for forward, backward in world.all(sharded.ring_events, "zigzag"):
        assert forward == ["send keys", block, "wait keys"] * hops + [block]
        assert [event for event in backward if "gradients" not in str(event)] == forward
        of_gradients = [event for event in backward if "keys" not in str(event)]
        overlapped = [block, "wait gradients", "send gradients"] * (hops - 1)
        assert of_gradients == [block, block, "send gradients", *overlapped, "wait gradients"]


def test_a_contiguous_ring_skips_hidden_blocks(world):
    for rank, (forward, _) in enumerate(world.all(sharded.ring_events, "contiguous")):
        assert [event for event in forward if isinstance(event, int)] == [32] + [64] * rank


def operands(**shape):
    return inputs(**shape)[:3]


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (operands(lengths=(38, 38)), {}, "has q = (2, 38, 8, 16)"),
        (operands(heads=(8, 4)), {}, "has k = (2, 40, 4, 16)"),
        (operands(dims=(16, 8)), {}, "has v = (2, 40, 2, 8)"),
        (operands(dtype=torch.float32), {}, "torch.float32"),
        ([x.requires_grad_() for x in operands()], {}, "with a gradient"),
        (operands(), {"causal": False}, "causal = False"),
        (operands(), {"layout": "contiguous"}, "layout = contiguous"),
        (operands(), {"softmax_scale": 0.5}, "softmax_scale = 0.5"),
        (operands(), {"softcap": 3.0}, "softcap = 3.0"),
        (operands(), {"deterministic": True}, "deterministic = True"),
        # These are wrong even alone, so one rank has an error before it hears of the others.
        (operands(heads=(8, 3)), {}, "multiple of the 3 heads"),
        (operands(lengths=(39, 39)), {}, "needs a multiple of 2"),
        ([None, *operands()[1:]], {}, "must be tensors"),
        (operands(), {"layout": None}, "needs the shards' layout"),
        (operands(), {"layout": "é" * 600}, "layout is 'éé"),
    ],
)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_odd_rank_raises_on_all(world, scheme, tensors, options, message):
    usual, odd = (scheme, operands(), ZIGZAG), (scheme, tensors, ZIGZAG | options)
    for complaint in world.each(sharded.complaint, [usual] * (world.size - 1) + [odd]):
        assert complaint.startswith("InputError") and message in complaint
    assert world.all(sharded.complaint, *usual) == [None] * world.size  # no transfer was left half done


def test_different_functions_and_different_gathers_raise_on_all(world):
    calls = [(SCHEMES[rank % 2], operands(), {}) for rank in range(world.size)]
    assert all(f"rank 1 has function = {ALL_TO_ALL}" in text for text in world.each(sharded.complaint, calls))
    calls = [("gather", [torch.zeros(1, 2 + rank)], {"layout": "contiguous"}) for rank in range(world.size)]
    assert all("rank 1 has x = (1, 3)" in text for text in world.each(sharded.complaint, calls))


@pytest.mark.parametrize(
    ("name", "tensors", "options", "message"),
    [
        (ALL_TO_ALL, operands(heads=(3, 1)), {}, "3 heads, which"),
        (ALL_TO_ALL, operands(), {"window_size": (4, -1), "check": False}, "needs the shards' layout"),
        (RING, operands(lengths=(4, 8)), ZIGZAG, "as many of each"),
        ("shard", [torch.zeros(1, 6)], {"layout": "zigzag"}, "has 6 rows"),
        ("shard", [torch.zeros(8)], {"layout": "zigzag"}, "no axis 1"),
    ],
)
def test_bad_input_is_named(world, name, tensors, options, message):
    assert all(message in text for text in world.all(sharded.complaint, name, tensors, options))


def test_a_group_of_one_and_a_rank_outside_it(world):
    inside, *outside = world.all(sharded.outside_the_group)
    assert inside is None and all("is not in the group" in text for text in outside)


def test_a_missing_process_group_is_named():
    with pytest.raises(pureflash.InputError, match="start with torchrun"):
        distributed.ring_attention(*operands())


def test_the_benchmark_starts_its_ranks_and_checks_them():
    results = context_parallel.run(torch.device("cpu"), quick=True, only="")
    contenders = ["pureflash", "ring-unchecked", "ring-contiguous", "all-to-all", "one-device"]
    assert [result.contender for result in results] == contenders * 2
    assert all(result.ok and result.p50_ms > 0 and result.speedup > 0 for result in results)
    with pytest.raises(pureflash.InputError, match="no workload"):
        context_parallel.run(torch.device("cpu"), quick=True, only="nothing")
