"""The suites for FP8 caches and shared prefixes."""

import torch

from pureflash import bench
from pureflash.bench import suites


def test_ours_reads_fp8_and_the_peer_the_same_numbers():
    results = bench.run("fp8", device="cpu", quick=True, only="2x1024_h16/8_d128_page16")
    assert [(r.contender, r.ok) for r in results] == [("pureflash", True), ("torch-sdpa", True)]
    assert max(r.absmax for r in results) < 1e-5
    step = next(suites.fp8(torch.device("cpu"), quick=True))
    pages = step.paged(step.inputs(torch.device("cpu")))
    assert pages.k.dtype == torch.float8_e4m3fn and pages.k.nbytes + pages.v.nbytes == step.bytes


def test_the_prefix_is_raced_with_and_without_the_hint():
    results = bench.run("prefix", device="cpu", quick=True, only="prefix1024_8x1280_h32/8_d128_page16")
    assert [(r.contender, r.ok) for r in results] == [("pureflash", True), ("pureflash-no-hint", True)]
    assert results[0].baseline == "pureflash-no-hint"
