"""How this process offers pureflash to a client that asks for FlashAttention."""

import os
from typing import Any, NamedTuple

import pytest

import pureflash
from pureflash.integrations import hub

REPOSITORIES = ("kernels-community/flash-attn2", "kernels-community/vllm-flash-attn3")


class Way(NamedTuple):
    is_hub: bool
    package: Any  # the copy of pureflash that must serve the calls
    version: int = 2  # of FlashAttention


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    hub.build(folder)
    return folder


@pytest.fixture(scope="module")
def way(repository):
    """The Hub loader, or the distribution of ours that test_packaging.py has installed."""
    if distribution := os.environ.get("WAY_IN"):
        yield Way(False, pureflash, {"flash-attn": 2, "flash-attn-3": 3}[distribution])
        return
    kernels = pytest.importorskip("kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_KERNELS", ":".join(f"{name}={repository}" for name in REPOSITORIES))
        yield Way(True, kernels.get_kernel(REPOSITORIES[0], version=1))
