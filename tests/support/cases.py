"""A call described by its sizes and options, and the check of a backend against the oracle on it."""

import contextlib
import dataclasses
import itertools

import torch

import pureflash
from pureflash import checks, ops

from . import oracle


@dataclasses.dataclass(frozen=True)
class Case:
    lengths: tuple = ((70, 70), (70, 70))  # (queries, keys) of each sequence
    heads: int = 4
    key_heads: int = 2
    dim: int = 64
    dim_v: int | None = None
    packed: bool = False
    spare_rows: int = 0  # packed rows after the last sequence
    unused_keys: int = 0  # after each sequence's keys, hidden by seqused_k
    leftpad: int = 0
    page: int = 0
    causal: bool = False
    window: tuple = (-1, -1)
    chunk: int = 0
    scale: float | None = None
    softcap: float = 0.0
    alibi: str = ""  # "heads" or "batch"
    sinks: bool = False
    mask: str = ""  # "bool" or "additive"
    mask_axes: str = "bhqk"  # those that do not broadcast
    frozen_mask: bool = False
    dropout: float = 0.0
    lse_gradient: bool = False
    deterministic: bool = False
    spread: float = 1.0  # of q and k
    layout: str = ""  # one of LAYOUTS
    inference: bool = False

    @property
    def trains_mask(self):
        return self.mask == "additive" and not self.frozen_mask

    @property
    def suits_hopper(self):
        unaligned = self.dim % 8 or (self.dim_v or 0) % 8 or self.layout in ("offset", "spaced")
        paging = not self.page or not (self.page % 8 or self.leftpad or unaligned)
        return paging and max(self.dim, self.dim_v or 0) <= 256 and (self.scale is None or self.scale > 0)

    @property
    def suits_hopper_backward(self):
        wide = (self.mask or self.dropout) and max(self.dim, self.dim_v or 0) > 128
        return not (self.unused_keys or self.leftpad or self.chunk or self.trains_mask or wide)

    def has_backward(self, backend):
        served = {"hopper": self.suits_hopper_backward, "triton": not self.chunk}.get(backend, True)
        return served and not (self.page or self.inference)


def _inside(x, before, after):
    return torch.nn.functional.pad(x, (before, after), value=torch.nan)[..., before : before + x.shape[-1]]


LAYOUTS = {
    "": torch.clone,
    "heads first": lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3),
    "sliced": lambda x: _inside(x, 8, 16),
    "offset": lambda x: _inside(x, 1, 2),
    "spaced": lambda x: _inside(x[..., None], 0, 1)[..., 0],
}


def forcing(backend):
    return pureflash.backend(backend) if backend else contextlib.nullcontext()


