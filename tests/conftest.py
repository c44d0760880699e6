"""Tests in `backends/` run on each target that this machine has. Without a GPU, Triton's interpreter stands in."""

import importlib.util
import os
from typing import NamedTuple

import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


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


def pytest_generate_tests(metafunc):
    """`target` is every target, `full_target` those with every option, and `kernel_target` those with our kernels."""
    for name, without in {"target": None, "full_target": "hopper", "kernel_target": "torch"}.items():
        if name in metafunc.fixturenames:
            chosen = [t for t in TARGETS if t.backend != without]
            metafunc.parametrize(name, chosen, ids=[f"{t.backend}-{t.device}" for t in chosen])


def pytest_ignore_collect(collection_path):
    needs = {"gpu": HAS_GPU, "compiled": HAS_TRITON}
    return None if needs.get(collection_path.name, True) else True
