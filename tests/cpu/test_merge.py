import pytest
import torch

import pureflash


def attend(q, k, v, **options):
    return pureflash.flash_attn_func(q, k, v, return_lse=True, **options)


@pytest.mark.parametrize("sink_at", ["nowhere", "one part", "the merge"])
def test_parts_give_the_whole_and_its_gradients(sink_at):
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in (*[(2, 9, 3, 4)] * 3, (3,))]
    q, k, v, sinks = leaves
    parts = [attend(q, k[:, :4], v[:, :4], s_aux=sinks if sink_at == "one part" else None)]
    parts += [attend(q, k[:, keys], v[:, keys]) for keys in (slice(4, 4), slice(4, None))]
    merged = pureflash.merge_states(*parts, s_aux=sinks if sink_at == "the merge" else None)
    whole = attend(q, k, v, s_aux=None if sink_at == "nowhere" else sinks)
    torch.testing.assert_close(merged, whole)
    losses = (out.square().sum() + lse.sin().sum() for out, lse in (merged, whole))
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses))


def test_either_infinity_is_a_row_with_no_key():
    out, lse = torch.randn(5, 2, 4, requires_grad=True), torch.randn(2, 5)
    nothing = [
        (torch.full_like(out, torch.nan), torch.full_like(lse, x).requires_grad_()) for x in (torch.inf, -torch.inf)
    ]
    torch.testing.assert_close(pureflash.merge_states((out, lse), *nothing), (out, lse))
    empty_out, empty_lse = pureflash.merge_states(*nothing)
    assert not empty_out.any() and (empty_lse == -torch.inf).all()
    assert not torch.autograd.grad(empty_out.sum(), nothing[0][1])[0].any()


def test_bad_states():
    out, lse = torch.zeros(1, 5, 2, 4), torch.zeros(1, 2, 5)
    with pytest.raises(RuntimeError, match=r"takes one or more \(out, lse\) pairs"):
        pureflash.merge_states(out, lse)
    with pytest.raises(RuntimeError, match=r"lse of state 1 has shape \(1, 5, 2\); it must be \(1, 2, 5\)"):
        pureflash.merge_states((out, lse), (out, lse.mT))