def cumulative(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


class Inputs:
    """Random tensors for a case. Every row that the call must not read is NaN."""

    def __init__(self, case, dtype, device, seed=0):
        self.case, self.device = case, device
        self.generator = torch.Generator().manual_seed(seed)
        batch, dim_v = len(case.lengths), case.dim_v or case.dim
        self.longest = tuple(max(side) for side in zip(*case.lengths, strict=True))
        self.q = [self.normal(n, case.heads, case.dim, dtype=dtype) * case.spread for n, _ in case.lengths]
        self.k = [self.normal(n, case.key_heads, case.dim, dtype=dtype) * case.spread for _, n in case.lengths]
        self.v = [self.normal(n, case.key_heads, dim_v, dtype=dtype) for _, n in case.lengths]
        self.dout = [self.normal(n, case.heads, dim_v, dtype=dtype) for n, _ in case.lengths]
        self.dlse = [self.normal(case.heads, n) for n, _ in case.lengths]
        self.sinks = self.normal(case.heads, dtype=dtype) * 2 if case.sinks else None
        self.slopes = self.mask = None
        if case.alibi:
            self.slopes = self.normal(*((batch,) if case.alibi == "batch" else ()), case.heads).abs() * 0.1
        if case.mask:
            sizes = zip("bhqk", (batch, case.heads, *self.longest), strict=True)
            self.mask = self.normal(*(size if axis in case.mask_axes else 1 for axis, size in sizes), dtype=dtype)
            hide = self.normal(*self.mask.shape) > 0.7
            if "q" in case.mask_axes:
                hide[:, :, 1::7] = True
            self.mask = ~hide if case.mask == "bool" else self.mask.masked_fill(hide, -torch.inf)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype, non_blocking=True)

    def rows(self, parts, fill=torch.nan, before=0, after=0):
        """The sequences as one dense or packed tensor."""
        if not self.case.packed:
            return torch.stack(parts)
        pad = torch.nn.functional.pad
        whole = torch.cat([pad(x, (0, 0, 0, 0, before, after), value=fill) for x in parts])
        return pad(whole, (0, 0, 0, 0, 0, self.case.spare_rows), value=fill)

    def keys(self, parts, fill=torch.nan):
        return self.rows(parts, fill, self.case.leftpad, self.case.unused_keys)

    def lse(self, parts, fill):
        if not self.case.packed:
            return torch.stack(parts)
        return torch.cat(
            [*parts, torch.zeros_like(parts[0].new_empty(self.case.heads, self.case.spare_rows)) + fill], 1
        )

    def paged(self):
        """(k, v, block_table), with the pages shuffled."""
        case = self.case
        counts = [-(-(case.leftpad + n) // case.page) for _, n in case.lengths]
        order = torch.randperm(sum(counts) + 2, generator=self.generator).to(self.device)
        table = torch.full((len(counts), max(counts) + 1), -1, dtype=torch.int32, device=self.device)
        pools = [x[0].new_full((len(order), case.page, *x[0].shape[1:]), torch.nan) for x in (self.k, self.v)]
        for b, pages in enumerate(order[:-2].split(counts)):
            table[b, : len(pages)] = pages
            slots = case.leftpad + torch.arange(case.lengths[b][1], device=self.device)
            for pool, parts in zip(pools, (self.k, self.v), strict=True):
                pool[pages[slots // case.page], slots % case.page] = parts[b]
        return *pools, table

    def problem(self):
        """The call with leaves that require gradients. It reaches option pairs that no single interface has."""
        case, packing = self.case, None
        q, k, v, table = self.rows(self.q), self.keys(self.k), self.keys(self.v), None
        if case.page:
            k, v, table = self.paged()
        if case.packed:
            ends = torch.tensor([case.leftpad + n for _, n in case.lengths], dtype=torch.int32, device=self.device)
            packing = checks.Packing(
                cumulative([n for n, _ in case.lengths], self.device),
                cumulative((ends + case.unused_keys).tolist(), self.device),
                ends if case.unused_keys else None,
                torch.full_like(ends, case.leftpad) if case.leftpad else None,
                table,
                self.longest,
            )
        q, k, v = (LAYOUTS[case.layout](x).detach().requires_grad_() for x in (q, k, v))
        self.leaves = {"q": q, "k": k, "v": v} | _leaves(sinks=self.sinks, mask=self.mask if case.trains_mask else None)
        self.options = case.dropout, case.scale, case.causal, case.window, case.softcap, self.slopes, case.deterministic
        self.extras = {"s_aux": self.leaves.get("sinks"), "attn_mask": self.leaves.get("mask", self.mask)}
        problem = checks.describe(q, k, v, packing, *self.options, **self.extras, chunk=case.chunk)
        return problem._replace(rng_state=torch.tensor([11, 2**31 - 5], device=self.device) if case.dropout else None)

    def attend(self, problem):
        """(out, lse), through the public function if there is one for the case."""
        case, keywords = self.case, self.extras | {"return_lse": True}
        if case.dropout or case.chunk or case.unused_keys or case.leftpad:
            return ops.attend(problem)
        with forcing(problem.backend), torch.set_grad_enabled(not case.inference):
            if not case.packed:
                return pureflash.flash_attn_func(*problem[:3], *self.options, **keywords)
            packing = problem.cu_seqlens_q, problem.cu_seqlens_k, *self.longest
            keywords["block_table"] = problem.block_table
            return pureflash.flash_attn_varlen_func(*problem[:3], *packing, *self.options, **keywords)

    def gradients(self, out, lse):
        upstream = [LAYOUTS[self.case.layout](self.rows(self.dout))]
        if self.case.lse_gradient:
            upstream.append(self.lse(self.dlse, 0).to(lse.dtype))
        found = torch.autograd.grad((out, lse)[: len(upstream)], [*self.leaves.values()], upstream, retain_graph=True)
        return {f"d{name}": x for name, x in zip(self.leaves, found, strict=True)}

    def expected(self, dtype, keep, backward, rounded=False):
        """The oracle's out, lse and gradients in `dtype`, laid out as the call's.

        If `rounded`, dout·out is taken from the output in the inputs' type, which is all that a backward op is given.
        """
        case = self.case
        q, k, v = (
            [x.to(dtype, copy=True).requires_grad_(backward) for x in parts] for parts in (self.q, self.k, self.v)
        )
        shared = _leaves(sinks=self.sinks, mask=self.mask if case.trains_mask else None, dtype=dtype)
        outs, lses, loss = [], [], 0
        for b, (len_q, len_k) in enumerate(case.lengths):
            mask = shared.get("mask", self.mask)
            out, lse = oracle.attend(
                *(q[b], k[b], v[b]),
                scale=case.scale,
                causal=case.causal,
                window=case.window,
                chunk=case.chunk,
                softcap=case.softcap,
                slopes=None if self.slopes is None else self.slopes.expand(len(q), -1)[b].double(),
                sinks=shared.get("sinks"),
                mask=None if mask is None else mask.expand(len(q), -1, -1, -1)[b, :, :len_q, :len_k],
                keep=None if keep is None else keep[b, :, :len_q, :len_k].double() / (1 - case.dropout),
            )
            loss = loss + (out.double() * self.dout[b]).sum()
            if case.lse_gradient:
                loss = loss + (lse.double().nan_to_num(0, 0, 0) * self.dlse[b]).sum()
            if rounded:
                shift = ((out - out.to(self.q[b].dtype)).detach() * self.dout[b]).sum(-1).T
                loss = loss + (lse.nan_to_num(0, 0, 0) * shift).sum()
            outs.append(out.detach())
            lses.append(lse.detach())
        no_key = -torch.inf if self.sinks is None else self.sinks.to(dtype)[:, None]
        results = {"out": self.rows(outs, 0), "lse": self.lse(lses, no_key)}
        if backward:
            loss.backward()
            dq, dk, dv = ([x.grad for x in parts] for parts in (q, k, v))
            results |= {"dq": self.rows(dq, 0), "dk": self.keys(dk, 0), "dv": self.keys(dv, 0)}
            results |= {f"d{name}": x.grad for name, x in shared.items()}
        return results


def _leaves(dtype=None, **tensors):
    floats = {name: x for name, x in tensors.items() if x is not None and x.is_floating_point()}
    return {name: x.detach().to(dtype or x.dtype, copy=True).requires_grad_() for name, x in floats.items()}


def dirty_memory(device):
    """Leaves NaN where the next allocations will be."""
    blocks = [torch.full((size,), torch.nan, device=device) for size in (2**8, 2**12, 2**15, 2**17, 2**21) * 3]
    del blocks


def check(case, backend, dtype, device, seed=0):
    oracle.assert_small(*errors(case, backend, dtype, device, seed))


def errors(case, backend, dtype, device, seed, rejudge=lambda error: False):
    """Results for which `rejudge` is true are measured from the `rounded` oracle instead, and keep their bound."""
    inputs, backward = Inputs(case, dtype, device, seed), case.has_backward(backend)
    with forcing(backend):
        problem = inputs.problem()
    dirty_memory(device)
    out, lse = inputs.attend(problem)
    assert out.dtype == dtype and out.is_contiguous() and lse.is_contiguous()
    ours = {"out": out, "lse": lse}
    if backward:
        dirty_memory(device)
        ours |= inputs.gradients(out, lse)

    keep = None
    if case.dropout:
        keep = ~ops.probabilities_op(*(max(n, 2) for n in inputs.longest), *ops.flat(problem)).detach().signbit()
    exact, plain = inputs.expected(torch.float64, keep, backward), inputs.expected(dtype, keep, backward)
    if lse.dtype != dtype:  # the LSE is float32 whatever the inputs are, and is held to that
        plain["lse"] = inputs.expected(lse.dtype, keep, False)["lse"]

    def error(name, exact):
        factor = 2 if name in ("out", "lse") else 3
        return oracle.error(name, ours[name].detach(), exact[name], plain[name], factor, dtype)

    found = [error(name, exact) for name in ours]
    if not any(map(rejudge, found)):
        return found
    shifted = inputs.expected(torch.float64, keep, backward, rounded=True)
    return [e._replace(ours=error(e.name, shifted).ours) if rejudge(e) else e for e in found]
