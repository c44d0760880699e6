"""A way in hands the client's own tensors to the core, and the core's result back, within 5 µs."""

import os
import timeit
import types

import flash_attn
import pytest
import torch

import pureflash
from pureflash import fa2, flash_attn_interface, raw
from pureflash.integrations import diffusers_attention

Q, K, V = torch.randn(3, 2, 16, 4, 8)
MASK = torch.ones(2, 16, dtype=torch.bool)


def through_transformers():
    from pureflash.integrations import transformers_attention

    module, heads_first = types.SimpleNamespace(is_causal=True), [x.transpose(1, 2) for x in (Q, K, V)]
    return lambda: transformers_attention.attention(module, *heads_first, None)[0]


# (where the layer finds the core, the core's name there, what makes the client's call)
LAYERS = {
    "diffusers": (diffusers_attention, "flash_attn_func", lambda: lambda: diffusers_attention.attention(Q, K, V)),
    "diffusers with a mask": (
        diffusers_attention,
        "flash_attn_func",
        lambda: lambda: diffusers_attention.attention(Q, K, V, MASK),
    ),
    "private forward": (
        raw,
        "fwd",
        lambda: lambda: flash_attn_interface._flash_attn_forward(Q, K, V, 0.0, None, True, -1, -1, 0.0, None, False),
    ),
    "transformers": (fa2, "flash_attn_func", through_transformers),
}


def test_flash_attn_has_the_core_functions_themselves():
    assert all(getattr(flash_attn, name) is getattr(pureflash, name) for name in flash_attn.__all__)


@pytest.mark.parametrize("name", LAYERS)
def test_no_tensor_is_copied(name, monkeypatch):
    module, core, prepare = LAYERS[name]
    seen, result = [], torch.empty_like(Q)

    def stand_in(*arguments, **options):
        seen.extend(x.data_ptr() for x in (*arguments, *options.values()) if isinstance(x, torch.Tensor))
        return result

    monkeypatch.setattr(module, core, stand_in)
    assert prepare()() is result
    assert seen == [x.data_ptr() for x in (Q, K, V, MASK)[: 4 if "mask" in name else 3]]


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="other tests share the cores")
@pytest.mark.parametrize("name", LAYERS)
def test_the_added_time(name, monkeypatch):
    module, core, prepare = LAYERS[name]
    monkeypatch.setattr(module, core, lambda *arguments, **options: Q)
    seconds = min(timeit.repeat(prepare(), number=20, repeat=500)) / 20
    print(f"{name}: {seconds * 1e6:.2f} µs")
    assert seconds <= 5e-6
