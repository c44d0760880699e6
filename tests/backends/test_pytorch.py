"""SDPA and `nn.Attention` on each backend: the views and strides that they hand to the kernels."""

import copy

import pytest
import torch
from support import oracle
from support.calls import normal
from support.layers import attention_by_definition
from torch.nn.attention import SDPBackend, sdpa_kernel

import pureflash

SDPA = {
    "contiguous": ((2, 2, 70), (2, 2, 70), {}),
    "more keys": ((1, 4, 70), (1, 2, 150), {"is_causal": True, "enable_gqa": True}),
    "more queries": ((1, 2, 150), (1, 2, 70), {"is_causal": True}),
    "one batch of keys": ((2, 2, 70), (1, 2, 70), {}),
    "one head of queries": ((1, 1, 70), (1, 2, 70), {}),
    "no heads": ((3, 70), (3, 70), {}),
}


def in_its_type(q, k, v, is_causal=False, enable_gqa=False):
    """PyTorch's math kernel would compute in float32."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=enable_gqa)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


@pytest.mark.parametrize("name", SDPA)
def test_sdpa(target, name):
    q_shape, k_shape, options = SDPA[name]
    inputs = normal(target, (*q_shape, 64), (*k_shape, 64), (*k_shape, 64))

    def results(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in map(torch.clone, inputs)]
        out = function(*leaves, **options)
        return out, *torch.autograd.grad(out, leaves, normal(target, out.shape)[0].to(dtype))

    with pureflash.backend(target.backend):
        ours = results(pureflash.scaled_dot_product_attention, target.dtype)
    references = results(in_its_type, torch.float64), results(in_its_type, target.dtype)
    for part, factor, *values in zip(("out", "dq", "dk", "dv"), (2, 3, 3, 3), ours, *references, strict=True):
        oracle.assert_close(part, *values, factor, target.dtype)


@torch.no_grad()
def test_the_module_with_and_without_a_cache(target):
    torch.manual_seed(0)
    config = pureflash.nn.AttentionConfig(256, 4, 2, causal=True, rotary_dim=64)
    module = pureflash.nn.Attention(config, device=target.device, dtype=target.dtype)
    (x,), cache = normal(target, (2, 40, 256)), module.new_cache(2, 64)
    exact, plain = (
        attention_by_definition(copy.deepcopy(module).double(), x.double()),
        attention_by_definition(module, x),
    )
    with pureflash.backend(target.backend):
        oracle.assert_close("whole", module(x), exact, plain, 2, target.dtype)
        steps = [module(part, cache=cache) for part in x.split((37, 1, 1, 1), 1)]
    oracle.assert_close("in steps", torch.cat(steps, 1), exact, plain, 3, target.dtype)
