"""Tests in `backends/` run on each target that this machine has. Without a GPU, Triton's interpreter stands in."""

import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def boolean_comparisons():
    """Triton's interpreter gives a comparison its operands' type, and from 3.9 refuses the masks that come of that."""
    if HAS_TRITON and not HAS_GPU:
        from triton.language import int1
        from triton.runtime.interpreter import InterpreterBuilder

        original = InterpreterBuilder.binary_op

        def binary_op(*arguments):
            result = original(*arguments)
            result.dtype = int1 if result.data.dtype == bool else result.dtype
            return result

        InterpreterBuilder.binary_op = binary_op


@pytest.fixture(scope="session", autouse=True)
def cheap_helper_calls():
    """The interpreter patches the language for each launch, and spends half its time doing so again for each helper."""
    if HAS_TRITON and not HAS_GPU:
        from triton.runtime.interpreter import InterpretedFunction

        original, patched = InterpretedFunction.__call__, set()

        def call(function, *arguments, **keywords):
            if function in patched:
                return function.rewrite()(*arguments, **keywords)
            patched.add(function)
            return original(function, *arguments, **keywords)

        InterpretedFunction.__call__ = call


class Target(NamedTuple):
    backend: str
    device: str
    dtypes: tuple  # the first serves tests that need only one

    @property
    def dtype(self):
        return self.dtypes[0]

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


def targets():
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    if not HAS_GPU:
        yield Target("torch", "cpu", (bf16, fp16, fp32, torch.float64))
        if HAS_TRITON:
            yield Target("triton", "cpu", (fp16, fp32))
        return
    yield Target("torch", "cuda", (bf16, fp16, fp32))
    yield Target("triton", "cuda", (bf16, fp16, fp32))
    if torch.cuda.get_device_capability() == (9, 0):
        yield Target("hopper", "cuda", (bf16, fp16))


TARGETS = list(targets())


def pytest_addoption(parser):
    parser.addoption("--full-matrix", action="store_true", help="compile every call for every GPU under every Triton")
    parser.addoption("--stress", action="store_true", help="collect tests/stress")


def pytest_generate_tests(metafunc):
    """`target` is every target, and `kernel_target` those with our own kernels."""
    for name, without in {"target": None, "kernel_target": "torch"}.items():
        if name in metafunc.fixturenames:
            chosen = [t for t in TARGETS if t.backend != without]
            metafunc.parametrize(name, chosen, ids=[f"{t.backend}-{t.device}" for t in chosen])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Only the hopper backend lacks options. Its refusal skips a test of every target; a failed build does not."""
    try:
        return (yield)
    except Exception as error:
        if "the hopper backend is forced but cannot serve" in str(error) and "target" in item.fixturenames:
            pytest.skip(str(error))
        raise


def pytest_ignore_collect(collection_path, config):
    needs = {"gpu": HAS_GPU, "compiled": HAS_TRITON, "stress": config.getoption("stress")}
    return None if needs.get(collection_path.name, True) else True
