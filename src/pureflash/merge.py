"""Combines attention over separate sets of keys."""

import math

import torch
from torch import Tensor

from . import checks
from .blame import blaming
from .errors import InputError


@blaming
def merge_states(*states: tuple[Tensor, Tensor], s_aux: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over all the keys, from the (out, lse) of the same queries over disjoint parts.

    `out` is (B, S, H, Dv) with `lse` (B, H, S), or (T, H, Dv) with (H, T). An LSE of +inf or -inf marks a row with no
    key; the result has -inf there. A sink must count once: give `s_aux` here or to one of the parts. Differentiable.
    """
    first = _checked(states)
    logits = [torch.where(lse.isinf(), -math.inf, lse) for _, lse in states]
    if s_aux is not None:
        logits.append(checks.sinks(s_aux, first)[:, None].expand_as(logits[0]))
    shares, total = _shares(logits)
    merged = torch.zeros((), dtype=total.dtype, device=total.device)
    for (out, lse), share in zip(states, shares, strict=False):
        merged = merged + out.masked_fill(by_row(lse).isinf(), 0) * by_row(share)
    return merged.to(first.dtype), total


def merge_into(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Merges a backend's result into running sums, in place and outside autograd. `out` has the LSE's type."""
    (kept, added), total = _shares([lse, part_lse])
    out.mul_(by_row(kept)).addcmul_(part, by_row(added))
    lse.copy_(total)


def _shares(logits: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Their softmax and their log-sum-exp, with no NaN where all are -inf."""
    stacked = torch.stack(logits)
    top = stacked.detach().amax(0)
    empty = top == -math.inf
    weights = torch.exp(stacked - top.masked_fill(empty, 0))
    total = weights.sum(0).masked_fill(empty, 1)
    return weights / total, top + total.log()


def by_row(lse: Tensor) -> Tensor:
    """A view of a tensor shaped like the LSE, with the output's axes and one channel."""
    return lse.transpose(-1, -2).unsqueeze(-1)


def _checked(states: tuple[tuple[Tensor, Tensor], ...]) -> Tensor:
    if not states or not all(isinstance(state, (tuple, list)) and len(state) == 2 for state in states):
        raise InputError("merge_states takes one or more (out, lse) pairs: merge_states((out1, lse1), (out2, lse2))")
    first = states[0][0]
    for number, (out, lse) in enumerate(states):
        of_out, of_lse = f"out of state {number}", f"lse of state {number}"
        checks.dense(of_out, out, (3, 4), "(B, S, H, Dv) or (T, H, Dv)")
        checks.dense(of_lse, lse, (2, 3), "(B, H, S) or (H, T)")
        checks.tensor(of_out, out, checks.FLOATS, first.device)
        checks.shaped(of_out, out, first.shape, out.dtype, first.device)
        lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
        checks.shaped(of_lse, lse, lse_shape, torch.promote_types(out.dtype, torch.float32), first.device)
    return first
