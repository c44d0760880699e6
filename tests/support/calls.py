"""Short ways to call pureflash on tensors that a test has made itself."""

import torch

import pureflash

from . import oracle
from .cases import dirty_memory


def normal(target, *shapes):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator).to(target.device, target.dtype) for shape in shapes]


def attend_with_gradients(target, q, k, v, dout, *packing, **options):
    """(out, dq, dk, dv), with the target's backend forced."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    dirty_memory(q.device)
    with pureflash.backend(target.backend):
        out = (pureflash.flash_attn_varlen_func if packing else pureflash.flash_attn_func)(*leaves, *packing, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, dout)


def assert_matches_oracle(out, q, k, v, **options):
    """For one sequence."""
    exact, plain = (oracle.attend(q.to(t), k.to(t), v.to(t), **options)[0] for t in (torch.float64, q.dtype))
    oracle.assert_close("out", out, exact, plain, 2, q.dtype)


def assert_right(target, q, k, v, causal=False):
    with pureflash.backend(target.backend):
        out = pureflash.flash_attn_func(q, k, v, causal=causal)
    for sequence in zip(out, q, k, v, strict=True):
        assert_matches_oracle(*sequence, causal=causal)


def random_on_gpu(*shapes):
    generator = torch.Generator("cuda").manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16) for shape in shapes]
