"""How this process offers pureflash to a client that asks for FlashAttention-2."""

import os
from typing import Any, NamedTuple

import pytest

import pureflash
from pureflash.integrations import hub

REPOSITORIES = ("kernels-community/flash-attn2", "kernels-community/vllm-flash-attn3")


class Way(NamedTuple):
    is_hub: bool
    package: Any  # the copy of pureflash that must serve the calls


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    hub.build(folder)
    return folder


@pytest.fixture(scope="module")
def way(repository):
    """The Hub loader, or our flash-attn distribution where test_packaging.py has installed it."""
    if os.environ.get("WAY_IN") == "flash-attn":
        yield Way(False, pureflash)
        return
    kernels = pytest.importorskip("kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_KERNELS", ":".join(f"{name}={repository}" for name in REPOSITORIES))
        yield Way(True, kernels.get_kernel(REPOSITORIES[0], version=1))
