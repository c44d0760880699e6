"""Combines attention over separate sets of keys."""

import math

import torch
from torch import Tensor

from . import checks
from .errors import InputError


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
    pairs = all(isinstance(s, (tuple, list)) and len(s) == 2 and isinstance(s[0], Tensor) for s in states)
    if not states or not pairs:
        raise InputError("merge_states takes one or more (out, lse) pairs: merge_states((out1, lse1), (out2, lse2))")
    first = states[0][0]
    if first.dim() not in (3, 4) or not first.is_floating_point():
        raise InputError(f"out is {first.dtype} {tuple(first.shape)}; it must be floats, (B, S, H, Dv) or (T, H, Dv)")
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for number, (out, lse) in enumerate(states):
        dtype = out.dtype if out.is_floating_point() else first.dtype
        checks.shaped(f"out of state {number}", out, first.shape, dtype, first.device)
        checks.shaped(f"lse of state {number}", lse, lse_shape, torch.promote_types(dtype, torch.float32), first.device)
    return first
