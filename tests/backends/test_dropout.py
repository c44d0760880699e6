"""Dropout's statistics, its seeding, and its replay in the backward pass."""

import pytest
import torch
from support.calls import attend_with_gradients, normal
from torch.utils.checkpoint import checkpoint

import pureflash


def surviving_weights(target, rate, batch=2, heads=2):
    """(batch, heads, 128 rows, 128 keys): with v the identity, the output shows the weights."""
    q = torch.zeros(batch, 128, heads, 128, dtype=target.dtype, device=target.device)
    v = torch.eye(128, dtype=q.dtype, device=q.device)[None, :, None].expand_as(q)
    with pureflash.backend(target.backend):
        return pureflash.flash_attn_func(q, q, v, rate).transpose(1, 2).float()


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_the_rate_and_the_gain(target, rate):
    torch.manual_seed(0)
    weights = surviving_weights(target, rate)
    assert abs((weights == 0).float().mean() - rate) < 0.01
    torch.testing.assert_close(weights.max().item(), 1 / 128 / (1 - rate), rtol=0.01, atol=0)


def test_neighbours_are_independent(target):
    torch.manual_seed(1)
    signs = (surviving_weights(target, 0.5) == 0) * 2.0 - 1
    for axis in range(4):
        assert (signs * signs.roll(1, axis)).mean().abs() < 0.025
    assert (signs * signs.roll(1, 2) * signs.roll(1, 3) * signs.roll((1, 1), (2, 3))).mean().abs() < 0.02


def test_the_seed_decides_and_advances(target):
    torch.manual_seed(2)
    first, second = surviving_weights(target, 0.5, 1, 1), surviving_weights(target, 0.5, 1, 1)
    torch.manual_seed(2)
    assert torch.equal(surviving_weights(target, 0.5, 1, 1), first) and not torch.equal(first, second)


def test_raw_ops_take_a_generator_and_replay_the_state(target):
    q, k, v, dout = normal(target, *[(1, 40, 2, 64)] * 4)
    torch.manual_seed(3)
    expected = attend_with_gradients(target, q, k, v, dout, dropout_p=0.3)
    with pureflash.backend(target.backend):
        out, lse, _, state = pureflash.fwd(q, k, v, p_dropout=0.3, gen=torch.Generator(q.device).manual_seed(3))
        gradients = pureflash.bwd(dout, q, k, v, out, lse, p_dropout=0.3, rng_state=state)[:3]
    assert all(torch.equal(a, b) for a, b in zip((out, *gradients), expected, strict=True))


def _plain(function):
    return function


def _checkpointed(reentrant):
    return lambda function: lambda *inputs: checkpoint(function, *inputs, use_reentrant=reentrant)


def _compiled(wrap):
    return lambda function: torch.compile(wrap(function), fullgraph=True)


@pytest.mark.parametrize(
    ("wrap", "budget"),
    [(_checkpointed(False), 1), (_checkpointed(True), 1), (_compiled(_plain), 0), (_compiled(_checkpointed(False)), 1)],
    ids=["checkpoint", "reentrant checkpoint", "compiled without memory", "compiled checkpoint"],
)
def test_recomputation_keeps_the_mask(target, wrap, budget):
    torch._dynamo.reset()
    q, k, dout = normal(target, *[(1, 64, 1, 64)] * 3)
    v = torch.eye(64, dtype=q.dtype, device=q.device)[None, :, None].requires_grad_()
    with pureflash.backend(target.backend), torch._functorch.config.patch(activation_memory_budget=budget):
        out = wrap(lambda q, k, v: pureflash.flash_attn_func(q, k, v, 0.1) * 1)(q, k, v)
        out.backward(dout)
    assert (out == 0).any()
    expected = out[0, :, 0].float().T @ dout[0, :, 0].float()
    torch.testing.assert_close(v.grad[0, :, 0].float(), expected, rtol=0.02, atol=0.01)


def test_compiled_calls_have_masks_of_their_own(target):
    torch._dynamo.reset()
    (x,) = normal(target, (1, 40, 1, 64))
    twice = torch.compile(lambda x: [pureflash.flash_attn_func(x, x, x, 0.5) for _ in range(2)], fullgraph=True)
    with pureflash.backend(target.backend):
        first, second, third, _ = *twice(x.requires_grad_()), *twice(x)
    assert not torch.equal(first, second) and not torch.equal(first, third)
