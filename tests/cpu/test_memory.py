"""The torch backend's memory is linear in the length, and it makes no float64 from narrower inputs."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pureflash import checks, conventions, dispatch, flash_attn_with_kvcache, ops
from pureflash.problem import Upstream


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.dtypes = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, x.untyped_storage().nbytes())
            self.dtypes.add(x.dtype)
        return result


@pytest.mark.parametrize(
    ("dropout", "window", "softcap", "slopes"),
    [
        (0.0, (-1, -1), 0.0, None),
        (0.0, (900, 0), 0.0, None),
        (0.0, (-1, -1), 9.0, None),
        (0.1, (-1, 0), 0.0, torch.ones(1)),
    ],
)
def test_nothing_is_quadratic(dropout, window, softcap, slopes):
    x = torch.randn(1, 4096, 1, 8)
    problem = conventions.seeded(checks.describe(x, x, x, None, dropout, None, False, window, softcap, slopes))
    with Allocations() as seen:
        out, lse = dispatch.forward(problem)
        dispatch.backward(problem, Upstream(out, lse, out, None, False, True))
    assert 0 < seen.largest <= 4096 * 128 * 4 and torch.float64 not in seen.dtypes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_decoding_copies_neither_the_pool_nor_the_batch(dtype):
    """K and V are the halves of each page, so neither is contiguous."""
    k, v = torch.zeros(1, 2, 16, 2, 64, dtype=dtype).expand(2**20, -1, -1, -1, -1).unbind(1)
    table = torch.zeros(1, 1, dtype=torch.int32).expand(64, 2**14)
    q, lengths = torch.zeros(64, 1, 4, 64, dtype=torch.bfloat16), torch.full((64,), 4096, dtype=torch.int32)

    def largest():
        with Allocations() as seen:
            flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table)
        return seen.largest

    with mock.patch("torch.get_num_threads", return_value=1), mock.patch.object(ops, "is_eager"):
        assert 0 < ThreadPoolExecutor(1).submit(largest).result() <= 2**22  # a new thread has kept no memory


def test_kept_memory_carries_nothing_between_calls_or_threads():
    def right(seed):
        draw, results = torch.Generator().manual_seed(seed), []
        for pages, dtype in ((9, torch.float32), (2, torch.float64), (40, torch.float32), (1, torch.float32)) * 5:
            q, k, v = torch.randn(3, pages, 16, 2, 32, generator=draw, dtype=dtype)
            table = torch.arange(pages, dtype=torch.int32)[None]
            with torch.inference_mode(pages == 9):
                out = flash_attn_with_kvcache(q[:1], k, v, cache_seqlens=16 * pages, block_table=table)
            results.append((out, flash_attn_with_kvcache(q[:1], k.view(1, -1, 2, 32), v.view(1, -1, 2, 32))))
        return all(torch.allclose(*pair, atol=1e-6) for pair in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(right, range(8)))
