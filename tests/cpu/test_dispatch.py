"""Which backend serves a call, with stand-ins for the GPU backends."""

import os
import subprocess
import sys
import threading
import types
import warnings
from unittest import mock

import pytest
import torch

import pureflash
from pureflash import backends, dispatch
from pureflash.backends import devices
from pureflash.backends import torch as torch_backend
from pureflash.errors import BuildError

X = torch.randn(1, 40, 2, 8)


@pytest.fixture
def spies(monkeypatch):
    """Makes the CPU look like an H100 whose backends all compute with torch's."""
    found = {
        name: types.SimpleNamespace(
            **{step: mock.Mock(wraps=getattr(torch_backend, step)) for step in ("refusal", "forward", "backward")}
        )
        for name in backends.NAMES
    }
    monkeypatch.setattr(dispatch, "_load", found.get)
    monkeypatch.setattr(dispatch, "_reported", set())
    monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu((9, 0), 132, 232448))
    monkeypatch.setattr(devices, "_older_triton", lambda oldest: None)
    dispatch._ranking.cache_clear()
    yield types.SimpleNamespace(**found)
    dispatch._ranking.cache_clear()


def calls(spies, step="forward"):
    return [getattr(getattr(spies, name), step).call_count for name in backends.NAMES]


def test_the_first_that_accepts_serves_once(spies):
    pureflash.flash_attn_func(X, X, X)
    spies.hopper.refusal.return_value = "no"
    pureflash.flash_attn_func(X, X, X)
    assert calls(spies) == [1, 1, 0]


def test_untimed_gpus_give_plain_calls_to_pytorch(spies, monkeypatch):
    monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu((8, 6), 82, 101376))
    pureflash.flash_attn_func(X, X, X, causal=True)
    assert calls(spies) == [0, 0, 1]
    pureflash.flash_attn_func(X, X, X, window_size=(2, 0))
    assert calls(spies) == [0, 1, 1]


def test_gpus_before_ampere_get_the_torch_backend(spies, monkeypatch):
    monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu((7, 5), 40, 65536))
    pureflash.flash_attn_func(X, X, X, softcap=3.0)
    assert calls(spies) == [0, 0, 1]


def test_a_failed_build_falls_back_with_one_warning(spies):
    spies.hopper.forward.side_effect = spies.triton.forward.side_effect = BuildError("no C compiler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pureflash.flash_attn_func(X, X, X)
        pureflash.flash_attn_func(X, X, X)
    assert [(w.category, "no C compiler" in str(w.message)) for w in caught] == [(pureflash.FallbackWarning, True)]
    assert spies.torch.forward.call_count == 2


def test_that_warning_is_an_error_in_these_tests(spies):
    spies.hopper.forward.side_effect = BuildError("broken")
    for _ in range(2):
        with pytest.raises(pureflash.FallbackWarning):
            pureflash.flash_attn_func(X, X, X)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: an illegal access")])
def test_faults_are_not_swallowed(spies, error):
    spies.hopper.forward.side_effect = error
    with pytest.raises(type(error), match=str(error)):
        pureflash.flash_attn_func(X, X, X)
    assert calls(spies) == [1, 0, 0]


def test_a_forced_backend_raises_its_reason(spies):
    spies.triton.refusal.return_value = "it takes no such thing"
    spies.hopper.forward.side_effect = BuildError("no C compiler")
    for name, reason in (("triton", "no such thing"), ("hopper", "no C compiler")):
        with pureflash.backend(name), pytest.raises(pureflash.BackendError, match=f"{name}.*{reason}"):
            pureflash.flash_attn_func(X, X, X)
    assert spies.torch.forward.call_count == 0


def test_hopper_forced_on_a_cpu():
    with pureflash.backend("hopper"), pytest.raises(RuntimeError, match=r"capability 9\.0.* on cpu"):
        pureflash.flash_attn_func(X, X, X)


def test_the_backward_pass_follows_its_call(spies):
    with pureflash.backend("triton"):
        out = pureflash.flash_attn_func(X.clone().requires_grad_(), X, X)
    with pureflash.backend("torch"):
        out.sum().backward()
    assert calls(spies, "backward") == [0, 1, 0]


def test_forcing_is_per_thread_and_nests(spies):
    with pureflash.backend("torch"):
        with pureflash.backend("triton"):
            other = threading.Thread(target=pureflash.flash_attn_func, args=(X, X, X))
            other.start()
            other.join()
        pureflash.flash_attn_func(X, X, X)
    assert calls(spies) == [1, 0, 1]


def test_a_compiled_function_follows_the_forced_backend(spies):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: pureflash.flash_attn_func(x, x, x), fullgraph=True, backend="eager")
    compiled(X)
    with pureflash.backend("triton"):
        compiled(X)
    compiled(X)
    assert calls(spies) == [2, 1, 0]


def test_an_unknown_name():
    with (
        pytest.raises(RuntimeError, match="'cudnn'; it must be one of hopper, triton, torch"),
        pureflash.backend("cudnn"),
    ):
        pass


def run_python(code, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    prelude = "import sys, torch; x = torch.ones(1, 4, 1, 8)\n"
    return subprocess.run([sys.executable, "-c", prelude + code], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("name", "message"), [("hopper", "hopper backend is forced"), ("gpu", "PUREFLASH_BACKEND is")])
def test_the_environment_variable(name, message):
    assert message in run_python("import pureflash; pureflash.fwd(x, x, x)", PUREFLASH_BACKEND=name).stderr


def test_the_cpu_needs_neither_triton_nor_cuda():
    code = """
sys.modules["triton"] = None
import pureflash
assert pureflash.flash_attn_func(x, x, x).eq(1).all() and not torch.cuda.is_initialized()
with pureflash.backend("triton"):
    pureflash.flash_attn_func(x, x, x)
"""
    last_line = run_python(code, TRITON_INTERPRET="1").stderr.splitlines()[-1]
    assert "the triton backend is forced, but Triton is missing" in last_line
