"""`explain` against what dispatch then does, on a CPU that looks like a GPU."""

import threading
import types
import warnings
from unittest import mock

import pytest
import torch

import pureflash
from pureflash import dispatch
from pureflash.backends import devices
from pureflash.backends import torch as torch_backend
from pureflash.errors import BuildError

pytest.importorskip("triton")

X = torch.randn(1, 40, 2, 16, dtype=torch.float16)
LONG = torch.randn(1, 600, 2, 16, dtype=torch.float16)
MANY = torch.randn(512, 4, 2, 16, dtype=torch.float16)
WIDE = torch.randn(1, 40, 1, 264, dtype=torch.float16)


@pytest.fixture
def h100(monkeypatch):
    """The backends refuse as they really do, and compute with torch's."""
    steps = {step: getattr(torch_backend, step) for step in ("forward", "backward")}
    found = {"torch": torch_backend}
    for name in ("hopper", "triton"):
        if isinstance(real := dispatch._load(name), str):
            pytest.skip(real)
        found[name] = types.SimpleNamespace(refusal=real.refusal, **steps)
    monkeypatch.setattr(dispatch, "_load", found.get)
    monkeypatch.setattr(dispatch, "_reported", set())
    monkeypatch.setattr(dispatch, "build_failures", {})
    monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu((9, 0), 132, 232448))
    monkeypatch.setattr(devices, "_older_triton", lambda oldest: None)
    dispatch._ranking.cache_clear()
    yield found
    dispatch._ranking.cache_clear()


@pytest.mark.parametrize(
    ("q", "k", "options", "backends", "reason"),
    [
        (X, X, {}, ["hopper", "hopper"], "forward: hopper\nbackward: hopper"),
        (X.float(), X.float(), {}, ["triton", "triton"], "not hopper: it takes float16 and bfloat16"),
        (X.double(), X.double(), {}, ["torch", "torch"], "not triton: it takes float16, bfloat16 and float32"),
        (WIDE, WIDE, {}, ["triton", "triton"], "up to 256, not 264"),
        (X[:, :1], LONG, {}, ["triton", "hopper"], "decode kernel"),
        (MANY, MANY, {}, ["triton", "triton"], "whole tiles"),
        (MANY, MANY.repeat(1, 25, 1, 1), {}, ["hopper", "triton"], "a few queries"),
        (WIDE.float(), WIDE.float(), {}, ["torch", "torch"], "above head size 128"),
        (X, X, {"attn_mask": torch.ones(40, 40, dtype=torch.bool)}, ["hopper", "hopper"], "forward: hopper"),
        (X, X, {"attn_mask": torch.ones(40, 40)}, ["triton", "triton"], "additive mask"),
        (X, X, {"attn_mask": torch.ones(40, requires_grad=True)}, ["hopper", "triton"], "no gradient for attn_mask"),
        (X, X[:, :0], {}, ["torch", "torch"], "empty"),
    ],
)
def test_it_names_the_backends_that_then_serve(h100, q, k, options, backends, reason):
    q = q.clone().requires_grad_()
    told = pureflash.explain(q, k, k, **options)
    with dispatch.recording() as served:
        pureflash.flash_attn_func(q, k, k, **options).sum().backward()
    assert [told.forward.backend, told.backward.backend] == served == backends
    assert reason in str(told)


def test_an_untimed_gpu(h100, monkeypatch):
    monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu((8, 6), 82, 101376))
    told = pureflash.explain(X, X, X, causal=True).forward
    assert told.backend == "torch" and "9.0" in told.reasons["hopper"] and "never timed" in told.reasons["triton"]


def test_a_forced_backend(h100):
    with pureflash.backend("torch"):
        assert pureflash.explain(X, X, X).forward.reasons["hopper"] == "the torch backend is forced"
    with pureflash.backend("hopper"), pytest.raises(pureflash.BackendError, match="forced but cannot serve"):
        pureflash.explain(X.float(), X.float(), X.float())


def test_an_earlier_failure_to_build(h100):
    h100["hopper"].forward = mock.Mock(side_effect=BuildError("no C compiler"))
    assert pureflash.explain(X, X, X).forward.build_failure is None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pureflash.flash_attn_func(X, X, X)
    assert "an earlier call fell back: no C compiler" in str(pureflash.explain(X, X, X))


def test_a_cpu():
    told = pureflash.explain(X, X, X)
    assert (told.forward.backend, list(told.forward.reasons), told.backward) == ("torch", ["hopper", "triton"], None)


def test_it_changes_nothing():
    cache, state = torch.zeros_like(LONG), torch.get_rng_state()
    told = pureflash.explain(X, cache, cache, X, X, cache_seqlens=3, function=pureflash.flash_attn_with_kvcache)
    pureflash.explain(X, X, X, dropout_p=0.5)
    assert told.forward.backend == "torch" and not cache.any() and torch.equal(state, torch.get_rng_state())
    assert pureflash.flash_attn_func(X, X, X).shape == X.shape and not dispatch.recorders


def test_other_threads_run_on():
    results = []

    def model(x):
        other = threading.Thread(target=lambda: results.append(pureflash.flash_attn_func(x, x, x)))
        other.start()
        other.join()
        return pureflash.flash_attn_func(x, x, x)

    assert pureflash.explain(X, function=model).forward.backend == "torch" and len(results) == 1


def test_a_compiled_function_and_a_raw_backward_op():
    compiled = torch.compile(lambda x: pureflash.flash_attn_func(x, x, x), fullgraph=True)
    assert pureflash.explain(X, function=compiled).forward.backend == "torch"
    out, lse, *_ = pureflash.fwd(X, X, X)
    told = pureflash.explain(out, X, X, X, out, lse, function=pureflash.bwd)
    assert told.forward is None and told.backward.backend == "torch"


def test_bad_calls():
    with pytest.raises(pureflash.InputError, match="k has head size 264"):
        pureflash.explain(X, WIDE, WIDE)
    with pytest.raises(pureflash.InputError, match="function="):
        pureflash.explain(pureflash.flash_attn_func, X, X, X)
    with pytest.raises(pureflash.InputError, match="add returned without"):
        pureflash.explain(X, X, function=torch.add)


@pytest.mark.parametrize("function", [pureflash.fa3.flash_attn_func, pureflash.scaled_dot_product_attention])
def test_the_other_interfaces(h100, function):
    assert pureflash.explain(X, X, X, function=function).forward.backend == "hopper"
